"""Shuffled and augmented batches, made ahead on a thread."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._distributed.shards import rows_of
from cysinga._utils import validate
from cysinga._utils.prefetch import prefetched
from cysinga.data import _augment
from cysinga.data._rows import Rows
from cysinga.data._samples import fingerprint
from cysinga.data._warp import warped, warped_masks

_Array = NDArray[Any]
_Shard = tuple[int, tuple[_Array, _Array]]  # the size of the whole batch, and some of its rows
# Each sample gets this many random numbers, whichever of them it uses.
_DRAWS = 9
_ZOOM, _SHIFT, _FLIP, _CUTOUT = slice(0, 4), slice(4, 6), 6, slice(7, 9)
# These come from a generator of their own, so that the others do not depend on them.
_MORE_DRAWS = 7
_ROTATE, _JITTER, _CHOICE, _PASTE = 9, slice(10, 13), 13, slice(14, 16)
_ALTERNATING = "alternating"


class Batches:
    """(x, y) batches of NumPy arrays, for `fit` or a loop of your own. Each iteration is an epoch.

    Every sample comes once, so the last batch may be short. Only a few batches are in memory at a
    time, so `x` and `y` may be memory maps, or images that are decoded on demand. The order and the
    augmentation follow `cysinga.seed`.

    The augmentations are for (samples, channels, height, width) images, whose shape and dtype they
    keep. They are applied in the order below. Targets of shape (samples, height, width) or
    (samples, channels, height, width) are masks, and move with their images, by the nearest pixel.

    Args:
        scale_crop: Cut out a random part of at least this fraction of the area, stretched by up to
            4:3, and scale it to the whole. It suits photos.
        pad_crop: Pad each side with this many zeros, and crop at a random place.
        flip: Mirror half of the images, left to right. With "alternating", it is the other half in
            the next epoch, so that a short run sees each image both ways.
        rotate: Turn each by up to this many degrees either way, with zeros in the corners.
        color_jitter: Change saturation, contrast and brightness, each by up to this fraction.
        cutout: Fill a square of this side, about a random pixel, with the data's mean colour.
        mixup: Blend each sample and its target with another of the batch. Its own share is drawn
            from Beta(mixup, mixup). Class indices become probabilities, up to the largest one.
        cutmix: Likewise, but paste in a box of the other. With both, each batch gets one.
        mask_fill: What comes into a mask from outside, such as the loss's `ignore_index`.
        prefetch: How many batches a thread makes ahead. With 0 there is no thread.

    Example:
        >>> batches = data.Batches(*data.load_digits().train, batch_size=600, pad_crop=1)
        >>> for images, labels in batches:
        ...     print(images.shape, labels.shape)
        (600, 1, 8, 8) (600,)
        (600, 1, 8, 8) (600,)
        (242, 1, 8, 8) (242,)
    """

    # For pickles that were made without them.
    _degrees = _jitter = _mixup = _cutmix = _mask_fill = 0.0
    _has_masks = False
    _epochs = 0  # that have begun. `fit` sets it, so that a resumed run flips alike

    def __init__(
        self,
        x: Rows,
        y: Rows,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        scale_crop: float | None = None,
        pad_crop: int = 0,
        flip: bool | Literal["alternating"] = False,
        rotate: float = 0,
        color_jitter: float = 0,
        cutout: int = 0,
        mixup: float = 0,
        cutmix: float = 0,
        mask_fill: float = 0,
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
        self._flip = flip if flip == _ALTERNATING else validate.flag("Batches", "flip", flip)
        self._cutout = validate.integer("Batches", "cutout", cutout, minimum=0)
        self._prefetch = validate.integer("Batches", "prefetch", prefetch, minimum=0)
        self._degrees = validate.real("Batches", "rotate", rotate, high=180)
        self._jitter = validate.real("Batches", "color_jitter", color_jitter, high=1)
        self._mixup = validate.real("Batches", "mixup", mixup)
        self._cutmix = validate.real("Batches", "cutmix", cutmix)
        moves = self._least_area < 1 or self._padding > 0 or bool(self._flip) or self._degrees > 0
        self._augments = moves or self._cutout > 0 or any(self._more())
        if self._augments and (len(shapes[0]) != 4 or shapes[0][1] > shapes[0][3] in (1, 3, 4)):
            raise ValueError(
                "Batches: augmentation needs (samples, channels, height, width) images, "
                f"not {shapes[0]}"
            )
        self._has_masks = len(shapes[1]) in (3, 4) and shapes[1][-2:] == shapes[0][2:]
        if (moves or self._cutmix) and len(shapes[1]) > 2 and not self._has_masks:
            raise ValueError(
                f"Batches: targets of shape {shapes[1]} would not move with their images, as masks "
                "of their height and width would"
            )
        if self._has_masks:
            self._mask_fill = validate.real("Batches", "mask_fill", mask_fill, low=-math.inf)
            if self._y.dtype.kind != "f" and np.array(mask_fill).astype(self._y.dtype) != mask_fill:
                raise ValueError(f"Batches: masks of {self._y.dtype} cannot hold {mask_fill}")
        if self._mixup or self._cutmix:
            self._classes = self._classes_to_mix()
        if self._cutout:
            some = np.asarray(self._x[np.arange(0, len(self._x), len(self._x) // 256 + 1)])
            mean = some.mean((0, 2, 3), np.float64)[:, None, None]
            self._colour = (mean if some.dtype.kind == "f" else np.rint(mean)).astype(some.dtype)

    def _more(self) -> list[float]:
        return [self._degrees, self._jitter, self._mixup, self._cutmix, self._mask_fill]

    def _classes_to_mix(self) -> int:
        """0 for targets that are mixed as they are."""
        if self._y.dtype.kind == "f" or (self._has_masks and not self._mixup):
            return 0
        if self._y.dtype.kind not in "iu" or len(self._y.shape) > 1 or np.min(self._y) < 0:
            raise ValueError(
                f"Batches: it blends class indices or floats, not targets of {self._y.dtype} and "
                f"shape {tuple(self._y.shape)}"
            )
        return int(np.max(self._y)) + 1

    def __len__(self) -> int:
        return math.ceil(len(self._x) / self._size)

    def __iter__(self) -> Iterator[tuple[_Array, _Array]]:
        return prefetched((batch for _, batch in self._shards(0, 1)), self._prefetch)

    def _prefetched_shards(self, rank: int, size: int, skip: int) -> Iterator[_Shard]:
        return prefetched(self._shards(rank, size, skip), self._prefetch)

    def _fingerprint(self) -> list[Any]:
        """What a resumed run must find unchanged."""
        augmentation = [self._least_area, self._padding, self._flip, self._cutout]
        augmentation += self._more() if any(self._more()) else []
        return [fingerprint(self._x), fingerprint(self._y), self._size, self._shuffle, augmentation]

    def _shards(self, index: int, count: int, skip: int = 0) -> Iterator[_Shard]:
        """An epoch's batches: the size of each, and this one of its `count` consecutive shards.

        The seed is drawn now, and the batches are made when they are asked for, on any thread.
        """
        random = self._shuffle or self._augments
        seed = int(tensor.randint(0, 2**63, 1).item()) if random else 0
        self._epochs += 1
        return self._epoch(seed, self._epochs % 2, index, count, skip)

    def _epoch(self, seed: int, parity: int, index: int, count: int, skip: int) -> Iterator[_Shard]:
        rng, total = np.random.default_rng(seed), len(self._x)
        order = rng.permutation(total) if self._shuffle else np.arange(total)
        halves = np.random.default_rng(0).integers(2, size=total * (self._flip == _ALTERNATING))
        for number, start in enumerate(range(0, total, self._size)):
            rows = order[start : start + self._size]
            shard = rows_of(len(rows), index, count)
            draws = rng.random((len(rows), _DRAWS * self._augments))
            if number < skip:
                continue
            if halves.size:
                draws[:, _FLIP] = halves[rows] ^ parity
            if any(self._more()):
                own = np.random.default_rng([seed, number])
                draws = np.hstack([draws, own.random((len(rows), _MORE_DRAWS))])
            if self._mixup or self._cutmix:  # with samples from outside the shard
                x, y = self._mixed(*self._augmented(rows, draws), draws, own)
                yield len(rows), (x[shard], y[shard])
            else:
                yield len(rows), self._augmented(rows[shard], draws[shard])

    def _augmented(self, rows: _Array, draws: _Array) -> tuple[_Array, _Array]:
        images, y = _copy_of_rows(self._x, rows), _copy_of_rows(self._y, rows)
        moves, size, ones = [], np.array(images.shape[2:]), np.ones((len(rows), 2))
        if self._least_area < 1:
            boxes = _augment.zoom_boxes(draws[:, _ZOOM], self._least_area)
            _augment.zoom(images, boxes)
            starts, scales = boxes[:, 1::-1], (boxes[:, 2:] - boxes[:, :2])[:, ::-1]
            moves.append((scales, starts * size + (scales - 1) / 2))
        if self._padding:
            images = _augment.shifted(images, draws[:, _SHIFT], self._padding)
            moves.append(
                (ones, np.floor(draws[:, _SHIFT] * (2 * self._padding + 1)) - self._padding)
            )
        if self._flip:
            is_flipped = draws[:, _FLIP] < 0.5
            images[is_flipped] = _augment.mirrored(images[is_flipped])
            across = is_flipped[:, None] * [0, 1]
            moves.append((1 - 2 * across, across * (size - 1)))
        matrices = [_augment.scaling(*move) for move in moves] if self._has_masks else []
        if self._degrees:
            matrices.append(_augment.rotation(draws[:, _ROTATE], self._degrees, images.shape))
            images = warped(images, matrices[-1])
        for each in matrices if self._has_masks and len(rows) else ():
            y = warped_masks(y.reshape(len(y), -1, *size), each, self._mask_fill).reshape(y.shape)
        if self._jitter and len(rows):
            images = _augment.jittered(images, draws[:, _JITTER], self._jitter)
        if self._cutout:
            corners = (draws[:, _CUTOUT] * images.shape[2:]).astype(np.int64) - self._cutout // 2
            squares = np.hstack([corners.clip(0), corners + self._cutout]).tolist()
            for image, (top, left, bottom, right) in zip(images, squares, strict=True):
                image[:, top:bottom, left:right] = self._colour
        return images, y

    def _mixed(
        self, images: _Array, y: _Array, draws: _Array, rng: np.random.Generator
    ) -> tuple[_Array, _Array]:
        pastes = not self._mixup or (self._cutmix > 0 and draws[0, _CHOICE] < 0.5)
        alpha = self._cutmix if pastes else self._mixup
        shares = rng.beta(alpha, alpha, len(images))
        if self._classes:
            y = (y[:, None] == np.arange(self._classes)).astype(np.float32)
        if not pastes:
            return _augment.blended(images, shares), _augment.blended(y, shares)
        boxes = _augment.boxes_to_paste(draws[:, _PASTE], shares, images.shape)
        _augment.paste(images, boxes)
        if self._has_masks:
            _augment.paste(y, boxes)
            return images, y
        pasted = (boxes[:, 2:] - boxes[:, :2]).prod(1) / math.prod(images.shape[2:])
        return images, _augment.blended(y, 1 - pasted)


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
