"""Rules for reductions, scans, sorting and matrix products."""

import math
import string

from cysinga._core import Tensor
from cysinga._ops import einsum, products, reductions, scans, sorting
from cysinga._ops.arguments import DType, Shape, float32, int64
from cysinga.onnx._export.rules import Launch, kernel, rule
from cysinga.onnx._export.values import (
    Value,
    apply,
    cast,
    computable,
    expand,
    ints,
    literal,
    parts,
    reduce,
    reshape,
    sliced,
    transpose,
    upcast,
)


def _working(x: Value, dtype: DType) -> Value:
    return computable(upcast(cast(x, dtype)))


@rule(reductions.SUM)
def _sum(y: Tensor, x: Value, axes: Shape, dtype: DType, divisor: float, keepdims: bool) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    if dtype == x.dtype == float32 and x.ndim == 4 and axes == (2, 3) and divisor == count > 0:
        means = apply("GlobalAveragePool", x)
        return means if keepdims else reshape(means, y.shape)
    if divisor == count > 1:
        return reduce("ReduceMean", _working(x, dtype), axes, keepdims)
    total = reduce("ReduceSum", _working(x, dtype), axes, keepdims)
    return total if divisor == 1 else total / divisor


def _reduced(launch: Launch) -> tuple[Value, Shape]:
    """The operand of a reduction, and its axes."""
    x, result = launch.inputs[0], launch.result
    axes = tuple(axis for axis, length in enumerate(x.shape) if length != result.shape[axis])
    return _working(x, result.dtype), axes


kernel("prod")(lambda launch: reduce("ReduceProd", *_reduced(launch)))
kernel("max")(lambda launch: reduce("ReduceMax", *_reduced(launch)))
kernel("min")(lambda launch: reduce("ReduceMin", *_reduced(launch)))


@rule(reductions.arg_extreme)
def _position(y: Tensor, x: Value, extreme: str, axes: Shape, keepdims: bool) -> Value:
    op = f"Arg{extreme.title()}"
    if not y.size:
        return expand(ints(0), y.shape)
    if len(axes) == 1:
        return Value(op, (computable(x),), int64, axis=axes[0], keepdims=int(keepdims))
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = reshape(transpose(x, kept + sorted(axes)), (y.size, math.prod(x.shape) // y.size))
    return reshape(Value(op, (computable(rows),), int64, axis=1), y.shape)


@rule(scans.CUMSUM)
def _cumsum(y: Tensor, x: Value, axis: int) -> Value:
    return apply("CumSum", _working(x, y.dtype), ints(axis))


@rule(scans.CUMPROD)
def _cumprod(y: Tensor, x: Value, axis: int) -> Value:
    result = _working(x, y.dtype)
    for doubling in range(max(x.shape[axis] - 1, 0).bit_length() if y.size else 0):
        reach = 2**doubling  # each element is the product of this many so far
        earlier = sliced(result, {axis: slice(-reach)})
        result = result * apply("Pad", earlier, ints([reach, 0]), 1, ints([axis]))
    return result


@rule(sorting.first_indices)
def _first_indices(y: Tensor, x: Value, axis: int, count: int, descending: bool) -> Value:
    if not y.size:
        return expand(ints(0), y.shape)
    keys = _working(x, x.dtype)
    best = apply("TopK", keys, ints([count]), axis=axis, largest=int(bool(descending)))
    return parts(best, keys.dtype, int64)[1]


@rule(products.MATMUL)
def _matmul(y: Tensor, a: Value, b: Value) -> Value:
    if 0 in a.shape + b.shape:
        return expand(literal(0, y.dtype), y.shape)
    return apply("MatMul", _working(a, y.dtype), _working(b, y.dtype))


@rule(products.LINEAR)
def _linear(_: Tensor, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.ndim == 2:
        return apply("Gemm", x, weight, bias, transB=1)
    product = apply("MatMul", x, transpose(weight, (1, 0)))
    return product if bias is None else product + bias


@rule(einsum.contraction)
def _einsum(y: Tensor, terms: list[str], output: str, *operands: Value) -> Value | None:
    """The order in which three operands are contracted goes by their sizes, so it is not traced."""
    pairs = {
        pair for t, x in zip(terms, operands, strict=True) for pair in zip(t, x.shape, strict=True)
    }
    labels = sorted({label for label, _ in pairs})
    broadcasts, is_empty = len(pairs) > len(labels), any(length == 0 for _, length in pairs)
    repeats = any(len(set(term)) < len(term) for term in terms)
    if broadcasts or is_empty or repeats or not all(terms) or len(labels) > 26:
        return None
    letters = str.maketrans("".join(labels), string.ascii_lowercase[: len(labels)])
    equation = f"{','.join(terms)}->{output}".translate(letters)
    return apply("Einsum", *(_working(x, y.dtype) for x in operands), equation=equation)
