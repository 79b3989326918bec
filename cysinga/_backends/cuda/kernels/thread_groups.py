"""Sharing sums among threads: the host's half of thread_groups.cuh."""

from typing import NamedTuple

import numpy as np

from cysinga._backends.cuda.launcher import FLOATS, ceil_div
from cysinga._backends.cuda.source import DType, Source, source

THREADS, WARP = 256, 32
# For each thread: fewer terms are not worth a thread, and fewer in a part not a second launch.
LEAST_TERMS = 8, 32
ENOUGH_BLOCKS = 1024

Pair = tuple[int, int]


class ThreadGroups(NamedTuple):
    grid: Pair
    described: dict[str, int]

    @property
    def parts(self) -> int:
        return self.grid[1]


def thread_groups(
    count: int, terms: int, *, side_by_side: int = 1, split: bool = False, least: Pair = LEAST_TERMS
) -> ThreadGroups:
    """For `count` results, of which `side_by_side` have their terms next to each other's.

    With `split`, long sums are cut into parts, for another launch to add.
    """
    size = _power_of_two(ceil_div(terms, least[0]))
    if side_by_side > 1:
        size = min(size, THREADS // min(_power_of_two(side_by_side), WARP))
    else:
        size = min(max(size, min(_power_of_two(terms), WARP)), THREADS)
    blocks = ceil_div(count, THREADS // size)
    parts = max(1, min(terms // (size * least[1]), ENOUGH_BLOCKS // blocks)) if split else 1
    stride = THREADS // size if side_by_side > 1 else 1
    described = {
        "count": count,
        "size": size,
        "stride": stride,
        "size_bits": size.bit_length() - 1,
        "stride_bits": stride.bit_length() - 1,
        "terms": terms,
        "part_length": ceil_div(terms, parts),
    }
    return ThreadGroups((blocks, parts), described)


def summing_source(file: str, dtype: DType, **settings: DType | int) -> Source:
    """For a file that includes thread_groups.cuh."""
    return source(file, T=dtype, Total=total_for(dtype), **settings)


def total_for(dtype: DType) -> DType:
    """What long sums are kept in."""
    return np.dtype("float64") if dtype in FLOATS else dtype


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
