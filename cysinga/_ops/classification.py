"""Softmax, its cross-entropy, and ranking the right class."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cysinga._core import Tensor, empty, empty_like, launch
from cysinga._engine.autograd import GradientError, is_grad_enabled
from cysinga._engine.op import ALL, Op, primitive, undo_autocast, upcast
from cysinga._ops import table
from cysinga._ops.arguments import (
    Shape,
    float32,
    float_for,
    int64,
    method,
    one_axis,
    replaced,
    require_floats,
    require_tensor,
)
from cysinga._ops.checks import checked_ids
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import count_up
from cysinga._ops.pointwise import where
from cysinga._ops.reductions import max, sum
from cysinga._ops.selection import gather
from cysinga._ops.views import around, expand_dims, moveaxis, reshape, transpose
from cysinga._utils.validate import whole_number


def _softmax_forward(context: Any, x: Tensor, axis: int, logarithm: bool) -> Tensor:
    if x._is_dense and not x.is_contiguous():  # work in memory order, and spare a copy
        order = sorted(range(x.ndim), key=x._strides.__getitem__, reverse=True)
        y = empty_like(x)
        operands, along = (transpose(y, order), transpose(x, order)), order.index(axis)
    else:
        y = empty(x.shape, x.dtype, x.device)
        operands, along = (y, contiguous(x)), axis
    lanes = around(operands[0], along)
    launch("softmax", (reshape(operands[0], lanes),), (reshape(operands[1], lanes),), (logarithm,))
    context.save_for_backward(y)
    context.axis, context.logarithm = axis, logarithm
    return y


def _softmax_backward(context: Any, dy: Tensor) -> Any:
    (y,) = context.saved_tensors
    if context.logarithm:
        return dy - table.exp(y) * sum(dy, context.axis, keepdims=True)
    return y * (dy - sum(dy * y, context.axis, keepdims=True))


def _softmax_composite(x: Tensor, axis: int, logarithm: bool) -> Any:
    shifted = x - max(x.detach(), axis, keepdims=True) if x.size else x
    powers = table.exp(shifted)
    total = sum(powers, axis, keepdims=True)
    return shifted - table.log(total) if logarithm else powers / total


SOFTMAX = Op(
    "softmax",
    _softmax_forward,
    _softmax_backward,
    composite=_softmax_composite,
    upcast=ALL,
    backward_is_ops=True,
)


def _softmax(name: str, x: Tensor, axis: int, logarithm: bool) -> Tensor:
    require_tensor(name, x)
    x = undo_autocast(as_type(x, float_for(x.dtype)))
    return SOFTMAX(x, one_axis(name, axis, x.ndim), logarithm)


@method
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """``exp(x) / sum(exp(x))`` along an axis, with the maximum subtracted against overflow.

    The result has the shape of `x`, and sums to 1 along `axis`. Integers give float32.

    Example:
        >>> y = functional.softmax(tensor.from_numpy([[0.0, 0.0], [1000.0, 1001.0]]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [[0.5, 0.5], [0.269, 0.731]]
    """
    return _softmax("softmax", x, axis, False)


@method
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate even where that rounds to 0.

    The result has the shape of `x`.

    Example:
        >>> functional.log_softmax(tensor.from_numpy([0.0, -1000.0])).tolist()
        [0.0, -1000.0]
    """
    return _softmax("log_softmax", x, axis, True)


class Rows(NamedTuple):
    """Scores and their targets, with a row for each sample, or for each position within one."""

    scores: Tensor  # (rows, classes), float32 or float64
    targets: Tensor  # probabilities of that shape, or (rows,) int64 classes, not yet range-checked
    kept: Tensor | None  # false where the label is the ignored one, and `targets` has 0 instead
    shape: Shape  # how the rows were arranged


def as_rows(
    name: str,
    scores: Tensor,
    labels: Tensor,
    axis: int | None = None,
    ignore_index: int | None = None,
) -> Rows:
    if axis is None and ignore_index is None and _are_plain(scores, labels):
        return Rows(scores, labels, None, labels.shape)
    require_floats(name, scores=scores)
    if scores.ndim < 2:
        raise ValueError(
            f"{name}: scores of shape {scores.shape}, for labels of shape {labels.shape}, must be "
            "(batch, classes) or have further axes"
        )
    axis = _class_axis(name, scores.shape, labels.shape, axis)
    shape, classes = replaced(scores.shape, axis), scores.shape[axis]
    if not classes:
        raise ValueError(f"{name}: scores of shape {scores.shape} have no classes")
    # With one class, a column of integers is more likely to be labels that have a spare axis.
    are_probabilities = labels.shape == scores.shape and (labels._is_float or classes > 1)
    if not are_probabilities and labels.shape != shape:
        raise _mismatch(name, scores.shape, labels.shape)

    def flat(x: Tensor) -> Tensor:
        return x if x.ndim == 2 else reshape(moveaxis(x, axis, -1), (math.prod(shape), classes))

    scores = flat(upcast(scores))
    if are_probabilities:
        if ignore_index is not None:
            raise ValueError(f"{name}: ignore_index needs class indices, not probabilities")
        return Rows(scores, flat(as_type(labels, scores.dtype)), None, shape)
    if not labels._is_integer:
        raise TypeError(f"{name}: class indices must be integers, not {labels.dtype}")
    labels = contiguous(as_type(labels if labels.ndim == 1 else reshape(labels, -1), int64))
    if ignore_index is None:
        return Rows(scores, labels, None, shape)
    kept = labels != whole_number(name, "ignore_index", ignore_index)
    return Rows(scores, where(kept, labels, 0), kept, shape)


def _are_plain(scores: Tensor, labels: Tensor) -> bool:
    """The usual operands, which are rows already."""
    if scores.dtype is not float32 or labels.dtype is not int64 or scores.ndim != 2:
        return False
    return labels.shape == scores.shape[:1] and scores.size > 0 and labels.is_contiguous()


def _class_axis(name: str, scores: Shape, labels: Shape, axis: int | None) -> int:
    """The one given, or else the only one of axis 1 and the last that fits the labels."""
    if axis is not None:
        if (axis := one_axis(name, axis, len(scores))) == 0:
            raise ValueError(f"{name}: axis 0 is the batch, and cannot hold the classes")
        return axis
    if len(scores) == 2:
        return 1
    fitting = [a for a in (1, len(scores) - 1) if labels in (scores, replaced(scores, a))]
    if not fitting:
        raise _mismatch(name, scores, labels)
    if len(fitting) > 1:
        raise ValueError(
            f"{name}: scores of shape {scores} and labels of shape {labels} do not tell which axis "
            "holds the classes; pass axis=1 for (batch, classes, ...) or axis=-1 for "
            "(batch, ..., classes)"
        )
    return fitting[0]


def _mismatch(name: str, scores: Shape, labels: Shape) -> ValueError:
    return ValueError(f"{name}: labels of shape {labels} do not match scores of shape {scores}")


def bad_label(name: str, classes: int) -> Callable[[int], Exception]:
    return lambda label: ValueError(f"{name}: label {label} is not a class from 0 to {classes - 1}")


def _cross_entropy_forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
    losses = empty(len(logits), logits.dtype, logits.device)
    dlogits = empty(logits.shape, logits.dtype, logits.device)
    fault = bad_label("softmax_cross_entropy", logits.shape[1])
    launch("softmax_cross_entropy", (losses, dlogits), (contiguous(logits), labels), (), (), fault)
    context.save_for_backward(dlogits)
    context.labels, context.version = labels, labels._memory._version
    return losses


def _cross_entropy_backward(context: Any, dy: Tensor) -> Any:
    (dlogits,) = context.saved_tensors
    if is_grad_enabled():
        if context.labels._memory._version != context.version:
            raise GradientError("backward: the labels have since been changed in place")
        # The logits, which may be huge, were not kept. These have the same softmax.
        is_label = count_up(dlogits.shape[1], dy.device) == expand_dims(context.labels, 1)
        logits = context._as_input(0, table.log(dlogits + is_label))
        dlogits = softmax(logits) - is_label
    return dlogits * expand_dims(dy, 1)


def negative_log_likelihood(name: str, logarithms: Tensor, labels: Tensor) -> Tensor:
    labels = checked_ids(labels, logarithms.shape[1], bad_label(name, logarithms.shape[1]))
    return -reshape(gather(logarithms, expand_dims(labels, 1), 1), -1)


def _cross_entropy_composite(logits: Tensor, labels: Tensor) -> Tensor:
    return negative_log_likelihood("softmax_cross_entropy", log_softmax(logits), labels)


CROSS_ENTROPY = Op(
    "softmax_cross_entropy",
    _cross_entropy_forward,
    _cross_entropy_backward,
    composite=_cross_entropy_composite,
    backward_is_ops=True,
)


@primitive("top_k_hits")
def top_k_hits(scores: Tensor, labels: Tensor, k: int, name: str = "accuracy") -> Tensor:
    """float32 1 for each row whose label is among its `k` best scores, none NaN; else 0.

    The operands are those of `Rows`.
    """
    hits = empty(len(scores), scores.dtype, scores.device)
    k = min(whole_number(name, "top_k", k, least=1), scores.shape[1])
    inputs = contiguous(scores.detach()), labels
    launch("top_k_hits", (hits,), inputs, (k,), (), bad_label(name, scores.shape[1]))
    return as_type(hits, "float32")
