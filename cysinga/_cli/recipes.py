"""How each net of the zoo is trained."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import opt, zoo
from cysinga._model import Model, Preprocessing

__all__ = ["RECIPES", "Recipe"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A net with its default settings."""

    net: Callable[[int, Any], Model]  # from the number of classes and the shape of an image
    preprocessing: Callable[[NDArray[Any]], Preprocessing]  # from the training images
    schedule: Callable[[float, int], Callable[[int], float]]  # from the first rate and the epochs
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    momentum: float = 0.9


def _subtract_pixel_mean(images: NDArray[Any]) -> Preprocessing:
    return Preprocessing(mean=images.mean(axis=0, dtype=np.float64))


def _standardize_channels(images: NDArray[Any]) -> Preprocessing:
    mean = images.mean(axis=(0, 2, 3), dtype=np.float64)
    # A few images at a time: np.std would hold the whole set in float64.
    squares = np.zeros_like(mean)
    for start in range(0, len(images), 256):
        squares += np.square(images[start : start + 256] - mean[:, None, None]).sum(axis=(0, 2, 3))
    deviation = np.sqrt(squares / images[:, 0].size)
    return Preprocessing(mean=mean, scale=1 / np.where(deviation > 0, deviation, 1))


def _singa_steps(lr: float, epochs: int) -> opt.Piecewise:
    """SINGA divides the rate by ten after 121 and 131 of its 140 epochs."""
    changes = [round(epochs * change / 140) for change in (121, 131)]
    return opt.Piecewise([lr, lr / 10, lr / 100], epochs=changes)


def _cosine(lr: float, epochs: int) -> opt.Cosine:
    return opt.Cosine(lr, epochs=epochs)


RECIPES = {
    "convnet": Recipe(
        net=lambda classes, shape: zoo.convnet(classes).build((1, *shape)),
        preprocessing=_standardize_channels,
        schedule=_cosine,
        epochs=10,
        batch_size=32,
        lr=0.1,
        weight_decay=5e-4,
    ),
    "alexnet": Recipe(
        net=lambda classes, shape: zoo.alexnet(classes, image_shape=shape),
        preprocessing=_subtract_pixel_mean,
        schedule=_singa_steps,
        epochs=140,
        batch_size=100,
        lr=1e-3,
        weight_decay=0.004,
    ),
    "resnet18": Recipe(
        net=lambda classes, shape: zoo.resnet18(classes, in_channels=shape[0]),
        preprocessing=_standardize_channels,
        schedule=_cosine,
        epochs=30,
        batch_size=128,
        lr=0.05,
        weight_decay=5e-4,
    ),
}
