"""Activations and dropout. Each keeps the shape of its input."""

import sys

from cysinga import _validate, functional
from cysinga._config import saveable
from cysinga.layer._base import Layer
from cysinga.tensor import Tensor

__all__ = ["Dropout", "ReLU", "Sigmoid", "Softmax", "Tanh"]


@saveable
class ReLU(Layer):
    """``y = max(x, 0)``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self._floats(x))


@saveable
class Sigmoid(Layer):
    """``y = 1 / (1 + exp(-x))``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.sigmoid(self._floats(x))


@saveable
class Tanh(Layer):
    """``y = tanh(x)``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.tanh(self._floats(x))


@saveable
class Softmax(Layer):
    """``y = exp(x) / sum(exp(x))`` along `axis`."""

    def __init__(self, axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = _validate.integer(self._title, "axis", axis, minimum=-sys.maxsize)

    def forward(self, x: Tensor) -> Tensor:
        return functional.softmax(self._floats(x), self.axis)


@saveable
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and divides the rest by ``1 - p``."""

    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.p = _validate.real(self._title, "p", p, high=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(self._floats(x), self.p, self.training)
