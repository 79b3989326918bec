"""The files that `predict` is given, as samples for a model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cysinga import data
from cysinga._cli import console
from cysinga._cli.saved import Saved, warn_of_other_range
from cysinga._model import Model
from cysinga.data import _array_files
from cysinga.data._arrays import _side
from cysinga.data._images import has_image_name, image_files
from cysinga.data._paths import existing, warn
from cysinga.data._rows import Rows
from cysinga.data._table_file import read_table

_IMAGES_AT_A_TIME = 256


class Inputs(NamedTuple):
    """Samples, and where each one is from."""

    samples: Rows
    files: Sequence[str]
    rows: Sequence[int] | None  # from 1, in a file that has many


def read_inputs(names: Sequence[str], saved: Saved, reading: Mapping[str, Any]) -> Iterator[Inputs]:
    """In the order given, and for a folder in the order of its names."""
    for name in names:
        path = existing(name)
        if path.is_dir() or has_image_name(name):
            yield from _images(name, saved)
            continue
        lowered = name.lower().removesuffix(".gz")
        if lowered.endswith((".npy", ".npz", "ubyte", ".idx")):
            samples = _laid_out(name, _array(path), saved)
        elif saved.kind == "images":
            raise ValueError(f"{name}: the model takes images, folders of them, or arrays")
        elif isinstance(saved.expects, data.Columns):
            samples = data.read_rows(name, saved.reader(), **reading)
            _warn_of_gaps(name, samples, saved.expects)
        else:
            samples = _laid_out(name, _numbers(path, reading), saved)
        warn_of_other_range(name, samples, saved.expects)
        yield Inputs(samples, [name] * len(samples), range(1, len(samples) + 1))


def _images(name: str, saved: Saved) -> Iterator[Inputs]:
    if saved.kind != "images" and saved.shape is not None:
        raise ValueError(f"{name}: the model takes a table or arrays, not images or a folder")
    files = image_files(name) if Path(name).is_dir() else [name]
    if not files:
        raise ValueError(f"{name}: there are no images in it")
    for start in range(0, len(files), _IMAGES_AT_A_TIME):
        some = files[start : start + _IMAGES_AT_A_TIME]
        images = data.read_images(some, saved.reader())
        if not start:
            warn_of_other_range(name, images, saved.expects)
        yield Inputs(images, some, None)


def _warn_of_gaps(name: str, rows: NDArray[Any], columns: data.Columns) -> None:
    """An answer for such a row looks like any other, and is less sure."""
    for column, known, values in zip(columns.names, columns.categories, rows.T, strict=True):
        if (gaps := np.flatnonzero(np.isnan(values) if known is None else values < 0)).size:
            where = console.listed([str(row + 1) for row in gaps], most=5)
            lack = "no number, so its median stands in," if known is None else "no known category"
            warn(f"{name}: the column {column!r} has {lack} in row {where}")


def _array(path: Path) -> NDArray[Any]:
    """Of an archive, the only array, or the inputs, or the inputs to test on."""
    if path.suffix.lower() == ".npy":
        return _array_files.read_npy(path)
    if path.suffix.lower() != ".npz":
        return _array_files.read_idx(path)
    members = _array_files.npz_members(path)
    inputs = [name for name in members if _side(name) == 0]
    for names in (list(members), inputs, [name for name in inputs if "test" in name.lower()]):
        if len(names) == 1:
            return _array_files.read_npz(path, members[names[0]])
    raise ValueError(f"{path}: expected one array, or one named x, among: {', '.join(members)}")


def _numbers(path: Path, reading: Mapping[str, Any]) -> NDArray[Any]:
    """Every column in turn, for a model that does not know their names."""
    table = read_table(
        path, reading.get("encoding"), reading.get("separator"), reading.get("header")
    )
    names, reader = list(table.columns), Model()
    reader.preprocessing = data.Columns(names=names, categories=[None] * len(names), fill=0)
    rows = data.read_rows(path, reader, **reading)
    if (gaps := np.argwhere(np.isnan(rows))).size:
        row, column = gaps[0]
        raise ValueError(
            f"{path}, line {table.lines[row]}: {names[column]!r} has no value, and the model has "
            "no rule for filling one in"
        )
    return rows


def _laid_out(name: str, x: NDArray[Any], saved: Saved) -> NDArray[Any]:
    """As a batch. One sample alone will do, and images may have their channels last, or none."""
    if x.dtype.kind not in "biuf" or not x.size:
        raise ValueError(f"{name}: expected numbers, not {x.dtype} of shape {x.shape}")
    wanted = saved.shape
    if wanted is None:
        return x
    readings = [x, x[None]]
    if saved.kind == "images":
        readings += [np.moveaxis(each, -1, 1) for each in readings if each.ndim == 4]
        readings += [each[:, None] for each in readings if each.ndim == 3]
    elif wanted == (1,):
        readings.append(x[..., None])
    shapes = [wanted]
    framing = saved.model.preprocessing
    if saved.kind == "images" and framing is not None and framing.resize:  # it can adapt others
        shapes += [(channels, None, None) for channels in (wanted[0], 1, 3)]
    for shape in shapes:
        for batch in readings:
            pairs = zip(shape, batch.shape[1:], strict=False)
            if batch.ndim == len(shape) + 1 and all(n in (None, m) for n, m in pairs):
                return batch
    raise ValueError(
        f"{name}: it holds {console.shape(x.shape) or math.prod(x.shape)} values, and each of the "
        f"model's samples is {console.shape(wanted)}"
    )
