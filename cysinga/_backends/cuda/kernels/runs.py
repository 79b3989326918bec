"""Runs and epilogues: the host's half of runs.cuh."""

from typing import NamedTuple

from cysinga._backends.cuda.launcher import Plan, View
from cysinga._backends.cuda.source import DType
from cysinga._graph.fusion import RELU_FLAG


def run_length(dtype: DType) -> int:
    """WIDE."""
    return 16 // dtype.itemsize


def run_count(x: View, quickest_axis: int = 1) -> int:
    """The threads that a dense tensor can keep busy."""
    wide = run_length(x.dtype)
    return x.size if x.shape[quickest_axis] % wide else x.size // wide


class Epilogue(NamedTuple):
    """In the order of a kernel's parameters."""

    addend: View | None = None
    relu: bool = False
    mask: View | None = None


def epilogue_of(plan: Plan, addend: View | None = None, mask: View | None = None) -> Epilogue:
    return Epilogue(addend, any(plan.ints[RELU_FLAG : RELU_FLAG + 1]), mask)
