"""Describe a saved model: what it takes and gives, its layers, and how its run went."""

import argparse
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cysinga._cli import console, options
from cysinga._cli.folder import RunFolder
from cysinga._cli.saved import Saved, is_onnx, model_file, open_model, run_settings
from cysinga._cli.tasks import Task, task_of
from cysinga._model import fileformat
from cysinga._utils.progress import epoch_line

SUMMARY = "describe a saved model"
_MAX_NAMES = 1000


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    options.add_model_file(parser)


def run(given: argparse.Namespace) -> None:
    path = model_file(given.model)
    if not is_onnx(path):
        with fileformat.opened(str(path)) as contents:
            shapes = {name: entry.shape for name, entry in contents.weights.items()}
            description = contents.description or {}
            names = fileformat.checked_class_names(description.get("class_names"))
        if description.get("architecture") is None:
            size = f"{sum(map(math.prod, shapes.values())):,} numbers in {len(shapes):,} tensors"
            console.say(f"{path}: {size}, with no architecture")
            if names:
                console.say(f"{len(names):,} classes: {console.listed(names, _MAX_NAMES)}")
            console.table((name, console.shape(shape)) for name, shape in shapes.items())
            return
    saved = open_model(given.model)
    task = task_of(saved.expects, saved.shape, saved.classifies)
    console.table([*_facts(saved, task), *_run_facts(path)])
    console.say("")
    if is_onnx(path):  # its summary would have every weight in one row
        parameters = saved.model.named_parameters()
        console.table((name, console.shape(parameter.shape)) for name, parameter in parameters)
        console.say(f"{sum(parameter.size for _, parameter in parameters):,} parameters")
    elif not saved.shape or None in saved.shape:
        saved.model.summary()
    else:
        saved.model.summary((1, *saved.shape), task.modality.dtype)


def _facts(saved: Saved, task: Task) -> Iterator[tuple[str, str]]:
    yield "file", str(saved.path)
    if saved.shape:
        yield "input", f"{task.modality.name} of {console.shape(saved.shape)}"
    yield from task.modality.facts(saved)
    if task.target.lists_classes and (names := saved.model.class_names):
        yield "classes", f"{len(names):,}: {console.listed(names, _MAX_NAMES)}"
    if saved.model._objective is not None:
        yield "loss", type(saved.model._objective.loss).__name__


def _run_facts(path: Path) -> Iterator[tuple[str, str]]:
    history = RunFolder(path.parent).read_history()
    with suppress(ValueError, KeyError, TypeError):  # they may be another program's files
        if history and (settings := run_settings(path)) is not None:
            yield "trained on", str(settings.data)
            yield "last", epoch_line(history[-1], settings.epochs or len(history))
