"""Convolution and its transpose, of signals, images and volumes."""

import math
from typing import Any, Literal, NamedTuple

from cysinga._core import Tensor, compute_dtype, empty, launch
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.function import Function
from cysinga._engine.op import ALL, Op, composite
from cysinga._ops.arguments import Shape, ShapeLike, require_floats
from cysinga._ops.copies import as_type, channels_last, contiguous
from cysinga._ops.reductions import SUM
from cysinga._ops.spatial import as_images, as_pair, from_images, is_unbatched, require_layout
from cysinga._ops.views import moveaxis, reshape
from cysinga._ops.windows import Slide, add_windows, stack_windows
from cysinga._utils.validate import per_axis, whole_number

Padding = ShapeLike | Literal["same", "valid"]

DIRECT, WINOGRAD = 1, 2
algorithms = DIRECT | WINOGRAD  # the fast kernels that a device may choose among


class Geometry(NamedTuple):
    """With a length for each spatial axis."""

    strides: Shape
    pads: Shape
    dilations: Shape
    # More padding at the end: of x or, for a transpose, of the result. Kernels need not be told,
    # as they see the shape of the result, and take x for zero outside its bounds.
    extra: Shape
    groups: int


def _run(kernel: str, shape: Shape, geometry: Geometry, a: Tensor, b: Tensor, *bias: Any) -> Tensor:
    (strides, pads, dilations, _, groups), is_image = geometry, kernel != "conv2d_filter_gradient"
    dtype = a.dtype if is_image else compute_dtype(a.dtype)
    result = empty((*shape[:2], *as_pair(shape[2:], 1)), dtype, a.device, channels_last=is_image)
    if a.size and b.size:
        ints = *as_pair(strides, 1), *as_pair(pads, 0), *as_pair(dilations, 1), groups, algorithms
        launch(kernel, (result,), (as_images(a), as_images(b), *bias), ints)
    else:  # an empty batch
        launch("copy", (result,), (0,))
    return from_images(result, len(strides))


def _save(context: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> None:
    wants_x, wants_weight = context.needs_input_grad[:2]
    context.save_for_backward(x if wants_weight else None, weight if wants_x else None)
    context.settings = x.shape, weight.shape, geometry


def _bias_gradient(context: Any, dy: Tensor) -> Tensor | None:
    if not context.needs_input_grad[2]:
        return None
    return SUM(dy, (0, *range(2, dy.ndim)), compute_dtype(dy.dtype), 1, False)


class FilterGradient(Function):
    """It, the convolution and its transpose are the gradients of one another."""

    backward_is_ops = True

    @staticmethod
    def forward(context: Any, x: Tensor, dy: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
        context.save_for_backward(x, dy)
        context.geometry = geometry
        return _run("conv2d_filter_gradient", shape, geometry, x, channels_last(dy))

    @staticmethod
    def backward(context: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        (x, dy), (wants_x, wants_dy, *_) = context.saved_tensors, context.needs_input_grad
        return (
            CONV_TRANSPOSE(dy, weight, None, x.shape, context.geometry) if wants_x else None,
            CONV(x, weight, None, dy.shape, context.geometry) if wants_dy else None,
        )


def _forward(
    context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry
) -> Tensor:
    _save(context, x, weight, geometry)
    return _run("conv2d", shape, geometry, x, weight, None if bias is None else contiguous(bias))


def _backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (x_shape, weight_shape, geometry) = context.saved_tensors, context.settings
    dy, (wants_x, wants_weight, *_) = channels_last(dy), context.needs_input_grad
    dx, dbias = None, _bias_gradient(context, dy)
    dweight = FilterGradient.apply(x, dy, weight_shape, geometry) if wants_weight else None
    if wants_x and is_grad_enabled():
        dx = CONV_TRANSPOSE(dy, weight, None, x_shape, geometry)
    elif wants_x:
        dx = _run("conv2d_input_gradient", x_shape, geometry, dy, weight)
    return dx, dweight, dbias


def _transpose_forward(
    context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry
) -> Tensor:
    """The gradient of a convolution's input, whose own gradient is therefore a convolution."""
    # Any stride spreads a single pixel alike, and this one leaves no tap on the zeros around it.
    axes = zip(geometry.strides, geometry.dilations, x.shape[2:], weight.shape[2:], strict=True)
    strides = [max(stride, taps) if n == gap == 1 else stride for stride, gap, n, taps in axes]
    x, geometry = channels_last(x), geometry._replace(strides=tuple(strides))
    _save(context, x, weight, geometry)
    y = _run("conv2d_input_gradient", shape, geometry, x, weight)
    return y if bias is None else y + reshape(as_type(bias, y.dtype), -1, *[1] * len(strides))


def _transpose_backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (x_shape, weight_shape, geometry) = context.saved_tensors, context.settings
    (wants_x, wants_weight, *_), dbias = context.needs_input_grad, _bias_gradient(context, dy)
    if wants_weight and is_grad_enabled():
        x = context._as_input(0, x)
    dweight = FilterGradient.apply(dy, x, weight_shape, geometry) if wants_weight else None
    return CONV(dy, weight, None, x_shape, geometry) if wants_x else None, dweight, dbias


_AS_PRODUCT: Any = {"upcast": ALL, "activations": (0,), "autocasts": True}
CONV = Op("conv", _forward, _backward, backward_is_ops=True, **_AS_PRODUCT)
CONV_TRANSPOSE = Op(
    "conv_transpose", _transpose_forward, _transpose_backward, backward_is_ops=True, **_AS_PRODUCT
)


def _first_axis(length: int, places: int, weight: Tensor, geometry: Geometry) -> tuple[Any, ...]:
    """How the window slides along it in channels-last memory, and the other axes' geometry."""
    strides, pads, dilations, extra, groups = geometry
    slide = Slide(1, length, weight.shape[2], strides[0], dilations[0], pads[0], places)
    # Its taps become channels, within each group.
    filters = reshape(weight.swapaxes(1, 2), len(weight), -1, *weight.shape[3:])
    return [slide], filters, Geometry(strides[1:], pads[1:], dilations[1:], extra[1:], groups)


@composite("conv_nd", **_AS_PRODUCT)
def conv_nd(
    x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry
) -> Tensor:
    """A convolution of one axis less, with the planes as the batch."""
    slides, filters, rest = _first_axis(x.shape[2], shape[2], weight, geometry)
    pixels = moveaxis(x, 1, -1)
    grouped = reshape(pixels, *pixels.shape[:-1], rest.groups, weight.shape[1])
    count, channels = len(x) * shape[2], filters.shape[1] * rest.groups
    planes = reshape(stack_windows(grouped, slides, -2), count, *x.shape[3:], channels)
    convolve = CONV if x.ndim == 5 else conv_nd
    y = convolve(moveaxis(planes, -1, 1), filters, bias, (count, shape[1], *shape[3:]), rest)
    return moveaxis(reshape(moveaxis(y, 1, -1), len(x), *shape[2:], shape[1]), -1, 1)


@composite("conv_transpose_nd", **_AS_PRODUCT)
def conv_transpose_nd(
    x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry
) -> Tensor:
    slides, filters, rest = _first_axis(shape[2], x.shape[2], weight, geometry)
    count, channels = len(x) * x.shape[2], filters.shape[1] * rest.groups
    planes = moveaxis(reshape(moveaxis(x, 1, -1), count, *x.shape[3:], x.shape[1]), -1, 1)
    spread = CONV_TRANSPOSE if x.ndim == 5 else conv_transpose_nd
    y = moveaxis(spread(planes, filters, None, (count, channels, *shape[3:]), rest), 1, -1)
    y = reshape(y, len(x), x.shape[2], *shape[3:], rest.groups, *weight.shape[2:0:-1])
    y = reshape(add_windows(y, slides, -2), len(x), *shape[2:], shape[1])
    return moveaxis(y if bias is None else y + as_type(bias, y.dtype), -1, 1)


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
        window = {1: "length", 2: "height, width"}.get(axes, "depth, height, width")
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


def check_named_padding(name: str, padding: str, strides: Shape) -> None:
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or integers, not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ValueError(f"{name}: padding='same' needs a stride of 1, not {strides}")


def convolve(
    name: str,
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: ShapeLike,
    padding: Padding,
    dilation: ShapeLike,
    groups: int,
    extra: Shape = (),
) -> Tensor:
    if is_unbatched(x, axes):
        return convolve(name, axes, x[None], weight, bias, stride, padding, dilation, groups)[0]
    groups = whole_number(name, "groups", groups, least=1)
    filters = _check_operands(name, axes, x, weight, bias, groups, transposed=False)
    strides = per_axis(name, "stride", stride, 1, axes)
    dilations = per_axis(name, "dilation", dilation, 1, axes)
    spans = [gap * (taps - 1) for gap, taps in zip(dilations, weight.shape[2:], strict=True)]
    extra = extra or (0,) * axes
    if isinstance(padding, str):
        check_named_padding(name, padding, strides)
        if padding == "same":  # an odd zero goes at the end
            extra = tuple([span % 2 for span in spans])
        padding = [span // 2 for span in spans] if padding == "same" else 0
    pads = per_axis(name, "padding", padding, 0, axes)
    sizes = [
        (x.shape[2 + i] + 2 * pads[i] + extra[i] - spans[i] - 1) // strides[i] + 1
        for i in range(axes)
    ]
    if min(sizes) < 1:
        raise ValueError(
            f"{name}: filters of shape {weight.shape} with dilation {dilations} do not fit in x of "
            f"shape {x.shape} with padding {pads}"
        )
    geometry = Geometry(strides, pads, dilations, extra, groups)
    return (CONV if axes < 3 else conv_nd)(x, weight, bias, (len(x), filters, *sizes), geometry)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: Padding = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` for `x` of (batch, channels, length), and filters with one axis less to match.

    Example:
        >>> x = tensor.from_numpy([[[1.0, 2.0, 4.0, 8.0]]])
        >>> functional.conv1d(x, tensor.from_numpy([[[-1.0, 1.0]]])).tolist()
        [[[1.0, 2.0, 4.0]]]
    """
    return convolve("conv1d", 1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: Padding = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over images, as PyTorch does: a cross-correlation, plus a bias.

    The result is (batch, filters, height, width), and channels-last in memory. A side of n pixels
    becomes ``(n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1``.

    Args:
        x: (batch, channels, height, width), or one image with no batch axis.
        weight: (filters, channels / groups, kernel height, kernel width).
        bias: (filters,).
        stride: One number or a (height, width) pair, as `padding` and `dilation` are.
        padding: The zeros on each side. "valid" is none, and "same", with a stride of 1, keeps the
            size.
        dilation: The distance between the pixels that a filter reads.
        groups: The channels and the filters are split into this many, and paired off.

    Example:
        >>> x, weight = tensor.randn((8, 3, 32, 32)), tensor.randn((16, 3, 3, 3))
        >>> functional.conv2d(x, weight, stride=2, padding=1).shape
        (8, 16, 16, 16)
    """
    return convolve("conv2d", 2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: Padding = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` for `x` of (batch, channels, depth, height, width), and filters to match.

    Example:
        >>> x, weight = tensor.randn((2, 3, 8, 16, 16)), tensor.randn((4, 3, 3, 3, 3))
        >>> functional.conv3d(x, weight, stride=(1, 2, 2), padding=1).shape
        (2, 4, 8, 8, 8)
    """
    return convolve("conv3d", 3, x, weight, bias, stride, padding, dilation, groups)


def check_output_padding(name: str, extra: Shape, strides: Shape, dilations: Shape) -> None:
    if any(more >= max(pair) for more, *pair in zip(extra, strides, dilations, strict=True)):
        raise ValueError(
            f"{name}: output_padding {extra} must be less than the stride {strides} or the "
            f"dilation {dilations}"
        )


def convolve_transposed(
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
    if is_unbatched(x, axes):
        settings = stride, padding, output_padding, groups, dilation
        return convolve_transposed(name, axes, x[None], weight, bias, *settings)[0]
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
    shape = (len(x), filters, *sizes)
    _require_countable(name, shape, weight)
    spread = CONV_TRANSPOSE if axes < 3 else conv_transpose_nd
    return spread(x, weight, bias, shape, Geometry(strides, pads, dilations, extra, groups))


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
    """`conv_transpose2d` for `x` of (batch, channels, length).

    Example:
        >>> x = tensor.from_numpy([[[1.0, 2.0]]])
        >>> functional.conv_transpose1d(x, tensor.ones((1, 1, 2), x.dtype), stride=2).tolist()
        [[[1.0, 1.0, 2.0, 2.0]]]
    """
    settings = stride, padding, output_padding, groups, dilation
    return convolve_transposed("conv_transpose1d", 1, x, weight, bias, *settings)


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

    Example:
        >>> x, weight = tensor.randn((8, 16, 7, 7)), tensor.randn((16, 3, 4, 4))
        >>> functional.conv_transpose2d(x, weight, stride=2, padding=1).shape
        (8, 3, 14, 14)
    """
    settings = stride, padding, output_padding, groups, dilation
    return convolve_transposed("conv_transpose2d", 2, x, weight, bias, *settings)


def conv_transpose3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: ShapeLike = 1,
) -> Tensor:
    """`conv_transpose2d` for `x` of (batch, channels, depth, height, width).

    Example:
        >>> x, weight = tensor.randn((2, 8, 4, 4, 4)), tensor.randn((8, 3, 2, 2, 2))
        >>> functional.conv_transpose3d(x, weight, stride=2).shape
        (2, 3, 8, 8, 8)
    """
    settings = stride, padding, output_padding, groups, dilation
    return convolve_transposed("conv_transpose3d", 3, x, weight, bias, *settings)
