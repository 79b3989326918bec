"""What the recorder and the profiler share: standing between a thread and its launches."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cysinga._core import Block, Tensor, observer, set_observer

_NOTHING = contextlib.nullcontext()


class Scope(NamedTuple):
    """On whose behalf a kernel runs."""

    owner: str = ""
    backward: bool = False


class Observer:
    """The core calls these methods. By default they only keep track of the scope."""

    defers = False  # whether launches are held back

    def __init__(self) -> None:
        self.scope = Scope()
        self.outer: Observer | None = observer()
        self._names: dict[int, str] = {}
        self._before_backward: Scope | None = None

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        raise NotImplementedError

    def allocated(self, block: Block) -> None:
        pass

    def gradient_used(self, tensor: Tensor, gradient: Tensor | None, replacing: bool) -> None:
        pass

    def graph_break(self, reason: str) -> None:
        """The step does what a replay could not repeat. `reason` is only for the user to read."""

    def host_read(self) -> None:
        """Python or another library is about to see a tensor's values."""
        self.graph_break("reads a tensor's values on the host")

    def before_drawing(self) -> None:
        """Random numbers are about to be drawn unobserved."""

    def watch(self, value: object) -> None:
        """The step depends on the attributes of `value`."""

    def on_host(self, action: Callable[[], object]) -> None:
        action()

    def ran_in_torch(self, operation: str, start: float, end: float) -> None:
        """A compiled PyTorch graph has left an operation to PyTorch."""

    def going_back(self, scope: Scope | None) -> None:
        self._before_backward = self._before_backward or self.scope
        self.scope = Scope(scope.owner if scope else "", backward=True)

    def went_back(self, created_graph: bool) -> None:
        self.scope, self._before_backward = self._before_backward or self.scope, None

    @contextlib.contextmanager
    def inside(
        self, owner: object, named_parts: Callable[[], Iterable[tuple[str, object]]] = tuple
    ) -> Iterator[None]:
        """Run as `owner`, a layer or the like. The outermost owner names the parts within it."""
        self.watch(owner)
        if id(owner) not in self._names:
            for name, part in [("", owner), *named_parts()]:
                self._names.setdefault(id(part), f"{name} {type(part).__name__}".strip())
        previous, self.scope = self.scope, Scope(self._names[id(owner)])
        try:
            yield
        finally:
            self.scope = previous


@contextlib.contextmanager
def observed_by(new: Observer | None) -> Iterator[None]:
    previous = set_observer(new)
    try:
        yield
    finally:
        set_observer(previous)


def unobserved() -> contextlib.AbstractContextManager[None]:
    """For making state that lasts: what is launched here runs at once, and is not replayed."""
    return observed_by(None)


def graph_break(reason: str) -> None:
    if (watching := observer()) is not None:
        watching.graph_break(reason)


def host_read() -> None:
    if (watching := observer()) is not None:
        watching.host_read()


def running_as(owner: object) -> contextlib.AbstractContextManager[None]:
    watching = observer()
    return _NOTHING if watching is None else watching.inside(owner)


def on_host(action: Callable[[], object]) -> None:
    """Call `action` at this point in the step, also when it is replayed."""
    watching = observer()
    if watching is None:
        action()
    else:
        watching.on_host(action)
