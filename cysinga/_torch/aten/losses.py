"""The losses that ATen has as single operations. The rest reach us in parts."""

from typing import Any

from cysinga import tensor
from cysinga._core import Tensor
from cysinga._ops import table
from cysinga._ops.copies import as_type
from cysinga._ops.pointwise import where
from cysinga._torch.aten.indexing import checked
from cysinga._torch.aten.table import rule

NONE, MEAN, SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _share(g: Tensor, count: Any, reduction: int) -> Any:
    return g / count if reduction == MEAN else g


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Any, ...]:
    """The axis of the classes, the labels along it, which of those count, and their weights."""
    axis = min(x.ndim - 1, 1)
    target = as_type(target if axis else target.reshape(()), tensor.int64).expand_dims(axis)
    kept = target != ignored
    labels = checked(where(kept, target, 0), x.shape[axis])
    weights = as_type(kept, x.dtype) if weight is None else where(kept, weight[labels], 0)
    return axis, labels, kept, weights


@rule("nll_loss_forward nll_loss2d_forward", when=lambda target: target.dtype is tensor.int64)
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    axis, labels, kept, weights = _labels(x, target, weight, ignored)
    losses, total = where(kept, -x.gather(labels, axis) * weights, 0), weights.sum()
    if reduction == NONE:
        return losses.squeeze(axis), tensor.zeros_like(total) if axis else total
    return _share(losses.sum(), total, reduction), total


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    axis, labels, kept, weights = _labels(x, target, weight, ignored)
    g = g.reshape(labels.shape) if reduction == NONE else _share(g, total, reduction)
    return tensor.zeros(x.shape, x.dtype).scatter(labels, where(kept, -g * weights, 0), axis)


rule("mse_loss")(lambda x, y, reduction: _reduced(table.square(x - y), reduction))
rule("mse_loss_backward")(lambda g, x, y, reduction: (x - y) * _share(g * 2, x.size, reduction))
rule("huber_loss")(lambda x, y, reduction, delta: _reduced(table.huber(x - y, delta), reduction))


@rule("huber_loss_backward")
def _huber_backward(g: Tensor, x: Tensor, y: Tensor, reduction: int, delta: float) -> Any:
    return (x - y).clip(-delta, delta) * _share(g, x.size, reduction)


@rule("smooth_l1_loss", when=lambda beta: beta > 0)
def _smooth_l1(x: Tensor, y: Tensor, reduction: int, beta: float) -> Tensor:
    return _reduced(table.huber(x - y, beta) / beta, reduction)


@rule("smooth_l1_loss_backward", when=lambda beta: beta > 0)
def _smooth_l1_backward(g: Tensor, x: Tensor, y: Tensor, reduction: int, beta: float) -> Any:
    return _huber_backward(g / beta, x, y, reduction, beta)


@rule("binary_cross_entropy_with_logits")
def _logistic_loss(
    x: Tensor, y: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    losses = table.logistic_loss(x, y, 1.0 if positive is None else positive)
    return _reduced(losses if weight is None else losses * weight, reduction)
