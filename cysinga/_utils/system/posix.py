"""Linux and macOS. windows.py has the same names."""

import errno
import fcntl
import os
import resource
import shlex
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

TERMINATE = signal.SIGTERM
STOP_SIGNALS = (signal.SIGINT, TERMINATE, signal.SIGHUP)
BROKEN_PIPE = (errno.EPIPE,)  # what a write to standard output gives once it has no reader

command_line = shlex.join
yield_core = os.sched_yield


def open_removable(path: str, flags: int) -> int:
    """An opener for a file that may be renamed or removed while it is open."""
    return os.open(path, flags, 0o666)


def lock(file: BinaryIO, wait: bool) -> None:
    """Until it is closed. BlockingIOError means a rival, and any other OSError no locks."""
    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def copy_permissions(source: Path, file: BinaryIO) -> None:
    os.fchmod(file.fileno(), source.stat().st_mode)


def replace(temporary: str, target: Path) -> None:
    """A rename lasts through a power cut only once its folder is on disk."""
    os.replace(temporary, target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def after_fork(reset: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=reset)


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def physical_cores() -> int | None:
    """None, as /sys has them for each CPU."""
    return None


def memory_size() -> int:
    """The machine's, or this process's limit on its address space."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return machine if limit < 0 else min(machine, limit)


def expand_wildcards(words: list[str]) -> list[str]:
    """The shell has done it."""
    return words
