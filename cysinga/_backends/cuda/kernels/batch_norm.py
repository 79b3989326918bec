"""Batch and group normalization, of dense channels-last images. Other operands are contiguous.

Where a launch has an int of its own, that is the number of channels in a group.
"""

from collections.abc import Sequence
from typing import Any

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.launcher import Launch, Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import Source
from cysinga._backends.cuda.strided_index import divisor

SLAB = 128
LEAST_SLABS = 2, 32  # for each thread. There are few channels, so their sums are spread widely


def _code(image: View, *others: Any) -> Source:
    """With the longest runs that these operands allow."""
    wide, views = run_length(image.dtype), [x for x in (image, *others) if isinstance(x, View)]
    in_runs = image.shape[1] % wide == 0 and all(x.is_aligned for x in views)
    return summing_source("batch_norm", image.dtype, RUN=wide if in_runs else 1)


class ChannelSums:
    """A launch that sums channels: first by slabs, which a convolution may do, and then in all."""

    def __init__(self, plan: Plan, launch: Launch) -> None:
        self._plan, self._launch = plan, launch
        if launch.name == "batch_statistics":
            self._values, self.x, self.means = launch.inputs[0], None, None
        else:
            self.x, self._values, self.means, _ = launch.inputs
        self._code = _code(self._values, self.x, self.means)
        result, channels = launch.outputs[0], self._values.shape[1]
        rows, self._sets = self._values.size // result.size, result.size // channels
        self.slabs = ceil_div(rows, SLAB)
        self._across = ceil_div(
            channels, self._code.constants["SLAB_RUNS"] * self._code.constants["RUN"]
        )
        self._job = {"rows": rows, "channels": channels}
        self._job |= {"slabs": divisor(self.slabs), "across": divisor(self._across)}
        self.parts = plan.scratch((result.size, self.slabs, 4), result.dtype)

    def sum_slabs(self) -> None:
        operands = self.parts, self._values, self.x, self.means
        blocks = self._sets * self.slabs * self._across
        self._plan.launch(self._code["sum_slabs"], blocks, self._job, *operands)

    def finish(self) -> None:
        plan, (_, outputs, inputs, ints, reals, _) = self._plan, self._launch
        width = ints[0] if self.x is None else 1
        groups = thread_groups(outputs[0].size // width, self.slabs * width, least=LEAST_SLABS)
        if self.x is None:
            arguments = self._job, self.parts, self._values, width, *reals, *outputs, plan.faults
            plan.launch(self._code["batch_statistics"], *groups, *arguments)
        else:
            plan.launch(self._code["parameter_gradients"], *groups, self.parts, *outputs, inputs[3])


@planner("batch_statistics", signature="TTTTa")
@planner("batch_norm_parameter_gradients", signature="TTaa")
def _sum_channels(plan: Plan, *operands: Any) -> None:
    """mean, 1 / std, running mean, running variance <- x, with the reals momentum and eps. Or
    dweight, dbias <- x, dy, mean, 1 / std."""
    count = 4 if plan.name == "batch_statistics" else 2
    launch = Launch(plan.name, operands[:count], operands[count:], plan.ints, plan.reals)
    sums = ChannelSums(plan, launch)
    sums.sum_slabs()
    sums.finish()


def _map(plan: Plan, name: str, operands: Sequence[Any], *, is_pooled: bool = False) -> None:
    (out, _, mean, *_), code = operands, _code(*operands)
    runs, rows, kernel = out.shape[1] // code.constants["RUN"], out.size // mean.size, code[name]
    lanes = min(ceil_div(kernel.threads, runs), ceil_div(rows, code.constants["BATCH"]))
    bands = ceil_div(rows, lanes * code.constants["BATCH"])
    job = {
        "threads": (threads := mean.size // out.shape[1] * bands * lanes * runs),
        "rows": rows,
        "runs": divisor(runs),
        "lanes": divisor(lanes),
        "bands": divisor(bands),
        "is_pooled": is_pooled,
        "per_row": 1 / rows,
    }
    plan.launch(kernel, ceil_div(threads, kernel.threads), job, *operands)


@planner("batch_norm", signature="aaTTTTaa")
def _normalize(plan: Plan, y: View, *inputs: View | None) -> None:
    """y <- x, mean, 1 / std, weight, bias."""
    _map(plan, "normalize", (y, *inputs, *plan.epilogue))


@planner("batch_norm_input_gradient", signature="aaTTTa")
def _input_gradient(plan: Plan, dx: View, *inputs: Any) -> None:
    """dx <- x, mean, 1 / std, weight, dy, dweight, dbias."""
    x, mean, scale, weight, dy, *sums = inputs
    if (width := plan.ints[0]) > 1:
        own, sums = sums, [plan.scratch(mean.size, mean.dtype) for _ in sums]
        groups = thread_groups(mean.size // width, width)
        plan.launch(_code(x)["pool_gradients"], *groups, x.shape[1], *sums, *own, weight)
    _map(plan, "input_gradient", (dx, x, mean, scale, weight, dy, *sums), is_pooled=width > 1)
