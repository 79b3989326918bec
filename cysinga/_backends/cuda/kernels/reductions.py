"""Reductions. The output has the input's number of axes, with length 1 along those reduced."""

import numpy as np

from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import (
    broadcast_strides,
    dtype_code,
    memory_order,
    strided_index,
    widest_of_kind,
)
from cysinga._core import is_float

KINDS = ("sum", "prod", "min", "max", "sum_abs", "sum_squares", "find")
WARP = 32
TERMS_PER_THREAD = 16  # fewer are not worth a thread, or a second launch
ENOUGH_BLOCKS = 1024


@planner(*KINDS, signature="*")
def _reduce(plan: Plan, out: View, x: View, centre: View | None) -> None:
    dtype = widest_of_kind(x.dtype if is_float(x.dtype) else out.dtype)
    total = np.dtype("int64") if plan.name == "find" else dtype
    code = source("reductions", T=dtype, Total=total, KIND=KINDS.index(plan.name), OPERANDS=3)
    threads = code["reduce"].threads
    order, strides = (
        memory_order(x.strides),
        [broadcast_strides(v, x.shape) for v in (out, x, centre)],
    )
    kept = strided_index(x.shape, strides, [axis for axis in order if out.shape[axis] != 1])
    reduced = strided_index(x.shape, strides, [axis for axis in order if out.shape[axis] == 1])

    results, terms = kept["size"], reduced["size"]
    by_columns = 0 < abs(kept["stride"][0][1]) < abs(reduced["stride"][0][1])
    lanes = _power_of_two(ceil_div(terms, TERMS_PER_THREAD))
    if by_columns:
        lanes = min(lanes, threads // min(_power_of_two(results), WARP))
    else:
        lanes = min(max(lanes, min(_power_of_two(terms), WARP)), threads)
    blocks = ceil_div(results, threads // lanes)
    parts = max(1, min(terms // (lanes * TERMS_PER_THREAD), ENOUGH_BLOCKS // blocks))

    job = {
        "out_dtype": dtype_code(out),
        "dtype": dtype_code(x),
        "centre_dtype": dtype_code(centre),
        "width": threads // lanes,
        "by_columns": by_columns,
        "part_length": ceil_div(terms, parts),
        "divisor": plan.reals[0],
    }
    partial = plan.scratch(results * parts, total) if parts > 1 else None
    plan.launch(code["reduce"], (blocks, parts), kept, reduced, job, out, partial, x, centre)
    if partial is not None:
        plan.launch_each(code["combine_parts"], results * WARP, kept, job, parts, out, partial)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
