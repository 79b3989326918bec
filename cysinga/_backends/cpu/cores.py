"""How many cores this process can really use."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_of_cores(masks: Sequence[set[int]], root: Path = Path("/")) -> int:
    """For one of the ranks on a host, which are allowed these CPUs. Bound ranks keep theirs."""
    own = allowed_cpus()
    rivals = sum(not own.isdisjoint(mask) for mask in masks)
    return max(1, usable_cores(root) // max(rivals, 1))


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that the affinity mask allows, within the container's CPU quota."""
    # Two hardware threads of one core share its vector units, so the second adds nothing.
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in allowed_cpus()
    }
    return max(1, min([len(cores), *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The limit, in cores, of each control group that this process is in, and of their parents."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            limit = " ".join(_read(folder / name) for name in files).split()
            if len(limit) == 2 and all(word.isdecimal() for word in limit):
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
