"""Sorting, and what follows from it. It is stable, and NaN counts as the largest value."""

from typing import Literal

from cysinga._core import Tensor, empty, launch
from cysinga._engine.op import primitive
from cysinga._ops import table
from cysinga._ops.arguments import Operand, bool_, float64, float_for, int64, method, require_tensor
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import ones_like, zeros
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.selection import gather, take
from cysinga._ops.views import along_one_axis, flatten, narrow, reshape, squeeze, swapaxes
from cysinga._utils.validate import whole_number


@primitive("argsort")
def first_indices(x: Tensor, axis: int, count: int, descending: bool) -> Tensor:
    rows = contiguous(swapaxes(x.detach(), axis, -1))
    indices = empty((*rows.shape[:-1], count), int64, x.device)
    if indices.size:
        matrices = reshape(indices, -1, count), reshape(rows, -1, rows.shape[-1])
        launch("argsort", matrices[:1], matrices[1:], (bool(descending),))
    return swapaxes(indices, axis, -1)


@method
def argsort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The indices that sort `x` along an axis."""
    x, axis = along_one_axis("argsort", x, axis)
    return first_indices(x, axis, x.shape[axis], descending)


@method
def sort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """A copy that is sorted along an axis."""
    x, axis = along_one_axis("sort", x, axis)
    return gather(x, first_indices(x, axis, x.shape[axis], descending), axis)


@method
def topk(
    x: Tensor, k: int, axis: int | None = -1, *, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest (or smallest) values along an axis, best first, and their indices.

    Example:
        >>> values, indices = tensor.from_numpy([5, 9, 1, 7]).topk(2)
        >>> values.tolist(), indices.tolist()
        ([9, 7], [1, 3])
    """
    x, axis = along_one_axis("topk", x, axis)
    if whole_number("topk", "k", k, least=0) > x.shape[axis]:
        raise ValueError(f"topk: k is {k}, but axis {axis} of shape {x.shape} has fewer elements")
    indices = first_indices(x, axis, k, largest)
    return gather(x, indices.clone(), axis), indices


def median(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the middle two, or NaN if any is. Integers give float32."""
    lines, along = along_one_axis("median", x, axis)
    if not (length := lines.shape[along]):
        raise ValueError(f"median: shape {x.shape} has no elements along axis {axis}")
    ordered = sort(lines, along)
    middle = narrow(ordered, along, (length - 1) // 2, 2 - length % 2)
    last = narrow(ordered, along, length - 1, 1)
    result = where(table.isnan(last), last, as_type(middle, float64).mean(along, keepdims=True))
    result = as_type(result, float_for(x.dtype))
    if not keepdims:
        return squeeze(result, along)
    return reshape(result, (1,) * x.ndim) if axis is None else result


def unique(x: Tensor) -> Tensor:
    """The distinct values, in order. All NaNs count as one."""
    require_tensor("unique", x)
    ordered = sort(flatten(x))
    is_first = ones_like(ordered, bool_)
    is_first[1:] = (ordered[1:] != ordered[:-1]) & ~table.isnan(ordered[:-1])
    return ordered[is_first]


def searchsorted(
    ordered: Tensor, values: Operand, side: Literal["left", "right"] = "left"
) -> Tensor:
    """For each value, the first (or last) place in a sorted vector at which it could go."""
    require_tensor("searchsorted", ordered)
    if ordered.ndim != 1:
        raise ValueError(f"searchsorted: expected a vector first, not shape {ordered.shape}")
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    floats = ordered.dtype if ordered._is_float else float64
    wanted = as_tensor("searchsorted", values, ordered.device, floats)
    places, length = zeros(wanted.shape, int64, device=ordered.device), len(ordered)
    for bit in reversed(range(length.bit_length())):
        further = table.minimum(places + 2**bit, length)
        passed = take(ordered.detach(), further - 1)
        goes_on = _before(passed, wanted) if side == "left" else ~_before(wanted, passed)
        places = where(goes_on, further, places)
    return places


def _before(a: Tensor, b: Tensor) -> Tensor:
    return ~((a >= b) | table.isnan(a))
