"""Everything that the commands print, apart from `fit`'s own lines and a model's summary."""

import csv
import io
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from cysinga._utils import system
from cysinga._utils.progress import report
from cysinga._utils.tables import printable, text_table

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def attached() -> Iterator[None]:
    """Warnings take one line, and no character is an error in any locale."""
    if sys.stdout is None:  # it was closed
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    seen: set[str] = set()

    def show(message: object, *_: object, **__: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            print_error(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
    with _writing():
        sys.stdout.flush()


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in system.BROKEN_PIPE:
            raise BrokenPipeError from None
        raise


def say(text: str) -> None:
    report(text)


def prose(text: str, end: str = "\n") -> None:
    """Lines that a model wrote. A terminal would obey any codes in them."""
    if sys.stdout.isatty():
        text = re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text)
    report(text, end=end)


def print_error(message: str) -> None:
    if sys.stderr is not None:
        report("cysinga: " + printable(" ".join(message.splitlines())), sys.stderr)


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + rest


def number(value: float) -> str:
    """A loss or a metric, with four decimals unless it is tiny or large."""
    if abs(value) >= 1000:
        return f"{value:.1f}" if abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:.4g}" if 0 < abs(value) < 0.01 else f"{value:.4f}"


def shape(lengths: Iterable[object]) -> str:
    return " x ".join("any" if length is None else str(length) for length in lengths)


def table(rows: Iterable[Sequence[str]], numeric: Collection[int] = ()) -> None:
    report(text_table(rows, numeric))


def csv_rows(rows: Iterable[Sequence[str]], numeric: Collection[int] = ()) -> None:
    """Print a header and rows as CSV, in which text stays text when a spreadsheet opens it."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        # A program will read it, so names must come through exactly, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    # Ending lines in both characters is what makes the writer quote a cell that has either.
    writer = csv.writer(sys.stdout)
    for number, row in enumerate(rows):
        cells = [it if number and at in numeric else _as_text(it) for at, it in enumerate(row)]
        with _writing():
            writer.writerow(cells)


def is_formula(cell: str) -> bool:
    return cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith(_FORMULA_STARTS)


def _as_text(cell: str) -> str:
    return f"'{cell}" if is_formula(cell) else cell
