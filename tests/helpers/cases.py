"""One case for each operation. Every device and every way of running can go through this list.

for case in CASES:
    for call in case.examples(3):
        case.check(case.function(*call.tensors(device), **call.options), call)
"""

import math
import operator
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from operands import Draw, as_tensors
from reference import assert_matches, in_floats, promoted, result_type, total
from scipy import special

from cysinga import tensor
from cysinga._ops import table


class Call:
    """Arguments, with NumPy arrays standing for the tensors."""

    def __init__(self, *arguments, **options):
        self.arguments, self.options = arguments, options

    def tensors(self, device=None):
        return as_tensors(self.arguments, device)

    def __repr__(self):
        def describe(x):
            if isinstance(x, np.ndarray):
                return f"{x.dtype}{x.shape} strides {x.strides} {x.tolist() if x.size < 20 else ''}"
            return [*map(describe, x)] if isinstance(x, list) else x

        return f"Call({[*map(describe, self.arguments)]}, {self.options})"


@dataclass(frozen=True)
class Case:
    name: str  # of a function, a method or a row; a word after a space tells cases apart
    function: Callable
    draw: Callable[[Draw], Call]
    reference: Callable
    ulps: float = 0
    slack: float = 0
    gradient: bool = True  # whether to check it, where the call has float tensors
    in_place: bool = False  # it changes its first argument
    reads_values: bool = False  # the result's shape depends on them

    def examples(self, count, mode="small"):
        """The same calls on every run. `mode` is "small", "large" or "smooth": see `Draw`."""
        seed = zlib.crc32(f"{self.name} {mode}".encode())
        return [self.draw(Draw((seed, number), mode)) for number in range(count)]

    def check(self, result, call):
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = self.reference(*call.arguments, **call.options)
        try:
            assert_matches(result, expected, self.ulps, self.slack)
        except AssertionError as error:
            error.add_note(f"{self.name}: {call}")
            raise


CASES: list[Case] = []


def case(name, draw, reference=None, function=None, **options):
    """The function is ours of that name, and the reference NumPy's, unless they are given."""
    first = name.split()[0]
    function = function or next(
        getattr(home, first) for home in (tensor, tensor.Tensor, table) if hasattr(home, first)
    )
    CASES.append(Case(name, function, draw, reference or getattr(np, first), **options))


def elementwise(name, arity, reference, kinds="buif", domain=(-2, 2), **options):
    case(name, lambda d: Call(*d.operands(arity, kinds, domain=domain)), reference, **options)


def arithmetic(name, symbol, reference, kinds="buif", domain=(-2, 2), **options):
    """A function with its operator, the reflected operator and the one that works in place."""

    def update(d):
        x = d.array(None, "f" if symbol == "truediv" else kinds, domain=domain, writable=True)
        same_kind = x.dtype if x.dtype.kind != "f" else kinds
        return Call(x, d.array(d.part_of(x.shape), same_kind, domain=domain))

    def reflected(d):
        return Call(d.array(None, kinds, domain=domain), d.number(kinds, domain))

    elementwise(name, 2, reference, kinds, domain, **options)
    forward = getattr(operator, f"__{symbol}__")
    case(f"__{symbol}__", update, reference, forward, **options)
    case(f"__r{symbol}__", reflected, lambda a, b: reference(b, a), lambda a, b: forward(b, a),
         **options)  # fmt: skip
    case(f"__i{symbol}__", update, lambda a, b: reference(a, b).astype(a.dtype), in_place=True,
         **options)  # fmt: skip


def reduction(name, reference, least=0, tame=True, **options):
    def draw(d):
        x = d.array(d.shape(least=least), tame=tame)
        return Call(x, axis=d.axes(x), keepdims=d.flag())

    case(name, draw, reference, **options)


def on(draw_rest=lambda d, x: (), ndim=(0, 4), least=0, kinds="buif", **options):
    """Draws an array, and then the other arguments to suit it."""

    def draw(d):
        x = d.array(d.shape(ndim, least), kinds, **options)
        rest = draw_rest(d, x)
        return Call(x, *rest.arguments, **rest.options) if type(rest) is Call else Call(x, *rest)

    return draw


def along_an_axis(d, x):
    return (d.axis(x),)


def integer_power(a, b):
    if a.dtype.kind == "f":
        return np.power(a, b + np.zeros_like(a))  # with no short cut for one exponent
    return np.where(b < 0, np.where(abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


def truncated(a, b):
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def compared(function):
    def reference(a, b):
        dtype = result_type(a, b)
        if any(isinstance(x, np.ndarray) and x.dtype.kind != "f" for x in (a, b)):
            dtype = np.float64 if dtype.kind == "f" else np.int64
        return function(np.asarray(a).astype(dtype), np.asarray(b).astype(dtype))

    return reference


def position_of(function):
    def reference(x, axis, keepdims):
        axes = sorted(
            range(x.ndim) if axis is None else np.arange(x.ndim)[np.array(axis, int)].flat
        )
        kept = [n for place, n in enumerate(x.shape) if place not in axes]
        found = function(np.moveaxis(x, axes, range(len(kept), x.ndim)).reshape(*kept, -1), -1)
        return np.expand_dims(found, axes) if keepdims else found

    return reference


def sorting_order(x, axis, descending=False):
    if axis is None:
        x, axis = x.ravel(), 0
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def top(x, k, axis, largest):
    indices = sorting_order(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def scattered_sum(x, indices, values, axis):
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    result = x.astype("float64" if x.dtype.kind == "f" else "int64")
    np.add.at(result, tuple(places), values)
    return result.astype(x.dtype)


def assigned(x, key, value):
    x = x.copy() if isinstance(x, np.ndarray) else x
    x[key] = value
    return x


def copied_run(dst, src, size, dst_offset, src_offset):
    run = src.ravel()[src_offset:][:size]
    return assigned(dst.ravel(), slice(dst_offset, dst_offset + size), run).reshape(dst.shape)


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def logsumexp(x, axis, keepdims):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))  # tame values cannot overflow


def joined(function):
    return lambda xs, *axis: function([x.astype(result_type(*xs)) for x in xs], *axis)


def parts(d, ndim, axis=None):
    shape = list(d.shape(ndim))
    found = []
    for _ in range(d.int(1, 3)):
        found.append(d.array(tuple(shape), tame=True))
        if axis is not None:
            shape[axis] = d.int(0, 4)
    return found


def matrices(d):
    batch = () if d.mode == "large" else d.shape((0, 2))
    m, k, n = d.length(), d.length(), d.length()
    shapes = [d.pick((k,), *[d.part_of(batch) + shape] * 3) for shape in ((m, k), (k, n))]
    dtype = d.dtype()
    return [d.array(shape, d.pick(dtype, "buif"), tame="finite") for shape in shapes]


def contraction(d):
    subscripts = d.pick(
        "ij,jk->ik", "ij,kj", "ii", "ii->i", "ij->", "ji", "i,j", "i,i", "bij,bjk->bki", ",ij",
        "ij,jk,kl->il", "...ij,...jk", "i...,i...->...", "iij,jk->ik", "ij,ij,ij->j", "ijk,l->lj",
    )  # fmt: skip
    lengths = {label: d.int(0, 4) for label in "bijkl."}
    terms = subscripts.split("->")[0].replace("...", ".").split(",")
    shapes = [tuple(lengths[label] for label in term) for term in terms]
    return Call(subscripts, *(d.array(shape, tame="finite") for shape in shapes))


def paired_axes(d):
    summed = [d.int(0, 4) for _ in range(d.int(0, 2))]
    a, b = (d.array(shape, tame="finite") for shape in ((2, *summed), (*summed[::-1], 3, 1)))
    return Call(a, b, axes=([*range(1, len(summed) + 1)], [*range(len(summed))][::-1]))


def gemm(d):
    m, k, n, dtype = d.length(), d.length(), d.length(), d.dtype("f")
    columns = d.pick((), (n,), (n,))
    c, a, b = (
        d.array(shape, dtype, tame="finite", writable=True)
        for shape in ((m, *columns), (m, k), (k, *columns))
    )
    return Call(c, a, b, alpha=d.pick(1, -0.5), beta=d.pick(0, 1, 2))


def picks(d, x):
    axis = d.axis(x)
    shape = list(x.shape)
    shape[axis] = d.int(0, 3)
    return d.indices(tuple(shape), x.shape[axis]), axis


def scatters(d, x):
    indices, axis = picks(d, x)
    return indices, d.array(d.part_of(indices.shape), x.dtype, tame=True), axis


def span(axis):
    return lambda d, x: sorted(d.int(0, x.shape[axis]) for _ in range(2))


def runs(d, x):
    source = d.array(None, x.dtype)
    size = d.int(0, min(x.size, source.size))
    return source, size, d.int(0, x.size - size), d.int(0, source.size - size)


def new_shape(d, x):
    lengths = [*d.random.permutation(x.shape).tolist(), 1]
    cut = d.int(0, len(lengths) - 1)
    return ((*lengths[:cut], d.pick(math.prod(lengths[cut:]), -1 if x.size else 0)),)


def key(d, x):
    """For the first two axes. tests/ops/test_indexing.py goes much further."""
    rows = d.random.permutation(len(x))[:3]
    first = d.pick(slice(None, None, -2), slice(1, None), -1, rows, None)
    return (first, d.pick(0, Ellipsis, slice(0, 2)))


def same_floats(d, count):
    """Small operands of one dtype, for formulas whose terms could cancel or overflow."""
    shape, dtype = d.shape(), d.dtype("f")
    shapes = [shape, *(d.part_of(shape) for _ in range(count - 1))]
    return [np.asarray(d.random.uniform(-2, 2, shape)).astype(dtype) for shape in shapes]


def two_axes(d, x):
    return d.random.permutation(x.ndim)[:2].tolist()


def as_float32(function):
    return lambda *arguments, dtype="float32", **more: function(*arguments, dtype=dtype, **more)


# fmt: off
POSITIVE, UNIT, MATRIX, SOME = (0.3, 3), (-0.9, 0.9), 2, (1, 4)

arithmetic("add", "add", promoted(np.add))
arithmetic("subtract", "sub", promoted(np.subtract), "uif")
arithmetic("multiply", "mul", promoted(np.multiply))
arithmetic("divide", "truediv", in_floats(np.divide), domain=POSITIVE)
arithmetic("floor_divide", "floordiv", promoted(np.floor_divide, precise=False), "uif", POSITIVE)
arithmetic("remainder", "mod", promoted(np.remainder, precise=False), "uif", POSITIVE)
arithmetic("power", "pow", promoted(integer_power), "uif", POSITIVE, ulps=1)
for name, symbol in {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}.items():
    arithmetic(name, symbol, promoted(getattr(np, name)), "bui")
for name, symbol in {"left_shift": "lshift", "right_shift": "rshift"}.items():
    arithmetic(name, symbol, promoted(getattr(np, name)), "ui")
for name, symbol in {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le",
                     "greater": "gt", "greater_equal": "ge"}.items():
    elementwise(name, 2, compared(getattr(np, name)))
    elementwise(f"__{symbol}__", 2, compared(getattr(np, name)), function=getattr(operator, symbol))
for name in ("logical_and", "logical_or", "logical_xor"):
    elementwise(name, 2, None)
for name in ("logical_not", "isnan", "isinf", "isfinite"):
    elementwise(name, 1, None)
for name, reference, kinds in (
    ("negative", np.negative, "uif"), ("__neg__", np.negative, "uif"), ("sign", np.sign, "uif"),
    ("positive", np.positive, "uif"), ("__pos__", np.positive, "uif"), ("abs", np.abs, "buif"),
    ("__abs__", np.abs, "buif"), ("invert", np.invert, "bui"), ("__invert__", np.invert, "bui"),
    ("square", np.square, "buif"), ("relu", lambda x: np.maximum(x, 0), "uif"),
):
    elementwise(name, 1, promoted(reference), kinds)
for name, f in {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.round}.items():
    elementwise(name, 1, lambda x, f=f: f(x) if x.dtype.kind == "f" else x)
for name, domain, ulps in (
    ("sqrt", POSITIVE, 0), ("reciprocal", POSITIVE, 0), ("exp", (-2, 2), 1), ("expm1", (-2, 2), 2),
    ("log", POSITIVE, 1), ("log1p", POSITIVE, 2), ("log2", POSITIVE, 1), ("log10", POSITIVE, 2),
    ("sin", (-4, 4), 2), ("cos", (-4, 4), 2), ("tan", UNIT, 3), ("arcsin", UNIT, 1),
    ("arccos", UNIT, 1), ("arctan", (-2, 2), 1), ("sinh", (-2, 2), 2), ("cosh", (-2, 2), 2),
    ("tanh", (-2, 2), 3), ("arcsinh", (-2, 2), 2), ("arccosh", (1.2, 3), 2), ("arctanh", UNIT, 2),
):
    elementwise(name, 1, in_floats(getattr(np, name)), domain=domain, ulps=ulps)
elementwise("length", 1, in_floats(np.sqrt), domain=POSITIVE)
elementwise("rsqrt", 1, in_floats(lambda x: 1 / np.sqrt(x)), domain=POSITIVE, ulps=1)
elementwise("cube", 1, promoted(lambda x: x * x * x), "uif", ulps=1)
elementwise("erf", 1, in_floats(special.erf), ulps=3)
elementwise("sigmoid", 1, in_floats(lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))),
            ulps=3)
elementwise("softplus", 1, in_floats(lambda x: np.logaddexp(x, 0)), ulps=3)
for name, reference, slack in (
    ("log_sigmoid", special.log_expit, 0), ("softsign", lambda x: x / (1 + abs(x)), 0),
    ("selu", lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
     0),
    ("silu", lambda x: x * special.expit(x), 1e-20), ("gelu", lambda x: x * special.ndtr(x), 3),
    ("gelu_tanh", lambda x: x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), 1),
    ("mish", lambda x: x * np.tanh(np.logaddexp(x, 0)), 1e-20),
    ("hardsigmoid", lambda x: np.clip(x + 3, 0, 6) / 6, 0),
    ("hardswish", lambda x: np.where(x <= -3, 0, x * np.minimum((x + 3) / 6, 1)), 0),
):
    elementwise(name, 1, in_floats(reference), domain=(-4, 4), ulps=5, slack=slack)
elementwise("leaky_relu", 2, in_floats(lambda x, slope: np.where(x > 0, x, x * slope)))
elementwise("elu", 2, in_floats(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x))), ulps=3)
elementwise("hardtanh", 3, in_floats(lambda x, a, b: np.where(x < a, a, np.where(x > b, b, x))))
for name, arity, reference in (
    ("multiply_add", 3, lambda a, b, c: a * b + c),
    ("logistic_loss", 3, lambda x, t, p: (t - 1) * special.log_expit(-x)
     - p * t * special.log_expit(x)),
):
    case(name, lambda d, n=arity: Call(*same_floats(d, n)), in_floats(reference), ulps=4, slack=16)
case("huber", on(lambda d, x: (0.75,), kinds="f"),
     in_floats(lambda x, d: np.where(abs(x) < d, x * x / 2, d * (abs(x) - d / 2))), ulps=2)
elementwise("logaddexp", 2, in_floats(np.logaddexp), ulps=2, slack=2)
elementwise("arctan2", 2, in_floats(np.arctan2), ulps=2)
elementwise("hypot", 2, in_floats(np.hypot), ulps=1)
elementwise("copysign", 2, in_floats(np.copysign))
elementwise("maximum", 2, promoted(np.maximum))
elementwise("minimum", 2, promoted(np.minimum))
elementwise("truncated_divide", 2, promoted(truncated, precise=False), "uif", POSITIVE)
elementwise("clamp", 3, promoted(lambda x, low, high: np.minimum(np.maximum(x, low), high)))
elementwise("choose", 3, promoted(np.where))
case("drop", on(lambda d, x: (d.array(x.shape, x.dtype, domain=(0, 1)), 0.25), kinds="f"),
     promoted(lambda x, chance, p: np.where(chance < p, 0, x / (1 - p))))
case("__divmod__", on(lambda d, x: (3,), kinds="uif"), divmod)
case("__rdivmod__", on(lambda d, x: (3,), kinds="ui"), lambda x, n: divmod(x.dtype.type(n), x))
case("pow", on(lambda d, x: (d.pick(0, 1, 2, 3, 4, -1.0, 0.5, -0.5, 1.5),), kinds="uif",
               domain=POSITIVE, tame="finite"), promoted(np.power), ulps=1)
for rounding, reference in {None: in_floats(np.divide), "floor": promoted(np.floor_divide),
                            "trunc": promoted(truncated, precise=False)}.items():
    case(f"div {rounding}", lambda d: Call(*d.operands(2, "uif", domain=POSITIVE, tame=True)),
         reference, lambda a, b, rounding=rounding: tensor.div(a, b, rounding))
case("where", lambda d: Call(d.array(d.part_of(np.shape((xs := d.operands(2))[0]))), *xs),
     promoted(np.where, skip=1))
case("clip", on(lambda d, x: d.pick((-1.5, 1), (None, 1), (1, None), (3, 2))), promoted(np.clip))
case("isclose", lambda d: Call(*d.operands(2), rtol=0.25, atol=0.3),
     lambda a, b, **options: np.isclose(np.float64(a), np.float64(b), **options))
case("nan_to_num", on(lambda d, x: Call(**d.pick({}, {"nan": 1, "posinf": 2, "neginf": 3}))))
case("threshold", on(lambda d, x: (0.5,)), lambda x, alpha: (x < alpha).astype(x.dtype))

reduction("sum", total(np.sum))
reduction("mean", total(np.mean, floats=True), ulps=1)
reduction("prod", total(np.prod), tame="finite", ulps=16, slack=1e-30)
for name in ("var", "std"):
    reduction(name, total(getattr(np, name), floats=True), ulps=16, slack=1)
    case(f"{name} ddof", on(lambda d, x: Call(d.axes(x), ddof=1), least=2, ndim=SOME, tame=True),
         total(getattr(np, name), floats=True), ulps=16, slack=1, gradient=name == "var")
for name in ("max", "min"):
    reduction(name, None, least=1, tame=False)
    reduction(f"arg{name}", position_of(getattr(np, f"arg{name}")), least=1, tame=False)
reduction("any", None)
reduction("all", None)
reduction("logsumexp", total(logsumexp, floats=True), ulps=4, slack=8)
reduction("norm", total(lambda x, **axes: np.sqrt(np.sum(x * x, **axes)), floats=True), ulps=2)
case("norm vector", on(lambda d, x: (d.pick(0, 1, 2, 3, 0.5, np.inf, -np.inf, -1), d.axis(x)),
                       SOME, 1, tame=True, domain=POSITIVE),
     total(np.linalg.norm, floats=True), ulps=16)
case("norm matrix", on(lambda d, x: (d.pick(None, 1, -1, np.inf, -np.inf), tuple(two_axes(d, x))),
                       (2, 4), 1, tame=True), total(np.linalg.norm, floats=True), ulps=2)
for name in ("cumsum", "cumprod"):
    case(name, on(lambda d, x: (d.pick(None, d.axis(x)),), SOME, tame=True, domain=(0.7, 1.3)),
         total(getattr(np, name)))
case("softmax", on(along_an_axis, SOME, tame=True), ulps=12,
     reference=total(lambda x, axis: np.exp(log_softmax(x, axis)), floats=True), slack=1)
case("log_softmax", on(along_an_axis, SOME, tame=True), total(log_softmax, floats=True), ulps=4,
     slack=4)
case("argsort", on(lambda d, x: Call(d.pick(None, d.axis(x)), descending=d.flag()), SOME),
     sorting_order)
case("sort", on(lambda d, x: Call(d.axis(x), descending=d.flag()), SOME),
     lambda x, axis, descending: top(x, x.shape[axis], axis, descending)[0])
case("topk", on(lambda d, x: Call(d.int(0, min(40, x.shape[a := d.axis(x)])), a, largest=d.flag()),
                SOME), top)
case("median", on(lambda d, x: Call(d.pick(None, d.axis(x)), keepdims=d.flag()), SOME, 1,
                  tame=True), total(np.median, floats=True))
case("unique", on(), reads_values=True)
case("searchsorted", lambda d: Call(x := np.sort(d.array((d.length(),))), d.array(None, x.dtype),
                                    d.pick("left", "right")))

case("matmul", lambda d: Call(*matrices(d)), promoted(np.matmul))
case("__matmul__", lambda d: Call(*matrices(d)), promoted(np.matmul))
case("__rmatmul__", lambda d: Call(*matrices(d)[::-1]), promoted(lambda b, a: a @ b))
case("__imatmul__", on(lambda d, x: (d.array(x.shape[-1:] * 2, x.dtype, tame="finite"),), 4,
                       tame="finite", writable=True), promoted(np.matmul), in_place=True)
case("dot", lambda d: Call(*matrices(d)), promoted(np.dot))
case("outer", lambda d: Call(d.array((d.length(), 2)), d.array((d.length(),))), promoted(np.outer))
case("tensordot", paired_axes, promoted(np.tensordot))
case("einsum", contraction, promoted(np.einsum, skip=1))

case("reshape", on(new_shape))
case("flatten", on(), np.ravel)
case("flatten middle", on(lambda d, x: (1, 2), 4),
     lambda x, *_: x.reshape(len(x), x.shape[1] * x.shape[2], x.shape[3]))
case("transpose", on(lambda d, x: (d.pick(None, d.random.permutation(x.ndim).tolist()),)))
case("T", on(), np.transpose, lambda x: x.T)
case("mT", on(ndim=(2, 4)), lambda x: x.swapaxes(-1, -2), lambda x: x.mT)
case("swapaxes", on(lambda d, x: (d.axis(x), d.axis(x)), SOME))
case("moveaxis", on(lambda d, x: (two_axes(d, x), two_axes(d, x)), SOME))
case("squeeze", on(lambda d, x: (d.pick(None, *[a for a, n in enumerate(x.shape) if n == 1]),)))
case("expand_dims", on(lambda d, x: (d.pick(d.int(-x.ndim - 1, x.ndim), (0, -1)),)))
case("broadcast_to", lambda d: Call(d.array(d.part_of(shape := d.shape())), shape))
case("flip", on(lambda d, x: (d.axes(x),)))
case("diagonal", on(lambda d, x: (d.int(-3, 3), *two_axes(d, x)), (2, 4)))
case("diag", lambda d: Call(d.array((d.length(), d.length())[: d.int(1, 2)]), d.int(-3, 3)))
case("meshgrid", lambda d: Call(*(d.array((d.length(),)) for _ in range(d.int(1, 3))),
                                indexing=d.pick("xy", "ij")),
     lambda *xs, indexing: tuple(np.meshgrid(*xs, indexing=indexing)))
case("tril", on(lambda d, x: (d.int(-3, 3),), (2, 4)))
case("triu", on(lambda d, x: (d.int(-3, 3),), (2, 4)))
case("concatenate", lambda d: Call(parts(d, (2, 4), axis := d.int(-2, 1)),
                                   d.pick(axis, axis, None)), joined(np.concatenate))
case("stack", lambda d: Call(xs := parts(d, (0, 3)), d.int(-xs[0].ndim - 1, xs[0].ndim)),
     joined(np.stack))
case("split", on(lambda d, x: (d.pick(1, [1, 3], [-1, 2, 99], []), d.axis(x)), SOME))
case("split evenly", lambda d: Call(d.array((d.length(), 6)), d.pick(2, 3, 6), 1))
case("tile", on(lambda d, x: (d.pick(2, (), (2, 1), (1, 0), (1, 1, 3)),), (0, 3)))
case("repeat", on(lambda d, x: (d.int(0, 3), d.pick(None, d.axis(x))), SOME))
case("repeat each", on(lambda d, x: (abs(d.indices(x.shape[:1], 3)), 0), SOME), reads_values=True)
case("roll", on(lambda d, x: d.pick((d.int(-20, 20),), (2, d.axis(x)), ((1, -2), (0, -1))), SOME))
case("pad", on(lambda d, x: Call(d.pick(1, (0, 2), [(2, 1)] * x.ndim), constant_values=1), SOME))
case("pad mode", on(lambda d, x: ((d.int(0, 7), d.int(0, 7)),
                                  d.pick("edge", "reflect", "symmetric", "wrap")), (1, 3), 1))

case("take", on(lambda d, x: (d.indices((3, 2)[: d.int(0, 2)], x.shape[a := d.axis(x)]), a),
                SOME, 1))
case("gather", on(picks, SOME, 1), np.take_along_axis)
case("scatter_add", on(scatters, SOME, 1, tame=True), scattered_sum)
case("nonzero", on(ndim=SOME, tame=True), reads_values=True)
case("__getitem__", on(lambda d, x: (key(d, x),), (2, 4), 1), operator.getitem)
case("__getitem__ mask", on(lambda d, x: (d.array(x.shape[: d.int(0, x.ndim)], "b"),)),
     operator.getitem, reads_values=True)
case("__setitem__", on(lambda d, x: (k := key(d, x), d.array(d.part_of(x[k].shape), x.dtype)),
                       (2, 4), 1, writable=True), assigned, assigned, in_place=True)
case("__iter__", lambda d: Call(d.array((d.length(), 3))), list, list)

case("clone", on(), np.copy)
case("contiguous", on(), np.copy)
case("detach", on(), np.copy, gradient=False)
case("as_type", on(lambda d, x: (d.dtype("bf" if x.dtype.kind == "f" else "buif"),)),
     np.ndarray.astype)
case("as_type whole", on(lambda d, x: (d.dtype("i"),), tame="finite"), np.ndarray.astype)
case("set_value", on(lambda d, x: (d.array(d.part_of(x.shape), x.dtype),), writable=True),
     lambda x, value: assigned(x, ..., value), in_place=True)
case("reset_like", on(lambda d, x: (d.array(),)), lambda x, like: np.zeros_like(like),
     in_place=True, gradient=False)
for name in ("zeros", "ones"):
    case(name, lambda d: Call(d.shape(), **d.pick({}, {"dtype": d.dtype()})),
         as_float32(getattr(np, name)))
    case(f"{name}_like", on(lambda d, x: (d.pick(None, d.dtype()),)))
case("Tensor", lambda d: Call(d.shape(), **d.pick({}, {"dtype": d.dtype()})), as_float32(np.zeros))
case("full", lambda d: Call(d.shape(), d.pick(True, 3, 2.5), d.dtype()))
case("full_like", on(lambda d, x: (d.pick(True, 3, 2.5),)))
case("arange", lambda d: Call(d.int(-9, 9), d.int(-9, 40), d.pick(1, 3, -2)))
case("arange floats", lambda d: Call(d.int(-9, 9), d.int(-9, 40), d.pick(1.0, 0.25, -1.5)),
     as_float32(np.arange))
case("linspace", lambda d: Call(d.int(-9, 9), 7.3, d.length(), endpoint=d.flag(),
                                dtype=d.dtype("f")), ulps=1, slack=8)
case("eye", lambda d: Call(d.length(), d.pick(None, d.length()), d.int(-3, 3)), as_float32(np.eye))

case("mult", gemm, promoted(lambda c, a, b, alpha, beta: alpha * a @ b + beta * c),
     lambda c, a, b, **factors: tensor.mult(a, b, c, **factors), in_place=True)
case("axpy", on(lambda d, x: (d.array(x.shape, x.dtype, tame=True),), kinds="uif", tame=True,
                writable=True), lambda y, x: y + 3 * x, lambda y, x: tensor.axpy(3, x, y),
     in_place=True)
case("scale", on(kinds="uif", writable=True), lambda x: x * x.dtype.type(3),
     lambda x: tensor.scale(3, x), in_place=True)
case("sum_all", on(tame=True), total(np.sum))
case("average", on(lambda d, x: (d.axes(x),), tame=True), total(np.mean, floats=True), ulps=1)
case("l1", on(tame=True), total(lambda x: abs(x).sum() / x.size, floats=True), ulps=1)
case("l2", on(tame=True), total(lambda x: np.sqrt((x * x).sum()) / x.size, floats=True), ulps=2)
case("row_max", on(ndim=MATRIX, least=1), lambda x: x.max(1))
for lines, axis in {"row": 0, "column": 1}.items():
    case(f"sum_{lines}s", on(ndim=MATRIX, tame=True), total(lambda x, axis=axis: x.sum(axis)))
    case(f"copy_{lines}s", on(span(axis), MATRIX),
         lambda x, *ends, axis=axis: x.take(np.arange(*ends), axis))
    case(f"concatenate_{lines}s", lambda d, axis=axis: Call(parts(d, MATRIX, axis)),
         joined(lambda xs, axis=axis: np.concatenate(xs, axis)))
    for name, f in dict(add=np.add, sub=np.subtract, mult=np.multiply, div=np.divide).items():
        case(f"{name}_{lines}",
             on(lambda d, x, axis=axis: (d.array((x.shape[1 - axis],), x.dtype, domain=POSITIVE),),
                MATRIX, kinds="f", writable=True),
             lambda x, line, f=f, axis=axis: f(x, np.expand_dims(line, axis)), in_place=True)
case("slice_rows", on(span(0), SOME), lambda x, start, end: x[start:end])
case("copy_data_to_from", on(runs, writable=True), copied_run,
     lambda dst, *rest: tensor.copy_data_to_from(dst, *rest) or dst, in_place=True)
# fmt: on
