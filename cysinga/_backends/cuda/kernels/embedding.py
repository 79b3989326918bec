"""The gradient of an embedding."""

from cysinga._backends.cuda.kernels.sorting import sorted_order
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source


@planner("embedding_gradient", signature="TTl")
def _gradient(plan: Plan, table: View, dy: View, ids: View) -> None:
    """All are contiguous. The int is the id to leave out, or -1."""
    code, (rows, features) = source("embedding", T=table.dtype), table.shape
    order = sorted_order(plan, ids._replace(shape=(1, ids.size), strides=(ids.size, 1)))
    bounds = plan.scratch(rows + 1, "int64")
    plan.launch_each(code["find_bounds"], rows + 1, rows, ids.size, bounds, ids, order)
    sizes = table.size, features, plan.ints[0]
    plan.launch_each(code["sum_tokens"], table.size, *sizes, table, dy, bounds, order)
