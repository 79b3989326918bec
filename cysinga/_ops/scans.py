"""Running totals along an axis."""

import math
from typing import Any

from cysinga._core import Tensor, empty, launch
from cysinga._engine.op import Op, undo_autocast
from cysinga._ops.arguments import Shape, float64, int64, method
from cysinga._ops.copies import as_type, assign
from cysinga._ops.creation import ones_like, zeros_like
from cysinga._ops.views import along_one_axis, around, flip, moveaxis, narrow, reshape


def _scan(x: Tensor, axis: int, product: bool) -> Tensor:
    result = empty(x.shape, x.dtype if x._is_float else int64, x.device)
    if x.size:
        lanes = around(x, axis)
        launch("scan", (reshape(result, lanes),), (reshape(x, lanes),), (product,))
    return result


def product_of_others(x: Tensor, axes: Shape) -> Tensor:
    """For each element, the float64 product of the rest along `axes`, found without dividing."""
    ends = range(-len(axes), 0)
    moved = moveaxis(as_type(x, float64), axes, ends)
    split = x.ndim - len(axes)
    rows = reshape(moved, math.prod(moved.shape[:split]), math.prod(moved.shape[split:]))
    others = ones_like(rows)
    others[:, 1:] = CUMPROD(rows[:, :-1], 1)
    others[:, :-1] *= CUMPROD(rows[:, :0:-1], 1)[:, ::-1]
    return moveaxis(reshape(others, moved.shape), ends, axes)


def _cumsum_forward(context: Any, x: Tensor, axis: int) -> Tensor:
    context.axis = axis
    return _scan(x, axis, False)


def _cumsum_backward(context: Any, dy: Tensor) -> Tensor:
    return flip(CUMSUM(flip(dy, context.axis), context.axis), context.axis)


CUMSUM = Op("cumsum", _cumsum_forward, _cumsum_backward, backward_is_ops=True)


def _cumprod_forward(context: Any, x: Tensor, axis: int) -> Tensor:
    y = _scan(x, axis, True)
    context.save_for_backward(x, y)
    context.axis = axis
    return y


def _cumprod_backward(context: Any, dy: Tensor) -> Tensor:
    """dx[i] = y[i - 1] * s[i], where s[i] = dy[i] + x[i + 1] * s[i + 1]. Nothing is divided by
    x, which may be 0: each round doubles how far s has looked ahead."""
    (x, y), axis = context.saved_tensors, context.axis
    length = x.shape[axis]

    def shifted(values: Tensor, by: int, fill: Any = zeros_like) -> Tensor:
        result: Tensor = fill(values)
        kept = max(length - abs(by), 0)
        source = narrow(values, axis, max(-by, 0), kept)
        assign("cumprod", narrow(result, axis, max(by, 0), kept), source)
        return result

    sums, factors, reach = as_type(dy, float64), shifted(as_type(x, float64), -1), 1
    while reach < length:
        sums, factors = (
            sums + factors * shifted(sums, -reach),
            factors * shifted(factors, -reach),
        )
        reach *= 2
    return shifted(y, 1, ones_like) * sums


CUMPROD = Op("cumprod", _cumprod_forward, _cumprod_backward, backward_is_ops=True)


@method
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """The running sum along an axis, or of the flattened tensor, kept in 64 bits."""
    x, axis = along_one_axis("cumsum", x, axis)
    return CUMSUM(undo_autocast(x), axis)


@method
def cumprod(x: Tensor, axis: int | None = None) -> Tensor:
    """The running product along an axis, or of the flattened tensor, kept in 64 bits."""
    x, axis = along_one_axis("cumprod", x, axis)
    return CUMPROD(undo_autocast(x), axis)
