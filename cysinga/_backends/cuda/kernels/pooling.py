"""Pooling. The launch's ints are the strides, the paddings and the window, each as a pair, and then
whether an average counts the padding. Strides of 0 make the windows adaptive."""

from typing import Any

import numpy as np

from cysinga._backends.cuda.kernels.runs import run_count
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import divisor


def _launch(plan: Plan, name: str, x: View, y: View, result: View, *others: Any) -> None:
    job: dict[str, Any] = {
        "channels": divisor(x.shape[1]),
        "size": result.size,
        "counts_padding": plan.ints[6],
    }
    for n, axis in enumerate(("rows", "columns")):
        stride, pad, window = plan.ints[n:6:2]
        job[axis] = {
            "inputs": divisor(x.shape[2 + n]),
            "outputs": divisor(y.shape[2 + n]),
            "stride": divisor(stride),
            "pad": pad,
            "window": window,
            "padded": x.shape[2 + n] + 2 * pad,
        }
    index = np.dtype("int64" if x.dtype == np.float64 else "int32")
    of_max, adapts = plan.name.startswith("max"), not plan.ints[0]
    code = source("pooling", T=x.dtype, Argmax=index, OF_MAX=of_max, ADAPTS=adapts)
    plan.launch_each(code[name], run_count(result), job, result, *others)


@planner("max_pool2d", signature="aia")
@planner("avg_pool2d", signature="aa")
def _pool(plan: Plan, y: View, *operands: Any) -> None:
    *argmax, x = operands
    _launch(plan, "pool", x, y, y, *(argmax or [None]), x)


@planner("max_pool2d_gradient", signature="aaiaa")
@planner("avg_pool2d_gradient", signature="aaaa")
def _gradient(plan: Plan, dx: View, dy: View, argmax: View | None = None) -> None:
    _launch(plan, "spread", dx, dy, dx, dy, argmax, *plan.epilogue)
