"""Reductions over any axes."""

import builtins
import math
from typing import Any

from cysinga._core import Tensor
from cysinga._engine.function import Function
from cysinga._ops import table
from cysinga._ops.arguments import (
    Axes,
    DType,
    Shape,
    bool_,
    float16,
    float32,
    float64,
    float_for,
    int64,
    method,
    require_tensor,
    some_axes,
)
from cysinga._ops.copies import as_type, contiguous, widened
from cysinga._ops.pointwise import where
from cysinga._ops.scans import product_of_others
from cysinga._ops.views import broadcast_to, without_axes
from cysinga._ops.windows import reduce
from cysinga._utils.validate import real_number


def _axes(name: str, x: Tensor, axis: Axes) -> Shape:
    require_tensor(name, x)
    return some_axes(name, axis, x.ndim)


def _count(x: Tensor, axes: Shape) -> int:
    shape = x.shape
    return math.prod([shape[axis] for axis in axes])


def _finish(result: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return result if keepdims else without_axes(result, axes)


def _total_dtype(x: Tensor) -> DType:
    return x.dtype if x._is_float else int64


class Sum(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, axes: Shape, dtype: DType, divisor: float) -> Tensor:
        context.shape, context.divisor = x.shape, divisor
        return reduce("sum", x, axes, dtype, None, divisor)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        return broadcast_to(dy if context.divisor == 1 else dy / context.divisor, context.shape)


def _sum(x: Tensor, axes: Shape, dtype: DType, divisor: float, keepdims: bool) -> Tensor:
    if x.requires_grad:
        return _finish(Sum.apply(x, axes, dtype, divisor), axes, keepdims)
    return reduce("sum", x, axes, dtype, None, divisor, keepdims)


@method
def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum. Integers and bools give int64; floats are added in blocks, in float64."""
    return _sum(x, _axes("sum", x, axis), _total_dtype(x), 1, keepdims)


@method
def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean. Integers give float32."""
    axes = _axes("mean", x, axis)
    return _sum(x, axes, float_for(x.dtype), _count(x, axes), keepdims)


class SumOfSquares(Function):
    """Of the distances from 0, or from the mean."""

    @staticmethod
    def forward(context: Any, x: Tensor, axes: Shape, centred: bool, divisor: float) -> Tensor:
        dtype = float32 if x.dtype in (float16, float32) else float64
        centre = reduce("sum", x, axes, dtype, None, _count(x, axes)) if centred else None
        context.save_for_backward(x, centre)
        context.divisor = divisor
        return reduce("sum_squares", x, axes, dtype, centre, divisor)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        x, centre = context.saved_tensors
        return (x if centre is None else x - centre) * (dy * 2 / context.divisor)


def _variance(name: str, x: Tensor, axis: Axes, ddof: float, keepdims: bool) -> Tensor:
    axes = _axes(name, x, axis)
    divisor = builtins.max(_count(x, axes) - real_number(name, "ddof", ddof), 0)
    return _finish(SumOfSquares.apply(x, axes, True, divisor), axes, keepdims)


@method
def var(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance, with the divisor ``count - ddof``. As in NumPy, `ddof` is 0 by default."""
    return as_type(_variance("var", x, axis, ddof, keepdims), float_for(x.dtype))


@method
def std(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return as_type(table.length(_variance("std", x, axis, ddof, keepdims)), float_for(x.dtype))


class Product(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, axes: Shape) -> Tensor:
        context.save_for_backward(x)
        context.axes = axes
        return reduce("prod", x, axes, _total_dtype(x))

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        return product_of_others(context.saved_tensors[0], context.axes) * dy


@method
def prod(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product. Integers and bools give int64."""
    axes = _axes("prod", x, axis)
    return _finish(Product.apply(x, axes), axes, keepdims)


class Extreme(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, axes: Shape, kernel: str) -> Tensor:
        y = reduce(kernel, x, axes, x.dtype)
        context.save_for_backward(x, y)
        context.axes = axes
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        x, y = context.saved_tensors
        chosen = (x == y) | table.isnan(x)
        return where(chosen, widened(dy) / reduce("sum", chosen, context.axes, int64), 0)


def _axes_with_elements(name: str, x: Tensor, axis: Axes) -> Shape:
    axes = _axes(name, x, axis)
    if not x.size and _count(x, axes) == 0:
        raise ValueError(f"{name}: shape {x.shape} has no elements along axes {axes}")
    return axes


@method
def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value, or NaN if there is one. Ties share the gradient."""
    axes = _axes_with_elements("max", x, axis)
    return _finish(Extreme.apply(x, axes, "max"), axes, keepdims)


@method
def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value, or NaN if there is one. Ties share the gradient."""
    axes = _axes_with_elements("min", x, axis)
    return _finish(Extreme.apply(x, axes, "min"), axes, keepdims)


def _position_of(kernel: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = tuple(sorted(_axes_with_elements(f"arg{kernel}", x, axis)))
    x = x.detach() if len(axes) == 1 else contiguous(x.detach())  # "find" counts in memory order
    return _finish(reduce("find", x, axes, int64, reduce(kernel, x, axes, x.dtype)), axes, keepdims)


@method
def argmax(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Where the first maximum, or NaN, is. Several axes are counted through in row-major order."""
    return _position_of("max", x, axis, keepdims)


@method
def argmin(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Where the first minimum, or NaN, is. Several axes are counted through in row-major order."""
    return _position_of("min", x, axis, keepdims)


@method
def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    axes = _axes("any", x, axis)
    return _finish(reduce("max", as_type(x, bool_), axes, int64) > 0, axes, keepdims)


@method
def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    axes = _axes("all", x, axis)
    return _finish(reduce("min", as_type(x, bool_), axes, bool_), axes, keepdims)


@method
def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """``log(sum(exp(x)))``, without overflow."""
    axes = _axes("logsumexp", x, axis)
    values = widened(as_type(x, float_for(x.dtype)))
    largest = reduce("max", values, axes, values.dtype)
    shift = where(table.isfinite(largest), largest, 0)
    result = table.log(sum(table.exp(values - shift), axes, keepdims=True)) + shift
    return _finish(as_type(result, float_for(x.dtype)), axes, keepdims)


class SumOfMagnitudes(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, axes: Shape) -> Tensor:
        context.save_for_backward(x)
        return reduce("sum_abs", x, axes, x.dtype)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        return table.sign(context.saved_tensors[0]) * dy


def vector_norm(x: Tensor, order: float, axes: Shape) -> Tensor:
    """Of a float tensor, keeping the axes. float16 gives float32."""
    x = widened(x)
    if order == 2:
        return table.length(SumOfSquares.apply(x, axes, False, 1))
    if order == 1 or (order == math.inf and _count(x, axes) == 0):
        return SumOfMagnitudes.apply(x, axes)
    if order == 0:
        return reduce("sum", x != 0, axes, x.dtype)
    if math.isinf(order):
        return (max if order > 0 else min)(table.abs(x), axes, keepdims=True)
    total = sum(table.abs(x) ** order, axes, keepdims=True)
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / order))


@method
def norm(
    x: Tensor, ord: float | None = None, axis: Axes = None, *, keepdims: bool = False
) -> Tensor:
    """The Euclidean norm over the axes or, with `ord`, that vector norm.

    As in NumPy, `ord` over exactly two axes means a matrix norm: 1 and inf are the largest sums of
    a column and of a row, and -1 and -inf the smallest.
    """
    axes = _axes("norm", x, axis)
    values = as_type(x, float_for(x.dtype))
    order = 2 if ord is None else real_number("norm", "ord", ord)
    if ord is None or len(axes) != 2:
        result = vector_norm(values, order, axes)
    elif abs(order) in (1, math.inf):
        summed, compared = axes if abs(order) == 1 else axes[::-1]
        sums = vector_norm(values, 1, (summed,))
        result = vector_norm(sums, math.copysign(math.inf, order), (compared,))
    else:
        raise ValueError(f"norm: there is no matrix norm {ord} here; flatten for the vector norm")
    return _finish(as_type(result, values.dtype), axes, keepdims)
