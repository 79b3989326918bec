"""Layers that rearrange their input. They keep its dtype."""

import math
from collections.abc import Sequence
from typing import Any

from cysinga import functional, tensor
from cysinga._io.config import saveable
from cysinga._utils.validate import integer, whole_numbers
from cysinga.layer._base import Layer
from cysinga.tensor import Tensor


@saveable
class Identity(Layer):
    """``y = x``, to stand in for a layer that has been taken out.

    Example:
        >>> net = cs.FeedForwardNet([layer.Linear(4, 16), layer.ReLU(), layer.Linear(16, 2)])
        >>> net[-1] = layer.Identity()  # to get the features that the last layer was given
        >>> net(tensor.ones((1, 4))).shape
        (1, 16)
    """

    def forward(self, x: Any) -> Any:
        return x


def _sample_size(layer: Layer, x: Tensor) -> int:
    layer._require_tensors(x)
    if x.ndim == 0:
        raise ValueError(f"{layer._title}: expected an input of shape (batch, ...), not ()")
    return math.prod(x.shape[1:])


@saveable
class Flatten(Layer):
    """From (batch, ...) to (batch, features), in row-major order: channels vary slowest.

    Example:
        >>> layer.Flatten()(tensor.ones((32, 3, 4, 5))).shape
        (32, 60)
    """

    def forward(self, x: Tensor) -> Tensor:
        size = _sample_size(self, x)
        return tensor.reshape(x, (len(x), size))


@saveable
class Reshape(Layer):
    """From (batch, ...) to ``(batch, *shape)``, in row-major order. One length may be -1.

    Example:
        >>> layer.Reshape((-1, 4, 4))(tensor.ones((32, 48))).shape
        (32, 3, 4, 4)
    """

    def __init__(self, shape: int | Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.shape = whole_numbers(self._title, "shape", shape)
        if [length for length in self.shape if length < 1] not in ([], [-1]):
            raise ValueError(f"{self._title}: lengths must be positive, but for one -1: {shape}")

    def forward(self, x: Tensor) -> Tensor:
        size, known = _sample_size(self, x), abs(math.prod(self.shape))
        shape = [size // known if length == -1 else length for length in self.shape]
        if math.prod(shape) != size:
            raise ValueError(
                f"{self._title}: a sample of shape {x.shape[1:]} cannot become {self.shape}"
            )
        return tensor.reshape(x, (len(x), *shape))


@saveable
class Transpose(Layer):
    """Puts the axes in the given order: ``(0, 2, 1)`` turns (N, L, C) into (N, C, L).

    Example:
        >>> net = cs.FeedForwardNet([layer.Transpose((0, 2, 1)), layer.Conv1d(8, 3)])
        >>> net(tensor.ones((2, 50, 16))).shape  # 50 steps of 16 features, as an Embedding gives
        (2, 8, 48)
    """

    def __init__(self, axes: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axes = whole_numbers(self._title, "axes", axes)
        if sorted(self.axes) != list(range(len(self.axes))):
            raise ValueError(f"{self._title}: axes must name each axis once, from 0 up: {axes}")

    def forward(self, x: Tensor) -> Tensor:
        self._require_tensors(x)
        return tensor.transpose(x, self.axes)


@saveable
class PixelShuffle(Layer):
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r), for an `upscale_factor` r.

    Example:
        >>> layer.PixelShuffle(2)(tensor.ones((8, 12, 5, 5))).shape
        (8, 3, 10, 10)
    """

    def __init__(self, upscale_factor: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.upscale_factor = integer(self._title, "upscale_factor", upscale_factor)

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(x, self.upscale_factor)


@saveable
class PixelUnshuffle(Layer):
    """The inverse of PixelShuffle, from (..., C, H * r, W * r) to (..., C * r * r, H, W).

    Example:
        >>> layer.PixelUnshuffle(2)(tensor.ones((8, 3, 10, 10))).shape
        (8, 12, 5, 5)
    """

    def __init__(self, downscale_factor: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.downscale_factor = integer(self._title, "downscale_factor", downscale_factor)

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_unshuffle(x, self.downscale_factor)
