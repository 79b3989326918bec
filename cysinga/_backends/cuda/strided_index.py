"""Describing strided operands to a kernel: the host's half of strided_index.cuh."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cysinga._backends.cuda.launcher import HALVES, View
from cysinga._backends.cuda.source import RAW_16_BITS, DType
from cysinga._core import DTYPES, is_float

MOST_NARROW = 2**31 - 1  # the largest index that a Divisor can divide

Strides = Sequence[int]


def divisor(value: int) -> dict[str, int]:
    """A `Divisor`, with which a kernel divides by multiplying (Granlund and Montgomery, 1994)."""
    if value > MOST_NARROW:
        raise ValueError(f"cuda: a length of {value} is too large for the GPU's kernel")
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": 2**32 * (2**shift - value) // value + 1, "shift": shift}


def broadcast_strides(operand: object, shape: Sequence[int]) -> Strides:
    if not isinstance(operand, View):
        return operand if isinstance(operand, list | tuple) else [0] * len(shape)
    own = [
        stride if n != 1 else 0 for n, stride in zip(operand.shape, operand.strides, strict=True)
    ]
    return [0] * (len(shape) - len(own)) + own


def memory_order(strides: Strides) -> list[int]:
    """The axes, from the longest stride to the shortest."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def strided_index(
    shape: Sequence[int], operands: Sequence[object], axes: Iterable[int] | None = None
) -> dict[str, Any]:
    """A `StridedIndex` along `axes`, of which the last is quickest. Contiguous ones are merged.

    An operand is a View, its strides, or neither. By default the axes follow the first in memory.
    """
    broadcast = [broadcast_strides(x, shape) for x in operands]
    axes = memory_order(broadcast[0]) if axes is None else axes
    lengths: list[int] = []
    columns: list[list[int]] = []
    for axis in reversed([axis for axis in axes if shape[axis] != 1]):
        column = [strides[axis] for strides in broadcast]
        if columns and column == [stride * lengths[-1] for stride in columns[-1]]:
            lengths[-1] *= shape[axis]
        else:
            lengths.append(shape[axis])
            columns.append(column)
    if not lengths:
        lengths, columns = [1], [[0] * len(operands)]
    size = math.prod(lengths)
    is_narrow = size <= MOST_NARROW and max(lengths) <= MOST_NARROW
    return {
        "size": size,
        "ndim": len(lengths),
        "is_narrow": is_narrow,
        "length": lengths,
        "by": list(map(divisor, lengths)) if is_narrow else [],
        "stride": columns,
    }


def dtype_code(operand: object) -> int:
    """For `load` and `store`."""
    if not isinstance(operand, View):
        return -1
    return RAW_16_BITS if operand.dtype == np.uint16 else DTYPES.index(operand.dtype)


def as_bits(*views: View) -> Sequence[View]:
    """For moving values. Between floats of the same 16 bits, there is then no conversion."""
    if views[0].dtype not in HALVES or any(x.dtype != views[0].dtype for x in views):
        return views
    return [x._replace(dtype=np.dtype("uint16")) for x in views]


def widest(dtype: DType) -> DType:
    return np.dtype("float64" if is_float(dtype) else "int64")
