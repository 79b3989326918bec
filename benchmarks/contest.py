"""Checking and timing several contenders fairly on a noisy machine."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cysinga as cs

# The peers' idle workers spin for a while, and would slow the next contender.
PAUSE = 0.25


class AtPrecision(NamedTuple):
    """A call that sets its precision first."""

    precision: Any
    call: Callable[[], Any]

    def __call__(self) -> Any:
        cs.set_matmul_precision(self.precision)
        return self.call()


def require_close(what: str, ours: object, theirs: object, tolerance: float) -> None:
    error = np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)
    if not error < tolerance:
        sys.exit(f"{what} differs from the peer's by {error:.2g}")


def medians(
    contenders: dict[str, Callable[[], object]],
    rounds: int = 7,
    block_seconds: float = 0.4,
    pause: float = PAUSE,
) -> dict[str, float]:
    """Seconds per call: each runs in turn for a block, and gets the median of its blocks."""
    blocks: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        for _ in range(3):
            call()
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            call()  # wakes its threads and refills the caches
            times = []
            end = time.perf_counter() + block_seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            blocks[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in blocks.items()}
