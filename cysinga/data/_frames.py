"""DataFrames and Parquet files as tables, so that the rules for CSV files hold for them too."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga._utils.extras import imported
from cysinga.data._table_file import Table, distinct_titles

PARQUET_ENDINGS = (".parquet", ".pq")


def is_frame(value: object) -> bool:
    """Whether it is a DataFrame of pandas, Polars, PyArrow or another that Narwhals knows."""
    if not hasattr(type(value), "columns"):
        return False
    import narwhals.stable.v2 as nw

    return isinstance(nw.from_native(value, pass_through=True), nw.DataFrame)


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


def _text(value: object) -> str:
    return unicodedata.normalize("NFC", str(value)).strip()


def _written(column: Any) -> list[str]:
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return ["" if is_null or value != value else _text(value) for value, is_null in pairs]


def _numbers(column: Any) -> NDArray[np.float64]:
    import narwhals.stable.v2 as nw

    values = np.asarray(column.cast(nw.Float64).to_numpy(), np.float64)
    if column.dtype == nw.Float32:  # a file has its shortest digits
        distinct, places = np.unique(values.astype(np.float32), return_inverse=True)
        values = distinct.astype(str).astype(np.float64)[places]
    return values


def frame_table(native: Any, source: str | Path = "DataFrame") -> Table:
    import narwhals.stable.v2 as nw

    frame = nw.from_native(native, eager_only=True)
    if not len(frame) or not frame.columns:
        raise ValueError(f"{source}: it is empty")
    table = Table(Path(source), ",", {}, range(1, len(frame) + 1), 0, unit="row")
    names = distinct_titles(str(source), list(map(_text, frame.columns)))
    for name, column in zip(names, frame.iter_columns(), strict=True):
        dtype = column.dtype
        if dtype == nw.Duration:
            column = column.dt.total_milliseconds() / 1000
        table.columns[name] = _Cells(len(frame), partial(_written, column))
        if dtype.is_nested() or column.is_null().all():
            continue
        if column.dtype.is_numeric():
            table.types[name], table.numbers[name] = "numbers", _numbers(column)
        elif dtype in (nw.Categorical, nw.Enum):
            table.types[name] = "categories"
        elif dtype in (nw.Date, nw.Datetime, nw.String):
            table.types[name] = "text" if dtype == nw.String else "dates"
    return table


def read_parquet(path: Path) -> Table:
    parquet = imported("pyarrow.parquet", "parquet")
    try:
        found = parquet.read_table(path)
    except (OSError, ValueError, NotImplementedError) as error:
        raise ValueError(f"{path}: it does not read as Parquet: {error}") from None
    # pandas keeps its index in such columns.
    kept = [name for name in found.column_names if not name.startswith("__index_level_")]
    return frame_table(found.select(kept), path)
