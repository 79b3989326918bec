"""Rules for the rows of the elementwise table. Their operands have one dtype, and broadcast."""

import functools
import math
from collections.abc import Callable

import numpy as np

from cysinga._core import DTYPES
from cysinga._ops.arguments import bool_, broadcasts_to, int64
from cysinga.onnx._export.rules import KERNELS, Launch, kernel
from cysinga.onnx._export.values import (
    Operand,
    Value,
    apply,
    cast,
    computable,
    equal,
    literal,
    number_in,
    predicate,
    where,
)

Formula = Callable[..., Value]


def _op(name: str) -> Formula:
    return functools.partial(apply, name)


exp, log, sqrt, tanh, softplus = map(_op, ("Exp", "Log", "Sqrt", "Tanh", "Softplus"))
maximum, minimum, floor = map(_op, ("Max", "Min", "Floor"))


def _for_floats(formula: Formula) -> Formula:
    """Rounding leaves integers as they are."""
    return lambda a: formula(a) if a.is_float else a


def _trunc(a: Value) -> Value:
    return where(a < 0, apply("Ceil", a), floor(a))


def _is_negative(a: Value) -> Value:
    """Counting -0."""
    return (a < 0) | (1 / a < 0)


def _log1p(a: Value) -> Value:
    """The quotient makes up for the rounding of 1 + a."""
    u = 1 + a
    return where(equal(u, 1) | equal(a, math.inf), a, log(u) * (a / (u - 1)))


def _expm1(a: Value) -> Value:
    return where(abs(a) < 1, tanh(a / 2) * (exp(a) + 1), exp(a) - 1)


def _hypot(a: Value, b: Value) -> Value:
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = where(equal(large, small), 1, small / large)
    return large * sqrt(1 + ratio * ratio)


def _arctan2(a: Value, b: Value) -> Value:
    slope = where(equal(a, 0), a, a / b)
    half_turn = where(_is_negative(a), literal(-math.pi, a.dtype), math.pi)
    return apply("Atan", slope) + where(_is_negative(b), half_turn, 0)


def _logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + softplus(where(equal(a, b), 0, -abs(a - b)))


def _divided(a: Value, b: Value, formula: Formula, by_minus_one: Operand) -> Value:
    """Runtimes trap on integers divided by 0, and on the least one divided by -1."""
    if (number_in(b) or 0) > 0:
        return formula(a, b)
    safe = formula(a, where(equal(b, 0) | equal(b, -1), 1, b))
    return where(equal(b, 0), 0, where(equal(b, -1), by_minus_one, safe))


def _remainder(a: Value, b: Value) -> Value:
    if not a.is_float:
        return _divided(a, b, _op("Mod"), 0)
    rest = apply("Mod", a, b, fmod=1)
    return where(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.is_float:
        return where(equal(b, 0), a / b, apply("Round", (a - _remainder(a, b)) / b))

    def rounded_down(a: Value, b: Value) -> Value:
        return a / b - cast(~equal(a / b * b, a) & ((a < 0) ^ (b < 0)), a.dtype)

    return _divided(a, b, rounded_down, -a)


def _power(a: Value, b: Value) -> Value:
    """Pow takes integers through floats, so they are multiplied out, a bit of `b` at a time."""
    if a.is_float:
        return apply("Pow", a, b)
    known = number_in(b)
    result, factor = a * 0 + 1, a
    for bit in range(8 * a.dtype.itemsize - 1 if known is None else known.bit_length()):
        result = where(equal(apply("BitwiseAnd", b, 1 << bit), 0), result, result * factor)
        factor = factor * factor
    return where((b < 0) & ~equal(abs(a), 1), 0, result)


def _shifted(a: Value, b: Value, direction: str) -> Value:
    """BitShift is for unsigned integers."""
    unsigned = (cast(x, np.uint64) for x in (cast(a, int64), minimum(maximum(b, 0), 63)))
    result = cast(apply("BitShift", *unsigned, direction=direction), a.dtype)
    return where((b < 0) | (b > 63), 0, result)


def _right_shift(a: Value, b: Value) -> Value:
    return where(a < 0, -1 - _shifted(-1 - a, b, "RIGHT"), _shifted(a, b, "RIGHT"))


def _clamp(a: Value, low: Value, high: Value) -> Value:
    bounds = number_in(low), number_in(high)
    if a.is_float and None not in bounds and bounds[0] <= bounds[1]:
        return apply("Clip", a, low, high)
    return minimum(maximum(a, low), high)


def _is_finite(a: Value) -> Value:
    return abs(a) < math.inf if a.is_float else equal(a, a)


def _leaky_relu(a: Value, slope: Value) -> Value:
    if number_in(slope) is not None:
        return apply("LeakyRelu", a, alpha=number_in(slope))
    fits = broadcasts_to(slope.shape, a.shape)
    return apply("PRelu", a, slope) if fits else where(a > 0, a, a * slope)


def _elu(a: Value, alpha: Value) -> Value:
    if number_in(alpha) is not None:
        return apply("Elu", a, alpha=number_in(alpha))
    return where(a > 0, a, alpha * _expm1(a))


def _gelu_tanh(a: Value) -> Value:
    return a * 0.5 * (1 + tanh((a + apply("Pow", a, 3) * 0.044715) * math.sqrt(2 / math.pi)))


def _hardtanh(a: Value, low: Value, high: Value) -> Value:
    bounds = number_in(low), number_in(high)
    if None not in bounds and bounds[0] <= bounds[1]:
        return apply("Clip", a, low, high)
    return where(a < low, low, where(a > high, high, a))


def _logistic_loss(logit: Value, target: Value, weight: Value) -> Value:
    return (1 - target) * softplus(logit) + target * weight * softplus(-logit)


_SAME_MEANING = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg",
    "abs": "Abs", "sign": "Sign", "sqrt": "Sqrt", "length": "Sqrt", "reciprocal": "Reciprocal",
    "maximum": "Max", "minimum": "Min", "exp": "Exp", "log": "Log", "erf": "Erf", "sin": "Sin",
    "cos": "Cos", "tan": "Tan", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan",
    "sinh": "Sinh", "cosh": "Cosh", "tanh": "Tanh", "arcsinh": "Asinh", "arccosh": "Acosh",
    "arctanh": "Atanh", "sigmoid": "Sigmoid", "softplus": "Softplus", "softsign": "Softsign",
    "selu": "Selu", "mish": "Mish", "hardswish": "HardSwish",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
    "invert": "BitwiseNot",
}  # fmt: skip

ROWS: dict[str, Formula] = {name: _op(op) for name, op in _SAME_MEANING.items()} | {
    "floor_divide": _floor_divide,
    "truncated_divide": lambda a, b: (
        _trunc(a / b) if a.is_float else _divided(a, b, _op("Div"), -a)
    ),
    "remainder": _remainder,
    "power": _power,
    "positive": lambda a: a,
    "square": lambda a: a * a,
    "cube": lambda a: a * a * a,
    "rsqrt": lambda a: apply("Reciprocal", sqrt(a)),
    "copysign": lambda a, b: abs(a) * where(_is_negative(b), literal(-1, a.dtype), 1),
    "clamp": _clamp,
    "floor": _for_floats(floor),
    "ceil": _for_floats(_op("Ceil")),
    "round": _for_floats(_op("Round")),
    "trunc": _for_floats(_trunc),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda a: log(a) / math.log(2),
    "log10": lambda a: log(a) / math.log(10),
    "logaddexp": _logaddexp,
    "arctan2": _arctan2,
    "hypot": _hypot,
    "relu": lambda a: apply("Relu", a) if a.is_float else maximum(a, 0),
    "log_sigmoid": lambda a: -softplus(-a),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "silu": lambda a: a * apply("Sigmoid", a),
    "gelu": lambda a: a * (apply("Erf", a / math.sqrt(2)) + 1) * 0.5,  # as runtimes look for it
    "gelu_tanh": _gelu_tanh,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda a: apply("HardSigmoid", a, alpha=1 / 6),
    "multiply_add": lambda a, b, c: a * b + c,
    "huber": lambda a, b: where(abs(a) < b, a * a / 2, b * (abs(a) - b / 2)),
    "logistic_loss": _logistic_loss,
    "log_loss": lambda a, b: (b - 1) * maximum(_log1p(-a), -100) - b * maximum(log(a), -100),
    "divergence": lambda a, b: where(equal(b, 0), 0, b * (log(b) - a)),
    "log_divergence": lambda a, b: where(equal(exp(b), 0), 0, exp(b) * (b - a)),
    "drop": lambda a, noise, p: where(noise < p, 0, a / (1 - p)),
    "equal": equal,
    "not_equal": lambda a, b: ~equal(a, b),
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "isnan": lambda a: predicate("IsNaN", a) if a.is_float else ~equal(a, a),
    "isinf": lambda a: predicate("IsInf", a) if a.is_float else ~equal(a, a),
    "isfinite": _is_finite,
    "left_shift": lambda a, b: _shifted(a, b, "LEFT"),
    "right_shift": _right_shift,
}

_ON_BOOLS = {
    "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not",
    "bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not",
}  # fmt: skip


def _operands(launch: Launch) -> list[Value]:
    dtype = DTYPES[launch.ints[0]]
    return [cast(x, dtype) if isinstance(x, Value) else literal(x, dtype) for x in launch.inputs]


def _row(name: str, launch: Launch) -> Value:
    operands = _operands(launch)
    if operands[0].dtype == bool_ and name in _ON_BOOLS:
        return apply(_ON_BOOLS[name], *operands)
    return ROWS[name](*map(computable, operands))


KERNELS.update({name: functools.partial(_row, name) for name in (*ROWS, *_ON_BOOLS)})


@kernel("choose")
def _choose(launch: Launch) -> Value:
    condition, a, b = _operands(launch)
    return where(cast(condition, bool_), computable(a), computable(b))
