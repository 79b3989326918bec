"""Metrics. Each is called as ``metric(outputs, targets)``, and its result stays on the device.

`fit` and `evaluate` report a metric's value for the whole set, whatever the size of the batches.
"""

import math
from collections.abc import Sequence

from cysinga import tensor
from cysinga._io.config import saveable
from cysinga._ops.classification import as_rows, top_k_hits
from cysinga._ops.losses import paired, require_binary
from cysinga._utils import validate
from cysinga.loss._base import BuiltInCriterion, Sums, class_settings, count_of
from cysinga.tensor import Tensor

__all__ = ["MAE", "R2", "RMSE", "Accuracy", "BinaryAccuracy"]


@saveable
class Accuracy(BuiltInCriterion):
    """The fraction of samples whose class is among the `top_k` highest of (batch, classes) scores.

    Targets are class indices of shape (batch,), or probabilities of the scores' shape, whose
    largest marks the class. A NaN score is never a correct answer. Scores with further axes have
    an answer at each position. In reports it is called "accuracy", or "top5_accuracy" and so on.

    Args:
        ignore_index: A label that does not count, such as that of padding.
        axis: The axis of the classes. By default it is 1 or the last, whichever fits the targets.

    Example:
        >>> scores = tensor.from_numpy([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1]])
        >>> labels = tensor.from_numpy([0, 1])
        >>> metric.Accuracy()(scores, labels).item()
        0.5
        >>> metric.Accuracy(top_k=2)(scores, labels).item()
        1.0
    """

    def __init__(
        self, top_k: int = 1, *, ignore_index: int | None = None, axis: int | None = None
    ) -> None:
        title = self._title
        self.top_k = validate.integer(title, "top_k", top_k)
        self.ignore_index, self.axis = class_settings(title, ignore_index=ignore_index, axis=axis)

    @property
    def name(self) -> str:
        return "accuracy" if self.top_k == 1 else f"top{self.top_k}_accuracy"

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        if outputs.ndim < 2 or outputs.shape[1:] == (1,):
            raise self._one_class(outputs)
        scores, labels, kept, _ = as_rows(
            self._title, outputs, targets, self.axis, self.ignore_index
        )
        if scores.shape[1] == 1:
            raise self._one_class(outputs)
        if labels.ndim == 2:
            labels = tensor.argmax(labels, axis=1)
        # In float64, the means of batches add up to the count of hits over the whole set.
        hits = top_k_hits(scores, labels, self.top_k).as_type(tensor.float64)
        if kept is not None:
            sums = tensor.sum(hits * kept), tensor.sum(kept)
        elif outputs.ndim > 2:
            sums = tensor.sum(hits), count_of(len(hits), hits)
        else:
            return tensor.mean(hits), ()
        return self._from_sums(*sums), sums

    def _one_class(self, outputs: Tensor) -> ValueError:
        return ValueError(
            f"{self._title}: needs scores for two classes or more, not shape {outputs.shape}; "
            "for a single score, use BinaryAccuracy"
        )


class _OfElements(BuiltInCriterion):
    """A metric of outputs and targets of one shape, computed from sums in float64."""

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        pair = paired(self._title, outputs.detach().as_type(tensor.float64), targets.detach())
        sums = self._sums(*pair)
        return self._from_sums(*sums), sums

    def _sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        raise NotImplementedError


@saveable
class BinaryAccuracy(_OfElements):
    """The fraction of outputs that are above `threshold` just when their target is above 0.5.

    The default threshold suits raw scores; for probabilities, pass 0.5. Targets are from 0 to 1,
    in the shape of the outputs. A NaN is never a correct answer.

    Example:
        >>> scores = tensor.from_numpy([-2.0, 0.3, 1.0, 4.0])
        >>> metric.BinaryAccuracy()(scores, tensor.from_numpy([0, 0, 1, 1])).item()
        0.75
    """

    name = "binary_accuracy"

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = validate.real(self._title, "threshold", threshold, low=-math.inf)

    def _sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        require_binary(self._title, targets)
        positives = (outputs > self.threshold) & (targets > 0.5)
        negatives = (outputs <= self.threshold) & (targets <= 0.5)
        return tensor.sum(positives | negatives), count_of(outputs.size, outputs)


@saveable
class MAE(_OfElements):
    """The mean absolute error, ``mean(abs(x - t))`` over all elements. The shapes must be equal.

    Example:
        >>> metric.MAE()(tensor.from_numpy([1.0, -7.0]), tensor.zeros((2,))).item()
        4.0
    """

    name = "mae"

    def _sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        return tensor.sum(tensor.abs(outputs - targets)), count_of(outputs.size, outputs)


@saveable
class RMSE(_OfElements):
    """``sqrt(mean((x - t) ** 2))`` over all elements. The shapes must be equal.

    Example:
        >>> metric.RMSE()(tensor.from_numpy([1.0, -7.0]), tensor.zeros((2,))).item()
        5.0
    """

    name = "rmse"

    def _sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        return tensor.sum(tensor.square(outputs - targets)), count_of(outputs.size, outputs)

    @staticmethod
    def _from_sums(*sums: Tensor) -> Tensor:
        squares, count = sums
        return tensor.sqrt(squares / count)


@saveable
class R2(_OfElements):
    """``1 - sum((x - t) ** 2) / sum((t - mean(t)) ** 2)``: the fraction of the variance explained.

    With several outputs per sample, it is the mean of their scores. An output whose targets agree
    to 14 digits scores 1 if it is exact, and otherwise 0. The shapes must be equal.

    Example:
        >>> targets = tensor.from_numpy([1.0, 2.0, 3.0])
        >>> metric.R2()(tensor.from_numpy([1.0, 2.0, 4.0]), targets).item()
        0.5
        >>> metric.R2()(tensor.full((3,), 2.0), targets).item()  # no better than their mean
        0.0
    """

    name = "r2"

    def _sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        # About the mean, since the squares of targets far from zero would lose their variation.
        mean = tensor.mean(targets, 0)
        errors, variation = (tensor.sum(tensor.square(targets - x), 0) for x in (outputs, mean))
        return errors, mean, variation, count_of(len(outputs), outputs)

    @staticmethod
    def _accumulate(totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
        """By the pairwise update of Chan, Golub and LeVeque."""
        (errors, mean, variation, count), more = totals, terms[3]
        shift, share = terms[1] - mean, more / (count + more)
        errors += terms[0]
        variation += terms[2] + shift * shift * count * share
        mean += shift * share
        count += more

    @staticmethod
    def _from_sums(*sums: Tensor) -> Tensor:
        errors, mean, variation, count = sums
        is_constant = variation <= count * tensor.square(mean * 1e-14)  # the mean's own rounding
        return 1 - tensor.mean(tensor.where(is_constant, tensor.sign(errors), errors / variation))
