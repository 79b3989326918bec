"""Other shapes over the same memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cysinga._core import Tensor, bind, empty, launch
from cysinga._engine.autograd import linear_map
from cysinga._engine.op import Op
from cysinga._ops import shapes
from cysinga._ops.arguments import (
    Axes,
    Shape,
    ShapeLike,
    broadcasts_to,
    method,
    one_axis,
    require_tensor,
    some_axes,
)
from cysinga._ops.copies import contiguous
from cysinga._utils.validate import whole_number, whole_numbers


class _AmongZeros(NamedTuple):
    """The backward of a view that `select` takes of some of the elements."""

    select: Callable[..., Any]  # with which autograd can add to a gradient that it has already

    def __call__(self, dy: Tensor, shape: Shape, *settings: Any) -> Tensor:
        def spread(part: Tensor) -> Tensor:
            whole = empty(shape, part.dtype, part.device)
            launch("copy", (whole,), (0,))
            launch("copy", (self.select(whole, *settings),), (part,))
            return whole

        return linear_map(spread, lambda whole: self.select(whole, *settings), dy)


def _reshape_backward(dy: Tensor, shape: Shape, _: Shape) -> Tensor:
    return reshape(dy, shape)


def _permute_backward(dy: Tensor, _: Shape, order: Shape) -> Tensor:
    return PERMUTE(dy, tuple(sorted(range(len(order)), key=order.__getitem__)))


def _broadcast(x: Tensor, shape: Shape) -> Tensor:
    strides = [0 if n == 1 else stride for n, stride in zip(x.shape, x._strides, strict=True)]
    return x._view(shape, [0] * (len(shape) - x.ndim) + strides)


def _diagonal(x: Tensor, offset: int, down: int, across: int) -> Tensor:
    shape, strides, row, column = x.shape, x._strides, max(-offset, 0), max(offset, 0)
    others = [axis for axis in range(x.ndim) if axis not in (down, across)]
    length = max(0, min(shape[down] - row, shape[across] - column))
    return x._view(
        [*(shape[axis] for axis in others), length],
        [*(strides[axis] for axis in others), strides[down] + strides[across]],
        row * strides[down] + column * strides[across] if length else 0,
    )


def _flip(x: Tensor, axes: Shape) -> Tensor:
    strides, shift = list(x._strides), 0
    for axis in axes:
        shift += (x.shape[axis] - 1) * strides[axis]
        strides[axis] = -strides[axis]
    return x._view(x.shape, strides, shift)


# RESHAPE gives None if no strides will do, and SLICE for a key that is not plain.
RESHAPE = Op("reshape", shapes.reshaped, _reshape_backward, kind="view")
SLICE = Op("slice", shapes.sliced, _AmongZeros(shapes.sliced), kind="view")
SQUEEZE = Op("squeeze", shapes.without_axes, _reshape_backward, kind="view")
PERMUTE = Op("permute", shapes.permuted, _permute_backward, kind="view")
BROADCAST = Op("broadcast", _broadcast, lambda dy, *_: dy, kind="view")
FLIP: "Op[[Tensor, Shape], Tensor]" = Op(
    "flip", _flip, lambda dy, _, axes: FLIP(dy, axes), kind="view"
)
DIAGONAL = Op("diagonal", _diagonal, _AmongZeros(_diagonal), kind="view")


@method
@shapes.reshape_shortcut(RESHAPE)
def reshape(x: Tensor, *shape: ShapeLike) -> Tensor:
    """The elements, in row-major order, in another shape: a view if possible, or else a copy.

    One length may be -1, for whatever is left.

    Example:
        >>> tensor.arange(6).reshape(2, -1).tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    require_tensor("reshape", x)
    asked = whole_numbers("reshape", "each length", shape[0] if len(shape) == 1 else shape)
    result = RESHAPE(x, asked)
    return reshape(contiguous(x), asked) if result is None else result


@method
def flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    """Merge the axes from `start` to `end`, inclusive: a view if possible, or else a copy.

    Example:
        >>> tensor.zeros((8, 3, 4, 4)).flatten(1).shape
        (8, 48)
    """
    require_tensor("flatten", x)
    shape = x.shape or (1,)
    start, end = one_axis("flatten", start, len(shape)), one_axis("flatten", end, len(shape)) + 1
    if start >= end:
        raise ValueError(f"flatten: axis {start} comes after axis {end - 1}")
    return reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@method
@shapes.transpose_shortcut(PERMUTE)
def transpose(x: Tensor, *axes: Axes) -> Tensor:
    """The axes in the given order, or else reversed.

    Example:
        >>> tensor.zeros((8, 3, 32, 32)).transpose(0, 2, 3, 1).shape
        (8, 32, 32, 3)
    """
    require_tensor("transpose", x)
    asked: Any = axes[0] if len(axes) == 1 else axes or None
    order = some_axes("transpose", asked, x.ndim)[:: -1 if asked is None else 1]
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {asked} is not an order of all the axes of shape {x.shape}")
    return PERMUTE(x, order)


@method
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    require_tensor("swapaxes", x)
    order = list(range(x.ndim))
    first, second = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order[first], order[second] = second, first
    return PERMUTE(x, tuple(order))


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
    return SQUEEZE(x, tuple([dropped for dropped in axes if shape[dropped] == 1]))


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
    return BROADCAST(x, shape)


@method
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Reverse the order along some axes, or all."""
    require_tensor("flip", x)
    return FLIP(x, some_axes("flip", axis, x.ndim))


@method
def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements ``[i, i + offset]`` of two axes, along a new last axis."""
    require_tensor("diagonal", x)
    offset = whole_number("diagonal", "offset", offset)
    return DIAGONAL(x, offset, *some_axes("diagonal", (axis1, axis2), x.ndim))


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A range along one axis, which the caller has checked."""
    result: Tensor = SLICE(x, (slice(None),) * axis + (slice(start, start + length),))
    return result


def along_one_axis(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """None stands for the flattened tensor."""
    require_tensor(name, x)
    return (flatten(x), 0) if axis is None else (x, one_axis(name, axis, x.ndim))


def around(x: Tensor, axis: int) -> Shape:
    """The shape with the axes before and after `axis` merged, as many kernels want it."""
    shape = x.shape
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


bind("T", property(shapes.reversing(PERMUTE), doc="The axes reversed."))
bind("mT", property(lambda x: swapaxes(x, -1, -2), doc="The last two axes exchanged."))
