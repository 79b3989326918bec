"""Products and convolutions whose weights are int8, with a float scale for each output.

A matrix of (outputs, depth) is kept as (panels, steps, 16, 2): sixteen outputs to a panel and two
of the depth to a step, filled up with zeros. A filter's depth is (height, width, channels). The CPU
has a kernel, for which a product is a 1 x 1 convolution. `y` is dense and `x` channels-last:

    quantized_conv2d: y <- x, weight, scale, bias (or None)
    ints: the stride, padding, dilation and kernel size, each for the height and then the width
"""

import math
from typing import NamedTuple

from cysinga._core import Tensor, empty, launch
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.op import Op
from cysinga._ops import reductions, table
from cysinga._ops.arguments import float32, int64
from cysinga._ops.checks import checked_ids
from cysinga._ops.convolution import conv2d
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.joining import padded
from cysinga._ops.pointwise import where
from cysinga._ops.products import linear
from cysinga._ops.views import moveaxis, reshape, swapaxes

PANEL = 16
_DEEPEST = 1 << 16  # beyond this, the kernel would have to round the inputs coarsely

Pair = tuple[int, int]


class Window(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    kernel_size: Pair = (1, 1)


def packed_shape(outputs: int, depth: int) -> tuple[int, ...]:
    return -(-outputs // PANEL), -(-depth // 2), PANEL, 2


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The packed integers, and the scale of each row."""
    matrix = as_type(matrix.detach(), float32)
    scale = reductions.max(table.abs(matrix), 1) / 127
    integers = as_type(table.round(matrix / where(scale > 0, scale, 1)[:, None]), "int8")
    whole = padded(integers, [(0, -len(matrix) % PANEL), (0, matrix.shape[1] % 2)], "constant", 0)
    panels, steps, *_ = packed_shape(*matrix.shape)
    return contiguous(swapaxes(reshape(whole, panels, PANEL, steps, 2), 1, 2)), scale


def dequantized(weight: Tensor, scale: Tensor, depth: int) -> Tensor:
    rows = reshape(swapaxes(weight, 1, 2), len(weight) * PANEL, -1)
    return as_type(rows[: len(scale), :depth], float32) * scale[:, None]


def quantized_rows(weight: Tensor, scale: Tensor, depth: int, ids: Tensor) -> Tensor:
    """Those of `dequantized` that the ids name."""
    count = len(scale)
    ids = checked_ids(
        ids, count, lambda it: IndexError(f"embedding: id {it} is not from 0 to {count - 1}")
    )
    rows = reshape(
        swapaxes(weight, 1, 2)[ids // PANEL, ids % PANEL], *ids.shape, 2 * weight.shape[1]
    )
    return as_type(rows[..., :depth], float32) * scale[as_type(ids, int64)][..., None]


def _composite(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, window: Window | None
) -> Tensor:
    if window is None:
        return linear(x, as_type(dequantized(weight, scale, x.shape[-1]), x.dtype), bias)
    shape = *window.kernel_size, x.shape[1]
    filters = reshape(dequantized(weight, scale, math.prod(shape)), len(scale), *shape)
    return conv2d(x, moveaxis(filters, -1, 1), bias, *window[:3])


def _output_size(x: Tensor, window: Window) -> list[int]:
    axes = zip(x.shape[2:], *window, strict=True)
    return [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, step, pad, gap, taps in axes]


def _forward(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, window: Window | None
) -> Tensor:
    if window is None:
        pixels, shape = reshape(x, -1, 1, 1, x.shape[-1]), (*x.shape[:-1], len(scale))
        y = result = empty(shape, float32, x.device)
        y = reshape(y, -1, len(scale), 1, 1)
    else:
        pixels, shape = moveaxis(x, 1, -1), (len(x), *_output_size(x, window), len(scale))
        y = result = moveaxis(empty(shape, float32, x.device), -1, 1)
    operands = moveaxis(contiguous(pixels), -1, 1), weight, scale, bias
    launch("quantized_conv2d", (y,), operands, sum(window or Window(), ()))
    return result


def _supports(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, window: Window | None
) -> bool:
    depth = x.shape[-1] if window is None else x.shape[1] * math.prod(window.kernel_size)
    vectors = (scale,) if bias is None else (scale, bias)
    return (
        x.dtype is float32
        and 0 < depth <= _DEEPEST
        and x.size > 0
        and (window is None or min(_output_size(x, window)) > 0)
        and not (x.requires_grad and is_grad_enabled())
        and weight.shape == packed_shape(len(scale), depth)
        and all(it.is_contiguous() for it in (weight, *vectors))
        and all(it.shape == scale.shape[:1] for it in vectors)
    )


# x, weight, scale, bias, and None for a product. Gradients go through the composite, to x alone.
QUANTIZED = Op("quantized_conv2d", _forward, composite=_composite, upcast=(0,), supports=_supports)
