"""Layer normalization and its gradients. Only graph mode gives `y` or `dy` in 16 bits."""

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups, total_for
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import Source


def _code(item: View, x: View, *others: View) -> tuple[Source, int]:
    """Also the runs in a row."""
    run = 1 if x.shape[1] % run_length(x.dtype) else run_length(x.dtype)
    are_aligned = run == 1 or all(each.is_aligned for each in (item, x, *others))
    code = summing_source("layer_norm", item.dtype, RUN=run, ARE_ALIGNED=are_aligned)
    return code, x.shape[1] // run


@planner("layer_norm", signature="a")
def _layer_norm(plan: Plan, y: View, *operands: View) -> None:
    code, runs = _code(y, *operands[2:])
    plan.launch(code["layer_norm"], *thread_groups(y.shape[0], runs), plan.reals[0], y, *operands)


@planner("layer_norm_gradient", signature="TTTTTTTa")
def _gradient(plan: Plan, dx: View, dweight: View, dbias: View, *inputs: View) -> None:
    (rows, length), (x, means, scales, weight, dy) = dx.shape, inputs
    code, runs = _code(dy, x, weight)
    plan.launch(code["input_gradient"], *thread_groups(rows, runs), dx, *inputs)
    columns = thread_groups(runs, rows, side_by_side=runs, split=True, least=(8, 8))
    partial = plan.scratch((length, 2, columns.parts), total_for(dx.dtype))
    plan.launch(code["column_sums"], *columns, partial, x, means, scales, dy)
    plan.launch(
        code["add_parts"], *thread_groups(2 * length, columns.parts), dweight, dbias, partial
    )
