"""Random fills."""

from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import source

COUNTER_BYTES = 16


@planner("uniform", "gaussian", signature="Tl")
@planner("integers", signature="ll")
def _fill(plan: Plan, out: View, state: View) -> None:
    code, (first, second) = source("random", T=out.dtype), plan.ints or plan.reals
    block = code.constants["COUNTERS"]
    counters = ceil_div(out.size * out.dtype.itemsize, COUNTER_BYTES * block) * block
    draw = {"is_gaussian": plan.name == "gaussian", "first": first, "second": second}
    plan.launch_each(code["fill_random"], counters, out.size, counters, draw, out, state)
    plan.launch(code["advance"], 1, counters, state)
