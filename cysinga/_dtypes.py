"""The table of dtypes. Cython, C, CUDA and the file formats all take theirs from it.

The build reads this file, so it imports nothing of ours. A dtype's code is its place in the table.
"""

from collections.abc import Sequence
from typing import NamedTuple


class DTypeRow(NamedTuple):
    name: str  # NumPy's
    kind: str  # b, i or f. NumPy's own is "V" for the dtypes that other packages add to it
    size: int  # in bytes
    ctype: str  # what holds one
    compute: str  # the dtype that kernels do its arithmetic in
    above: tuple[str, ...]  # the dtypes just above it in promotion
    dlpack: int
    safetensors: str
    onnx: int


# fmt: off
TABLE = (
    DTypeRow("bool",     "b", 1, "uint8_t",  "bool",    ("uint8", "int8"),       6, "BOOL", 9),
    DTypeRow("uint8",    "i", 1, "uint8_t",  "uint8",   ("int32",),              1, "U8",   2),
    DTypeRow("int8",     "i", 1, "int8_t",   "int8",    ("int32",),              0, "I8",   3),
    DTypeRow("int32",    "i", 4, "int32_t",  "int32",   ("int64",),              0, "I32",  6),
    DTypeRow("int64",    "i", 8, "int64_t",  "int64",   ("float16", "bfloat16"), 0, "I64",  7),
    DTypeRow("float16",  "f", 2, "uint16_t", "float32", ("float32",),            2, "F16",  10),
    DTypeRow("bfloat16", "f", 2, "uint16_t", "float32", ("float32",),            4, "BF16", 16),
    DTypeRow("float32",  "f", 4, "float",    "float32", ("float64",),            2, "F32",  1),
    DTypeRow("float64",  "f", 8, "double",   "float64", (),                      2, "F64",  11),
)
# fmt: on


def promotions(table: Sequence[DTypeRow] = TABLE) -> list[list[int]]:
    """The code of the result for each two dtypes: their least upper bound."""
    above = {row.name: row.above for row in table}

    def bounds(name: str) -> set[str]:
        return {name}.union(*map(bounds, above[name]))

    # The common bounds of two dtypes are exactly those of the least one.
    upper = [bounds(name) for name in above]
    return [[upper.index(a & b) for b in upper] for a in upper]
