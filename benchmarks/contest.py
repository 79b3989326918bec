"""Timing several contenders fairly on a noisy machine."""

import statistics
import time
from collections.abc import Callable

# The peers' idle workers spin for a while, and would slow the next contender.
PAUSE = 0.25


def medians(
    contenders: dict[str, Callable[[], object]], rounds: int = 7, block_seconds: float = 0.4
) -> dict[str, float]:
    """Seconds per call: each runs in turn for a block, and gets the median of its blocks."""
    blocks: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        for _ in range(3):
            call()
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(PAUSE)
            call()  # wakes its threads and refills the caches
            times = []
            end = time.perf_counter() + block_seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            blocks[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in blocks.items()}
