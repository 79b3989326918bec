"""Fetching a data set into the user's cache."""

import hashlib
import http.client
import math
import os
import sys
import urllib.request
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from io import BufferedRandom
from pathlib import Path

import platformdirs

from cysinga._utils import system
from cysinga._utils.files import write_atomically
from cysinga._utils.progress import progress_bar
from cysinga.data._archives import files_in

_CHUNK = 1_000_000
_TIMEOUT_SECONDS = 30


def cached_folder(url: str, sha256: str, folder: str, files: Collection[str]) -> Path:
    """The `folder` of a tar archive, with these files in it, fetched unless it is in the cache."""
    cache = platformdirs.user_cache_path("cysinga")
    target = cache / folder
    if all((target / name).is_file() for name in files):
        return target
    target.mkdir(parents=True, exist_ok=True)
    print(f"downloading {url} to {cache}", file=sys.stderr, flush=True)
    # It outlasts a broken download. A second process waits for its lock, and then finds the files.
    with open(cache / f".{sha256}.part", "a+b", opener=system.open_removable) as archive:
        with suppress(OSError):  # a file system without locks
            system.lock(archive, wait=True)
        path = Path(archive.name)
        try:
            if not all((target / name).is_file() for name in files):
                if _sha256(archive) != sha256:
                    _download_rest(url, archive)
                if (found := _sha256(archive)) != sha256:
                    archive.truncate(0)
                    raise OSError(
                        f"{url}: the download is damaged: its SHA-256 is {found}, not {sha256}"
                    )
                for name, content in files_in(path, files):
                    write_atomically(target / name, content)
            archive.truncate(0)
        finally:
            if not archive.seek(0, os.SEEK_END):
                path.unlink(missing_ok=True)
    return target


def _sha256(file: BufferedRandom) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _download_rest(url: str, file: BufferedRandom) -> None:
    start = file.seek(0, os.SEEK_END)
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                start = file.seek(file.truncate(0))
            size = None if response.length is None else start + response.length
            chunks = iter(lambda: response.read(_CHUNK), b"")
            total = size and math.ceil(size / _CHUNK)
            with progress_bar(chunks, total, "download", "MB", start // _CHUNK) as shown:
                file.writelines(shown)
            if size is not None and file.tell() < size:
                raise OSError(f"it was cut off after {file.tell()} of {size} bytes")
    except (OSError, http.client.HTTPException) as error:
        if getattr(error, "code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # there is no more, so the checksum will tell
        advice = "; another try goes on from there" if file.tell() else ""
        reason = getattr(error, "reason", error)
        raise OSError(f"{url}: the download failed: {reason}{advice}") from None
