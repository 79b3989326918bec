"""Losses as functions. None of them broadcasts its targets."""

from typing import Literal

from cysinga._core import Tensor
from cysinga._engine import parallel
from cysinga._engine.op import upcast
from cysinga._ops import table
from cysinga._ops.arguments import Operand, broadcasts_to, require_floats, require_tensor
from cysinga._ops.checks import require_none
from cysinga._ops.classification import (
    CROSS_ENTROPY,
    Rows,
    as_rows,
    log_softmax,
    negative_log_likelihood,
)
from cysinga._ops.copies import as_type
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.reductions import mean, sum
from cysinga._ops.selection import take
from cysinga._ops.views import reshape
from cysinga._utils.validate import real, real_number

Reduction = Literal["mean", "sum", "none"]


def reduced(name: str, losses: Tensor, reduction: Reduction, like: Tensor) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    total = losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)
    return as_type(total, like.dtype)


def weighted_mean(total: Tensor, weight: Tensor) -> Tensor:
    """A batch in which nothing counts gives 0, and no gradient, rather than NaN."""
    result: Tensor = total / where(weight == 0, 1, weight)
    return result if parallel.active is None else parallel.active.rebalanced(result, weight)


def cross_entropies(
    name: str, rows: Rows, weight: Tensor | None, smoothing: float, logarithms: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, and what their sum is divided by for the mean, if not by their number.

    The scores are logits, unless the `logarithms` of the probabilities are given.
    """
    scores, targets, kept, _ = rows
    classes = scores.shape[1]
    if weight is not None:
        if weight.shape != (classes,):
            raise ValueError(
                f"{name}: weight of shape {weight.shape} does not match {classes} classes"
            )
        weight = as_type(weight, scores.dtype)
    if logarithms is None and (smoothing or targets.ndim == 2):
        logarithms = log_softmax(scores)

    if logarithms is not None and targets.ndim == 2:
        require_binary(name, targets, slack=1e-3)  # mixing two targets can round to just over 1
        shares = targets * (1 - smoothing) + smoothing / classes if smoothing else targets
        shares = shares if weight is None else shares * weight
        # A class that is ruled out, with a logit of -inf and no probability, costs nothing.
        logarithms = where((shares == 0) & table.isinf(logarithms), 0, logarithms)
        return -sum(shares * logarithms, 1), None

    if logarithms is None:
        losses = CROSS_ENTROPY(scores, targets)
    else:
        losses = negative_log_likelihood(name, logarithms, targets)
    counts = None if weight is None else take(weight, targets, 0)
    losses = losses if counts is None else losses * counts
    if logarithms is not None and smoothing:
        spread = mean(logarithms if weight is None else logarithms * weight, 1)
        losses = losses * (1 - smoothing) - spread * smoothing
    if kept is not None:
        losses = where(kept, losses, 0)
        counts = as_type(kept, scores.dtype) if counts is None else where(kept, counts, 0)
    return losses, None if counts is None else sum(counts)


def softmax_cross_entropy(
    logits: Tensor,
    labels: Operand,
    *,
    weight: Operand | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    axis: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """``-log(softmax(logits))`` at each sample's class: their mean, their sum, or each of them.

    Args:
        logits: (batch, classes), or with further axes for the positions of a sequence or an image.
        labels: Class indices, in the shape of `logits` less its class axis; or probabilities, in
            the shape of `logits`.
        weight: A factor for each class. With indices, the mean is weighted by it too.
        ignore_index: A label that counts neither in the sum nor in the mean's divisor. If every
            label is this one, the mean is 0.
        label_smoothing: The share of each target that is spread evenly over all classes.
        axis: The axis of the classes. Without it, that is axis 1 or the last, whichever fits the
            shape of `labels`. If both do, it is an error.

    Example:
        >>> logits = tensor.zeros((2, 10))  # no class is preferred, so the loss is log(10)
        >>> round(functional.softmax_cross_entropy(logits, [3, 7]).item(), 3)
        2.303
    """
    name = "softmax_cross_entropy"
    if not 0 <= (smoothing := real_number(name, "label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"{name}: label_smoothing must be from 0 to 1, not {label_smoothing}")
    return _by_class(name, logits, labels, weight, ignore_index, smoothing, axis, reduction)


def nll_loss(
    log_probs: Tensor,
    labels: Operand,
    *,
    weight: Operand | None = None,
    ignore_index: int | None = None,
    axis: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """``-log_probs`` at each sample's class. The arguments are those of `softmax_cross_entropy`.

    Example:
        >>> functional.nll_loss(tensor.from_numpy([[-0.5, -1.0], [-3.0, -0.1]]), [1, 0]).item()
        2.0
    """
    return _by_class("nll_loss", log_probs, labels, weight, ignore_index, 0, axis, reduction)


def _by_class(
    name: str,
    scores: Tensor,
    labels: Operand,
    weight: Operand | None,
    ignore_index: int | None,
    smoothing: float,
    axis: int | None,
    reduction: Reduction,
) -> Tensor:
    require_tensor(name, scores, "scores")
    labels = as_tensor(name, labels, scores.device, scores.dtype)
    is_unbatched = scores.ndim == 1 and labels.ndim == 0
    if is_unbatched:
        scores, labels = scores[None], labels[None]
    rows = as_rows(name, scores, labels, axis, ignore_index)
    factors = None if weight is None else as_tensor(name, weight, scores.device, rows.scores.dtype)
    logarithms = rows.scores if name == "nll_loss" else None
    losses, divisor = cross_entropies(name, rows, factors, smoothing, logarithms)
    if reduction == "mean" and divisor is not None:
        return as_type(weighted_mean(sum(losses), divisor), scores.dtype)
    if is_unbatched or scores.ndim > 2:
        losses = reshape(losses, () if is_unbatched else rows.shape)
    return reduced(name, losses, reduction, scores)


def paired(name: str, outputs: Tensor, targets: Operand) -> tuple[Tensor, Tensor]:
    """Both in the dtype that the outputs are computed in."""
    require_floats(name, outputs=outputs)
    outputs = upcast(outputs)
    targets = as_tensor(name, targets, outputs.device, outputs.dtype)
    if outputs.shape != targets.shape:
        raise ValueError(
            f"{name}: outputs of shape {outputs.shape} do not match targets of shape "
            f"{targets.shape}"
        )
    return outputs, as_type(targets, outputs.dtype)


def differences(name: str, outputs: Tensor, targets: Operand) -> Tensor:
    return table.subtract(*paired(name, outputs, targets))


def require_binary(name: str, targets: Tensor, slack: float = 0.0, role: str = "targets") -> None:
    """Labels of -1 and 1, or masks of 0 and 255, would give a loss that falls without end."""
    require_none(
        table.abs(targets.detach() - 0.5) > 0.5 + slack,
        lambda count: ValueError(f"{name}: {role} must be from 0 to 1, unlike {count} of these"),
    )


def logistic_losses(
    name: str, logits: Tensor, targets: Operand, pos_weight: Operand | None
) -> Tensor:
    logits, targets = paired(name, logits, targets)
    require_binary(name, targets)
    if pos_weight is None or isinstance(pos_weight, int | float):
        factor = 1 if pos_weight is None else real_number(name, "pos_weight", pos_weight)
        return table.logistic_loss(logits, targets, factor)
    factors = as_type(as_tensor(name, pos_weight, logits.device, logits.dtype), logits.dtype)
    sample = logits.shape[1:] or (1,)
    if not broadcasts_to(factors.shape, sample):
        raise ValueError(
            f"{name}: pos_weight of shape {factors.shape} does not fit a sample of logits of shape "
            f"{logits.shape}"
        )
    return table.logistic_loss(logits, targets, factors)


def binary_cross_entropy_with_logits(
    logits: Tensor,
    targets: Operand,
    *,
    pos_weight: Operand | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """``-pos_weight * t * log(sigmoid(x)) - (1 - t) * log(1 - sigmoid(x))``, without overflow.

    `targets` are from 0 to 1, in the shape of `logits`. `pos_weight` is a number, or broadcasts
    against one sample.

    Example:
        >>> logits = tensor.from_numpy([0.0, 100.0])
        >>> round(functional.binary_cross_entropy_with_logits(logits, [1.0, 1.0]).item(), 3)
        0.347
    """
    name = "binary_cross_entropy_with_logits"
    return reduced(name, logistic_losses(name, logits, targets, pos_weight), reduction, logits)


def binary_cross_entropies(name: str, probabilities: Tensor, targets: Operand) -> Tensor:
    probabilities, targets = paired(name, probabilities, targets)
    require_binary(name, probabilities, role="probabilities")
    require_binary(name, targets)
    return table.log_loss(probabilities, targets)


def binary_cross_entropy(
    probabilities: Tensor, targets: Operand, *, reduction: Reduction = "mean"
) -> Tensor:
    """``-t * log(p) - (1 - t) * log(1 - p)``, for two tensors of one shape, from 0 to 1.

    A logarithm is at least -100, as in PyTorch. The form with logits is more exact.

    Example:
        >>> round(functional.binary_cross_entropy(tensor.from_numpy([0.5, 1.0]), [0, 1]).item(), 3)
        0.347
    """
    name = "binary_cross_entropy"
    losses = binary_cross_entropies(name, probabilities, targets)
    return reduced(name, losses, reduction, probabilities)


def divergences(name: str, log_probs: Tensor, targets: Operand, log_target: bool) -> Tensor:
    log_probs, targets = paired(name, log_probs, targets)
    return (table.log_divergence if log_target else table.divergence)(log_probs, targets)


def kl_div(
    log_probs: Tensor,
    targets: Operand,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """``t * (log(t) - log_probs)``, or 0 where t is, for probabilities t of the same shape.

    Args:
        reduction: The Kullback-Leibler divergence of an average sample is "batchmean": the sum,
            divided by the length of axis 0. As in PyTorch, "mean" divides by all the elements.
        log_target: Whether `targets` holds logarithms too.

    Example:
        >>> even = tensor.zeros((1, 2)).log_softmax()
        >>> round(functional.kl_div(even, [[1.0, 0.0]], reduction="batchmean").item(), 3)
        0.693
    """
    terms = divergences("kl_div", log_probs, targets, log_target)
    if reduction == "batchmean":
        return as_type(sum(terms) / (len(terms) if terms.ndim else 1), log_probs.dtype)
    return reduced("kl_div", terms, reduction, log_probs)


def mse_loss(outputs: Tensor, targets: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """``(outputs - targets) ** 2``: the mean of all elements, their sum, or each of them.

    `targets` has the shape of `outputs`.

    Example:
        >>> outputs, targets = tensor.from_numpy([1.0, 5.0]), [2.0, 2.0]
        >>> functional.mse_loss(outputs, targets).item()
        5.0
    """
    squares = table.square(differences("mse_loss", outputs, targets))
    return reduced("mse_loss", squares, reduction, outputs)


def l1_loss(outputs: Tensor, targets: Operand, *, reduction: Reduction = "mean") -> Tensor:
    """``abs(outputs - targets)``: the mean of all elements, their sum, or each of them.

    `targets` has the shape of `outputs`.

    Example:
        >>> outputs, targets = tensor.from_numpy([1.0, 5.0]), [2.0, 2.0]
        >>> functional.l1_loss(outputs, targets, reduction="none").tolist()
        [1.0, 3.0]
    """
    distances = table.abs(differences("l1_loss", outputs, targets))
    return reduced("l1_loss", distances, reduction, outputs)


def huber_delta(name: str, delta: float) -> float:
    if not (number := real_number(name, "delta", delta)) > 0:
        raise ValueError(f"{name}: delta must be above 0, not {delta}")
    return number


def huber_loss(
    outputs: Tensor, targets: Operand, *, delta: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """``d * d / 2`` for a difference d within `delta`; beyond, ``delta * (|d| - delta / 2)``.

    `targets` has the shape of `outputs`. `reduction` is as for `mse_loss`.

    Example:
        >>> outputs, targets = tensor.from_numpy([1.0, 5.0]), [2.0, 2.0]
        >>> functional.huber_loss(outputs, targets, reduction="none").tolist()
        [0.5, 2.5]
    """
    name = "huber_loss"
    losses = table.huber(differences(name, outputs, targets), huber_delta(name, delta))
    return reduced(name, losses, reduction, outputs)


def smooth_distances(name: str, outputs: Tensor, targets: Operand, beta: float) -> Tensor:
    gaps = differences(name, outputs, targets)
    return table.huber(gaps, beta) / beta if real(name, "beta", beta) else table.abs(gaps)


def smooth_l1_loss(
    outputs: Tensor, targets: Operand, *, beta: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """``d * d / (2 * beta)`` for a difference d within `beta`; beyond, ``|d| - beta / 2``.

    `targets` has the shape of `outputs`. `reduction` is as for `mse_loss`.

    Example:
        >>> outputs, targets = tensor.from_numpy([1.0, 5.0]), [2.0, 2.0]
        >>> functional.smooth_l1_loss(outputs, targets, beta=2, reduction="none").tolist()
        [0.25, 2.0]
    """
    losses = smooth_distances("smooth_l1_loss", outputs, targets, beta)
    return reduced("smooth_l1_loss", losses, reduction, outputs)
