"""Rules for the operations that move elements: views, copies, joining and indexing."""

import math
from typing import Any

import numpy as np

from cysinga._core import Tensor
from cysinga._ops import backward, indexing, joining, views
from cysinga._ops.arguments import Shape, bool_, int64
from cysinga._ops.scatter import SCATTER_REDUCE
from cysinga._ops.selection import (
    GATHER,
    PUT,
    SCATTER_ADD,
    TAKE,
    Selection,
    adding_dtype,
    put_in_place,
)
from cysinga.onnx._export.rules import Launch, ViewRule, kernel, rule
from cysinga.onnx._export.values import (
    Value,
    apply,
    cast,
    computable,
    concatenate,
    count_up,
    expand,
    ints,
    inverse,
    literal,
    refused,
    reshape,
    sliced,
    transpose,
    where,
)
from cysinga.onnx._operators import shapes

_SAME = ViewRule(lambda x: x, lambda _, new: new)


@kernel("copy")
def _copy(launch: Launch) -> Value:
    (source,), result = launch.inputs, launch.result
    if not isinstance(source, Value):
        source = literal(source, result.dtype)
    source = cast(source, result.dtype)
    return source if source.shape == result.shape else expand(source, result.shape)


@kernel("iota")
def _iota(launch: Launch) -> Value:
    return count_up(launch.result.size)


# Views.


@rule(backward.DETACH)
def _detach(*_: object) -> ViewRule:
    return _SAME


@rule(views.RESHAPE, views.SQUEEZE)
def _reshape(y: Tensor, *_: object) -> ViewRule:
    shape = y.shape
    return ViewRule(lambda x: reshape(x, shape), lambda old, new: reshape(new, old.shape))


@rule(views.PERMUTE)
def _transpose(_: Tensor, x: Value, order: Shape) -> ViewRule:
    return ViewRule(lambda x: transpose(x, order), lambda _, new: transpose(new, inverse(order)))


@rule(views.BROADCAST)
def _broadcast(y: Tensor, x: Value, _: object) -> ViewRule:
    shape = y.shape

    def write(old: Value, new: Value) -> Value:
        if math.prod(shape) == math.prod(old.shape):
            return reshape(new, old.shape)
        return refused("writes to part of a broadcast view", old.dtype, old, new)

    return ViewRule(lambda x: expand(x, shape), write)


@rule(views.FLIP)
def _flip(_: Tensor, x: Value, axes: Shape) -> ViewRule:
    ranges = dict.fromkeys(axes, slice(None, None, -1))
    return ViewRule(lambda x: sliced(x, ranges), lambda _, new: sliced(new, ranges))


@rule(views.SLICE)
def _slice(y: Tensor, x: Value, key: Any) -> ViewRule:
    entries = [e for e in (key if isinstance(key, tuple) else (key,)) if e is not None]
    if Ellipsis in entries:
        place = entries.index(Ellipsis)
        entries[place : place + 1] = [slice(None)] * (x.ndim - len(entries) + 1)
    ranges = {
        axis: e for axis, e in enumerate(entries) if isinstance(e, slice) and e != slice(None)
    }
    picks = {axis: e for axis, e in enumerate(entries) if isinstance(e, int)}
    shape, adds_axes = y.shape, y.ndim != x.ndim - len(picks)
    lengths = [len(range(n)[ranges.get(axis, slice(None))]) for axis, n in enumerate(x.shape)]

    def read(x: Value) -> Value:
        for axis in reversed(picks):
            x = apply("Gather", x, ints(picks[axis]), axis=axis)
        x = sliced(x, {axis - sum(a < axis for a in picks): e for axis, e in ranges.items()})
        return reshape(x, shape) if adds_axes else x

    def write(old: Value, new: Value) -> Value:
        spans = ranges | {axis: slice(n, n + 1 or None) for axis, n in picks.items()}
        new = reshape(new, [1 if axis in picks else n for axis, n in enumerate(lengths)])
        while spans:
            axis, span = spans.popitem()
            around = sliced(old, spans)
            before = [sliced(around, {axis: slice(span.start)})] if span.start else []
            after = [] if span.stop is None else [sliced(around, {axis: slice(span.stop, None)})]
            new = concatenate([*before, new, *after], axis)
        return new

    if not y.size:  # ONNX clips the bounds of a backward slice otherwise
        return ViewRule(lambda x: expand(literal(0, x.dtype), shape), lambda old, _: old)
    return ViewRule(read, write if all(e.step in (None, 1) for e in ranges.values()) else None)


# Joining.


@rule(joining.CONCATENATE)
def _concatenate(y: Tensor, axis: int, *parts: Value) -> Value:
    return concatenate([cast(part, y.dtype) for part in parts], axis)


@rule(joining.padded)
def _pad(y: Tensor, x: Value, width: Any, mode: str, filling: Any) -> Value | None:
    pairs = np.reshape(width, (x.ndim, 2))
    mirrors = mode == "reflect" and (pairs.max(1, initial=0) < x.shape).all()
    if not (mode in ("constant", "edge") or mirrors) or not pairs.any() or 0 in x.shape:
        return None
    filling = filling if isinstance(filling, Value) else literal(filling)
    filling = computable(cast(reshape(filling, ()), y.dtype)) if mode == "constant" else None
    return apply("Pad", computable(x), ints(pairs.T.ravel()), filling, mode=mode)


@rule(shapes.padded)
def _pad_as_imported(y: Tensor, x: Value, widths: list[Any], filling: Any = 0) -> Value | None:
    widths = [(0, 0)] * (x.ndim - len(widths)) + widths
    return _pad(y, x, widths, "constant", filling) if np.min(widths) >= 0 else None


# Tensors of indices.


@kernel("offsets")
def _offsets(launch: Launch) -> Value:
    """It raises for an index that is out of range, which a graph cannot."""
    (index,), (length, stride) = launch.inputs, launch.ints
    return where(index < 0, index + length, index) * stride


def _coordinates(selection: Selection, shape: Shape, indices: tuple[Value, ...]) -> Value:
    """For each selected element, where it is in a tensor of `shape`, along a last axis."""
    found = dict.fromkeys(range(len(shape)), ints(0))
    for place, axis in enumerate(selection.carried):
        if axis is not None:
            trailing = (1,) * (len(selection.shape) - place - 1)
            found[axis] = reshape(count_up(shape[axis]), (shape[axis], *trailing))
    for index, axes in zip(indices, selection.indexed, strict=True):
        index = cast(index, int64)
        for axis in reversed(axes[1:]):  # positions in a mask
            found[axis], index = apply("Mod", index, shape[axis]), index / shape[axis]
        found[axes[0]] = index
    columns = [apply("Unsqueeze", expand(x, selection.shape), ints([-1])) for x in found.values()]
    return concatenate(columns, -1)


@rule(TAKE)
def _take(y: Tensor, x: Value, selection: Selection, *indices: Value) -> Value:
    if not y.size:
        return expand(literal(0, y.dtype), y.shape)
    (axis, *more), index = selection.indexed[0], indices[0]
    after = x.ndim - axis - 1
    rank = y.ndim - axis - after
    plain = (*range(axis), *[None] * rank, *range(axis + 1, x.ndim))
    is_plain = selection.carried == plain and index.shape[rank:] == (1,) * after
    if len(indices) == 1 and not more and is_plain and index.ndim == rank + after:
        return apply("Gather", x, cast(reshape(index, index.shape[:rank]), int64), axis=axis)
    return apply("GatherND", x, _coordinates(selection, x.shape, indices))


@rule(GATHER)
def _gather(y: Tensor, x: Value, selection: Selection, index: Value) -> Value:
    if not y.size:
        return expand(literal(0, y.dtype), y.shape)
    (axis,) = selection.named
    x = expand(x, [x.shape[a] if a == axis else n for a, n in enumerate(y.shape)])
    return apply("GatherElements", x, expand(cast(index, int64), y.shape), axis=axis)


@rule(put_in_place, PUT)
def _put(
    _: object, x: Value, values: Value, selection: Selection, *indices: Value, **options: str
) -> Value:
    if 0 in selection.shape:
        return x
    places = _coordinates(selection, x.shape, indices)
    return apply("ScatterND", x, places, expand(values, selection.shape), **options)


@rule(SCATTER_ADD)
def _scatter_add(y: Tensor, x: Value, values: Value, selection: Selection, index: Value) -> Value:
    """The dtype in which it adds goes by the number of terms, so it is not traced."""
    dtype = adding_dtype(x.dtype)
    return _put(y, cast(x, dtype), cast(values, dtype), selection, index, reduction="add")


@rule(SCATTER_REDUCE)
def _scatter_reduce(
    y: Tensor, x: Value, values: Value, selection: Selection, index: Value, reduce: str
) -> Value:
    reduction = {"prod": "mul", "amax": "max", "amin": "min"}[reduce]
    return _put(y, x, values, selection, index, reduction=reduction)


@rule(indexing.set_item)
def _fill_by_mask(_: object, x: Value, mask: Any, filling: Any) -> Value | None:
    """``x[mask] = filling``, where that is the same for each place, needs no count of them."""
    if not isinstance(mask, Value) or mask.dtype != bool_:
        return None
    filling = filling if isinstance(filling, Value) else literal(filling)
    spare = x.ndim - mask.ndim
    if filling.ndim > spare:
        return None
    mask = reshape(mask, mask.shape + (1,) * spare)
    return where(mask, computable(cast(filling, x.dtype)), computable(x))
