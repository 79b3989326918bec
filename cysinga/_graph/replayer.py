"""A function that records its calls and replays them."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from cysinga._core import Tensor, host_device, observer
from cysinga._engine.observer import observed_by
from cysinga._engine.pytree import rebuild, tree_leaves, tree_map
from cysinga._graph.compiler import compile_recording
from cysinga._graph.guards import Guards
from cysinga._graph.placeholders import Placeholders
from cysinga._graph.recorder import Recorder
from cysinga._graph.recording import Recording, RecordingCache

MOST_RECORDINGS = 12
# Recording costs several eager calls, so it is paid for out of a credit that calls earn back.
REPLAY_CREDIT, EAGER_CREDIT = 1 / 8, 1 / 256

_TENSOR_LEAF = Tensor()
_PLAIN = (type(None), bool, int, float, str, Tensor)


class EagerWarning(UserWarning):
    """A step that was meant to be replayed is running eagerly: correctly, but more slowly."""

    __module__ = "cysinga.graph"


class WarnOnce:
    """The one warning that a step, or a model with all its steps, gives."""

    def __init__(self, name: str) -> None:
        self._name, self._given = name, False

    def warn(self, reason: str) -> None:
        if self._given:
            return
        self._given = True
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("cysinga."):
            level, frame = level + 1, frame.f_back
        warnings.warn(f"{self._name} runs eagerly, because it {reason}", EagerWarning, level)


class Replayer(RecordingCache):
    def __init__(
        self, function: Callable[..., Any], origin: object, warning: WarnOnce | None
    ) -> None:
        """`origin` is the function that the user asked to have replayed. If they did not ask, only
        the library's own code is recorded, and there is no `warning` of running eagerly."""
        super().__init__(function, MOST_RECORDINGS)
        self._origin, self._warning = origin, warning
        self._credit: float = MOST_RECORDINGS

    def within_recording(self, arguments: tuple[Any, ...]) -> Any:
        observer().watch(self._origin)
        return self.function(*arguments)

    def missed(self, key: object, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        earned, self.hits = self.hits * REPLAY_CREDIT + EAGER_CREDIT, 0
        self._credit = min(self._credit + earned, MOST_RECORDINGS)
        if self._credit < 1:
            self._warn("keeps changing its shapes, or Python state that it depends on")
            return self.function(*arguments)
        self._credit -= 1

        # The key names these by identity, so it means nothing once one of them is dead.
        data = set(map(id, tensors))
        named = [x for x in tree_leaves(arguments) if x is not None and id(x) not in data]
        guards, owners = Guards(), list(map(_reference, named))
        for root in (self._origin, *named):
            guards.add(root)
        if guards.has_users_code and self._origin is None:
            self.remember(key, owners, guards, None, None)
            return self.function(*arguments)
        if guards.watches_any(tensors):  # a placeholder would not be the tensor that the step knows
            self._warn("is given a tensor that it then reaches in two ways")
            return self.function(*arguments)

        recorder = Recorder(guards)
        outcome = [self._record(recorder, arguments, tensors)]
        if recorder.has_graph_break:
            if recorder.break_reason is not None:
                self.remember(key, owners, guards, None, None)
                self._warn(recorder.break_reason)
            return outcome.pop()
        try:
            recording, template, lasting = _compile(recorder, outcome, tensors)
        finally:
            recorder.finish()
        if lasting:
            self.remember(key, owners, guards, recording, template)
        return rebuild(template, iter(recording.replay(tensors)))

    def _record(self, recorder: Recorder, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        placeholders, result = Placeholders(arguments, tensors), None
        recorder.arguments = [recorder.give(tensor) for tensor in placeholders.tensors]
        try:
            with observed_by(recorder):
                result = self.function(*placeholders.arguments)
                if reason := _break_reason(recorder, result, placeholders, tensors):
                    recorder.graph_break(reason)
        except BaseException:
            recorder.run_eagerly()
            raise
        finally:
            real_result = placeholders.pass_on(result)
        return real_result if recorder.has_graph_break else result

    def _warn(self, reason: str) -> None:
        if self._warning is not None:
            self._warning.warn(reason)


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _compile(
    recorder: Recorder, outcome: list[Any], tensors: list[Tensor]
) -> tuple[Recording, Any, bool]:
    """The result comes in a list, so that the last reference to it can be dropped here."""
    views = [recorder.view_of(x) for x in tree_leaves(outcome[0]) if isinstance(x, Tensor)]
    template = tree_map(lambda x: _TENSOR_LEAF if isinstance(x, Tensor) else x, outcome.pop())
    device = recorder.device or (tensors[0].device if tensors else host_device())
    recording, lasting = compile_recording(recorder, views, device)
    return recording, template, lasting


def _break_reason(
    recorder: Recorder, result: Any, placeholders: Placeholders, tensors: list[Tensor]
) -> str:
    if recorder.has_graph_break:
        return ""
    for leaf in tree_leaves(result):
        if not isinstance(leaf, _PLAIN):
            return f"returns a {type(leaf).__name__}"
        if isinstance(leaf, Tensor) and leaf._has_history and not recorder.is_history_spent:
            return "returns a result that backward has yet to be called on; use no_grad"
    if placeholders.are_changed():
        return "changes a list or dict that it is given, or the gradient or history of an argument"
    if any(tensor._has_history for tensor in recorder.overwritten):
        return "gives a history to a tensor that outlives it; use no_grad"
    if recorder.guards.has_drawn():
        return "draws random numbers from Python or NumPy"
    if unwatched := recorder.guards.unwatchable():
        return f"uses {unwatched}"
    if recorder.writes_shared_memory(tensors):
        return "changes memory that it reaches in two ways"
    return ""
