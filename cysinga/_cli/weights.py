"""Starting from trained weights: which net they fit, what it expects, and its classifier."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, cast

from cysinga import layer, zoo
from cysinga._cli import console
from cysinga._cli.problem import Problem
from cysinga._cli.recipes import Recipe, fine_tuning
from cysinga._cli.saved import is_onnx, is_published, model_file, open_model, run_settings
from cysinga._cli.settings import Settings
from cysinga._io.config import decode
from cysinga._io.state import under_prefix
from cysinga._model import FeedForwardNet, Model, fileformat
from cysinga._pretrained.checkpoint import Config
from cysinga._pretrained.preprocessing import of_timm
from cysinga.data._paths import counted, warn
from cysinga.data._preprocessing import Preprocessing, inputs_for
from cysinga.layer._tree import walk

_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+")  # DataParallel, Lightning, torch.compile
CLASSIFIER_LR_MULT = 30


class Weights:
    """The file given as --weights.

    Attributes:
        is_foreign: Whether another library wrote it. It is then taken to be trained on ImageNet.
        preprocessing: What the weights expect of their inputs.
    """

    def __init__(self, name: str, image_size: list[int] | None) -> None:
        self._name, self.path = name, model_file(name)
        if is_onnx(self.path):
            raise ValueError(
                f"{name}: --weights takes safetensors; to train an ONNX model, use "
                "cysinga.onnx.load in Python"
            )
        with fileformat.opened(str(self.path)) as contents:
            self._shapes = {key: entry.shape for key, entry in _unwrapped(contents).items()}
            description = contents.description or {}
            self.is_foreign = contents.description is None
            self.has_architecture = description.get("architecture") is not None
            self._class_names = fileformat.checked_class_names(description.get("class_names"))
            config = description.get("preprocessing")
            self.preprocessing = None if config is None else decode(config, Preprocessing)
        self.size = sum(map(math.prod, self._shapes.values()))
        self._is_replaced = False
        self.saved = open_model(name) if self.has_architecture else None
        if self.saved is not None:
            if self.saved.model._expects is not self.saved.model.preprocessing:
                raise ValueError(
                    f"{name}: its preprocessing is inside its ONNX graph; use fit in Python"
                )
            self.preprocessing = self.saved.expects
        elif self.is_foreign:
            self.preprocessing = _published_preprocessing(self.path, image_size)
        own = self.preprocessing or Preprocessing()
        if image_size and not self.is_foreign and type(own) is Preprocessing:
            self.preprocessing = own.replace(resize=tuple(image_size), crop=tuple(image_size))

    @property
    def reading(self) -> Preprocessing | None:
        """The preprocessing to read files by. It leaves the data to say what their targets are."""
        if type(self.preprocessing) is not Preprocessing:
            return self.preprocessing
        return self.preprocessing.replace(target_mean=None, target_scale=None)

    def recipe(self, base: Recipe, problem: Problem) -> Recipe:
        return fine_tuning(base, self.size)

    def zoo_name(self) -> str:
        """The net that has these parameter names."""
        if self.resnet_kind is not None:
            return self.resnet_kind
        if "features.0.weight" in self._shapes:
            return "vgg"
        raise ValueError(f"{self.path}: it does not say which net its weights are for; give MODEL")

    def published_vgg(self, problem: Problem) -> Model:
        """Of the depth, and with or without batch normalization, as the weights are."""
        depth = 3 + sum(len(shape) == 4 for shape in self._shapes.values())
        normalizes = any(name.endswith("running_mean") for name in self._shapes)
        is_pooled = self._shapes.get("classifier.0.weight", ())[1:] == (512 * 7 * 7,)
        shape = (problem.shape[0], 224, 224) if is_pooled else problem.shape
        net = zoo.vgg(problem.outputs, depth=depth, batch_norm=normalizes, image_shape=shape)
        if is_pooled and {math.ceil(side / 32) for side in problem.shape[1:]} != {7}:
            cast(FeedForwardNet, net[0]).add(layer.AdaptiveAvgPool2d(7))  # as torchvision's does
        return net

    @property
    def resnet_kind(self) -> str | None:
        """The recipe whose ResNet has the same kind of block as the weights."""
        if "layer4.0.conv1.weight" not in self._shapes:
            return None
        return "resnet50" if "layer4.0.conv3.weight" in self._shapes else "resnet18"

    def published_resnet(self, problem: Problem) -> Model:
        """Of the depth that the weights have."""
        is_basic = self.resnet_kind == "resnet18"
        block, width = (zoo._basic_block, 64) if is_basic else (zoo._bottleneck, 256)
        return zoo._resnet(block, self._blocks(), width, problem.shape[0], problem.outputs)

    def title_of(self, model: str) -> str:
        """The recipe's name, unless the weights make a deeper net of it."""
        if model != self.resnet_kind:
            return model
        return f"resnet{2 + sum(self._blocks()) * (2 if model == 'resnet18' else 3)}"

    def _blocks(self) -> list[int]:
        firsts = [name for name in self._shapes if name.endswith(".conv1.weight")]
        return [sum(name.startswith(f"layer{n}.") for name in firsts) for n in range(1, 5)]

    def adapted(self, problem: Problem) -> Problem:
        """The problem with the weights' preprocessing, and their order of the same classes."""
        trained, new = self.preprocessing or Preprocessing(), problem.preprocessing
        modality, target = problem.task
        if self.is_foreign and not modality.takes_imagenet_weights:
            raise ValueError(
                f"{self.path}: it does not say how its inputs are prepared, which is known only "
                "for images; use cysinga.load(path, into=model) in Python"
            )
        if type(trained) is not type(new):
            raise ValueError(
                f"{self.path}: it takes {inputs_for(trained)}, and the data are {modality.name}"
            )
        is_same, names = self._has_targets_of(problem), self._class_names
        changes = modality.fine_tuning_arguments(trained, new, problem.train[0])
        changes |= target.scaling(trained, problem.train[1], is_same)
        problem = problem._replace(preprocessing=trained.replace(**changes))
        is_reordered = is_same and problem.class_names != names
        return problem.relabelled(names) if names and is_reordered else problem

    def warn_if_seen(self, problem: Problem, settings: Settings) -> None:
        """Another split of the same data holds out samples that the weights have learnt."""
        earlier = None
        with suppress(ValueError):
            earlier = run_settings(self.path)
        if earlier is None or earlier.data != settings.data or not problem.is_split_off:
            return
        if earlier.seed != settings.seed or earlier.split not in (None, problem.checksum()):
            warn(
                "the weights were trained on another split of these data, so validation may "
                f"flatter them; keep their run's --seed {earlier.seed} and --validation, or give "
                "other data as --validation"
            )

    def net(self, problem: Problem, fresh: Callable[[], Model] | None) -> Model:
        """The trained net. It has the file's own architecture, unless a `fresh` one is given."""
        if fresh is None:
            assert self.saved is not None
            net = self.saved.model
            net.class_names = None
        else:
            net = fresh()
        name, head = _classifier_of(net)
        stored = self._shapes.get(f"{name}.weight")
        keeps = (stored or ())[:1] == (problem.outputs,) and self._has_targets_of(problem)
        if not keeps:
            head = layer.Linear(head.in_features, problem.outputs, dtype=head.dtype)
            *above, key = name.split(".")
            setattr(reduce(getattr, above, net), key, head)
            self._is_replaced = True
        with fileformat.opened(str(self.path)) as contents:
            state = _unwrapped(contents)
            if not keeps:
                state.pop(f"{name}.bias", None)
                state |= {f"{name}.{key}": value for key, value in head.state_dict().items()}
            try:
                net.load_state_dict(state)
            except ValueError:
                if fresh is None or not (self.has_architecture or is_published(self._name)):
                    raise
                raise ValueError("it has another architecture than MODEL; leave that out") from None
        change = "added a classifier"
        if stored:
            change = f"replaced the classifier, which had {stored[0]:,} other outputs,"
        change += f" for {counted(problem.outputs, problem.task.target.output_name)}"
        whose = "its config.json's" if _published_config(self.path) else "ImageNet's"
        inputs = f", with {whose} preprocessing" if self.is_foreign else ""
        console.say(f"weights: {self.path}{inputs}; {'kept the classifier' if keeps else change}")
        return net

    def freeze(self, net: Model, *, only_classifier: bool) -> None:
        """Batch normalization stays as it is, since a few small batches would only spoil it."""
        for part in net._layers():
            if only_classifier or hasattr(part, "running_mean"):
                part.freeze()
        classifier = _classifier_of(net)[1]
        classifier.unfreeze()
        for parameter in classifier.parameters() if self._is_replaced or only_classifier else ():
            parameter.lr_mult = CLASSIFIER_LR_MULT

    def _has_targets_of(self, problem: Problem) -> bool:
        """Whether nothing in the file says that its outputs mean something else."""
        trained = self.preprocessing or Preprocessing()
        if getattr(trained, "target", None) != getattr(problem.preprocessing, "target", None):
            return False
        if problem.class_names is None:
            scale = trained.target_scale
            fits = scale is not None and scale.size == problem.outputs
            return self._class_names is None and fits
        if self._class_names is None:
            return not trained._scales_targets
        return sorted(self._class_names) == sorted(problem.class_names)


def _unwrapped(contents: fileformat.Contents) -> dict[str, Any]:
    """Another library's weights may all have the prefix of a wrapper."""
    prefixes = {name.removesuffix(_WRAPPERS.sub("", name)) for name in contents.weights}
    is_wrapped = contents.description is None and len(prefixes) == 1
    return under_prefix(prefixes.pop() if is_wrapped else "", contents.weights)


def _published_config(weights: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # it is not timm's
        return dict(Config(weights.parent, "config.json").get("pretrained_cfg", {}))
    return {}


def _published_preprocessing(weights: Path, image_size: list[int] | None) -> Preprocessing:
    with fileformat.naming(str(source := weights.with_name("config.json"))):
        return of_timm(_published_config(weights), source, image_size)


def _classifier_of(net: Model) -> tuple[str, layer.Linear]:
    """The last dense layer, and its dotted name."""
    dense = [(name, part) for name, part in walk(net) if isinstance(part, layer.Linear)]
    if not dense:
        raise ValueError("fine-tuning needs a net that ends in a Linear layer")
    return dense[-1]
