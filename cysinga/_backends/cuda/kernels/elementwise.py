"""Copies, the rows of the elementwise table, and chains of rows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import DType, Kernel, source
from cysinga._backends.cuda.strided_index import dtype_code, strided_index
from cysinga._core import DTYPES, compute_dtype, is_float
from cysinga._ops.define import ROWS
from cysinga._ops.row import Row, variables_in

MOST_INPUTS = 6

Chain = tuple[tuple[str, tuple[int, ...]], ...]

# Each kernel of the table: its row and, for a gradient, the expression.
TABLE: dict[str, tuple[Row, str | None]] = {row.name: (row, None) for row in ROWS}
for _row in ROWS:
    for _operand, _gradient in enumerate(_row.gradients):
        if _gradient != "g":
            TABLE[_row.gradient_kernel(_operand)] = _row, _gradient


@functools.cache
def kernel_for(chain: Chain, inputs: int, dtype: DType) -> Kernel:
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
    code = source(
        "elementwise", T=dtype, Result=result, INPUTS=inputs, OPERANDS=1 + inputs, STATEMENTS=body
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
        dtype = compute_dtype(value.dtype)
    else:
        exact = np.dtype("float64" if isinstance(value, float) else "int64")
        dtype = out.dtype if out.dtype == np.float32 else exact
    _launch(plan, (), dtype, out, (value,))


def _launch(plan: Plan, chain: Chain, dtype: DType, out: View, inputs: Sequence[Any]) -> None:
    operands = (out, *inputs)
    indexer = strided_index(out.shape, operands)
    views = [x if isinstance(x, View) else None for x in inputs]
    width = run_length(dtype)
    same_dtype = dtype.itemsize >= 4 and all(x is None or x.dtype == dtype for x in (out, *views))
    packed = out.size - out.size % width if same_dtype and _fits_packs(indexer, width) else 0
    described = {
        "packed": packed,
        "dtype": list(map(dtype_code, operands)),
        "number": [0 if isinstance(x, View) else x for x in inputs],
    }
    views += [None] * (MOST_INPUTS - len(inputs))
    count = out.size // width + width if packed else out.size
    plan.launch_each(kernel_for(chain, len(inputs), dtype), count, indexer, described, out, *views)


def _fits_packs(indexer: dict[str, Any], width: int) -> bool:
    inner, *outer = indexer["stride"]
    if inner[0] != 1 or not set(inner) <= {0, 1} or (outer and indexer["length"][0] % width):
        return False
    return not any(
        moves and stride % width
        for strides in outer
        for moves, stride in zip(inner, strides, strict=True)
    )
