"""Random fills."""

from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import source

COUNTER_BYTES = 16


@planner("uniform", "gaussian", signature="Tl")
@planner("integers", signature="ll")
def _fill(plan: Plan, out: View, state: View) -> None:
    counters = fill(plan, out, state, *(plan.ints or plan.reals))
    plan.launch(source("random", T=out.dtype)["advance"], 1, counters, state)


def fill(plan: Plan, out: View, state: View, first: float, second: float) -> int:
    """It leaves the state as it is, and returns the number of counters that it used."""
    code = source("random", T=out.dtype)
    block = code.constants["COUNTERS"]
    counters = ceil_div(out.size * out.dtype.itemsize, COUNTER_BYTES * block) * block
    draw = {"is_gaussian": plan.name == "gaussian", "first": first, "second": second}
    plan.launch_each(code["fill_random"], counters, out.size, counters, draw, out, state)
    return counters
