"""The hooks around a layer's forward."""

from collections.abc import Callable
from typing import Any, Self

from cysinga._engine.hooks import RemovableHandle
from cysinga._engine.observer import graph_break

PreHook = Callable[[Any, tuple[Any, ...]], Any]
ForwardHook = Callable[[Any, tuple[Any, ...], Any], Any]


class Hooks:
    _unwatched = ()  # so that a recording sees them come and go

    def __init__(self) -> None:
        self._before: dict[object, PreHook] = {}
        self._after: dict[object, ForwardHook] = {}

    @classmethod
    def of(cls, layer: Any) -> Self:
        hooks: Self = vars(layer).setdefault("_hooks", cls())
        return hooks

    def add(self, caller: str, hook: Callable[..., Any], *, is_before: bool) -> RemovableHandle:
        return RemovableHandle(caller, self._before if is_before else self._after, hook)

    def around(self, layer: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._before or self._after:
            graph_break("calls a hook")
        for before in list(self._before.values()):
            if (found := before(layer, inputs)) is not None:
                inputs = found if isinstance(found, tuple) else (found,)
        output = layer.forward(*inputs, **named)
        for after in list(self._after.values()):
            if (found := after(layer, inputs, output)) is not None:
                output = found
        return output
