"""Reading images or volumes at places that a tensor gives.

A place is read through a few pixels along each axis. `numbers` says which, as floats, and `weights`
what each counts for. Both are (axes, pixels, batch, ...), with the last spatial axis first. A pixel
outside the image is 0. The CPU has kernels for channels-last images:

    grid_sample: y <- x, numbers, weights
    grid_sample_gradient: dweights, dx (or None) <- x, numbers, weights, dy
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

from cysinga._core import Tensor, compute_dtype, empty, empty_like, launch
from cysinga._engine.op import ALL, Op, upcast
from cysinga._ops import table
from cysinga._ops.arguments import int64, require_floats
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import linspace, ones_like
from cysinga._ops.joining import stack
from cysinga._ops.pointwise import where
from cysinga._ops.resampling import cubic_weights
from cysinga._ops.selection import gather
from cysinga._ops.spatial import LAYOUTS
from cysinga._ops.views import moveaxis, reshape
from cysinga._utils.validate import per_axis


def _composite(x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
    lengths, shape = x.shape[-2:0:-1], numbers.shape[2:]
    pixels = reshape(x, len(x), math.prod(lengths), x.shape[-1])
    count, axes, stride = math.prod(shape[1:]), [], 1
    for length, *along in zip(lengths, numbers, weights, strict=True):
        found = []
        for number, weight in zip(*along, strict=True):
            is_inside = (number >= 0) & (number <= length - 1)
            found.append((as_type(where(is_inside, number, 0), int64) * stride, is_inside, weight))
        axes.append(found)
        stride *= length
    terms: list[Tensor] = []
    for corner in itertools.product(*axes):
        offset, is_inside, weight = (
            functools.reduce(join, parts)
            for join, parts in zip(
                (operator.add, operator.and_, operator.mul), zip(*corner, strict=True), strict=True
            )
        )
        values = reshape(gather(pixels, reshape(offset, len(x), count, 1), 1), *shape, x.shape[-1])
        terms.append(where(is_inside[..., None], values, 0) * weight[..., None])
    return functools.reduce(table.add, terms)


def _forward(context: Any, *operands: Tensor) -> Tensor:
    x, numbers, weights = map(contiguous, operands)
    y = empty((*numbers.shape[2:], x.shape[-1]), x.dtype, x.device)
    launch("grid_sample", (y,), (x, numbers, weights))
    context.save_for_backward(x, numbers, weights)
    return y


def _backward(context: Any, dy: Tensor) -> tuple[Tensor | None, None, Tensor]:
    x, numbers, weights = context.saved_tensors
    dx, dweights = empty_like(x) if context.needs_input_grad[0] else None, empty_like(weights)
    launch("grid_sample_gradient", (dweights, dx), (x, numbers, weights, contiguous(dy)))
    return dx, None, dweights


_SAMPLE = Op(
    "grid_sample",
    _forward,
    _backward,
    composite=_composite,
    upcast=ALL,
    supports=lambda x, numbers, _: x.ndim == 4 and bool(numbers.size),
)


def _within(place: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "reflection" and (span := length - align_corners):
        edge = 0 if align_corners else -0.5
        place = span + edge - table.abs((place - edge) % (2 * span) - span)
    return place if padding_mode == "zeros" else table.hardtanh(place, 0, length - 1)


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Read `x` at the places in `grid`, which has (x, y) or (x, y, z), each from -1 to 1.

    Images (N, C, H, W) and a grid (N, H', W', 2) give (N, C, H', W'). Volumes (N, C, D, H, W) and a
    grid (N, D', H', W', 3) give (N, C, D', H', W'), and have no "bicubic".

    Args:
        padding_mode: What lies outside `x`.
        align_corners: Whether -1 and 1 are the centres of the outer pixels, and not their edges.

    Example:
        >>> x, centre = tensor.arange(4.0).reshape(1, 1, 2, 2), tensor.zeros((1, 1, 1, 2))
        >>> functional.grid_sample(x, centre).item()
        1.5
    """
    name = "grid_sample"
    require_floats(name, x=x, grid=grid)
    if x.ndim not in (4, 5) or 0 in x.shape[1:]:
        raise ValueError(f"{name}: x must be {LAYOUTS[2]} or {LAYOUTS[3]}, not {x.shape}")
    if grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise ValueError(f"{name}: a grid of shape {grid.shape} does not suit x of {x.shape}")
    if mode not in ("bilinear", "nearest", "bicubic")[: 7 - x.ndim]:
        raise ValueError(f"{name}: there is no mode {mode!r} for x of shape {x.shape}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"{name}: there is no padding_mode {padding_mode!r}")
    pixels, lengths = contiguous(moveaxis(upcast(x), 1, -1)), x.shape[:1:-1]
    places = [
        table.multiply_add(place, (length - bool(align_corners)) / 2, (length - 1) / 2)
        for place, length in zip(moveaxis(upcast(grid), -1, 0), lengths, strict=True)
    ]
    within = functools.partial(_within, padding_mode=padding_mode, align_corners=align_corners)
    numbers, weights = [], []
    for place, length in zip(places, lengths, strict=True):
        place = place if mode == "bicubic" else within(place, length)
        if mode == "nearest":
            numbers.append(table.round(place.detach()))
            weights.append(ones_like(place))
            continue
        before = table.floor(place.detach())
        fraction = place - before
        if mode == "bicubic":
            numbers += [within(before + step, length) for step in range(-1, 3)]
            weights += cubic_weights(fraction)
        else:
            numbers += before, before + 1
            weights += 1 - fraction, fraction
    shape = len(places), len(numbers) // len(places), *grid.shape[:-1]
    y = _SAMPLE(pixels, reshape(stack(numbers), shape), reshape(stack(weights), shape))
    return as_type(moveaxis(y, -1, 1), x.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """The grid of `grid_sample` that applies the maps `theta`, (N, 2, 3) or (N, 3, 4).

    `size` is the shape of what is to be sampled: (N, C, H, W), or (N, C, D, H, W).

    Example:
        >>> x = tensor.arange(2.0).reshape(1, 1, 1, 2)
        >>> mirror = np.float32([[[-1, 0, 0], [0, 1, 0]]])
        >>> grid = functional.affine_grid(tensor.from_numpy(mirror), x.shape)
        >>> functional.grid_sample(x, grid).tolist()
        [[[[1.0, 0.0]]]]
    """
    require_floats("affine_grid", theta=theta)
    axes = len(size) - 2
    if axes not in (2, 3) or theta.shape != (size[0], axes, axes + 1):
        raise ValueError(f"affine_grid: theta of shape {theta.shape} does not suit the size {size}")
    lengths = per_axis("affine_grid", "size", size[2:], 1, axes)
    grid = reshape(theta[..., -1], len(theta), *[1] * axes, axes)
    for column, length in enumerate(reversed(lengths)):
        end = (length - 1) / max(length - bool(align_corners), 1)
        line = linspace(-end, end, length, dtype=compute_dtype(theta.dtype), device=theta.device)
        slope = reshape(theta[..., column], len(theta), *[1] * axes, axes)
        grid = table.multiply_add(reshape(line, length, *[1] * (column + 1)), slope, grid)
    return as_type(grid, theta.dtype)
