"""Shuffled and augmented batches, made ahead on a thread."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._distributed.shards import rows_of
from cysinga._utils import validate
from cysinga._utils.prefetch import prefetched
from cysinga.data._rows import Rows
from cysinga.data._samples import fingerprint

_Array = NDArray[Any]
_Shard = tuple[int, tuple[_Array, _Array]]  # the size of the whole batch, and some of its rows
# Each sample gets this many random numbers, whichever of them it uses.
_DRAWS = 9
_ZOOM, _SHIFT, _FLIP, _CUTOUT = slice(0, 4), slice(4, 6), 6, slice(7, 9)
_WIDEST_STRETCH = 4 / 3


class Batches:
    """(x, y) batches of NumPy arrays, for `fit` or a loop of your own. Each iteration is an epoch.

    Every sample comes once, so the last batch may be short. Only a few batches are in memory at a
    time, so `x` and `y` may be memory maps, or images that are decoded on demand. The order and the
    augmentation follow `cysinga.seed`.

    The augmentations are for (samples, channels, height, width) images, whose shape and dtype they
    keep. They are applied in the order below.

    Args:
        scale_crop: Cut out a random part of at least this fraction of the area, stretched by up to
            4:3, and scale it to the whole. It suits photos.
        pad_crop: Pad each side with this many zeros, and crop at a random place.
        flip: Mirror half of the images, left to right.
        cutout: Fill a square of this side, about a random pixel, with the data's mean colour.
        prefetch: How many batches a thread makes ahead. With 0 there is no thread.

    Example:
        >>> batches = data.Batches(*data.load_digits().train, batch_size=600, pad_crop=1)
        >>> for images, labels in batches:
        ...     print(images.shape, labels.shape)
        (600, 1, 8, 8) (600,)
        (600, 1, 8, 8) (600,)
        (242, 1, 8, 8) (242,)
    """

    def __init__(
        self,
        x: Rows,
        y: Rows,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        scale_crop: float | None = None,
        pad_crop: int = 0,
        flip: bool = False,
        cutout: int = 0,
        prefetch: int = 2,
    ) -> None:
        self._x, self._y = _as_rows("x", x), _as_rows("y", y)
        shapes = tuple(self._x.shape), tuple(self._y.shape)
        if () in shapes or not 0 < len(self._x) == len(self._y):
            raise ValueError(
                f"Batches: x and y must have a row for each sample, but their shapes are "
                f"{shapes[0]} and {shapes[1]}"
            )
        self._size = validate.integer("Batches", "batch_size", batch_size)
        self._shuffle = validate.flag("Batches", "shuffle", shuffle)
        self._least_area = (
            1.0
            if scale_crop is None
            else validate.real("Batches", "scale_crop", scale_crop, 0.01, 1)
        )
        self._padding = validate.integer("Batches", "pad_crop", pad_crop, minimum=0)
        self._flip = validate.flag("Batches", "flip", flip)
        self._cutout = validate.integer("Batches", "cutout", cutout, minimum=0)
        self._prefetch = validate.integer("Batches", "prefetch", prefetch, minimum=0)
        moves = self._least_area < 1 or self._padding > 0 or self._flip
        self._augments = moves or self._cutout > 0
        if self._augments and (len(shapes[0]) != 4 or shapes[0][1] > shapes[0][3] in (1, 3, 4)):
            raise ValueError(
                "Batches: augmentation needs (samples, channels, height, width) images, "
                f"not {shapes[0]}"
            )
        if moves and len(shapes[1]) > 2:
            raise ValueError(
                f"Batches: targets of shape {shapes[1]} would not move with their images"
            )
        if self._cutout:
            some = np.asarray(self._x[np.arange(0, len(self._x), len(self._x) // 256 + 1)])
            mean = some.mean((0, 2, 3), np.float64)[:, None, None]
            self._colour = (mean if some.dtype.kind == "f" else np.rint(mean)).astype(some.dtype)

    def __len__(self) -> int:
        return math.ceil(len(self._x) / self._size)

    def __iter__(self) -> Iterator[tuple[_Array, _Array]]:
        return prefetched((batch for _, batch in self._shards(0, 1)), self._prefetch)

    def _prefetched_shards(self, rank: int, size: int, skip: int) -> Iterator[_Shard]:
        return prefetched(self._shards(rank, size, skip), self._prefetch)

    def _fingerprint(self) -> list[Any]:
        """What a resumed run must find unchanged."""
        augmentation = [self._least_area, self._padding, self._flip, self._cutout]
        return [fingerprint(self._x), fingerprint(self._y), self._size, self._shuffle, augmentation]

    def _shards(self, index: int, count: int, skip: int = 0) -> Iterator[_Shard]:
        """An epoch's batches: the size of each, and this one of its `count` consecutive shards.

        The seed is drawn now, and the batches are made when they are asked for, on any thread.
        """
        random = self._shuffle or self._augments
        seed = int(tensor.randint(0, 2**63, 1).item()) if random else 0
        return self._epoch(seed, index, count, skip)

    def _epoch(self, seed: int, index: int, count: int, skip: int) -> Iterator[_Shard]:
        rng, total = np.random.default_rng(seed), len(self._x)
        order = rng.permutation(total) if self._shuffle else np.arange(total)
        for number, start in enumerate(range(0, total, self._size)):
            rows = order[start : start + self._size]
            shard = rows_of(len(rows), index, count)
            draws = rng.random((len(rows), _DRAWS))[shard] if self._augments else None
            if number >= skip:
                x, y = _copy_of_rows(self._x, rows[shard]), _copy_of_rows(self._y, rows[shard])
                yield len(rows), (x if draws is None else self._augmented(x, draws), y)

    def _augmented(self, images: _Array, draws: _Array) -> _Array:
        if self._least_area < 1:
            _zoom(images, draws[:, _ZOOM], self._least_area)
        if self._padding:
            images = _shifted(images, draws[:, _SHIFT], self._padding)
        if self._flip:
            chosen = np.flatnonzero(draws[:, _FLIP] < 0.5)
            images[chosen] = _mirrored(images[chosen])
        if self._cutout:
            corners = (draws[:, _CUTOUT] * images.shape[2:]).astype(np.int64) - self._cutout // 2
            boxes = np.hstack([corners.clip(0), corners + self._cutout]).tolist()
            for image, (top, left, bottom, right) in zip(images, boxes, strict=True):
                image[:, top:bottom, left:right] = self._colour
        return images


def _as_rows(name: str, value: Any) -> Rows:
    if isinstance(value, tuple | Mapping):
        raise TypeError(f"Batches: {name} must be one array, not a {type(value).__name__}")
    if isinstance(value, tensor.Tensor):
        return tensor.to_numpy(value)
    # A pandas object has a shape too, but is indexed by its labels.
    is_lazy = hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "iloc")
    return value if is_lazy else np.asarray(value)


def _copy_of_rows(source: Rows, rows: _Array) -> _Array:
    """A lazy source may read the next batch into the same memory."""
    return np.array(source[rows], copy=None if isinstance(source, np.ndarray) else True)


def _shifted(images: _Array, draws: _Array, padding: int) -> _Array:
    """Move each image's memory as one piece, and then zero what came in over its edges.

    That is several times quicker than padding and cropping, which copy a row at a time.
    """
    count, channels, height, width = images.shape
    size, margin = channels * height * width, padding * width + padding
    line = np.empty(count * size + 2 * margin, images.dtype)
    line[margin : margin + count * size].reshape(images.shape)[:] = images
    down, across = (draws * (2 * padding + 1)).astype(np.int64).T
    starts = np.arange(count) * size + down * width + across
    moved: _Array = np.asarray(sliding_window_view(line, size)[starts])
    rows, columns = _inside(height, width, padding)
    bits = moved.reshape(count, channels, height * width).view(f"u{images.itemsize}")
    bits *= (rows[down] & columns[across])[:, None]  # as integers, since 0 times NaN is not 0
    return moved.reshape(images.shape)


@functools.lru_cache(4)
def _inside(height: int, width: int, padding: int) -> tuple[_Array, _Array]:
    """For each shift down, and each across: 1 at the pixels that come from within the image."""
    shifts = np.arange(-padding, padding + 1)[:, None]
    rows, columns = (shifts + places.ravel() for places in np.indices((height, width)))
    inside = (rows >= 0) & (rows < height), (columns >= 0) & (columns < width)
    return inside[0].view(np.uint8), inside[1].view(np.uint8)


def _mirrored(images: _Array) -> _Array:
    word = math.gcd(images.shape[3], 8)
    if images.itemsize > 1 or not images.flags.c_contiguous:
        return images[..., ::-1]
    # Several pixels at a time: reverse the words of a row, and the bytes of each word.
    words = images.view(f"u{word}").byteswap()
    return words.take(np.arange(words.shape[3])[::-1], 3).view(images.dtype)


def _zoom(images: _Array, draws: _Array, least_area: float) -> None:
    from PIL import Image

    height, width = images.shape[2:]
    area = least_area + draws[:, 0] * (1 - least_area)
    # As far as the part still fits.
    stretch = np.minimum(_WIDEST_STRETCH, 1 / area) ** (2 * draws[:, 1] - 1)
    sizes = np.sqrt([area * stretch, area / stretch]).T.clip(max=1)
    corners = draws[:, 2:] * (1 - sizes)
    boxes = np.hstack([corners, corners + sizes]).clip(max=1) * (width, height, width, height)
    for image, box in zip(images, boxes.tolist(), strict=True):
        for plane in image:
            source = Image.fromarray(plane if plane.dtype == np.uint8 else plane.astype(np.float32))
            plane[:] = np.asarray(source.resize((width, height), Image.Resampling.BILINEAR, box))
