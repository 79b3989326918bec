"""Rules for the operations of neural networks, each of which becomes the node of its name."""

import functools
import math
import operator
from typing import Any

import numpy as np

from cysinga._core import Tensor
from cysinga._ops import attention, classification, embedding, layer_norm, normalization, recurrence
from cysinga._ops.arguments import Shape, float32, int32, one_axis
from cysinga._utils.validate import whole_numbers
from cysinga.onnx._export.rules import rule
from cysinga.onnx._export.values import (
    Value,
    apply,
    cast,
    computable,
    concatenate,
    equal,
    expand,
    ints,
    literal,
    parts,
    reduce,
    reshape,
    sliced,
    transpose,
    where,
)


@rule(classification._softmax)
def _softmax(y: Tensor, name: str, x: Value, axis: int, logarithm: bool) -> Value:
    op = "LogSoftmax" if logarithm else "Softmax"
    return apply(op, cast(x, y.dtype), axis=one_axis(name, axis, x.ndim))


@rule(classification.SoftmaxCrossEntropy.forward)
def _cross_entropy(y: Tensor, _: object, logits: Value, labels: Value) -> Value:
    return apply("SoftmaxCrossEntropyLoss", logits, labels, reduction="none")


@rule(embedding.embedding)
def _embedding(y: Tensor, ids: Any, weight: Value, _: object) -> Value:
    ids = ids if isinstance(ids, Value) else ints(ids)
    return apply("Gather", weight, computable(ids))


def _or_filled(vector: Value | None, shape: Shape, value: float, like: Value) -> Value:
    return vector or literal(np.full(shape, value, like.dtype))


@rule(normalization.batch_norm)
def _batch_norm(
    y: Tensor,
    x: Value,
    mean: Value,
    variance: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    _: float,
    eps: float,
) -> Value:
    channels = x.shape[1:2]
    weight, bias = _or_filled(weight, channels, 1, x), _or_filled(bias, channels, 0, x)
    if not training:
        return apply("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(eps))
    others, upright = ints([0, *range(2, x.ndim)]), channels + (1,) * (x.ndim - 2)
    centred = x - apply("ReduceMean", x, others)
    spread = apply("Sqrt", apply("ReduceMean", centred * centred, others) + eps)
    return centred / spread * reshape(weight, upright) + reshape(bias, upright)


@rule(normalization._group_norm)
def _group_norm(
    y: Tensor, _: str, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """Few runtimes have GroupNormalization, whose meaning has changed between opsets."""

    def normalized(x: Value, weight: Value | None, bias: Value | None) -> Value:
        weight, bias = _or_filled(weight, (groups,), 1, x), _or_filled(bias, (groups,), 0, x)
        return apply("InstanceNormalization", x, weight, bias, epsilon=float(eps))

    if groups == x.shape[1] and x.ndim > 2:
        return normalized(x, weight, bias)
    grouped = reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    result = reshape(normalized(grouped, None, None), x.shape)
    upright = x.shape[1:2] + (1,) * (x.ndim - 2)
    result = result if weight is None else result * reshape(weight, upright)
    return result if bias is None else result + reshape(bias, upright)


@rule(layer_norm.layer_norm)
def _layer_norm(
    y: Tensor, x: Value, normalized: Any, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    shape = whole_numbers("layer_norm", "normalized_shape", normalized)
    weight = _or_filled(weight, shape, 1, x)
    return apply("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(eps))


@rule(normalization.LRN.forward)
def _lrn(y: Tensor, _: object, x: Value, size: int, constants: tuple[float, ...]) -> Value:
    alpha, beta, k = constants
    if size % 2 and x.ndim == 4 and x.dtype == float32 and min(alpha, beta) > 0:
        return apply("LRN", x, size=size, alpha=alpha, beta=beta, bias=k)
    # ONNX centres an even window the other way, and runtimes take only the usual settings.
    squares = apply("Pad", x * x, ints([size // 2, (size - 1) // 2]), None, ints([1]))
    shifted = (sliced(squares, {1: slice(i, i + x.shape[1])}) for i in range(size))
    return x / apply("Pow", k + functools.reduce(operator.add, shifted) * (alpha / size), beta)


@rule(attention.Attention.forward)
def _attention(
    y: Tensor,
    _: object,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    p: float,
) -> Value:
    last = key.ndim - 1
    scores = apply("MatMul", query, transpose(key, [*range(last - 1), last, last - 1])) * scale
    pairs, blind = (query.shape[-2], key.shape[-2]), None
    if mask is not None:
        mask = expand(mask, (*mask.shape[:-1], pairs[1]))
    if causal:  # alone, it leaves every query a key
        future = apply("Trilu", expand(literal(-math.inf, y.dtype), pairs), ints(1))
        scores, mask = (scores + future, None) if mask is None else (scores, mask + future)
    if mask is not None:
        blind = equal(reduce("ReduceMax", mask, [-1]), -math.inf)
        scores = scores + where(blind, 0, mask)
    result = apply("MatMul", apply("Softmax", scores, axis=-1), value)
    return result if blind is None else where(blind, 0, result)


# Where PyTorch's layout has the gates that ONNX wants, in turn.
_GATES = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}


@rule(recurrence._run)
def _recurrence(
    results: tuple[Tensor, ...],
    cell: Any,
    x: Value,
    operands: tuple[Any, ...],
    lengths: Any,
    reverse: bool,
    compute: object,
) -> list[Value]:
    weight_ih, weight_hh, bias_ih, bias_hh, *initial = operands
    width, hidden = weight_hh.shape
    initial = initial[: len(results) - 1]

    def reordered(*sources: Value) -> Value:
        starts = [gate * hidden for gate in _GATES[cell.name]]
        gates = [sliced(w, {0: slice(n, n + hidden)}) for w in sources for n in starts]
        return _with_direction(concatenate(gates, 0))

    bias = None
    if bias_ih or bias_hh:
        bias = reordered(*(_or_filled(b, (width,), 0, x) for b in (bias_ih, bias_hh)))
    if lengths is not None:
        lengths = cast(lengths if isinstance(lengths, Value) else literal(lengths), int32)
    options: dict[str, Any] = {"direction": "reverse"} if reverse else {}
    if cell.name == "gru":
        options["linear_before_reset"] = int(compute is not recurrence._reset_first)
    if cell == recurrence._RNNS["relu"]:
        options["activations"] = ["Relu"]
    inputs = x, reordered(weight_ih), reordered(weight_hh), bias, lengths
    states = [state and _with_direction(state) for state in initial]
    node = apply(cell.name.upper(), *inputs, *states, hidden_size=hidden, **options)
    y, *finals = parts(node, *[x.dtype] * len(results))
    finals = [apply("Squeeze", final, ints([0])) for final in finals]
    if lengths is not None:  # runtimes give 0 as the state of an empty sequence
        started = reshape(lengths, (-1, 1)) > 0
        finals = [where(started, f, s) if s else f for f, s in zip(finals, initial, strict=True)]
    return [apply("Squeeze", y, ints([1])), *finals]


def _with_direction(x: Value) -> Value:
    return apply("Unsqueeze", x, ints([0]))
