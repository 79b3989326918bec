"""Data sets that are kept as arrays of inputs and targets: NumPy's files, and IDX."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data import _array_files
from cysinga.data._dataset import Dataset
from cysinga.data._paths import PathLike, entries, existing, listed, part_named
from cysinga.data._targets import dataset_of

_INPUTS = {"x", "xs", "images", "image", "imgs", "inputs", "input", "features", "data", "samples"}
_TARGETS = {"y", "ys", "labels", "label", "targets", "target"}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}
_IDX_NAME = re.compile(r"[-._]idx\d?([-._](u?byte|int))?(\.gz)?$|[-._]ubyte(\.gz)?$", re.IGNORECASE)
_CHANNEL_COUNTS = (1, 3, 4)


def load_numpy(
    path: PathLike,
    *,
    target: PathLike | None = None,
    task: str | None = None,
    layout: str | None = None,
) -> Dataset:
    """Arrays from an .npz file or from .npy files, memory-mapped unless they are compressed.

    Names say what the arrays are: ``x`` and ``y``, ``train_images`` and ``test_labels``, and such.

    Args:
        path: An .npz file, a folder of .npy files, or the .npy file of the inputs.
        target: The .npy file of the targets, or their name in the .npz file, where names do not
            tell.
        task: ``"classification"`` or ``"regression"``, where the targets would be taken wrongly.
        layout: ``"NCHW"`` or ``"NHWC"``; ``"NHW"`` for grey images; ``"raw"`` for anything else.

    Example:
        >>> photos = np.zeros((4, 32, 32, 3), np.uint8)
        >>> np.savez("pets.npz", x=photos, y=["dog", "cat", "dog", "cat"])
        >>> pets = data.load_numpy("pets.npz")
        >>> images, labels = pets.train
        >>> images.shape  # the channels now come first
        (4, 3, 32, 32)
        >>> labels.tolist(), pets.class_names
        ([1, 0, 1, 0], ['cat', 'dog'])
    """
    path = existing(path)
    if path.is_file() and path.suffix.lower() != ".npy":
        members = _array_files.npz_members(path)
        names = _pairs(path, members) if target is None else _pair_with(path, members, str(target))
        return _dataset(path, names, lambda name: _array_files.read_npz(path, name), task, layout)
    return _dataset(
        path, _file_pairs(path, target, numpy_files), _array_files.read_npy, task, layout
    )


def load_idx(path: PathLike, *, target: PathLike | None = None, task: str | None = None) -> Dataset:
    """IDX files, as MNIST and Fashion-MNIST come, gzipped or not.

    Args:
        path: A folder of files named like ``train-images-idx3-ubyte.gz``, or one file of images.
        target: The file of that one's labels, where the names do not tell.
        task: ``"classification"`` or ``"regression"``, where the targets would be taken wrongly.

    Example:
        >>> def write_idx(name, array):  # the code for bytes, the shape, and then the values
        ...     shape = np.array(array.shape, ">u4").tobytes()
        ...     with open(name, "wb") as file:
        ...         file.write(bytes([0, 0, 8, array.ndim]) + shape + array.tobytes())
        >>> write_idx("train-images-idx3-ubyte", np.zeros((3, 28, 28), np.uint8))
        >>> write_idx("train-labels-idx1-ubyte", np.uint8([0, 1, 1]))
        >>> data.load_idx(".")
        <Dataset: 3 training and no test samples of shape (1, 28, 28), in 2 classes>
    """
    path = existing(path)

    def read(file: Path) -> NDArray[Any]:
        array = _array_files.read_idx(file)
        if "qmnist" in file.name.lower() and array.shape[1:] == (8,) and task != "regression":
            return array[:, 0]  # the other columns tell of the writer
        return array[:, None] if array.ndim == 3 else array

    return _dataset(path, _file_pairs(path, target, idx_files), read, task, None)


def numpy_files(folder: Path) -> dict[str, Path]:
    return {e.name[:-4]: Path(e) for e in entries(folder) if e.name.lower().endswith(".npy")}


def idx_files(folder: Path) -> dict[str, Path]:
    # Backwards, so that an unpacked file takes the place of its gzipped twin.
    files = (e for e in reversed(entries(folder)) if _IDX_NAME.search(e.name) and e.is_file())
    return {_IDX_NAME.sub("", e.name): Path(e) for e in files}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|^[xyX](?=t[er]|val)", r"\g<0> ", _UNNAMED.get(name, name))
    return re.findall(r"[a-z0-9]+", spaced.lower())


def _side(name: str) -> int | None:
    """0 for inputs, and 1 for targets."""
    words = set(_words(name))
    return None if "names" in words else 1 if words & _TARGETS else 0 if words & _INPUTS else None


def _pairs(source: Path, items: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The inputs and targets of each part, by their names."""
    if "arr_2" in items:
        raise ValueError(
            f"{source}: its {len(items)} arrays have no names; save them as x_train=, y_train=, "
            "x_test= and y_test="
        )
    found: dict[str, tuple[list[str], list[str]]] = {}
    for name in items:
        if (side := _side(name)) is not None:
            role = next(filter(None, map(part_named, _words(name))), "train")
            found.setdefault(role, ([], []))[side].append(name)
    if len(found) == 1:
        found = {"train": found.popitem()[1]}
    found.setdefault("train", ([], []))
    for role, sides in found.items():
        for kind, names in zip(("inputs", "targets"), sides, strict=True):
            if len(names) != 1:
                raise ValueError(
                    f"{source}: expected one array of {role} {kind}, named like x, y, x_test or "
                    f"train-labels, but {len(names)} of these are: {listed(sorted(items))}"
                )
    if "test" not in found and "validation" in found:
        found["test"] = found.pop("validation")
    return {role: (items[x[0]], items[y[0]]) for role, (x, y) in found.items()}


def _pair_with(source: Path, members: Mapping[str, str], target: str) -> dict[str, tuple[Any, Any]]:
    others = [name for name in members if name != target]
    if len(others) > 1:
        others = [name for name in others if _side(name) == 0]
    if target not in members or len(others) != 1:
        raise ValueError(
            f"{source}: expected an array {target!r} and one of inputs, among {listed(members)}"
        )
    return {"train": (members[others[0]], members[target])}


def _file_pairs(
    path: Path, target: PathLike | None, files_in: Callable[[Path], dict[str, Path]]
) -> dict[str, tuple[Any, Any]]:
    if path.is_dir():
        if target is not None:
            raise ValueError(f"{path}: with a target, give the file of the inputs, not a folder")
        return _pairs(path, files_in(path))
    if target is not None:
        return {"train": (path, existing(target))}

    def stem(name: str) -> list[str]:
        return [word for word in _words(name) if word not in _INPUTS | _TARGETS]

    ours = stem(_IDX_NAME.sub("", path.name).removesuffix(".npy"))
    twins = [
        file
        for name, file in files_in(path.parent).items()
        if _side(name) == 1 and stem(name) == ours and file.name != path.name
    ]
    if len(twins) != 1:
        raise ValueError(
            f"{path}: it is one array, and no file beside it is named as its targets, as y.npy is "
            "for x.npy; give their file as the target"
        )
    return {"train": (path, twins[0])}


def _dataset(
    source: Path,
    pairs: Mapping[str, tuple[Any, Any]],
    read: Callable[[Any], NDArray[Any]],
    task: str | None,
    layout: str | None,
) -> Dataset:
    parts = {role: (_laid_out(source, read(x), layout), read(y)) for role, (x, y) in pairs.items()}
    return dataset_of(source, parts, task, Path(pairs["train"][1]).stem)


def _laid_out(source: Path, x: NDArray[Any], layout: str | None) -> NDArray[Any]:
    """Images as a view of shape (samples, channels, height, width)."""
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{source}: the inputs must be numbers, not {x.dtype}")
    if layout is None:
        layout = _likely_layout(source, x)
    if layout not in ("NCHW", "NHWC", "NHW", "raw"):
        raise ValueError(f"layout must be 'NCHW', 'NHWC', 'NHW' or 'raw', not {layout!r}")
    if layout == "raw":
        return x[:, None] if x.ndim == 1 else x
    if len(layout) != x.ndim:
        raise ValueError(f"{source}: the inputs have shape {x.shape}, which is not {layout}")
    return x[:, None] if layout == "NHW" else x.transpose(0, 3, 1, 2) if layout == "NHWC" else x


def _likely_layout(source: Path, x: NDArray[Any]) -> str:
    if x.ndim == 3 and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]):
        return "NHW"
    if x.ndim != 4 or x.shape[3] not in _CHANNEL_COUNTS:
        return "raw"
    if x.shape[1] in _CHANNEL_COUNTS:
        raise ValueError(
            f"{source}: the channels of inputs of shape {x.shape} could be first or last; give the "
            "layout, NCHW or NHWC"
        )
    return "NHWC"
