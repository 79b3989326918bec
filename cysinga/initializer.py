"""First values for parameters. An initializer is any callable that fills a tensor in place."""

import math
from collections.abc import Callable

from cysinga._io.config import Configurable, saveable
from cysinga._utils import validate
from cysinga.tensor import Tensor

__all__ = ["MSRA", "Constant", "Gaussian", "Uniform", "Xavier", "get"]


@saveable
class Constant(Configurable):
    """Every element is `value`.

    Example:
        >>> layer.Linear(4, 2, bias_spec={"initializer": initializer.Constant(0.5)}).bias.tolist()
        [0.5, 0.5]
    """

    def __init__(self, value: float = 0.0) -> None:
        self.value = validate.real("Constant", "value", value, low=-math.inf)

    def __call__(self, t: Tensor) -> Tensor:
        return t.set_value(self.value)


@saveable
class Uniform(Configurable):
    """Uniform from `low` to `high`.

    Example:
        >>> values = initializer.Uniform(2, 4)(tensor.zeros((10_000,)))
        >>> round(values.min().item(), 1), round(values.max().item(), 1)
        (2.0, 4.0)
    """

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        self.low = validate.real("Uniform", "low", low, low=-math.inf)
        self.high = validate.real("Uniform", "high", high, low=self.low)

    def __call__(self, t: Tensor) -> Tensor:
        return t.uniform(self.low, self.high)


@saveable
class Gaussian(Configurable):
    """Normal, with this mean and standard deviation.

    Example:
        >>> spec = {"initializer": initializer.Gaussian(0, 0.02)}
        >>> table = layer.Embedding(1000, 64, weight_spec=spec)
        >>> round(table.weight.std().item(), 3)
        0.02
    """

    def __init__(self, mean: float = 0.0, std: float = 1.0) -> None:
        self.mean = validate.real("Gaussian", "mean", mean, low=-math.inf)
        self.std = validate.real("Gaussian", "std", std)

    def __call__(self, t: Tensor) -> Tensor:
        return t.gaussian(self.mean, self.std)


@saveable
class Xavier(Configurable):
    """Uniform within ``sqrt(6 / (fan_in + fan_out))``, for weights of shape (out, in, ...).

    It is Glorot's, and suits layers before a tanh or a sigmoid. A convolution's fans are its
    channels times the size of its kernel.

    Example:
        >>> weight = initializer.Xavier()(tensor.zeros((200, 400)))
        >>> round(weight.max().item(), 3)  # sqrt(6 / 600)
        0.1
    """

    def __call__(self, t: Tensor) -> Tensor:
        bound = math.sqrt(6 / sum(_fans("Xavier", t.shape)))
        return t.uniform(-bound, bound)


@saveable
class MSRA(Configurable):
    """Normal with deviation ``sqrt(2 / fan_in)``, for weights of shape (out, in, ...).

    It is He's, PyTorch's ``kaiming_normal_``, and suits layers before a ReLU.

    Example:
        >>> dense = layer.Linear(200, 500, weight_spec={"initializer": "msra"})
        >>> round(dense.weight.std().item(), 2)  # sqrt(2 / 200)
        0.1
    """

    def __call__(self, t: Tensor) -> Tensor:
        fan_in, _ = _fans("MSRA", t.shape)
        return t.gaussian(0, math.sqrt(2 / fan_in))


_BY_NAME: dict[str, Callable[[], Callable[[Tensor], Tensor]]] = {
    cls.__name__.lower(): cls for cls in (Constant, Uniform, Gaussian, Xavier, MSRA)
}


def get(name: str) -> Callable[[Tensor], Tensor]:
    """The initializer of this name, in any case, with its default settings.

    Example:
        >>> initializer.get("gaussian")
        Gaussian(mean=0.0, std=1.0)
    """
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise ValueError(f"initializer: {name!r} is not one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name.lower()]()


def _fans(owner: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """How many inputs feed one output, and how many outputs one input feeds."""
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"{owner}: needs a weight of shape (out, in, ...), not {shape}")
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window
