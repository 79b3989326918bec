"""CSV tables: from cells to inputs and targets, and what is learnt on the way."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cysinga._utils import validate
from cysinga.data._categories import category, codes_of, respelt, warn_of_numeric_text
from cysinga.data._dataset import Dataset, Part, mean_and_scale, target_scaling
from cysinga.data._encodings import Columns
from cysinga.data._numbers import NumberColumn, is_missing, is_number, mostly_numbers
from cysinga.data._paths import PathLike, existing, listed, spelt_like, warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._table_file import Table, numbered_name, read_table
from cysinga.data._targets import check_task, dataset_of

if TYPE_CHECKING:
    from cysinga._model import Model

_Categories = Mapping[str, Sequence[str] | None]  # None for a column of numbers

_MOST_CATEGORIES = 256
_TARGET_NAMES = ("target", "label", "class")
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(u?u?id|index|idx|no\.?|nr\.?)|#|row[ _.]?(id|num|number|names)?|unnamed: 0"
    r"|column 1)|.*[a-z]I[Dd]"
)
_POSTCODE = re.compile(r"(?i)(.*[ _.-])?(zip([ _-]?code)?|post(al)?[ _-]?code|plz)")
_WORD = re.compile(r"[\u0e00-\u0e7f]{4}|[\u2e80-\u9fff]{2}|[^\W\d]{2,}")
_SAMPLED = 300
_FAR_OUT = 50  # standard deviations
_WORDS_OF_PROSE = 6  # more than in a name or an address


class FreeTextError(ValueError):
    """The samples are texts, which take a model that has a tokenizer."""


def load_csv(
    path: PathLike,
    target: str | None = None,
    *,
    task: str | None = None,
    test: PathLike | None = None,
    validation: PathLike | None = None,
    categorical: Collection[str] = (),
    ignore: Collection[str] = (),
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    r"""A table with a row for each sample. The result's `preprocessing` is a `Columns`.

    What cannot be read for certain raises a ValueError that names the file and the line. What is
    left out, such as a column of identifiers, is reported by a `DataWarning`.

    Args:
        target: The column to predict. The default is one named target, label or class, or the
            only one that `test` lacks, or else the last.
        task: ``"classification"`` or ``"regression"``. By default the target is classes if it is
            text, or whole numbers that are named label or class, or at most 20 whole numbers that
            each occur twice on average.
        test: A second table with the same columns, to be the test part.
        validation: Likewise.
        categorical: Columns to take as categories, whatever they hold.
        ignore: Columns to leave out.
        encoding: That of a file which is neither UTF-8 nor cp1252, and has no byte-order mark.
        separator: The character between values. It is found if left out.
        decimal: ``"."`` or ``","``, for a file whose numbers do not tell.
        header: The line of the header, counting from 1, or 0 if there is none.
        preprocessing: A model's `Columns`, to use in place of new ones.

    Example:
        >>> from pathlib import Path
        >>> rows = ["area,town,price", "40,Bern,310.5", ",Chur,280.0", "75,Bern,520.5"]
        >>> _ = Path("homes.csv").write_text("\n".join(rows))
        >>> homes = data.load_csv("homes.csv", target="price")
        >>> homes.train[0].tolist()  # a missing number is NaN, and a category is its index
        [[40.0, 0.0], [nan, 1.0], [75.0, 0.0]]
        >>> homes.preprocessing
        <Columns: area, town (2 categories); target price>
    """
    check_task(task)
    if not isinstance(target, str | None):
        raise TypeError(
            f"load_csv: target is a name, such as 'price' or 'column 1', not {target!r}"
        )
    if not isinstance(preprocessing, Columns | None):
        raise ValueError(f"{path}: it is a table, which does not suit {preprocessing!r}")
    if preprocessing is not None:
        target = target or preprocessing.target
        task = task or ("regression" if preprocessing._scales_targets else "classification")
    expected = [*(preprocessing.names if preprocessing else ()), *([target] if target else ())]
    table = _open(path, encoding, separator, decimal, header, expected)
    categorical, ignore = _require(table, categorical), _require(table, ignore)
    is_named = any(name and name not in ignore for name in map(table.find, _TARGET_NAMES))
    if target is None and not is_named and test is not None and table.header_line is not None:
        tested = _open(test, encoding, separator, decimal, header, list(table.columns))
        target = _withheld(table, tested, ignore)
    target = _target_of(table, ignore) if target is None else _require(table, [target])[0]
    task = task or ("classification" if target in categorical else None)
    if preprocessing is None:
        categories = _inputs_of(table, target, categorical, ignore)
    else:
        categories = dict(zip(preprocessing.names, preprocessing.categories, strict=True))
        inputs = set(map(table.find, categories))
        if target in inputs:
            raise ValueError(f"{target!r} is one of the model's inputs, so it cannot be the target")
        for name in inputs.intersection(ignore):
            raise ValueError(f"{name!r} is one of the model's inputs, so it cannot be ignored")
    numeric = task == "regression" or _has_numeric_target(table, target, task)
    how = encoding, separator, decimal, header
    tables = {"train": table} | held_out_tables(test, validation, how, [*categories, target])
    parts = {role: _samples(t, categories, target, numeric, decimal) for role, t in tables.items()}
    parts = parts if numeric else spelt_alike(parts)
    found = dataset_of(path, parts, task, target)
    if found.class_names and found.test:
        for label in np.setdiff1d(found.test[1], found.train[1])[:1]:
            name = found.class_names[label]
            warn(f"{tables['test'].path}: its class {name!r} has no training samples")
    sheet = _Sheet(**vars(found), _categories=categories, _target=target, _given=preprocessing)
    return sheet._with_training_categories()


def held_out_tables(
    test: PathLike | None, validation: PathLike | None, how: Any, expected: Sequence[str]
) -> dict[str, Table]:
    """By their roles. `how` are the arguments of `_open`, and the target is the last expected."""
    tables: dict[str, Table] = {}
    for file in filter(None, (test, validation)):
        other = _open(file, how[0], how[1], how[2], how[3], expected)
        if other.find(expected[-1]) is None:  # as in competitions
            warn(f"{file}: left out, as it has no column {expected[-1]!r}, which is the target")
        else:
            tables["validation" if "test" in tables else "test"] = other
    return tables


def spelt_alike(parts: Mapping[str, Part]) -> dict[str, Part]:
    """With the classes in the training part's spelling."""
    classes = set(parts["train"][1].tolist())
    return {
        role: (
            x,
            y if role == "train" else np.array([spelt_like(it, classes) for it in y.tolist()]),
        )
        for role, (x, y) in parts.items()
    }


def read_rows(
    path: PathLike,
    model: "Model",
    *,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
) -> NDArray[np.float64]:
    r"""The rows of a table, for `predict` of a model that has `load_csv`'s preprocessing.

    Its columns may be in any order, and others, such as the target, are ignored. A category that
    the model has not seen counts as none of those that it has, with a `DataWarning`. The other
    arguments are `load_csv`'s.

    Example:
        >>> from pathlib import Path
        >>> model = zoo.mlp(1)
        >>> model.preprocessing = data.Columns(
        ...     names=["area", "town"], categories=[None, ["Bern", "Chur"]], fill=[50, -1]
        ... )
        >>> _ = Path("new.csv").write_text("town,owner,area\nChur,Ada,62\n")
        >>> data.read_rows("new.csv", model).tolist()
        [[62.0, 1.0]]
    """
    columns = model._expects
    if not isinstance(columns, Columns):
        raise ValueError(f"{path}: it is a table, and the model's preprocessing has no columns")
    table = _open_for(path, columns, encoding, separator, decimal, header)
    if empty := table.empty_lines:
        others = f", and {len(empty) - 1} more such rows" if len(empty) > 1 else ""
        warn(f"{path}, line {empty[0]}: left out a row with no values{others}")
    if table.header_line is None and len(table.columns) == len(columns.names):
        if not _are_numbered(columns.names):
            warn(f"{path}: it has no header, so its columns are taken as {listed(columns.names)}")
        table = dataclasses.replace(
            table,
            columns=dict(zip(columns.names, table.columns.values(), strict=True)),
            numbers=dict(zip(columns.names, table.numbers.values(), strict=False)),
        )
    rows = _encoded(table, dict(zip(columns.names, columns.categories, strict=True)), decimal)
    _warn_of_other_units(table, rows, columns)
    return rows


def read_column(path: PathLike, columns: Columns, name: str, **options: Any) -> list[str]:
    """The cells of any column, for the rows that `read_rows` gives."""
    table = _open_for(path, columns, **options)
    return list(table.columns[_require(table, [name])[0]])


def _open_for(
    path: PathLike,
    columns: Columns,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
) -> Table:
    known = {value for values in columns.categories for value in values or ()}
    return _open(path, encoding, separator, decimal, header, columns.names, known)


def _warn_of_other_units(table: Table, rows: NDArray[np.float64], columns: Columns) -> None:
    """As when 45 is written for 45%, or grams for kilograms."""
    mean, scale = columns.mean, columns.scale
    if mean is None or scale is None or not mean.shape == scale.shape == rows.shape[1:]:
        return
    far = (np.abs(rows - mean) * scale > _FAR_OUT) & (
        scale != 1
    )  # older models have 1 for a constant
    for place in np.flatnonzero(far.mean(0) > 0.5)[:1]:
        row = far[:, place].argmax()
        warn(
            f"{table.path}, line {table.lines[row]}, column {columns.names[place]!r}: "
            f"{rows[row, place]:g} is far from the {mean[place]:.3g} ± {1 / scale[place]:.3g} of "
            "training; is it in other units?"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Sheet(Dataset):
    _categories: _Categories
    _target: str
    _given: Columns | None

    def _learn(self) -> Preprocessing:
        if self._given is not None:
            return self._given
        x, y = self.train
        fill, mean, scale = zip(*map(column_statistics, x.T), strict=True)
        numeric = [known is None for known in self._categories.values()]
        return Columns(
            names=list(self._categories),
            categories=list(self._categories.values()),
            fill=np.where(numeric, fill, -1),
            mean=np.where(numeric, mean, 0),
            scale=np.where(numeric, scale, 1),
            target=self._target,
            **({} if self.class_names else target_scaling(y)),
        )

    def _divided(self, held: NDArray[np.bool_]) -> Self:
        return super()._divided(held)._with_training_categories()

    def _with_training_categories(self) -> Self:
        """Renumber, in place, so that the categories are the training part's commonest."""
        categories = dict(self._categories)
        for place, (name, known) in enumerate(self._categories.items()):
            if known is None or self._given is not None:
                continue
            counts = np.bincount(self.train[0][:, place].astype(np.int64) + 1, minlength=2)[1:]
            commonest = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
            kept = np.sort(commonest[: max(np.count_nonzero(counts), 1)])
            codes = np.full(len(known) + 1, -1)  # the last is for -1
            codes[kept] = np.arange(len(kept))
            for x, _ in filter(None, (self.train, self.test, self.validation)):
                x[:, place] = codes[x[:, place].astype(np.int64)]
            categories[name] = [known[code] for code in kept]
        return dataclasses.replace(self, _categories=categories)


def column_statistics(column: NDArray[np.float64]) -> tuple[Any, ...]:
    """What fills its gaps, and then its mean and scale."""
    values = column.copy()
    gaps = np.isnan(values)
    # Sorting is quicker than np.median's selection where most of the values are the same.
    present = np.sort(values[~gaps]) if not gaps.all() else np.zeros(1)
    values[gaps] = fill = (present[len(present) // 2] + present[(len(present) - 1) // 2]) / 2
    # Nothing can be learnt from a constant, so no later value of it may count.
    return fill, *mean_and_scale(values, None, constant_scale=0)


def _are_numbered(names: Sequence[str]) -> bool:
    return bool(names) and all(re.fullmatch(r"column \d+", name) for name in names)


def _open(
    path: PathLike,
    encoding: str | None,
    separator: str | None,
    decimal: str | None,
    header: int | None,
    expected: Sequence[str],
    categories: Collection[str] = (),
) -> Table:
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if header is not None:
        header = validate.integer(str(path), "header", header, minimum=0)
    elif _are_numbered(expected):
        header = 0
    return read_table(existing(path), encoding, separator, header, expected, categories)


def _require(table: Table, names: Collection[str]) -> list[str]:
    """The table's own spelling of the names."""
    found = {name: table.find(name) for name in ([names] if isinstance(names, str) else names)}
    if absent := [name for name, ours in found.items() if ours is None]:
        place = "" if table.header_line is None else f", line {table.header_line}"
        raise ValueError(
            f"{table.path}{place}: there is no column {listed(absent)}; "
            f"it has {listed(table.columns)}"
        )
    return list(filter(None, found.values()))


def _target_of(table: Table, ignore: Collection[str]) -> str:
    named = filter(None, map(table.find, _TARGET_NAMES))
    candidates = [*named, *reversed(table.columns)]
    return next((name for name in candidates if name not in ignore), candidates[0])


def _withheld(table: Table, tested: Table, ignore: Collection[str]) -> str | None:
    """A competition's test part lacks just the answers."""
    lacking = [name for name in table.columns if not tested.find(name) and name not in ignore]
    lacking = [name for name in lacking if not _IDENTIFIER.fullmatch(name)]
    return lacking[0] if len(lacking) == 1 else None


def _mostly_unique(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return len(set(present)) > max(10, len(present) // 2)


def words_per_cell(cells: Sequence[str]) -> float:
    """Addresses on the web have none, nor do dates. Some scripts put no spaces between theirs."""
    some = cells[:: len(cells) // _SAMPLED + 1]
    worded = (cell for cell in some if 4 * sum(map(str.isdigit, cell)) < len(cell))
    return sum(len(_WORD.findall(re.sub(r"\S*/\S*", "", cell))) for cell in worded) / len(some)


def is_free_text(cells: Sequence[str], words: int = 3) -> bool:
    """Whether they often differ, and have this many words."""
    some = cells[:: len(cells) // _SAMPLED + 1]
    return len(set(some)) > len(some) // 4 and words_per_cell(cells) >= words


def _has_numeric_target(table: Table, target: str, task: str | None) -> bool:
    cells = table.columns[target]
    distinct = set(filter(category, cells))
    if task == "classification" or len(distinct) <= min(20, len(cells) // 2):
        # As numbers, these would lose their spelling or be merged: 007, 1.10 beside 1.1, long ids.
        fractions = [
            cell.rstrip("0") for cell in distinct if re.fullmatch(r"\d+\.0*[1-9]\d*", cell)
        ]
        if task and len(set(fractions)) < len(fractions):
            return False
        if any(re.fullmatch(r"0\d+|\d{16,}", cell) for cell in distinct):
            return False
    if task == "classification":  # classes such as 1, 2 and "other" are text
        return all(map(is_number, distinct))
    if mostly_numbers(cells):
        return True
    if _mostly_unique(cells):
        raise (FreeTextError if is_free_text(cells, 2) else ValueError)(
            f"{table.where(target, cells[0])}: the target is text such as {cells[0]!r}, and "
            "different in most rows; choose another target, or give the task as classification"
        )
    warn_of_numeric_text(table, target, sorted(distinct))
    return False


def _inputs_of(
    table: Table, target: str, categorical: Collection[str], ignore: Collection[str]
) -> _Categories:
    categories: dict[str, list[str] | None] = {}
    for name in table.columns:
        if name == target or name in ignore:
            continue
        numeric = name not in categorical and _holds_numbers(table, name)
        if name not in categorical and (reason := _why_useless(table, name, numeric)):
            is_prose = is_free_text(table.columns[name], _WORDS_OF_PROSE)
            advice = "; to learn from it, start from a published model of text" * is_prose
            warn(f"{table.path}: left out the column {name!r}, {reason}{advice}")
        elif numeric:
            categories[name] = None
        else:
            categories[name] = known = sorted(set(respelt(table, name).values()))
            if name not in categorical and not _POSTCODE.fullmatch(name):
                warn_of_numeric_text(table, name, known)
    if not categories:
        has_text = any(is_free_text(it, 2) for name, it in table.columns.items() if name != target)
        raise (FreeTextError if has_text else ValueError)(
            f"{table.path}: besides the target {target!r} it has no column to learn from, with "
            f"{table.separator!r} as the separator"
        )
    return categories


def _holds_numbers(table: Table, name: str) -> bool:
    """Text among numbers is a fault for `NumberColumn` to report, unless there is system in it."""
    cells = table.columns[name]
    if _POSTCODE.fullmatch(name):
        return False
    if name in table.numbers:
        return True
    if not mostly_numbers(cells):
        return False
    counts = Counter(cells[:: len(cells) // 2000 + 1])
    if sum(not is_missing(cell) for cell in counts) < 2 and _is_ticked(cells):
        return False
    text = {cell: n for cell, n in counts.items() if not (is_number(cell) or is_missing(cell))}
    codes = [cell for cell in text if re.match(r"[^\W\d]", cell)]  # "A/5 21171" beside "113803"
    if len(codes) > 10 and 10 * len(codes) > len(counts) and _mostly_unique(cells):
        return False
    grades = [cell for cell, n in text.items() if n > 2 and re.search(r"\d", cell)]  # 1, 2 and "3+"
    if text and len(grades) == len(text) and len(counts) <= 10:
        warn(f"{table.where(name, grades[0])}: taken as categories, because of {grades[0]!r}")
        return False
    return True


def _is_ticked(cells: Sequence[str]) -> bool:
    """Whether it has just one number, and gaps. The median would make every row the same."""
    counts = Counter(cells)
    numbers = [cell for cell in counts if not is_missing(cell)]
    return len(numbers) == 1 and 1 < counts[numbers[0]] < len(cells)


def _why_useless(table: Table, name: str, numeric: bool) -> str | None:
    cells = table.columns[name]
    if numeric and name in table.numbers:
        values = table.numbers[name][:_SAMPLED]
        if len(np.unique(values)) < len(values) or (values % 1).any():
            return None
    if all(map(is_missing, cells)):
        return "which is empty"
    if not numeric and _mostly_unique(cells):
        return f"whose text, such as {next(filter(category, cells))!r}, is different in most rows"
    if len(cells) < 3 or any(len(set(some)) < len(some) for some in (cells[:_SAMPLED], cells)):
        return None
    whole = [int(m[1]) for cell in cells if (m := re.fullmatch(r"(\d{1,30})([.,]0+)?", cell))]
    if numeric and len(whole) < len(cells):
        return None
    counts_rows = numeric and max(whole) - min(whole) == len(cells) - 1
    is_nameless = table.header_line is None and name == numbered_name(0)
    is_measure = numeric and re.fullmatch(r"(?i)(?!row).+index", name)  # "price index"
    may_be_data = is_nameless or (is_measure and whole != sorted(whole))
    if _IDENTIFIER.fullmatch(name) and (counts_rows or not may_be_data):
        return "which identifies the rows"
    if counts_rows and len(cells) >= 20:
        warn(f"{table.path}: the column {name!r} numbers the rows; unless that matters, ignore it")
    return None


def _samples(
    table: Table, categories: _Categories, target: str, numeric: bool, decimal: str | None
) -> tuple[NDArray[np.float64], NDArray[Any]]:
    """The inputs and the raw targets of the rows that have a target."""
    (target,) = _require(table, [target])
    y: NDArray[Any]
    if numeric:
        x = _encoded(table, {**categories, target: None}, decimal)
        x, y = x[:, :-1], x[:, -1]
        absent = np.isnan(y)
    else:
        x, spellings = _encoded(table, categories, decimal), respelt(table, target)
        y = np.array([spellings[cell] for cell in table.columns[target]])
        absent = y == ""
        _warn_of_lone_class(table, target, y[~absent])
    if absent.all():
        raise ValueError(f"{table.path}: the target column {target!r} is empty")
    if absent.any():
        first, cell = (each[int(absent.argmax())] for each in (table.lines, table.columns[target]))
        others = f", and {absent.sum() - 1} more such rows" if absent.sum() > 1 else ""
        if cell and not numeric:
            others += f"; if {cell!r} is a class, give it another name"
        warn(f"{table.path}, line {first}: left out a row with no {target!r}{others}")
    if numeric and not absent[-1] and len(y) > 5:
        _refuse_totals(table, x, y, [known is None for known in categories.values()])
    return (x[~absent], y[~absent]) if absent.any() else (np.ascontiguousarray(x), y)


def _warn_of_lone_class(table: Table, target: str, classes: NDArray[np.str_]) -> None:
    names, counts = np.unique(classes, return_counts=True)
    if 1 in counts and np.median(counts) >= 5:
        name = str(names[counts.argmin()])
        warn(f"{table.where(target, name)}: no other row has the class {name!r}; is it a typo?")


def _refuse_totals(
    table: Table, x: NDArray[np.float64], y: NDArray[np.float64], numeric: Sequence[bool]
) -> None:
    def ends_with_sums(numbers: NDArray[np.float64]) -> bool:
        last = numbers[-1]
        return bool(np.all(np.isclose(np.nansum(numbers[:-1], 0), last, 1e-4) | np.isnan(last)))

    if np.count_nonzero(y[:-1]) > 3 and ends_with_sums(y) and ends_with_sums(x[:, numeric]):
        raise ValueError(
            f"{table.path}, line {table.lines[-1]}: it is the sum of the rows above; delete it"
        )


def _encoded(table: Table, categories: _Categories, decimal: str | None) -> NDArray[np.float64]:
    """As `Columns` takes them."""
    wanted = dict(zip(_require(table, categories), categories.values(), strict=True))
    numeric = [name for name, known in wanted.items() if known is None]
    numbers = (
        table.numbers if table.numbers and decimal != "," else _numbers(table, numeric, decimal)
    )
    columns = [
        numbers[name] if known is None else codes_of(table, name, known)
        for name, known in wanted.items()
    ]
    rows = np.empty((len(table.lines), len(columns)))
    for start in range(0, len(rows), 1024):  # a block at a time, as wide rows outrun the cache
        rows[start : start + 1024] = np.array([each[start : start + 1024] for each in columns]).T
    return rows


def _numbers(table: Table, names: Sequence[str], decimal: str | None) -> dict[str, NDArray[Any]]:
    def refuse(name: str, cell: str, fault: str) -> ValueError:
        return ValueError(f"{table.where(name, cell)}: {cell!r} {fault}")

    columns = {n: NumberColumn(table.columns[n], functools.partial(refuse, n)) for n in names}
    marks = {mark for column in columns.values() for mark in column.marks}
    has_commas = any("," in "".join(table.columns[name]) for name in names)
    if not marks and not has_commas and table.separator != ";":
        marks = {"."}
    for name, column in columns.items():
        if word := column.possible_zero:
            warn(f"{table.where(name, word)}: {word!r} is taken as missing; if it means 0, write 0")
    mark = decimal or (marks.pop() if len(marks) == 1 else None)
    return {name: column.values(mark, decimal is not None) for name, column in columns.items()}
