"""DataFrames as the inputs of a model, whose columns are found by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data._categories import category, codes_among
from cysinga.data._column_kinds import encoded, require
from cysinga.data._encodings import TEXT, Columns
from cysinga.data._frames import as_cell, frame_table, is_frame
from cysinga.data._labelled_texts import text_columns, texts_of
from cysinga.data._numbers import is_number
from cysinga.data._paths import listed, warn
from cysinga.data._table import dataset_of_inputs, rows_of
from cysinga.data._table_file import Table
from cysinga.data._tokenizer import Tokenizer


def from_frame(
    model: Any, caller: str, x: Any, y: Any = None, *, labelled: bool
) -> tuple[Any, Any]:
    """`y` may be the name of a column, or be left to the target that the model knows.

    In `fit`, a model that has no preprocessing learns one if the columns are not all numbers.
    """
    columns = model._expects
    if not is_frame(x) or getattr(x.columns, "has_duplicates", False):
        if isinstance(columns, Columns):
            columns._require_order(caller, x)
        return x, y
    table, target = frame_table(x), None
    if labelled and (y is None or isinstance(y, str)):
        name = y or getattr(columns, "target", None)
        if name is None:
            raise TypeError(f"{caller}: give y too: the targets, or the name of their column")
        (target,) = require(table, [name])
    inputs = [name for name in table.columns if name != target]
    if caller == "fit" and labelled and not model.class_names:
        _name_classes(model, table, y, target)
    if isinstance(columns, Columns) and not _is_encoded(table, columns):
        return rows_of(table, columns), _targets(model, table, y, target) if labelled else None
    if isinstance(columns, Tokenizer) and (columns.columns or set(inputs) - set(table.numbers)):
        names = columns.columns or text_columns(table, [target] if target else [])
        if caller == "fit" and not columns.columns:
            model.preprocessing = columns.replace(columns=names, target=target)
        return texts_of(table, names), _targets(model, table, y, target) if labelled else None
    if columns is None and caller == "fit" and not _are_numbers(x, table, inputs):
        return _learn(model, table, y, target)
    known = columns.names if isinstance(columns, Columns) else model._column_names or ()
    if set(known) & set(inputs):
        inputs = require(table, known)
    elif caller == "fit" and not isinstance(columns, Columns):
        model._column_names = inputs
    elif known and not all(map(str.isdecimal, inputs)):
        warn(
            f"{caller}: no column has one of the model's names, so they are taken in order as "
            f"{listed(known)}"
        )
    if labelled and (target is not None or (model.class_names and _is_text(table, y, None))):
        y = _targets(model, table, y, target)
    return _numbers(caller, _selected(x, inputs), table, inputs), y


def _selected(native: Any, names: Sequence[str]) -> Any:
    import narwhals.stable.v2 as nw

    frame = nw.from_native(native, eager_only=True)
    places = {as_cell(name): place for place, name in enumerate(frame.columns)}
    return frame[:, [places[name] for name in names]].to_native()


def _are_numbers(x: Any, table: Table, inputs: Sequence[str]) -> bool:
    """Whether a model can take them as they are."""
    if all(map(table.is_all_numbers, inputs)):
        return True
    array = np.asarray(_selected(x, inputs))
    return array.dtype.kind in "biuf" and not np.isnan(array).any()


def _numbers(caller: str, x: Any, table: Table, inputs: Sequence[str]) -> NDArray[Any]:
    array = np.asarray(x)
    if array.dtype.kind in "biuf":
        return array
    if others := [name for name in inputs if name not in table.numbers]:
        raise TypeError(
            f"{caller}: the column {others[0]!r} does not hold numbers, and the model has no "
            "preprocessing for a table; see data.load"
        )
    return encoded(table, dict.fromkeys(inputs), None)


def _is_encoded(table: Table, columns: Columns) -> bool:
    """Whether it is rows such as `read_rows` gives, perhaps under other names."""
    if len(table.numbers) != len(table.columns) or len(table.columns) != len(columns.names):
        return False
    if not any(map(table.find, columns.names)):
        is_plain = columns._one_hot and not any(columns.categories)
        return is_plain or all(map(str.isdecimal, table.columns))
    pairs = zip(columns.names, columns.categories, strict=True)
    coded = {name: known for name, known in pairs if known is not None}
    worded = [name for name, known in coded.items() if not any(map(is_number, known))]
    if tuple(table.columns) != columns.names or not worded:
        return False
    if not all(
        np.isin(table.numbers[name], range(-1, len(it))).all() for name, it in coded.items()
    ):
        return False
    if all("." in table.columns[name][0] for name in coded):  # floats, as those rows are
        return True
    # Integers may be the values themselves, as 1 is "yes".
    as_values = {name: codes_among(table.columns[name], known) for name, known in coded.items()}
    if any(code < 0 for name in worded for code in as_values[name].values()):
        return True
    for name, codes in as_values.items():
        if any(code != float(cell) for cell, code in codes.items()):
            warn(
                f"{table.path}: the column {name!r} is taken as values, not as indices among "
                f"{listed(coded[name])}; pass rows that are encoded already as an array"
            )
    return False


def _is_text(table: Table, y: Any, target: str | None) -> bool:
    return target not in table.numbers if target else np.asarray(y).dtype.kind in "OUT"


def _cells(table: Table, y: Any, target: str | None) -> Sequence[str]:
    cells = table.columns[target] if target else list(map(as_cell, np.ravel(y).tolist()))
    if len(cells) != len(table.lines):
        raise ValueError(f"Model: there are {len(table.lines)} rows, and {len(cells)} targets")
    _require_targets(table, np.array([not category(cell) for cell in cells]))
    return cells


def _require_targets(table: Table, is_missing: NDArray[Any]) -> None:
    for row, *_ in np.argwhere(is_missing)[:1]:
        raise ValueError(f"{table.at(row)}: it has no target; leave such rows out")


def _name_classes(model: Any, table: Table, y: Any, target: str | None) -> None:
    is_text = _is_text(table, y, target)
    if model._classifies() and (is_text or target):
        model.class_names = sorted(set(_cells(table, y, target)), key=None if is_text else float)


def _targets(model: Any, table: Table, y: Any, target: str | None) -> Any:
    names, values = model.class_names, np.asarray(y) if target is None else None
    is_one_each = values is None or values.size == len(table.lines)
    if names and is_one_each and (labels := _labels(model, table, y, target)) is not None:
        return (
            labels[:, None].astype(np.float32) if model._score_kind() == "binary_logits" else labels
        )
    if values is None:
        values = encoded(table, {str(target): TEXT}, None)[:, 0]
    if values.dtype.kind in "OUT":
        raise ValueError("Model: the targets are text, and it has no class_names to number them by")
    if len(values) == len(table.lines):
        _require_targets(table, np.isnan(values))
    is_one_number = values.ndim == 1 and (target is not None or model._target_scaling() is not None)
    return values[:, None].astype(np.float32) if is_one_number and not names else values


def _labels(model: Any, table: Table, y: Any, target: str | None) -> NDArray[np.int64] | None:
    """Classes by their names. None for numbers that are indices, as they are beside an array."""
    names, cells = model.class_names, _cells(table, y, target)
    codes = codes_among(cells, names)
    labels = np.array([codes[cell] for cell in cells], np.int64)
    is_numeric = target is None and np.asarray(y).dtype.kind in "iuf"
    if is_numeric and (labels < 0).any():
        return None
    is_named = str(getattr(y, "name", None)) == getattr(model._expects, "target", "")
    if is_numeric and not is_named and np.isin(y, range(len(names))).all():
        if (labels != np.ravel(y)).any():
            warn(
                f"Model: y is taken as indices among the classes {listed(names)}; if it has their "
                "names, give it as strings"
            )
        return None
    if unknown := [cell for cell, code in codes.items() if code < 0]:
        raise ValueError(f"Model: the class {unknown[0]!r} is not one of its own: {listed(names)}")
    return labels


def _learn(model: Any, table: Table, y: Any, target: str | None) -> tuple[Any, Any]:
    name, classifies = getattr(y, "name", None), model._classifies()
    y = _targets(model, table, y, target)
    if not classifies and y.ndim == 1:
        y = y[:, None].astype(np.float32)
    names = (model.class_names or ["unnamed"]) if classifies else None  # so that y is not scaled
    dataset = dataset_of_inputs(table, y, names, target or target_name(table, name))
    model.preprocessing = dataset.preprocessing
    return dataset.train


def target_name(table: Table, name: object) -> str | None:
    """That of a Series. One that is computed from a column keeps that column's name."""
    return None if name in (None, "") or table.find(str(name)) else str(name)
