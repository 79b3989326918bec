"""Configuration files: a net and how to train it, in TOML or JSON."""

import copy
import dataclasses
import difflib
import inspect
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from cysinga import layer, loss, opt
from cysinga._cli import console
from cysinga._cli.problem import Problem
from cysinga._cli.recipes import RECIPES, Length, Recipe
from cysinga._cli.tasks.modalities import AUGMENTATIONS
from cysinga._io.config import Configurable, decode
from cysinga._model import FeedForwardNet, Model
from cysinga._model.fileformat import naming
from cysinga._utils import validate
from cysinga.data._paths import counted, existing, read_text
from cysinga.opt._optimizer import Rate
from cysinga.opt._schedules import Schedule

ENDINGS = (".toml", ".json")
_KEYS = (
    "layers", "model", "optimizer", "schedule", "loss", "epochs", "batch_size", "lr", "augment",
)  # fmt: skip


def _types(module: Any, base: type) -> dict[str, Any]:
    classes = {name: it for name in module.__all__ if isinstance(it := getattr(module, name), type)}
    return {name: it for name, it in classes.items() if issubclass(it, base) and it is not base}


_LAYERS = _types(layer, layer.Layer) | {"FeedForwardNet": FeedForwardNet}
_OPTIMIZERS = _types(opt, opt.Optimizer)
_SCHEDULES = _types(opt, Schedule) | {"Constant": lambda: None}
_LOSSES = _types(loss, Configurable)
_LONG_KEY = re.compile(r"""(\.[ \t]*([\w-]++|"(\\.|[^"\\])*+"|'[^']*+')[ \t]*){100}""")


def read(path: str) -> dict[str, Any]:
    """The file's content, with every name in it checked."""
    text = read_text(existing(path), None)
    with naming(path):
        if path.lower().endswith(".toml"):
            if _LONG_KEY.search(text):  # tomllib would take the square of its length in memory
                raise ValueError("it has a key of more than 100 parts")
            content = tomllib.loads(text)
        else:
            content = json.loads(text, object_pairs_hook=_without_repeats)
        content = {"layers": content} if isinstance(content, list) else content
        if not isinstance(content, dict):
            raise ValueError("expected an object with the layers and the settings")
        plain: dict[str, Any] = json.loads(json.dumps(content))  # as a resumed run will have it
    configured(path, plain, RECIPES["mlp"])
    return plain


def configured(path: str, content: Mapping[str, Any], base: Recipe) -> Recipe:
    """The `base` with what the file sets."""
    changes: dict[str, Any] = {}
    with naming(path):
        _require_known(content, _KEYS, "setting")
        if ("layers" in content) == ("model" in content):
            raise ValueError("it must have either layers, or the name of a model to start from")
        if "model" in content:
            _require_known([content["model"]], RECIPES, "model")
        else:
            changes["net"] = partial(_net, path, list(_checked_layers(content["layers"])))
        for name in ("epochs", "batch_size"):
            if name in content:
                changes[name] = validate.integer(path, name, content[name])
        if "epochs" in content:
            changes["min_steps"] = 0
        rates = [content["lr"]] if "lr" in content else []
        if "optimizer" in content:
            kind, arguments = _part("optimizer", content["optimizer"], _OPTIMIZERS)
            rates += [arguments.pop("lr")] if "lr" in arguments else []
            with naming("optimizer"):
                changes["optimizer"] = partial(kind, **decode(arguments, dict))
                changes["lr"] = changes["optimizer"]().lr
            changes["groups"] = None
        if "schedule" in content:
            kind, arguments = _part("schedule", content["schedule"], _SCHEDULES)
            with naming("schedule"):
                rates += _rate_in(arguments)
                changes["schedule"] = partial(_schedule, kind, arguments, content.get("epochs"))
                changes["schedule"](1.0, Length(content.get("epochs", 1000), 1000))
        if rates:
            changes["lr"] = validate.real(path, "lr", rates[0], low=1e-30)
            if any(rate != rates[0] for rate in rates):
                raise ValueError(f"it gives different learning rates: {rates}; keep one")
        if "loss" in content:
            kind, arguments = _part("loss", content["loss"], _LOSSES)
            changes["loss"] = kind(**arguments)
        if "augment" in content:
            if not isinstance(content["augment"], list):
                raise ValueError('augment must be a list, such as ["flip", "crop"]')
            _require_known(content["augment"], AUGMENTATIONS, "augmentation")
            changes |= {"augment": tuple(content["augment"]), "always_augments": True}
    return dataclasses.replace(base, **changes)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)


def _require_known(names: Collection[Any], known: Collection[str], noun: str) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            spellings = {each.lower(): each for each in known}
            close = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=0.7)
            hint = f"expected one of {', '.join(known)}"
            hint = f"did you mean {spellings[close[0]]!r}?" if close else hint
            raise ValueError(f"there is no {noun} {name!r}; {hint}")


def _part(role: str, table: Any, types: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class that a table names, and its arguments. A name alone will do."""
    arguments = {"type": table} if isinstance(table, str) else copy.copy(table)
    if not isinstance(arguments, dict) or "type" not in arguments:
        raise ValueError(f"expected the type of the {role} and its arguments, not {table!r}")
    _require_known([name := arguments.pop("type")], types, role)
    parameters = inspect.signature(types[name]).parameters.values()
    known = [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]
    if misplaced := [key for key in arguments if key in _KEYS and key not in known]:
        raise ValueError(f"{misplaced[0]} is not an argument of {name}; move it to the file's top")
    _require_known(arguments, known, f"argument of {name} named")
    return types[name], arguments


def _checked_layers(tables: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    if not isinstance(tables, list) or not tables:
        raise ValueError("layers must be a list of one or more")
    for place, table in enumerate(tables):
        with naming(f"layer {place}"):
            yield _part("layer", table, _LAYERS)


def _net(path: str, layers: list[tuple[Any, dict[str, Any]]], problem: Problem) -> Model:
    """The last Linear layer and an Embedding get their sizes from the data."""
    dense = [place for place, (kind, _) in enumerate(layers) if kind is layer.Linear]
    net = FeedForwardNet()
    for place, (kind, given) in enumerate(layers):
        with naming(f"{path}: layer {place}"):
            arguments = decode(given, dict)
            if dense and place == dense[-1]:
                size = arguments.setdefault("out_features", problem.outputs)
                if size != problem.outputs and place == len(layers) - 1:
                    wanted = counted(problem.outputs, "output")
                    console.say(f"the last layer gets {wanted}, not {size}")
                    arguments["out_features"] = problem.outputs
            elif kind is layer.Embedding and problem.task.modality.has_vocabulary:
                arguments.setdefault("num_embeddings", problem.outputs)
            if "batch_first" in inspect.signature(kind).parameters:
                arguments.setdefault("batch_first", True)
            net.add(kind(**arguments))
    return net


def _rate_in(schedule: dict[str, Any]) -> list[Any]:
    """Take out the rate that a schedule is given, so that --lr can replace it."""
    rates = [schedule.pop(name) for name in ("initial", "max_lr") if name in schedule]
    if "values" in schedule:
        values = schedule["values"]
        if not isinstance(values, list) or not values:
            raise ValueError("values must be a list of learning rates")
        rates.append(validate.real("Piecewise", "the first value", values[0], low=1e-30))
    return rates


def _schedule(
    kind: Callable[..., Rate | None],
    given: Mapping[str, Any],
    planned_epochs: int | None,
    lr: float,
    length: Length,
) -> Rate:
    """Lengths are in epochs, and scale with the run if the file says how long that was to be."""
    if "steps" in given:
        raise ValueError("give its lengths in epochs, as the number of steps depends on the data")
    if kind is _SCHEDULES["Constant"]:
        return lr

    def steps(epochs: Any) -> int:
        scale = length.epochs / (planned_epochs or length.epochs)
        return round(validate.real("schedule", "a length", epochs) * scale * length.steps_per_epoch)

    arguments = dict(given)
    span = arguments.pop("epochs", None)
    if kind is opt.Piecewise:
        if "values" not in given or not isinstance(span, list):
            raise ValueError("Piecewise needs a list of values, and a list of epochs")
        rates = [value * (lr / given["values"][0]) for value in given["values"]]
        return opt.Piecewise(rates, steps=list(map(steps, span)))
    if span is None and kind in (opt.Step, opt.Exponential):
        raise ValueError("give the epochs over which the rate is multiplied by gamma")
    total = length.steps if span is None else max(steps(span), 1)
    if "warmup" in arguments:
        arguments["warmup"] = min(steps(arguments["warmup"]), total - 1)
    schedule = kind(lr, steps=total, **arguments)
    assert schedule is not None
    return schedule
