"""What the environment says about how this process was started."""

import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    """None stands for what the launcher does not tell."""

    launcher: str
    rank: int
    size: int | None
    local_rank: int | None  # among the ranks on this host
    local_size: int | None


# mpiexec comes before srun, which it may use to start its own helpers.
_VARIABLES = {
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                 "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets this size.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}  # fmt: skip

_CLAIM = "CYSINGA_RANK_PROCESS"


def launch_of(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """None for a process that was started alone, or by a rank whose variables it has inherited."""
    process, _, identity = environment.get(_CLAIM, "").partition(" ")
    if identity and process != str(os.getpid()) and identity == _identity(environment):
        return None
    return _as_described(environment)


def claim() -> None:
    """This process is the rank that its variables describe, and so none that it starts can be."""
    os.environ[_CLAIM] = f"{os.getpid()} {_identity(os.environ)}"


def variable_of(launch: Launch) -> str:
    """The one that makes a process take itself for one of several."""
    return _VARIABLES[launch.launcher][1] if launch.size else "PMIX_RANK"


def _identity(environment: Mapping[str, str]) -> str:
    """A job that a rank submits inherits the claim, but is somewhere else."""
    names = "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PMI_FD"
    return repr([_as_described(environment), *map(environment.get, names)])


def _as_described(environment: Mapping[str, str]) -> Launch | None:
    def number(name: str) -> int | None:
        return int(text) if (text := environment.get(name, "")).isdecimal() else None

    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = map(number, names)
        if rank is None or size is None:
            continue
        if local_rank is None:
            local_rank = number("SLURM_LOCALID")
        if local_size is None:
            local_size = _tasks_on(
                number("SLURM_NODEID"), environment.get("SLURM_STEP_TASKS_PER_NODE", "")
            )
        return Launch(launcher, rank, size, local_rank, local_size) if size > 1 else None
    if (rank := number("PMIX_RANK")) is not None:
        return Launch("PMIx", rank, None, None, None)
    return None


def _tasks_on(node: int | None, counts: str) -> int | None:
    """Slurm writes the counts of its nodes like "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    each = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    return each[node] if node is not None and node < len(each) else None


def is_the_command() -> bool:
    """Whether this process is ``cysinga`` or ``python -m cysinga``, while that is imported."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python has yet to find the module
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program) in ("cysinga", "cysinga.exe")
