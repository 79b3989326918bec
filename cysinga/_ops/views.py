"""Other shapes over the same memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cysinga._core import MAX_DIMS, Tensor, bind, empty, launch
from cysinga._engine.autograd import link_view, record_view
from cysinga._ops import windows
from cysinga._ops.arguments import (
    Axes,
    Shape,
    ShapeLike,
    broadcasts_to,
    method,
    one_axis,
    replaced,
    require_tensor,
    some_axes,
)
from cysinga._ops.copies import contiguous
from cysinga._utils.validate import whole_number, whole_numbers

Rearrangement = Callable[[Tensor], Tensor]

_REVERSED = tuple(tuple(reversed(range(ndim))) for ndim in range(MAX_DIMS + 1))


def view(
    x: Tensor, shape: Sequence[int], strides: Sequence[int], shift: int, vjp: Rearrangement
) -> Tensor:
    """`vjp` turns the view's gradient into that of `x`. It must not keep a tensor alive."""
    result = x._view(shape, strides, shift)
    if link_view(result, x):
        record_view(result, x, vjp)
    return result


def among_zeros(shape: Shape, select: Rearrangement) -> Rearrangement:
    """The `vjp` of a view that `select` takes of some of the elements."""

    def vjp(dy: Tensor) -> Tensor:
        dx = empty(shape, dy.dtype, dy.device)
        launch("copy", (dx,), (0,))
        launch("copy", (select(dx),), (dy,))
        return dx

    return vjp


def _as_reshape_of(x: Tensor, result: Tensor) -> Tensor:
    if link_view(result, x):
        original = x.shape
        record_view(result, x, lambda dy: reshape(dy, original))
    return result


def without_axes(x: Tensor, axes: Shape) -> Tensor:
    """Drop axes that the caller knows to have length 1."""
    return _as_reshape_of(x, windows.without_axes(x, axes))


@method
def reshape(x: Tensor, *shape: ShapeLike) -> Tensor:
    """The elements, in row-major order, in another shape: a view if possible, or else a copy.

    One length may be -1, for whatever is left.
    """
    require_tensor("reshape", x)
    asked = whole_numbers("reshape", "each length", shape[0] if len(shape) == 1 else shape)
    result = windows.reshaped(x, asked)
    return reshape(contiguous(x), asked) if result is None else _as_reshape_of(x, result)


@method
def flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    """Merge the axes from `start` to `end`, inclusive: a view if possible, or else a copy."""
    require_tensor("flatten", x)
    shape = x.shape or (1,)
    start, end = one_axis("flatten", start, len(shape)), one_axis("flatten", end, len(shape)) + 1
    if start >= end:
        raise ValueError(f"flatten: axis {start} comes after axis {end - 1}")
    return reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@method
def transpose(x: Tensor, *axes: Axes) -> Tensor:
    """The axes in the given order, or else reversed."""
    require_tensor("transpose", x)
    asked: Any = axes[0] if len(axes) == 1 else axes or None
    order = some_axes("transpose", asked, x.ndim)[:: -1 if asked is None else 1]
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {asked} is not an order of all the axes of shape {x.shape}")
    return _permuted(x, order)


def _permuted(x: Tensor, order: Shape) -> Tensor:
    result = windows.permuted(x, order)
    if link_view(result, x):
        back = tuple(sorted(range(len(order)), key=order.__getitem__))
        record_view(result, x, lambda dy: windows.permuted(dy, back))
    return result


@method
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    require_tensor("swapaxes", x)
    order = list(range(x.ndim))
    first, second = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order[first], order[second] = second, first
    return _permuted(x, tuple(order))


def moveaxis(x: Tensor, source: ShapeLike, destination: ShapeLike) -> Tensor:
    """Move axes to new places. The others keep their order."""
    require_tensor("moveaxis", x)
    sources, places = (
        some_axes("moveaxis", source, x.ndim),
        some_axes("moveaxis", destination, x.ndim),
    )
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: {len(sources)} axes for {len(places)} places")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@method
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Drop axes of length 1: those given, or all of them."""
    require_tensor("squeeze", x)
    axes, shape = some_axes("squeeze", axis, x.ndim), x.shape
    if axis is not None and any(shape[dropped] != 1 for dropped in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {shape} does not have length 1")
    return without_axes(x, tuple([dropped for dropped in axes if shape[dropped] == 1]))


@method
def expand_dims(x: Tensor, axis: ShapeLike) -> Tensor:
    """Insert axes of length 1, at these places in the result."""
    require_tensor("expand_dims", x)
    shape = list(x.shape)
    ndim = len(shape) + len(whole_numbers("expand_dims", "axis", axis))
    for place in sorted(some_axes("expand_dims", axis, ndim)):
        shape.insert(place, 1)
    return reshape(x, shape)


@method
def broadcast_to(x: Tensor, shape: ShapeLike) -> Tensor:
    """`x` repeated to fill `shape`, as a read-only view."""
    require_tensor("broadcast_to", x)
    shape = whole_numbers("broadcast_to", "each length", shape)
    if not broadcasts_to(x.shape, shape):
        raise ValueError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}")
    strides = [
        0 if length == 1 else stride for length, stride in zip(x.shape, x._strides, strict=True)
    ]
    return view(x, shape, [0] * (len(shape) - x.ndim) + strides, 0, lambda dy: dy)


@method
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Reverse the order along some axes, or all."""
    require_tensor("flip", x)
    axes, strides, shift = some_axes("flip", axis, x.ndim), list(x._strides), 0
    for flipped in axes:
        shift += (x.shape[flipped] - 1) * strides[flipped]
        strides[flipped] = -strides[flipped]
    return view(x, x.shape, strides, shift, lambda dy: flip(dy, axes))


@method
def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements ``[i, i + offset]`` of two axes, along a new last axis."""
    require_tensor("diagonal", x)
    offset = whole_number("diagonal", "offset", offset)
    down, across = some_axes("diagonal", (axis1, axis2), x.ndim)
    shape, strides, row, column = x.shape, x._strides, max(-offset, 0), max(offset, 0)
    others = [axis for axis in range(x.ndim) if axis not in (down, across)]
    length = max(0, min(shape[down] - row, shape[across] - column))
    return view(
        x,
        [*(shape[axis] for axis in others), length],
        [*(strides[axis] for axis in others), strides[down] + strides[across]],
        row * strides[down] + column * strides[across] if length else 0,
        among_zeros(shape, lambda dx: diagonal(dx, offset, down, across)),
    )


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A range along one axis, which the caller has checked."""
    vjp = among_zeros(x.shape, lambda dx: narrow(dx, axis, start, length))
    return view(x, replaced(x.shape, axis, length), x._strides, start * x._strides[axis], vjp)


def along_one_axis(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """None stands for the flattened tensor."""
    require_tensor(name, x)
    return (flatten(x), 0) if axis is None else (x, one_axis(name, axis, x.ndim))


def around(x: Tensor, axis: int) -> Shape:
    """The shape with the axes before and after `axis` merged, as many kernels want it."""
    shape = x.shape
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


bind(
    "T",
    property(lambda x: _permuted(x, _REVERSED[x.ndim]), doc="The axes reversed."),
)
bind("mT", property(lambda x: swapaxes(x, -1, -2), doc="The last two axes exchanged."))
