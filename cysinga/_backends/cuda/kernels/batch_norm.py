"""Batch and group normalization, of dense channels-last images. Other operands are contiguous.

Where a launch has an int of its own, that is the number of channels in a group.
"""

from typing import Any

from cysinga._backends.cuda.kernels.runs import run_count
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups, total_for
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import Kernel
from cysinga._backends.cuda.strided_index import divisor


def _kernel(name: str, x: View) -> Kernel:
    return summing_source("batch_norm", x.dtype)[name]


def _sum_rows(plan: Plan, x: View, count: int, width: int, *means_and_dy: View | None) -> View:
    """The parts of `count` pairs of sums."""
    channels = x.shape[1]
    groups = thread_groups(count, x.size // count, side_by_side=channels, split=True)
    parts = plan.scratch((groups.parts, 2, count), total_for(x.dtype))
    plan.launch(_kernel("sum_channels", x), *groups, channels, width, parts, x, *means_and_dy)
    return parts


@planner("batch_statistics")
def _statistics(plan: Plan, *operands: Any) -> None:
    """mean, 1 / std, running mean, running variance <- x. The reals are momentum and eps."""
    *outputs, x = operands
    count, width = outputs[0].size, plan.ints[0]
    parts = _sum_rows(plan, x, count, width, None, None)
    groups = thread_groups(count // width, parts.shape[0] * width)
    arguments = x.size // count, x.shape[1], width, *plan.reals, *outputs, plan.faults
    plan.launch(_kernel("batch_statistics", x), *groups, parts, x, *arguments)


@planner("batch_norm_parameter_gradients")
def _parameter_gradients(
    plan: Plan, dweight: View, dbias: View, x: View, dy: View, mean: View, scale: View
) -> None:
    parts = _sum_rows(plan, x, mean.size, 1, mean, dy)
    groups = thread_groups(mean.size, parts.shape[0])
    plan.launch(_kernel("parameter_gradients", x), *groups, parts, dweight, dbias, scale)


def _map(plan: Plan, out: View, x: Any, mean: Any, *rest: Any, is_pooled: bool = False) -> None:
    job = {
        "size": out.size,
        "channels": divisor(out.shape[1]),
        "pixels": divisor(out.size // out.shape[0] // out.shape[1]),
        "has_sets": mean.size > out.shape[1],
        "is_pooled": is_pooled,
        "per_row": mean.size / out.size,
    }
    operands = out, x, mean, *rest, *plan.epilogue
    plan.launch_each(_kernel("normalize", out), run_count(out), job, *operands)


@planner("batch_norm")
def _normalize(plan: Plan, y: View, *inputs: View | None) -> None:
    """y <- x, mean, 1 / std, weight, bias."""
    _map(plan, y, *inputs, None, None, None)


@planner("batch_norm_input_gradient")
def _input_gradient(plan: Plan, dx: View, *inputs: Any) -> None:
    """dx <- x, mean, 1 / std, weight, dy, dweight, dbias."""
    x, mean, scale, weight, dy, *sums = inputs
    if (width := plan.ints[0]) > 1:
        own, sums = sums, [plan.scratch(mean.size, dx.dtype) for _ in sums]
        groups = thread_groups(mean.size // width, width)
        plan.launch(_kernel("pool_gradients", x), *groups, x.shape[1], *sums, *own, weight)
    _map(plan, dx, x, mean, scale, weight, None, dy, *sums, is_pooled=width > 1)
