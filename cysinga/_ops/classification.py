"""Softmax, its cross-entropy, and ranking the right class."""

from collections.abc import Callable
from typing import Any, Literal

from cysinga._core import Tensor, empty, launch
from cysinga._function import Function
from cysinga._ops import table
from cysinga._ops.arguments import (
    Operand,
    float_for,
    int64,
    method,
    one_axis,
    require_floats,
    require_tensor,
    whole_number,
)
from cysinga._ops.copies import as_type, contiguous, widened
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.reductions import mean, sum
from cysinga._ops.views import around, expand_dims, reshape, transpose


class Softmax(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, axis: int, logarithm: bool) -> Tensor:
        y, lanes = empty(x.shape, x.dtype, x.device), around(x, axis)
        launch("softmax", (reshape(y, lanes),), (reshape(contiguous(x), lanes),), (logarithm,))
        context.save_for_backward(y)
        context.axis, context.logarithm = axis, logarithm
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        (y,) = context.saved_tensors
        if context.logarithm:
            return dy - table.exp(y) * sum(dy, context.axis, keepdims=True)
        return y * (dy - sum(dy * y, context.axis, keepdims=True))


def _softmax(name: str, x: Tensor, axis: int, logarithm: bool) -> Tensor:
    require_tensor(name, x)
    axis, dtype = one_axis(name, axis, x.ndim), float_for(x.dtype)
    if x._is_dense and not x.is_contiguous():  # work in memory order, and spare a copy
        order = sorted(range(x.ndim), key=x._steps.__getitem__, reverse=True)
        y = _softmax(name, contiguous(transpose(x, order)), order.index(axis), logarithm)
        return transpose(y, [order.index(place) for place in range(x.ndim)])
    return as_type(Softmax.apply(widened(as_type(x, dtype)), axis, logarithm), dtype)


@method
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """``exp(x) / sum(exp(x))`` along an axis, with the maximum subtracted against overflow."""
    return _softmax("softmax", x, axis, False)


@method
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate even where that rounds to 0."""
    return _softmax("log_softmax", x, axis, True)


def _class_indices(name: str, scores: Tensor, labels: Tensor) -> Tensor:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"{name}: class indices must be integers, not {labels.dtype}")
    if labels.shape != scores.shape[:1]:
        raise ValueError(
            f"{name}: labels of shape {labels.shape} do not match scores of shape {scores.shape}"
        )
    return contiguous(as_type(labels, int64))


def _require_scores(name: str, scores: Tensor) -> None:
    require_floats(name, scores=scores)
    if scores.ndim != 2 or scores.shape[1] == 0:
        raise ValueError(f"{name}: the scores must be (batch, classes), not {scores.shape}")


def _bad_label(name: str, classes: int) -> Callable[[int], Exception]:
    return lambda label: ValueError(f"{name}: label {label} is not a class from 0 to {classes - 1}")


class SoftmaxCrossEntropy(Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        losses = empty(len(logits), logits.dtype, logits.device)
        slopes = empty(logits.shape, logits.dtype, logits.device)
        fault = _bad_label("softmax_cross_entropy", logits.shape[1])
        launch(
            "softmax_cross_entropy", (losses, slopes), (contiguous(logits), labels), (), (), fault
        )
        context.save_for_backward(slopes)
        return losses

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        return context.saved_tensors[0] * expand_dims(dy, 1)


def softmax_cross_entropy(
    logits: Tensor, labels: Operand, *, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Tensor:
    """``-log(softmax(logits))`` at each sample's class: their mean, their sum, or each of them.

    `logits` is (batch, classes). `labels` holds a class index for each sample, or has the shape of
    `logits` and holds probabilities.
    """
    name = "softmax_cross_entropy"
    _require_scores(name, logits)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    labels, scores = as_tensor(name, labels, logits.device, logits.dtype), widened(logits)
    if labels.shape == logits.shape and (labels._is_float or logits.shape[1] > 1):
        # A class that is ruled out, with a logit of -inf and no probability, costs nothing.
        logarithms = log_softmax(scores)
        logarithms = where((labels == 0) & table.isinf(logarithms), 0, logarithms)
        losses = -sum(as_type(labels, scores.dtype) * logarithms, 1)
    elif labels.ndim != 1:
        raise ValueError(
            f"{name}: labels of shape {labels.shape} do not match logits of shape {logits.shape}"
        )
    else:
        losses = SoftmaxCrossEntropy.apply(scores, _class_indices(name, logits, labels))
    total = losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)
    return as_type(total, logits.dtype)


def top_k_hits(scores: Tensor, labels: Tensor, k: int, name: str = "accuracy") -> Tensor:
    """float32 1 for each sample whose label is among its `k` best scores, none NaN; else 0."""
    _require_scores(name, scores)
    inputs = contiguous(widened(scores.detach())), _class_indices(name, scores, labels)
    hits = empty(len(scores), inputs[0].dtype, scores.device)
    k = min(whole_number(name, "top_k", k, least=1), scores.shape[1])
    launch("top_k_hits", (hits,), inputs, (k,), (), _bad_label(name, scores.shape[1]))
    return as_type(hits, "float32")
