"""Arithmetic, logic, comparison, casts and activations."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

from cysinga import functional, tensor
from cysinga._ops import table as rows
from cysinga.onnx._operators.table import EitherSetting, Value, Weight, on_device, operator
from cysinga.tensor import Tensor

_UNARY: dict[str, Callable[..., Tensor]] = {
    "Abs": tensor.abs, "Acos": tensor.arccos, "Acosh": tensor.arccosh, "Asin": tensor.arcsin,
    "Asinh": tensor.arcsinh, "Atan": tensor.arctan, "Atanh": tensor.arctanh,
    "BitwiseNot": tensor.invert, "Ceil": tensor.ceil, "Cos": tensor.cos, "Cosh": tensor.cosh,
    "Erf": tensor.erf, "Exp": tensor.exp, "Expm1": tensor.expm1, "Floor": tensor.floor,
    "HardSwish": functional.hardswish, "IsNaN": tensor.isnan, "Log": tensor.log,
    "Log1p": tensor.log1p, "Mish": functional.mish, "Neg": tensor.negative,
    "Not": tensor.logical_not, "Reciprocal": tensor.reciprocal, "Relu": tensor.relu,
    "Round": tensor.round, "Sigmoid": tensor.sigmoid, "Sign": tensor.sign, "Sin": tensor.sin,
    "Sinh": tensor.sinh, "Softplus": tensor.softplus, "Softsign": functional.softsign,
    "Sqrt": tensor.sqrt, "Tan": tensor.tan, "Tanh": tensor.tanh,
}  # fmt: skip
_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": tensor.add, "And": tensor.logical_and, "BitwiseAnd": tensor.bitwise_and,
    "BitwiseOr": tensor.bitwise_or, "BitwiseXor": tensor.bitwise_xor, "Equal": tensor.equal,
    "Greater": tensor.greater, "GreaterOrEqual": tensor.greater_equal, "Less": tensor.less,
    "LessOrEqual": tensor.less_equal, "Mul": tensor.multiply, "Or": tensor.logical_or,
    "Sub": tensor.subtract, "Xor": tensor.logical_xor,
}  # fmt: skip


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With a signature of its own, as the function's other parameters are no attributes."""
    return lambda x: function(x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b)


for _table, _wrap in ((_UNARY, _unary), (_BINARY, _binary)):
    for _name, _function in _table.items():
        operator(_name)(_wrap(_function))
operator("Sum")(lambda *terms: reduce(tensor.add, terms))
operator("Mean")(lambda *terms: reduce(tensor.add, terms) / len(terms))
operator("Max")(lambda *terms: reduce(tensor.maximum, terms))
operator("Min")(lambda *terms: reduce(tensor.minimum, terms))
operator("Where")(lambda condition, a, b: tensor.where(condition, a, b))
operator("Cast", ignoring=("to", "saturate", "round_mode"))(lambda x: x)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return tensor.div(a, b, None if a._is_float else "trunc")


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    if not fmod:
        return a % b
    if a._is_float:
        return tensor.copysign(abs(a) % abs(b), a)
    return a - tensor.div(a, b, "trunc") * b


@operator("Pow")
def power(x: Tensor, exponent: EitherSetting) -> Tensor:
    if x._is_float and not isinstance(exponent, Tensor) and not exponent.ndim:
        return tensor.pow(x, exponent.item())
    exponent = on_device(exponent, x.device)
    if exponent._is_float and not x._is_float:
        x = x.as_type(tensor.float64)
    return tensor.pow(x, exponent)


@operator("BitShift")
def shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << by if direction == "LEFT" else x >> by


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@operator("Clip")
def clip(x: Tensor, min: EitherSetting | None = None, max: EitherSetting | None = None) -> Tensor:
    def bound(value: Value | float | None) -> Tensor | float | None:
        if value is None or isinstance(value, float):  # an attribute, before version 11
            return value
        if x._is_float and not isinstance(value, Tensor):  # a number can join an epilogue
            return float(value.reshape(()))
        return on_device(value, x.device).reshape(())

    return tensor.clip(x, bound(min), bound(max))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Weight) -> Tensor:
    slope.broadcast_to(x.shape)  # it may not stretch x
    return rows.leaky_relu(x, slope) if x._is_float else tensor.where(x < 0, x * slope, x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return functional.elu(x, alpha) * gamma


@operator("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return tensor.where(x > 0, x, tensor.expm1(tensor.minimum(x, 0) / alpha) * alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return functional.gelu(x, approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * tensor.sigmoid(x * alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return functional.hardtanh(rows.multiply_add(x, alpha, beta), 0, 1)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return tensor.where(x > alpha, x, 0)
