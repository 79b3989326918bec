"""Where the ONNX form of an operation is declared.

An Op's rule replaces all that was traced within one call of it. An Op with no rule is traced
through its composite, and down to its launches. A kernel's rule gives what one launch wrote.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cysinga._engine.op import Op
from cysinga._ops.arguments import AnyFunction
from cysinga.onnx._export.values import Value


class Launch(NamedTuple):
    """The inputs of a launch, with a Value for each tensor, and the tensor that it writes."""

    result: Any
    inputs: list[Any]
    ints: tuple[int, ...]
    reals: tuple[float, ...]


class ViewRule(NamedTuple):
    """How a view's value follows from its source's, and back again after a write to the view."""

    read: Callable[[Value], Value]
    # From the source's old value and the view's new one. None finds the places by reading them.
    write: Callable[[Value, Value], Value] | None = None


KERNELS: dict[str, Callable[[Launch], Value]] = {}
RULES: dict[Op[..., Any], Callable[..., Any]] = {}


def kernel(*names: str) -> Callable[[AnyFunction], AnyFunction]:
    def register(translate: AnyFunction) -> AnyFunction:
        KERNELS.update(dict.fromkeys(names, translate))
        return translate

    return register


def rule(*ops: Op[..., Any]) -> Callable[[AnyFunction], AnyFunction]:
    """The rule is called with what the op returned, and then its arguments, with a Value for each
    tensor. It returns None to have the op traced instead, or else by the op's kind:

    - a Value for each tensor in the result;
    - the ViewRule from the first argument to the result;
    - the new Value of the first argument.
    """

    def register(translate: AnyFunction) -> AnyFunction:
        RULES.update(dict.fromkeys(ops, translate))
        return translate

    return register
