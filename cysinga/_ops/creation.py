"""Making tensors. The dtype is float32 unless the values or `dtype` say otherwise."""

import math

import numpy as np
from numpy.typing import DTypeLike

from cysinga._core import Device, Tensor, as_dtype, empty, empty_like, is_float, launch
from cysinga._engine.op import primitive
from cysinga._ops.arguments import (
    Operand,
    Scalar,
    ShapeLike,
    bool_,
    float32,
    float64,
    int64,
    require_tensor,
)
from cysinga._ops.copies import as_type, assign
from cysinga._ops.elementwise import fit_number
from cysinga._ops.table import floor
from cysinga._utils.validate import real_number, whole_number


def _filled(name: str, result: Tensor, value: Operand, requires_grad: bool) -> Tensor:
    assign(name, result, value)
    if requires_grad:
        result.requires_grad = True
    return result


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike = float32,
    *,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of zeros.

    Example:
        >>> tensor.zeros((1, 3), tensor.int32)
        Tensor([[0, 0, 0]], dtype=int32)
    """
    return _filled("zeros", empty(shape, dtype, device), 0, requires_grad)


def ones(
    shape: ShapeLike,
    dtype: DTypeLike = float32,
    *,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of ones."""
    return _filled("ones", empty(shape, dtype, device), 1, requires_grad)


def full(
    shape: ShapeLike,
    value: Scalar,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of one value. A Python bool, int or float gives bool, int64 or float32."""
    if dtype is None:
        whole = int64 if isinstance(value, int) else float32
        dtype = getattr(value, "dtype", bool_ if isinstance(value, bool) else whole)
    return _filled("full", empty(shape, dtype, device), value, requires_grad)


def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape, dtype, device and memory order of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape, dtype, device and memory order of `x`."""
    return full_like(x, 1, dtype)


def full_like(x: Tensor, value: Scalar, dtype: DTypeLike | None = None) -> Tensor:
    """One value, with the shape, dtype, device and memory order of `x`."""
    require_tensor("full_like", x)
    return assign("full_like", empty_like(x, dtype), value)


@primitive("iota")
def count_up(count: int, device: Device | None) -> Tensor:
    result = empty(count, int64, device)
    launch("iota", (result,))
    return result


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Evenly spaced values, like ``range``. Integers give int64.

    Example:
        >>> tensor.arange(3).tolist(), tensor.arange(0, 1, 0.25).tolist()
        ([0, 1, 2], [0.0, 0.25, 0.5, 0.75])
    """
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ValueError("arange: the step must not be 0")
    if all(isinstance(value, int | np.integer) for value in (start, stop, step)):
        start, stop, step = int(start), int(stop), int(step)
        count, dtype = max(0, -((start - stop) // step)), as_dtype(dtype or int64)
        for end in (start, start + (count - 1) * step) if count else ():
            fit_number("arange", end, dtype)
        return as_type(count_up(count, device) * step + start, dtype)
    start, stop, step = (real_number("arange", "each bound", x) for x in (start, stop, step))
    if not math.isfinite((stop - start) / step):
        raise ValueError(f"arange: there is no end to the steps of {step} from {start} to {stop}")
    counts = as_type(count_up(max(0, math.ceil((stop - start) / step)), device), float64)
    return as_type(counts * step + start, dtype or float32)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    *,
    endpoint: bool = True,
    dtype: DTypeLike = float32,
    device: Device | None = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    num = whole_number("linspace", "num", num, least=0)
    start, stop = real_number("linspace", "start", start), real_number("linspace", "stop", stop)
    counts = as_type(count_up(num, device), float64)
    values = counts * ((stop - start) / max(1, num - 1 if endpoint else num)) + start
    if endpoint and num > 1:
        values[-1] = stop
    return as_type(values if is_float(dtype) else floor(values), dtype)


def eye(
    rows: int,
    columns: int | None = None,
    k: int = 0,
    dtype: DTypeLike = float32,
    *,
    device: Device | None = None,
) -> Tensor:
    """Ones on the `k`-th diagonal, and zeros elsewhere."""
    result = zeros((rows, rows if columns is None else columns), dtype, device=device)
    assign("eye", result.diagonal(k), 1)
    return result
