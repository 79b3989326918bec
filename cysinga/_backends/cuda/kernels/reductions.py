"""Reductions. The output has the input's number of axes, with length 1 along those reduced."""

import numpy as np

from cysinga._backends.cuda.kernels.thread_groups import WARP, thread_groups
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
    groups = thread_groups(results, terms, side_by_side=columns, split=True, least=(16, 16))
    job = {"dtype": list(map(dtype_code, operands)), "divisor": plan.reals[0]}
    partial = plan.scratch(results * groups.parts, total) if groups.parts > 1 else None
    plan.launch(code["reduce"], *groups, kept, reduced, job, out, partial, x, centre)
    if partial is not None:
        arguments = kept, job, groups.parts, out, partial
        plan.launch_each(code["combine_parts"], results * WARP, *arguments)
