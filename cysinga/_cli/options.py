"""The kinds of value that options take, and the options that commands share."""

import argparse
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cysinga import device
from cysinga._backends.settings import PRECISIONS, set_matmul_precision

_TABLE_FORMAT = ("encoding", "separator", "decimal", "header")
_READING = (*_TABLE_FORMAT, "target", "task", "ignore", "categorical", "layout")


def integer(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if minimum <= int(text) < 2**63:
                return int(text)
        raise ArgumentTypeError(f"expected a whole number from {minimum}, not {text!r}")

    return parse


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a number above 0, not {text!r}")


def lengths(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,8}([x,][1-9]\d{0,8})*", text):
        raise ArgumentTypeError(f"expected whole numbers with an x between them, not {text!r}")
    return [int(length) for length in re.split("[x,]", text)]


def add_model_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run's folder, a .safetensors file or an .onnx file"
    )


def device_name(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}")
    return text


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=device_name, metavar="D", help="cpu (default), cuda or cuda:N"
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of products and convolutions: high is quicker, and keeps about four digits "
        "(default: highest)",
    )


def open_device(given: Any) -> device.Device:
    """The device that the options name, with their precision set."""
    set_matmul_precision(given.precision or "highest")
    if (name := given.device) in (None, "cpu"):
        return device.get_default_device()
    index = str(name).partition(":")[2]
    return device.create_cuda_gpu(int(index) if index else None)


def add_reading(parser: argparse.ArgumentParser, *, targets: bool, learns: bool = False) -> None:
    """The options of the readers. A trained model has settled those that only training `learns`."""
    add = parser.add_argument_group("reading data, where the files do not tell").add_argument
    if targets:
        add(
            "--target",
            metavar="NAME",
            help="the column or array to predict (default: one named target, label or class, or "
            "else the last column)",
        )
        add("--layout", choices=("NCHW", "NHWC", "NHW", "raw"), help="the axes of an array")
    if learns:
        add("--task", choices=("classification", "regression"), help="what the target is")
        for flag, purpose in (("--ignore", "leave out"), ("--categorical", "take as categories")):
            add(flag, action="append", metavar="COLUMN", help=f"a column to {purpose}; repeatable")
    add("--encoding", metavar="NAME", help="if not UTF-8 or cp1252, such as cp1251 or shift_jis")
    add("--separator", type=_separator, metavar="C", help="between a table's values, or tab")
    add("--decimal", choices=(".", ","), metavar="C", help="the decimal mark: . or ,")
    add("--header", type=integer(0), metavar="LINE", help="the line of the header, or 0 for none")


def reading(options: object) -> dict[str, Any]:
    """Those of them that were given, as a reader's arguments."""
    values = {name: getattr(options, name, None) for name in _READING}
    return {name: value for name, value in values.items() if value is not None}


def _separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text
