"""Reading one array from a .npy, .npz or IDX file, without trusting the size in its header."""

import gzip
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from cysinga._utils.cgroups import memory_limit

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields after it
_CHUNK = 1 << 24
_LONGEST_HEADER = 10_000  # NumPy's own limit, which it applies only after reading that much
_DAMAGE = EOFError, OverflowError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, struct.error
_Order = Literal["C", "F"]


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Report damage as a ValueError that names the file."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{source}: it is damaged or cut off ({error})") from None
    except (ValueError, RuntimeError) as error:  # zipfile raises the second for a password
        raise ValueError(f"{source}: {error}") from None


def read_npy(path: Path) -> NDArray[Any]:
    with naming(path), open(path, "rb") as file:
        header = _npy_header(file)
        return _mapped(path, file.tell(), path.stat().st_size - file.tell(), *header)


def npz_members(path: Path) -> dict[str, str]:
    """The name of each array, and of its member in the archive."""
    with naming(path), zipfile.ZipFile(path) as archive:
        return {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """zipfile takes an entry's place and size on trust, and unpacks other methods without limit."""
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its {name} is compressed by a method other than deflate")
    if not 0 <= entry.header_offset <= archive.start_dir - entry.compress_size:
        raise EOFError(f"its directory claims more for {name} than the archive holds")
    return archive.open(name)


def read_npz(path: Path, name: str) -> NDArray[Any]:
    with (
        naming(f"{path}, {name}"),
        zipfile.ZipFile(path) as archive,
        open_member(archive, name) as member,
    ):
        info, header = archive.getinfo(name), _npy_header(member)
        # Reading checks the archive's checksum, and mapping cannot.
        if info.compress_type != zipfile.ZIP_STORED or info.file_size < _CHUNK:
            return _streamed(member, *header)
        with open(path, "rb") as file:
            file.seek(info.header_offset)
            skipped = sum(_ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size)))
            start = file.tell() + skipped + member.tell()
        held = min(info.file_size - member.tell(), path.stat().st_size - start)
        return _mapped(path, start, held, *header)


def read_idx(path: Path) -> NDArray[Any]:
    with naming(path), open(path, "rb") as raw:
        packed = raw.peek(2).startswith(b"\x1f\x8b")
        file: Any = gzip.GzipFile(fileobj=raw) if packed else raw
        zero, code, axes = struct.unpack(">HBB", file.read(4))
        if zero or code not in _IDX_TYPES or not axes:
            raise ValueError("it is not an IDX file")
        shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(_IDX_TYPES[code])
        if packed:
            array = _streamed(file, shape, dtype, "C")
        else:
            array = _mapped(path, file.tell(), path.stat().st_size - file.tell(), shape, dtype, "C")
        return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any], _Order]:
    try:
        old = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
        prefix = file.read(2 if old else 4)
        if (length := int.from_bytes(prefix, "little")) > _LONGEST_HEADER:
            raise ValueError(f"its header claims to be {length:,} bytes long")
        shape, fortran, dtype = read(io.BytesIO(prefix + file.read(length)))
        if not dtype.itemsize or min(shape, default=0) < 0:  # these would pass for any size
            raise ValueError(f"its header claims {dtype} of shape {shape}")
    # Python's parser reports deep nesting as a MemoryError.
    except (ValueError, SyntaxError, TypeError, IndexError, MemoryError, TokenError) as error:
        raise ValueError(f"it is damaged, or not a NumPy array ({error})") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which could run code; save arrays of numbers or str"
        )
    return shape, dtype, "F" if fortran else "C"


def _check_size(held: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    needed = math.prod(shape) * dtype.itemsize
    if held != needed:
        raise ValueError(
            f"it is damaged or cut off: its header claims {dtype.name} of shape {shape}, which is "
            f"{needed:,} bytes, and it holds {f'{held:,}' if held < needed else 'more'}"
        )


def _mapped(
    path: Path, start: int, held: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: _Order
) -> NDArray[Any]:
    _check_size(held, shape, dtype)
    return np.memmap(path, dtype, "r", start, shape, order) if held else np.empty(shape, dtype)


def _streamed(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], order: _Order
) -> NDArray[Any]:
    """Memory grows with what arrives. One byte more is asked for, to reach the checksum."""
    wanted, content = math.prod(shape) * dtype.itemsize + 1, bytearray()
    while len(content) < wanted and (chunk := file.read(min(wanted - len(content), _CHUNK))):
        content += chunk
        if len(content) == _CHUNK and wanted > memory_limit():  # so the header is no mere claim
            raise ValueError(
                f"it unpacks to {wanted / 2**30:,.1f} GiB, which is more than the memory; save it "
                "uncompressed, to be read on demand"
            )
    _check_size(len(content), shape, dtype)
    return np.frombuffer(content, dtype).reshape(shape, order=order)
