"""Fetching a data set into the user's cache."""

import hashlib
import http.client
import math
import sys
import tempfile
import urllib.request
from collections.abc import Collection
from pathlib import Path

import platformdirs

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
    # Files reach the cache whole and verified, so neither a break nor a second process harms it.
    with tempfile.TemporaryDirectory(dir=cache, prefix=".download-") as scratch:
        archive = Path(scratch, "archive")
        if (found := _download(url, archive)) != sha256:
            raise OSError(f"{url}: the download is damaged: its SHA-256 is {found}, not {sha256}")
        for name, content in files_in(archive, files):
            write_atomically(target / name, content)
    return target


def _download(url: str, path: Path) -> str:
    """Returns the SHA-256 of what arrived."""
    digest = hashlib.sha256()
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            open(path, "wb") as file,
        ):
            size = response.length
            chunks = iter(lambda: response.read(_CHUNK), b"")
            with progress_bar(chunks, size and math.ceil(size / _CHUNK), "download", "MB") as shown:
                for chunk in shown:
                    digest.update(chunk)
                    file.write(chunk)
            if size is not None and file.tell() < size:
                raise OSError(f"it was cut off after {file.tell()} of {size} bytes")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"{url}: the download failed: {getattr(error, 'reason', error)}") from None
    return digest.hexdigest()
