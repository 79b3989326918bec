"""Operators that read shapes, or rearrange elements by position alone."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from cysinga import tensor
from cysinga._core import empty
from cysinga._engine.op import composite
from cysinga._ops.arguments import broadcast_shapes, one_axis, some_axes
from cysinga._ops.views import narrow
from cysinga.onnx._operators.table import Array, Either, Number, Numbers, Setting, operator
from cysinga.tensor import Tensor

Order = Literal["DCR", "CRD"]


@operator("Shape", folds=False)
def shape_of(x: Either, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", folds=False)
def size_of(x: Either) -> Array:
    return np.array(x.size, np.int64)


@operator("Reshape")
def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        if 0 in shape[x.ndim :]:
            raise ValueError(f"{shape} copies a length that shape {x.shape} does not have")
        shape = [length or x.shape[axis] for axis, length in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"shape {x.shape} has no axis {axis}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    return x.squeeze(axes)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    return x.expand_dims(axes)


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.transpose(perm)


@operator("Expand")
def expand(x: Tensor, shape: Numbers) -> Tensor:
    return x.broadcast_to(broadcast_shapes("Expand", x.shape, tuple(shape)))


@operator("Tile")
def tile(x: Tensor, repeats: Numbers) -> Tensor:
    if len(repeats) != x.ndim:
        raise ValueError(f"{repeats} is not a count for each axis of shape {x.shape}")
    return x.tile(repeats)


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return tensor.concatenate(parts, axis)


@operator("Split", outputs=None)
def split(
    x: Tensor,
    split: Numbers | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
    outputs: int,
    version: int,
) -> list[Tensor]:
    axis = one_axis("Split", axis, x.ndim)
    length = x.shape[axis]
    if not split:
        count = num_outputs or outputs
        each = -(-length // count)
        split = [each] * (count - 1) + [length - each * (count - 1) if version >= 18 else each]
    if sum(split) != length or min(split) < 0 or len(split) != outputs:
        raise ValueError(f"{outputs} parts of lengths {split} do not make axis {axis} of {x.shape}")
    starts = itertools.accumulate(split, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, split, strict=False)]


@operator("Slice")
def slice_of(
    x: Tensor,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Tensor:
    key = [slice(None)] * x.ndim
    chosen = some_axes("Slice", range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(ends), strict=True):
        # Going backward from before the first element, ONNX starts at it and Python does not.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@composite("pad_or_cut")
def padded(x: Tensor, widths: list[tuple[int, int]], value: Any = 0) -> Tensor:
    """The last axes extended with `value`, or cut where a width is negative."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + widths
    if any(width > 0 for pair in widths for width in pair):
        shape = [n + max(a, 0) + max(b, 0) for n, (a, b) in zip(x.shape, widths, strict=True)]
        inside = [
            slice(max(a, 0), max(a, 0) + n) for n, (a, _) in zip(x.shape, widths, strict=True)
        ]
        whole = empty(shape, x.dtype, x.device, channels_last=not x.is_contiguous() and x.ndim == 4)
        whole[...] = value
        whole[tuple(inside)] = x
        x = whole
    for axis, pair in enumerate(widths):
        before, after = (max(-width, 0) for width in pair)
        if before + after > x.shape[axis]:
            raise ValueError(f"pads of {pair} remove more than axis {axis} of {x.shape} holds")
        if before or after:
            x = narrow(x, axis, before, x.shape[axis] - before - after)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Numbers,
    value: Setting | None = None,
    axes: Numbers | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Tensor:
    chosen, widths = some_axes("Pad", axes, x.ndim), [(0, 0)] * x.ndim
    if len(pads) != 2 * len(chosen):
        raise ValueError(f"{pads} is not two widths for each of {len(chosen)} axes")
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :], strict=False):
        widths[axis] = before, after
    if mode == "constant":
        return padded(x, widths, 0 if value is None else value)
    x = padded(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    return tensor.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode)


@operator("Trilu")
def triangle(x: Tensor, k: Number = None, *, upper: int) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Order = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if mode == "DCR":
        x = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Order = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    x = x.reshape(batch, channels, height // side, side, width // side, side)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * side**2, height // side, width // side)
