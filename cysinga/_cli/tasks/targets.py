"""The kinds of target: the loss and metrics of each, its picture, and its printed answers."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np

from cysinga import data, loss, metric
from cysinga._cli import console, options, pictures
from cysinga._cli.saved import Saved
from cysinga._cli.tasks.modalities import Array, Inputs, Modality
from cysinga._model import Model
from cysinga._model.report import Report, of_classes, of_numbers
from cysinga._model.scores import BY_CLASS, probabilities
from cysinga.data._dataset import Part, target_scaling
from cysinga.data._numbers import is_number
from cysinga.data._paths import warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.onnx._model import ImportedModel

_CHUNK, _BATCH = 1024, 32  # samples
_Column = tuple[str, Sequence[str], bool]  # its heading, its cells, and whether they are numbers


class Answers:
    """A net on labelled samples. It runs once at most, for both a picture and a report."""

    def __init__(self, net: Model, part: Part) -> None:
        self.net, self.inputs, self._targets = net, *part

    @property
    def targets(self) -> Array:
        return np.asarray(self._targets)

    @cached_property
    def outputs(self) -> Any:
        return self.net.predict(self.inputs, batch_size=_BATCH)


class Target(Protocol):
    """What a net learns to give for a sample.

    Attributes:
        split: How `Dataset.split` chooses the validation data, in words.
    """

    name: str
    output_name: str
    split: str
    lists_classes: bool = False

    def output_shape(self, sample_shape: tuple[int, ...], outputs: int) -> tuple[int, ...]:
        return (outputs,)

    def describe(self, class_names: Sequence[str], column: str | None) -> str:
        """The words that follow those about the inputs."""

    def default_loss(self, smoothing: float = 0.0, *, after_softmax: bool = False) -> Any:
        """The one for a recipe that names none."""

    def checked_loss(self, criterion: Any) -> Any:
        """The one that a recipe names, set up for these targets."""
        if isinstance(criterion, BY_CLASS) != isinstance(self.default_loss(), BY_CLASS):
            raise ValueError(f"the loss {type(criterion).__name__} does not suit {self.name}")
        return criterion

    def metrics(self, criterion: Any = None) -> list[Any]:
        """Those that go with this loss, or with the default one."""

    def scaling(self, trained: Preprocessing, y: Any, is_same: bool) -> dict[str, Any]:
        """The changes to a `trained` model's scaling of its targets, which may be the same ones."""
        return {"target_mean": None, "target_scale": None} if trained._scales_targets else {}

    def picture(self, answers: Answers, role: str) -> tuple[str, Any] | None:
        """The name of a file, and a Figure of the net's answers against the true ones."""

    def report(self, answers: Answers) -> Report | None:
        """What the metrics would hide, where there is such a thing."""
        return None

    def predict(self, saved: Saved, modality: Modality, given: Namespace) -> None:
        """Print a table with a row for each input."""
        if given.prompt is not None and modality.takes_strings:
            given.inputs.append(given.prompt)
        elif given.prompt is not None or not given.inputs:
            raise ValueError(f"{saved.path}: it takes {modality.name}, so give it files or folders")
        # Nothing is printed until all is known, so that half a result is never taken for the whole.
        files, rows, answers = list[str](), list[str](), []
        for name in given.inputs:
            for inputs in modality.read(name, saved, options.reading(given)):
                files += inputs.files
                rows += inputs.rows
                answers.append(list(self._answers(saved, _outputs(saved, inputs, given), given)))
        columns: list[_Column] = []
        if len(given.inputs) > 1 or not all(rows):
            columns.append((modality.input_heading, files, False))
        if any(rows):
            columns.append(("row", rows, True))
        for kept in given.keep or ():
            found = (modality.cells(it, saved, options.reading(given), kept) for it in given.inputs)
            cells = [cell for some in found for cell in some]
            columns.append((kept, cells, is_numeric := all(map(is_number, cells))))
            if (
                given.csv
                and not is_numeric
                and (odd := next(filter(console.is_formula, cells), ""))
            ):
                warn(
                    f"{kept}: a ' is put before {odd!r} and its like, which spreadsheets would run"
                )
        for parts in zip(*answers, strict=True):
            heading, _, is_numeric = parts[0]
            columns.append((heading, [cell for _, cells, _ in parts for cell in cells], is_numeric))
        headings, contents, kinds = zip(*columns, strict=True)
        show = console.csv_rows if given.csv else console.table
        show([headings, *zip(*contents, strict=True)], np.flatnonzero(kinds).tolist())

    def _answers(self, saved: Saved, outputs: Array, given: Namespace) -> Iterator[_Column]:
        """The columns for one batch."""


class Numbers(Target):
    name, output_name = "numbers", "output"
    split = "at random as {share} (seed {seed})"

    def describe(self, class_names: Sequence[str], column: str | None) -> str:
        return f"; regression of {repr(column) if column else 'a numeric target'}"

    def default_loss(self, smoothing: float = 0.0, *, after_softmax: bool = False) -> Any:
        return loss.MSE()

    def metrics(self, criterion: Any = None) -> list[Any]:
        if isinstance(criterion, loss.BinaryCrossEntropyWithLogits):
            return [metric.BinaryAccuracy()]
        return [metric.MAE(), metric.RMSE(), metric.R2()]

    def scaling(self, trained: Preprocessing, y: Any, is_same: bool) -> dict[str, Any]:
        return {} if is_same else target_scaling(y)

    def picture(self, answers: Answers, role: str) -> tuple[str, Any]:
        column = getattr(answers.net.preprocessing, "target", None)
        return "predictions.png", pictures.scatter(answers.targets, answers.outputs, column, role)

    def report(self, answers: Answers) -> Report | None:
        if answers.net._classifies():  # as for tags
            return None
        return of_numbers(answers.outputs, answers.targets)

    def _answers(self, saved: Saved, outputs: Array, given: Namespace) -> Iterator[_Column]:
        name = getattr(saved.expects, "target", None) or "output"
        for place, column in enumerate(outputs.T):
            heading = name if outputs.shape[1] == 1 else f"{name}_{place}"
            yield heading, [_number(value, exact=given.csv) for value in column], True


class Classes(Target):
    name, output_name = "classes", "class"
    split = "at random as {share} of each class (seed {seed})"
    lists_classes = True
    _axis: int | None = None  # that of the classes among the outputs
    _labels: Mapping[str, str] = {}  # for the names that a picture would not show

    def describe(self, class_names: Sequence[str], column: str | None) -> str:
        where = f" of {column!r}" if column else ""
        return f"; {len(class_names):,} classes{where}: {console.listed(class_names)}"

    def default_loss(self, smoothing: float = 0.0, *, after_softmax: bool = False) -> Any:
        if after_softmax:
            return loss.CrossEntropy(axis=self._axis)
        return loss.SoftmaxCrossEntropy(label_smoothing=smoothing, axis=self._axis)

    def metrics(self, criterion: Any = None) -> list[Any]:
        return [metric.Accuracy(axis=self._axis)]

    def picture(self, answers: Answers, role: str) -> tuple[str, Any] | None:
        names = [self._labels.get(name, name) for name in answers.net.class_names or ()]
        true, chosen = answers.targets.ravel(), self._likeliest(answers)
        return "confusion.png", pictures.confusion(true, chosen, names, role)

    def _likeliest(self, answers: Answers) -> Array:
        return np.ravel(answers.outputs.argmax(-1))

    def report(self, answers: Answers) -> Report | None:
        net, outputs, labels = answers.net, answers.outputs, answers.targets
        if labels.ndim != 1 or outputs.ndim != 2:
            return None
        return of_classes(probabilities(outputs, net), labels, net.class_names)

    def _answers(self, saved: Saved, outputs: Array, given: Namespace) -> Iterator[_Column]:
        if given.top and saved.expects is not None and saved.expects._scales_targets:
            raise ValueError(f"{saved.path}: it predicts numbers, and --top is for classes")
        probs, style = probabilities(outputs, saved.model), ".6g" if given.csv else ".4f"
        names = saved.model.class_names or [str(label) for label in range(probs.shape[1])]
        if len(names) != probs.shape[1]:
            raise ValueError(
                f"{saved.path}: it has {len(names)} class names, but {outputs.shape[1]} outputs"
            )
        ranked = np.argsort(-probs, axis=1, kind="stable")[:, : given.top or 1]
        for rank, labels in enumerate(ranked.T, 1):
            suffix = f"_{rank}" if rank > 1 else ""
            yield f"class{suffix}", [names[label] for label in labels], False
            chosen = probs[np.arange(len(labels)), labels].tolist()
            yield f"probability{suffix}", [format(p, style) for p in chosen], True


class NextToken(Classes):
    """A class for each position of a window: the token that follows it."""

    split = "as the last {share} of the text"
    lists_classes = False  # the vocabulary has them
    _axis, _labels = -1, {" ": "space"}

    def output_shape(self, sample_shape: tuple[int, ...], outputs: int) -> tuple[int, ...]:
        return (*sample_shape, outputs)

    def describe(self, class_names: Sequence[str], column: str | None) -> str:
        return f", of which there are {len(class_names):,} different ones"

    def _likeliest(self, answers: Answers) -> Array:
        """In chunks, as the scores of a whole text would be a great many."""
        net, x = answers.net, answers.inputs
        chunks = (x[start : start + _CHUNK] for start in range(0, len(x), _CHUNK))
        return np.concatenate([net.predict(c, batch_size=_BATCH).argmax(-1) for c in chunks], None)

    def report(self, answers: Answers) -> None:
        """A rare token is seldom the likeliest, and is drawn all the same."""

    def checked_loss(self, criterion: Any) -> Any:
        super().checked_loss(criterion).axis = self._axis
        return criterion

    def predict(self, saved: Saved, modality: Modality, given: Namespace) -> None:
        """Continue the prompt. Each token is drawn given the window before it, as in training."""
        if not given.prompt or given.inputs or given.csv or given.top or given.keep or given.chat:
            raise ValueError(f"{saved.path}: it continues text, so give it just --prompt TEXT")
        model, vocabulary = saved.model, cast(data.Vocabulary, saved.expects)
        ids = vocabulary.encode(given.prompt).tolist()
        if not ids:
            raise ValueError("the prompt has no words")
        (window,), rng = modality.input_shape(saved), np.random.default_rng(given.seed)
        model.use_graph = False  # the context keeps changing its length
        for _ in range(given.length):
            context = ids[-window:]
            # An ONNX graph has one length, and what comes after a position does not affect it.
            padding = [0] * (window - len(context)) if isinstance(model, ImportedModel) else []
            outputs = model.predict(np.array([context + padding]))[0]
            probs = probabilities(outputs[len(context) - 1] if outputs.ndim > 1 else outputs, model)
            if not np.isfinite(probs).all():
                raise ValueError(f"{saved.path}: the model's output is NaN or infinite")
            with np.errstate(divide="ignore"):
                noisy = np.log(probs) + given.temperature * rng.gumbel(size=len(probs))
            ids.append(int(noisy.argmax()))
        console.prose(vocabulary.decode(ids))


def show_report(report: Report, *, warns_only: bool = False) -> None:
    if not warns_only:
        console.say(f"\n{report!r}\n")
    if problem := report._warning("--class-weight balanced"):
        warn(problem)


def _outputs(saved: Saved, inputs: Inputs, given: Namespace) -> Array:
    """A row for each sample."""
    outputs = saved.model.predict(inputs.samples, batch_size=given.batch_size)
    if not isinstance(outputs, np.ndarray):
        raise ValueError(f"{saved.path}: it has several outputs; use Model.predict in Python")
    outputs = outputs.reshape(len(outputs), -1)
    if (broken := np.flatnonzero(~np.isfinite(outputs).all(1))).size:
        file, row = inputs.files[broken[0]], inputs.rows[broken[0]]
        raise ValueError(f"{file}{row and f', row {row}'}: the model's output is NaN or infinite")
    return outputs


def _number(value: Any, *, exact: bool) -> str:
    if exact and isinstance(value, np.floating) and 1 <= abs(float(value)) < 1e16:
        return np.format_float_positional(value, trim="0")  # str gives float32 an exponent from 1e6
    if exact or not isinstance(value, np.floating):
        return str(value)
    return f"{value:.1f}" if abs(value) >= 1e5 else f"{value:#.6g}"
