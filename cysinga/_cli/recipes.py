"""How each kind of net is trained, unless an option says otherwise."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cysinga import layer, opt, tensor, zoo
from cysinga._cli.problem import Problem
from cysinga._cli.tasks.modalities import Images, Modality, Text
from cysinga._model import FeedForwardNet, Model
from cysinga._tabular import model as tabular
from cysinga.data._preprocessing import Preprocessing
from cysinga.opt._optimizer import Rate

_MAX_EPOCH_FACTOR = 10
_SMALL_NET = 1_000_000
_SGD = partial(opt.SGD, momentum=0.9, weight_decay=5e-4)


class Length(NamedTuple):
    """How long a run is."""

    epochs: int
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


def _cosine(lr: float, length: Length, *, warms_up: bool = True) -> Rate:
    return opt.Cosine(lr, steps=length.steps, warmup=length.steps // 20 if warms_up else 0)


def _one_cycle(lr: float, length: Length) -> Rate:
    return opt.OneCycle(lr, steps=length.steps, pct_start=0.2, anneal_strategy="linear")


def _linear(lr: float, length: Length) -> Rate:
    return opt.OneCycle(lr, steps=length.steps, pct_start=0, anneal_strategy="linear")


def _singa_steps(lr: float, length: Length) -> Rate:
    """SINGA divides the rate by ten after 121 and 131 of its 140 epochs."""
    changes = [round(length.epochs * change / 140) for change in (121, 131)]
    return opt.Piecewise([lr, lr / 10, lr / 100], epochs=changes)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A net with its default settings."""

    net: Callable[[Problem], Model]
    takes: tuple[str, ...] = (Images.name,)
    epochs: int
    min_steps: int = 0  # small data get more epochs, to make this many
    batch_size: int
    lr: float
    optimizer: Callable[..., opt.Optimizer] = _SGD
    groups: Callable[[Model], list[dict[str, Any]]] | None = None  # of that optimizer
    schedule: Callable[[float, Length], Rate] = _cosine
    loss: Any = None  # or else the one that suits the targets
    label_smoothing: float = 0.0
    augment: tuple[str, ...] = ()
    alternates_flips: bool = False
    always_augments: bool = False  # and not only the data that it is likely to suit
    preprocessing: Callable[[Problem], Preprocessing] | None = None  # in place of the data's
    length: Callable[[int], tuple[int, int]] | None = None  # epochs and batch size, by the samples

    def epochs_for(self, steps_per_epoch: int) -> int:
        wanted = math.ceil(self.min_steps / steps_per_epoch)
        return min(max(wanted, self.epochs), self.epochs * _MAX_EPOCH_FACTOR)


def _language_model(problem: Problem) -> Model:
    return FeedForwardNet(
        [
            layer.Embedding(problem.outputs, 64),
            layer.LSTM(256, batch_first=True, returns="sequence"),
            layer.Dropout(0.1),
            layer.Linear(problem.outputs),
        ]
    )


def _less_pixel_mean(problem: Problem) -> Preprocessing:
    images = problem.train[0]
    total = sum(
        np.asarray(images[start : start + 1024]).sum(axis=0, dtype=np.float64)
        for start in range(0, len(images), 1024)
    )
    mean = tensor.from_numpy(np.asarray(total)[None] / len(images))
    framed = tensor.to_numpy(problem.preprocessing._framed(mean))[0]
    return problem.preprocessing.replace(mean=framed, scale=None)


def _tabular(problem: Problem) -> Model:
    return tabular.untrained(problem.preprocessing, np.asarray(problem.train[0]), problem.outputs)


def _robustly_scaled(problem: Problem) -> Preprocessing:
    if len(problem.shape) != 1:
        raise ValueError(
            f"tabular is for rows of values, and the samples have shape {problem.shape}; try mlp"
        )
    return tabular.robust_preprocessing(problem.preprocessing, np.asarray(problem.train[0]))


def _sprintnet(problem: Problem) -> Model:
    mirror = "flip" in problem.augment
    return zoo.sprintnet(problem.outputs, in_channels=problem.shape[0], mirror=mirror)


def sprintnet_groups(net: Model) -> list[dict[str, Any]]:
    """The biases and the last layer take Adam's steps, which must be far shorter than Muon's."""
    *hidden, last = (each for each in net.parameters() if each.requires_grad)
    for bias in (each for each in hidden if each.ndim == 1):
        bias.lr_mult, bias.decay_mult = 0.15, 0
    last.lr_mult, last.decay_mult = 0.015, 0
    return [{"params": hidden}, {"params": [last], "orthogonalize": False}]


def _deep(net: Callable[[Problem], Model], lr: float = 0.05) -> Recipe:
    return Recipe(net=net, epochs=30, batch_size=128, lr=lr, augment=("flip", "crop"))


RECIPES = {
    "tabular": Recipe(
        net=_tabular,
        takes=(Modality.name,),
        epochs=1,
        batch_size=1,
        length=tabular.default_length,
        lr=tabular.LR,
        optimizer=partial(opt.AdamW, weight_decay=tabular.WEIGHT_DECAY),
        schedule=lambda lr, _: lr,
        preprocessing=_robustly_scaled,
    ),
    "mlp": Recipe(
        net=lambda problem: zoo.mlp(problem.outputs),
        takes=(Modality.name, Images.name),
        epochs=20,
        min_steps=400,
        batch_size=32,
        lr=2e-3,
        optimizer=partial(opt.AdamW, weight_decay=0.1),
        schedule=partial(_cosine, warms_up=False),
    ),
    "convnet": Recipe(
        net=lambda problem: zoo.convnet(problem.outputs, image_shape=problem.shape),
        epochs=6,
        min_steps=450,
        batch_size=32,
        lr=0.1,
        optimizer=partial(opt.SGD, momentum=0.9, weight_decay=2e-4),
    ),
    "quicknet": Recipe(
        net=lambda problem: zoo.quicknet(problem.outputs, in_channels=problem.shape[0]),
        epochs=10,
        min_steps=450,
        batch_size=128,
        lr=0.2,
        optimizer=partial(_SGD, nesterov=True),
        schedule=_one_cycle,
        label_smoothing=0.1,
        augment=("flip", "crop"),
    ),
    "sprintnet": Recipe(
        net=_sprintnet,
        epochs=9,
        min_steps=450,
        batch_size=512,
        lr=0.2,
        optimizer=partial(
            opt.Muon, momentum=0.6, weight_decay=0.02, ns_steps=3, betas=(0.85, 0.99)
        ),
        groups=sprintnet_groups,
        schedule=_linear,
        label_smoothing=0.2,
        augment=("flip", "crop"),
        alternates_flips=True,
    ),
    "alexnet": Recipe(
        net=lambda problem: zoo.alexnet(problem.outputs, image_shape=problem.shape),
        epochs=140,
        batch_size=100,
        lr=1e-3,
        optimizer=partial(opt.SGD, momentum=0.9, weight_decay=0.004),
        schedule=_singa_steps,
        preprocessing=_less_pixel_mean,
    ),
    "vgg": _deep(lambda problem: zoo.vgg(problem.outputs, image_shape=problem.shape), 0.02),
    "resnet18": _deep(lambda problem: zoo.resnet18(problem.outputs, in_channels=problem.shape[0])),
    "resnet50": _deep(lambda problem: zoo.resnet50(problem.outputs, in_channels=problem.shape[0])),
    "lstm": Recipe(
        net=_language_model,
        takes=(Text.name,),
        epochs=10,
        min_steps=600,
        batch_size=32,
        lr=5e-3,
        optimizer=partial(opt.AdamW, weight_decay=0.05, constraint=opt.ClipGlobalNorm(1.0)),
    ),
}


def fine_tuning(base: Recipe, values: int) -> Recipe:
    """For the same net with this many trained values. Adam's steps suit them whatever their scale.

    A large net has much to forget, and a small one hardly moves at the rate that suits that.
    """
    return Recipe(
        net=base.net,
        epochs=5,
        min_steps=50,
        batch_size=16,
        lr=2e-3 if values < _SMALL_NET else 2e-4,
        optimizer=partial(opt.AdamW, weight_decay=0.01),
        augment=("zoom",),
    )
