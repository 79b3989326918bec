"""Elementwise operations that need more than a row of the table."""

import math
from typing import Literal

import numpy as np

from cysinga._core import Device, Tensor, bind
from cysinga._ops import table
from cysinga._ops.arguments import Operand, bool_, finfo, float64, method, require_tensor
from cysinga._ops.copies import as_type, assign, clone
from cysinga._ops.exchange import as_tensor
from cysinga._utils.validate import real_number

_POWER_ROWS = {1: "positive", 2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


@method
def pow(a: Operand, b: Operand) -> Tensor:
    """``a ** b``. Integers give integers, so there the exponent must not be negative."""
    if isinstance(a, Tensor) and isinstance(b, int | float | np.number):
        if a._is_float and b in _POWER_ROWS:
            result: Tensor = getattr(table, _POWER_ROWS[float(b)])(a)
            return result
        if not a._is_float and isinstance(b, int | np.integer) and b < 0:
            raise ValueError(f"pow: a {a.dtype} tensor has no power {b}; use a float exponent")
    return table.power(a, b)


def _pow_in_place(a: Tensor, b: Operand) -> Tensor:
    result = pow(clone(a), clone(b) if isinstance(b, Tensor) else b)
    return store_result("pow", a, result)


def store_result(name: str, target: Tensor, result: Tensor) -> Tensor:
    """Finish an in-place operator that was computed out of place."""
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"{name}: a {result.dtype} result cannot be stored in place in a {target.dtype} tensor"
        )
    if result.shape != target.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} cannot replace {target.shape}")
    return assign(name, target, result)


def div(a: Operand, b: Operand, rounding: Literal["trunc", "floor"] | None = None) -> Tensor:
    """``a / b``, rounded toward zero for ``"trunc"`` (as SINGA divides integers) or down."""
    forms = {None: table.divide, "trunc": table.truncated_divide, "floor": table.floor_divide}
    if rounding not in forms:
        raise ValueError(f"div: rounding must be None, 'trunc' or 'floor', not {rounding!r}")
    return forms[rounding](a, b)


def _device_among(*operands: Operand) -> Device | None:
    return next((x.device for x in operands if isinstance(x, Tensor)), None)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is true, and `b` elsewhere.

    The three broadcast together.

    Example:
        >>> x = tensor.from_numpy([-1, 2, -3])
        >>> tensor.where(x > 0, x, 0).tolist()
        [0, 2, 0]
    """
    device = _device_among(condition, a, b)
    return table.choose(as_type(as_tensor("where", condition, device, float64), bool_), a, b)


@method
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`. Either may be left out."""
    require_tensor("clip", x)
    if min is None and max is None:
        return clone(x)
    if not x._is_float:
        if x.dtype is not bool_:  # a bound beyond the dtype's range is no bound
            limits = np.iinfo(x.dtype)
            min = limits.min if isinstance(min, int) and min < limits.min else min
            max = limits.max if isinstance(max, int) and max > limits.max else max
        if min is None or max is None:
            return table.minimum(x, max) if min is None else table.maximum(x, min)  # type: ignore[arg-type]
    return table.clamp(x, -math.inf if min is None else min, math.inf if max is None else max)


def isclose(a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    """Whether ``abs(a - b) <= atol + rtol * abs(b)``. An infinity is close only to itself."""
    rtol, atol = real_number("isclose", "rtol", rtol), real_number("isclose", "atol", atol)
    device = _device_among(a, b)
    a, b = (as_type(as_tensor("isclose", x, device, float64), float64) for x in (a, b))
    return (table.abs(a - b) <= atol + rtol * table.abs(b)) & table.isfinite(b) | (a == b)


def nan_to_num(
    x: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """A copy with NaN replaced, and the infinities too: by default, with the largest floats."""
    require_tensor("nan_to_num", x)
    if not x._is_float:
        return clone(x)
    largest = float(finfo(x.dtype).max)
    result = where(x == math.inf, largest if posinf is None else posinf, x)
    result = where(x == -math.inf, -largest if neginf is None else neginf, result)
    return where(table.isnan(x), nan, result)


bind("__pow__", pow)
bind("__ipow__", _pow_in_place)
