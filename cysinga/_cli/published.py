"""Starting from a pretrained model, or from one that was fine-tuned from such."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cysinga import zoo
from cysinga._cli import console
from cysinga._cli.problem import Problem
from cysinga._cli.recipes import Recipe, fine_tuning
from cysinga._cli.saved import is_published
from cysinga._cli.settings import Settings
from cysinga._cli.tasks.targets import NextToken
from cysinga._cli.weights import CLASSIFIER_LR_MULT, Weights
from cysinga._model import Model
from cysinga._pretrained.checkpoint import Config
from cysinga.data import Tokenizer
from cysinga.data._paths import counted
from cysinga.data._preprocessing import Preprocessing

_TOKENS_PER_STEP, _CHARACTERS_PER_TOKEN = 2048, 4
_LORA_LR_MULT = 5


def open_weights(settings: Settings) -> Weights:
    name = str(settings.weights)
    if settings.model is None and is_published(name) and not _fits_a_recipe(name):
        return Published(name, zoo.pretrained(name), settings)
    weights = Weights(name, settings.image_size)
    if weights.saved is not None and isinstance(weights.saved.model, zoo.Pretrained):
        return Published(str(weights.path), weights.saved.model, settings)
    if settings.lora:
        raise ValueError(f"{name}: --lora is for a pretrained model, given by its name on the hub")
    return weights


def _fits_a_recipe(folder: str) -> bool:
    """Whether it is one of timm's nets that the zoo has under their own parameter names."""
    with suppress(OSError, ValueError):
        name = Config(Path(folder), "config.json").get("architecture", "")
        return re.fullmatch(r"resnet\d+|vgg\d+(_bn)?", name) is not None
    return False


class Published(Weights):
    def __init__(self, name: str, model: Any, settings: Settings) -> None:
        if settings.model is not None:
            raise ValueError(f"{name}: it brings its own architecture, so leave out MODEL")
        if settings.lora and settings.freeze:
            raise ValueError("--lora trains adapters and --freeze only the classifier; give one")
        if (own := model.preprocessing) is None:
            raise ValueError(f"{name}: it has no tokenizer or image settings to read the data by")
        self.path, self.is_foreign, self.has_architecture = Path(name), False, True
        self._model, self._settings, self._class_names = model, settings, model.class_names
        self._is_replaced, self._shapes = False, {}
        self.size = sum(parameter.size for parameter in model.parameters())
        if (size := settings.image_size) and type(own) is Preprocessing:
            margin = own.resize[0] / own.crop[0] if own.resize and own.crop else 1
            own = own.replace(resize=[math.floor(side * margin) for side in size], crop=size)
        self.preprocessing = own

    @property
    def reading(self) -> Preprocessing | None:
        if isinstance(own := self.preprocessing, Tokenizer):
            return own.replace(columns=None, target=None, target_mean=None, target_scale=None)
        return super().reading

    def recipe(self, base: Recipe, problem: Problem) -> Recipe:
        recipe = fine_tuning(base, self.size)
        if isinstance(self.preprocessing, Tokenizer):
            lr = 1e-4 if self._model.width <= 600 else 4e-5
            size = 4 if isinstance(problem.task.target, NextToken) else self._batch_size(problem)
            recipe = replace(
                recipe, epochs=3, min_steps=150 * (size > 4), batch_size=size, lr=lr, augment=()
            )
        if self._settings.freeze:  # the features are computed once, so epochs cost little
            return replace(recipe, epochs=20, augment=(), lr=max(recipe.lr, 1e-4))
        return replace(recipe, lr=recipe.lr * _LORA_LR_MULT) if self._settings.lora else recipe

    def net(self, problem: Problem, fresh: Any = None) -> Model:
        net, change = self._model, "kept the classifier"
        if isinstance(problem.task.target, NextToken):
            if not isinstance(net, zoo.LanguageModel) or self._settings.freeze:
                raise ValueError(
                    f"{self.path}: plain text trains a language model, and without --freeze; a "
                    "classifier needs a table, or a folder of texts for each class"
                )
            change = "a language model"
        elif not self._has_targets_of(problem):
            change = "added a" if net.head is None else "replaced the"
            change += f" classifier for {counted(problem.outputs, problem.task.target.output_name)}"
            net, self._is_replaced = net._with_new_head(problem.outputs), True
        if self._settings.lora:
            net.add_lora(self._settings.lora)
        console.say(f"weights: {self.path}; {change}")
        found: Model = net
        return found

    def freeze(self, net: Any, *, only_classifier: bool) -> None:
        for part in net.backbone._layers():
            if only_classifier or hasattr(part, "running_mean"):
                part.freeze()
        factor = CLASSIFIER_LR_MULT / (_LORA_LR_MULT if self._settings.lora else 1)
        for parameter in net.head.parameters() if self._is_replaced or only_classifier else ():
            parameter.lr_mult = factor

    def _has_targets_of(self, problem: Problem) -> bool:
        if self._class_names is None or getattr(self._model.backbone, "pooling", True) is None:
            return self._model.has_new_head and super()._has_targets_of(problem)
        return sorted(self._class_names) == sorted(problem.class_names or ())

    def _batch_size(self, problem: Problem) -> int:
        """Smaller for long texts, whose activations would fill the memory."""
        assert isinstance(self.preprocessing, Tokenizer)
        most, texts = self.preprocessing.max_length * _CHARACTERS_PER_TOKEN, problem.train[0]
        tokens = (
            sum(min(len("".join(text)), most) for text in texts)
            / len(texts)
            / _CHARACTERS_PER_TOKEN
        )
        return next((size for size in (32, 16) if size * tokens <= _TOKENS_PER_STEP), 8)
