"""What spatial operations share. A signal is computed as an image one pixel high."""

import math
from collections.abc import Callable

from cysinga._core import Tensor
from cysinga._engine.op import composite
from cysinga._ops.arguments import Shape
from cysinga._ops.copies import contiguous
from cysinga._ops.selection import take_along
from cysinga._ops.views import SQUEEZE, expand_dims, moveaxis, reshape

LAYOUTS = {
    1: "(batch, channels, length)",
    2: "(batch, channels, height, width)",
    3: "(batch, channels, depth, height, width)",
}


def require_layout(name: str, x: Tensor, axes: int) -> None:
    if x.ndim != 2 + axes or 0 in x.shape[1:]:
        raise ValueError(f"{name}: x must be {LAYOUTS[min(axes, 3)]}, not {x.shape}")


def is_unbatched(x: object, axes: int) -> bool:
    """Whether it is one sample, with no axis for the batch."""
    return isinstance(x, Tensor) and x.ndim == 1 + axes


def separably(
    x: Tensor, on_images: Callable[[Tensor], Tensor], on_signals: Callable[[Tensor], Tensor]
) -> Tensor:
    """Work on each plane of a volume, and then along its depth. Channels-last needs no copy."""
    batch, channels, depth, *plane = x.shape
    images = reshape(moveaxis(x, 1, -1), batch * depth, *plane, channels)
    images = moveaxis(on_images(moveaxis(images, -1, 1)), 1, -1)
    y = on_signals(reshape(images, batch, depth, math.prod(images.shape[1:])).mT).mT
    return moveaxis(reshape(y, *y.shape[:2], *images.shape[1:]), -1, 1)


def as_images(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else expand_dims(x, 2)


def from_images(y: Tensor, axes: int) -> Tensor:
    return y if axes == 2 else SQUEEZE(y, (2,))


def as_pair(lengths: Shape, height: int) -> Shape:
    """A setting for both axes of an image. `height` stands in for the one that a signal lacks."""
    return lengths if len(lengths) == 2 else (height, *lengths)


@composite("take_pixels")
def take_pixels(name: str, x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """``take`` along a spatial axis. The result is channels-last, so that whole pixels move."""
    pixels = contiguous(moveaxis(x, 1, -1))
    return moveaxis(take_along(name, pixels, positions, axis - 1), -1, 1)
