"""Reductions. The output has the input's number of axes, with length 1 along those reduced."""

from typing import Any

import numpy as np

from cysinga._backends.cuda.kernels.elementwise import LARGE
from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.thread_groups import WARP, summing_source, thread_groups
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import dtype_code, memory_order, strided_index, widest
from cysinga._core import is_float

KINDS = ("sum", "prod", "min", "max", "sum_abs", "sum_squares", "find")


@planner(*KINDS, signature="*")
def _reduce(plan: Plan, out: View, x: View, centre: View | None) -> None:
    dtype = widest(x.dtype if is_float(x.dtype) else out.dtype)
    total = np.dtype("int64") if plan.name == "find" else dtype
    code = source("reductions", T=dtype, Total=total, KIND=KINDS.index(plan.name), OPERANDS=3)
    order, operands = memory_order(x.strides), (out, x, centre)
    kept = strided_index(x.shape, operands, [axis for axis in order if out.shape[axis] != 1])
    reduced = strided_index(x.shape, operands, [axis for axis in order if out.shape[axis] == 1])

    results, terms = kept["size"], reduced["size"]
    columns = results if 0 < abs(kept["stride"][0][1]) < abs(reduced["stride"][0][1]) else 1
    job = {"dtype": list(map(dtype_code, operands)), "divisor": plan.reals[0]}
    partial = _sum_runs(plan, x, kept, reduced) if centre is None else None
    if partial is None:
        groups = thread_groups(results, terms, side_by_side=columns, split=True, least=(16, 16))
        partial = plan.scratch((results, groups.parts), total) if groups.parts > 1 else None
        plan.launch(code["reduce"], *groups, kept, reduced, job, out, partial, x, centre)
    if partial is not None:
        parts = partial.shape[1]
        threads = results * (WARP if parts > 1 else 1)
        plan.launch_each(code["combine_parts"], threads, kept, job, parts, out, partial)


def _sum_runs(plan: Plan, x: View, kept: dict[str, Any], reduced: dict[str, Any]) -> View | None:
    """The parts of a large sum of floats, if its layout suits sums.cu."""
    is_sum = plan.name in ("sum", "sum_squares") and is_float(x.dtype)
    if not is_sum or x.size < LARGE or reduced["ndim"] > 1:
        return None
    wide, results, terms = run_length(x.dtype), kept["size"], reduced["size"]
    stride, between = reduced["stride"][0][1], [strides[1] for strides in kept["stride"]]
    if stride == 1 and not any(n % wide for n in (terms, *between)):
        along, stride = True, wide
        groups = thread_groups(results, terms // wide, split=True, least=(8, 8))
    elif between[0] == 1 and not any(n % wide for n in (kept["length"][0], stride, *between[1:])):
        along, runs = False, kept["length"][0] // wide
        groups = thread_groups(
            results // wide, terms, side_by_side=max(runs, 2), split=True, least=(8, 8)
        )
    else:
        return None
    settings = {"SQUARES": plan.name == "sum_squares", "IS_ALIGNED": x.is_aligned, "OPERANDS": 3}
    partial = plan.scratch((results, groups.parts), "float64")
    kernel = summing_source("sums", x.dtype, **settings)["sum_runs"]
    plan.launch(kernel, *groups, kept, along, stride, partial, x)
    return partial
