"""What the outputs of a classifier stand for."""

from typing import Literal, get_args

from cysinga import loss

# Logits compete in a softmax. Binary logits each take a sigmoid, as several may hold at once.
ScoreKind = Literal["logits", "binary_logits", "probabilities"]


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
