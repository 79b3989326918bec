"""Finding files, matching their names, and reading text from them."""

import codecs
import errno
import functools
import inspect
import os
import re
import unicodedata
import warnings
from collections.abc import Collection
from pathlib import Path

PathLike = str | os.PathLike[str]

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_PART_NAMES = {
    "train": "train|training",
    "test": "test|testing|t10k",
    "validation": "val|valid|validation",
}
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What Western text in cp1252 hardly has, and other encodings do: runs of accented letters, UTF-8's
# sequences, and the rarer codes from 0x81 to 0x9F.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{4}|[\xc0-\xff]{3}|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}"
    rb"|[\x81-\x83\x86-\x90\x98\x9a\x9b\x9d-\x9f]"
)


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
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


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
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        import gzip
        import zlib

        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: the gzip file is damaged or cut off ({error})") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(
            f"{path}: it is a workbook or an archive, not text; save it as CSV or text"
        )
    marked = (name for mark, name in _MARKS.items() if content.startswith(mark))
    encoding = next(marked, encoding) or _likely_encoding(path, content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise ValueError(f"{path}: there is no text encoding named {encoding!r}") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path}, line {_line_of(error)}: the byte 0x{error.object[error.start]:02X} is not "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8, or give its "
            "encoding (such as cp1250, cp1251, mac-roman, gbk or shift-jis)"
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path}, line {line}: it has a NUL byte, so it is not text, or is UTF-16 with no "
            "byte-order mark; if so, give its encoding as utf-16-le or utf-16-be"
        )
    return text


def _likely_encoding(path: Path, content: bytes) -> str:
    """UTF-8, or else what Excel saves on a Western Windows."""
    try:
        content.decode()
    except UnicodeDecodeError as error:
        if b"\0" not in content and not _NOT_WESTERN.search(content):
            before = content[max(error.start - 10, 0) : error.start].rpartition(b"\n")[2]
            shown = (before + content[error.start : error.start + 10]).splitlines()[0]
            warn(
                f"{path}, line {_line_of(error)}: it is not UTF-8, and is read as cp1252; if "
                f"{shown.decode('cp1252')!r} is misspelt, give its encoding"
            )
            return "cp1252"
    return "utf-8"


def _line_of(error: UnicodeDecodeError) -> int:
    return len((error.object[: error.start] + b".").splitlines())
