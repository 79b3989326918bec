"""Regularizers and constraints. The constraint comes first, so it never scales the decay."""

from cysinga import _validate, tensor
from cysinga._config import Configurable, saveable
from cysinga.tensor import Tensor

__all__ = ["L2", "ClipNorm"]


@saveable
class L2(Configurable):
    """One parameter's own weight decay: ``gradient += coefficient * decay_mult * value``."""

    def __init__(self, coefficient: float) -> None:
        self.coefficient = _validate.real("L2", "coefficient", coefficient)


@saveable
class ClipNorm(Configurable):
    """Scales each parameter's gradient down to a Euclidean norm of at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = _validate.real("ClipNorm", "max_norm", max_norm)
        if self.max_norm == 0:
            raise ValueError("ClipNorm: max_norm must be above 0")

    def __call__(self, gradient: Tensor) -> Tensor:
        # The gradients that most need clipping are those whose squares overflow their dtype.
        norm = tensor.norm(gradient.as_type(tensor.float64))
        factor = self.max_norm / tensor.maximum(norm, self.max_norm)
        return gradient * factor.as_type(gradient.dtype)
