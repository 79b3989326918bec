"""Cutting a data set into batches, without ever copying or widening the whole of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._core import copy_from_array, copy_of, host_device
from cysinga._graph.nests import leaves, map_leaves
from cysinga.device import Device
from cysinga.tensor import Tensor

__all__ = ["Samples", "as_batch", "one_batch"]

_TENSOR_INTEGERS = frozenset((tensor.uint8, tensor.int32, tensor.int64))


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
    return map_leaves(lambda x: as_batch(_as_array("train_on_batch", x), device), value, data=True)


def one_batch(value: Any, size: int, device: Device) -> Tensor | None:
    """A copy of an array or tensor that makes a single batch as it is. None for anything else."""
    if type(value) not in (np.ndarray, Tensor) or not value.ndim or not 0 < len(value) <= size:
        return None
    return copy_of(value, None, device) if type(value) is Tensor else copy_from_array(value, device)


def _as_array(caller: str, value: Any) -> Tensor | NDArray[Any]:
    if isinstance(value, Tensor):
        return value.detach()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{caller}: expected an array of numbers, not a {type(value).__name__} of {array.dtype}"
        )
    if np.ma.is_masked(value):
        raise ValueError(f"{caller}: the array has masked values; fill them in first")
    return array


def _picked(array: NDArray[Any], rows: slice | NDArray[np.int64]) -> NDArray[Any]:
    # take is quicker than indexing, but would first copy the whole of any other array.
    if isinstance(rows, slice) or not (array.flags.c_contiguous and array.flags.aligned):
        return array[rows]
    return array.take(rows, 0)


class Samples:
    """Some rows of the inputs, and of the targets if there are any."""

    def __init__(self, caller: str, *columns: Any) -> None:
        self._columns = map_leaves(lambda leaf: _as_array(caller, leaf), columns, data=True)
        shapes = [leaf.shape for leaf in leaves(self._columns)]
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
        held = round(fraction * self._count)
        if not 0 < held < self._count:
            raise ValueError(
                f"fit: validation={fraction} would hold out {held} of {self._count} samples"
            )
        # Scattered, as data often comes sorted by class. The same for every seed and every call,
        # so that a second fit does not train on what the first one validated on.
        order = np.random.RandomState(0).permutation(self._count)
        return self._taking(np.sort(order[held:])), self._taking(np.sort(order[:held]))

    def shuffled(self) -> Samples:
        return self._taking(tensor.to_numpy(tensor.permutation(self._count)))

    def batches(self, size: int, device: Device) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """The number of samples in each batch, and its columns as Tensors."""
        for start in range(0, self._count, size):
            stop = min(start + size, self._count)
            rows = slice(start, stop) if self._rows is None else self._rows[start:stop]
            yield stop - start, self._batch(rows, device)

    def _batch(self, rows: slice | NDArray[np.int64], device: Device) -> Any:
        def take(column: Any) -> Any:
            if isinstance(column, np.ndarray):
                return as_batch(_picked(column, rows), device)
            if isinstance(rows, slice):  # a copy, so that a forward cannot write to the data
                return column[rows].clone(device)
            if column.device is host_device():
                return as_batch(_picked(np.asarray(column), rows), device)
            return as_batch(column[tensor.from_numpy(rows, device=column.device)], device)

        return map_leaves(take, self._columns)

    def _taking(self, places: NDArray[np.int64]) -> Samples:
        part = object.__new__(Samples)
        part._columns, part._count = self._columns, len(places)
        part._rows = places if self._rows is None else self._rows[places]
        return part
