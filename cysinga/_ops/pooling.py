"""Max and average pooling, by the size of the window or of the result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cysinga._core import Tensor, empty, empty_like, launch
from cysinga._engine.autograd import linear_map
from cysinga._engine.op import ALL, Op
from cysinga._ops.arguments import DType, Shape, ShapeLike, float64, int32, int64, require_floats
from cysinga._ops.copies import channels_last
from cysinga._ops.reductions import mean
from cysinga._ops.selection import gather
from cysinga._ops.spatial import (
    as_images,
    as_pair,
    from_images,
    is_unbatched,
    require_layout,
    separably,
)
from cysinga._ops.taps import Taps, resample
from cysinga._ops.views import flatten, reshape
from cysinga._utils.validate import per_axis

OutputSize = int | Sequence[int | None]


class Window(NamedTuple):
    """With a length for each spatial axis. To the kernels, strides of 0 mean adaptive windows."""

    size: Shape
    strides: Shape
    pads: Shape
    count_padding: bool = False


def _kernel_ints(window: Window) -> Shape:
    size, strides, pads, count_padding = window
    height = int(any(strides))
    return *as_pair(strides, height), *as_pair(pads, 0), *as_pair(size, height), count_padding


def pool_with_argmax(
    x: Tensor, kind: str, sizes: Shape, window: Window, wants_argmax: bool
) -> tuple[Tensor, ...]:
    """The result and, for "max", None or the place in its image of each maximum."""
    x = channels_last(as_images(x))
    y = empty((*x.shape[:2], *as_pair(sizes, 1)), x.dtype, x.device, channels_last=True)
    argmax: tuple[Any, ...] = ()
    if kind == "max":
        argmax = (empty_like(y, argmax_dtype(y)) if wants_argmax else None,)
    launch(f"{kind}_pool2d", (y, *argmax), (x,), _kernel_ints(window))
    return from_images(y, len(sizes)), *argmax


def argmax_dtype(values: Tensor) -> DType:
    return int64 if values.dtype is float64 else int32


def pool_gradient(kind: str, shape: Shape, window: Window, dy: Tensor, *argmax: Tensor) -> Tensor:
    dx = empty((*shape[:2], *as_pair(shape[2:], 1)), dy.dtype, dy.device, channels_last=True)
    inputs = channels_last(as_images(dy)), *argmax
    launch(f"{kind}_pool2d_gradient", (dx,), inputs, _kernel_ints(window))
    return from_images(dx, len(shape) - 2)


def _forward(context: Any, x: Tensor, kind: str, sizes: Shape, window: Window) -> Tensor:
    y, *argmax = pool_with_argmax(x, kind, sizes, window, context.needs_input_grad[0])
    context.save_for_backward(*argmax)
    context.settings = kind, sizes, window, x.shape
    return y


def _backward(context: Any, dy: Tensor) -> Tensor:
    kind, sizes, window, shape = context.settings
    spread = functools.partial(pool_gradient, kind, shape, window)

    def pooled(x: Tensor, argmax: Tensor | None = None) -> Tensor:
        if argmax is None:
            return POOL(x, kind, sizes, window)
        return reshape(gather(flatten(x, 2), flatten(argmax, 2), 2), *shape[:2], *sizes)

    return linear_map(spread, pooled, dy, *context.saved_tensors)


POOL = Op("pool", _forward, _backward, upcast=ALL, activations=(0,), backward_is_ops=True)


def _require_few_pixels(name: str, x: Tensor) -> None:
    if math.prod(x.shape[2:]) >= 2**31:
        raise ValueError(f"{name}: x of shape {x.shape} has over 2**31 - 1 pixels")


def pooled_sizes(name: str, shape: Shape, window: Window, ceil_mode: bool) -> Shape:
    sizes, (reaches, strides, pads, _) = [], window
    for size, reach, step, pad in zip(shape[2:], reaches, strides, pads, strict=True):
        if 2 * pad > reach:
            raise ValueError(f"{name}: padding {pads} is more than half of the window {reaches}")
        count = (size + 2 * pad - reach + (step - 1 if ceil_mode else 0)) // step + 1
        sizes.append(count - ((count - 1) * step >= size + pad))  # none starts in the padding
    if min(sizes) < 1:
        raise ValueError(
            f"{name}: the window {reaches} does not fit in shape {shape} with padding {pads}"
        )
    return tuple(sizes)


def pool(
    kind: str,
    axes: int,
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None,
    padding: ShapeLike,
    ceil_mode: bool,
    count_padding: bool,
) -> Tensor:
    name, options = f"{kind}_pool{axes}d", (ceil_mode, count_padding)
    if is_unbatched(x, axes):
        return pool(kind, axes, x[None], kernel_size, stride, padding, *options)[0]
    require_floats(name, x=x)
    window = per_axis(name, "kernel_size", kernel_size, 1, axes)
    strides = window if stride is None else per_axis(name, "stride", stride, 1, axes)
    pads = per_axis(name, "padding", padding, 0, axes)
    require_layout(name, x, axes)
    _require_few_pixels(name, x)
    sizes = pooled_sizes(name, x.shape, Window(window, strides, pads), ceil_mode)

    def along(part: slice) -> Callable[[Tensor], Tensor]:
        settings = Window(window[part], strides[part], pads[part], bool(count_padding))
        return lambda x: POOL(x, kind, sizes[part], settings)

    if axes == 3:
        return separably(x, along(slice(1, 3)), along(slice(1)))
    return along(slice(None))(x)


def max_pool2d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. The first of equal maxima gets the gradient.

    `x` is (batch, channels, height, width). A side of n pixels becomes
    ``(n + 2 * padding - kernel_size) // stride + 1``.

    Args:
        kernel_size: One number or a (height, width) pair, as `stride` and `padding` are.
        stride: The window's size, unless given.
        padding: At most half of the window, on each side.
        ceil_mode: Keep a last window that overhangs.

    Example:
        >>> x = tensor.arange(8.0).reshape(1, 1, 2, 4)
        >>> functional.max_pool2d(x, 2).tolist()
        [[[[5.0, 7.0]]]]
    """
    return pool("max", 2, x, kernel_size, stride, padding, ceil_mode, False)


def avg_pool2d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """The mean of each window.

    `x` is (batch, channels, height, width). A side of n pixels becomes
    ``(n + 2 * padding - kernel_size) // stride + 1``.

    Args:
        kernel_size: One number or a (height, width) pair, as `stride` and `padding` are.
        stride: The window's size, unless given.
        padding: At most half of the window, on each side.
        ceil_mode: Keep a last window that overhangs.
        count_include_pad: Count the padding as zeros. As in SINGA, it is left out by default.

    Example:
        >>> x = tensor.arange(8.0).reshape(1, 1, 2, 4)
        >>> functional.avg_pool2d(x, 2).tolist()
        [[[[2.5, 4.5]]]]
    """
    return pool("avg", 2, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def max_pool1d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for `x` of (batch, channels, length).

    Example:
        >>> x = tensor.from_numpy([[[1.0, 5.0, 2.0, 4.0, 3.0]]])
        >>> functional.max_pool1d(x, 2, ceil_mode=True).tolist()
        [[[5.0, 4.0, 3.0]]]
    """
    return pool("max", 1, x, kernel_size, stride, padding, ceil_mode, False)


def avg_pool1d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """`avg_pool2d` for `x` of (batch, channels, length).

    Example:
        >>> x = tensor.from_numpy([[[1.0, 5.0, 2.0, 4.0, 3.0]]])
        >>> functional.avg_pool1d(x, 2, ceil_mode=True).tolist()
        [[[3.0, 3.0, 3.0]]]
    """
    return pool("avg", 1, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def max_pool3d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for `x` of (batch, channels, depth, height, width).

    Example:
        >>> functional.max_pool3d(tensor.arange(8.0).reshape(1, 1, 2, 2, 2), 2).item()
        7.0
    """
    return pool("max", 3, x, kernel_size, stride, padding, ceil_mode, False)


def avg_pool3d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """`avg_pool2d` for `x` of (batch, channels, depth, height, width).

    Example:
        >>> functional.avg_pool3d(tensor.arange(8.0).reshape(1, 1, 2, 2, 2), 2).item()
        3.5
    """
    return pool("avg", 3, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


class AdaptiveWindows(NamedTuple):
    """`total` windows that cover `length` pixels. They may overlap, and differ in size by one."""

    length: int
    total: int

    def start(self, number: Any) -> Any:
        return number * self.length // self.total

    def end(self, number: Any) -> Any:
        return ((number + 1) * self.length + (self.total - 1)) // self.total

    def widest(self) -> int:
        return max(int(self.end(n) - self.start(n)) for n in range(self.total))

    def stride(self) -> int:
        """0 unless the windows are equal and evenly spaced, as those of a plain pool are."""
        step, size = self.start(1), self.end(0)
        even = all(
            (self.start(n), self.end(n)) == (n * step, n * step + size) for n in range(self.total)
        )
        return int(step) if even else 0


def output_sizes(name: str, output_size: OutputSize, axes: int) -> tuple[int | None, ...]:
    """One for each axis. None keeps the input's."""
    several = isinstance(output_size, list | tuple) or getattr(output_size, "ndim", False)
    given: Any = output_size if several else [output_size]
    sizes = per_axis(name, "output_size", [1 if n is None else n for n in given], 1, axes)
    return tuple([None if given[i % len(given)] is None else n for i, n in enumerate(sizes)])


def adaptive_pool(kind: str, axes: int, x: Tensor, output_size: OutputSize) -> Tensor:
    name = f"adaptive_{kind}_pool{axes}d"
    if is_unbatched(x, axes):
        return adaptive_pool(kind, axes, x[None], output_size)[0]
    require_floats(name, x=x)
    require_layout(name, x, axes)
    totals = output_sizes(name, output_size, axes)
    if kind == "avg" and totals == (1,) * axes:
        return mean(x, range(2, x.ndim), keepdims=True)
    if axes == 3:
        return separably(
            x,
            lambda images: adaptive_pool(kind, 2, images, totals[1:]),
            lambda signals: adaptive_pool(kind, 1, signals, totals[:1]),
        )

    windows = [AdaptiveWindows(n, total or n) for n, total in zip(x.shape[2:], totals, strict=True)]
    if all(strides := [along.stride() for along in windows]):
        return pool(kind, axes, x, [along.widest() for along in windows], strides, 0, False, False)
    if kind == "avg":
        return resample(x, list(map(_averaging, windows)))
    _require_few_pixels(name, x)
    zeros = (0,) * axes
    return POOL(x, kind, tuple([along.total for along in windows]), Window(zeros, zeros, zeros))


@functools.lru_cache(maxsize=64)
def _averaging(windows: AdaptiveWindows) -> Taps:
    numbers = np.arange(windows.total)[:, None]
    starts, ends = windows.start(numbers), windows.end(numbers)
    sources = starts + np.arange(windows.widest())
    return Taps(windows.total, windows.length, numbers, sources, (sources < ends) / (ends - starts))


def adaptive_avg_pool2d(x: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows chosen to give this (height, width). None keeps an axis as it is.

    Of m windows over n pixels, the i-th runs from ``floor(i * n / m)`` to
    ``ceil((i + 1) * n / m)``.

    Example:
        >>> functional.adaptive_avg_pool2d(tensor.randn((8, 64, 7, 9)), 1).shape
        (8, 64, 1, 1)
    """
    return adaptive_pool("avg", 2, x, output_size)


def adaptive_max_pool2d(x: Tensor, output_size: OutputSize) -> Tensor:
    """The maxima of the windows of `adaptive_avg_pool2d`.

    Example:
        >>> functional.adaptive_max_pool2d(tensor.randn((8, 64, 7, 9)), (3, None)).shape
        (8, 64, 3, 9)
    """
    return adaptive_pool("max", 2, x, output_size)


def adaptive_avg_pool1d(x: Tensor, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `x` of (batch, channels, length).

    Example:
        >>> x = tensor.from_numpy([[[1.0, 5.0, 2.0, 4.0]]])
        >>> functional.adaptive_avg_pool1d(x, 2).tolist()
        [[[3.0, 3.0]]]
    """
    return adaptive_pool("avg", 1, x, output_size)


def adaptive_max_pool1d(x: Tensor, output_size: OutputSize) -> Tensor:
    """`adaptive_max_pool2d` for `x` of (batch, channels, length).

    Example:
        >>> x = tensor.from_numpy([[[1.0, 5.0, 2.0, 4.0]]])
        >>> functional.adaptive_max_pool1d(x, 2).tolist()
        [[[5.0, 4.0]]]
    """
    return adaptive_pool("max", 1, x, output_size)


def adaptive_avg_pool3d(x: Tensor, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `x` of (batch, channels, depth, height, width).

    Example:
        >>> functional.adaptive_avg_pool3d(tensor.randn((2, 8, 5, 7, 9)), (None, 2, 2)).shape
        (2, 8, 5, 2, 2)
    """
    return adaptive_pool("avg", 3, x, output_size)


def adaptive_max_pool3d(x: Tensor, output_size: OutputSize) -> Tensor:
    """`adaptive_max_pool2d` for `x` of (batch, channels, depth, height, width).

    Example:
        >>> functional.adaptive_max_pool3d(tensor.randn((2, 8, 5, 7, 9)), (None, 2, 2)).shape
        (2, 8, 5, 2, 2)
    """
    return adaptive_pool("max", 3, x, output_size)
