"""Tables: from cells to inputs and targets, and what is learnt on the way."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cysinga._utils import validate
from cysinga.data._categories import respelt
from cysinga.data._column_kinds import (
    IDENTIFIER,
    Kinds,
    encoded,
    has_numeric_target,
    inputs_of,
    kinds_of,
    require,
)
from cysinga.data._dataset import Dataset, Part, mean_and_scale, target_scaling
from cysinga.data._encodings import TEXT, Columns
from cysinga.data._frames import PARQUET_ENDINGS, frame_table, is_frame, read_parquet
from cysinga.data._paths import PathLike, existing, listed, spelt_like, warn
from cysinga.data._preprocessing import Preprocessing, inputs_for
from cysinga.data._table_file import Table, numbered_name, read_table
from cysinga.data._targets import check_task, dataset_of

if TYPE_CHECKING:
    from cysinga._model import Model


_MOST_CATEGORIES = 256
_TARGET_NAMES = ("target", "label", "class")
_FAR_OUT = 50  # standard deviations


def load_csv(
    path: PathLike | Any,
    target: str | None = None,
    *,
    task: str | None = None,
    test: PathLike | Any = None,
    validation: PathLike | Any = None,
    categorical: Collection[str] = (),
    ignore: Collection[str] = (),
    sample_weight: str | None = None,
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
        path: A CSV or Parquet file, or a DataFrame of pandas, Polars or PyArrow.
        target: The column to predict. The default is one named target, label or class, or the
            only one that `test` lacks, or else the last.
        task: ``"classification"`` or ``"regression"``. By default the target is classes if it is
            text, or whole numbers that are named label or class, or at most 20 whole numbers that
            each occur twice on average.
        test: A second table with the same columns, to be the test part.
        validation: Likewise.
        categorical: Columns to take as categories, whatever they hold.
        ignore: Columns to leave out.
        sample_weight: The column that says how much each training row counts.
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
    target = str(target) if isinstance(target, int) and is_frame(path) else target
    if not isinstance(target, str | None):
        raise TypeError(
            f"load_csv: target is a name, such as 'price' or 'column 1', not {target!r}"
        )
    if not isinstance(preprocessing, Columns | None):
        raise ValueError(
            f"{_name_of(path)}: it is a table, and the model takes {inputs_for(preprocessing)}"
        )
    if preprocessing is not None:
        target = target or preprocessing.target
        task = task or ("regression" if preprocessing._scales_targets else "classification")
    expected = [*(preprocessing.names if preprocessing else ()), *([target] if target else ())]
    table = _open(path, encoding, separator, decimal, header, expected)
    categorical, ignore = require(table, categorical), require(table, ignore)
    weighing = require(table, [] if sample_weight is None else [sample_weight])
    ignore += weighing
    is_named = any(name and name not in ignore for name in map(table.find, _TARGET_NAMES))
    if target is None and not is_named and test is not None and table.header_line is not None:
        tested = _open(test, encoding, separator, decimal, header, list(table.columns))
        target = _withheld(table, tested, ignore)
    target = _target_of(table, ignore) if target is None else require(table, [target])[0]
    task = task or ("classification" if target in categorical else None)
    if preprocessing is None:
        categories = inputs_of(table, target, categorical, ignore)
    else:
        categories = kinds_of(preprocessing)
        inputs = set(map(table.find, categories))
        if target in inputs:
            raise ValueError(f"{target!r} is one of the model's inputs, so it cannot be the target")
        for name in inputs.intersection(ignore):
            raise ValueError(f"{name!r} is one of the model's inputs, so it cannot be ignored")
    numeric = task == "regression" or has_numeric_target(table, target, task)
    how = encoding, separator, decimal, header
    tables = {"train": table} | held_out_tables(test, validation, how, [*categories, target])
    read = {role: _samples(t, categories, target, numeric, decimal) for role, t in tables.items()}
    parts = {role: part for role, (part, _) in read.items()}
    parts = parts if numeric else spelt_alike(parts)
    found = dataset_of(table.path, parts, task, target)
    for name in weighing:
        weights = _weights(table, name, decimal)[read["train"][1]]
        found = dataclasses.replace(found, sample_weight=weights)
    if found.class_names and found.test:
        for label in np.setdiff1d(found.test[1], found.train[1])[:1]:
            name = found.class_names[label]
            warn(f"{tables['test'].path}: its class {name!r} has no training samples")
    sheet = _Sheet(**vars(found), _categories=categories, _target=target, _given=preprocessing)
    return sheet._with_training_categories()


def _weights(table: Table, name: str, decimal: str | None) -> NDArray[np.float64]:
    weights = encoded(table, {name: TEXT}, decimal)[:, 0]
    for row in np.flatnonzero(~(weights >= 0))[:1]:
        raise ValueError(f"{table.at(row)}, column {name!r}: a weight must be a number from 0 up")
    return weights


def dataset_of_inputs(
    table: Table, y: NDArray[Any], class_names: list[str] | None, target: str | None
) -> Dataset:
    """For targets that come apart from the table, and are ready for a model."""
    kinds = inputs_of(table, target, (), ())
    train = encoded(table, kinds, None), y
    sheet = _Sheet(
        train=train, class_names=class_names, _categories=kinds, _target=target, _given=None
    )
    return sheet._with_training_categories()


def dataset_of_numbers(x: NDArray[Any], y: NDArray[Any], class_names: list[str] | None) -> Dataset:
    """Unlike plain arrays, a table may have missing values."""
    kinds = dict.fromkeys(map(numbered_name, range(x.shape[1])))
    return _Sheet(
        train=(x, y), class_names=class_names, _categories=kinds, _target=None, _given=None
    )


def _name_of(source: Any) -> str:
    return "DataFrame" if is_frame(source) else str(source)


def held_out_tables(
    test: Any, validation: Any, how: Any, expected: Sequence[str]
) -> dict[str, Table]:
    """By their roles. `how` are the arguments of `_open`, and the target is the last expected."""
    tables: dict[str, Table] = {}
    for file in (each for each in (test, validation) if is_frame(each) or each):
        other = _open(file, how[0], how[1], how[2], how[3], expected)
        if other.find(expected[-1]) is None:  # as in competitions
            warn(
                f"{_name_of(file)}: left out, as it has no column {expected[-1]!r}, which is the "
                "target"
            )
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
    path: PathLike | Any,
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
        raise ValueError(
            f"{_name_of(path)}: it is a table, and the model's preprocessing has no columns"
        )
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
    return rows_of(table, columns, decimal)


def rows_of(table: Table, columns: Columns, decimal: str | None = None) -> NDArray[np.float64]:
    rows = encoded(table, kinds_of(columns), decimal)
    _warn_of_other_units(table, rows, columns)
    return rows


def read_column(path: PathLike, columns: Columns, name: str, **options: Any) -> list[str]:
    """The cells of any column, for the rows that `read_rows` gives."""
    table = _open_for(path, columns, **options)
    return list(table.columns[require(table, [name])[0]])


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
            f"{table.at(row)}, column {columns.names[place]!r}: "
            f"{rows[row, place]:g} is far from the {mean[place]:.3g} ± {1 / scale[place]:.3g} of "
            "training; is it in other units?"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Sheet(Dataset):
    _categories: Kinds
    _target: str | None
    _given: Columns | None

    def _learn(self) -> Preprocessing:
        if self._given is not None:
            return self._given
        x, y = self.train
        fill, mean, scale = zip(*map(column_statistics, x.T), strict=True)
        kinds = self._categories.values()
        numeric = [not isinstance(kind, list) for kind in kinds]
        return Columns(
            names=list(self._categories),
            categories=[kind if isinstance(kind, list) else None for kind in kinds],
            formats=[None if isinstance(kind, list) else kind for kind in kinds],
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
            if not isinstance(known, list) or self._given is not None:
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
    if is_frame(path):
        return frame_table(path)
    if str(path).lower().endswith(PARQUET_ENDINGS):
        return read_parquet(existing(path))
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if header is not None:
        header = validate.integer(str(path), "header", header, minimum=0)
    elif _are_numbered(expected):
        header = 0
    return read_table(existing(path), encoding, separator, header, expected, categories)


def _target_of(table: Table, ignore: Collection[str]) -> str:
    named = filter(None, map(table.find, _TARGET_NAMES))
    candidates = [*named, *reversed(table.columns)]
    return next((name for name in candidates if name not in ignore), candidates[0])


def _withheld(table: Table, tested: Table, ignore: Collection[str]) -> str | None:
    """A competition's test part lacks just the answers."""
    lacking = [name for name in table.columns if not tested.find(name) and name not in ignore]
    lacking = [name for name in lacking if not IDENTIFIER.fullmatch(name)]
    return lacking[0] if len(lacking) == 1 else None


def _samples(
    table: Table, categories: Kinds, target: str, numeric: bool, decimal: str | None
) -> tuple[Part, NDArray[np.bool_]]:
    """The inputs and the raw targets of the rows that have a target, and which rows those are."""
    (target,) = require(table, [target])
    y: NDArray[Any]
    if numeric:
        x = encoded(table, {**categories, target: TEXT}, decimal)
        x, y = x[:, :-1], x[:, -1]
        absent = np.isnan(y)
    else:
        x, spellings = encoded(table, categories, decimal), respelt(table, target)
        y = np.array([spellings[cell] for cell in table.columns[target]])
        absent = y == ""
        _warn_of_lone_class(table, target, y[~absent])
    if absent.all():
        raise ValueError(f"{table.path}: the target column {target!r} is empty")
    if absent.any():
        first = int(absent.argmax())
        cell = table.columns[target][first]
        others = f", and {absent.sum() - 1} more such rows" if absent.sum() > 1 else ""
        if cell and not numeric:
            others += f"; if {cell!r} is a class, give it another name"
        warn(f"{table.at(first)}: left out a row with no {target!r}{others}")
    if numeric and not absent[-1] and len(y) > 5:
        _refuse_totals(table, x, y, [kind in (None, TEXT) for kind in categories.values()])
    return (x[~absent], y[~absent]) if absent.any() else (np.ascontiguousarray(x), y), ~absent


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
        raise ValueError(f"{table.at(-1)}: it is the sum of the rows above; delete it")
