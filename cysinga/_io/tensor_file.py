"""Safetensors files, read and written one tensor at a time.

The safetensors package checks each header. It cannot write without holding every tensor on the
host, so the bytes are moved here.
"""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cysinga import tensor
from cysinga._dtypes import TABLE
from cysinga._utils.files import write_atomically
from cysinga.tensor import Tensor

# A file may also have integers that no tensor has, which are converted as they are loaded.
_DTYPES = {"I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "U64": "uint64"}
_DTYPES |= {row.safetensors: row.name for row in TABLE}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


class StoredTensor:
    """An entry of an open file. ``np.asarray`` reads it."""

    def __init__(self, file: BinaryIO, start: int, name: str, entry: Mapping[str, Any]) -> None:
        self.shape: tuple[int, ...] = tuple(entry["shape"])
        self._file, self._start, self._code = file, start + entry["data_offsets"][0], entry["dtype"]
        if self._code not in _DTYPES:
            raise ValueError(f"{name} has the dtype {self._code}, which cysinga cannot read")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = np.empty(self.shape, _DTYPES[self._code])
        self._file.seek(self._start)
        if self._file.readinto(_bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError("it was cut off while it was being read")
        return array if dtype is None else array.astype(dtype, copy=False)


@contextmanager
def opened(path: str) -> Iterator[tuple[dict[str, StoredTensor], dict[str, str]]]:
    """A file's entries, which can be read within the ``with`` block, and its metadata."""
    import safetensors

    with open(path, "rb") as file:
        try:
            with safetensors.safe_open(path, framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            if file.read(4) == b"PK\x03\x04":
                raise ValueError(
                    "it is a zip archive, not a safetensors file; if torch.save wrote it, save the "
                    "state dict with safetensors.torch.save_file instead"
                ) from None
            if str(path).lower().endswith(".onnx"):
                raise ValueError("an ONNX file is read by cysinga.onnx.load") from None
            raise ValueError(f"it is cut off, or not a safetensors file ({error})") from None
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        metadata = header.pop(_METADATA, None) or {}
        entries = {name: StoredTensor(file, 8 + length, name, it) for name, it in header.items()}
        yield entries, metadata


def write(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> None:
    """The file appears whole or not at all. Equal contents give equal bytes."""
    # Widest first, so that each is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    end = 0
    for name in names:
        value = tensors[name]
        start, end = end, end + value.size * value.dtype.itemsize
        code = _CODES[value.dtype]
        header[name] = {"dtype": code, "shape": value.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    contents = (_bytes_of(tensor.to_numpy(tensors[name])) for name in names)
    write_atomically(path, itertools.chain([len(text).to_bytes(8, "little") + text], contents))


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
