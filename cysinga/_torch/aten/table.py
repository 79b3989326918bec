"""The table from ATen's operations to ours.

A rule's function takes the positional arguments of the operation's schema, with their defaults
filled in, and those keyword-only ones that it names. `dtype`, if it names that as keyword-only, is
that of the traced result. It changes no operand, and its results may have any strides, or be an
operand: the graph is functional, and a segment lays out whatever PyTorch gets to see.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from cysinga._core import Tensor, alias, is_float
from cysinga._engine.autograd import compute_gradients, set_grad_enabled
from cysinga._ops.arguments import DType, Shape

Kind = Literal[
    "view",  # costs nothing, and is repeated on whichever side needs it
    "copy",  # takes operands in their own dtypes
    "compute",  # takes 16-bit floats as float32
    "pointwise",  # takes operands in the dtype that PyTorch promotes them to
]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Traced(NamedTuple):
    """What tracing knows of a tensor. Lengths that may vary are those of the first call."""

    shape: Shape
    dtype: DType
    order: Shape | None  # its axes from the innermost out, if it is dense

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)


class Rule(NamedTuple):
    function: Callable[..., Any]
    kind: Kind
    when: Callable[..., Any] | None  # it takes arguments by their names, and `result`
    keywords: tuple[str, ...]


RULES: dict[str, Rule] = {}


def rule(
    names: str, kind: Kind = "compute", when: Callable[..., Any] | None = None
) -> Callable[[_Function], _Function]:
    """A name is in the namespace aten, and has the overload "default", unless it says otherwise."""

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        for name in names.split():
            full = (name if "::" in name else f"aten::{name}").removesuffix(".default")
            assert full not in RULES, full
            RULES[full] = Rule(function, kind, when, keywords)
        return function

    return register


def gives_floats(result: Traced) -> bool:
    return result.is_float


def transposed(linear: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> Tensor:
    """The gradient of a linear function at `x`. A recording drops the forward pass, as dead."""
    x, previous = alias(x), set_grad_enabled(True)
    try:
        x.requires_grad = True
        (dx,) = compute_gradients([linear(x)], [dy], [x], False)
    finally:
        set_grad_enabled(previous)
    assert dx is not None
    return dx
