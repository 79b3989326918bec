"""Decoding image files into uint8 arrays of one size and colour."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from cysinga._backends.settings import get_num_threads
from cysinga._utils.progress import progress_bar
from cysinga.data._paths import warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._rows import LazyRows, fits_in_memory

_T = TypeVar("_T")

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_ORIENTATION = 0x0112
# The most pixels that a byte can stand for, by decoder. Pillow may make up the missing ones.
_DENSEST = {"raw": 8, "ppm": 8, "ppm_plain": 8, "jpeg": 512, "zip": 8 * 1032}
_ALWAYS_DECODED = 1 << 20  # pixels
_NEARLY_WHITE = 240
_LARGEST_CHUNK = 16
_MOST_FAULTS_SHOWN = 20
# Up to this many bytes, most of the work is Python's, and threads would only wait for each other.
_SMALL_FILE = 8_000
# The start of a JPEG file that has no metadata, up to its height, width and number of channels.
_BARE_JPEG = re.compile(
    rb"\xff\xd8\xff\xe0\0\x10JFIF\0.{9}(?:\xff\xdb\0\x43.{65}|\xff\xdb\0\x84.{130})+"
    rb"\xff[\xc0\xc2]..\x08(..)(..)(.)",
    re.DOTALL,
)


class Pictures(LazyRows):
    """Image files as rows, framed by a Preprocessing that has a size and channels."""

    def __init__(self, files: Sequence[str], framing: Preprocessing) -> None:
        size = framing.crop or framing.resize
        assert size is not None
        assert framing.channels is not None
        super().__init__((len(files), framing.channels, *size), np.uint8)
        self._files, self._framing = files, framing

    def read_all(self) -> NDArray[np.uint8]:
        """With a progress bar, if it takes a while and somebody is watching."""
        return self._read(np.arange(len(self)), "reading images" if len(self) > 200 else None)

    def _read(self, places: NDArray[np.int64], title: str | None = None) -> NDArray[np.uint8]:
        files = [self._files[place] for place in places.tolist()]
        images = np.empty((len(files), *self.shape[1:]), np.uint8)
        sizes = [os.path.getsize(file) for file in files[:: len(files) // 8 + 1]]
        small = sum(sizes) <= _SMALL_FILE * len(sizes)
        chunk = min(len(files) // (4 * get_num_threads()) + 1, _LARGEST_CHUNK)
        faults: list[str] = []

        def decode(start: int) -> None:
            for place in range(start, min(start + chunk, len(files))):
                image = _as_stored(files[place], self.shape[1:]) if small else None
                try:
                    image = image or _framed(files[place], self._framing)
                except ValueError as error:  # all are named at once, to be deleted in one go
                    faults.append(str(error))
                    continue
                pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(*self.shape[2:], -1)
                images[place] = pixels.transpose(2, 0, 1)

        starts = range(0, len(files), chunk)
        threaded = get_num_threads() > 1 and not small
        pool = ThreadPoolExecutor(get_num_threads())
        try:
            done = (pool.map if threaded else map)(decode, starts)
            with progress_bar(done, len(starts), title, "batch") as shown:
                for _ in shown:
                    pass
        finally:
            pool.shutdown(cancel_futures=True)
        if faults:
            heading = [f"{len(faults)} images cannot be read:"] if len(faults) > 1 else []
            raise ValueError("\n  ".join([*heading, *sorted(faults)[:_MOST_FAULTS_SHOWN]]))
        return images


def probed(read: Callable[[str], _T], files: Sequence[str]) -> Iterator[_T]:
    """Of those that can be opened. Decoding reports the others."""
    for file in files:
        with suppress(ValueError):
            yield read(file)


def size_of(file: str) -> tuple[int, int]:
    """(height, width), the right way up."""
    with _opened(file) as image:
        # Pillow has already turned a TIFF.
        turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        return image.size if turned else (image.height, image.width)


def is_grey(file: str) -> bool:
    with _opened(file) as image:
        return image.mode.partition(";")[0] in _GREY_MODES


def is_deep(file: str) -> bool:
    """Whether it has integers of more than 8 bits."""
    with _opened(file) as image:
        return image.mode[0] == "I"


def bits_used(file: str) -> int:
    with _opened(file) as image:
        return int(np.asarray(image).max()).bit_length() if image.mode[0] == "I" else 0


@functools.cache
def _formats() -> tuple[str, ...]:
    """Pillow would try every format that it has, whatever the name, and some start programs."""
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    with open(file, "rb") as stream:
        try:
            image = Image.open(stream, formats=_formats())
            _check_claim(image, os.fstat(stream.fileno()).st_size)
            yield image
        except UnidentifiedImageError:
            stream.seek(0)
            if stream.read(4) in TiffImagePlugin.PREFIXES:
                raise ValueError(
                    f"{file}: it is cut off, or a kind of TIFF that cannot be read, such as one of "
                    "float colours or many channels; convert it to 8-bit colour or to grey"
                ) from None
            raise ValueError(f"{file}: it is damaged, or not an image") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            # WebP's takes its memory before it tells the size.
            cause = "; it may be too large for the memory" * ("decoder object" in str(error))
            raise ValueError(f"{file}: the image cannot be read: {error}{cause}") from None


def _check_claim(image: ImageFile.ImageFile, held: int) -> None:
    densest = _DENSEST.get(image.tile[0][0]) if image.tile else None
    if densest and image.width * image.height > max(densest * held, _ALWAYS_DECODED):
        raise ValueError(
            f"its header claims {image.width} x {image.height} pixels, which {held:,} bytes "
            "cannot hold"
        )
    pixels = image.width * image.height
    if pixels > 16 * _ALWAYS_DECODED and image.format != "JPEG" and not fits_in_memory(4 * pixels):
        raise ValueError(f"its {image.width} x {image.height} pixels are too many for the memory")


def _as_stored(file: str, shape: tuple[int, ...]) -> Image.Image | None:
    """A bare JPEG of just this shape. Image.open would take longer than decoding it does."""
    with open(file, "rb", buffering=0) as stream:
        content = stream.read()
    header = None if b"Exif\0" in content else _BARE_JPEG.match(content)
    if header and tuple(map(int.from_bytes, header.group(3, 1, 2))) == shape:
        mode = "L" if shape[0] == 1 else "RGB"
        with suppress(OSError, ValueError):  # the usual way says what is wrong
            return Image.frombytes(mode, (shape[2], shape[1]), content, "jpeg", mode, "")
    return None


def _framed(file: str, framing: Preprocessing) -> Image.Image:
    with _opened(file) as image:
        if framing.resize is not None and min(image.size) >= 2 * (least := 2 * max(framing.resize)):
            image.draft(None, (least, least))  # JPEG decodes at 1/2 to 1/8 in a part of the time
        if image.format != "MPO" and getattr(image, "is_animated", False):  # that is a photo
            _warn_for_folder(
                file, "an image has several pages or frames, and only its first is read"
            )
        image.load()
        if "exif" in image.info or image.format != "JPEG":
            ImageOps.exif_transpose(image, in_place=True)
        return _placed(file, image, framing)


def _placed(file: str, image: Image.Image, framing: Preprocessing) -> Image.Image:
    image = _coloured(file, image, framing)
    (height, width), (rows, columns) = framing._placement(image.height, image.width)
    size = (columns.stop - columns.start, rows.stop - rows.start)
    if (width, height) != image.size:
        across, down = image.width / width, image.height / height
        right, bottom = (
            min(columns.stop * across, image.width),
            min(rows.stop * down, image.height),
        )
        box = (columns.start * across, rows.start * down, right, bottom)
        image = image.resize(size, Image.Resampling[framing.interpolation.upper()], box)
    elif size != image.size:
        image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
    return image


def framed_images(caller: str, images: Sequence[Any], framing: Preprocessing) -> Any:
    """Pillow's images or uint8 arrays, of any sizes, as (N, C, H, W). None for other things."""
    found = []
    for place, image in enumerate(images):
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
            is_first = image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[2] > 4
            pixels = image.transpose(1, 2, 0) if is_first else image
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        if not isinstance(image, Image.Image):
            return None
        found.append(np.atleast_3d(np.asarray(_placed(f"{caller}: image {place}", image, framing))))
    return np.stack(found).transpose(0, 3, 1, 2)


def _coloured(file: str, image: Image.Image, framing: Preprocessing) -> Image.Image:
    mode = "L" if framing.channels == 1 else "RGB"
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255
        values, most = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        low, high = float(values.min()), float(values.max())
        if math.isnan(low) or low < 0 or high > most:
            raise ValueError(f"its values run from {low:g} to {high:g}, outside 0 to {most}")
        top = min(most, 2 ** (framing.bit_depth or 16) - 1)
        if high > top:
            _warn_for_folder(
                file, f"an image has values above the model's {top}, which are clipped"
            )
        elif framing.bit_depth is None and 0 < high < 4096 < top:
            _warn_for_folder(
                file,
                "a 16-bit image uses at most 12 bits, and keeps at most 16 shades; scale its "
                "values to span 0 to 65535",
            )
        image = Image.fromarray(np.rint(values.clip(0, top) * (255 / top)).astype(np.uint8))
    elif image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), drawing)
        if np.asarray(image).min() >= _NEARLY_WHITE and np.ptp(np.asarray(drawing)[..., 3]):
            _warn_for_folder(
                file, "an image is white and transparent, so nothing shows on a white background"
            )
    return image if image.mode == mode else image.convert(mode)


def _warn_for_folder(file: str, message: str) -> None:
    """The words are the same for all of its files, so they are shown once."""
    warn(f"{os.path.dirname(file) or file}: {message}")
