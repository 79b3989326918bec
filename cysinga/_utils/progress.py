"""Reports on training: a line per epoch, and a bar in between if somebody is watching."""

import errno
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TextIO, TypeVar

from cysinga._utils import system

_T = TypeVar("_T")


@contextmanager
def progress_bar(
    items: Iterable[_T], total: int | None, title: str | None, unit: str, done: int = 0
) -> Iterator[Iterable[_T]]:
    """`items`, with a bar that is wiped afterwards, if there is a title and somebody to see it."""
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    if title is None or not (in_notebook or (sys.stderr is not None and sys.stderr.isatty())):
        yield items
        return
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets, the bar is text
        from tqdm.auto import tqdm

    with tqdm(
        items, desc=title, total=total, initial=done, unit=unit, leave=False, dynamic_ncols=True
    ) as bar:
        yield bar


def report(line: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Print a line about work that must go on though its reader has left, as ``| head`` does."""
    stream = stream or sys.stdout
    try:
        print(line, file=stream, end=end, flush=True)
    except OSError as error:
        if error.errno not in (*system.BROKEN_PIPE, errno.EIO):  # the last is a closed terminal
            raise
        discard_output(stream)


def discard_output(stream: TextIO) -> None:
    """Send the rest nowhere, so that Python's last flush does not fail either."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def epoch_line(record: Mapping[str, float], last_epoch: int) -> str:
    means = (
        f"{name} {value:.4f}"
        for name, value in record.items()
        if name not in ("epoch", "lr", "seconds")
    )
    epoch = f"epoch {record['epoch']:>{len(str(last_epoch))}}/{last_epoch}"
    return "  ".join([epoch, f"lr {record['lr']:.2e}", *means, f"{record['seconds']:.1f} s"])
