"""The tensors of an ONNX file. What one claims to hold is checked before any memory is taken."""

import math
import os
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cysinga._dtypes import TABLE
from cysinga.onnx._operators.table import Array

DTYPES = {row.onnx: row.name for row in TABLE}


def dtype_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return DTYPES.get(code) or (TensorProto.DataType.Name(code).lower() if known else str(code))


def to_array(proto: TensorProto, name: str, folder: Path | None) -> Array:
    """The values of a tensor that has one of `DTYPES`. `folder` is the model's, if it has one."""
    shape, dtype = tuple(proto.dims), np.dtype(DTYPES[proto.data_type]).newbyteorder("<")
    if any(length < 0 for length in shape):
        raise ValueError(f"tensor {name!r} has the shape {shape}")
    size = math.prod(shape)

    def require(held: int, claimed: int, unit: str) -> None:
        if held != claimed:
            raise ValueError(
                f"tensor {name!r} of shape {shape} needs {claimed} {unit}, but has {held}"
            )

    if proto.data_location == TensorProto.EXTERNAL:
        entries = {entry.key: entry.value for entry in proto.external_data}
        path = _external_file(entries.get("location", ""), name, folder)
        numbers = entries.get("offset", "0"), entries.get("length", str(size * dtype.itemsize))
        if not all(number.isdecimal() for number in numbers):
            raise ValueError(f"tensor {name!r} has the offset and length {numbers}")
        offset, length = map(int, numbers)
        require(min(length, max(path.stat().st_size - offset, 0)), size * dtype.itemsize, "bytes")
        array = np.fromfile(path, dtype, size, offset=offset if size else 0)
    elif proto.HasField("raw_data"):
        content = proto.raw_data
        require(len(content), size * dtype.itemsize, "bytes")
        array = np.frombuffer(content, dtype)
    else:
        require(len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type))), size, "values")
        array = numpy_helper.to_array(proto)
    # A bool may be any byte in a file, and is 0 or 1 in a kernel.
    return (array.view(np.uint8) != 0 if dtype.kind == "b" else array).reshape(shape)


def _external_file(location: str, name: str, folder: Path | None) -> Path:
    if folder is None:
        raise ValueError(f"tensor {name!r} is in an external file; give the model's path")
    path = Path(os.path.realpath(folder / location))
    if os.path.isabs(location) or not path.is_relative_to(os.path.realpath(folder)):
        raise ValueError(f"tensor {name!r} is in {location!r}, which is outside the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"tensor {name!r} is in {folder / location}, which is not a file")
    return path
