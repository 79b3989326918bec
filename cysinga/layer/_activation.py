"""Activations and dropout. All but GLU keep the shape of their input."""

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
    """The rectified linear unit, ``y = max(x, 0)``, element by element.

    Example:
        >>> layer.ReLU()(tensor.from_numpy([-2.0, 0.5, 3.0])).tolist()
        [0.0, 0.5, 3.0]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self._floats(x))


@saveable
class ReLU6(Layer):
    """ReLU with a ceiling, ``y = min(max(x, 0), 6)``, element by element.

    Example:
        >>> layer.ReLU6()(tensor.from_numpy([-2.0, 3.0, 8.0])).tolist()
        [0.0, 3.0, 6.0]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu6(self._floats(x))


@saveable
class LeakyReLU(Layer):
    """``y = x if x > 0 else negative_slope * x``, element by element.

    Args:
        negative_slope: The slope below 0, which keeps a gradient flowing there.

    Example:
        >>> layer.LeakyReLU(0.25)(tensor.from_numpy([-2.0, 3.0])).tolist()
        [-0.5, 3.0]
    """

    def __init__(self, negative_slope: float = 0.01, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.negative_slope = validate.real(
            self._title, "negative_slope", negative_slope, low=-math.inf
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self._floats(x), self.negative_slope)


@saveable
class PReLU(LazyLayer):
    """``y = x if x > 0 else weight * x``: LeakyReLU with slopes that are learnt.

    Args:
        num_parameters: 1 for one slope, or the C of (N, C, ...) for one per channel. None takes C
            from the first input.
        init: The value that `weight` starts at.

    Example:
        >>> prelu = layer.PReLU(None)
        >>> prelu(tensor.from_numpy([[-4.0, 2.0, -8.0]])).tolist()
        [[-1.0, 2.0, -2.0]]
        >>> prelu.weight.tolist()
        [0.25, 0.25, 0.25]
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
    """The exponential linear unit, ``y = x if x > 0 else alpha * (exp(x) - 1)``.

    Args:
        alpha: The output tends to ``-alpha`` far below 0.

    Example:
        >>> y = layer.ELU()(tensor.from_numpy([-20.0, -1.0, 2.0]))
        >>> tensor.to_numpy(y).round(3)
        array([-1.   , -0.632,  2.   ])
    """

    def __init__(self, alpha: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.alpha = validate.real(self._title, "alpha", alpha, low=-math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return functional.elu(self._floats(x), self.alpha)


@saveable
class SELU(Layer):
    """Scaled ELU, ``y = 1.0507 * (x if x > 0 else 1.6733 * (exp(x) - 1))``.

    The constants take a standard normal input to an output of mean 0 and variance 1.

    Example:
        >>> y = layer.SELU()(tensor.from_numpy([-1.0, 1.0]))
        >>> tensor.to_numpy(y).round(3)
        array([-1.111,  1.051])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.selu(self._floats(x))


@saveable
class GELU(Layer):
    """The Gaussian error linear unit, ``y = x * P(X < x)`` for a standard normal X.

    Args:
        approximate: "none", or "tanh" for
            ``x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) / 2``.

    Example:
        >>> x = tensor.from_numpy([-1.0, 1.0])
        >>> tensor.to_numpy(layer.GELU()(x)).round(4)
        array([-0.1587,  0.8413])
        >>> tensor.to_numpy(layer.GELU("tanh")(x)).round(4)
        array([-0.1588,  0.8412])
    """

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
    """The sigmoid linear unit, or swish: ``y = x * sigmoid(x)``, element by element.

    Example:
        >>> y = layer.SiLU()(tensor.from_numpy([-1.0, 1.0]))
        >>> tensor.to_numpy(y).round(3)
        array([-0.269,  0.731])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self._floats(x))


@saveable
class Mish(Layer):
    """``y = x * tanh(softplus(x))``, element by element.

    Example:
        >>> y = layer.Mish()(tensor.from_numpy([-1.0, 1.0]))
        >>> tensor.to_numpy(y).round(3)
        array([-0.303,  0.865])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.mish(self._floats(x))


@saveable
class Softplus(Layer):
    """A smooth ReLU, ``y = log(1 + exp(beta * x)) / beta``, which suits a positive output.

    Args:
        beta: The larger it is, the closer the curve is to ReLU's.

    Example:
        >>> x = tensor.from_numpy([-1.0, 0.0, 1.0])
        >>> tensor.to_numpy(layer.Softplus()(x)).round(3)
        array([0.313, 0.693, 1.313])
        >>> tensor.to_numpy(layer.Softplus(beta=10)(x)).round(3)
        array([0.   , 0.069, 1.   ])
    """

    def __init__(self, beta: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.beta = validate.real(self._title, "beta", beta, low=-math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(self._floats(x), self.beta)


@saveable
class Softsign(Layer):
    """``y = x / (1 + abs(x))``, which lies from -1 to 1.

    Example:
        >>> layer.Softsign()(tensor.from_numpy([-1.0, 3.0])).tolist()
        [-0.5, 0.75]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.softsign(self._floats(x))


@saveable
class Hardtanh(Layer):
    """``y = min(max(x, min_val), max_val)``, element by element.

    Example:
        >>> layer.Hardtanh(-1, 2)(tensor.from_numpy([-3.0, 0.5, 3.0])).tolist()
        [-1.0, 0.5, 2.0]
    """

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
    """A sigmoid of straight lines, ``y = min(max(x + 3, 0), 6) / 6``.

    Example:
        >>> y = layer.Hardsigmoid()(tensor.from_numpy([-4.0, 1.5, 4.0]))
        >>> tensor.to_numpy(y).round(3)
        array([0.  , 0.75, 1.  ])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardsigmoid(self._floats(x))


@saveable
class Hardswish(Layer):
    """SiLU with a Hardsigmoid, ``y = x * min(max(x + 3, 0), 6) / 6``.

    Example:
        >>> y = layer.Hardswish()(tensor.from_numpy([-1.5, 1.5, 4.0]))
        >>> tensor.to_numpy(y).round(3)
        array([-0.375,  1.125,  4.   ])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(self._floats(x))


@saveable
class LogSigmoid(Layer):
    """``y = -log(1 + exp(-x))``, which stays finite where ``sigmoid(x)`` would round to 0.

    Example:
        >>> y = layer.LogSigmoid()(tensor.from_numpy([-1000.0, 0.0]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [-1000.0, -0.693]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.logsigmoid(self._floats(x))


@saveable
class Sigmoid(Layer):
    """The logistic function, ``y = 1 / (1 + exp(-x))``, which lies from 0 to 1.

    To train on its output, leave it out and use `loss.BinaryCrossEntropyWithLogits`.

    Example:
        >>> y = layer.Sigmoid()(tensor.from_numpy([-2.0, 0.0, 2.0]))
        >>> tensor.to_numpy(y).round(3)
        array([0.119, 0.5  , 0.881])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.sigmoid(self._floats(x))


@saveable
class Tanh(Layer):
    """The hyperbolic tangent, ``y = tanh(x)``, which lies from -1 to 1.

    Example:
        >>> y = layer.Tanh()(tensor.from_numpy([-1.0, 0.5, 10.0]))
        >>> tensor.to_numpy(y).round(3)
        array([-0.762,  0.462,  1.   ])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.tanh(self._floats(x))


class _AlongAxis(Layer):
    def __init__(self, axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = validate.integer(self._title, "axis", axis, minimum=None)


@saveable
class Softmax(_AlongAxis):
    """``y = exp(x) / sum(exp(x))`` along `axis`: raw scores as probabilities, in the same shape.

    To train on its output, leave it out and use `loss.SoftmaxCrossEntropy`.

    Example:
        >>> y = layer.Softmax()(tensor.from_numpy([[1.0, 2.0, 3.0], [5.0, 5.0, 5.0]]))
        >>> tensor.to_numpy(y).round(3)
        array([[0.09 , 0.245, 0.665],
               [0.333, 0.333, 0.333]])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.softmax(self._floats(x), self.axis)


@saveable
class LogSoftmax(_AlongAxis):
    """``y = x - log(sum(exp(x)))`` along `axis`, which stays finite for large scores.

    Example:
        >>> y = layer.LogSoftmax()(tensor.from_numpy([[1000.0, 1001.0]]))
        >>> tensor.to_numpy(y).round(3)
        array([[-1.313, -0.313]])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.log_softmax(self._floats(x), self.axis)


@saveable
class GLU(Layer):
    """``y = a * sigmoid(b)``, where a and b are the halves of the input along `axis`.

    Example:
        >>> layer.GLU()(tensor.from_numpy([4.0, 6.0, 0.0, 0.0])).tolist()
        [2.0, 3.0]
    """

    def __init__(self, axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = validate.integer(self._title, "axis", axis, minimum=None)

    def forward(self, x: Tensor) -> Tensor:
        return functional.glu(self._floats(x), self.axis)


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.p = validate.real(self._title, "p", p, high=1)


@saveable
class Dropout(_Dropout):
    """In training, zeroes each element with probability `p` and divides the rest by ``1 - p``.

    In evaluation it changes nothing. The elements that it drops follow `cysinga.seed`.

    Example:
        >>> dropout, x = layer.Dropout(0.75), tensor.ones((1000,))
        >>> sorted(set(dropout(x).tolist()))
        [0.0, 4.0]
        >>> set(dropout.eval()(x).tolist())
        {1.0}
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(self._floats(x), self.p, self.training)


@saveable
class Dropout1d(_Dropout):
    """Dropout of whole channels of (N, C, L): each sample loses each with probability `p`.

    Example:
        >>> y = layer.Dropout1d(0.5)(tensor.ones((1, 100, 3)))
        >>> np.unique(tensor.to_numpy(y[0]), axis=0).tolist()  # a channel is dropped or doubled
        [[0.0, 0.0, 0.0], [2.0, 2.0, 2.0]]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout1d(self._floats(x), self.p, self.training)


@saveable
class Dropout2d(_Dropout):
    """Dropout of whole channels of (N, C, H, W): each sample loses each with probability `p`.

    Example:
        >>> y = layer.Dropout2d(0.5)(tensor.ones((1, 100, 4, 4)))
        >>> sorted(set(y[0].sum((1, 2)).tolist()))  # a channel is dropped or doubled
        [0.0, 32.0]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout2d(self._floats(x), self.p, self.training)


@saveable
class Dropout3d(_Dropout):
    """Dropout of whole channels of (N, C, D, H, W): each sample loses each with probability `p`.

    Example:
        >>> y = layer.Dropout3d(0.5)(tensor.ones((1, 100, 2, 2, 2)))
        >>> sorted(set(y[0].sum((1, 2, 3)).tolist()))  # a channel is dropped or doubled
        [0.0, 16.0]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout3d(self._floats(x), self.p, self.training)
