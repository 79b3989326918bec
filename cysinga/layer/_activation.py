"""Activations and dropout. Each keeps the shape of its input."""

import math
from typing import Any, Literal

from cysinga import functional, initializer, tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._base import Layer
from cysinga.layer._lazy import LazyLayer
from cysinga.layer._parameter import Spec
from cysinga.tensor import Tensor


@saveable
class ReLU(Layer):
    """``y = max(x, 0)``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self._floats(x))


@saveable
class ReLU6(Layer):
    """``y = min(max(x, 0), 6)``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu6(self._floats(x))


@saveable
class LeakyReLU(Layer):
    """``y = x if x > 0 else negative_slope * x``"""

    def __init__(self, negative_slope: float = 0.01, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.negative_slope = validate.real(
            self._title, "negative_slope", negative_slope, low=-math.inf
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self._floats(x), self.negative_slope)


@saveable
class PReLU(LazyLayer):
    """LeakyReLU whose slopes are the parameter `weight`, and start at `init`.

    `num_parameters` is 1, or the number of channels; None takes that from the first input.
    """

    _size_name = "num_parameters"
    _has_bias = False
    num_parameters: int | None

    def __init__(
        self,
        num_parameters: int | None = 1,
        init: float = 0.25,
        *,
        weight_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=None, dtype=dtype, name=name)
        self.init = validate.real(self._title, "init", init, low=-math.inf)
        self._materialize(num_parameters)

    def forward(self, x: Tensor) -> Tensor:
        if self.num_parameters == 1:
            return functional.prelu(self._floats(x).as_type(self.dtype), self.weight)
        return functional.prelu(self._input(x, 1, "(batch, channels, ...)"), self.weight)

    def _create(self, size: int, device: Device | None) -> None:
        self.weight = self._parameter("weight", (size,), device, initializer.Constant(self.init))


@saveable
class ELU(Layer):
    """``y = x if x > 0 else alpha * (exp(x) - 1)``"""

    def __init__(self, alpha: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.alpha = validate.real(self._title, "alpha", alpha, low=-math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return functional.elu(self._floats(x), self.alpha)


@saveable
class SELU(Layer):
    """``y = 1.0507 * (x if x > 0 else 1.6733 * (exp(x) - 1))``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.selu(self._floats(x))


@saveable
class GELU(Layer):
    """``y = x * P(X < x)`` for a standard normal X. `approximate` is "none" or "tanh"."""

    def __init__(
        self, approximate: Literal["none", "tanh"] = "none", *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if approximate not in ("none", "tanh"):
            raise ValueError(
                f"{self._title}: approximate must be 'none' or 'tanh', not {approximate!r}"
            )
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(self._floats(x), self.approximate)


@saveable
class SiLU(Layer):
    """``y = x * sigmoid(x)``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self._floats(x))


@saveable
class Mish(Layer):
    """``y = x * tanh(softplus(x))``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.mish(self._floats(x))


@saveable
class Softplus(Layer):
    """``y = log(1 + exp(beta * x)) / beta``"""

    def __init__(self, beta: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.beta = validate.real(self._title, "beta", beta, low=-math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(self._floats(x), self.beta)


@saveable
class Softsign(Layer):
    """``y = x / (1 + abs(x))``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.softsign(self._floats(x))


@saveable
class Hardtanh(Layer):
    """``y = min(max(x, min_val), max_val)``"""

    def __init__(
        self, min_val: float = -1.0, max_val: float = 1.0, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.min_val = validate.real(self._title, "min_val", min_val, low=-math.inf)
        self.max_val = validate.real(self._title, "max_val", max_val, low=self.min_val)

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardtanh(self._floats(x), self.min_val, self.max_val)


@saveable
class Hardsigmoid(Layer):
    """``y = min(max(x + 3, 0), 6) / 6``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardsigmoid(self._floats(x))


@saveable
class Hardswish(Layer):
    """``y = x * min(max(x + 3, 0), 6) / 6``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(self._floats(x))


@saveable
class LogSigmoid(Layer):
    """``y = -log(1 + exp(-x))``"""

    def forward(self, x: Tensor) -> Tensor:
        return functional.logsigmoid(self._floats(x))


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


class _AlongAxis(Layer):
    def __init__(self, axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = validate.integer(self._title, "axis", axis, minimum=None)


@saveable
class Softmax(_AlongAxis):
    """``y = exp(x) / sum(exp(x))`` along `axis`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.softmax(self._floats(x), self.axis)


@saveable
class LogSoftmax(_AlongAxis):
    """``y = x - log(sum(exp(x)))`` along `axis`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.log_softmax(self._floats(x), self.axis)


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.p = validate.real(self._title, "p", p, high=1)


@saveable
class Dropout(_Dropout):
    """In training, zeroes each element with probability `p` and divides the rest by ``1 - p``."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(self._floats(x), self.p, self.training)


@saveable
class Dropout1d(_Dropout):
    """Dropout of whole channels of (N, C, L)."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout1d(self._floats(x), self.p, self.training)


@saveable
class Dropout2d(_Dropout):
    """Dropout of whole channels of (N, C, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout2d(self._floats(x), self.p, self.training)
