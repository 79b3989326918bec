"""Local response normalization. The launch's int is the size, and its reals alpha, beta and k."""

from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import divisor


@planner("lrn", "lrn_gradient", signature="aaa")
def _lrn(plan: Plan, out: View, *inputs: View) -> None:
    (size,), (alpha, beta, k), channels = plan.ints, plan.reals, out.shape[1]
    job = {
        "size": out.size,
        "channels": divisor(channels),
        "before": min(size // 2, channels),
        "after": min((size - 1) // 2, channels),
        "scale": alpha / size,
        "beta": beta,
        "k": k,
    }
    kernel = source("lrn", T=out.dtype)[plan.name]
    plan.launch(kernel, ceil_div(out.size, kernel.threads), job, out, *inputs)
