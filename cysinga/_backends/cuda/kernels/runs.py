"""Runs: the host's half of runs.cuh."""

from cysinga._backends.cuda.launcher import View
from cysinga._backends.cuda.source import DType


def run_length(dtype: DType) -> int:
    """WIDE."""
    return 16 // dtype.itemsize


def run_count(x: View, quickest_axis: int = 1) -> int:
    """The threads that a dense tensor can keep busy."""
    wide = run_length(x.dtype)
    return x.size if x.shape[quickest_axis] % wide else x.size // wide
