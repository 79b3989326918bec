"""What the outputs of a classifier stand for."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from cysinga import loss

# Logits compete in a softmax. Binary logits each take a sigmoid, as several may hold at once.
ScoreKind = Literal["logits", "binary_logits", "probabilities"]
BY_CLASS = (loss.SoftmaxCrossEntropy, loss.CrossEntropy)  # the losses that take class indices


def kind_trained_by(criterion: object) -> ScoreKind | None:
    if isinstance(criterion, loss.SoftmaxCrossEntropy | loss.NLL | loss.KLDivergence | loss.CTC):
        return "logits"
    if isinstance(criterion, loss.BinaryCrossEntropyWithLogits):
        return "binary_logits"
    # The others draw the outputs themselves towards targets of 0 and 1.
    return "probabilities" if isinstance(criterion, loss._Loss) else None


def checked_kind(noted: object) -> ScoreKind | None:
    """None for what a file does not say, or says in words from a later cysinga."""
    return next((kind for kind in get_args(ScoreKind) if kind == noted), None)


def sum_to_one(outputs: NDArray[Any]) -> bool:
    sums = outputs.sum(-1, dtype=np.float64)
    return outputs.shape[-1] > 1 and bool((outputs >= 0).all() and (abs(sums - 1) < 1e-3).all())


def kind_of(outputs: NDArray[Any], model: Any) -> ScoreKind:
    """As the model says, or else as the outputs look."""
    known: ScoreKind | None = model._score_kind()
    if known is not None:
        return known
    if outputs.shape[-1] == 1:
        return "binary_logits"
    return "probabilities" if sum_to_one(outputs) else "logits"


def probabilities(outputs: NDArray[Any], model: Any) -> NDArray[np.float64]:
    """Along the last axis. A single output is that of the second of two classes."""
    probs, kind = outputs.astype(np.float64), kind_of(outputs, model)
    if kind == "logits":
        probs = np.exp(probs - probs.max(-1, keepdims=True))
        probs /= probs.sum(-1, keepdims=True)
    elif kind == "binary_logits":
        probs = np.exp(-np.logaddexp(0, -probs))
    return np.concatenate([1 - probs, probs], -1) if outputs.shape[-1] == 1 else probs
