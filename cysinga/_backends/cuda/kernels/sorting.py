"""Sorting."""

from cysinga._backends.cuda.kernels.elementwise import copy
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import dtype_code


def sorted_order(plan: Plan, rows: View, *, descending: bool = False) -> View:
    """For each row of a contiguous matrix, its indices in stable order of value."""
    code, size, length = source("sorting"), rows.size, rows.shape[1]
    run = code.constants["FIRST_RUN"]

    def buffers() -> tuple[View, View]:
        return plan.scratch(rows.shape, "uint64"), plan.scratch(rows.shape, "int64")

    ready = buffers()
    spare = buffers() if length > run else ready
    dtype = dtype_code(rows)
    plan.launch_each(code["rank_runs"], size, size, length, dtype, descending, *ready, rows)
    while run < length:
        plan.launch_each(code["merge_runs"], size, size, length, run, *spare, *ready)
        ready, spare, run = spare, ready, 2 * run
    return ready[1]


@planner("argsort", signature="l*")
def _argsort(plan: Plan, out: View, rows: View) -> None:
    order = sorted_order(plan, rows, descending=bool(plan.ints[0]))
    copy(plan, out, order._replace(shape=out.shape))
