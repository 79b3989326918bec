"""Give a saved model new inputs, and print each one's class and probability, or its numbers.
A model of text continues a prompt."""

import argparse
import os

from cysinga._cli import options
from cysinga._cli.saved import for_files, is_published, open_model, open_published
from cysinga._cli.tasks import task_of
from cysinga._utils import system

SUMMARY = "apply a saved model to images, rows, texts or a prompt"


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    add, integer = parser.add_argument, options.integer
    options.add_model_file(parser)
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="images, folders of them, tables, NumPy or IDX arrays, or texts and files of them",
    )
    add("--top", type=integer(1), metavar="K", help="show the K likeliest classes (default: 1)")
    add("--csv", action="store_true", help="print CSV in place of a table")
    add(
        "--keep",
        action="append",
        metavar="COLUMN",
        help="a column of the table to print beside the answers, such as an id; repeatable",
    )
    add("--batch-size", type=integer(1), default=64, metavar="N", help="samples at a time")
    options.add_device(parser)
    add = parser.add_argument_group("for a model of text").add_argument
    add("--prompt", metavar="TEXT", help="the text to continue")
    add("--chat", action="store_true", help="answer the prompt, through the chat template")
    add("--length", type=integer(1), default=300, metavar="N", help="tokens to add (default: 300)")
    add(
        "--temperature",
        type=_temperature,
        default=0.8,
        metavar="X",
        help="0 always takes the likeliest token, and more takes more chances (default: 0.8)",
    )
    add("--seed", type=integer(0), default=0, metavar="N", help="(default: 0)")
    options.add_reading(parser, targets=False)


def run(given: argparse.Namespace) -> None:
    given.inputs = system.expand_wildcards(given.inputs)
    if given.model.lower().endswith((".csv", ".parquet")) and os.path.isfile(given.model):
        raise ValueError(f"{given.model}: it is a table; the model comes first, then the inputs")
    # A run that is misspelt should not be asked of the hub.
    is_run = "/" not in given.model or given.model.startswith("runs/")
    is_own = not is_published(given.model) or (is_run and not os.path.exists(given.model))
    saved = for_files((open_model if is_own else open_published)(given.model))
    saved.model.to_device(options.open_device(given))
    modality, target = task_of(saved.expects, saved.shape, saved.classifies or bool(given.top))
    target.predict(saved, modality, given)


def _temperature(text: str) -> float:
    return 0.0 if text.strip("0") in ("", ".") and "0" in text else options.positive(text)
