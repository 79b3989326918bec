"""CIFAR-10 and CIFAR-100: the binary and the Python editions, unpacked or as they come."""

import errno
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data._array_files import naming
from cysinga.data._dataset import Dataset
from cysinga.data._paths import PathLike, existing

_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_IMAGE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_FULL_BATCH = 10_000

_Batch = tuple[NDArray[np.uint8], NDArray[np.int64]]


@dataclass(frozen=True)
class _Edition:
    title: str
    folder: str
    training_files: tuple[str, ...]
    test_file: str
    names_files: tuple[str, ...]  # for each label that an image has
    pickled: bool

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.training_files, self.test_file, *self.names_files)


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_BINARY_BATCHES = tuple(f"{name}.bin" for name in _BATCHES)
_NAMES_OF_100 = ("coarse_label_names.txt", "fine_label_names.txt")
_TEN = (
    _Edition(
        "CIFAR-10",
        "cifar-10-batches-bin",
        _BINARY_BATCHES,
        "test_batch.bin",
        ("batches.meta.txt",),
        False,
    ),
    _Edition("CIFAR-10", "cifar-10-batches-py", _BATCHES, "test_batch", ("batches.meta",), True),
)
_HUNDRED = (
    _Edition("CIFAR-100", "cifar-100-binary", ("train.bin",), "test.bin", _NAMES_OF_100, False),
    _Edition("CIFAR-100", "cifar-100-python", ("train",), "test", ("meta", "meta"), True),
)


def load_cifar10(path: PathLike | None = None) -> Dataset:
    """CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton: uint8 images of (3, 32, 32).

    Args:
        path: The binary or the Python edition: its .tar.gz, the folder that was in it, or the one
            that holds that. If left out, the official archive (170 MB) is downloaded to the
            user's cache, once.

    Example:
        >>> records = np.zeros((2, 1 + 3 * 32 * 32), np.uint8)  # a label, and then the pixels
        >>> for name in ["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]:
        ...     records.tofile(f"{name}.bin")
        >>> cifar = data.load_cifar10(".")  # a small set in the binary edition's layout
        >>> cifar.train[0].shape, cifar.class_names[:3]
        ((10, 3, 32, 32), ['airplane', 'automobile', 'bird'])
    """
    if path is None:
        from cysinga.data._download import cached_folder

        path = cached_folder(_URL, _SHA256, _TEN[0].folder, _TEN[0].files)
    return _load(existing(path), _TEN)


def load_cifar100(path: PathLike, *, coarse: bool = False) -> Dataset:
    """CIFAR-100, by the same authors, from a path like `load_cifar10`'s.

    Args:
        coarse: Whether to give the 20 superclasses in place of the 100 classes.

    Example:
        >>> records = np.zeros((1, 2 + 3 * 32 * 32), np.uint8)
        >>> records[0, :2] = 4, 72  # the superclass and the class come before the pixels
        >>> for name in ("train.bin", "test.bin"):
        ...     records.tofile(name)
        >>> [data.load_cifar100(".", coarse=coarse).train[1].item() for coarse in (False, True)]
        [72, 4]
    """
    return _load(existing(path), _HUNDRED, coarse)


def load_any_cifar(path: PathLike) -> Dataset:
    return _load(existing(path), _TEN + _HUNDRED)


def holds_cifar(folder: Path) -> bool:
    return _find(folder, _TEN + _HUNDRED) is not None


def _find(path: Path, editions: Iterable[_Edition]) -> tuple[_Edition, Path] | None:
    for edition in editions:
        for folder in (path, path / edition.folder):
            if any((folder / n).is_file() for n in (*edition.training_files, edition.test_file)):
                return edition, folder
    return None


def _load(path: Path, editions: tuple[_Edition, ...], coarse: bool = False) -> Dataset:
    batches: dict[str, _Batch] = {}
    sources: dict[str, Path] = {}
    chosen = names = None
    for edition, source, content in (_in_folder if path.is_dir() else _in_archive)(path, editions):
        chosen = chosen or edition
        if edition is not chosen or source.name in sources:
            raise ValueError(f"{path}: it holds more than one data set; unpack it, and choose")
        sources[source.name] = source
        count = 10 if edition in _TEN else 20 if coarse else 100
        with naming(source):
            if source.name not in edition.names_files:
                batches[source.name] = _read_batch(content, edition, count)
            elif source.name == edition.names_files[0 if coarse else -1]:
                names = _read_names(content, edition, count)
    if chosen is None:
        titles = " or ".join(dict.fromkeys(edition.title for edition in editions))
        raise FileNotFoundError(
            f"{path}: it does not hold {titles}, which has {editions[0].training_files[0]} or "
            f"{editions[1].training_files[0]}"
        )
    for name in (*chosen.training_files, chosen.test_file):
        if name not in batches:
            missing = next(iter(sources.values())).with_name(name)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(missing))
    _check_lengths(chosen, {sources[name]: len(labels) for name, (_, labels) in batches.items()})
    return Dataset(
        train=_joined([batches.pop(name) for name in chosen.training_files]),
        test=_joined([batches.pop(chosen.test_file)]),
        class_names=names or (_CLASSES.split() if count == 10 else list(map(str, range(count)))),
    )


def _in_folder(
    path: Path, editions: tuple[_Edition, ...]
) -> Iterator[tuple[_Edition, Path, bytes]]:
    if found := _find(path, editions):
        edition, folder = found
        for name in dict.fromkeys(edition.files):
            if (folder / name).exists():
                yield edition, folder / name, (folder / name).read_bytes()


def _in_archive(
    path: Path, editions: tuple[_Edition, ...]
) -> Iterator[tuple[_Edition, Path, bytes]]:
    from cysinga.data._archives import files_in

    owners = {name: edition for edition in editions for name in edition.files}
    for name, content in files_in(path, owners):
        yield owners[name], path / name, content


def _read_batch(content: bytes, edition: _Edition, classes: int) -> _Batch:
    if edition.pickled:
        key = {10: "labels", 20: "coarse_labels", 100: "fine_labels"}[classes]
        pixels, labels = map(_as_array, _unpickled(content, edition, "data", key))
        if (
            pixels.dtype != np.uint8
            or labels.dtype.kind not in "iu"
            or pixels.shape != (*labels.shape[:1], _PIXELS)
            or labels.ndim != 1
        ):
            raise ValueError(
                f"expected rows of {_PIXELS} bytes and a label for each, not {pixels.dtype} "
                f"{pixels.shape} and {labels.dtype} {labels.shape}"
            )
    else:
        size = len(edition.names_files) + _PIXELS
        if len(content) % size or not content:
            raise ValueError(
                f"it is cut off, or not {edition.title}: {len(content)} bytes do not make whole "
                f"images of {size} bytes"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, size)
        pixels, labels = records[:, -_PIXELS:], records[:, 1 if classes == 100 else 0]
    if (wrong := np.flatnonzero((labels < 0) | (labels >= classes))).size:
        raise ValueError(
            f"image {wrong[0] + 1} has label {labels[wrong[0]]}, and {edition.title}'s labels are "
            f"0 to {classes - 1}"
        )
    return pixels, labels.astype(np.int64)


def _as_array(value: Any) -> NDArray[Any]:
    """A short pickle can nest a list in itself, or repeat a long item, past any memory."""
    if isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
        raise ValueError("expected an array or a list of numbers, not a list of other things")
    return np.asarray(value)


def _read_names(content: bytes, edition: _Edition, count: int) -> list[str]:
    try:
        if edition.pickled:
            key = {10: "label_names", 20: "coarse_label_names", 100: "fine_label_names"}[count]
            (listed,) = _unpickled(content, edition, key)
            listed = listed if isinstance(listed, list) and len(listed) == count else []
            texts = [name for name in listed if isinstance(name, bytes | str)]
            lines = [name.decode() if isinstance(name, bytes) else name for name in texts]
        else:
            lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    names = [line.strip() for line in lines if line.strip()]
    if len(names) != count or not all(name.isprintable() for name in names):
        raise ValueError(f"expected {'ten' if count == 10 else count} class names, in UTF-8")
    return names


def _unpickled(content: bytes, edition: _Edition, *keys: str) -> list[Any]:
    from cysinga.data._pickles import unpickle_arrays

    found = unpickle_arrays(content)
    if missing := [key for key in keys if key not in found]:
        raise ValueError(f"it is not {edition.title}: it has no {missing[0]!r}")
    return [found[key] for key in keys]


def _check_lengths(edition: _Edition, counts: dict[Path, int]) -> None:
    """Smaller sets in this layout are welcome, but beside a full file a short one is damaged."""
    per_training_file = 5 * _FULL_BATCH // len(edition.training_files)
    full = {
        file: _FULL_BATCH if file.name == edition.test_file else per_training_file
        for file in counts
    }
    if any(counts[file] == per_training_file for file in counts if file.name != edition.test_file):
        for file, count in counts.items():
            if count < full[file]:
                raise ValueError(f"{file}: it is cut off after {count} of {full[file]} images")


def _joined(batches: list[_Batch]) -> _Batch:
    labels = np.concatenate([batch[1] for batch in batches])
    images, stop = np.empty((len(labels), _PIXELS), np.uint8), len(labels)
    while batches:  # each is let go once it is copied, so the set is never in memory twice
        pixels = batches.pop()[0]
        images[stop - len(pixels) : stop] = pixels
        stop -= len(pixels)
    return images.reshape(-1, *_IMAGE), labels
