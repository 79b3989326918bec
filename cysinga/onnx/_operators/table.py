"""The table of operators. A mapping's signature says all that the importer needs to know.

Its positional parameters are the inputs, and their annotations say in what form they come. Its
parameters are also the attributes that it honours, so one that a later opset turned into an input
needs no more code, and `Literal` limits an attribute's values. Whatever a mapping does not name is
refused. Results are cast to the dtype that ONNX gives them.

The interpreter fills in these keywords, where a mapping has them: `version`, `outputs` (how many),
`result_type`, and `device`, `training` and `updates_stats` from its `Context`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

from numpy.typing import NDArray

from cysinga import tensor
from cysinga._engine.observer import unobserved
from cysinga._engine.op import upcast
from cysinga.device import Device
from cysinga.tensor import Tensor

Array: TypeAlias = NDArray[Any]
# An array is a small value that follows from shapes and constants alone, so it is the same in
# every replay of a recording.
Value: TypeAlias = Tensor | Array

_Function = TypeVar("_Function", bound=Callable[..., Any])


def as_stored(value: Value, device: Device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.size == 1:
        return tensor.full(value.shape, value.item(), value.dtype, device=device)
    with unobserved():
        return tensor.from_numpy(value, device)


def on_device(value: Value, device: Device) -> Tensor:
    """float16 is computed in float32, and rounded only by a Cast or at an output."""
    return upcast(as_stored(value, device))


def on_host(value: Value, _: object = None) -> Array:
    """Reading a tensor is a graph break, so shapes that depend on data stay right."""
    return tensor.to_numpy(value) if isinstance(value, Tensor) else value


class Slot(NamedTuple):
    """The form in which an input comes, and what that says about an initializer given for it."""

    convert: Callable[[Value, Device], Any]
    role: Literal["data", "weight", "statistic", "setting", "host"]


_DATA = Slot(on_device, "data")
Weight = Annotated[Tensor, Slot(on_device, "weight")]
Statistic = Annotated[Tensor, Slot(as_stored, "statistic")]
Setting = Annotated[Tensor, Slot(on_device, "setting")]
Either = Annotated[Value, Slot(lambda value, _: value, "data")]
EitherSetting = Annotated[Value, Slot(lambda value, _: value, "setting")]
Numbers = Annotated[list[Any], Slot(lambda value, _: on_host(value).ravel().tolist(), "host")]
Number = Annotated[Any, Slot(lambda value, _: on_host(value).item(), "host")]


@dataclass
class Operator:
    """A mapping, and what its signature cannot say.

    Attributes:
        outputs: How many it can give, or None for any number.
        ignoring: Attributes that it need not see: `result_type` covers them, or `refuses` does,
            or they have no effect on our dtypes.
        folds: Whether to run it on the host when all its inputs are there.
        since: The first version of the operator that has this meaning.
        refuses: Given all the attributes, the names of any that it cannot honour.
    """

    function: Callable[..., Any]
    outputs: int | None = 1
    ignoring: tuple[str, ...] = ()
    folds: bool = True
    since: int = 1
    refuses: Callable[[Mapping[str, Any]], Iterable[str]] | None = None

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function, eval_str=True).parameters)

    def slot(self, position: int) -> Slot | None:
        """None if the mapping does not take that input."""
        slots, variadic = self._slots
        return slots[position] if position < len(slots) else slots[-1] if variadic else None

    def choices(self, attribute: str) -> tuple[Any, ...] | None:
        """The values that it honours, or None for any."""
        if attribute not in self.parameters:
            return None if attribute in self.ignoring else ()
        hint = self.parameters[attribute].annotation
        return get_args(hint) if get_origin(hint) is Literal else None

    @cached_property
    def _slots(self) -> tuple[list[Slot], bool]:
        inputs = [p for p in self.parameters.values() if p.kind < p.KEYWORD_ONLY]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in inputs)
        return [_slot_in(p.annotation) or _DATA for p in inputs], variadic


def _slot_in(hint: Any) -> Slot | None:
    if isinstance(hint, Slot):
        return hint
    return next(filter(None, map(_slot_in, get_args(hint))), None)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **options: Any) -> Callable[[_Function], _Function]:
    """Enter a mapping in the table, with the options of `Operator`."""

    def enter(function: _Function) -> _Function:
        OPERATORS[name] = Operator(function, **options)
        return function

    return enter
