"""Max and average pooling."""

from typing import Any

from cysinga._core import Tensor, empty, empty_like, launch
from cysinga._function import Function
from cysinga._ops.arguments import (
    Shape,
    ShapeLike,
    float32,
    height_and_width,
    int32,
    int64,
    require_floats,
)
from cysinga._ops.copies import as_type, channels_last, widened


class Pool(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, kernel: str, shape: Shape, geometry: Shape) -> Tensor:
        y = empty(shape, x.dtype, x.device, channels_last=True)
        outputs: tuple[Tensor | None, ...] = (y,)
        if kernel == "max_pool2d":
            wanted = context.needs_input_grad[0]
            outputs = y, empty_like(y, int32 if y.dtype is float32 else int64) if wanted else None
        launch(kernel, outputs, (channels_last(x),), geometry)
        context.save_for_backward(*outputs[1:])
        context.kernel, context.shape, context.geometry = kernel, x.shape, geometry
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        dx = empty(context.shape, dy.dtype, dy.device, channels_last=True)
        inputs = channels_last(dy), *context.saved_tensors
        launch(f"{context.kernel}_gradient", (dx,), inputs, context.geometry)
        return dx


def _pool(
    name: str,
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None,
    padding: ShapeLike,
    ceil_mode: bool,
    count_padding: bool,
) -> Tensor:
    require_floats(name, x=x)
    window = height_and_width(name, "kernel_size", kernel_size, 1)
    strides = window if stride is None else height_and_width(name, "stride", stride, 1)
    pads = height_and_width(name, "padding", padding, 0)
    if x.ndim != 4 or 0 in x.shape[1:] or x.shape[2] * x.shape[3] >= 2**31:
        raise ValueError(f"{name}: x must be (batch, channels, height, width), not {x.shape}")
    sizes = []
    for size, reach, step, pad in zip(x.shape[2:], window, strides, pads, strict=True):
        if 2 * pad > reach:
            raise ValueError(f"{name}: padding {pads} is more than half of the window {window}")
        count = (size + 2 * pad - reach + (step - 1 if ceil_mode else 0)) // step + 1
        sizes.append(count - ((count - 1) * step >= size + pad))  # none starts in the padding
    if min(sizes) < 1:
        raise ValueError(
            f"{name}: the window {window} does not fit in shape {x.shape} with padding {pads}"
        )
    geometry = (*strides, *pads, *window, bool(count_padding))
    return as_type(Pool.apply(widened(x), name, (*x.shape[:2], *sizes), geometry), x.dtype)


def max_pool2d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. The first of equal maxima gets the gradient.

    The stride is the window's size unless given. `ceil_mode` keeps a last window that overhangs.
    """
    return _pool("max_pool2d", x, kernel_size, stride, padding, ceil_mode, False)


def avg_pool2d(
    x: Tensor,
    kernel_size: ShapeLike,
    stride: ShapeLike | None = None,
    padding: ShapeLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """The mean of each window. As in SINGA, the padding is left out of it by default."""
    return _pool("avg_pool2d", x, kernel_size, stride, padding, ceil_mode, count_include_pad)
