"""Writing files so that a crash or a full disk never leaves half of one."""

import os
from pathlib import Path

__all__ = ["write_atomically"]


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Afterwards `path` holds either all of `content` or what it held before."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, not over it
    draft = target.parent / f".cysinga-{os.urandom(8).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OSError(f"{os.fspath(path)}: cannot be replaced, as it is not a regular file")
        with open(draft, "xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
        _sync_folder(target.parent)
    except OSError as error:
        if error.errno is None:
            raise
        # Name the file that was asked for, not the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def _sync_folder(folder: Path) -> None:
    """A rename lasts through a power cut only once its folder is on disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
