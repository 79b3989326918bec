"""Reductions over any axes."""

import builtins
import math
from typing import Any, Literal

from cysinga._core import Tensor, compute_dtype
from cysinga._engine.op import ALL, Op, autocast_dtype, composite, primitive, undo_autocast, upcast
from cysinga._ops import table
from cysinga._ops.arguments import (
    Axes,
    DType,
    Shape,
    bool_,
    float32,
    float64,
    float_for,
    int64,
    method,
    require_tensor,
    some_axes,
)
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.pointwise import where
from cysinga._ops.scans import product_of_others
from cysinga._ops.shapes import reduce
from cysinga._ops.views import SQUEEZE, broadcast_to, reshape
from cysinga._utils.validate import real_number


def _axes(name: str, x: Tensor, axis: Axes) -> Shape:
    require_tensor(name, x)
    return some_axes(name, axis, x.ndim)


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(map(x.shape.__getitem__, axes))


def _finish(result: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return result if keepdims else SQUEEZE(result, axes)


def _moment_dtype(x: Tensor) -> DType:
    return compute_dtype(x.dtype) if x._is_float else float64


# The bare kernels, for results that have no gradient.
REDUCE = Op("reduce", reduce)


def _sum_forward(
    context: Any, x: Tensor, axes: Shape, dtype: DType, divisor: float, keepdims: bool
) -> Tensor:
    if x.requires_grad:
        context.settings = x.shape, axes, divisor
    return reduce("sum", x, axes, dtype, None, divisor, keepdims)


def _sum_backward(context: Any, dy: Tensor) -> Tensor:
    shape, axes, divisor = context.settings
    dy = reshape(dy, [1 if axis in axes else n for axis, n in enumerate(shape)])
    return broadcast_to(dy if divisor == 1 else dy / divisor, shape)


SUM = Op("sum", _sum_forward, _sum_backward, backward_is_ops=True)


@method
def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum. Integers and bools give int64; floats are added in blocks, in float64.

    Args:
        axis: One axis or several, or None for all.
        keepdims: Leave those axes in the result, with length 1.

    Example:
        >>> x = tensor.arange(6).reshape(2, 3)
        >>> x.sum().item(), x.sum(0).tolist(), x.sum(-1, keepdims=True).tolist()
        (15, [3, 5, 7], [[3], [12]])
    """
    if type(x) is not Tensor:  # on a small tensor, even this call would show
        require_tensor("sum", x)
    dtype = float32 if x.dtype is autocast_dtype() else x.dtype if x._is_float else int64
    return SUM(x, some_axes("sum", axis, x.ndim), dtype, 1, keepdims)


@method
def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean. Integers give float32.

    Example:
        >>> x = tensor.arange(6).reshape(2, 3)
        >>> x.mean(1).tolist()
        [1.0, 4.0]
    """
    axes = _axes("mean", x, axis)
    return SUM(x, axes, float_for(x.dtype), _count(x, axes), keepdims)


def _squares_forward(context: Any, x: Tensor, axes: Shape, centred: bool, divisor: float) -> Tensor:
    """Of the distances from 0, or from the mean."""
    dtype = _moment_dtype(x)
    centre = reduce("sum", x, axes, dtype, None, _count(x, axes)) if centred else None
    context.save_for_backward(x, centre)
    context.divisor = divisor
    return reduce("sum_squares", x, axes, dtype, centre, divisor)


def _squares_backward(context: Any, dy: Tensor) -> Any:
    x, centre = context.saved_tensors
    return (x if centre is None else x - centre) * (dy * 2 / context.divisor)


def _squares_composite(x: Tensor, axes: Shape, centred: bool, divisor: float) -> Tensor:
    x = as_type(x, _moment_dtype(x))
    distances = x - mean(x, axes, keepdims=True) if centred else x
    return SUM(table.square(distances), axes, x.dtype, divisor, True)


SUM_SQUARES = Op("sum_squares", _squares_forward, _squares_backward, composite=_squares_composite)


def _variance(name: str, x: Tensor, axis: Axes, ddof: float, keepdims: bool) -> Tensor:
    axes = _axes(name, x, axis)
    divisor = builtins.max(_count(x, axes) - real_number(name, "ddof", ddof), 0)
    return _finish(SUM_SQUARES(x, axes, True, divisor), axes, keepdims)


@method
def var(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance, with the divisor ``count - ddof``. As in NumPy, `ddof` is 0 by default."""
    variance = _variance("var", x, axis, ddof, keepdims)
    return variance if x.dtype is autocast_dtype() else as_type(variance, float_for(x.dtype))


@method
def std(x: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return as_type(table.length(_variance("std", x, axis, ddof, keepdims)), float_for(x.dtype))


def _prod_forward(context: Any, x: Tensor, axes: Shape) -> Tensor:
    context.save_for_backward(x)
    context.axes = axes
    return reduce("prod", x, axes, x.dtype if x._is_float else int64)


def _prod_backward(context: Any, dy: Tensor) -> Tensor:
    return product_of_others(context.saved_tensors[0], context.axes) * dy


PROD = Op("prod", _prod_forward, _prod_backward, backward_is_ops=True)


@method
def prod(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product. Integers and bools give int64."""
    axes = _axes("prod", x, axis)
    return _finish(PROD(undo_autocast(x), axes), axes, keepdims)


def _extreme_forward(context: Any, x: Tensor, axes: Shape, kernel: str) -> Tensor:
    y = reduce(kernel, x, axes, x.dtype)
    context.save_for_backward(x, y)
    context.axes = axes
    return y


def _extreme_backward(context: Any, dy: Tensor) -> Tensor:
    x, y = context.saved_tensors
    chosen = (x == y) | table.isnan(x)
    return where(chosen, upcast(dy) / reduce("sum", chosen, context.axes, int64), 0)


EXTREME = Op("extreme", _extreme_forward, _extreme_backward, backward_is_ops=True)


def _axes_with_elements(name: str, x: Tensor, axis: Axes) -> Shape:
    axes = _axes(name, x, axis)
    if not x.size and _count(x, axes) == 0:
        raise ValueError(f"{name}: shape {x.shape} has no elements along axes {axes}")
    return axes


@method
def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value, or NaN if there is one. Ties share the gradient.

    Example:
        >>> x = tensor.arange(6).reshape(2, 3)
        >>> x.max(0).tolist()
        [3, 4, 5]
    """
    axes = _axes_with_elements("max", x, axis)
    return _finish(EXTREME(x, axes, "max"), axes, keepdims)


@method
def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value, or NaN if there is one. Ties share the gradient."""
    axes = _axes_with_elements("min", x, axis)
    return _finish(EXTREME(x, axes, "min"), axes, keepdims)


@primitive("arg_extreme")
def arg_extreme(x: Tensor, kernel: str, axes: Shape, keepdims: bool) -> Tensor:
    x = x.detach() if len(axes) == 1 else contiguous(x.detach())  # "find" counts in memory order
    return reduce("find", x, axes, int64, reduce(kernel, x, axes, x.dtype), 1, keepdims)


@method
def argmax(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Where the first maximum, or NaN, is. Several axes are counted through in row-major order.

    Example:
        >>> tensor.from_numpy([[0.1, 0.7, 0.2], [0.5, 0.5, 0.0]]).argmax(1).tolist()
        [1, 0]
    """
    return arg_extreme(x, "max", _axes_with_elements("argmax", x, axis), keepdims)


@method
def argmin(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Where the first minimum, or NaN, is. Several axes are counted through in row-major order."""
    return arg_extreme(x, "min", _axes_with_elements("argmin", x, axis), keepdims)


@method
def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    axes = _axes("any", x, axis)
    return _finish(REDUCE("max", as_type(x, bool_), axes, int64) > 0, axes, keepdims)


@method
def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    axes = _axes("all", x, axis)
    return _finish(REDUCE("min", as_type(x, bool_), axes, bool_), axes, keepdims)


@method
def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """``log(sum(exp(x)))``, without overflow."""
    axes = _axes("logsumexp", x, axis)
    return _finish(_logsumexp(undo_autocast(as_type(x, float_for(x.dtype))), axes), axes, keepdims)


@composite("logsumexp", upcast=ALL)
def _logsumexp(x: Tensor, axes: Shape) -> Tensor:
    largest = REDUCE("max", x, axes, x.dtype)
    shift = where(table.isfinite(largest), largest, 0)
    return table.log(sum(table.exp(x - shift), axes, keepdims=True)) + shift


def _abs_forward(context: Any, x: Tensor, axes: Shape) -> Tensor:
    context.save_for_backward(x)
    return reduce("sum_abs", x, axes, x.dtype)


def _abs_backward(context: Any, dy: Tensor) -> Tensor:
    return table.sign(context.saved_tensors[0]) * dy


def _abs_composite(x: Tensor, axes: Shape) -> Tensor:
    return sum(table.abs(x), axes, keepdims=True)


SUM_ABS = Op("sum_abs", _abs_forward, _abs_backward, composite=_abs_composite, backward_is_ops=True)


def vector_norm(x: Tensor, order: float, axes: Shape) -> Tensor:
    """Of a float tensor, keeping the axes. float16 gives float32."""
    x = upcast(x)
    if order == 2:
        return table.length(SUM_SQUARES(x, axes, False, 1))
    if order == 1 or (order == math.inf and _count(x, axes) == 0):
        return SUM_ABS(x, axes)
    if order == 0:
        return SUM(x != 0, axes, x.dtype, 1, True)
    if math.isinf(order):
        return (max if order > 0 else min)(table.abs(x), axes, keepdims=True)
    total = sum(table.abs(x) ** order, axes, keepdims=True)
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / order))


@method
def norm(
    x: Tensor,
    ord: float | Literal["fro"] | None = None,
    axis: Axes = None,
    *,
    keepdims: bool = False,
) -> Tensor:
    """The Euclidean norm over the axes or, with `ord`, that vector norm.

    As in NumPy, `ord` over exactly two axes means a matrix norm: 1 and inf are the largest sums of
    a column and of a row, -1 and -inf the smallest, and "fro" is the Euclidean norm again.
    """
    ord = None if isinstance(ord, str) and ord == "fro" else ord
    axes = _axes("norm", x, axis)
    values = undo_autocast(as_type(x, float_for(x.dtype)))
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
