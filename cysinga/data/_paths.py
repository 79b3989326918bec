"""Finding files, matching their names, and reading text from them."""

import codecs
import errno
import functools
import gzip
import inspect
import os
import re
import unicodedata
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path

from cysinga.data._rows import fits_in_memory

PathLike = str | os.PathLike[str]

_CLUTTER = (
    "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "Icon\r",
)  # fmt: skip
_PART_NAMES = {
    "train": "train|training",
    "test": "test|testing|t10k",
    "validation": "val|valid|validation",
}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # the last is Excel's on a Western Windows
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_WITHIN = (
    f"{__package__}.",
    "cysinga._model.",
    "cysinga._utils.",
    "contextlib",
)  # the modules of a reader's own frames
_CHUNK = 1 << 20


class DataWarning(UserWarning):
    r"""A reader left something out, or met something that it had no use for.

    Example:
        >>> import warnings
        >>> from pathlib import Path
        >>> _ = Path("pets.csv").write_text("id,weight,kind\n1,4.5,cat\n2,30.0,dog\n3,3.8,cat\n")
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     pets = data.load_csv("pets.csv")
        >>> print(caught[0].message)
        pets.csv: left out the column 'id', which identifies the rows
    """


def warn(message: str) -> None:
    """Point at the line that called the reader."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_WITHIN):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


@contextmanager
def library_errors(problem: str) -> Iterator[None]:
    """For a library that may raise anything on bad input. A panic in Rust is not an Exception."""
    try:
        yield
    except BaseException as error:
        is_fault = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not is_fault or isinstance(error, MemoryError):
            raise
        raise ValueError(f"{problem}: {error}") from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun[-1] == 's' else 's'}"


def listed(names: Collection[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(map(repr, list(names)[:15])) or "(none)"
    return shown + (f" and {len(names) - 15} more" if len(names) > 15 else "")


def spelt_like(name: str, known: Collection[str]) -> str:
    """The name itself, unless just one of those known has it in other capitals."""
    if name in known:
        return name
    alike = [each for each in known if plain(each) == plain(name)]
    return alike[0] if len(alike) == 1 else name


@functools.lru_cache(1 << 14)
def plain(text: str) -> str:
    """The same for spellings that differ in capitals, spacing, width or a last full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def part_named(name: str) -> str | None:
    """The part of a Dataset that a name such as ``val`` or ``seg_train`` stands for."""
    for role, pattern in _PART_NAMES.items():
        if re.fullmatch(rf"(.*[-_ ])?({pattern})([-_ ]?(set|data|images|\d+))?", name.lower()):
            return role
    return None


def existing(path: PathLike) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    return found


def entries(folder: PathLike) -> list[os.DirEntry[str]]:
    """What a folder holds, sorted by name, without hidden entries and what systems leave behind."""
    with os.scandir(folder) as found:
        shown = [e for e in found if not e.name.startswith(".") and e.name not in _CLUTTER]
    return sorted(shown, key=lambda entry: entry.name)


def read_text(path: Path, encoding: str | None) -> str:
    """The text, with Unix line ends. A byte-order mark outranks `encoding`."""
    content = _unpacked(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(
            f"{path}: it is a workbook or an archive, not text; save it as CSV or text"
        )
    text = _decoded(path, content, encoding)
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path}, line {line}: it has a NUL byte, so it is not text, or is UTF-16 with no "
            "byte-order mark; if so, give its encoding as utf-16-le or utf-16-be"
        )
    return text


def _unpacked(path: Path) -> bytes:
    chunks = []
    with open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            while chunk := file.read(_CHUNK):
                chunks.append(chunk)
                if not len(chunks) % 16 and not fits_in_memory(size := len(chunks) * _CHUNK):
                    raise ValueError(
                        f"{path}: it holds over {size >> 20:,} MiB of text, which is too much for "
                        "the memory; use a part of it, or save arrays as .npy"
                    )
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: the gzip file is damaged or cut off ({error})") from None
    return b"".join(chunks)


def _decoded(path: Path, content: bytes, encoding: str | None) -> str:
    from charset_normalizer import from_bytes

    # The first that fits. Its own ranking is made for prose, and may take UTF-8 for cp1252.
    fits = from_bytes(content, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False)
    found = min(fits, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if content.startswith(_MARKS) and not (found and found.bom):
        found, encoding = None, "utf-8" if content.startswith(codecs.BOM_UTF8) else "utf-16"
    elif found and found.encoding == "cp1252" and _is_mostly_utf8(content):
        found = None
    if found is not None and (found.bom or not encoding):
        if found.encoding == "cp1252" and (odd := re.search(r".{0,10}[^\0-~]\S{0,9}", str(found))):
            line = odd.string.count("\n", 0, odd.start()) + 1
            warn(
                f"{path}, line {line}: it is not UTF-8, and is read as cp1252; if {odd[0]!r} is "
                "misspelt, give its encoding"
            )
        return str(found)
    try:
        return content.decode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"{path}: there is no text encoding named {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise ValueError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02X} is not "
            f"{(encoding or 'utf-8').upper()}; save the file as UTF-8, or give its encoding (such "
            "as cp1250, cp1251, mac-roman, gbk or shift-jis)"
        ) from None


def _is_mostly_utf8(content: bytes) -> bool:
    """Then it is damaged or cut off, and cp1252 would misspell the rest."""
    text = content.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd")
