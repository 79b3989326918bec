"""Folders of images, one for each class, and new images for a model."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cysinga._utils import validate
from cysinga.data._dataset import Dataset, Part
from cysinga.data._paths import PathLike, counted, entries, existing, part_named, spelt_like, warn
from cysinga.data._preprocessing import Preprocessing, inputs_for
from cysinga.data._rows import Rows, fits_in_memory

if TYPE_CHECKING:
    from cysinga._model import Model

_ENDINGS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
_DEEP_ENDINGS = (".png", ".tif", ".tiff", ".pgm", ".pnm")
_UNREADABLE_ENDINGS = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")
_LARGEST_SIDE = 224
_SAMPLED_FILES = 200
_UNSORTED = re.compile(r"(?i)images?|imgs?|all|unknown|unlabell?ed|(test|val).*")

_Classes = dict[str, list[str]]


def load_images(
    path: PathLike,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    lazy: bool | None = None,
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """A folder with a folder of images for each class, or with ``train`` and ``test`` above those.

    Each image is turned as its EXIF data say, laid on white if it is transparent, brought to
    8 bits, scaled until it covers `size`, and cropped to its centre.

    Args:
        size: (height, width). The default is the images' own, within the area of 224 x 224, or if
            they differ, a square of their median shorter side, up to 224.
        channels: 1 or 3. The default is 1 if every training image is grey.
        lazy: Whether to decode images each time that they are used. The default decodes them
            once, if they then take at most a quarter of the machine's memory.
        preprocessing: A model's, to size and colour the images as it expects.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for name, colour in [("cat", "orange"), ("dog", "brown")]:
        ...     Path("photos", name).mkdir(parents=True)
        ...     Image.new("RGB", (64, 48), colour).save(f"photos/{name}/1.png")
        >>> photos = data.load_images("photos", size=32)
        >>> photos.train[0].shape, photos.class_names
        ((2, 3, 32, 32), ['cat', 'dog'])
    """
    root = existing(path)
    if not root.is_dir():
        raise NotADirectoryError(f"{path}: expected a folder, with a folder for each class")
    parts = _matched(path, _parts(root))
    names = sorted(parts["train"])
    if preprocessing is not None and (size, channels) != (None, None):
        raise ValueError("load_images: give size and channels, or preprocessing, but not both")
    if size is not None:
        size = validate.pair("load_images", "size", size)
    framing = preprocessing or Preprocessing(resize=size, crop=size, channels=channels)
    framing = _completed(framing, [file for name in names for file in parts["train"][name]], path)
    if preprocessing is None:
        files = [file for part in parts.values() for some in part.values() for file in some]
        framing = framing.replace(bit_depth=_bit_depth(files))

    from cysinga.data._pictures import Pictures

    pairs: dict[str, Part] = {}
    for role, classes in parts.items():
        groups = [classes.get(name, []) for name in names]
        labels = np.repeat(np.arange(len(names), dtype=np.int64), list(map(len, groups)))
        pairs[role] = Pictures([file for group in groups for file in group], framing), labels
    if lazy is None:
        lazy = not fits_in_memory(sum(math.prod(x.shape) for x, _ in pairs.values()))
    if not lazy:
        pairs = {role: (x.read_all(), y) for role, (x, y) in pairs.items()}
    return _Album(**pairs, class_names=names, _given=framing)


def read_images(files: PathLike | Iterable[PathLike], model: "Model") -> Rows:
    """One image file or several, as uint8 (N, C, H, W), sized and coloured for `model.predict`.

    They are decoded as by `load_images`, on demand if they do not fit in memory.

    Args:
        model: Its `preprocessing` gives the size and the channels.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (64, 48), "orange").save("new.png")
        >>> model = zoo.convnet()
        >>> model.preprocessing = cs.Preprocessing(resize=8, crop=8, channels=1)
        >>> data.read_images("new.png", model).shape
        (1, 1, 8, 8)
    """
    from cysinga.data._pictures import Pictures, size_of

    listed = [files] if isinstance(files, str | os.PathLike) else files
    names = [os.fspath(existing(file)) for file in listed]
    if not names:
        raise ValueError("read_images: there are no files")
    framing = model._expects or Preprocessing()
    if type(framing) is not Preprocessing:
        raise ValueError(f"{names[0]}: the model does not take images; it has {framing!r}")
    framing = _implied(framing)
    if framing.channels is None:
        filters = next((p.shape for p in model._live_parameters() if p.ndim == 4), (0, 0))
        framing = framing.replace(channels=filters[1] if filters[1] in (1, 3) else None)
    if not (framing.crop or framing.resize):
        size = size_of(names[0])
        if other := next((name for name in names if size_of(name) != size), None):
            raise ValueError(
                f"{other}: its size is {size_of(other)} and that of {names[0]} is {size}, and the "
                "model's preprocessing has no size to bring them to"
            )
        framing = framing.replace(resize=size)
    pictures = Pictures(names, _completed(framing, names, names[0]))
    return pictures.read_all() if fits_in_memory(math.prod(pictures.shape)) else pictures


def has_image_name(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def holds_images(folder: Path) -> bool:
    """Whether there are images in its folders, or nothing but images in it."""
    folders, loose = _contents(folder)
    return bool(folders) or 0 < len(loose) == len(entries(folder))


def image_files(folder: PathLike) -> list[str]:
    """The images in a folder and below it, in the order of their names."""
    files = list(_walk(os.fspath(folder), ()))
    if unreadable := [file for file in files if not has_image_name(file)]:
        warn(
            f"{folder}: left out {counted(len(unreadable), 'image')} of a format that cannot be "
            f"read, such as {unreadable[0]}; convert them to JPEG or PNG"
        )
    return list(filter(has_image_name, files))


def _walk(folder: str, above: tuple[Path, ...]) -> Iterator[str]:
    real = Path(folder).resolve()
    if any(each.is_relative_to(real) for each in above):  # a symbolic link that leads back up
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))
        elif entry.name.lower().endswith(_ENDINGS + _UNREADABLE_ENDINGS):
            yield entry.path


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Album(Dataset):
    _given: Preprocessing

    def _learn(self) -> Preprocessing:
        learnt = self._given.mean is not None or self._given.scale is not None
        return self._given if learnt else super()._learn()

    def _framing(self) -> Preprocessing:
        return self._given


def _contents(folder: Path) -> tuple[list[Path], list[str]]:
    """The folders that have images somewhere in them, and the images beside those."""
    found = entries(folder)
    folders = [Path(e) for e in found if e.is_dir() and any(_walk(e.path, ()))]
    return folders, [e.path for e in found if has_image_name(e.name) and not e.is_dir()]


def _unwrapped(folder: Path) -> Path:
    """Archives often unpack to a folder in a folder. A class's own folder is not entered."""
    folders, _ = _contents(folder)
    if len(folders) == 1 and not folders[0].is_symlink() and not _contents(folders[0])[1]:
        return _unwrapped(folders[0])
    return folder


def _parts(root: Path) -> dict[str, _Classes]:
    root = _unwrapped(root)
    folders, _ = _contents(root)
    roles = {folder: part_named(folder.name) for folder in folders}
    # A folder "train" may also be the class of railway trains. That one has images of its own.
    with_classes = {role for each, role in roles.items() if role and not _contents(each)[1]}
    if "train" not in with_classes and not {"train"} < set(filter(None, roles.values())):
        if len(with_classes) > 1:
            raise ValueError(f"{root}: it has test and validation parts but no train; name one")
        return _parts_within(folders) or {"train": _classes(root)}
    parts: dict[str, _Classes] = {}
    for folder, role in roles.items():
        if role in parts:
            raise ValueError(f"{root}: more than one of its folders is named as the {role} part")
        if role is None:
            warn(f"{folder}: left out, as it is not named train, test or val")
        elif role != "train" and not _contents(_unwrapped(folder))[0]:
            warn(f"{folder}: left out, as its images are not in folders by class")
        else:
            parts[role] = _classes(_unwrapped(folder))
    return parts


def _parts_within(classes: Sequence[Path]) -> dict[str, _Classes]:
    """The parts, if each class has nothing but its own ``train``, and ``test`` or ``val``."""
    found: dict[str, dict[str, Path]] = {}
    for folder in classes:
        inner, loose = _contents(folder)
        roles = {role: each for each in inner if (role := part_named(each.name))}
        if loose or len(roles) < len(inner) or "train" not in roles:
            return {}
        for role, each in roles.items():
            found.setdefault(role, {})[_class_name(folder)] = each
    return {role: {n: image_files(f) for n, f in each.items()} for role, each in found.items()}


def _matched(source: PathLike, parts: dict[str, _Classes]) -> dict[str, _Classes]:
    """With the training part's classes in each, and a test part if any is held out."""
    known = parts["train"]
    matched = {"train": known}
    for role in filter(parts.__contains__, ("test", "validation")):
        classes: _Classes = {}
        for name, files in parts[role].items():
            classes.setdefault(spelt_like(name, known), []).extend(files)
        unknown = sorted(classes.keys() - known.keys())
        if unknown and len(classes) == 1 and _UNSORTED.fullmatch(unknown[0]):
            warn(f"{source}: left out the {role} part, as its images are not in folders by class")
        elif unknown:
            raise ValueError(
                f"{source}: the {role} part has a class {unknown[0]!r}, and the train part has not"
            )
        else:
            matched["validation" if "test" in matched else "test"] = classes
    return matched


def _class_name(folder: Path) -> str:
    """Macs decompose accents, and old archives have names that are not UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))


def _classes(folder: Path) -> _Classes:
    folders, loose = _contents(folder)
    classes: _Classes = {}
    for each in folders:
        if files := image_files(each):
            classes.setdefault(_class_name(each), []).extend(files)
    if not classes:
        found = "its images are not in folders" if loose else "there are no images in it"
        raise ValueError(f"{folder}: {found}; expected a folder of images for each class")
    if loose:
        some = counted(len(loose), "image")
        warn(f"{folder}: left out {some} in no class's folder, such as {loose[0]}")
    for entry in entries(folder):
        if not os.path.exists(entry) or (entry.is_dir() and not entries(entry)):
            warn(f"{entry.path}: left out, as it is an empty folder or a broken link")
    return classes


def _implied(framing: Preprocessing) -> Preprocessing:
    """A mean for each channel or pixel says what the images must be like."""
    for constant in (framing.mean, framing.scale):
        shape = () if constant is None else constant.shape
        if framing.channels is None and (shape[:1] == (3,) or (len(shape) == 3 and shape[0] == 1)):
            framing = framing.replace(channels=shape[0])
        if not (framing.crop or framing.resize) and len(shape) == 3 and min(shape[1:]) > 1:
            framing = framing.replace(resize=shape[1:], crop=shape[1:])
    return framing


def _bit_depth(files: Sequence[str]) -> int | None:
    """Cameras and scanners keep 10, 12 or 14 bits in files of 16."""
    from cysinga.data._pictures import bits_used, is_deep, probed

    able = [file for file in files if file.lower().endswith(_DEEP_ENDINGS)]
    if not any(probed(is_deep, able[:: len(able) // _SAMPLED_FILES + 1])):
        return None
    used = max(probed(bits_used, able), default=0)
    return next((depth for depth in (8, 10, 12, 14) if used <= depth), None)


def _completed(framing: Preprocessing, files: Sequence[str], source: PathLike) -> Preprocessing:
    """With a size and channels, from the files where it has none."""
    from cysinga.data._pictures import is_grey, probed, size_of

    if type(framing) is not Preprocessing:
        raise ValueError(f"{source}: it holds images, and the model takes {inputs_for(framing)}")
    framing = _implied(framing)
    if framing.channels is None:
        framing = framing.replace(channels=1 if all(probed(is_grey, files)) else 3)
    if framing.crop or framing.resize:
        return framing
    sizes = list(probed(size_of, files[:: len(files) // _SAMPLED_FILES + 1])) or [size_of(files[0])]
    if len(set(sizes)) == 1:
        shrink = min(_LARGEST_SIDE / math.sqrt(math.prod(sizes[0])), 1)
        size = tuple(max(round(side * shrink), 1) for side in sizes[0])
    else:
        size = (min(sorted(map(min, sizes))[len(sizes) // 2], _LARGEST_SIDE),) * 2
    return framing.replace(resize=size, crop=size)
