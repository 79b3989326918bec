"""Windows. posix.py has the same names, and says what each is for."""

import sys

assert sys.platform == "win32"  # so that a type checker elsewhere skips the rest

import ctypes
import errno
import glob
import msvcrt
import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import BinaryIO

import psutil

TERMINATE = signal.SIGBREAK  # Ctrl-Break. No other process can send SIGTERM
STOP_SIGNALS = (signal.SIGINT, TERMINATE, signal.SIGTERM)
BROKEN_PIPE = (errno.EPIPE, errno.EINVAL)

signal_main_thread = signal.raise_signal

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
_kernel32.CreateFileW.restype = HANDLE
_READ_AND_WRITE, _SHARE_ALL = 0xC0000000, 7
_DISPOSITIONS = {os.O_CREAT | os.O_EXCL: 1, 0: 3, os.O_CREAT: 4}  # new, existing, either

_LOCKED_BYTE = 1 << 40  # past any content, since a lock also keeps readers out
_PAUSE, _PATIENCE = 0.05, 5.0  # seconds


def command_line(words: Iterable[str]) -> str:
    """For cmd and PowerShell alike, which give a meaning to more than spaces."""
    return " ".join(it if re.fullmatch(r"[\w./:=\\-]+", it) else f'"{it}"' for it in words)


def yield_core() -> None:
    time.sleep(0)


def open_removable(path: str, flags: int) -> int:
    disposition = _DISPOSITIONS[flags & (os.O_CREAT | os.O_EXCL)]
    handle = _kernel32.CreateFileW(path, _READ_AND_WRITE, _SHARE_ALL, None, disposition, 0, None)
    if handle == HANDLE(-1).value:
        error = ctypes.WinError(ctypes.get_last_error())
        raise OSError(error.errno, error.strerror, path)
    return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)


def lock(file: BinaryIO, wait: bool) -> None:
    descriptor = file.fileno()
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
    try:
        while True:  # the blocking kind gives up after ten seconds, and misses Ctrl-C
            with suppress(PermissionError):
                return msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            if not wait:
                raise BlockingIOError(errno.EAGAIN, "another process has locked it")
            time.sleep(_PAUSE)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


def copy_permissions(source: Path, file: BinaryIO) -> None:
    """A new file takes its folder's."""


def replace(temporary: str, target: Path) -> None:
    """A file cannot be replaced while a reader or a virus scanner has it open, so wait a little."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(temporary, target)
        time.sleep(_PAUSE)
    raise PermissionError(errno.EACCES, "it is read-only, or another program has it open")


def after_fork(reset: Callable[[], object]) -> None:
    """There is no fork."""


def allowed_cpus() -> set[int]:
    return set(psutil.Process().cpu_affinity())


def physical_cores() -> int | None:
    return psutil.cpu_count(logical=False)


def memory_size() -> int:
    return psutil.virtual_memory().total


def expand_wildcards(words: list[str]) -> list[str]:
    """Neither cmd nor PowerShell does. A word may be a text, so only a path's stars count."""

    def matches(word: str) -> list[str]:
        if "*" not in word or not re.search(r"[/\\]|\.\w+$", word):
            return []
        return sorted(glob.glob("*".join(map(glob.escape, os.path.expanduser(word).split("*")))))

    return [name for word in words for name in matches(word) or [word]]
