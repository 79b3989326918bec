"""The CPU back end. Importing it registers the kernels and makes the CPU the host device."""

import importlib
import os
import sys
from typing import NoReturn

from cysinga import _core
from cysinga._backends.cpu import runtime
from cysinga._backends.cpu.cores import usable_cores
from cysinga._backends.cpu.device import CpuDevice
from cysinga._utils.launchers import is_the_command, launch_of
from cysinga._utils.system import allowed_cpus

_KERNEL_MODULES = (
    "ctc",
    "grid_sample",
    "im2col",
    "lapack",
    "loops",
    "matmul",
    "reduce",
    "select",
    "sequences",
    "strided",
)


def _refuse(setting: str) -> NoReturn:
    if is_the_command():  # which cannot report it, since its own code comes after this import
        sys.exit(f"cysinga: {setting}")
    raise ImportError(setting)


def _chosen_variant() -> str:
    runnable = runtime.runnable_variants()
    wanted = os.environ.get("CYSINGA_SIMD", "").lower()
    if not wanted:
        return runnable[-1]
    if wanted not in runnable:
        _refuse(f"CYSINGA_SIMD={wanted}: this machine can run {', '.join(runnable)}")
    return wanted


def _chosen_threads() -> int:
    wanted = os.environ.get("CYSINGA_NUM_THREADS", "")
    if not wanted:
        # A first estimate for a rank. The ranks compare their CPUs when they meet.
        launch = launch_of()
        is_unbound = launch is not None and len(allowed_cpus()) == os.cpu_count()
        return max(1, usable_cores() // ((launch and is_unbound and launch.local_size) or 1))
    if not wanted.isdecimal() or int(wanted) < 1:
        _refuse(f"CYSINGA_NUM_THREADS={wanted}: expected a whole number from 1 up")
    return int(wanted)


for _name in _KERNEL_MODULES:
    importlib.import_module(f"{__name__}.{_name}")
runtime.use_variant(_chosen_variant())
runtime.set_threads(_chosen_threads())
_core.set_host(CpuDevice())
