"""From a model's outputs to probabilities and classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import loss
from cysinga._model import Model
from cysinga._model.scores import ScoreKind

BY_CLASS = (loss.SoftmaxCrossEntropy, loss.CrossEntropy)  # the losses that take class indices


def sum_to_one(outputs: NDArray[Any]) -> bool:
    sums = outputs.sum(-1, dtype=np.float64)
    return outputs.shape[-1] > 1 and bool((outputs >= 0).all() and (abs(sums - 1) < 1e-3).all())


def kind_of(outputs: NDArray[Any], model: Model) -> ScoreKind:
    """As the model says, or else as the outputs look."""
    if (known := model._score_kind()) is not None:
        return known
    if outputs.shape[-1] == 1:
        return "binary_logits"
    return "probabilities" if sum_to_one(outputs) else "logits"


def probabilities(outputs: NDArray[Any], model: Model) -> NDArray[np.float64]:
    """Along the last axis. A single output is that of the second of two classes."""
    probs, kind = outputs.astype(np.float64), kind_of(outputs, model)
    if kind == "logits":
        probs = np.exp(probs - probs.max(-1, keepdims=True))
        probs /= probs.sum(-1, keepdims=True)
    elif kind == "binary_logits":
        probs = np.exp(-np.logaddexp(0, -probs))
    return np.concatenate([1 - probs, probs], -1) if outputs.shape[-1] == 1 else probs
