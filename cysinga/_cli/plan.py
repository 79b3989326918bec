"""From a run's settings to a compiled net and its data."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import cysinga
from cysinga import autograd, data, distributed, layer, loss, metric, opt, tensor
from cysinga._cli import configuration, console, options
from cysinga._cli.problem import Problem, count, measures, read_problem
from cysinga._cli.recipes import AUGMENTATIONS, DEFAULTS, RECIPES, Length, Recipe, fine_tuning
from cysinga._cli.saved import warn_of_other_range
from cysinga._cli.scores import BY_CLASS
from cysinga._cli.settings import Settings
from cysinga._cli.weights import Weights
from cysinga._model import FeedForwardNet, Model


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: Settings  # with the defaults filled in
    name: str
    problem: Problem
    net: Model
    description: dict[str, Any]  # for its file, which should not keep the rates of fine-tuning
    epochs: int
    batch_size: int
    source: tuple[Any, ...]  # the first arguments of `fit`


def make_plan(settings: Settings) -> Plan:
    """Read the data, make the net, and say what was chosen."""
    if settings.freeze and not settings.weights:
        raise ValueError("--freeze needs --weights, as it trains only their classifier")
    device = options.open_device(settings.device)
    weights = Weights(settings.weights, settings.image_size) if settings.weights else None
    model = settings.model
    if model is None and weights is not None and not weights.has_architecture:
        model = weights.zoo_name()
    problem = read_problem(settings, weights.reading if weights else None)
    if weights is not None:
        problem = weights.suited(problem)
        weights.warn_if_seen(problem, settings)
        warn_of_other_range(settings.data or "digits", problem.train[0], problem.preprocessing)
    elif model is None:
        model = DEFAULTS[problem.kind]
    if settings.patience and problem.validation is None:
        raise ValueError("--patience needs validation data")
    recipe = _recipe(model, settings, problem, weights)
    if recipe.subtracts_pixel_mean:
        problem = problem.with_preprocessing(mean=_pixel_mean(problem), scale=None)
    augment = _augmentations(settings, recipe, problem)
    console.say(f"data: {problem.describe()}")
    held_out = problem.validation and f"{count(problem.validation)}, {problem.origin}"
    console.say(f"validation: {held_out or 'none'}")

    cysinga.seed(settings.seed or 0)
    name = "fine-tuned" if model is None else Path(model).stem
    if weights is None:
        net = _built(recipe.net(problem), problem, model or name)
    else:
        fresh = None if model is None else lambda: _built(recipe.net(problem), problem, model)
        net = _built(weights.net(problem, fresh), problem, str(weights.path))
    net.class_names = problem.class_names
    net.compile(None, *_measures(net, recipe, problem))
    description = net._description() | {"input_shape": problem.shape}
    if weights is not None:
        weights.choose_what_learns(net, only_classifier=bool(settings.freeze))
    net.to_device(device)

    asked = settings.batch_size or recipe.batch_size
    batch_size = _usable_batch_size(asked, len(problem.train[0]), net)
    steps = math.ceil(len(problem.train[0]) / batch_size)
    length = Length(settings.epochs or recipe.epochs_for(steps), steps)
    lr = settings.lr or recipe.lr
    optimizer, ranks = recipe.optimizer(lr=recipe.schedule(lr, length)), distributed.size()
    shared = opt.DistOpt(optimizer, **settings.compress or {}) if ranks > 1 else optimizer
    net.optimizer = shared
    console.say(f"model: {model or name}, {_size(net)}")
    console.say(
        f"training: {length.epochs} epoch{'s' * (length.epochs > 1)} in batches of {batch_size}, "
        f"{type(optimizer).__name__} at up to {lr:g}"
        + (f", augmented by {', '.join(augment)}" if augment else "")
        + f", on {settings.device or 'cpu'}"
        + (f", shared among {ranks} ranks" if ranks > 1 else "")
    )
    filled = dataclasses.replace(
        settings,
        model=model,
        data=settings.data or "digits",
        epochs=length.epochs,
        lr=lr,
        batch_size=asked,
        seed=settings.seed or 0,
        augment=augment,
        split=problem.checksum(),
    )
    return Plan(
        settings=filled,
        name=name,
        problem=problem,
        net=net,
        description=description,
        epochs=length.epochs,
        batch_size=batch_size,
        source=_source(problem, batch_size, augment),
    )


def _recipe(
    model: str | None, settings: Settings, problem: Problem, weights: Weights | None
) -> Recipe:
    content = settings.configuration
    named = model if content is None else content.get("model")
    if named is not None and named not in RECIPES:
        raise ValueError(f"this version of cysinga has no model {named!r}")
    recipe = RECIPES[named or DEFAULTS[problem.kind]]
    if named is None and problem.kind == "images":  # Adam suits layers of any kind
        recipe = dataclasses.replace(RECIPES["mlp"], epochs=10)
    if weights is not None:
        recipe = fine_tuning(recipe, weights.size)
        if named == "vgg":
            recipe = dataclasses.replace(recipe, net=weights.published_vgg)
    if content is not None:
        recipe = configuration.configured(str(model), content, recipe)
    if problem.kind not in recipe.takes:
        raise ValueError(
            f"{named} is for {' or '.join(recipe.takes)}, and the data are {problem.kind}; "
            f"try {DEFAULTS[problem.kind]}"
        )
    return recipe


def _built(net: Model, problem: Problem, source: str) -> Model:
    """With its preprocessing, and tried on a sample."""
    net.preprocessing = problem.preprocessing
    sample = tensor.zeros((1, *problem.train[0].shape[1:]), dtype=problem.dtype)
    try:
        with net._mode(training=False), autograd.no_grad():
            output = net(sample)
    except (ValueError, TypeError) as error:
        places = "".join(f", {note}" for note in getattr(error, "__notes__", ()))
        raise ValueError(
            f"{source}: it does not fit samples of {console.shape(problem.shape)}: {error}{places}"
        ) from None
    wanted = (1, *(problem.shape if problem.kind == "text" else ()), problem.outputs)
    if (shape := getattr(output, "shape", None)) != wanted:
        found = "several outputs" if shape is None else f"{console.shape(shape[1:])} outputs"
        raise ValueError(
            f"{source}: it gives {found} for a sample, and the data need "
            f"{console.shape(wanted[1:])}; end it with a Linear layer that has no out_features"
            + (", after Flatten" if shape and len(shape) > len(wanted) else "")
        )
    return net


def _measures(net: Model, recipe: Recipe, problem: Problem) -> tuple[Any, list[Any]]:
    is_text, has_classes = problem.kind == "text", problem.class_names is not None
    criterion, metrics = measures(is_text, has_classes, recipe.label_smoothing)
    if recipe.loss is not None:
        criterion = recipe.loss
        if isinstance(criterion, BY_CLASS) != has_classes:
            targets = "classes" if has_classes else "numbers"
            raise ValueError(f"the loss {type(criterion).__name__} does not suit {targets}")
        if is_text:
            criterion.axis = -1
        if isinstance(criterion, loss.BinaryCrossEntropyWithLogits):
            metrics = [metric.BinaryAccuracy()]
    elif has_classes and isinstance(net, FeedForwardNet) and isinstance(net[-1], layer.Softmax):
        criterion = loss.CrossEntropy(axis=criterion.axis)
    return criterion, metrics


def _pixel_mean(problem: Problem) -> Any:
    images = problem.train[0]
    total = sum(
        np.asarray(images[start : start + 1024]).sum(axis=0, dtype=np.float64)
        for start in range(0, len(images), 1024)
    )
    mean = tensor.from_numpy(np.asarray(total)[None] / len(images))
    return tensor.to_numpy(problem.preprocessing._framed(mean))[0]


def _augmentations(settings: Settings, recipe: Recipe, problem: Problem) -> list[str]:
    if settings.augment is not None:
        chosen = settings.augment
    elif recipe.augments_grey:
        chosen = list(recipe.augment)
    else:
        # A number, such as a position or a size, may well change when its image does.
        is_photo = problem.kind == "images" and problem.train[0].shape[1] == 3
        chosen = list(recipe.augment) if is_photo and problem.class_names else []
    if chosen and problem.kind != "images":
        raise ValueError(f"augmentation is for images, and the data are {problem.kind}")
    return [name for name in AUGMENTATIONS if name in chosen]


def _source(problem: Problem, batch_size: int, augment: list[str]) -> tuple[Any, ...]:
    if not augment:
        return problem.train
    side, arguments = min(problem.train[0].shape[2:]), {}
    for name in augment:
        arguments.update(AUGMENTATIONS[name](side))
    return (data.Batches(*problem.train, batch_size, **arguments),)


def _usable_batch_size(asked: int, samples: int, net: Model) -> int:
    """Batch normalization cannot learn from a last batch of one sample."""
    normalizes = any(hasattr(part, "running_mean") and not part.frozen for part in net._layers())
    size = asked
    while normalizes and size < samples and samples % size == 1:
        size += 1
    if size != asked:
        console.say(f"batches of {asked} would leave one sample alone, so they have {size}")
    return size


def _size(net: Model) -> str:
    parameters = net.parameters()
    total = sum(parameter.size for parameter in parameters)
    trained = sum(parameter.size for parameter in parameters if parameter.requires_grad)
    return f"{total:,} parameters" + (f", {trained:,} of them trained" if trained < total else "")
