"""Softmax, its cross-entropy, and ranking the right class. Every operand is contiguous."""

from cysinga._backends.cuda.kernels.thread_groups import thread_groups, total_for
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import Kernel, source


def _kernel(name: str, scores: View) -> Kernel:
    return source("classification", T=scores.dtype, Total=total_for(scores.dtype))[name]


@planner("softmax")
def _softmax(plan: Plan, y: View, x: View) -> None:
    outer, length, inner = x.shape
    grid, rows = thread_groups(outer * inner, length, side_by_side=inner)
    plan.launch(_kernel("softmax", x), grid, rows, inner, plan.ints[0], y, x)


@planner("softmax_cross_entropy", signature="TTTl")
def _cross_entropy(plan: Plan, losses: View, dlogits: View, logits: View, labels: View) -> None:
    kernel, (grid, rows) = _kernel("cross_entropy", logits), thread_groups(*logits.shape)
    plan.launch(kernel, grid, rows, losses, dlogits, logits, labels, plan.faults, plan.ticket)


@planner("top_k_hits", signature="TTl")
def _top_k_hits(plan: Plan, hits: View, scores: View, labels: View) -> None:
    kernel, (grid, rows) = _kernel("top_k_hits", scores), thread_groups(*scores.shape)
    plan.launch(kernel, grid, rows, plan.ints[0], hits, scores, labels, plan.faults, plan.ticket)
