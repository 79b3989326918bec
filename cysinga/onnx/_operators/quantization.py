"""Quantized models. Products of their integers are made in float64, which holds them exactly."""

from typing import Any

import numpy as np

from cysinga import tensor
from cysinga.onnx._operators.convolution import convolve
from cysinga.onnx._operators.table import Setting, operator
from cysinga.onnx._operators.windows import AutoPad
from cysinga.tensor import Tensor


def _along(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, spread over the elements of `x` that it serves."""
    if block_size:
        return parameter.repeat(block_size, axis)[tuple(map(slice, x.shape))]
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim))


def _rounded(scaled: Tensor, zero: Tensor | int, dtype: Any) -> Tensor:
    limits = np.iinfo(dtype)
    return tensor.clip(tensor.round(scaled) + zero, int(limits.min), int(limits.max))


@operator("QuantizeLinear", ignoring=("saturate", "output_dtype"))
def quantize(
    x: Tensor,
    scale: Setting,
    zero: Setting | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    result_type: Any,
) -> Tensor:
    offset = 0 if zero is None else _along(zero, x, axis, block_size)
    return _rounded(x / _along(scale, x, axis, block_size), offset, result_type)


@operator("DequantizeLinear", ignoring=("output_dtype",))
def dequantize(
    x: Tensor, scale: Setting, zero: Setting | None = None, *, axis: int = 1, block_size: int = 0
) -> Tensor:
    offset = 0 if zero is None else _along(zero, x, axis, block_size)
    return (x.as_type(tensor.int32) - offset) * _along(scale, x, axis, block_size)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    x = x.as_type(tensor.float64)
    return x if zero is None else x - _per_line(zero, x, axis)


def _per_line(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    return parameter if parameter.ndim > 1 else _along(parameter, x, axis, 0)


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Setting, a_zero: Setting | None = None, b_zero: Setting | None = None
) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Setting,
    a_zero: Setting,
    b: Setting,
    b_scale: Setting,
    b_zero: Setting,
    scale: Setting,
    zero: Setting,
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero)
    factor = _per_line(a_scale, y, -2) * _per_line(b_scale, y, -1) / _per_line(scale, y, -2)
    return _rounded(y * factor, _per_line(zero, y, -2), zero.dtype)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Setting,
    x_zero: Setting | None = None,
    weight_zero: Setting | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: list[int] | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    window: Any = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    return convolve(*operands, auto_pad=auto_pad, group=group, **window)


@operator("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Setting,
    x_zero: Setting,
    weight: Setting,
    weight_scale: Setting,
    weight_zero: Setting,
    scale: Setting,
    zero: Setting,
    bias: Setting | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: list[int] | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window: Any = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    y = conv_integer(x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, **window)
    y = y if bias is None else y + _per_line(bias, y, 1)
    return _rounded(y * (x_scale * _per_line(weight_scale, y, 1) / scale), zero, zero.dtype)
