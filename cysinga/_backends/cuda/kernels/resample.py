"""Separable resampling."""

from cysinga._backends.cuda.kernels.runs import run_count
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import divisor


@planner("resample", signature="TTllTllT")
def _resample(plan: Plan, y: View, x: View, *taps: View) -> None:
    """`taps` are the bounds, sources and weights of the rows, and then those of the columns."""
    job = {
        **dict(zip(("channels", "rows", "columns"), map(divisor, y.shape[1:]), strict=True)),
        "size": y.size,
        "old_rows": x.shape[2],
        "old_columns": x.shape[3],
    }
    plan.launch_each(source("resample", T=y.dtype)["resample"], run_count(y), job, y, x, *taps)
