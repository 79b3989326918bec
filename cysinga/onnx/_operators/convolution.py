"""Convolutions over any number of axes."""

from functools import partial

from cysinga._ops import convolution
from cysinga.onnx._operators.shapes import padded
from cysinga.onnx._operators.table import Weight, operator
from cysinga.onnx._operators.windows import AutoPad, Window, as_2d, windows_over
from cysinga.tensor import Tensor


def _kernel(weight: Tensor, declared: list[int] | None) -> tuple[int, ...]:
    if declared and tuple(declared) != weight.shape[2:]:
        raise ValueError(f"kernel_shape {declared} does not match filters of shape {weight.shape}")
    return weight.shape[2:]


def _plus_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.reshape(y.shape[1], *[1] * (y.ndim - 2))


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: list[Window], groups: int
) -> Tensor:
    if len(windows) == 1:
        return _conv(x[:, :, None], weight[:, :, None], bias, as_2d(windows), groups).squeeze(2)
    _, strides, dilations, pads, _ = zip(*windows, strict=True)
    extra, axes = tuple([window.after - window.before for window in windows]), len(windows)
    settings = strides, pads, dilations, groups, extra
    return convolution.convolve(f"conv{axes}d", axes, x, weight, bias, *settings)


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: list[int] | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_over(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    return _conv(x, weight, bias, windows, group)


def _deconv(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: list[Window], groups: int
) -> Tensor:
    """The transposed convolution, less each window's padding. Negative padding extends it."""
    if len(windows) == 1:
        return _deconv(x[:, :, None], weight[:, :, None], bias, as_2d(windows), groups).squeeze(2)
    _, strides, dilations, before, _ = zip(*windows, strict=True)
    axes = len(windows)
    spread = partial(convolution.convolve_transposed, f"conv_transpose{axes}d", axes, x, weight)
    if all(w.before >= 0 and 0 <= w.before - w.after < w.stride for w in windows):
        extra = [window.before - window.after for window in windows]
        return spread(bias, strides, before, extra, groups, dilations)
    whole = spread(None, strides, 0, 0, groups, dilations)
    return _plus_bias(padded(whole, [(-w.before, -w.after) for w in windows]), bias)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: list[int] | None = None,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    pads = pads if auto_pad == "NOTSET" else None
    windows = windows_over(x, _kernel(weight, kernel_shape), strides, dilations, pads)
    lengths, extras = x.shape[2:], output_padding or [0] * len(windows)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * window.stride for n, window in zip(lengths, windows, strict=True)]
    for axis, (window, length, extra) in enumerate(zip(windows, lengths, extras, strict=True)):
        if output_shape:
            whole = (length - 1) * window.stride + window.span + extra
            excess = whole - output_shape[axis - len(windows)]
            # What is missing goes at the end.
            window = window.with_padding(max(excess, 0), auto_pad)
            extra -= min(excess, 0)
        windows[axis] = window._replace(after=window.after - extra)
    return _deconv(x, weight, bias, windows, group)
