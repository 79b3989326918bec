"""Writing values to the places that indices name, and combining those that meet."""

from typing import Any, Literal

import numpy as np

from cysinga._core import Tensor, compute_dtype, copy_of, launch, promote_types
from cysinga._engine.autograd import GradientError, is_grad_enabled
from cysinga._engine.op import Op
from cysinga._ops.arguments import Operand, bounds, int32, int64, method, one_axis, require_tensor
from cysinga._ops.checks import require_none
from cysinga._ops.copies import as_type
from cysinga._ops.creation import ones_like, zeros, zeros_like
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.selection import (
    PUT,
    SCATTER_ADD,
    TAKE,
    Selection,
    addends_for,
    along_axis,
    as_indices,
    values_for,
    whole_slices,
)
from cysinga._ops.views import broadcast_to
from cysinga._utils.validate import whole_number

Reduce = Literal["sum", "prod", "mean", "amax", "amin"]

_KERNELS = {"prod": "put_prod", "amax": "put_max", "amin": "put_min"}


def _forward(
    context: Any, x: Tensor, values: Tensor, selection: Selection, index: Tensor, reduce: str
) -> Tensor:
    y = selection.put(_KERNELS[reduce], copy_of(x), values, (index,))
    context.save_for_backward(x, values, index, None if reduce == "prod" else y)
    context.selection = selection
    return y


def _backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    (x, values, index, y), selection = context.saved_tensors, context.selection

    def summed(own: Tensor, scattered: Tensor) -> Tensor:
        return SCATTER_ADD(as_type(own, dy.dtype), as_type(scattered, dy.dtype), selection, index)

    def met(total: Tensor) -> Tensor:
        return TAKE(total, selection, index)

    if y is not None:  # ties share the gradient
        own, scattered = (x == y) | x.isnan(), (values == met(y)) | values.isnan()
        share = dy / summed(own, scattered)
        return where(own, share, 0), where(scattered, met(share), 0)

    # Each factor gets the product of the others, in which zeros are counted and not divided by.
    factors = where(x == 0, 1, x), where(values == 0, 1, values)
    product = dy * SCATTER_REDUCE(*factors, selection, index, "prod")
    count = summed(x == 0, values == 0)
    nought = summed(where(x == 0, x, 0), where(values == 0, values, 0))  # 0, but with a gradient
    if is_grad_enabled():
        problem = "scatter: a product of several zeros has no second derivatives here"
        require_none(count > 1, lambda _: GradientError(problem))
    return (
        product / factors[0] * where(count == (x == 0), 1, nought),
        met(product) / factors[1] * where(met(count) == (values == 0), 1, met(nought)),
    )


SCATTER_REDUCE = Op("scatter_reduce", _forward, _backward, backward_is_ops=True)


def _identity(reduce: str, x: Tensor) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    return bounds(x)[reduce == "amin"]


@method
def scatter(
    x: Tensor,
    indices: Operand,
    values: Operand,
    axis: int,
    *,
    reduce: Reduce | None = None,
    include_self: bool = True,
) -> Tensor:
    """A copy of `x` with `values` written at the places that `gather` would read.

    For ``axis=1``, ``result[i, indices[i, j]] = values[i, j]``. The other axes broadcast.

    Args:
        reduce: How the values that go to one place are combined. Without it, the last one stays.
            The mean of integers is rounded down.
        include_self: Whether what `x` has at such a place is among those that are combined.

    Example:
        >>> x, values = tensor.zeros(3), tensor.from_numpy(np.float32([1, 2, 5]))
        >>> x.scatter([2, 0, 0], values, 0).tolist()
        [5.0, 0.0, 1.0]
        >>> x.scatter([2, 0, 0], values, 0, reduce="mean", include_self=False).tolist()
        [3.5, 0.0, 1.0]
    """
    selection, index = along_axis("scatter", x, indices, axis)
    if reduce is None:
        return PUT(x, values_for(selection, x, values), selection, index)
    if reduce not in ("sum", "mean", *_KERNELS):
        raise ValueError(f"scatter: reduce must be sum, prod, mean, amax or amin, not {reduce!r}")
    dtype = promote_types(compute_dtype(x.dtype), int32)
    start, addends = as_type(x, dtype), as_type(addends_for(selection, x, values), dtype)

    def filled(target: Tensor, value: float) -> Tensor:
        return PUT(target, values_for(selection, target, value), selection, index)

    start = start if include_self else filled(start, _identity(reduce, start))
    if reduce in _KERNELS:
        return as_type(SCATTER_REDUCE(start, addends, selection, index, reduce), x.dtype)
    total = SCATTER_ADD(start, addends, selection, index)
    if reduce == "mean":
        own = ones_like(x, int32) if include_self else zeros_like(x, int32)
        count = SCATTER_ADD(own, values_for(selection, own, 1), selection, index).clip(1)
        total = total / count if x._is_float else total // count
    return as_type(total, x.dtype)


@method
def index_add(x: Tensor, indices: Operand, values: Operand, axis: int) -> Tensor:
    """A copy of `x` with `values` added to the slices that `take` would read. Repeats add up.

    For ``axis=0`` and a vector of indices, ``result[indices[i]] += values[i]``.

    Example:
        >>> tensor.zeros((3, 2)).index_add([2, 0, 2], tensor.ones((3, 2)), 0).tolist()
        [[1.0, 1.0], [0.0, 0.0], [2.0, 2.0]]
    """
    require_tensor("index_add", x)
    index, axis = as_indices("index_add", indices, x), one_axis("index_add", axis, x.ndim)
    selection, index = whole_slices("index_add", x, index, axis)
    return SCATTER_ADD(x, addends_for(selection, x, values), selection, index)


def bincount(x: Tensor, weights: Operand | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2, ... is in a vector of integers, or the sum of its `weights`.

    The result's length is one more than the largest value, which is read on the host.

    Example:
        >>> tensor.bincount(tensor.from_numpy([3, 0, 3]), minlength=5).tolist()
        [1, 0, 0, 2, 0]
    """
    require_tensor("bincount", x)
    if x.ndim != 1:
        raise ValueError(f"bincount: expected a vector, not shape {x.shape}")
    if x._is_float:
        raise TypeError(f"bincount: expected integers, not {x.dtype}")
    x, length = as_type(x, int64), whole_number("bincount", "minlength", minlength, least=0)
    if x.size and (least := x.min().item()) < 0:
        raise ValueError(f"bincount: the values must not be negative, unlike {least}")
    length = max(length, x.max().item() + 1 if x.size else 0)
    if weights is None:
        counts, one = zeros(length, int64, device=x.device), ones_like(x[:1])
        launch("put_add", (counts,), (broadcast_to(one, x.shape), x), (0,))  # x is checked already
        return counts
    weights = as_tensor("bincount", weights, x.device, np.dtype("float64"))
    if weights.shape != x.shape:
        raise ValueError(f"bincount: weights of shape {weights.shape} do not match {x.shape}")
    dtype = weights.dtype if weights._is_float else "float64"
    return index_add(zeros(length, dtype, device=x.device), x, weights, 0)
