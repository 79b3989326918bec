"""CIFAR-10's binary edition: records of a label byte, then the red, green and blue planes."""

import errno
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cysinga.data._dataset import Dataset

__all__ = ["load_cifar10"]

_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_FOLDER = "cifar-10-batches-bin"
_TRAINING_FILES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
_TEST_FILE = "test_batch.bin"
_NAMES_FILE = "batches.meta.txt"
_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_FULL_BATCH = 10_000


def load_cifar10(path: str | os.PathLike[str] | None = None) -> Dataset:
    """CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton: uint8 images of (3, 32, 32).

    Args:
        path: The folder ``cifar-10-batches-bin``, or the one that holds it. If left out, the
            official archive (170 MB) is downloaded to the user's cache, once.
    """
    if path is None:
        from cysinga.data._download import cached_folder

        folder = cached_folder(_URL, _SHA256, _FOLDER, (*_TRAINING_FILES, _TEST_FILE, _NAMES_FILE))
    else:
        folder = _find_folder(Path(path))
    counts = {folder / name: _count_records(folder / name) for name in _TRAINING_FILES}
    test_count = _count_records(folder / _TEST_FILE)
    # Smaller sets in this layout are welcome, but beside a full batch a short one is damaged.
    if _FULL_BATCH in counts.values():
        for file, count in [*counts.items(), (folder / _TEST_FILE, test_count)]:
            if count < _FULL_BATCH:
                raise ValueError(f"{file}: it is cut off after {count} of {_FULL_BATCH} images")
    names = _class_names(folder / _NAMES_FILE)
    return Dataset(
        train=_read(counts), test=_read({folder / _TEST_FILE: test_count}), class_names=names
    )


def _find_folder(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_dir():
        raise NotADirectoryError(f"{path}: expected a folder, the unpacked {_FOLDER}")
    if (path / _TRAINING_FILES[0]).exists():
        return path
    if (path / "data_batch_1").exists():
        raise ValueError(f"{path}: this is CIFAR-10's Python edition; the binary one is needed")
    return path / _FOLDER if (path / _FOLDER).is_dir() else path


def _count_records(file: Path) -> int:
    size = file.stat().st_size
    count, rest = divmod(size, _RECORD.itemsize)
    if rest or not count:
        raise ValueError(
            f"{file}: it is cut off, or not CIFAR-10: {size} bytes do not make whole images of "
            f"{_RECORD.itemsize} bytes"
        )
    return count


def _read(counts: dict[Path, int]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    total = sum(counts.values())
    images, labels = np.empty((total, 3, 32, 32), np.uint8), np.empty(total, np.int64)
    start = 0
    for file, count in counts.items():
        records = np.fromfile(file, _RECORD)
        if len(records) != count:
            raise ValueError(f"{file}: it changed while it was being read")
        if (wrong := np.flatnonzero(records["label"] > 9)).size:
            raise ValueError(
                f"{file}: image {wrong[0] + 1} has label {records['label'][wrong[0]]}, "
                "and CIFAR-10's labels are 0 to 9"
            )
        images[start : start + count] = records["image"]
        labels[start : start + count] = records["label"]
        start += count
        del records  # or two files would be in memory at once
    return images, labels


def _class_names(file: Path) -> list[str]:
    if not file.exists():
        return _CLASSES.split()
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{file}: it is not UTF-8 text") from None
    names = [line.strip() for line in lines if line.strip()]
    if len(names) != 10 or not all(name.isprintable() for name in names):
        raise ValueError(f"{file}: expected ten class names, one on each line, in UTF-8")
    return names
