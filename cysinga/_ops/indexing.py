"""``x[key]`` and ``x[key] = value``, with NumPy's rules."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from cysinga._core import Tensor, bind
from cysinga._engine.op import composite
from cysinga._ops import shapes
from cysinga._ops.arguments import Operand, bool_, broadcast_shapes, int64
from cysinga._ops.copies import assign
from cysinga._ops.exchange import from_numpy
from cysinga._ops.selection import TAKE, Selection, put, take_along, true_positions
from cysinga._ops.views import SLICE, reshape

_ALL = slice(None)
BasicKey = list[int | slice | None]


def _entry(entry: Any, x: Tensor) -> Any:
    """One part of a key as None, Ellipsis, a slice, an int, or a tensor of integers or bools."""
    if entry is None or entry is Ellipsis or type(entry) is int:
        return entry
    if type(entry) is slice:  # its bounds may be tensors, which could change later
        bounds = entry.start, entry.stop, entry.step
        return slice(*(n if n is None else operator.index(n) for n in bounds))
    if isinstance(entry, bool | np.bool_ | list | tuple | range | np.ndarray):
        array = np.asarray(entry)
        if array.dtype.kind == "b":
            return from_numpy(array, x.device)
        if array.dtype.kind in "iu" or (array.size == 0 and not isinstance(entry, np.ndarray)):
            if array.dtype == np.uint64:
                array = np.minimum(array, np.iinfo(int64).max)
            return from_numpy(array.astype(int64, copy=False), x.device)
    elif isinstance(entry, Tensor):
        if not entry._is_float:
            return entry
    elif hasattr(entry, "__index__"):
        return operator.index(entry)
    kind = getattr(entry, "dtype", type(entry).__name__)
    raise IndexError(f"index: expected integers, slices, None, ... or masks, not {kind}")


def _axes_used(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype is bool_:
        return entry.ndim
    return int(entry is not None and entry is not Ellipsis)


def _resolve(x: Tensor, key: Any) -> tuple[Tensor, Selection | None, tuple[Tensor, ...]]:
    """The view that the plain parts of a key give, and what its tensors select from that."""
    entries = [_entry(entry, x) for entry in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_axes_used, entries))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if spare < 0:
        raise IndexError(f"index: {x.ndim - spare} indices are too many for shape {x.shape}")
    if ellipses > 1:
        raise IndexError("index: a key can have only one ...")
    if not ellipses:
        entries.append(Ellipsis)

    basic: BasicKey = []
    indices, indexed, named = [], [], []
    gathering = []  # for each integer or tensor: its place in the key, and the view's axis there
    axis = view_axis = 0
    for place, entry in enumerate(entries):
        if isinstance(entry, int | Tensor):
            gathering.append((place, view_axis))
        parts: BasicKey = [_ALL] * spare if entry is Ellipsis else [entry]
        if isinstance(entry, Tensor):
            parts = [_ALL] * _axes_used(entry) or [None]
            if entry.dtype is bool_:
                if entry.shape != (covered := x.shape[axis : axis + entry.ndim]):
                    raise IndexError(
                        f"index: a mask of shape {entry.shape} on axes of shape {covered}"
                    )
                entry = true_positions(entry)
            indices.append(entry)
            indexed.append(tuple(range(view_axis, view_axis + len(parts))))
            named.append(axis)
        basic += parts
        axis += sum(part is not None for part in parts)
        view_axis += sum(not isinstance(part, int) for part in parts)
    source = SLICE(x, tuple(basic))
    if not indices:
        return source, None, ()

    # The axes of the indices replace those that they index, or go first if a slice parts them.
    together = gathering[-1][0] - gathering[0][0] == len(gathering) - 1
    before = gathering[0][1] if together else 0
    picked = broadcast_shapes("index", *(index.shape for index in indices), error=IndexError)
    rest = [a for a in range(source.ndim) if not any(a in axes for axes in indexed)]
    lengths = [source.shape[a] for a in rest]
    selection = Selection(
        "index",
        (*lengths[:before], *picked, *lengths[before:]),
        (*rest[:before], *[None] * len(picked), *rest[before:]),
        tuple(indexed),
        tuple(named),
    )
    trailing = (1,) * (len(rest) - before)
    return source, selection, tuple([reshape(index, index.shape + trailing) for index in indices])


@shapes.index_shortcut(SLICE)
def _get_item(x: Tensor, key: Any) -> Any:
    """For a key that is not plain."""
    if not isinstance(key, tuple):
        key = _entry(key, x)
        if isinstance(key, Tensor) and key.dtype is not bool_ and x.ndim:  # picking rows
            return take_along("index", x, key, 0)
    source, selection, indices = _resolve(x, key)
    return source if selection is None else TAKE(source, selection, *indices)


@composite("setitem_", kind="write")
def set_item(x: Tensor, key: Any, value: Operand) -> None:
    plain = SLICE(x, key)
    target, selection, indices = _resolve(x, key) if plain is None else (plain, None, ())
    if selection is None:
        assign("index", target, value)
    else:
        put(target, value, selection, indices)


def _rows(x: Tensor) -> Iterator[Tensor]:
    if x.ndim == 0:
        raise TypeError("iter: a 0-d tensor has nothing to iterate over")
    return (SLICE(x, row) for row in range(len(x)))


def _contains(x: Tensor, value: Operand) -> bool:
    matches = x == value  # False itself, for something that is not an operand
    return isinstance(matches, Tensor) and bool(matches.any())


bind("__getitem__", _get_item)
bind("__setitem__", set_item)
bind("__iter__", _rows)
bind("__contains__", _contains)
