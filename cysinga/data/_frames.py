"""DataFrames and Parquet files as tables, so that the rules for CSV files hold for them too."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga._utils.extras import imported
from cysinga.data._paths import library_errors
from cysinga.data._rows import fits_in_memory
from cysinga.data._table_file import Table, distinct_titles

PARQUET_ENDINGS = (".parquet", ".pq")


def is_frame(value: object) -> bool:
    """Whether it is a DataFrame of pandas, Polars, PyArrow or another that Narwhals knows."""
    if not hasattr(type(value), "columns"):
        return False
    import narwhals.stable.v2 as nw

    return nw.dependencies.is_into_dataframe(value)


class _Cells(Sequence[str]):
    """As a CSV file would have them. They are written only if somebody asks."""

    def __init__(self, length: int, write: Callable[[], list[str]]) -> None:
        self._length, self._write = length, write

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    @cached_property
    def _cells(self) -> list[str]:
        return self._write()


def as_cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return unicodedata.normalize("NFC", str(value)).strip()


def _written(column: Any, problem: str) -> list[str]:
    with library_errors(problem):
        pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
        return ["" if is_null else as_cell(value) for value, is_null in pairs]


def _seconds(column: Any) -> Any:
    if column.dtype.time_unit == "ns":
        return column.dt.total_nanoseconds() / 1e9
    if column.dtype.time_unit == "us":
        return column.dt.total_microseconds() / 1e6
    return column.dt.total_milliseconds() / 1e3


def _numbers(column: Any) -> NDArray[np.float64]:
    import narwhals.stable.v2 as nw

    # Arrow would refuse to round long integers, such as identifiers.
    numbers = column if column.dtype in (nw.Int64, nw.UInt64) else column.cast(nw.Float64)
    values = np.asarray(numbers.to_numpy(), np.float64)
    if column.dtype == nw.Float32:  # a file has its shortest digits
        distinct, places = np.unique(values.astype(np.float32), return_inverse=True)
        values = distinct.astype(str).astype(np.float64)[places]
    return values


def _as_pandas_writes_it(frame: Any) -> Any:
    """Arrow has pandas's index as its last columns. One with a name goes first, and others go."""
    noted = getattr(getattr(frame.to_native(), "schema", None), "pandas_metadata", None) or {}
    index = [name for name in noted.get("index_columns", ()) if name in frame.columns]
    named = [name for name in index if not name.startswith("__index_level_")]
    return frame.select(named + [it for it in frame.columns if it not in index]) if index else frame


def frame_table(native: Any, source: str | Path = "DataFrame") -> Table:
    import narwhals.stable.v2 as nw

    with library_errors(f"{source}: its columns cannot be read"):
        frame = _as_pandas_writes_it(nw.from_native(native, eager_only=True))
    if not len(frame) or not frame.columns:
        raise ValueError(f"{source}: it is empty")
    table = Table(Path(source), ",", {}, range(1, len(frame) + 1), 0, unit="row")
    names = distinct_titles(str(source), list(map(as_cell, frame.columns)))
    for name, column in zip(names, frame.iter_columns(), strict=True):
        with library_errors(problem := f"{source}: the column {name!r} cannot be read"):
            column = _seconds(column) if column.dtype == nw.Duration else column
            table.columns[name] = _Cells(len(frame), partial(_written, column, problem))
            if (dtype := column.dtype).is_nested() or column.is_null().all():
                continue
            if dtype.is_numeric():
                table.types[name], table.numbers[name] = "numbers", _numbers(column)
            elif dtype in (nw.Categorical, nw.Enum):
                table.types[name] = "categories"
            elif dtype in (nw.Date, nw.Datetime):
                table.types[name] = "dates"
            elif dtype in (nw.String, nw.Boolean):
                table.types[name] = "text" if dtype == nw.String else "booleans"
    return table


def read_parquet(path: Path) -> Table:
    parquet = imported("pyarrow.parquet", "parquet")
    with library_errors(problem := f"{path}: it does not read as Parquet"):
        stored = parquet.ParquetDataset(path)
        groups = [group for part in stored.fragments for group in part.row_groups]
        cells = sum(group.num_rows for group in groups) * len(stored.schema)
    if not fits_in_memory(8 * cells):  # a few bytes can stand for any number of equal values
        raise ValueError(f"{path}: its {cells:,} values are too many for the memory; use a part")
    with library_errors(problem):
        found = stored.read()
    return frame_table(found, path)
