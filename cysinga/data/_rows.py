"""Arrays whose rows are read only when they are asked for."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cysinga._utils.cgroups import memory_limit

# An array, or any object with its `shape`, `dtype`, `len`, and indexing by a slice or by indices.
Rows = Any


class LazyRows(ABC):
    """Indexed like an array, along the first axis. ``np.asarray`` reads all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if isinstance(rows, slice):
            return self._read(np.arange(*rows.indices(len(self))))
        places = np.asarray(rows)
        if places.dtype.kind == "b" and places.shape == (len(self),):
            return self._read(np.flatnonzero(places))
        if (
            isinstance(rows, tuple)
            or places.ndim > 1
            or (places.size and places.dtype.kind not in "iu")
        ):
            raise IndexError(f"these rows are read on demand, by a slice or indices, not {rows!r}")
        places = places.astype(np.int64)
        if (wrong := places[(places < -len(self)) | (places >= len(self))]).size:
            raise IndexError(f"index {wrong[0]} is out of range for {len(self)} rows")
        read = self._read(places.reshape(-1) % len(self))
        return read.reshape(places.shape + self.shape[1:])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{self.dtype} rows of shape {self.shape}, read on demand>"

    @abstractmethod
    def _read(self, places: NDArray[np.int64]) -> NDArray[Any]: ...


class _Subset(LazyRows):
    def __init__(self, source: Rows, places: NDArray[np.int64]) -> None:
        super().__init__((len(places), *source.shape[1:]), source.dtype)
        self._source, self._places = source, places

    def _read(self, places: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(self._source[self._places[places]])


def subset(source: Rows, places: NDArray[np.int64]) -> Rows:
    """Some of the rows. Those that are on disk stay there."""
    return source[places] if type(source) is np.ndarray else _Subset(source, places)


def fits_in_memory(size: int) -> bool:
    """Whether this many bytes take at most a quarter of the machine's or container's memory."""
    return size <= memory_limit() // 4
