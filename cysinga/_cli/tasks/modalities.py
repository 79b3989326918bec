"""The kinds of input: how each is read, described, augmented and made up for an export."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from cysinga import data, tensor
from cysinga._cli import console
from cysinga._cli.saved import Saved, Shape
from cysinga._model import Model
from cysinga.data import _array_files
from cysinga.data._arrays import _side
from cysinga.data._dates import FORMATS
from cysinga.data._images import has_image_name, image_files
from cysinga.data._paths import existing, warn
from cysinga.data._preprocessing import Preprocessing, warn_of_other_range
from cysinga.data._rows import Rows
from cysinga.data._table import column_statistics, read_column
from cysinga.data._table_file import read_table

# Each as an argument of `data.Batches`, from the shorter side of an image.
AUGMENTATIONS: dict[str, Callable[[int], tuple[str, Any]]] = {
    "flip": lambda side: ("flip", True),
    "crop": lambda side: ("pad_crop", max(side // 16, 1)),
    "zoom": lambda side: ("scale_crop", 0.5),
    "cutout": lambda side: ("cutout", max(side // 4, 1)),
    "rotate": lambda side: ("rotate", 15),
    "color": lambda side: ("color_jitter", 0.3),
    "mixup": lambda side: ("mixup", 0.2),
    "cutmix": lambda side: ("cutmix", 1.0),
}
_IMAGE_CHUNK, _DEFAULT_WINDOW = 256, 64

Array = NDArray[Any]


class Inputs(NamedTuple):
    """Samples, and where each one is from."""

    samples: Rows
    files: Sequence[str]
    rows: Sequence[str]  # their numbers, in a file that has many


class Modality:
    """A kind of input. This one is rows of numbers, and the others change what differs.

    Attributes:
        recipe: The name of the default one.
        recipe_for_layers: The name of the one that trains a net of the user's, and its changes.
    """

    name, recipe = "rows", "mlp"
    recipe_for_layers: tuple[str, dict[str, Any]] = "mlp", {}
    dtype: Any = tensor.float32
    input_heading = "file"
    has_vocabulary = takes_strings = False
    takes_imagenet_weights = False
    is_encoded_by_split = False  # so the other parts must be read again after one

    def sample_shape(self, x: Rows, preprocessing: Preprocessing) -> tuple[int, ...]:
        """What the net's first layer sees."""
        return tuple(x.shape[1:])

    def describe(self, shape: Shape) -> str:
        return f"samples of {console.shape(shape)} value{'s' * (shape != (1,))}"

    def notes(self, x: Rows, preprocessing: Preprocessing) -> Iterator[str]:
        """What the preprocessing makes up or leaves out of the training inputs."""
        yield from ()

    def cells(self, name: str, saved: Saved, reading: Mapping[str, Any], column: str) -> list[str]:
        """A column of a file that `predict` is given, as it is written."""
        raise ValueError(f"--keep is for a model of a table, and this one takes {self.name}")

    def size_arguments(self, source: str, size: tuple[int, ...]) -> dict[str, Any]:
        """The changes to the preprocessing that --image-size stands for."""
        raise ValueError(f"{source}: --image-size is for images, and it holds {self.name}")

    def augments_by_default(self, x: Rows) -> bool:
        return False

    def augmentation(self, names: Sequence[str], x: Rows) -> dict[str, Any]:
        """The arguments of `data.Batches` for one or more of `AUGMENTATIONS`."""
        raise ValueError(f"augmentation is for images, and the data are {self.name}")

    def fine_tuning_arguments(self, trained: Preprocessing, new: Any, x: Rows) -> dict[str, Any]:
        """What a `trained` model's preprocessing takes over from that of the `new` data."""
        return {}

    def facts(self, saved: Saved) -> Iterator[tuple[str, str]]:
        """The lines of `info` about the preprocessing."""
        expects = saved.expects
        if saved.model.preprocessing is not None or getattr(expects, "mean", None) is not None:
            shown = re.sub(r"\d\.\d{7,}", lambda n: f"{float(n[0]):.6g}", repr(expects))
            yield "preprocessing", shown

    def input_shape(self, saved: Saved, asked: Sequence[int] | None = None) -> tuple[int, ...]:
        """That of a sample, with every length known."""
        known = asked or saved.shape
        if known is None or None in known:
            raise ValueError(
                f"{saved.path}: it does not say what size its inputs are; give --input-shape, "
                "such as 3x32x32"
            )
        return tuple(filter(None, known))

    def example(self, saved: Saved, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """A batch that is like real inputs, since an export is checked on it."""
        return rng.random(shape).astype(np.float32)

    def read(self, name: str, saved: Saved, reading: Mapping[str, Any]) -> Iterator[Inputs]:
        """A file that `predict` is given, or a folder's images in the order of their names."""
        path = existing(name)
        if path.is_dir() or has_image_name(name):
            yield from self._read_images(name, saved)
            return
        if name.lower().removesuffix(".gz").endswith((".npy", ".npz", "ubyte", ".idx")):
            samples = self._as_batch(name, _array(path), saved)
        else:
            samples = self._read_table(name, saved, reading)
        warn_of_other_range(name, samples, saved.expects)
        yield Inputs(samples, [name] * len(samples), [str(n + 1) for n in range(len(samples))])

    def _read_images(self, name: str, saved: Saved) -> Iterator[Inputs]:
        if saved.shape is not None:
            raise ValueError(f"{name}: the model takes a table or arrays, not images or a folder")
        return _images(name, saved)

    def _read_table(self, name: str, saved: Saved, reading: Mapping[str, Any]) -> Array:
        return self._as_batch(name, _numbers(existing(name), reading), saved)

    def _as_batch(self, name: str, x: Array, saved: Saved) -> Array:
        """One sample alone will do."""
        if x.dtype.kind not in "biuf" or not x.size:
            raise ValueError(f"{name}: expected numbers, not {x.dtype} of shape {x.shape}")
        if saved.shape is None:
            return x
        for shape, batch in itertools.product(*self._layouts(x, saved.shape, saved.model)):
            pairs = zip(shape, batch.shape[1:], strict=False)
            if batch.ndim == len(shape) + 1 and all(n in (None, m) for n, m in pairs):
                return batch
        raise ValueError(
            f"{name}: it holds {console.shape(x.shape) or x.size} values, and each of the "
            f"model's samples is {console.shape(saved.shape)}"
        )

    def _layouts(self, x: Array, shape: Shape, model: Model) -> tuple[list[Shape], list[Array]]:
        """The shapes that a sample may have and the batches that `x` may be, likeliest first."""
        return [shape], [x, x[None], x[..., None]] if shape == (1,) else [x, x[None]]


class Table(Modality):
    """Rows whose columns the model knows by name."""

    recipe = "tabular"
    is_encoded_by_split = True

    def notes(self, x: Rows, preprocessing: Preprocessing) -> Iterator[str]:
        columns = cast(data.Columns, preprocessing)
        names, gaps = np.array(columns.names), np.isnan(x).sum(0)
        if gaps.any():
            where = console.listed(names[gaps > 0].tolist())
            filled = ", for which the median stands in" * columns._one_hot
            yield f"missing: {gaps.sum():,} numbers of {where}{filled}"
        if (scale := preprocessing.scale) is not None and not scale.all():
            yield f"constant, and so ignored: {console.listed(names[scale == 0].tolist())}"

    def cells(self, name: str, saved: Saved, reading: Mapping[str, Any], column: str) -> list[str]:
        return read_column(name, cast(data.Columns, saved.expects), column, **reading)

    def fine_tuning_arguments(self, trained: Preprocessing, new: Any, x: Rows) -> dict[str, Any]:
        """A column that was constant counts from now on, if it varies in the new data."""
        changes = {"target": new.target}
        if trained.mean is not None and trained.scale is not None and not trained.scale.all():
            mean, scale, rows = np.array(trained.mean), np.array(trained.scale), np.asarray(x)
            for place in np.flatnonzero(scale == 0):
                _, mean[place], scale[place] = column_statistics(rows[:, place])
            changes |= {"mean": mean, "scale": scale}
        return changes

    def facts(self, saved: Saved) -> Iterator[tuple[str, str]]:
        columns = cast(data.Columns, saved.expects)
        for name, known, form in zip(
            columns.names, columns.categories, columns.formats, strict=True
        ):
            kind = "a date" if form in FORMATS else "a number"
            yield "column", f"{name}: {kind if known is None else console.listed(known)}"
        yield "target", str(columns.target)

    def example(self, saved: Saved, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        columns = cast(data.Columns, saved.expects)
        fill, scale = cast(Array, columns.fill), columns.scale
        rows = fill + rng.normal(size=shape) / (1 if scale is None else np.where(scale, scale, 1))
        for place, categories in enumerate(columns.categories):
            if categories is not None:
                rows[:, place] = rng.integers(0, len(categories), len(rows))
        # float32 cannot tell apart numbers that are far from 0 for their spread, such as times.
        is_coarse = scale is not None and (abs(fill * scale) > 1000).any()
        has_dates = any(form in FORMATS for form in columns.formats)
        return rows.astype(np.float64 if is_coarse or has_dates else np.float32)

    def _read_table(self, name: str, saved: Saved, reading: Mapping[str, Any]) -> Array:
        """It warns of missing values: an answer for such a row looks like any other."""
        columns = cast(data.Columns, saved.expects)
        rows = data.read_rows(name, _expecting(columns), **reading)
        for column, known, values in zip(columns.names, columns.categories, rows.T, strict=True):
            if (gaps := np.flatnonzero(np.isnan(values) if known is None else values < 0)).size:
                where = console.listed([str(row + 1) for row in gaps], most=5)
                number = "number, so its median stands in," if columns._one_hot else "value"
                lack = number if known is None else "known category"
                warn(f"{name}: the column {column!r} has no {lack} in row {where}")
        return rows


class Images(Modality):
    name, recipe = "images", "convnet"
    recipe_for_layers = "mlp", {"epochs": 10}  # Adam suits layers of any kind
    takes_imagenet_weights = True

    def sample_shape(self, x: Rows, preprocessing: Preprocessing) -> tuple[int, ...]:
        size = preprocessing.crop or preprocessing.resize or x.shape[2:]
        return (preprocessing.channels or x.shape[1], *size)

    def describe(self, shape: Shape) -> str:
        return f"images of {console.shape(shape)}"

    def size_arguments(self, source: str, size: tuple[int, ...]) -> dict[str, Any]:
        return {"resize": size, "crop": size}

    def augments_by_default(self, x: Rows) -> bool:
        """Grey images are often digits or letters, which have no mirror."""
        return bool(x.shape[1] == 3)

    def augmentation(self, names: Sequence[str], x: Rows) -> dict[str, Any]:
        return dict(AUGMENTATIONS[name](min(x.shape[2:])) for name in names)

    def fine_tuning_arguments(self, trained: Preprocessing, new: Any, x: Rows) -> dict[str, Any]:
        return {} if trained.crop or trained.resize else {"resize": new.resize, "crop": new.crop}

    def example(self, saved: Saved, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        highest = 1 if saved.model.preprocessing is None else 255
        return (rng.random(shape) * highest).astype(np.float32)

    def _read_images(self, name: str, saved: Saved) -> Iterator[Inputs]:
        return _images(name, saved)

    def _read_table(self, name: str, saved: Saved, reading: Mapping[str, Any]) -> Array:
        raise ValueError(f"{name}: the model takes images, folders of them, or arrays")

    def _layouts(self, x: Array, shape: Shape, model: Model) -> tuple[list[Shape], list[Array]]:
        """The channels may be last, or have no axis."""
        shapes, batches = super()._layouts(x, shape, model)
        batches += [np.moveaxis(each, -1, 1) for each in batches if each.ndim == 4]
        batches += [each[:, None] for each in batches if each.ndim == 3]
        if model.preprocessing is not None and model.preprocessing.resize:  # it adapts others
            shapes += [(channels, None, None) for channels in (shape[0], 1, 3)]
        return shapes, batches


class Text(Modality):
    """Windows of token ids."""

    name, recipe = "text", "lstm"
    recipe_for_layers = "lstm", {}
    dtype = tensor.int64
    has_vocabulary = True

    def describe(self, shape: Shape) -> str:
        return f"windows of {console.shape(shape)} characters"

    def input_shape(self, saved: Saved, asked: Sequence[int] | None = None) -> tuple[int, ...]:
        return ((asked or saved.shape or (None,))[0] or _DEFAULT_WINDOW,)

    def example(self, saved: Saved, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return rng.integers(0, len(cast(data.Vocabulary, saved.expects)), shape)


def _expecting(preprocessing: Preprocessing | None) -> Model:
    """What `data.read_images` and `data.read_rows` need of a model."""
    model = Model()
    model.preprocessing = preprocessing
    return model


def _images(name: str, saved: Saved) -> Iterator[Inputs]:
    files = image_files(name) if Path(name).is_dir() else [name]
    if not files:
        raise ValueError(f"{name}: there are no images in it")
    for start in range(0, len(files), _IMAGE_CHUNK):
        some = files[start : start + _IMAGE_CHUNK]
        images = data.read_images(some, _expecting(saved.expects))
        if not start:
            warn_of_other_range(name, images, saved.expects)
        yield Inputs(images, some, [""] * len(some))


def _array(path: Path) -> Array:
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


def _numbers(path: Path, reading: Mapping[str, Any]) -> Array:
    """Every column in turn, for a model that does not know their names."""
    table = read_table(
        path, reading.get("encoding"), reading.get("separator"), reading.get("header")
    )
    names = list(table.columns)
    columns = data.Columns(names=names, categories=[None] * len(names), fill=0)
    rows = data.read_rows(path, _expecting(columns), **reading)
    if (gaps := np.argwhere(np.isnan(rows))).size:
        row, column = gaps[0]
        raise ValueError(
            f"{path}, line {table.lines[row]}: {names[column]!r} has no value, and the model has "
            "no rule for filling one in"
        )
    return rows
