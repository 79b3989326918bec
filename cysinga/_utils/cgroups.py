"""The limits that a container or a batch job puts on this process."""

from collections.abc import Iterator
from pathlib import Path

from cysinga._utils import system

_ROOT = Path("/")


def cpu_quotas(root: Path = _ROOT) -> Iterator[float]:
    """In cores."""
    for folder in _folders("cpu", root):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        limit = " ".join(read_or_empty(folder / name) for name in names).split()
        if len(limit) == 2 and all(word.isdecimal() for word in limit):
            yield int(limit[0]) / int(limit[1])


def memory_limit(root: Path = _ROOT) -> int:
    """The bytes of the machine's memory that this process may have."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [read_or_empty(folder / name) for folder in _folders("memory", root) for name in names]
    return min([system.memory_size(), *(int(limit) for limit in limits if limit.isdecimal())])


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Those of this process's control groups, of version 1 or 2, and of their parents."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # Controllers that are mounted together, in either order, each have a link of their own.
        for mount in {controllers, controllers and controller}:
            yield from (root / "sys/fs/cgroup" / mount / it for it in (group, *group.parents))


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""
