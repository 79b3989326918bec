"""Two-dimensional convolution."""

from typing import Any

from cysinga._core import Tensor, empty, launch
from cysinga._function import Function
from cysinga._ops.arguments import Shape, ShapeLike, height_and_width, require_floats, whole_number
from cysinga._ops.copies import as_type, channels_last, contiguous, widened
from cysinga._ops.reductions import sum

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


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over images, as PyTorch does.

    `x` is (batch, channels, height, width), and `weight` is (filters, channels / groups, height,
    width). `stride`, `padding` and `dilation` are one number or a (height, width) pair. The result
    is channels-last in memory.
    """
    require_floats("conv2d", x=x, weight=weight, bias=bias)
    strides = height_and_width("conv2d", "stride", stride, 1)
    pads = height_and_width("conv2d", "padding", padding, 0)
    dilations = height_and_width("conv2d", "dilation", dilation, 1)
    groups = whole_number("conv2d", "groups", groups, least=1)
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"conv2d: x must be (batch, channels, height, width), not {x.shape}")
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(
            f"conv2d: weight must be (filters, channels, height, width), not {weight.shape}"
        )
    filters, channels, *window = weight.shape
    if x.shape[1] != channels * groups or filters % groups:
        raise ValueError(
            f"conv2d: x of shape {x.shape} does not match weight of shape {weight.shape} "
            f"with groups={groups}"
        )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"conv2d: bias of shape {bias.shape} does not match {filters} filters")
    sizes = [
        (x.shape[2 + i] + 2 * pads[i] - dilations[i] * (window[i] - 1) - 1) // strides[i] + 1
        for i in (0, 1)
    ]
    if min(sizes) < 1:
        raise ValueError(
            f"conv2d: filters of shape {weight.shape} with dilation {dilations} do not fit in x of "
            f"shape {x.shape} with padding {pads}"
        )
    if max(weight.size, x.shape[1] * x.shape[2] * x.shape[3]) >= 2**31:
        raise ValueError(
            f"conv2d: an image of {x.shape} or weight of {weight.shape} is over 2**31 - 1"
        )
    shape, geometry = (len(x), filters, *sizes), (*strides, *pads, *dilations, groups)
    return as_type(
        Conv2d.apply(widened(x), widened(weight), widened(bias), shape, geometry), x.dtype
    )
