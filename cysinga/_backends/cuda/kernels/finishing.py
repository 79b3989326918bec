"""What follows a kernel's own sums: adding up their parts, the bias, and a fused epilogue."""

from typing import Any, NamedTuple

from cysinga._backends.cuda.kernels.runs import run_count
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.launcher import HALVES, Plan, View
from cysinga._backends.cuda.strided_index import divisor, strided_index

FEW_PARTS = 16  # that one thread adds


class Result(NamedTuple):
    """A dense output, its bias along the quickest axis, and an epilogue, as kernels take them."""

    out: View
    bias: View | None = None
    addend: View | None = None
    relu: bool = False
    mask: View | None = None

    def target(self, plan: Plan, parts: int, *, can_narrow: bool = False) -> "Result":
        """Where a kernel is to write: here, or else in parts laid out as `out`, end to end."""
        is_narrow = self.out.dtype in HALVES
        if parts == 1 and (can_narrow or not is_narrow):
            return self
        return Result(
            plan.scratch((parts, self.out.size), "float32" if is_narrow else self.out.dtype)
        )

    def collect(self, plan: Plan, target: "Result", bias_axis: int) -> None:
        if target is not self:
            self.finish(plan, target.out, bias_axis)

    def finish(self, plan: Plan, parts: View, bias_axis: int) -> None:
        out, count = self.out, parts.size // self.out.size
        if count > FEW_PARTS:
            bias_strides = [int(axis == bias_axis) for axis in range(len(out.shape))]
            self.add_parts(plan, parts, strided_index(out.shape, (out, out, bias_strides)))
            return
        sizes, threads = (out.size, divisor(out.shape[bias_axis]), count), run_count(out, bias_axis)
        kernel = summing_source("finishing", out.dtype, Part=parts.dtype, OPERANDS=3)[
            "add_few_parts"
        ]
        plan.launch_each(kernel, threads, *sizes, parts, *self)

    def add_parts(self, plan: Plan, parts: View, indexer: dict[str, Any]) -> None:
        """`parts` is (count, size), and `indexer` goes through the output, a part and the bias."""
        count, size = parts.shape
        groups = thread_groups(self.out.size, count, side_by_side=self.out.size)
        kernel = summing_source("finishing", self.out.dtype, Part=parts.dtype, OPERANDS=3)[
            "add_parts"
        ]
        plan.launch(kernel, *groups, indexer, size, parts, *self)
