"""Texts with a class or a number each: the rows of a table, or files in a folder for each class."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data import _column_kinds, _table
from cysinga.data._dataset import Dataset, Part, target_scaling
from cysinga.data._images import _class_name, _matched
from cysinga.data._numbers import mostly_numbers
from cysinga.data._paths import PathLike, entries, listed, part_named, read_text, warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._table_file import Table
from cysinga.data._targets import check_task, dataset_of
from cysinga.data._tokenizer import Tokenizer

_ENDINGS = (".txt", ".text", ".md", ".eml", "")
_DOCUMENTS = (".doc", ".docx", ".odt", ".rtf", ".pdf", ".htm", ".html", ".msg", ".pages")


def load_text_table(
    path: PathLike,
    preprocessing: Tokenizer,
    target: str | None = None,
    *,
    task: str | None = None,
    test: PathLike | None = None,
    validation: PathLike | None = None,
    ignore: Collection[str] = (),
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
) -> Dataset:
    """The arguments are `load_csv`'s. Two columns of free text make a pair of texts."""
    check_task(task)
    how, target = (encoding, separator, decimal, header), target or preprocessing.target
    columns: Sequence[str] = preprocessing.columns or ()
    table = _table._open(path, *how, [*columns, *filter(None, [target])])
    ignore = _column_kinds.require(table, ignore)
    if target is None:  # the last column may well be the text
        prose = [name for name, cells in table.columns.items() if _column_kinds.is_free_text(cells)]
        target = _table._target_of(table, [*ignore, *prose])
        if header is None and target in table.columns[target]:  # the first row is a sample
            how = encoding, separator, decimal, 0
            place, table = list(table.columns).index(target), _table._open(path, *how, ())
            target = list(table.columns)[place]
    (target,) = _column_kinds.require(table, [target])
    columns = columns or text_columns(table, [target, *ignore])
    numeric = task == "regression" or _column_kinds.has_numeric_target(table, target, task)
    tables = {"train": table} | _table.held_out_tables(test, validation, how, [*columns, target])
    parts: dict[str, Part] = {}
    for role, each in tables.items():
        # The rows' numbers stand in for the inputs, to tell which of them have a target.
        numbered = dataclasses.replace(
            each, columns={**each.columns, "\0": list(map(str, range(len(each.lines))))}
        )
        (rows, y), _ = _table._samples(numbered, {"\0": None}, target, numeric, decimal)
        parts[role] = texts_of(each, columns)[rows[:, 0].astype(np.int64)], y
    found = dataset_of(table.path, parts if numeric else _table.spelt_alike(parts), task, target)
    return _Texts(**vars(found), _tokenizer=preprocessing.replace(columns=columns, target=target))


def texts_of(table: Table, columns: Sequence[str]) -> NDArray[np.object_]:
    rows = zip(
        *(table.columns[name] for name in _column_kinds.require(table, columns)), strict=True
    )
    texts = np.empty(len(table.lines), object)
    for place, (first, *rest) in enumerate(rows):  # any after the second are joined to it
        texts[place] = (first, "\n".join(filter(None, rest))) if rest else first
    if (blank := np.flatnonzero([not any(text) for text in texts])).size:
        others = f", like {len(blank) - 1} more" * (len(blank) > 1)
        warn(f"{table.at(blank[0])}: the row has no text{others}")
    return texts


def read_texts(path: PathLike, tokenizer: Tokenizer, **options: Any) -> NDArray[np.object_]:
    """Those of a table that need have no target."""
    table = open_table(path, tokenizer, **options)
    return texts_of(table, tokenizer.columns or text_columns(table, []))


def open_table(path: PathLike, tokenizer: Tokenizer, **options: Any) -> Table:
    how = (options.get(name) for name in ("encoding", "separator", "decimal", "header"))
    return _table._open(path, *how, tokenizer.columns or ())  # type: ignore[call-arg, arg-type]


def text_columns(table: Table, left_out: Collection[str]) -> list[str]:
    """Those of free text, or else the one that has the most words."""
    others = {name: cells for name, cells in table.columns.items() if name not in left_out}
    worded = [name for name, cells in others.items() if not mostly_numbers(cells) and any(cells)]
    if not worded:
        raise ValueError(
            f"{table.path}: the model takes text, and no column but the target has any"
        )
    chosen = [name for name in worded if _column_kinds.is_free_text(others[name])]
    chosen = chosen or [max(worded, key=lambda name: _column_kinds.words_per_cell(others[name]))]
    unused = [name for name in others if name not in chosen]
    if unused or len(chosen) > 1:
        rest = f"; left out {listed(unused)}" * bool(unused)
        warn(
            f"{table.path}: the text is {listed(chosen)}{rest}. To use another column, ignore "
            "this one"
        )
    return chosen


def _files(folder: Path) -> Iterator[tuple[str, str]]:
    """The path and the ending of each in a folder and below it."""
    for entry in entries(folder):
        if entry.is_dir(follow_symlinks=False):
            yield from _files(Path(entry))
        elif entry.is_file():
            yield entry.path, Path(entry).suffix.lower()


def text_files(folder: Path) -> list[str]:
    """Collections of mail often name theirs by numbers."""
    return [file for file, end in _files(folder) if end in _ENDINGS or end[1:].isdecimal()]


def warn_of_documents(folder: Path) -> None:
    if found := [file for file, end in _files(folder) if end in _DOCUMENTS]:
        others = f", and {len(found) - 1:,} more" * (len(found) > 1)
        warn(f"{found[0]}: left out, as it is not plain text{others}; save them as .txt")


def texts_in(files: Sequence[str], encoding: str | None) -> list[str]:
    texts = [read_text(Path(file), encoding) for file in files]
    if blank := [file for file, text in zip(files, texts, strict=True) if not text.strip()]:
        warn(f"{blank[0]}: it has no text" + f", like {len(blank) - 1} more" * (len(blank) > 1))
    return texts


def _classes(folder: Path) -> dict[str, list[str]]:
    named = ((_class_name(Path(it)), text_files(Path(it))) for it in entries(folder) if it.is_dir())
    return {name: files for name, files in named if files}


def holds_texts(folder: Path) -> bool:
    """Whether it has folders of text files."""
    names = _classes(folder)
    return len(names) > 1 or any(part_named(name) == "train" for name in names)


def load_text_folders(path: Path, preprocessing: Tokenizer, encoding: str | None = None) -> Dataset:
    """A folder for each class, perhaps within ``train``, ``test`` and ``val``."""
    warn_of_documents(path)
    inner = {part_named(it.name): _classes(Path(it)) for it in entries(path) if it.is_dir()}
    found = {role: classes for role, classes in inner.items() if role and classes}
    parts = _matched(path, found if "train" in found else {"train": _classes(path)})
    names, pairs = sorted(parts["train"]), dict[str, Part]()
    for role, classes in parts.items():
        groups = [classes.get(name, []) for name in names]
        texts = texts_in([file for group in groups for file in group], encoding)
        labels = np.repeat(np.arange(len(names), dtype=np.int64), list(map(len, groups)))
        pairs[role] = np.array(texts, object), labels
    return _Texts(**pairs, class_names=names, _tokenizer=preprocessing)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Texts(Dataset):
    _tokenizer: Tokenizer

    def _learn(self) -> Preprocessing:
        if self.class_names or self._tokenizer._scales_targets:
            return self._tokenizer
        return self._tokenizer.replace(**target_scaling(self.train[1]))
