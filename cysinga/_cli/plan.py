"""From a run's settings to a compiled net and its data."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cysinga import autograd, data, distributed, layer, opt, tensor
from cysinga._cli import configuration, console, options
from cysinga._cli.problem import Problem, count, read_problem
from cysinga._cli.published import Published, open_weights
from cysinga._cli.recipes import RECIPES, Length, Recipe
from cysinga._cli.settings import Settings
from cysinga._cli.tasks.modalities import AUGMENTATIONS
from cysinga._cli.tasks.targets import Target
from cysinga._cli.weights import Weights
from cysinga._io.config import decode, encode
from cysinga._model import FeedForwardNet, Model
from cysinga._model.sample_weights import weights_of_classes
from cysinga._model.scores import BY_CLASS
from cysinga._ops import random
from cysinga._utils import system
from cysinga.data._column_kinds import FreeTextError
from cysinga.data._paths import counted
from cysinga.data._preprocessing import Preprocessing, warn_of_other_range

_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Plan(NamedTuple):
    settings: Settings  # with the defaults filled in
    name: str
    problem: Problem
    net: Model
    description: dict[str, Any]  # for its file, which should not keep the rates of fine-tuning
    epochs: int
    batch_size: int
    source: tuple[Any, ...]  # the first arguments of `fit`


def make_plan(settings: Settings, resumed: dict[str, Any] | None = None) -> Plan:
    """Read the data, make the net, and say what was chosen.

    Args:
        resumed: The preprocessing in the run's checkpoint, if it has one.
    """
    if settings.freeze and not settings.weights:
        raise ValueError("--freeze needs --weights, as it trains only their classifier")
    if settings.lora and not settings.weights:
        raise ValueError("--lora needs --weights, a pretrained model to adapt")
    dataset, seed = settings.data or "digits", settings.seed or 0
    settings = replace(settings, data=dataset, seed=seed, precision=settings.precision or "highest")
    device = options.open_device(settings)
    weights = open_weights(settings) if settings.weights else None
    model = settings.model
    if model is None and weights is not None and not weights.has_architecture:
        model = weights.zoo_name()
    try:
        problem = read_problem(settings, weights.reading if weights else None)
    except FreeTextError as error:
        error.add_note(f"to learn from the text, run: {_command_for_text(settings)}")
        raise
    if weights is not None:
        problem = weights.adapted(problem)
        weights.warn_if_seen(problem, settings)
        warn_of_other_range(dataset, problem.train[0], problem.preprocessing)
    elif model is None:
        model = problem.task.modality.recipe
    if settings.patience and problem.validation is None:
        raise ValueError("--patience needs validation data")
    recipe = _recipe(model, settings, problem, weights)
    if recipe.preprocessing is not None:
        problem = problem._replace(preprocessing=recipe.preprocessing(problem))
    if resumed is not None and resumed != encode(problem.preprocessing):
        # Another release may have read the files by other rules. Other data are noticed by fit.
        trained = decode(resumed, Preprocessing)
        problem = read_problem(settings, trained)
        problem = problem if weights is None else weights.adapted(problem)
        problem = problem._replace(preprocessing=trained)
    (modality, target), (x, y) = problem.task, problem.train
    # A number, such as a position or a size, may well change when its image does.
    augments = recipe.always_augments or (problem.class_names and modality.augments_by_default(x))
    chosen = (recipe.augment if augments else ()) if settings.augment is None else settings.augment
    augment = [name for name in AUGMENTATIONS if name in chosen]
    problem = problem._replace(augment=tuple(augment))
    augmentation = modality.augmentation(augment, x) if chosen else {}
    if recipe.alternates_flips and "flip" in augment:
        augmentation["flip"] = "alternating"
    console.say(f"data: {problem.describe()}")
    for note in modality.notes(x, problem.preprocessing):
        console.say(note)
    validation = problem.validation and f"{count(problem.validation)}, {problem.origin}"
    console.say(f"validation: {validation or 'none'}")

    random.seed(seed)
    name = "fine-tuned" if model is None else Path(model).stem
    if weights is None:
        net = _built(recipe.net(problem), problem, model or name)
    else:
        fresh = None if model is None else lambda: _built(recipe.net(problem), problem, model)
        net = _built(weights.net(problem, fresh), problem, str(weights.path))
    net.class_names = problem.class_names
    criterion = _loss(net, recipe, target)
    if settings.class_weight is not None:
        criterion.weight = _class_weights(settings.class_weight, problem, criterion)
    net.compile(
        None, criterion, target.metrics(criterion), mixed_precision=settings.mixed_precision
    )
    description = net._description() | {"input_shape": problem.shape}
    if weights is not None:
        weights.freeze(net, only_classifier=bool(settings.freeze))
    net.to_device(device)

    asked = settings.batch_size or recipe.batch_size
    batch_size = _usable_batch_size(asked, len(x), net)
    steps = math.ceil(len(x) / batch_size)
    length = Length(settings.epochs or recipe.epochs_for(steps), steps)
    lr = settings.lr or recipe.lr
    groups, ranks = recipe.groups(net) if recipe.groups else None, distributed.size()
    optimizer = recipe.optimizer(groups, lr=recipe.schedule(lr, length))
    net.optimizer = opt.DistOpt(optimizer, **settings.compress or {}) if ranks > 1 else optimizer
    title = model or name
    console.say(f"model: {weights.title_of(title) if weights else title}, {_size(net)}")
    console.say(
        f"training: {counted(length.epochs, 'epoch')} in batches of {batch_size}, "
        f"{type(optimizer).__name__} at up to {lr:g}"
        + (f", augmented by {', '.join(augment)}" if augment else "")
        + f", on {settings.device or 'cpu'}"
        + (f" at {settings.precision} precision" if settings.precision != "highest" else "")
        + (f", with activations in {settings.mixed_precision}" if settings.mixed_precision else "")
        + (f", shared among {ranks} ranks" if ranks > 1 else "")
    )
    settings = replace(
        settings,
        model=model,
        epochs=length.epochs,
        lr=lr,
        batch_size=asked,
        augment=augment,
        split=problem.checksum(),
    )
    source = (data.Batches(x, y, batch_size, **augmentation),) if augment else (x, y)
    return Plan(settings, name, problem, net, description, length.epochs, batch_size, source)


def _command_for_text(settings: Settings) -> str:
    words = ["cysinga", "train", "--weights", _TEXT_ENCODER, "--data", str(settings.data)]
    for name, value in options.reading(settings).items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name}", str(each)] * (name != "categorical")
    return system.command_line(words)


def _recipe(
    model: str | None, settings: Settings, problem: Problem, weights: Weights | None
) -> Recipe:
    content = settings.configuration
    named = model if content is None else content.get("model")
    if named is not None and named not in RECIPES:
        raise ValueError(f"this version of cysinga has no model {named!r}")
    modality = problem.task.modality
    base, changes = modality.recipe_for_layers if named is None else (named, {})
    recipe = replace(RECIPES[base], **changes)
    if recipe.length is not None:
        epochs, batch_size = recipe.length(len(problem.train[0]))
        recipe = replace(recipe, epochs=epochs, batch_size=batch_size)
    if weights is not None:
        recipe = weights.recipe(recipe, problem)
        if named == "vgg":
            recipe = replace(recipe, net=weights.published_vgg)
        elif named is not None and named == weights.resnet_kind:
            recipe = replace(recipe, net=weights.published_resnet)
    if content is not None:
        recipe = configuration.configured(str(model), content, recipe)
    if modality.name not in (takes := RECIPES[base].takes) and not isinstance(weights, Published):
        raise ValueError(
            f"{named} is for {' or '.join(takes)}, and the data are {modality.name}; "
            f"try {modality.recipe}"
        )
    return recipe


def _built(net: Model, problem: Problem, source: str) -> Model:
    """With its preprocessing, and tried on a sample."""
    net.preprocessing = problem.preprocessing
    if isinstance(net.preprocessing, data.Tokenizer):
        return net
    sample = tensor.zeros((1, *problem.train[0].shape[1:]), dtype=problem.task.modality.dtype)
    try:
        with net._mode(training=False), autograd.no_grad():
            output = net(sample)
    except (ValueError, TypeError) as error:
        places = "".join(f", {note}" for note in getattr(error, "__notes__", ()))
        raise ValueError(
            f"{source}: it does not fit samples of {console.shape(problem.shape)}: {error}{places}"
        ) from None
    wanted = (1, *problem.task.target.output_shape(problem.shape, problem.outputs))
    if (shape := getattr(output, "shape", None)) != wanted:
        found = "several outputs" if shape is None else f"{console.shape(shape[1:])} outputs"
        raise ValueError(
            f"{source}: it gives {found} for a sample, and the data need "
            f"{console.shape(wanted[1:])}; end it with a Linear layer that has no out_features"
            + (", after Flatten" if shape and len(shape) > len(wanted) else "")
        )
    return net


def _loss(net: Model, recipe: Recipe, target: Target) -> Any:
    if recipe.loss is not None:
        return target.checked_loss(recipe.loss)
    after_softmax = isinstance(net, FeedForwardNet) and isinstance(net[-1], layer.Softmax)
    return target.default_loss(recipe.label_smoothing, after_softmax=after_softmax)


def _class_weights(given: str | dict[str, float], problem: Problem, criterion: Any) -> list[float]:
    if not (problem.class_names and isinstance(criterion, BY_CLASS)):
        raise ValueError("--class-weight is for classes, with a cross-entropy as the loss")
    counts = np.bincount(np.ravel(problem.train[1]), problem.sample_weight, problem.outputs)
    return list(weights_of_classes("--class-weight", given, counts, problem.class_names).tolist())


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
