"""Losses. Each is called as ``loss(outputs, targets)``, and its result stays on the device."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from cysinga import tensor
from cysinga._engine.observer import unobserved
from cysinga._io.config import saveable
from cysinga._ops import losses, table
from cysinga._ops.arguments import finfo
from cysinga._ops.checks import require_none
from cysinga._ops.classification import as_rows
from cysinga._ops.ctc import ctc_loss
from cysinga._utils import validate
from cysinga._utils.hints import module_getattr
from cysinga.device import Device
from cysinga.loss._base import BuiltInCriterion, Sums, class_settings, count_of
from cysinga.tensor import Tensor

__all__ = [
    "CTC",
    "L1",
    "MSE",
    "NLL",
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
    "CrossEntropy",
    "Huber",
    "KLDivergence",
    "SmoothL1",
    "SoftmaxCrossEntropy",
    "SquaredError",
]

_Reduction = Literal["mean", "none"]
_NOT_LOGARITHMS = "{}: outputs above 0 are not log-probabilities; end the model in a LogSoftmax"


class _Loss(BuiltInCriterion):
    name: ClassVar[str]  # its heading in reports, when it serves as a metric

    def __init__(self, *, reduction: _Reduction = "mean") -> None:
        """`reduction` is "mean" for the mean over the batch, or "none" for a value per sample."""
        if reduction not in ("mean", "none"):
            raise ValueError(
                f'{self._title}: reduction must be "mean" or "none", not {reduction!r}; the '
                'losses in cysinga.functional also take "sum"'
            )
        self.reduction = reduction

    def _mean_of(self, elements: Tensor) -> tuple[Tensor, Sums]:
        """For a loss whose value for a sample is the mean over its elements."""
        return tensor.mean(elements, None if self.reduction == "mean" else _sample(elements)), ()


def _sample(x: Tensor) -> range:
    """The axes within a sample."""
    return range(1, x.ndim)


class _WeightedLoss(_Loss):
    """It keeps its weights as plain numbers, which can be saved, and as a tensor for use."""

    _unwatched = ("_copy",)
    _copy: tuple[Any, Tensor] | None = None

    def _as_numbers(self, role: str, weights: ArrayLike | Tensor | None) -> Any:
        if weights is None:
            return None
        array = tensor.to_numpy(weights) if isinstance(weights, Tensor) else np.asarray(weights)
        if array.dtype.kind not in "iuf":
            raise TypeError(f"{self._title}: {role} must be numbers, not {weights!r}")
        if not (np.isfinite(array) & (array >= 0)).all():
            raise ValueError(f"{self._title}: {role} must be finite and not negative: {array}")
        return array.astype(float).tolist()

    def _weights_on(self, device: Device, role: str) -> Tensor | None:
        """The weights in the attribute `role`, as a tensor on `device`."""
        if getattr(self, role) is None:
            return None
        with unobserved():
            weights, copy = getattr(self, role), self._copy
            if not isinstance(weights, list | float):  # it was assigned later
                weights = self._as_numbers(role, weights)
            if copy is None or copy[0] != weights or copy[1].device is not device:
                plain = self._as_numbers(role, weights)
                copy = self._copy = plain, tensor.from_numpy(np.array(plain), device=device)
        return copy[1]


class _CrossEntropy(_WeightedLoss):
    def __init__(
        self,
        *,
        weight: ArrayLike | Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        axis: int | None = None,
        reduction: _Reduction = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        title = self._title
        self.weight = self._as_numbers("weight", weight)
        self.ignore_index, self.axis = class_settings(title, ignore_index=ignore_index, axis=axis)
        self.label_smoothing = validate.real(title, "label_smoothing", label_smoothing, high=1)

    def _logarithms(self, scores: Tensor) -> Tensor | None:
        return None

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        rows = as_rows(self._title, outputs, targets, self.axis, self.ignore_index)
        if rows.scores.shape[1] == 1 and rows.targets.ndim == 2:  # the loss would ignore them
            raise ValueError(
                f"{self._title}: needs scores for two classes or more, not shape {outputs.shape}; "
                "for a single score, use BinaryCrossEntropyWithLogits"
            )
        weight = self._weights_on(outputs.device, "weight")
        each, divisor = losses.cross_entropies(
            self._title, rows, weight, self.label_smoothing, self._logarithms(rows.scores)
        )
        if self.reduction == "none":
            return tensor.reshape(each, rows.shape), ()
        if divisor is None and outputs.ndim == 2:
            return tensor.mean(each), ()
        total = tensor.sum(each)
        if divisor is None:  # batches may differ in their positions per sample
            return total / len(each), (total.detach(), count_of(len(each), each))
        return losses.weighted_mean(total, divisor), (total.detach(), divisor)


@saveable
class SoftmaxCrossEntropy(_CrossEntropy):
    """``-sum(t * log(softmax(x)))`` per sample, for raw scores `x` of shape (batch, classes).

    Targets are class indices of shape (batch,), or probabilities `t` of the scores' shape. Scores
    with further axes give a loss for each position.

    Args:
        weight: A factor for each class. With indices, the mean is weighted by it too.
        ignore_index: A label that does not count, such as that of padding.
        label_smoothing: The fraction of each target that is spread evenly over the classes.
        axis: The axis of the classes. By default it is 1 or the last, whichever fits the targets.
        reduction: "mean" for the mean over the batch, or "none" for a value per sample.

    Example:
        >>> scores, labels = tensor.from_numpy([[2.0, 0.0], [2.0, 0.0]]), tensor.from_numpy([0, 1])
        >>> each = loss.SoftmaxCrossEntropy(reduction="none")(scores, labels)
        >>> tensor.to_numpy(each).round(3)
        array([0.127, 2.127])
        >>> round(loss.SoftmaxCrossEntropy()(scores, labels).item(), 3)
        1.127
    """

    name = "softmax_cross_entropy"


@saveable
class CrossEntropy(_CrossEntropy):
    """``-sum(t * log(x))`` per sample, for probabilities `x` of shape (batch, classes).

    Targets and arguments are as for SoftmaxCrossEntropy, which is quicker and more exact than a
    Softmax layer followed by this. A probability of 0 counts as the smallest normal float, and a
    negative one gives NaN.

    Example:
        >>> probabilities, labels = tensor.from_numpy([[0.25, 0.75]]), tensor.from_numpy([1])
        >>> round(loss.CrossEntropy()(probabilities, labels).item(), 3)  # -log(0.75)
        0.288
    """

    name = "cross_entropy"

    def _logarithms(self, scores: Tensor) -> Tensor:
        logarithms = tensor.log(scores + float(finfo(scores.dtype).smallest_normal))
        # Raw scores given by mistake show up as NaN, in whichever class they are negative.
        return logarithms + tensor.sum(logarithms.detach(), 1, keepdims=True) * 0


@saveable
class NLL(_CrossEntropy):
    """``-sum(t * x)`` per sample, for log-probabilities `x` of shape (batch, classes).

    Targets and arguments are as for SoftmaxCrossEntropy, which is a LogSoftmax layer and this.

    Example:
        >>> loss.NLL()(tensor.from_numpy([[-0.5, -1.0]]), tensor.from_numpy([1])).item()
        1.0
    """

    name = "nll"

    def _logarithms(self, scores: Tensor) -> Tensor:
        require_none(scores.detach() > 0, lambda _: ValueError(_NOT_LOGARITHMS.format("NLL")))
        return scores


@saveable
class KLDivergence(_Loss):
    """``sum(t * (log(t) - x))`` per sample, for log-probabilities `x` and probabilities `t`.

    The shapes must be equal. Its mean is PyTorch's "batchmean".

    Args:
        log_target: Whether the targets are logarithms too.
        reduction: "mean" for the mean over the batch, or "none" for a value per sample.

    Example:
        >>> even, targets = tensor.zeros((1, 2)).log_softmax(), tensor.from_numpy([[1.0, 0.0]])
        >>> round(loss.KLDivergence()(even, targets).item(), 3)
        0.693
    """

    name = "kl_divergence"

    def __init__(self, *, log_target: bool = False, reduction: _Reduction = "mean") -> None:
        super().__init__(reduction=reduction)
        self.log_target = validate.flag(self._title, "log_target", log_target)

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        terms = losses.divergences(self._title, outputs, targets, self.log_target)
        problem = _NOT_LOGARITHMS.format(self._title)
        require_none(outputs.detach() > 0, lambda _: ValueError(problem))
        return self._mean_of(tensor.sum(terms, _sample(terms)))


@saveable
class CTC(_Loss):
    """`functional.ctc_loss` per label, for scores (batch, steps, classes), raw or after LogSoftmax.

    Targets are (batch, longest) labels, padded at the end with the blank or with a negative number.
    Every step counts.

    Args:
        blank: The class that stands for no label.
        zero_infinity: Whether a target that is too long for the steps costs 0, and not infinity.
        reduction: "mean" for the mean over the batch, or "none" for a value per sample.

    Example:
        >>> round(loss.CTC()(tensor.zeros((1, 2, 2)), tensor.from_numpy([[1, 0]])).item(), 3)
        0.288
    """

    name = "ctc"

    def __init__(
        self, blank: int = 0, *, zero_infinity: bool = False, reduction: _Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank = validate.integer(self._title, "blank", blank, minimum=0)
        self.zero_infinity = validate.flag(self._title, "zero_infinity", zero_infinity)

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        if outputs.ndim != 3 or targets.ndim != 2 or len(outputs) != len(targets):
            raise ValueError(
                f"{self._title}: scores of shape {outputs.shape} and targets of shape "
                f"{targets.shape} are not (batch, steps, classes) and (batch, longest)"
            )
        lengths = ((targets >= 0) & (targets != self.blank)).sum(1)
        steps = tensor.full_like(lengths, outputs.shape[1])
        log_probs = outputs.log_softmax().swapaxes(0, 1)
        each = ctc_loss(log_probs, targets, steps, lengths, self.blank, "none", self.zero_infinity)
        return self._mean_of(each / lengths.clip(1))


@saveable
class BinaryCrossEntropy(_Loss):
    """``mean(-t * log(x) - (1 - t) * log(1 - x))`` per sample, for probabilities `x`.

    BinaryCrossEntropyWithLogits is quicker and more exact than a Sigmoid layer followed by this.

    Example:
        >>> probabilities, targets = tensor.full((2, 1), 0.5), tensor.from_numpy([[0.0], [1.0]])
        >>> round(loss.BinaryCrossEntropy()(probabilities, targets).item(), 3)
        0.693
    """

    name = "binary_cross_entropy"

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        return self._mean_of(losses.binary_cross_entropies(self._title, outputs, targets))


@saveable
class BinaryCrossEntropyWithLogits(_WeightedLoss):
    """``mean(-pos_weight * t * log(sigmoid(x)) - (1 - t) * log(1 - sigmoid(x)))`` per sample.

    `x` holds raw scores, and `t` values from 0 to 1 in the same shape. Each element is a question
    of its own, so a sample may have several labels.

    Args:
        pos_weight: A factor for the positive targets: a number, or an array that broadcasts
            against one sample.
        reduction: "mean" for the mean over the batch, or "none" for a value per sample.

    Example:
        >>> scores, targets = tensor.zeros((2, 1)), tensor.from_numpy([[0.0], [1.0]])
        >>> bce = loss.BinaryCrossEntropyWithLogits(pos_weight=3, reduction="none")
        >>> [round(value, 3) for value in bce(scores, targets).tolist()]
        [0.693, 2.079]
    """

    name = "binary_cross_entropy"

    def __init__(
        self, *, pos_weight: ArrayLike | Tensor | None = None, reduction: _Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.pos_weight = self._as_numbers("pos_weight", pos_weight)

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        pos_weight = self._weights_on(outputs.device, "pos_weight")
        return self._mean_of(losses.logistic_losses(self._title, outputs, targets, pos_weight))


@saveable
class SquaredError(_Loss):
    """``sum((x - t) ** 2) / 2`` per sample, as in SINGA. The shapes must be equal.

    Example:
        >>> outputs, targets = tensor.from_numpy([[1.0, 3.0]]), tensor.zeros((1, 2))
        >>> loss.SquaredError()(outputs, targets).item()  # (1 + 9) / 2
        5.0
    """

    name = "squared_error"

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        squares = tensor.square(losses.differences(self._title, outputs, targets))
        each = tensor.sum(squares, _sample(squares)) if squares.ndim > 1 else squares
        return (tensor.mean(each) if self.reduction == "mean" else each) / 2, ()


@saveable
class MSE(_Loss):
    """The mean squared error, ``mean((x - t) ** 2)`` per sample. The shapes must be equal.

    Args:
        reduction: "mean" for the mean over the batch, or "none" for a value per sample.

    Example:
        >>> outputs, targets = tensor.from_numpy([[1.0, 3.0], [0.0, 2.0]]), tensor.zeros((2, 2))
        >>> loss.MSE(reduction="none")(outputs, targets).tolist()
        [5.0, 2.0]
        >>> loss.MSE()(outputs, targets).item()
        3.5
    """

    name = "mse"

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        return self._mean_of(tensor.square(losses.differences(self._title, outputs, targets)))


@saveable
class L1(_Loss):
    """The mean absolute error, ``mean(abs(x - t))`` per sample. The shapes must be equal.

    Example:
        >>> outputs, targets = tensor.from_numpy([[1.0, -3.0]]), tensor.zeros((1, 2))
        >>> loss.L1()(outputs, targets).item()
        2.0
    """

    name = "l1"

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        return self._mean_of(tensor.abs(losses.differences(self._title, outputs, targets)))


@saveable
class Huber(_Loss):
    """The mean per sample of ``d * d / 2`` for a difference d within `delta`, and of
    ``delta * (abs(d) - delta / 2)`` for one beyond. The shapes must be equal.

    Args:
        delta: Where it turns from quadratic to linear, which limits the pull of an outlier.
        reduction: "mean" for the mean over the batch, or "none" for a value per sample.

    Example:
        >>> outputs, targets = tensor.from_numpy([[0.5], [10.0]]), tensor.zeros((2, 1))
        >>> loss.Huber(reduction="none")(outputs, targets).tolist()
        [0.125, 9.5]
    """

    name = "huber"

    def __init__(self, delta: float = 1.0, *, reduction: _Reduction = "mean") -> None:
        super().__init__(reduction=reduction)
        self.delta = losses.huber_delta(self._title, validate.real(self._title, "delta", delta))

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        differences = losses.differences(self._title, outputs, targets)
        return self._mean_of(table.huber(differences, self.delta))


@saveable
class SmoothL1(_Loss):
    """`Huber` with a `delta` of `beta`, divided by `beta`: its slope is 1 for large differences.

    Example:
        >>> outputs, targets = tensor.from_numpy([[1.0], [10.0]]), tensor.zeros((2, 1))
        >>> loss.SmoothL1(2, reduction="none")(outputs, targets).tolist()
        [0.25, 9.0]
    """

    name = "smooth_l1"

    def __init__(self, beta: float = 1.0, *, reduction: _Reduction = "mean") -> None:
        super().__init__(reduction=reduction)
        self.beta = validate.real(self._title, "beta", beta)

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        return self._mean_of(losses.smooth_distances(self._title, outputs, targets, self.beta))


if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists
    __getattr__ = module_getattr(
        __name__,
        {
            "CrossEntropyLoss": "SoftmaxCrossEntropy",
            "NLLLoss": "NLL",
            "KLDivLoss": "KLDivergence",
            "CTCLoss": "CTC",
            "BCEWithLogitsLoss": "BinaryCrossEntropyWithLogits",
            "BCELoss": "BinaryCrossEntropy",
            "MSELoss MeanSquaredError": "MSE",
            "L1Loss MeanAbsoluteError": "L1",
            "HuberLoss": "Huber",
            "SmoothL1Loss": "SmoothL1",
        },
    )
