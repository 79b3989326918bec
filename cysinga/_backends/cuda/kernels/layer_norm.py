"""Layer normalization and its gradients."""

from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups, total_for
from cysinga._backends.cuda.launcher import Plan, View, planner


@planner("layer_norm")
def _layer_norm(plan: Plan, y: View, *operands: View) -> None:
    kernel = summing_source("layer_norm", y.dtype)["layer_norm"]
    plan.launch(kernel, *thread_groups(*y.shape), plan.reals[0], y, *operands)


@planner("layer_norm_gradient")
def _gradient(plan: Plan, dx: View, dweight: View, dbias: View, *inputs: View) -> None:
    code = summing_source("layer_norm", dx.dtype)
    (rows, length), (x, means, scales, _, dy) = dx.shape, inputs
    plan.launch(code["input_gradient"], *thread_groups(rows, length), dx, *inputs)
    columns = thread_groups(length, rows, side_by_side=length, split=True)
    partial = plan.scratch((columns.parts, length, 2), total_for(dx.dtype))
    plan.launch(code["column_sums"], *columns, partial, x, means, scales, dy)
    plan.launch_each(code["add_parts"], 2 * length, length, columns.parts, dweight, dbias, partial)
