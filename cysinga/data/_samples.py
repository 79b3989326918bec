"""Cutting a data set into batches, without ever copying or widening the whole of it."""

from __future__ import annotations

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._core import copy_from_array, copy_of, host_device
from cysinga._distributed.process_group import ProcessGroup
from cysinga._distributed.shards import rows_of
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga._utils.prefetch import prefetched
from cysinga.device import Device
from cysinga.tensor import Tensor

_Rows = slice | NDArray[np.int64]
# The number of samples in each whole batch, and this rank's shard of its columns as Tensors.
Epoch = Generator[tuple[int, Any], None, None]

_TENSOR_INTEGERS = frozenset((tensor.uint8, tensor.int32, tensor.int64))
_BATCHES_AHEAD = 2
_GPU_FRACTION = 0.25  # of its free memory. Larger data goes there a batch at a time
# A fingerprint covers all of an array up to this size, and evenly spaced rows of anything else.
_FINGERPRINT_BYTES, _FINGERPRINT_LAZY_ROWS = 1 << 28, 16
_CHUNK_BYTES = 1 << 20


class Column(ABC):
    """Samples that make their own batches, whose shapes need not start with the number of rows."""

    shape: tuple[int]

    @abstractmethod
    def batch(self, rows: NDArray[np.int64], device: Device) -> Any: ...

    @abstractmethod
    def fingerprint(self) -> list[Any]: ...


def is_lazy(value: Any) -> bool:
    """Whether it reads rows on demand, as a folder of images or an HDF5 dataset does."""
    if isinstance(value, np.ndarray | np.generic | Tensor) or hasattr(value, "iloc"):
        return False  # pandas would take the row numbers for labels
    if not all(hasattr(value, name) for name in ("shape", "dtype", "__len__", "__getitem__")):
        return False
    try:
        np.dtype(value.dtype)
    except TypeError:  # another library's tensor
        return False
    return True


def as_batch(value: Any, device: Device) -> Any:
    """Tensors on `device`, with no history, from arrays or tensors."""
    if type(value) is np.ndarray and (quick := copy_from_array(value, device)) is not None:
        return quick
    if isinstance(value, Tensor):
        batch = value.detach() if value.requires_grad else value
        return batch if batch.device is device else batch.clone(device)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "iu" and value.dtype not in _TENSOR_INTEGERS:
            if value.size and int(value.max()) >= 2**63:
                raise ValueError(f"Model: the input {value.max()} is too large for int64")
            value = value.astype(np.int64)
        return tensor.from_numpy(value, device=device)
    return tree_map(lambda x: as_batch(_as_array("train_on_batch", x), device), value, data=True)


def one_batch(value: Any, size: int, device: Device) -> Tensor | None:
    """A copy of an array or tensor that makes a single batch as it is. None for anything else."""
    if type(value) not in (np.ndarray, Tensor) or not value.ndim or not 0 < len(value) <= size:
        return None
    return copy_of(value, None, device) if type(value) is Tensor else copy_from_array(value, device)


def _as_array(caller: str, value: Any) -> Tensor | NDArray[Any]:
    if isinstance(value, Tensor):
        return value.detach()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype != tensor.bfloat16:
        advice = "; data.read_images and data.read_rows read files" * (array.dtype.kind == "U")
        raise TypeError(
            f"{caller}: expected an array of numbers, not a {type(value).__name__} of "
            f"{array.dtype}{advice}"
        )
    if np.ma.is_masked(value):
        raise ValueError(f"{caller}: the array has masked values; fill them in first")
    return array


def _picked(array: NDArray[Any], rows: _Rows) -> NDArray[Any]:
    # take is quicker than indexing, but would first copy the whole of any other array.
    if isinstance(rows, slice) or not (array.flags.c_contiguous and array.flags.aligned):
        return array[rows]
    return array.take(rows, 0)


def _fetched(source: Any, rows: _Rows, caller: str) -> Any:
    """Rows of a lazy source, which is asked for them in rising order, as HDF5 demands."""
    if isinstance(rows, slice):
        count, batch = rows.stop - rows.start, _as_array(caller, source[rows])
    else:
        order = np.argsort(rows)
        count, batch = len(rows), _as_array(caller, source[rows[order]])
    if batch.shape[:1] != (count,):
        raise ValueError(
            f"{caller}: asked for {count} rows, the {type(source).__name__} gave {batch.shape}"
        )
    # A copy either way, since the source may read the next batch into the same memory.
    return copy.deepcopy(batch) if isinstance(rows, slice) else batch[np.argsort(order)]


def fingerprint(column: Any) -> list[Any]:
    """The shape, dtype and checksum of an array, a tensor or a lazy source."""
    if isinstance(column, Column):
        return column.fingerprint()
    count, dtype = len(column), np.dtype(column.dtype)
    row_bytes = max(1, dtype.itemsize * int(np.prod(column.shape[1:])))
    wanted = _FINGERPRINT_LAZY_ROWS if is_lazy(column) else _FINGERPRINT_BYTES // row_bytes
    rows = np.linspace(0, count - 1, min(count, max(wanted, 2))).round().astype(np.int64)
    checksum, at_once = 0, max(1, _CHUNK_BYTES // row_bytes)
    for start in range(0, len(rows), at_once):
        part = column[rows[start : start + at_once]]
        part = tensor.to_numpy(part) if isinstance(part, Tensor) else np.asarray(part)
        content = repr(part.tolist()).encode() if part.dtype.hasobject else part.tobytes()
        checksum = zlib.crc32(content, checksum)
    return [list(map(int, column.shape)), dtype.str, checksum]


class Samples:
    """Some rows of the inputs, and of the targets if there are any."""

    def __init__(self, caller: str, *columns: Any) -> None:
        self._caller = caller
        self._columns = tree_map(
            lambda it: it if isinstance(it, Column) or is_lazy(it) else _as_array(caller, it),
            columns,
            data=True,
        )
        shapes = [tuple(leaf.shape) for leaf in tree_leaves(self._columns)]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(
                f"{caller}: the arrays must have one row per sample, but their shapes are "
                f"{', '.join(map(str, shapes))}"
            )
        self._count: int = shapes[0][0]
        self._rows: NDArray[np.int64] | None = None  # None stands for all of them, in order
        if self._count == 0:
            raise ValueError(f"{caller}: there are no samples")

    def __len__(self) -> int:
        return self._count

    def split(self, fraction: float) -> tuple[Samples, Samples]:
        """What is left, and this fraction of the samples."""
        count = round(fraction * self._count)
        if not 0 < count < self._count:
            raise ValueError(
                f"fit: validation={fraction} would hold out {count} of {self._count} samples"
            )
        # Scattered, as data often comes sorted by class. The same for every seed and every call,
        # so that a second fit does not train on what the first one validated on.
        order = np.random.RandomState(0).permutation(self._count)
        return self._taking(np.sort(order[count:])), self._taking(np.sort(order[:count]))

    def shuffled(self) -> Samples:
        return self._taking(tensor.to_numpy(tensor.permutation(self._count)))

    def keep_on(self, device: Any, moved: dict[int, Tensor]) -> None:
        """Move the arrays to a GPU, if they fit well. `moved` has those that are there, by id."""
        if device is host_device():
            return
        arrays = {id(x): x for x in tree_leaves(self._columns) if isinstance(x, np.ndarray)}
        waiting = {key: array for key, array in arrays.items() if key not in moved}
        if sum(x.nbytes for x in waiting.values()) <= _GPU_FRACTION * device._free_bytes():
            moved.update({key: as_batch(array, device) for key, array in waiting.items()})
        self._columns = tree_map(lambda column: moved.get(id(column), column), self._columns)

    def batch_count(self, size: int) -> int:
        return -(-self._count // size)

    def fingerprint(self) -> list[Any]:
        return [self._count, *map(fingerprint, tree_leaves(self._columns))]

    def batches(
        self, size: int, device: Device, group: ProcessGroup | None = None, skip: int = 0
    ) -> Epoch:
        is_slow = self._count > size and any(map(is_lazy, tree_leaves(self._columns)))
        ahead = _BATCHES_AHEAD if is_slow else 0
        with closing(prefetched(self._cut(size, group, skip), ahead)) as cuts:
            for total, rows, lazy in cuts:
                yield total, self._batch(rows, device, lazy)

    def whole(self, device: Device, group: ProcessGroup | None = None) -> Any:
        """The columns as a single batch."""
        ((_, rows, lazy),) = self._cut(self._count, group)
        return self._batch(rows, device, lazy)

    def _cut(
        self, size: int, group: ProcessGroup | None, skip: int = 0
    ) -> Iterator[tuple[int, _Rows, Any]]:
        """For each batch: its size, this rank's rows, and those of each lazy column, by its id."""
        lazy = {id(column): column for column in tree_leaves(self._columns) if is_lazy(column)}
        for start in range(skip * size, self._count, size):
            total = min(size, self._count - start)
            shard = slice(0, total) if group is None else rows_of(total, group.rank, group.size)
            span = slice(start + shard.start, start + shard.stop)
            rows = span if self._rows is None else self._rows[span]
            yield total, rows, lazy and {k: _fetched(lazy[k], rows, self._caller) for k in lazy}

    def _batch(self, rows: _Rows, device: Device, lazy: dict[int, Any]) -> Any:
        def take(column: Any) -> Any:
            if isinstance(column, np.ndarray):
                return as_batch(_picked(column, rows), device)
            if isinstance(column, Column):
                listed = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
                return column.batch(listed, device)
            if not isinstance(column, Tensor):
                return as_batch(lazy[id(column)], device)
            if isinstance(rows, slice):  # a copy, so that a forward cannot write to the data
                return column[rows].clone(device)
            if column.device is host_device():
                return as_batch(_picked(np.asarray(column), rows), device)
            return as_batch(column[tensor.from_numpy(rows, device=column.device)], device)

        return tree_map(take, self._columns)

    def _taking(self, indices: NDArray[np.int64]) -> Samples:
        part = copy.copy(self)
        part._count = len(indices)
        part._rows = indices if self._rows is None else self._rows[indices]
        return part
