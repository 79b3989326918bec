"""Copies, the rows of the elementwise table, and chains of rows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.launcher import HALVES, Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import DType, Kernel, source
from cysinga._backends.cuda.strided_index import (
    MOST_NARROW,
    as_bits,
    divisor,
    dtype_code,
    strided_index,
)
from cysinga._core import DTYPES, compute_dtype, is_float
from cysinga._ops.define import ROWS
from cysinga._ops.row import Row, variables_in

MOST_INPUTS = 6
LARGE = 1 << 15  # elements that are worth compiling a kernel for their dtypes and layout
LONG_LINE, SEGMENT, WARP = 128, 8, 32

Chain = tuple[tuple[str, tuple[int, ...]], ...]

# Each kernel of the table: its row and, for a gradient, the expression.
TABLE: dict[str, tuple[Row, str | None]] = {row.name: (row, None) for row in ROWS}
for _row in ROWS:
    for _operand, _gradient in enumerate(_row.gradients):
        if _gradient != "g":
            TABLE[_row.gradient_kernel(_operand)] = _row, _gradient


@functools.cache
def kernel_for(chain: Chain, inputs: int, dtype: DType, **special: Any) -> Kernel:
    """Values are numbered through the inputs, and then through the results of the rows."""
    values, result = [f"v[{place}]" for place in range(inputs)], dtype
    statements = []
    for name, reads in chain:
        row, gradient = TABLE[name]
        if gradient is None:
            variables = "abc"[: row.arity]
            expression = row.expression if is_float(dtype) else row.integer or row.expression
            result = np.dtype("bool") if row.rule == "compare" else dtype
        else:
            variables, expression = variables_in(gradient), gradient
        loads = "".join(f"T {v} = {values[n]}; " for v, n in zip(variables, reads, strict=False))
        values.append(f"r{len(values)}")
        statements.append(f"Result {values[-1]}; {{ {loads}{values[-1]} = {expression}; }} ")
    body = f"{''.join(statements)}return {values[-1]};"
    settings = {"NARROW": 0, "SEGMENT": 0, "NUMBERS": 0, **special, "STATEMENTS": body}
    code = source(
        "elementwise", T=dtype, Result=result, INPUTS=inputs, OPERANDS=1 + inputs, **settings
    )
    return code["elementwise"]


@planner("chain", *TABLE, signature="*")
def _rows(plan: Plan, out: View, *inputs: Any) -> None:
    chain = tuple(plan.chain) or ((plan.name, tuple(range(len(inputs)))),)
    _launch(plan, chain, DTYPES[plan.ints[0]], out, inputs)


@planner("copy", signature="*")
def copy(plan: Plan, out: View, value: View | float) -> None:
    """Broadcast and convert. Other planners use it to lay an operand out as they need it."""
    if isinstance(value, View):
        out, value = as_bits(out, value)
        dtype = value.dtype if value.dtype == np.uint16 else compute_dtype(value.dtype)
    else:
        exact = np.dtype("float64" if isinstance(value, float) else "int64")
        dtype = out.dtype if out.dtype == np.float32 else exact
    _launch(plan, (), dtype, out, (value,))


def _launch(plan: Plan, chain: Chain, dtype: DType, out: View, inputs: Sequence[Any]) -> None:
    operands = (out, *inputs)
    indexer = strided_index(out.shape, operands)
    views = [x if isinstance(x, View) else None for x in inputs]
    tensors = [(n, x) for n, x in enumerate((out, *views)) if x is not None]
    others, is_large = {x.dtype for _, x in tensors} - {dtype}, out.size >= LARGE
    special: dict[str, Any] = {}
    if is_large and dtype == np.float32 and len(others) == 1 and others <= set(HALVES):
        special = {
            "Item": others.pop(),
            "NARROW": sum(1 << n for n, x in tensors if x.dtype != dtype),
        }
    width, length = run_length(special.get("Item", dtype)), indexer["length"][0]
    is_quick = dtype.itemsize > 1 and not others
    are_aligned = all(x.is_aligned for n, x in tensors if indexer["stride"][0][n])
    packed, segments, count = 0, 1, out.size
    if is_quick and are_aligned and _fits_packs(indexer, width) and not _compares(chain):
        packed, count = out.size - out.size % width, out.size // width + width
    elif is_quick and is_large and LONG_LINE <= length <= MOST_NARROW and not _compares(chain):
        special |= {
            "SEGMENT": SEGMENT,
            "NUMBERS": sum(1 << n for n, x in enumerate(views) if not x),
        }
        segments = ceil_div(length, SEGMENT * WARP)
        packed = count = out.size // length * segments * WARP
    described = {
        "packed": packed,
        "segments": divisor(segments),
        "dtype": list(map(dtype_code, operands)),
        "number": [0 if isinstance(x, View) else x for x in inputs],
    }
    kernel = kernel_for(chain, len(inputs), dtype, **(special if packed else {}))
    views += [None] * (MOST_INPUTS - len(inputs))
    plan.launch_each(kernel, count, indexer, described, out, *views)


def _compares(chain: Chain) -> bool:
    return any(TABLE[name][0].rule == "compare" for name, _ in chain)


def _fits_packs(indexer: dict[str, Any], width: int) -> bool:
    inner, *outer = indexer["stride"]
    if inner[0] != 1 or not set(inner) <= {0, 1} or (outer and indexer["length"][0] % width):
        return False
    return not any(
        moves and stride % width
        for strides in outer
        for moves, stride in zip(inner, strides, strict=True)
    )
