"""Softmax, its cross-entropy, and ranking the right class. Every operand is contiguous."""

from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.launcher import Plan, View, planner


@planner("softmax")
def _softmax(plan: Plan, y: View, x: View) -> None:
    outer, length, inner = x.shape
    rows = thread_groups(outer * inner, length, side_by_side=inner)
    code = summing_source("classification", x.dtype)
    plan.launch(code["softmax"], *rows, inner, *plan.ints, y, x)


@planner("softmax_cross_entropy", signature="TTal")
@planner("top_k_hits", signature="TTl")
def _against_labels(plan: Plan, *operands: View) -> None:
    """The last two operands are the scores and the labels."""
    code, rows = summing_source("classification", operands[-2].dtype), operands[-2].shape
    arguments = *plan.ints, *operands, plan.faults, plan.ticket
    plan.launch(code[plan.name.removeprefix("softmax_")], *thread_groups(*rows), *arguments)
