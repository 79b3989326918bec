"""Turning a row of the elementwise table into a function, a method and operators."""

from collections.abc import Callable
from typing import Any

from cysinga._core import Tensor, bind
from cysinga._engine.autograd import check_writable
from cysinga._ops.arguments import AnyFunction, Operand
from cysinga._ops.copies import assign, clone
from cysinga._ops.elementwise import Elementwise
from cysinga._ops.row import Row

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

ROWS: list[Row] = []  # for a device that compiles them at run time


def unary(
    name: str, expression: str, *gradients: str, doc: str = "", operator: str = "", **options: Any
) -> Callable[[Operand], Tensor]:
    """With a `doc`, the function is public, and also a method."""
    op = _defined(Row(name, 1, expression, gradients, **options))

    def function(x: Operand) -> Tensor:
        return op(x)

    if doc:
        bind(name, function)
    if operator:
        bind(f"__{operator}__", op)
    return _named(function, name, doc)


def binary(
    name: str, expression: str, *gradients: str, doc: str = "", operator: str = "", **options: Any
) -> Callable[[Operand, Operand], Tensor]:
    op = _defined(Row(name, 2, expression, gradients, **options))

    def function(a: Operand, b: Operand) -> Tensor:
        return op(a, b)

    if operator:
        bind(f"__{operator}__", op.operator)
    if operator and operator not in _COMPARISONS:
        bind(f"__i{operator}__", lambda target, other: _update(op, target, other))
    return _named(function, name, doc)


def ternary(
    name: str, expression: str, *gradients: str, **options: Any
) -> Callable[[Operand, Operand, Operand], Tensor]:
    return _defined(Row(name, 3, expression, gradients, **options))


def _defined(row: Row) -> Elementwise:
    ROWS.append(row)
    return Elementwise(row)


def _update(op: Elementwise, target: Tensor, other: Operand) -> Tensor:
    check_writable(op.__name__, target)
    if op.update(target, other):
        return target
    # Backward may want the old values, which are about to go.
    if isinstance(other, Tensor) and other._shares_block(target):
        other = clone(other)
    return assign(op.__name__, target, op(clone(target), other))


def _named(function: AnyFunction, name: str, doc: str) -> AnyFunction:
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "cysinga.tensor", doc
    return function
