"""Changes to (samples, channels, height, width) images. `draws` are uniform from 0 to 1."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cysinga.data._preprocessing import LUMA

Array = NDArray[Any]
_WIDEST_STRETCH = 4 / 3


def shifted(images: Array, draws: Array, padding: int) -> Array:
    """Move each image's memory as one piece, and then zero what came in over its edges.

    That is several times quicker than padding and cropping, which copy a row at a time.
    """
    count, channels, height, width = images.shape
    size, margin = channels * height * width, padding * width + padding
    line = np.empty(count * size + 2 * margin, images.dtype)
    line[margin : margin + count * size].reshape(images.shape)[:] = images
    down, across = (draws * (2 * padding + 1)).astype(np.int64).T
    starts = np.arange(count) * size + down * width + across
    moved: Array = np.asarray(sliding_window_view(line, size)[starts])
    rows, columns = _inside(height, width, padding)
    bits = moved.reshape(count, channels, height * width).view(f"u{images.itemsize}")
    bits *= (rows[down] & columns[across])[:, None]  # as integers, since 0 times NaN is not 0
    return moved.reshape(images.shape)


@functools.lru_cache(4)
def _inside(height: int, width: int, padding: int) -> tuple[Array, Array]:
    """For each shift down, and each across: 1 at the pixels that come from within the image."""
    shifts = np.arange(-padding, padding + 1)[:, None]
    rows, columns = (shifts + places.ravel() for places in np.indices((height, width)))
    inside = (rows >= 0) & (rows < height), (columns >= 0) & (columns < width)
    return inside[0].view(np.uint8), inside[1].view(np.uint8)


def mirrored(images: Array) -> Array:
    word = math.gcd(images.shape[3], 8)
    if images.itemsize > 1 or not images.flags.c_contiguous:
        return images[..., ::-1]
    # Several pixels at a time: reverse the words of a row, and the bytes of each word.
    words = images.view(f"u{word}").byteswap()
    return words.take(np.arange(words.shape[3])[::-1], 3).view(images.dtype)


def zoom_boxes(draws: Array, least_area: float) -> Array:
    """(left, top, right, bottom), as fractions of the image."""
    area = least_area + draws[:, 0] * (1 - least_area)
    # As far as the part still fits.
    stretch = np.minimum(_WIDEST_STRETCH, 1 / area) ** (2 * draws[:, 1] - 1)
    sizes = np.sqrt([area * stretch, area / stretch]).T.clip(max=1)
    corners = draws[:, 2:] * (1 - sizes)
    return np.hstack([corners, corners + sizes]).clip(max=1)


def zoom(images: Array, boxes: Array) -> None:
    from PIL import Image

    height, width = images.shape[2:]
    for image, box in zip(images, (boxes * (width, height, width, height)).tolist(), strict=True):
        for plane in image:
            source = Image.fromarray(plane if plane.dtype == np.uint8 else plane.astype(np.float32))
            plane[:] = np.asarray(source.resize((width, height), Image.Resampling.BILINEAR, box))


def scaling(scales: Array, shifts: Array) -> Array:
    """The matrices of `warped`, from a factor and an offset for the rows and for the columns."""
    return np.concatenate([scales[:, :, None] * np.eye(2), shifts[:, :, None]], 2)


def rotation(draws: Array, degrees: float, shape: tuple[int, ...]) -> Array:
    """The matrices of `warped`, about the centre."""
    angles = np.radians((2 * draws - 1) * degrees)
    turns = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).T
    centre = (np.array(shape[-2:]) - 1) / 2
    return np.concatenate([turns, (centre - turns @ centre)[:, :, None]], 2)


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Integers are limited to their range. It may change `values`."""
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        np.rint(values.clip(limits.min, limits.max, out=values), out=values)
    return values.astype(dtype, copy=False)


def jittered(images: Array, draws: Array, strength: float) -> Array:
    """Saturation, contrast and brightness, as torchvision defines them, in one product."""
    count, channels = images.shape[:2]
    saturation, contrast, brightness = (1 + strength * (2 * draws - 1)).T[:, :, None, None]
    pixels = images.reshape(count, channels, -1).astype(np.float32)
    luma = np.array(LUMA) if channels == 3 else np.full(channels, 1 / channels)
    colours = (
        saturation * np.eye(3) + (1 - saturation) * luma if channels == 3 else np.eye(channels)
    )
    grey = (pixels.mean(2) @ luma)[:, None, None]
    pixels = (brightness * contrast * colours).astype(np.float32) @ pixels
    pixels += (brightness * (1 - contrast) * grey).astype(np.float32)
    return rounded(pixels, images.dtype).reshape(images.shape)


def blended(values: Array, shares: Array) -> Array:
    """Each sample keeps its share, and takes the rest from the one before it."""
    own = values.astype(np.promote_types(values.dtype, np.float32))
    others = np.roll(own, 1, 0)
    own -= others
    own *= shares.astype(own.dtype).reshape(-1, *[1] * (own.ndim - 1))
    own += others
    return rounded(own, values.dtype)


def boxes_to_paste(draws: Array, shares: Array, shape: tuple[int, ...]) -> Array:
    """(top, left, bottom, right), about random pixels. They are cut off at the edges."""
    size = np.array(shape[-2:])
    centres, halves = draws * size, np.sqrt(1 - shares)[:, None] * size / 2
    ends = (np.rint(centres + sign * halves).clip(0, size) for sign in (-1, 1))
    return np.hstack(list(ends)).astype(np.int64)


def paste(images: Array, boxes: Array) -> None:
    """From the sample before each."""
    others = np.roll(images, 1, 0)
    for image, other, (top, left, bottom, right) in zip(
        images, others, boxes.tolist(), strict=True
    ):
        image[..., top:bottom, left:right] = other[..., top:bottom, left:right]
