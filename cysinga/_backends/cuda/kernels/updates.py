"""The optimizers' updates. A kernel takes the launch's int, reals and operands, in order."""

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import source


@planner("sgd_update", signature="TTTdd")
@planner("adaptive_update", signature="TTTTTdld")
def _update(plan: Plan, value: View, *others: View | None) -> None:
    kernel, count = source("updates", T=value.dtype)[plan.name], value.size
    arguments = count, *plan.ints, *plan.reals, value, *others, plan.faults
    plan.launch_each(kernel, ceil_div(count, run_length(value.dtype)), *arguments)
