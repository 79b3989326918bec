"""How many cores this process can really use."""

import math
from collections.abc import Sequence
from pathlib import Path

from cysinga._utils.cgroups import cpu_quotas, read_or_empty
from cysinga._utils.system import allowed_cpus, physical_cores


def share_of_cores(masks: Sequence[set[int]], root: Path = Path("/")) -> int:
    """For one of the ranks on a host, which are allowed these CPUs. Bound ranks keep theirs."""
    own = allowed_cpus()
    rivals = sum(not own.isdisjoint(mask) for mask in masks)
    return max(1, usable_cores(root) // max(rivals, 1))


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that the affinity mask allows, within the container's CPU quota."""
    # Two hardware threads of one core share its vector units, so the second adds nothing.
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read_or_empty(root / siblings.format(cpu)) or cpu for cpu in allowed_cpus()}
    return max(
        1, min([len(cores), physical_cores() or len(cores), *map(math.ceil, cpu_quotas(root))])
    )
