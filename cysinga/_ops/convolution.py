"""Convolution and its transpose, of signals and images."""

import math
from typing import Any, Literal

from cysinga._core import Tensor, empty, launch
from cysinga._engine.function import Function
from cysinga._ops.arguments import Shape, ShapeLike, require_floats
from cysinga._ops.copies import as_type, channels_last, contiguous, widened
from cysinga._ops.joining import pad
from cysinga._ops.reductions import sum
from cysinga._ops.spatial import as_images, as_pair, from_images, require_layout
from cysinga._ops.views import reshape
from cysinga._utils.validate import per_axis, whole_number

Padding = ShapeLike | Literal["same", "valid"]

DIRECT, WINOGRAD = 1, 2
algorithms = DIRECT | WINOGRAD  # the fast kernels that a device may choose among


def _run(kernel: str, result: Tensor, inputs: tuple[Tensor | None, ...], geometry: Shape) -> Tensor:
    if all(x is None or x.size for x in inputs):
        launch(kernel, (result,), inputs, (*geometry, algorithms))
    else:  # an empty batch
        launch("copy", (result,), (0,))
    return result


class Conv2d(Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Shape
    ) -> Tensor:
        wants_x, wants_weight = context.needs_input_grad[:2]
        context.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        context.shapes, context.geometry = (x.shape, weight.shape), geometry
        y = empty(shape, x.dtype, x.device, channels_last=True)
        return _run("conv2d", y, (x, weight, None if bias is None else contiguous(bias)), geometry)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        dy, dx, dweight = channels_last(dy), None, None
        dbias = sum(dy, (0, 2, 3)) if context.needs_input_grad[2] else None
        if x is not None:
            dweight = empty(context.shapes[1], dy.dtype, dy.device)
            _run("conv2d_filter_gradient", dweight, (x, dy), context.geometry)
        if weight is not None:
            dx = empty(context.shapes[0], dy.dtype, dy.device, channels_last=True)
            _run("conv2d_input_gradient", dx, (dy, weight), context.geometry)
        return dx, dweight, dbias


class ConvTranspose2d(Function):
    """The gradient of `Conv2d`'s input, whose own gradient is therefore a convolution."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, shape: Shape, geometry: Shape) -> Tensor:
        x, (wants_x, wants_weight) = channels_last(x), context.needs_input_grad[:2]
        context.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        context.shapes, context.geometry = (x.shape, weight.shape), geometry
        y = empty(shape, x.dtype, x.device, channels_last=True)
        return _run("conv2d_input_gradient", y, (x, weight), geometry)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        dx = dweight = None
        if x is not None:
            dweight = empty(context.shapes[1], dy.dtype, dy.device)
            _run("conv2d_filter_gradient", dweight, (dy, x), context.geometry)
        if weight is not None:
            dx = empty(context.shapes[0], dy.dtype, dy.device, channels_last=True)
            _run("conv2d", dx, (dy, weight, None), context.geometry)
        return dx, dweight


def _check_operands(
    name: str,
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    transposed: bool,
) -> int:
    """Returns the number of channels in the result."""
    require_floats(name, x=x, weight=weight, bias=bias)
    require_layout(name, x, axes)
    if weight.ndim != x.ndim or 0 in weight.shape:
        first = "channels, filters" if transposed else "filters, channels"
        window = "height, width" if axes == 2 else "length"
        raise ValueError(f"{name}: weight must be ({first}, {window}), not {weight.shape}")
    whole, split = weight.shape[0], weight.shape[1] * groups
    channels, filters = (whole, split) if transposed else (split, whole)
    if x.shape[1] != channels or whole % groups:
        raise ValueError(
            f"{name}: x of shape {x.shape} does not match weight of shape {weight.shape} "
            f"with groups={groups}"
        )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"{name}: bias of shape {bias.shape} does not match {filters} filters")
    _require_countable(name, x.shape, weight)
    return filters


def _require_countable(name: str, shape: Shape, weight: Tensor) -> None:
    if max(weight.size, math.prod(shape[1:])) >= 2**31:
        raise ValueError(
            f"{name}: an image of {shape} or weight of {weight.shape} is over 2**31 - 1"
        )


def _geometry(strides: Shape, pads: Shape, dilations: Shape, groups: int) -> Shape:
    return (*as_pair(strides, 1), *as_pair(pads, 0), *as_pair(dilations, 1), groups)


def check_named_padding(name: str, padding: str, strides: Shape) -> None:
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or integers, not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ValueError(f"{name}: padding='same' needs a stride of 1, not {strides}")


def _convolve(
    name: str,
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: ShapeLike,
    padding: Padding,
    dilation: ShapeLike,
    groups: int,
) -> Tensor:
    groups = whole_number(name, "groups", groups, least=1)
    filters = _check_operands(name, axes, x, weight, bias, groups, transposed=False)
    strides = per_axis(name, "stride", stride, 1, axes)
    dilations = per_axis(name, "dilation", dilation, 1, axes)
    spans = [gap * (taps - 1) for gap, taps in zip(dilations, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        check_named_padding(name, padding, strides)
        if padding == "same" and any(span % 2 for span in spans):  # the odd zero goes at the end
            x = pad(x, [(0, 0), (0, 0), *((0, span % 2) for span in spans)])
        padding = [span // 2 for span in spans] if padding == "same" else 0
    pads = per_axis(name, "padding", padding, 0, axes)
    sizes = [(x.shape[2 + i] + 2 * pads[i] - spans[i] - 1) // strides[i] + 1 for i in range(axes)]
    if min(sizes) < 1:
        raise ValueError(
            f"{name}: filters of shape {weight.shape} with dilation {dilations} do not fit in x of "
            f"shape {x.shape} with padding {pads}"
        )
    y = Conv2d.apply(
        widened(as_images(x)),
        widened(as_images(weight)),
        widened(bias),
        (len(x), filters, *as_pair(tuple(sizes), 1)),
        _geometry(strides, pads, dilations, groups),
    )
    return from_images(as_type(y, x.dtype), axes)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: Padding = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` for `x` of (batch, channels, length), and filters with one axis less to match."""
    return _convolve("conv1d", 1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: Padding = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over images, as PyTorch does.

    `x` is (batch, channels, height, width), and `weight` is (filters, channels / groups, height,
    width). `stride`, `padding` and `dilation` are one number or a (height, width) pair. With a
    stride of 1, ``padding="same"`` keeps the size. The result is channels-last in memory.
    """
    return _convolve("conv2d", 2, x, weight, bias, stride, padding, dilation, groups)


def check_output_padding(name: str, extra: Shape, strides: Shape, dilations: Shape) -> None:
    if any(more >= max(pair) for more, *pair in zip(extra, strides, dilations, strict=True)):
        raise ValueError(
            f"{name}: output_padding {extra} must be less than the stride {strides} or the "
            f"dilation {dilations}"
        )


def _spread(
    name: str,
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: ShapeLike,
    padding: ShapeLike,
    output_padding: ShapeLike,
    groups: int,
    dilation: ShapeLike,
) -> Tensor:
    groups = whole_number(name, "groups", groups, least=1)
    filters = _check_operands(name, axes, x, weight, bias, groups, transposed=True)
    strides = per_axis(name, "stride", stride, 1, axes)
    pads = per_axis(name, "padding", padding, 0, axes)
    extra = per_axis(name, "output_padding", output_padding, 0, axes)
    dilations = per_axis(name, "dilation", dilation, 1, axes)
    check_output_padding(name, extra, strides, dilations)
    spans = [gap * (taps - 1) for gap, taps in zip(dilations, weight.shape[2:], strict=True)]
    sizes = [
        (x.shape[2 + i] - 1) * strides[i] + spans[i] + 1 - 2 * pads[i] + extra[i]
        for i in range(axes)
    ]
    if min(sizes) < 1:
        raise ValueError(
            f"{name}: padding {pads} leaves nothing of the result for x of shape {x.shape} and "
            f"weight of shape {weight.shape}"
        )
    shape = (len(x), filters, *as_pair(tuple(sizes), 1))
    _require_countable(name, shape, weight)
    # Any stride spreads a single pixel alike, and this one leaves no tap on the zeros around it.
    lone = [x.shape[2 + i] == 1 and dilations[i] == 1 for i in range(axes)]
    strides = tuple([max(n, spans[i] + 1) if lone[i] else n for i, n in enumerate(strides)])
    geometry = _geometry(strides, pads, dilations, groups)
    y = ConvTranspose2d.apply(widened(as_images(x)), widened(as_images(weight)), shape, geometry)
    if bias is not None:
        y = y + reshape(widened(bias), (filters, 1, 1))
    return from_images(as_type(y, x.dtype), axes)


def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: ShapeLike = 1,
) -> Tensor:
    """`conv_transpose2d` for `x` of (batch, channels, length)."""
    settings = stride, padding, output_padding, groups, dilation
    return _spread("conv_transpose1d", 1, x, weight, bias, *settings)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: ShapeLike = 1,
) -> Tensor:
    """Spread each pixel over a window: the transpose of `conv2d` with the same settings.

    `weight` is (channels, filters / groups, height, width). A side of n pixels becomes
    ``(n - 1) * stride - 2 * padding + dilation * (kernel - 1) + output_padding + 1``.
    """
    settings = stride, padding, output_padding, groups, dilation
    return _spread("conv_transpose2d", 2, x, weight, bias, *settings)
