"""Losses. Each is called as ``loss(outputs, targets)``, and its result stays on the device."""

import math
from typing import ClassVar, Literal

import numpy as np

from cysinga import functional, tensor
from cysinga._config import Configurable, saveable
from cysinga._ops.classification import top_k_hits
from cysinga._ops.copies import widened
from cysinga.tensor import Tensor

__all__ = ["MSE", "CrossEntropy", "SoftmaxCrossEntropy", "SquaredError"]


class _Loss(Configurable):
    name: ClassVar[str]  # its heading in reports, when it serves as a metric

    def __init__(self, *, reduction: Literal["mean", "none"] = "mean") -> None:
        """`reduction` is "mean" for the mean over the batch, or "none" for a value per sample."""
        if reduction not in ("mean", "none"):
            raise ValueError(
                f'{type(self).__name__}: reduction must be "mean" or "none", not {reduction!r}'
            )
        self.reduction = reduction

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise TypeError(
                f"{type(self).__name__}: expected two Tensors, not {type(outputs).__name__} and "
                f"{type(targets).__name__}"
            )
        return self._compute(outputs if outputs._is_float else outputs.as_type("float32"), targets)

    def _compute(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _reduced(self, per_sample: Tensor) -> Tensor:
        return tensor.mean(per_sample) if self.reduction == "mean" else per_sample

    def _mismatch(self, outputs: Tensor, targets: Tensor) -> ValueError:
        return ValueError(
            f"{type(self).__name__}: outputs of shape {outputs.shape} do not match targets of "
            f"shape {targets.shape}"
        )

    def _summed_squares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The sum of squared differences within each sample."""
        if outputs.shape != targets.shape:
            raise self._mismatch(outputs, targets)
        outputs = widened(outputs)
        squares = tensor.square(outputs - targets.as_type(outputs.dtype))
        if squares.ndim < 2:
            return squares
        return tensor.sum(squares, axis=tuple(range(1, squares.ndim)))


@saveable
class SoftmaxCrossEntropy(_Loss):
    """``-sum(t * log(softmax(x)))`` per sample, for raw scores `x` of shape (batch, classes).

    Targets are class indices of shape (batch,), or probabilities `t` of the scores' shape.
    """

    name = "softmax_cross_entropy"

    def _compute(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.softmax_cross_entropy(outputs, targets, reduction=self.reduction)


@saveable
class CrossEntropy(_Loss):
    """``-sum(t * log(x))`` per sample, for probabilities `x` of shape (batch, classes).

    Targets are as for SoftmaxCrossEntropy, which is quicker and more exact than a Softmax layer
    followed by this. A probability of 0 counts as the smallest normal float, and a negative one
    gives NaN.
    """

    name = "cross_entropy"

    def _compute(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.ndim != 2 or targets.shape not in (outputs.shape, outputs.shape[:1]):
            raise self._mismatch(outputs, targets)
        outputs = widened(outputs)
        if targets.ndim == 1:
            targets = _one_hot(targets, outputs)
        elif outputs.shape[1] == 1 and not targets._is_float:
            raise self._mismatch(outputs, targets)
        logs = tensor.log(outputs + float(np.finfo(outputs.dtype).smallest_normal))
        return self._reduced(-tensor.sum(logs * targets.as_type(logs.dtype), axis=1))


@saveable
class SquaredError(_Loss):
    """``sum((x - t) ** 2) / 2`` per sample, as in SINGA. The shapes must be equal."""

    name = "squared_error"

    def _compute(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._reduced(self._summed_squares(outputs, targets)) / 2


@saveable
class MSE(_Loss):
    """``mean((x - t) ** 2)`` per sample. The shapes must be equal."""

    name = "mse"

    def _compute(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._reduced(self._summed_squares(outputs, targets)) / math.prod(outputs.shape[1:])


def _one_hot(labels: Tensor, scores: Tensor) -> Tensor:
    # Ranking checks the labels on the device, while indexing would take -1 for the last class.
    top_k_hits(scores, labels, 1, "CrossEntropy")
    return tensor.expand_dims(labels, 1) == tensor.arange(scores.shape[1], device=scores.device)
