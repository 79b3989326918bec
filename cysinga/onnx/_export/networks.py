"""Rules for the operations of neural networks, each of which becomes the node of its name."""

import math
from typing import Any

import numpy as np

from cysinga._core import Tensor
from cysinga._ops import attention, classification, embedding, layer_norm, normalization, recurrence
from cysinga._ops.arguments import Shape, float32, int32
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
    upcast,
    where,
)


@rule(classification.SOFTMAX)
def _softmax(_: Tensor, x: Value, axis: int, logarithm: bool) -> Value:
    return apply("LogSoftmax" if logarithm else "Softmax", x, axis=axis)


@rule(classification.CROSS_ENTROPY)
def _cross_entropy(_: Tensor, logits: Value, labels: Value) -> Value:
    return apply("SoftmaxCrossEntropyLoss", logits, labels, reduction="none")


@rule(embedding.EMBEDDING)
def _embedding(y: Tensor, weight: Value, ids: Value, _: object) -> Value:
    return apply("Gather", weight, computable(ids))


def _or_filled(vector: Value | None, shape: Shape, value: float, like: Value) -> Value:
    return vector or literal(np.full(shape, value, like.dtype))


@rule(normalization.batch_norm_inference)
def _batch_norm(
    _: Tensor, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, eps: float
) -> Value:
    weight, bias = _or_filled(weight, mean.shape, 1, x), _or_filled(bias, mean.shape, 0, x)
    return apply("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


@rule(normalization.normalize_groups)
def _group_norm(
    _: Tensor, x: Value, weight: Value | None, bias: Value | None, groups: int, eps: float
) -> Value:
    """Few runtimes have GroupNormalization, whose meaning has changed between opsets."""

    def normalized(x: Value, weight: Value | None, bias: Value | None) -> Value:
        weight, bias = _or_filled(weight, (groups,), 1, x), _or_filled(bias, (groups,), 0, x)
        return apply("InstanceNormalization", x, weight, bias, epsilon=eps)

    if groups == x.shape[1] and x.ndim > 2:
        return normalized(x, weight, bias)
    grouped = reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    result = reshape(normalized(grouped, None, None), x.shape)
    upright = x.shape[1:2] + (1,) * (x.ndim - 2)
    result = result if weight is None else result * reshape(weight, upright)
    return result if bias is None else result + reshape(bias, upright)


@rule(layer_norm.LAYER_NORM)
def _layer_norm(_: Tensor, x: Value, weight: Any, bias: Any, shape: Shape, eps: float) -> Value:
    weight = _or_filled(weight, shape, 1, x)
    return apply("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


@rule(normalization.LRN)
def _lrn(_: Tensor, x: Value, size: int, constants: tuple[float, ...]) -> Value | None:
    """ONNX centres an even window the other way, and runtimes take only the usual settings."""
    x, (alpha, beta, k) = upcast(x), constants
    if size % 2 and x.ndim == 4 and x.dtype == float32 and min(alpha, beta) > 0:
        return apply("LRN", x, size=size, alpha=alpha, beta=beta, bias=k)
    return None


@rule(attention.ATTENTION)
def _attention(
    y: Tensor, query: Value, key: Value, value: Value, mask: Any, _: object, settings: Any
) -> Value | None:
    if 0 in query.shape + key.shape + value.shape:
        return None
    (query, key, value), (causal, scale, _) = map(upcast, (query, key, value)), settings
    last = key.ndim - 1
    scores = apply("MatMul", query, transpose(key, [*range(last - 1), last, last - 1])) * scale
    pairs, fully_masked = (query.shape[-2], key.shape[-2]), None
    if mask is not None:
        mask = expand(mask, (*mask.shape[:-1], pairs[1]))
    if causal:  # alone, it leaves every query a key
        future = apply("Trilu", expand(literal(-math.inf, query.dtype), pairs), ints(1))
        scores, mask = (scores + future, None) if mask is None else (scores, mask + future)
    if mask is not None:
        fully_masked = equal(reduce("ReduceMax", mask, [-1]), -math.inf)
        scores = scores + where(fully_masked, 0, mask)
    result = apply("MatMul", apply("Softmax", scores, axis=-1), value)
    return result if fully_masked is None else where(fully_masked, 0, result)


# Where PyTorch's layout has the gates that ONNX wants, in turn.
_GATES = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}


@rule(recurrence.RECURRENCE)
def _recurrence(results: tuple[Tensor, ...], x: Value, *arguments: Any) -> list[Value]:
    weight_ih, weight_hh, bias_ih, bias_hh, *initial, lengths, cell, reverse = arguments
    width, hidden = weight_hh.shape
    initial = initial[: len(results) - 1]

    def reordered(*sources: Value) -> Value:
        starts = [gate * hidden for gate in _GATES[cell.name]]
        gates = [sliced(w, {0: slice(n, n + hidden)}) for w in sources for n in starts]
        return _with_direction(concatenate(gates, 0))

    bias = None
    if bias_ih or bias_hh:
        bias = reordered(*(_or_filled(b, (width,), 0, x) for b in (bias_ih, bias_hh)))
    lengths = lengths and cast(lengths, int32)
    options: dict[str, Any] = {"direction": "reverse"} if reverse else {}
    if cell.name == "gru":
        options["linear_before_reset"] = int(cell != recurrence.RESET_FIRST)
    if cell == recurrence.RNNS["relu"]:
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
