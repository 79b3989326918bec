"""Sorting, and what follows from it. It is stable, and NaN counts as the largest value."""

from typing import Literal

import numpy as np

from cysinga._core import Tensor, empty, launch
from cysinga._engine.op import hinted, primitive
from cysinga._ops import table
from cysinga._ops.arguments import (
    Operand,
    bool_,
    float64,
    float_for,
    int64,
    method,
    replaced,
    require_tensor,
)
from cysinga._ops.checks import require_none
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import full, ones_like, zeros
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.selection import gather, take
from cysinga._ops.views import along_one_axis, flatten, moveaxis, narrow, reshape, squeeze, swapaxes
from cysinga._utils.validate import real_number, whole_number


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


@hinted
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


@method
def quantile(
    x: Tensor,
    q: Operand,
    axis: int | None = None,
    *,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The value that a fraction `q` of the others lie below, or NaN if any is, as in NumPy.

    Several fractions give a new first axis. Integers give float32.

    Args:
        method: What is taken between two values.

    Example:
        >>> tensor.arange(5.0).quantile([0.5, 0.625]).tolist()
        [2.0, 2.5]
    """
    lines, along = along_one_axis("quantile", x, axis)
    if not (length := lines.shape[along]):
        raise ValueError(f"quantile: shape {x.shape} has no elements along axis {axis}")
    if method not in ("linear", "lower", "higher", "nearest", "midpoint"):
        raise ValueError(f"quantile: there is no method {method!r}")
    fractions = _fractions(q, x)
    places = fractions * (length - 1)
    places = table.round(places) if method == "nearest" else places
    low = table.ceil(places) if method == "higher" else table.floor(places)
    high = low if method == "lower" else table.ceil(places)
    lines = moveaxis(lines, along, -1)
    order = first_indices(lines, lines.ndim - 1, length, False)

    def at(ranks: Tensor) -> Tensor:
        chosen = gather(lines, take(order, as_type(flatten(ranks), int64), -1), -1)
        return as_type(chosen, float64)

    below, above, last = at(low), at(high), at(full((), length - 1, device=x.device))
    share = 0.5 if method == "midpoint" else flatten(places - low)
    result = where(flatten(low == high), below, below + (above - below) * share)
    result = moveaxis(as_type(where(table.isnan(last), last, result), float_for(x.dtype)), -1, 0)
    kept = (1,) * x.ndim if axis is None else replaced(x.shape, along, 1)
    return reshape(result, fractions.shape + (kept if keepdims else result.shape[1:]))


def _fractions(q: Operand, x: Tensor) -> Tensor:
    if not isinstance(q, Tensor):  # as fills, which a recording can hold
        numbers = [real_number("quantile", "q", each) for each in np.ravel(np.asarray(q)).tolist()]
        filled = zeros(len(numbers), float64, device=x.device)
        for place, number in enumerate(numbers):
            filled[place] = number
        q = reshape(filled, np.shape(np.asarray(q)))
    outside = ~((q >= 0) & (q <= 1))
    require_none(outside, lambda _: ValueError("quantile: q must be from 0 to 1"))
    return where(outside, 0, as_type(q, float64))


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
    return reshape(bisect(ordered.detach(), flatten(wanted), side), wanted.shape)


def bisect(ordered: Tensor, wanted: Tensor, side: str) -> Tensor:
    """`searchsorted` along the last axis of both."""
    places, length = zeros(wanted.shape, int64, device=ordered.device), ordered.shape[-1]
    for bit in reversed(range(length.bit_length())):
        further = table.minimum(places + 2**bit, length)
        passed = gather(ordered, further - 1, -1)
        goes_on = _before(passed, wanted) if side == "left" else ~_before(wanted, passed)
        places = where(goes_on, further, places)
    return places


def _before(a: Tensor, b: Tensor) -> Tensor:
    return ~((a >= b) | table.isnan(a))
