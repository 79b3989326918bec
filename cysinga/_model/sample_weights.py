"""Samples that count more or less than others."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._ops.losses import weighted_mean
from cysinga.loss import _Loss
from cysinga.loss._base import Sums
from cysinga.tensor import Tensor

ClassWeight = str | Mapping[Any, float] | Sequence[float] | None


class Weighted(NamedTuple):
    """Targets, with a weight for each sample or position. Batches are cut from both alike."""

    targets: Any
    weights: Any


def checked_weights(caller: str, role: str, given: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    weights = np.asarray(given)
    if weights.dtype.kind not in "biuf" or weights.shape != shape:
        raise ValueError(
            f"{caller}: {role} must be numbers of shape {shape}, not {weights.dtype} of shape "
            f"{weights.shape}"
        )
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError(f"{caller}: {role} must be finite, not negative, and not all zero")
    return weights.astype(np.float64)


def weights_of_classes(
    caller: str, class_weight: ClassWeight, counts: NDArray[Any], names: Sequence[Any] | None
) -> NDArray[np.float64]:
    """One for each of the `counts`. A class that a mapping leaves out has 1."""
    if isinstance(class_weight, str):
        if class_weight != "balanced":
            raise ValueError(
                f"{caller}: class_weight must be 'balanced', a dict or a list, not {class_weight!r}"
            )
        shares = np.where(counts > 0, counts, np.inf) * np.count_nonzero(counts)
        return np.asarray(counts.sum() / shares)
    if isinstance(class_weight, Mapping):
        known = list(range(len(counts)) if names is None else names)
        places = {label: label for label in range(len(counts))} | {
            n: i for i, n in enumerate(known)
        }
        weights = np.ones(len(counts))
        for key, weight in class_weight.items():
            if key not in places:
                raise ValueError(
                    f"{caller}: class_weight names {key!r}, which is not among the classes: "
                    f"{known[:15]}"
                )
            weights[places[key]] = weight
        class_weight = weights.tolist()
    return checked_weights(caller, "class_weight", class_weight, counts.shape)


def weighted(
    y: Any, sample_weight: Any, class_weight: ClassWeight, names: Sequence[str] | None
) -> Any:
    """`y`, with the weights that `fit` is given."""
    if sample_weight is None and class_weight is None:
        return y
    if y is None or isinstance(y, tuple | Mapping):
        raise TypeError(
            "fit: sample_weight and class_weight need y as one array; with batches, give the loss "
            "a weight for each class"
        )
    weights = np.ones(len(y))
    if sample_weight is not None:
        weights = checked_weights("fit", "sample_weight", sample_weight, weights.shape)
    if class_weight is not None:
        labels = np.asarray(y)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if (
            labels.ndim != 1
            or labels.dtype.kind not in "biuf"
            or ((labels < 0) | (labels % 1 != 0)).any()
        ):
            raise ValueError(
                "fit: class_weight needs a class index for each sample; for other targets, give "
                "the loss a weight, or use sample_weight"
            )
        labels = labels.astype(np.int64)
        counts = np.bincount(labels, weights, len(names or ()))
        weights = weights * weights_of_classes("fit", class_weight, counts, names)[labels]
    return Weighted(
        y, with_mean_of_1(checked_weights("fit", "the weights", weights, weights.shape))
    )


def with_mean_of_1(weights: NDArray[Any]) -> NDArray[np.float64]:
    """So that their scale does not change the size of a step."""
    return np.asarray(weights / weights.mean())


def weighted_loss(
    criterion: Any, outputs: Any, targets: Any, weights: Tensor
) -> tuple[Tensor, Sums]:
    """The loss with each sample's part of it multiplied by its weight, and any sums for that."""
    sums: Sums = ()
    if isinstance(criterion, _Loss):
        sums, criterion = criterion._with_sums(outputs.detach(), targets)[1], copy.copy(criterion)
        criterion.reduction = "none"
    each = criterion(outputs, targets)
    if not isinstance(each, Tensor) or each.shape[:1] != weights.shape:
        raise ValueError("fit: with weights, the loss must give a value for each sample")
    each = each * weights.as_type(each.dtype).reshape(-1, *[1] * (each.ndim - 1))
    if not sums:
        return tensor.mean(each), ()
    total = tensor.sum(each)
    return weighted_mean(total, sums[1].as_type(total.dtype)), (total.detach(), sums[1])
