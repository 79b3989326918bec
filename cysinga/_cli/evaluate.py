"""Measure a saved model on labelled data: on their test part if they have one, or else on all."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import loss, metric
from cysinga._cli import console, options
from cysinga._cli.problem import count, read_dataset, read_problem
from cysinga._cli.saved import Saved, for_files, open_model, run_settings
from cysinga._cli.tasks import task_of
from cysinga._cli.tasks.targets import Answers, show_report
from cysinga._model.report import Report
from cysinga._model.scores import BY_CLASS, kind_of, sum_to_one
from cysinga.data._dataset import Part
from cysinga.data._preprocessing import warn_of_other_range

SUMMARY = "measure a saved model on labelled data"


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    add = parser.add_argument
    options.add_model_file(parser)
    add("--data", metavar="PATH", help="as for train (default: what the model's run held out)")
    add("--json", action="store_true", help="print one JSON object")
    add("--batch-size", type=options.integer(1), default=64, metavar="N", help="samples at a time")
    options.add_device(parser)
    options.add_reading(parser, targets=True)


def run(given: argparse.Namespace) -> None:
    saved = for_files(open_model(given.model))
    model = saved.model.to_device(options.open_device(given))
    if given.data is None:
        for name in options.reading(given):
            raise ValueError(f"--{name} needs --data, as the run's own are read as they were")
        part, origin, has_classes = _data_of_run(saved)
    else:
        names = model.class_names
        expected = {"preprocessing": saved.expects, "class_names": names}
        dataset = read_dataset(given.data, **expected, **options.reading(given))
        part, has_classes = dataset.test or dataset.train, dataset.class_names is not None
        origin = f"{'all' if dataset.test is None else 'the test part'} of {given.data}"
        warn_of_other_range(given.data, part[0], saved.expects)
    results = model.evaluate(*_prepared(saved, part, has_classes), batch_size=given.batch_size)
    report = task_of(saved.expects, saved.shape, has_classes).target.report(Answers(model, part))
    if given.json:
        more = {name: it for name, it in _flattened(report) if name not in results}
        finite = {name: it if np.isfinite(it) else None for name, it in (results | more).items()}
        console.say(json.dumps({"samples": len(part[0]), **finite}))
    else:
        console.say(f"{count(part)}: {origin}")
        console.table([(name, console.number(value)) for name, value in results.items()], [1])
    if report:
        show_report(report, warns_only=given.json)


def _flattened(report: Report | None) -> Iterator[tuple[str, float]]:
    """Programs that read the object take each of its values for a number."""
    if report is not None:
        yield from report.scores.items()
        yield from ((f"baseline_{name}", value) for name, value in report.baseline.items())
        for label, scores in report.classes.items():
            yield from ((f"{name}/{label}", value) for name, value in scores.items())


def _data_of_run(saved: Saved) -> tuple[Part, str, bool]:
    settings = run_settings(saved.path)
    if settings is None:
        raise ValueError(f"{saved.path}: it is not the model.safetensors of a run, so give --data")
    problem, names = read_problem(settings, saved.expects), saved.model.class_names
    changed = f"{settings.data}: it has changed since the run, so give other data as --data"
    if sorted(names or ()) != sorted(problem.class_names or ()):
        raise ValueError(changed)
    problem = problem.relabelled(names) if names else problem
    if problem.test is not None:
        return problem.test, f"the test part of {settings.data}", bool(names)
    if problem.validation is None:
        raise ValueError(f"{saved.path.parent}: the run held nothing out, so give --data")
    if problem.is_split_off and settings.split not in (None, problem.checksum()):
        raise ValueError(changed)  # a new split would hold out samples that were trained on
    return problem.validation, f"the run's validation data, {problem.origin}", bool(names)


def _prepared(saved: Saved, part: Part, has_classes: bool) -> Part:
    """Compile the model if its file has no metrics, and give the targets the form of its loss."""
    model, (inputs, targets), objective = saved.model, part, saved.model._objective
    if objective is not None and objective.metrics and isinstance(objective.loss, BY_CLASS):
        return part
    outputs = model.predict(inputs[:8])
    kind = kind_of(outputs, model) if has_classes else model._score_kind()
    is_binary = kind == "binary_logits" or (has_classes and kind == "probabilities")
    target = task_of(saved.expects, saved.shape, has_classes).target
    criterion, metrics = target.default_loss(), target.metrics()
    if objective is not None:
        criterion = objective.loss
    elif kind == "binary_logits":
        criterion = loss.BinaryCrossEntropyWithLogits()
    elif is_binary:
        criterion = target.default_loss(after_softmax=True) if sum_to_one(outputs) else loss.MSE()

    if is_binary and not isinstance(criterion, BY_CLASS):
        are_labels = has_classes and len(targets.shape) == 1 and outputs.ndim == 2
        if are_labels:
            targets = _as_columns(saved, np.asarray(targets), outputs.shape[1])
        if not are_labels or outputs.shape[1] == 1:
            metrics = [metric.BinaryAccuracy(0.0 if kind == "binary_logits" else 0.5)]
    if objective is None or not objective.metrics:
        model.compile(None, criterion, metrics)
    return inputs, targets


def _as_columns(saved: Saved, labels: NDArray[Any], outputs: int) -> NDArray[np.float32]:
    """A 0 or 1 for each output. A single one stands for the second of two classes."""
    classes = max(outputs, 2)
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"{saved.path}: it has {classes} classes, and the data have others")
    return np.asarray(labels[:, None] == np.arange(classes)[-outputs:], np.float32)
