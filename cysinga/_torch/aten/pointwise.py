"""Elementwise operations, and the gradients of activations."""

from collections.abc import Callable
from typing import Any

from cysinga import tensor
from cysinga._core import Tensor
from cysinga._ops import table
from cysinga._ops.arguments import bool_
from cysinga._ops.elementwise import run_gradient
from cysinga._ops.pointwise import where
from cysinga._torch.aten.table import Traced, gives_floats, rule

Number = Tensor | float

_SAME_NAMES = """abs ceil cos cosh erf exp expm1 floor hardsigmoid hardswish isinf isnan log log10
    log1p log2 logical_not mish reciprocal relu round rsqrt sigmoid silu sin sinh sqrt tan tanh
    trunc"""
_UNARY = {name: name for name in _SAME_NAMES.split()} | {
    "acos": "arccos",
    "acosh": "arccosh",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atanh": "arctanh",
    "bitwise_not": "invert",
    "neg": "negative",
}
_BINARY = {
    "atan2": "arctan2",
    "bitwise_and.Tensor bitwise_and.Scalar": "bitwise_and",
    "bitwise_or.Tensor bitwise_or.Scalar": "bitwise_or",
    "bitwise_xor.Tensor bitwise_xor.Scalar": "bitwise_xor",
    "div.Tensor div.Scalar": "divide",
    "eq.Tensor eq.Scalar": "equal",
    "ge.Tensor ge.Scalar": "greater_equal",
    "gt.Tensor gt.Scalar": "greater",
    "le.Tensor le.Scalar": "less_equal",
    "leaky_relu _prelu_kernel": "leaky_relu",
    "logical_and": "logical_and",
    "logical_or": "logical_or",
    "logical_xor": "logical_xor",
    "lt.Tensor lt.Scalar": "less",
    "maximum clamp_min clamp_min.Tensor": "maximum",
    "minimum clamp_max clamp_max.Tensor": "minimum",
    "mul.Tensor mul.Scalar": "multiply",
    "ne.Tensor ne.Scalar": "not_equal",
}
for _names, _row in (_UNARY | _BINARY).items():
    rule(_names, "pointwise")(getattr(table, _row))

rule("clamp clamp.Tensor hardtanh", "pointwise")(tensor.clip)
rule("where.self", "copy")(where)
rule("sign sgn", "pointwise", gives_floats)(lambda x: where(x > 0, 1.0, 0.0) - (x < 0))
rule("pow.Tensor_Scalar pow.Scalar", "pointwise", gives_floats)(tensor.pow)
rule("pow.Tensor_Tensor", "pointwise", gives_floats)(table.power)
rule("addcmul", "pointwise")(lambda x, a, b, *, value: x + _scaled(a, value) * b)
rule("addcdiv", "pointwise")(lambda x, a, b, *, value: x + _scaled(a, value) / b)
rule("masked_fill.Scalar masked_fill.Tensor", "copy")(lambda x, mask, fill: where(mask, fill, x))


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * (bool(factor) if getattr(x, "dtype", 0) is bool_ else factor)


def _with_alpha(name: str, combine: Callable[[Any, Any, float], Any]) -> None:
    """`alpha` is positional beside a number, and a keyword beside a tensor."""
    rule(f"{name}.Scalar", "pointwise")(combine)
    rule(f"{name}.Tensor", "pointwise")(lambda a, b, *, alpha: combine(a, b, alpha))


_with_alpha("add", lambda a, b, alpha: table.add(a, _scaled(b, alpha)))
_with_alpha("sub", lambda a, b, alpha: table.subtract(a, _scaled(b, alpha)))
_with_alpha("rsub", lambda a, b, alpha: table.subtract(b, _scaled(a, alpha)))


def _cannot_raise(result: Traced, other: object) -> bool:
    """Where PyTorch raises for an integer divided by zero, we would give 0."""
    return result.is_float or (isinstance(other, int) and other != 0)


rule("remainder.Tensor remainder.Scalar", "pointwise", _cannot_raise)(table.remainder)
rule("floor_divide", "pointwise", _cannot_raise)(table.floor_divide)


@rule("div.Tensor_mode div.Scalar_mode", "pointwise", _cannot_raise)
def _divide(a: Tensor, b: Number, *, rounding_mode: Any) -> Tensor:
    return tensor.div(a, b, rounding_mode)


def _gradient(row: str, g: Tensor, *operands: Number) -> Tensor:
    """For the first operand of a row of the table, from those that its expression names."""
    values = [x if isinstance(x, Tensor) else float(x) for x in operands]
    return run_gradient(g, f"{row}_gradient_a", (g, *values))


def _backward_of(row: str) -> Callable[..., Tensor]:
    return lambda g, *operands: _gradient(row, g, *operands)


for _row in ("hardsigmoid", "hardswish", "hardtanh", "mish", "sigmoid", "silu", "tanh"):
    rule(f"{_row}_backward", "pointwise")(_backward_of(_row))

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


@rule("gelu", "pointwise")
def _gelu(x: Tensor, *, approximate: str) -> Any:
    return getattr(table, _GELUS[approximate])(x)


@rule("gelu_backward", "pointwise")
def _gelu_backward(g: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return _gradient(_GELUS[approximate], g, x)


@rule("threshold", "pointwise")
def _threshold(x: Tensor, threshold: float, value: float) -> Tensor:
    return where(x <= threshold, value, x)


@rule("threshold_backward", "pointwise", gives_floats)
def _threshold_backward(g: Tensor, x: Tensor, threshold: float) -> Tensor:
    return where(x <= threshold, 0, g) if threshold else _gradient("relu", g, x)


@rule("leaky_relu_backward", "pointwise", lambda negative_slope: negative_slope >= 0)
def _leaky_relu_backward(g: Tensor, x: Tensor, slope: float, _: bool) -> Tensor:
    return _gradient("leaky_relu", g, x, slope)


@rule("_prelu_kernel_backward")
def _prelu_backward(g: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _gradient("leaky_relu", g, x, weight), run_gradient(g, "leaky_relu_gradient_b", (g, x))


@rule("elu", "pointwise", lambda input_scale: input_scale == 1)
def _elu(x: Tensor, alpha: float, scale: float, _: float) -> Any:
    return _scaled(table.elu(x, alpha), scale)


@rule("elu_backward", "pointwise", lambda input_scale, alpha: input_scale == 1 and alpha >= 0)
def _elu_backward(
    g: Tensor, alpha: float, scale: float, _: float, is_result: bool, x: Tensor
) -> Any:
    if is_result:
        return where(x <= 0, g * (x + alpha * scale), g * scale)
    return _scaled(_gradient("elu", g, x, alpha), scale)


@rule("softplus", "pointwise")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, x, table.softplus(scaled) / beta)


@rule("softplus_backward", "pointwise")
def _softplus_backward(g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, g, _gradient("softplus", g, scaled))


@rule("log_sigmoid_forward")
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return table.log_sigmoid(x), table.exp(-table.abs(x))


rule("log_sigmoid_backward")(lambda g, x, _: _gradient("log_sigmoid", g, x))


@rule("glu")
def _glu(x: Tensor, axis: int) -> Tensor:
    a, b = x.split(2, axis)
    return a * table.sigmoid(b)


@rule("glu_backward")
def _glu_backward(g: Tensor, x: Tensor, axis: int) -> Tensor:
    a, b = x.split(2, axis)
    gate = table.sigmoid(b)
    return tensor.concatenate([g * gate, _gradient("sigmoid", g * a, gate)], axis)
