"""Writing files so that a crash or a full disk never leaves half of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cysinga._utils import system

_TEMPORARY = ".cysinga-{}.tmp"


def write_atomically(
    path: str | os.PathLike[str], content: bytes | Iterable[bytes | memoryview]
) -> None:
    """Afterwards `path` holds either all of `content` or what it held before."""
    with _temporary_for(path) as (file, target):
        if target.exists():
            system.copy_permissions(target, file)
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
        system.replace(file.name, target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what writing to `path` would raise after hours of work."""
    with _temporary_for(path):
        pass


@contextmanager
def _temporary_for(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file beside the target. It is locked, which tells it from a killed writer's."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, not over it
    try:
        if target.exists() and not target.is_file():
            raise OSError(f"{os.fspath(path)}: cannot be replaced, as it is not a regular file")
        _remove_stale_temporaries(target.parent)
        while True:
            temporary = target.parent / _TEMPORARY.format(os.urandom(8).hex())
            try:
                with open(temporary, "xb", opener=system.open_removable) as file:
                    with suppress(OSError):  # without locks, nobody removes stale files either
                        system.lock(file, wait=True)
                    if temporary.exists():  # or another writer removed it before it was locked
                        yield file, target
                        return
            finally:
                with suppress(OSError):
                    temporary.unlink()
    except OSError as error:
        if error.errno is None:
            raise
        # Name the file that was asked for, not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _remove_stale_temporaries(folder: Path) -> None:
    for temporary in folder.glob(_TEMPORARY.format("[0-9a-f]" * 16)):
        with suppress(OSError), open(temporary, "r+b", opener=system.open_removable) as file:
            system.lock(file, wait=False)
            temporary.unlink()
