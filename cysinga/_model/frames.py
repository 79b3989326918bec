"""DataFrames as the inputs of a model, whose columns are found by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data._categories import category, codes_among
from cysinga.data._column_kinds import encoded, require
from cysinga.data._encodings import TEXT, Columns
from cysinga.data._frames import frame_table, is_frame
from cysinga.data._paths import listed
from cysinga.data._table import dataset_of_inputs, rows_of
from cysinga.data._table_file import Table


def from_frame(
    model: Any, caller: str, x: Any, y: Any = None, *, labelled: bool
) -> tuple[Any, Any]:
    """`y` may be the name of a column, or be left to the target that the model knows.

    In `fit`, a model that has no preprocessing learns one if the columns are not all numbers.
    """
    columns = model._expects
    if not is_frame(x):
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
    is_numeric = all(map(table.is_all_numbers, inputs))
    if columns is None and caller == "fit" and not is_numeric and not _are_flags(x, table, inputs):
        return _learn(model, table, y, target)
    if isinstance(columns, Columns) and not _is_encoded(table, columns):
        by_name = target or str(getattr(y, "name", None)) == columns.target
        rows = rows_of(table, columns)
        return rows, _targets(model, table, y, target, bool(by_name)) if labelled else None
    if not isinstance(columns, Columns):
        if caller == "fit" and not set(model._column_names or ()) & set(inputs):
            model._column_names = inputs
        if set(model._column_names or ()) & set(inputs):
            inputs = require(table, model._column_names)
    if inputs != list(table.columns):
        x = _selected(x, [list(table.columns).index(name) for name in inputs])
    if labelled and (target is not None or np.asarray(y).dtype.kind in "OUT"):
        y = _targets(model, table, y, target, True)
    return _numbers(caller, x, table, inputs), y


def _selected(native: Any, places: list[int]) -> Any:
    import narwhals.stable.v2 as nw

    return nw.from_native(native, eager_only=True)[:, places].to_native()


def _are_flags(x: Any, table: Table, inputs: Sequence[str]) -> bool:
    """Whether NumPy makes of them an array that a model takes as it is."""
    return not table.types.keys() & inputs and np.asarray(x).dtype.kind == "b"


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
    """Whether it is rows such as `read_rows` gives, or else numbers under names of their own."""
    if len(table.numbers) != len(table.columns) or len(table.columns) != len(columns.names):
        return False
    if not any(map(table.find, columns.names)):
        return all(name.isdecimal() for name in table.columns) or not any(columns.categories)
    pairs = zip(columns.names, columns.categories, strict=True)
    codes = [(name, known) for name, known in pairs if known is not None]
    return (
        tuple(table.columns) == columns.names
        and any(not any(each[:1].isdigit() for each in known) for _, known in codes)
        and all("." in table.columns[name][0] for name, _ in codes)
        and all(np.isin(table.numbers[name], range(-1, len(known))).all() for name, known in codes)
    )


def _cells(table: Table, y: Any, target: str | None) -> Sequence[str]:
    cells = table.columns[target] if target else [str(it).strip() for it in np.ravel(y).tolist()]
    if len(cells) != len(table.lines):
        raise ValueError(f"Model: there are {len(table.lines)} rows, and {len(cells)} targets")
    for row in (row for row, cell in enumerate(cells) if cell == "None" or not category(cell)):
        if target is None or cells[row] != "None":
            raise ValueError(f"{table.at(row)}: it has no target; leave such rows out")
    return cells


def _targets(model: Any, table: Table, y: Any, target: str | None, by_name: bool) -> Any:
    """Classes are found by name, unless they come as bare numbers."""
    is_text = target not in table.numbers if target else np.asarray(y).dtype.kind in "OUT"
    kind, names = model._score_kind(), model.class_names
    if names and (by_name or is_text):
        cells = _cells(table, y, target)
        codes = codes_among(cells, names)
        if unknown := [cell for cell, code in codes.items() if code < 0]:
            raise ValueError(
                f"Model: the class {unknown[0]!r} is not one of its own: {listed(names)}"
            )
        labels = np.array([codes[cell] for cell in cells], np.int64)
        return labels[:, None].astype(np.float32) if kind == "binary_logits" else labels
    if target is None and is_text:
        raise ValueError("Model: the targets are text, and it has no class_names to number them by")
    values = np.asarray(y) if target is None else encoded(table, {target: TEXT}, None)[:, 0]
    if kind == "logits" and not (values % 1).any():
        return values if target is None else values.astype(np.int64)
    is_one_number = values.ndim == 1 and (target is not None or model._target_scaling() is not None)
    return values[:, None].astype(np.float32) if is_one_number and not names else values


def _learn(model: Any, table: Table, y: Any, target: str | None) -> tuple[Any, Any]:
    is_text = target not in table.numbers if target else np.asarray(y).dtype.kind in "OUT"
    classifies = is_text or model._classifies()
    if classifies and not model.class_names and (is_text or target):
        found = set(_cells(table, y, target))
        model.class_names = sorted(found, key=None if is_text else float)
    name = target or str(getattr(y, "name", None) or "target")
    y = _targets(model, table, y, target, target is not None)
    if not classifies and y.ndim == 1:
        y = y[:, None].astype(np.float32)
    names = (model.class_names or ["unnamed"]) if classifies else None  # so that y is not scaled
    dataset = dataset_of_inputs(table, y, names, name)
    model.preprocessing = dataset.preprocessing
    return dataset.train
