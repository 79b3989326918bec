"""Metrics. Each is called as ``metric(outputs, targets)``, and its result stays on the device."""

from cysinga import _validate, tensor
from cysinga._config import Configurable, saveable
from cysinga._ops.classification import top_k_hits
from cysinga.tensor import Tensor

__all__ = ["Accuracy"]


@saveable
class Accuracy(Configurable):
    """The share of samples whose class is among the `top_k` highest of (batch, classes) scores.

    Targets are class indices of shape (batch,), or probabilities of the scores' shape, whose
    largest marks the class. A NaN score is never a correct answer. In reports it is called
    "accuracy", or "top5_accuracy" and so on.
    """

    def __init__(self, top_k: int = 1) -> None:
        self.top_k = _validate.integer("Accuracy", "top_k", top_k)

    @property
    def name(self) -> str:
        return "accuracy" if self.top_k == 1 else f"top{self.top_k}_accuracy"

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise TypeError(
                f"Accuracy: expected two Tensors, not {type(outputs).__name__} and "
                f"{type(targets).__name__}"
            )
        shape = outputs.shape
        if len(shape) != 2 or shape[1] < 2:
            raise ValueError(f"Accuracy: needs scores for two classes or more, not shape {shape}")
        if targets.shape == shape:
            targets = tensor.argmax(targets, axis=1)
        # In float64, the means of batches add up to the count of hits over the whole set.
        return tensor.mean(top_k_hits(outputs, targets, self.top_k).as_type(tensor.float64))
