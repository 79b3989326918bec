"""Pools. What the kernels do not cover is done an axis at a time, on strided views."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Literal

from cysinga import functional, tensor
from cysinga._ops.arguments import bounds
from cysinga._ops.reductions import vector_norm
from cysinga.onnx._operators.shapes import padded
from cysinga.onnx._operators.table import Numbers, operator
from cysinga.onnx._operators.windows import AutoPad, Window, as_2d, windows_over
from cysinga.tensor import Tensor


def _by_kernel(
    pool: Callable[..., Tensor], x: Tensor, windows: list[Window], *settings: Any
) -> Tensor | None:
    plain = all(w.dilation == 1 and w.before == w.after <= w.size // 2 for w in windows)
    if not (plain and x._is_float and len(windows) <= 2):
        return None
    sizes, strides, _, pads, _ = zip(*as_2d(windows), strict=True)
    if len(windows) == 1:
        return pool(x[:, :, None], sizes, strides, pads, *settings).squeeze(2)
    return pool(x, sizes, strides, pads, *settings)


def _unfold(x: Tensor, axis: int, window: Window, ceil_mode: int, fill: float) -> list[Tensor]:
    count = window.count(x.shape[axis], ceil_mode)
    after = max((count - 1) * window.stride + window.span - window.before - x.shape[axis], 0)
    x = padded(x, [(window.before, after)] + [(0, 0)] * (x.ndim - 1 - axis), fill)
    return window.views(x, axis, count)


def _window_sums(x: Tensor, windows: list[Window], ceil_mode: int) -> Tensor:
    for axis, window in enumerate(windows, 2):
        x = reduce(tensor.add, _unfold(x, axis, window, ceil_mode, 0))
    return x


def _flat_indices(x: Tensor, column_major: int) -> Tensor:
    """The flat index of each element."""
    indices, spatial = tensor.arange(x.size, device=x.device), range(x.ndim - 1, 1, -1)
    if column_major:
        return indices.reshape(x.shape[:2] + x.shape[:1:-1]).transpose(0, 1, *spatial)
    return indices.reshape(x.shape)


@operator("MaxPool", outputs=2)
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: list[int] | None = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1 and (y := _by_kernel(functional.max_pool2d, x, windows, ceil_mode)) is not None:
        return y
    indices = _flat_indices(x, storage_order) if outputs > 1 else None
    # The last axis goes first, so that the first of equal maxima wins.
    for axis, window in reversed(list(enumerate(windows, 2))):
        x, *others = _unfold(x, axis, window, ceil_mode, bounds(x)[0])
        sources = iter(() if indices is None else _unfold(indices, axis, window, ceil_mode, -1))
        indices = next(sources, None)
        for other in others:
            is_greater = (other > x) | tensor.isnan(other)
            if indices is not None:
                indices = tensor.where(is_greater | (indices < 0), next(sources), indices)
            x = tensor.where(is_greater, other, x)
    return x if indices is None else (x, indices)


def _ambiguous(attributes: Mapping[str, Any]) -> list[str]:
    """Of a last window that overhangs, ONNX's reference counts the overhang, and ONNX Runtime does
    not. Without dilation the model is PyTorch's, which does not either."""
    overhangs = attributes.get("ceil_mode") and attributes["count_include_pad"]
    dilated = any(dilation != 1 for dilation in attributes.get("dilations", ()))
    return ["ceil_mode", "count_include_pad", "dilations"] if overhangs and dilated else []


@operator("AveragePool", refuses=_ambiguous)
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    count_include_pad: int,
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    y = _by_kernel(functional.avg_pool2d, x, windows, ceil_mode, count_include_pad)
    if y is not None:
        return y
    y = _window_sums(x, windows, ceil_mode)
    counted = tensor.ones((1, 1, *x.shape[2:]), y.dtype, device=x.device)
    if count_include_pad:  # but not what rounding up adds beyond the padding
        counted = padded(counted, [(window.before, window.after) for window in windows], 1)
        windows = [window._replace(before=0, after=0) for window in windows]
    counts = _window_sums(counted, windows, ceil_mode)
    return y / counts[tuple(map(slice, y.shape))]


@operator("LpPool")
def norm_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    p: int,
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    totals = _window_sums(abs(x) ** p, windows, ceil_mode)
    return tensor.where(totals == 0, 0, tensor.where(totals == 0, 1, totals) ** (1 / p))


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Numbers | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_over(x, kernel_shape, strides, None, pads)
    lengths = [
        (length - 1) * window.stride + window.size - window.before - window.after
        for length, window in zip(x.shape[2:], windows, strict=True)
    ]
    shape = output_shape or [*x.shape[:2], *lengths]
    result = tensor.zeros(math.prod(shape), x.dtype, device=x.device)
    result[indices] = x
    return result.reshape(shape)


def _spatial(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


operator("GlobalAveragePool")(lambda x: x.mean(_spatial(x), keepdims=True))
operator("GlobalMaxPool")(lambda x: x.max(_spatial(x), keepdims=True))
operator("GlobalLpPool")(lambda x, *, p: vector_norm(x, p, _spatial(x)))
