"""Putting tensors together, taking them apart, and repeating or padding them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from cysinga._core import Tensor, empty, launch, promote_types
from cysinga._engine.op import Op, composite, hinted
from cysinga._ops import table
from cysinga._ops.arguments import (
    Axes,
    Operand,
    Scalar,
    ShapeLike,
    int64,
    method,
    one_axis,
    replaced,
    require_tensor,
)
from cysinga._ops.copies import as_type, assign, clone, contiguous
from cysinga._ops.creation import count_up, full, zeros
from cysinga._ops.pointwise import clip, where
from cysinga._ops.scans import cumsum
from cysinga._ops.selection import as_indices, scatter_add, take
from cysinga._ops.views import along_one_axis, broadcast_to, expand_dims, flatten, narrow, reshape
from cysinga._utils.validate import whole_number, whole_numbers

_PARTS_PER_LAUNCH = 11


def _concatenate_forward(context: Any, axis: int, *parts: Tensor) -> Tensor:
    lengths = [part.shape[axis] for part in parts]
    context.axis, context.lengths = axis, lengths
    first = parts[0]
    result = empty(
        replaced(first.shape, axis, sum(lengths)),
        promote_types(*(part.dtype for part in parts)),
        first.device,
        channels_last=first.ndim == 4 and first._is_channels_last and not first.is_contiguous(),
    )
    groups = [parts[n : n + _PARTS_PER_LAUNCH] for n in range(0, len(parts), _PARTS_PER_LAUNCH)]
    lengths = [sum(part.shape[axis] for part in group) for group in groups]
    places = _pieces(result, axis, lengths) if len(groups) > 1 else [result]
    for group, place in zip(groups, places, strict=True):
        launch("concatenate", (place,), group, (axis,))
    return result


def _concatenate_backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_pieces(dy, context.axis, context.lengths)


CONCATENATE = Op("concatenate", _concatenate_forward, _concatenate_backward, backward_is_ops=True)


def _pieces(x: Tensor, axis: int, lengths: list[int]) -> list[Tensor]:
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def _parts(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{name}: there must be at least one tensor")
    for part in parts:
        require_tensor(name, part, "each part")
    return parts


@hinted
def concatenate(tensors: Iterable[Tensor], axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have, or flattened for None.

    Example:
        >>> tensor.concatenate([tensor.ones((2, 3)), tensor.ones((2, 4))], 1).shape
        (2, 7)
    """
    parts = _parts("concatenate", tensors)
    if axis is None:
        parts, axis = [flatten(part) for part in parts], 0
    first = parts[0].shape
    axis = one_axis("concatenate", axis, len(first))
    for part in parts:
        if part.ndim != len(first) or replaced(part.shape, axis) != replaced(first, axis):
            raise ValueError(f"concatenate: shapes {first} and {part.shape} differ off axis {axis}")
    return CONCATENATE(axis, *parts)


@hinted
def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis.

    Example:
        >>> tensor.stack([tensor.ones(3), tensor.zeros(3)]).shape
        (2, 3)
    """
    parts = _parts("stack", tensors)
    axis = one_axis("stack", axis, parts[0].ndim + 1)
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(f"stack: shapes {parts[0].shape} and {part.shape} differ")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@method
def split(x: Tensor, sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    """Views of that many equal parts or, for a list of indices, of the parts between them."""
    x, axis = along_one_axis("split", x, axis)
    length = x.shape[axis]
    if np.ndim(sections) == 0:
        count = whole_number("split", "sections", sections, least=1)  # type: ignore[arg-type]
        if length % count:
            raise ValueError(f"split: axis {axis} of shape {x.shape} has no {count} equal parts")
        return _pieces(x, axis, [length // count] * count)
    edges = (0, *whole_numbers("split", "each index", sections), length)
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise(edges)]


def _repeated(x: Tensor, axis: int, count: int, *, each: bool) -> Tensor:
    """Repeat each element along an axis, or the whole run. The result is a copy."""
    shape = x.shape
    spread = expand_dims(x, axis + each)
    copies = contiguous(broadcast_to(spread, replaced(spread.shape, axis + each, count)))
    copies = clone(copies) if copies._shares_block(x) else copies
    return reshape(copies, replaced(shape, axis, shape[axis] * count))


@method
def tile(x: Tensor, repeats: ShapeLike) -> Tensor:
    """`x` laid side by side, the given number of times along each of the last axes."""
    require_tensor("tile", x)
    counts = [
        whole_number("tile", "each count", n, 0)
        for n in whole_numbers("tile", "each count", repeats)
    ]
    result = unrepeated = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for back, count in enumerate(reversed(counts), 1):
        if count != 1:
            result = _repeated(result, result.ndim - back, count, each=False)
    return clone(result) if result is unrepeated else result


@method
def repeat(x: Tensor, repeats: Operand, axis: int | None = None) -> Tensor:
    """Each element repeated, as in NumPy: by one count, or by a count for each."""
    x, axis = along_one_axis("repeat", x, axis)
    if isinstance(repeats, int | np.integer):
        return _repeated(x, axis, whole_number("repeat", "repeats", repeats, least=0), each=True)
    counts, length = as_type(as_indices("repeat", repeats, x), int64), x.shape[axis]
    if counts.shape not in ((), (1,), (length,)) or (counts < 0).any():
        raise ValueError(f"repeat: expected 1 or {length} counts, none of them negative")
    ends = cumsum(broadcast_to(counts, length))
    if (ends < 0).any():
        raise ValueError("repeat: the result is too large for any memory")
    total = int(ends[-1]) if length else 0
    ended_here = scatter_add(zeros(total + 1, int64, device=x.device), ends, 1, 0)
    return take(x, cumsum(ended_here[:-1]), axis)


def pad(
    x: Tensor,
    width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: Scalar = 0,
) -> Tensor:
    """Extend every axis, as in NumPy.

    `width` is one number, one ``(before, after)`` pair, or a pair for each axis, first axis first.

    Example:
        >>> x = tensor.arange(1, 4)
        >>> tensor.pad(x, (2, 1)).tolist(), tensor.pad(x, (2, 1), "reflect").tolist()
        ([0, 0, 1, 2, 3, 0], [3, 2, 1, 2, 3, 2])
    """
    require_tensor("pad", x)
    widths = np.asarray(width)
    if widths.dtype.kind not in "iu" and widths.size:
        raise TypeError(f"pad: widths must be integers, unlike {width}")
    if (
        widths.shape[:-1] not in ((), (1,), (x.ndim,))
        or widths.shape[-1:] not in ((), (1,), (2,))
        or (widths < 0).any()
    ):
        raise ValueError(
            f"pad: {width} is not a (before, after) from 0 up for each axis of {x.shape}"
        )
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad: there is no mode {mode!r}")
    return padded(x, np.broadcast_to(widths, (x.ndim, 2)).tolist(), mode, constant_values)


@composite("pad")
def padded(x: Tensor, pairs: Sequence[Sequence[int]], mode: str, value: Scalar) -> Tensor:
    if mode == "constant":
        shape = [before + n + after for n, (before, after) in zip(x.shape, pairs, strict=True)]
        result = full(shape, value, x.dtype, device=x.device)
        inside = [slice(before, before + n) for n, (before, _) in zip(x.shape, pairs, strict=True)]
        assign("pad", result[tuple(inside)], x)
        return result
    result = x
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            result = take(result, padded_positions(x, axis, (before, after), mode), axis)
    return clone(x) if result is x else result


def padded_positions(x: Tensor, axis: int, widths: tuple[int, int], mode: str) -> Tensor:
    """The index inside an axis that stands for each position of the extended one."""
    if not (length := x.shape[axis]):
        raise ValueError(f"pad: axis {axis} is empty, so only a constant can extend it")
    positions = count_up(length + sum(widths), x.device) - widths[0]
    if mode == "edge" or length == 1:
        return clip(positions, 0, length - 1)
    if mode == "wrap":
        return positions % length
    period = 2 * length if mode == "symmetric" else 2 * length - 2
    phase = positions % period
    return table.minimum(phase, period - phase - (mode == "symmetric"))


@method
def roll(x: Tensor, shift: ShapeLike, axis: Axes = None) -> Tensor:
    """Shift elements along axes, or along the flattened tensor. Those pushed out come round."""
    require_tensor("roll", x)
    if axis is None:
        return reshape(roll(flatten(x), shift, 0), x.shape)
    shifts, axes = whole_numbers("roll", "shift", shift), whole_numbers("roll", "axis", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: {len(shifts)} shifts for {len(axes)} axes")
    result = x
    for distance, rolled in np.broadcast(shifts, axes):
        rolled = one_axis("roll", rolled, x.ndim)
        length = x.shape[rolled]
        moved = int(distance) % max(length, 1)
        result = concatenate(_pieces(result, rolled, [length - moved, moved])[::-1], rolled)
    return clone(x) if result is x else result


def meshgrid(*vectors: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """The coordinates of a grid, as read-only views. As in NumPy, "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    lines = [flatten(vector) for vector in _parts("meshgrid", vectors)]
    axes = list(range(len(lines)))
    if indexing == "xy" and len(lines) > 1:
        axes[:2] = 1, 0
    shape = [len(lines[axis]) for axis in axes]
    return tuple(
        broadcast_to(reshape(line, len(line), *[1] * (len(lines) - 1 - axis)), shape)
        for line, axis in zip(lines, axes, strict=True)
    )


def _triangle(name: str, x: Tensor, k: int, keep: Any) -> Tensor:
    require_tensor(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name}: shape {x.shape} has no rows and columns")
    rows, columns = (count_up(length, x.device) for length in x.shape[-2:])
    return where(keep(columns - expand_dims(rows, 1), whole_number(name, "k", k)), x, False)


@method
def tril(x: Tensor, k: int = 0) -> Tensor:
    """Zero above the `k`-th diagonal of the last two axes."""
    return _triangle("tril", x, k, table.less_equal)


@method
def triu(x: Tensor, k: int = 0) -> Tensor:
    """Zero below the `k`-th diagonal of the last two axes."""
    return _triangle("triu", x, k, table.greater_equal)


def diag(x: Tensor, k: int = 0) -> Tensor:
    """The `k`-th diagonal of a matrix, or a matrix with a vector on that diagonal."""
    require_tensor("diag", x)
    if x.ndim == 2:
        return x.diagonal(k)
    if x.ndim != 1:
        raise ValueError(f"diag: shape {x.shape} is neither a vector nor a matrix")
    result = zeros((len(x) + abs(whole_number("diag", "k", k)),) * 2, x.dtype, device=x.device)
    assign("diag", result.diagonal(k), x)
    return result
