"""Recognising what a path holds."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cysinga.data._arrays import idx_files, load_idx, load_numpy, numpy_files
from cysinga.data._cifar import holds_cifar, load_any_cifar
from cysinga.data._column_kinds import FreeTextError
from cysinga.data._dataset import Dataset
from cysinga.data._encodings import Columns, Vocabulary
from cysinga.data._frames import PARQUET_ENDINGS, is_frame
from cysinga.data._images import has_image_name, holds_images, load_images
from cysinga.data._labelled_texts import holds_texts, load_text_folders, load_text_table
from cysinga.data._numbers import is_number
from cysinga.data._paths import PathLike, entries, existing, listed, part_named, spelt_like, warn
from cysinga.data._preprocessing import Preprocessing, inputs_for
from cysinga.data._table import load_csv
from cysinga.data._text import load_text
from cysinga.data._tokenizer import Tokenizer

_Reader = Callable[..., Dataset]

TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".psv", ".data", ".dat", *PARQUET_ENDINGS)
_TABLE_OPTIONS = {
    "target",
    "separator",
    "decimal",
    "header",
    "categorical",
    "ignore",
    "task",
    "sample_weight",
}
_WINDOW = 128  # tokens, for a published language model
_KINDS = (
    "a folder of images by class, a CSV or Parquet table, a .txt text, .npy or .npz arrays, IDX "
    "files, or "
    "CIFAR-10 or CIFAR-100"
)


def load(
    path: PathLike | Any,
    *,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> Dataset:
    r"""The data at `path`, by whichever of the ``load_`` functions suits its name and contents.

    A DataFrame is read as `load_csv` would read its file.

    To evaluate a model on new data, pass its `preprocessing` and its `class_names`.

    Args:
        preprocessing: Images, tables and text are read as it expects. With a `Tokenizer`, a table
            or a folder of text files for each class gives a string for each sample.
        class_names: The labels are numbered in this order, and any other class is an error.
        options: The arguments of that function, such as `target`. One that is None is left out.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("pets.csv").write_text("weight,kind\n4.5,cat\n30.0,dog\n3.8,cat\n")
        >>> data.load("pets.csv").train[1].tolist()
        [0, 1, 0]
        >>> data.load("pets.csv", class_names=["dog", "fox", "cat"]).train[1].tolist()
        [2, 0, 2]
    """
    given = {name: value for name, value in options.items() if value is not None}
    is_table = isinstance(preprocessing, Columns) or bool(given.keys() & _TABLE_OPTIONS)
    source: Any
    found: dict[str, Any]
    if is_frame(path):
        source, path, found = path, "DataFrame", {}
        reader: _Reader = load_text_table if isinstance(preprocessing, Tokenizer) else load_csv
    elif isinstance(preprocessing, Tokenizer):
        source, reader, found = _recognise_texts(existing(path), is_table, preprocessing)
    else:
        source, reader, found = _recognise(existing(path), is_table)
    is_text = preprocessing is not None or given.keys() & {"window", "stride", "unit"}
    if reader is load_text and not is_text:
        lines = _some_lines(source)
        if _are_numbers(lines):
            reader = load_csv
        elif _are_rows(lines):
            warn(f"{source}: it is read as text; if it is a table, give its target")
    accepted = inspect.signature(reader).parameters
    if unknown := [name for name in given if name not in accepted]:
        raise ValueError(f"{path}: the option {unknown[0]} does not apply to data of this kind")
    if "preprocessing" in accepted:
        given["preprocessing"] = preprocessing
    elif isinstance(preprocessing, Columns | Vocabulary):
        raise ValueError(
            f"{path}: it holds arrays, and the model takes {inputs_for(preprocessing)}"
        )
    if "task" in accepted and class_names is not None:
        found["task"] = "classification"
    elif "task" in accepted and preprocessing is not None and preprocessing._scales_targets:
        found["task"] = "regression"
    dataset = reader(source, **found | given)
    return dataset if class_names is None else _relabelled(path, dataset, list(class_names))


def holds_image_files(path: PathLike) -> bool:
    return _recognise(existing(path), is_table=False)[1] is load_images


def _recognise_texts(
    path: Path, is_table: bool, tokenizer: Tokenizer
) -> tuple[Path, _Reader, dict[str, Any]]:
    has_table = path.is_dir() and any(
        _name(it.name).endswith(TABLE_ENDINGS) for it in entries(path)
    )
    if path.is_dir() and not has_table and holds_texts(path):
        return path, load_text_folders, {}
    source, reader, found = _recognise(path, is_table or bool(tokenizer.columns))
    if reader is load_text:
        return source, reader, {"window": min(tokenizer.max_length, _WINDOW)}
    if reader is not load_csv:
        raise ValueError(f"{path}: the model takes text, and it holds images or arrays")
    return source, load_text_table, found


def _recognise(path: Path, is_table: bool) -> tuple[Path, _Reader, dict[str, Any]]:
    """What to read, with which function, and the arguments that the names imply."""
    if not path.is_dir():
        return path, _reader_of_file(path, is_table), {}
    found = entries(path)
    tables = [Path(e) for e in found if _name(e.name).endswith(TABLE_ENDINGS) and e.is_file()]
    for holds, reader in () if tables and is_table else _FOLDER_READERS:
        if holds(path):
            if reader is load_images and tables and sum(entry.is_dir() for entry in found) < 2:
                raise ValueError(f"{path}: it has a table and images; name the file or the folder")
            return path, reader, {}
    roles = {part_named(table.name.partition(".")[0]): table for table in tables}
    if len(tables) == 1:
        for other in (Path(entry) for entry in found if entry.path != str(tables[0])):
            if {part_named(other.suffix[1:]), part_named(other.stem)} & {"test", "validation"}:
                warn(f"{other}: left out; to use it, give it as the test or validation data")
        return tables[0], load_csv, {}
    if "train" in roles:
        return roles["train"], load_csv, {role: roles.get(role) for role in ("test", "validation")}
    if (
        len(found) > 1
        and not tables
        and any(entry.name.lower().endswith(".txt") for entry in found)
    ):
        return path, load_text, {}
    if len(found) == 1 and (found[0].is_file() or not found[0].is_symlink()):
        return _recognise(Path(found[0]), is_table)
    if holds_texts(path):
        raise FreeTextError(f"{path}: it has folders of texts, which take a pretrained model")
    raise ValueError(f"{path}: expected {_KINDS}; if it holds several, name the file")


_FOLDER_READERS: tuple[tuple[Callable[[Path], object], _Reader], ...] = (
    (holds_cifar, load_any_cifar),
    (idx_files, load_idx),
    (lambda folder: len(numpy_files(folder)) > 1, load_numpy),
    (holds_images, load_images),
)


def _name(name: str) -> str:
    return name.lower().removesuffix(".gz")


def _reader_of_file(path: Path, is_table: bool) -> _Reader:
    name = _name(path.name)
    if name.endswith((".npy", ".npz")):
        return load_numpy
    if name.endswith((".tar", ".tgz")):
        return load_any_cifar
    if name.endswith(TABLE_ENDINGS):
        return load_csv
    if name.endswith((".txt", ".text", ".md")):
        return load_csv if is_table else load_text
    if "idx" in name or name.endswith("ubyte"):
        return load_idx
    if name.endswith((".xls", ".xlsx", ".ods", ".numbers")):
        raise ValueError(f"{path}: it is a workbook; save the sheet as CSV")
    if name.endswith((".zip", ".xz", ".bz2", ".7z", ".rar")):
        raise ValueError(f"{path}: it is an archive; unpack it")
    if is_table and not has_image_name(name):
        return load_csv
    raise ValueError(f"{path}: expected {_KINDS}")


def _some_lines(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with open(path, encoding="latin-1") as file:
        lines = file.read(1 << 16).replace("\0", "").splitlines()[1:-1][:20]
    return [line for line in lines if line.strip()]


def _are_numbers(lines: Sequence[str]) -> bool:
    """Whether a .txt file is a table, as savetxt and Excel write them, rather than prose."""
    rows = [re.split(r"[\s,;|]+", line.strip()) for line in lines]
    return len(rows) > 1 and all(sum(map(is_number, row)) > 0.6 * len(row) > 1 for row in rows)


def _are_rows(lines: Sequence[str]) -> bool:
    """Whether each has as many separators as the next. In prose, a space follows a comma."""
    counts = {len(re.findall(r"(?<=\S)[\t,;|](?! )", line)) for line in lines}
    return len(set(lines)) > 4 and len(counts) == 1 and counts.pop() > 1


def _relabelled(path: PathLike, dataset: Dataset, names: list[str]) -> Dataset:
    ours = dataset.class_names
    if ours is None:
        raise ValueError(f"{path}: its targets are numbers, not classes")
    if ours == names:
        return dataset
    places = {name: label for label, name in enumerate(names)}
    if not any(map(str.isdecimal, names)):  # files of bare labels, and a model that names them
        places |= {str(label): label for label in range(len(names))}
    labels = np.array([places.get(spelt_like(name, places), -1) for name in ours], np.int64)
    parts = {}
    for role in ("train", "test", "validation"):
        if (part := getattr(dataset, role)) is not None:
            if (unknown := part[1][labels[part[1]] < 0]).size:
                raise ValueError(
                    f"{path}: its class {ours[unknown[0]]!r} is not one of the {len(names)} "
                    f"expected: {listed(names)}"
                )
            parts[role] = part[0], labels[part[1]]
    return dataclasses.replace(dataset, **parts, class_names=names)
