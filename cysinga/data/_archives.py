"""Reading files from a tar archive, without trusting the sizes in its headers."""

import tarfile
from collections.abc import Container, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from cysinga.data._array_files import naming

_CHUNK = 1 << 22
_LONGEST_HEADER = 1 << 20


class _Entry(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It would read a long name or a pax header in one piece."""
        if self.size < 0 or (self.size > _LONGEST_HEADER and not self.isfile()):
            raise EOFError(f"a header claims {self.size:,} bytes")
        entry = super()._proc_member(archive)  # type: ignore[misc]
        if entry.size < 0:  # from a pax header; it would lead back to itself
            raise EOFError(f"a header claims {entry.size:,} bytes")
        return entry


def files_in(path: Path, names: Container[str]) -> Iterator[tuple[str, bytes]]:
    """Those of these names, in whichever folder. It takes one pass, and writes nothing to disk."""
    with naming(path), open(path, "rb") as raw:
        start = raw.read(tarfile.BLOCKSIZE)
        packed = start.startswith(b"\x1f\x8b")
        if not packed and b"ustar" not in start:
            raise NotADirectoryError(f"{path}: expected a folder, or a .tar.gz archive")
        raw.seek(0)
        try:
            with tarfile.open(None, "r:gz" if packed else "r:", raw, tarinfo=_Entry) as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name
                    plain = name in names and member.isfile() and not member.issparse()
                    if plain and (file := archive.extractfile(member)):
                        yield name, b"".join(iter(lambda f=file: f.read(_CHUNK), b""))  # type: ignore[misc]
                while archive.fileobj.read(1 << 20):  # gzip's checksum is at the very end
                    pass
        except (tarfile.TarError, IndexError, OSError) as error:  # such as a seek past any disk
            raise EOFError(error) from None
