"""Give a saved model new inputs, and print each one's class and probability, or its numbers.
A model of text continues a prompt."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import data
from cysinga._cli import console, options
from cysinga._cli.inputs import Inputs, read_inputs
from cysinga._cli.saved import Saved, open_model
from cysinga._cli.scores import probabilities

SUMMARY = "apply a saved model to images, rows or a prompt"
_DEFAULT_WINDOW = 64

_Column = tuple[str, Sequence[str], bool]  # its heading, its cells, and whether they are numbers


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    add, whole = parser.add_argument, options.whole
    options.add_model_file(parser)
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="images, folders of them, CSV tables, or NumPy or IDX arrays",
    )
    add("--top", type=whole(1), metavar="K", help="show the K likeliest classes (default: 1)")
    add("--csv", action="store_true", help="print CSV in place of a table")
    add("--batch-size", type=whole(1), default=64, metavar="N", help="samples at a time")
    options.add_device(parser)
    add = parser.add_argument_group("for a model of text").add_argument
    add("--prompt", metavar="TEXT", help="the text to continue")
    add("--length", type=whole(1), default=300, metavar="N", help="tokens to add (default: 300)")
    add(
        "--temperature",
        type=_temperature,
        default=0.8,
        metavar="X",
        help="0 always takes the likeliest token, and more takes more chances (default: 0.8)",
    )
    add("--seed", type=whole(0), default=0, metavar="N", help="(default: 0)")
    options.add_reading(parser, targets=False)
    parser.set_defaults(run=_run)


def _run(given: argparse.Namespace) -> None:
    saved = open_model(given.model)
    saved.model.to_device(options.open_device(given.device))
    if isinstance(saved.expects, data.Vocabulary):
        if not given.prompt or given.inputs or given.csv or given.top:
            raise ValueError(f"{saved.path}: it continues text, so give it just --prompt TEXT")
        _continue(saved, saved.expects, given)
        return
    if given.prompt is not None or not given.inputs:
        raise ValueError(f"{saved.path}: it takes {saved.kind}, so give it files or folders")
    # Nothing is printed until all is known, so that half of a result is never taken for the whole.
    answers = [
        (inputs._replace(samples=None), _answers(saved, inputs, given))
        for inputs in read_inputs(given.inputs, saved, options.reading(given))
    ]
    columns = _sources([inputs for inputs, _ in answers], several=len(given.inputs) > 1)
    for parts in zip(*(found for _, found in answers), strict=True):
        heading, _, is_numeric = parts[0]
        columns.append((heading, [cell for _, cells, _ in parts for cell in cells], is_numeric))
    headings, cells, kinds = zip(*columns, strict=True)
    numeric = {place for place, is_numeric in enumerate(kinds) if is_numeric}
    show = console.csv_rows if given.csv else console.table
    show([headings, *zip(*cells, strict=True)], numeric)


def _sources(parts: Sequence[Inputs], *, several: bool) -> list[_Column]:
    files = [file for part in parts for file in part.files]
    rows = [str(row or "") for part in parts for row in part.rows or [0] * len(part.files)]
    columns: list[_Column] = [("file", files, False)] if several or not all(rows) else []
    return [*columns, ("row", rows, True)] if any(rows) else columns


def _answers(saved: Saved, inputs: Inputs, given: argparse.Namespace) -> list[_Column]:
    outputs = saved.model.predict(inputs.samples, batch_size=given.batch_size)
    if not isinstance(outputs, np.ndarray):
        raise ValueError(f"{saved.path}: it has several outputs; use Model.predict in Python")
    outputs = outputs.reshape(len(outputs), -1)
    if (broken := np.flatnonzero(~np.isfinite(outputs).all(1))).size:
        row = "" if inputs.rows is None else f", row {inputs.rows[broken[0]]}"
        raise ValueError(f"{inputs.files[broken[0]]}{row}: the model's output is NaN or infinite")
    if given.top and saved.expects is not None and saved.expects._scales_targets:
        raise ValueError(f"{saved.path}: it predicts numbers, and --top is for classes")
    if saved.classifies or given.top:
        return list(_classes(saved, outputs, given.top or 1, "{:.6g}" if given.csv else "{:.4f}"))
    target = getattr(saved.expects, "target", None) or "output"
    return [
        (
            target if outputs.shape[1] == 1 else f"{target}_{place}",
            [_number(value, exact=given.csv) for value in column],
            True,
        )
        for place, column in enumerate(outputs.T)
    ]


def _classes(saved: Saved, outputs: NDArray[Any], top: int, style: str) -> Iterator[_Column]:
    chances = probabilities(outputs, saved.model)
    names = saved.model.class_names or [str(label) for label in range(chances.shape[1])]
    if len(names) != chances.shape[1]:
        raise ValueError(
            f"{saved.path}: it has {len(names)} class names, but {outputs.shape[1]} outputs"
        )
    for rank, labels in enumerate(np.argsort(-chances, axis=1, kind="stable")[:, :top].T, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        yield f"class{suffix}", [names[label] for label in labels], False
        theirs = chances[np.arange(len(labels)), labels].tolist()
        yield f"probability{suffix}", list(map(style.format, theirs)), True


def _number(value: Any, *, exact: bool) -> str:
    if exact or not isinstance(value, np.floating):
        return str(value)
    return f"{value:.1f}" if abs(value) >= 1e5 else f"{value:#.6g}"


def _continue(saved: Saved, vocabulary: data.Vocabulary, given: argparse.Namespace) -> None:
    """Each token is drawn given the window before it, as in training."""
    ids = vocabulary.encode(given.prompt).tolist()
    if not ids:
        raise ValueError("the prompt has no words")
    window = (saved.shape or (None,))[0] or _DEFAULT_WINDOW
    rng = np.random.default_rng(given.seed)
    saved.model.use_graph = False  # the context keeps changing its length
    for _ in range(given.length):
        context = ids[-window:]
        # An ONNX graph has one length, and what comes after a position does not affect it.
        padding = [0] * (window - len(context)) if saved.is_imported else []
        outputs = saved.model.predict(np.array([context + padding]))[0]
        chances = probabilities(
            outputs[len(context) - 1] if outputs.ndim > 1 else outputs, saved.model
        )
        if not np.isfinite(chances).all():
            raise ValueError(f"{saved.path}: the model's output is NaN or infinite")
        with np.errstate(divide="ignore"):
            noisy = np.log(chances) + given.temperature * rng.gumbel(size=len(chances))
        ids.append(int(noisy.argmax()))
    console.say(vocabulary.decode(ids))


def _temperature(text: str) -> float:
    return 0.0 if text.strip("0") in ("", ".") and "0" in text else options.positive(text)
