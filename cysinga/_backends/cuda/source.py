"""Specialising a .cu file, and reading its kernels' parameters from their declarations."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from cysinga._core import DTYPES, compute_dtype
from cysinga._dtypes import TABLE

DType = np.dtype[Any]

_NUMBERS: dict[str, DType] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "bool": "bool", "u8": "uint8", "int": "int32", "u32": "uint32", "i64": "int64",
        "u64": "uint64", "i8": "int8", "u16": "uint16", "float": "float32", "double": "float64",
        "float16": "float16", "bfloat16": "bfloat16",
    }.items()
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in _NUMBERS.items()}
RAW_16_BITS = len(TABLE)  # a code beside the dtypes'. Going through float would change a NaN


class Parameter(NamedTuple):
    name: str
    dtype: DType | None  # of the value, or of what is pointed to. None is void
    is_pointer: bool
    is_const: bool


@dataclass(frozen=True, eq=False)
class Kernel:
    source: str
    name: str
    threads: int  # in a block
    parameters: tuple[Parameter, ...]


class Source:
    """The text to compile, with its `constants` and, as items, its kernels."""

    def __init__(self, text: str) -> None:
        self.text = text
        code = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.S)
        self.constants = {
            name: int(value) for name, value in re.findall(r"constexpr int (\w+) = (-?\d+);", code)
        }
        self._types = dict(_NUMBERS)
        for known, name in re.findall(r"^typedef (\w+) (\w+);", code, re.M):
            self._types[name] = self._types[known]
        self._structs = dict(re.findall(r"^struct (\w+) \{([^{}]*)\};", code, re.M))
        self.kernels = {
            name: Kernel(text, name, self._number(threads), tuple(self._parameters(parameters)))
            for threads, name, parameters in re.findall(
                r"^KERNEL\((\w+)[^)]*\)\s+(\w+)\(([^)]*)\)", code, re.M
            )
        }

    def __getitem__(self, name: str) -> Kernel:
        return self.kernels[name]

    def _number(self, word: str) -> int:
        return int(word) if word.isdecimal() else self.constants[word]

    def _parameters(self, declarations: str) -> Iterator[Parameter]:
        for declaration in declarations.split(","):
            *_, kind, name = words = re.findall(r"\w+", declaration.replace("__restrict__", ""))
            dtype = None if kind == "void" else self._type(kind)
            yield Parameter(name, dtype, "*" in declaration, words[0] == "const")

    def _type(self, name: str) -> DType:
        if name not in self._types:
            fields = [
                (field, self._type(kind), tuple(map(self._number, re.findall(r"\w+", lengths))))
                for kind, names in re.findall(r"(\w+) ([^;]+);", self._structs[name])
                for field, lengths in re.findall(r"(\w+)((?:\[\w+\])*)", names)
            ]
            self._types[name] = np.dtype(fields, align=True)
        return self._types[name]


@functools.cache
def source(file: str, **settings: DType | int | str) -> Source:
    """kernels/`file`.cu, in which each setting is a type, an int constant, or a macro.

    A `T` of 16 bits is how activations are stored, `Item`, and kernels then compute in float.
    """
    if isinstance(dtype := settings.get("T"), np.dtype):
        computed = compute_dtype(dtype) if dtype in DTYPES else dtype
        settings = {"Item": dtype, **settings, "T": computed}
    lines = [_expanded("common.cuh", seen := set[str]()), *_dtype_definitions()]
    for name, value in settings.items():
        if isinstance(value, np.dtype):
            lines.append(f"typedef {_NAMES[value]} {name};")
        elif isinstance(value, str):
            lines.append(f"#define {name} {value}")
        else:
            lines.append(f"constexpr int {name} = {int(value)};")
    return Source("\n".join([*lines, _expanded(f"{file}.cu", seen)]))


def _dtype_definitions() -> tuple[str, str]:
    """The table, as convert.cuh reads it. What C has no number for has conversions of its own."""
    entries, floats = [], sum(1 << code for code, row in enumerate(TABLE) if row.kind == "f")
    # A load tries them in this order.
    for code, row in sorted(enumerate(TABLE), key=lambda pair: pair[1].name != "float32"):
        item = _NAMES[np.dtype(row.ctype[:-2])] if row.ctype.endswith("_t") else row.ctype
        own = _NUMBERS[item].name != row.name
        read, write = (f"from_{row.name}", f"to_{row.name}") if own else ("", f"convert<{item}>")
        entries.append(f"X({code}, {item}, {read}, {write})")
    entries.append(f"X({RAW_16_BITS}, u16, , (u16))")
    return f"#define EACH_DTYPE(X) {' '.join(entries)}", f"constexpr int FLOAT_DTYPES = {floats};"


def _expanded(file: str, seen: set[str]) -> str:
    """With each included file pasted in once, so that the text alone decides what is compiled."""
    if file in seen:
        return ""
    seen.add(file)
    return re.sub(r'^#include "(.+)"', lambda m: _expanded(m[1], seen), _read(file), flags=re.M)


@functools.cache
def _read(file: str) -> str:
    return (
        resources.files("cysinga._backends.cuda.kernels").joinpath(file).read_text(encoding="utf-8")
    )
