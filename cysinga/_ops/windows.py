"""Sliding windows laid side by side and added up again, and pixels moved among the channels."""

import itertools
import math
from typing import NamedTuple

from cysinga._core import Tensor
from cysinga._engine.autograd import linear_map
from cysinga._engine.op import ALL, composite
from cysinga._ops.arguments import Shape, ShapeLike, require_floats, require_tensor
from cysinga._ops.copies import clone, contiguous
from cysinga._ops.creation import zeros
from cysinga._ops.joining import padded, stack
from cysinga._ops.spatial import is_unbatched, require_layout
from cysinga._ops.views import moveaxis, reshape, transpose
from cysinga._utils.validate import per_axis, whole_number


class Slide(NamedTuple):
    """How a window moves along one axis. The first place starts `pad` before the axis does."""

    axis: int
    length: int
    taps: int
    stride: int
    dilation: int
    pad: int
    places: int

    @property
    def widths(self) -> tuple[int, int]:
        reach = (self.places - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.pad, max(reach - self.pad - self.length, 0)


def _keys(slides: list[Slide]) -> list[tuple[slice, ...]]:
    """What each tap meets in the padded tensor. The slides' axes are neighbours."""
    along = [
        [
            slice(start, start + (slide.places - 1) * slide.stride + 1, slide.stride)
            for start in range(0, slide.taps * slide.dilation, slide.dilation)
        ]
        for slide in slides
    ]
    return [(slice(None),) * slides[0].axis + key for key in itertools.product(*along)]


def stack_windows(x: Tensor, slides: list[Slide], axis: int) -> Tensor:
    """Each sliding axis gets the length of its places, and a new `axis` has all the taps."""
    widths = dict.fromkeys(range(x.ndim), (0, 0)) | {slide.axis: slide.widths for slide in slides}
    x = padded(x, list(widths.values()), "constant", 0) if any(map(any, widths.values())) else x
    return stack([x[key] for key in _keys(slides)], axis)


def add_windows(windows: Tensor, slides: list[Slide], axis: int) -> Tensor:
    """The transpose of `stack_windows`."""

    def added(windows: Tensor) -> Tensor:
        taps = moveaxis(windows, axis, 0)
        shape, inside = list(taps.shape[1:]), [slice(None)] * (taps.ndim - 1)
        for slide in slides:
            shape[slide.axis] = slide.length + sum(slide.widths)
            inside[slide.axis] = slice(slide.pad, slide.pad + slide.length)
        total = zeros(shape, windows.dtype, device=windows.device)
        for key, tap in zip(_keys(slides), taps, strict=True):
            part = total[key]
            part += tap
        return contiguous(total[tuple(inside)])

    return linear_map(added, lambda x: stack_windows(x, slides, axis), windows)


def _slides(name: str, lengths: Shape, *settings: ShapeLike) -> list[Slide]:
    roles = {"kernel_size": 1, "dilation": 1, "padding": 0, "stride": 1}
    given = [per_axis(name, *pair, roles[pair[0]], 2) for pair in zip(roles, settings, strict=True)]
    slides = []
    for axis, (length, taps, gap, pad, stride) in enumerate(zip(lengths, *given, strict=True), 2):
        if (slack := length + 2 * pad - gap * (taps - 1) - 1) < 0:
            raise ValueError(
                f"{name}: a window of {given[0]} with dilation {given[1]} does not fit in "
                f"{lengths} with padding {given[2]}"
            )
        slides.append(Slide(axis, length, taps, stride, gap, pad, slack // stride + 1))
    return slides


def unfold(
    x: Tensor,
    kernel_size: ShapeLike,
    dilation: ShapeLike = 1,
    padding: ShapeLike = 0,
    stride: ShapeLike = 1,
) -> Tensor:
    """The windows that `conv2d` would read, as columns.

    (batch, channels, height, width) gives (batch, channels * taps of a window, windows).

    Example:
        >>> functional.unfold(tensor.arange(6).reshape(1, 1, 2, 3), 2).tolist()
        [[[0, 1], [1, 2], [3, 4], [4, 5]]]
    """
    if is_unbatched(x, 2):
        return unfold(x[None], kernel_size, dilation, padding, stride)[0]
    require_tensor("unfold", x)
    require_layout("unfold", x, 2)
    slides = _slides("unfold", x.shape[2:], kernel_size, dilation, padding, stride)
    windows = stack_windows(x, slides, 2)
    return reshape(windows, len(x), math.prod(windows.shape[1:3]), math.prod(windows.shape[3:]))


def fold(
    x: Tensor,
    output_size: ShapeLike,
    kernel_size: ShapeLike,
    dilation: ShapeLike = 1,
    padding: ShapeLike = 0,
    stride: ShapeLike = 1,
) -> Tensor:
    """Put the columns of `unfold` back, as ``(batch, channels, *output_size)``. Overlaps add up.

    Example:
        >>> functional.fold(tensor.ones((1, 4, 2)), (2, 3), 2).tolist()
        [[[[1.0, 2.0, 1.0], [1.0, 2.0, 1.0]]]]
    """
    if is_unbatched(x, 1):
        return fold(x[None], output_size, kernel_size, dilation, padding, stride)[0]
    require_floats("fold", x=x)
    lengths = per_axis("fold", "output_size", output_size, 1, 2)
    down, across = slides = _slides("fold", lengths, kernel_size, dilation, padding, stride)
    taps, places = down.taps * across.taps, down.places * across.places
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != places:
        raise ValueError(f"fold: x must be (batch, channels * {taps}, {places}), not {x.shape}")
    return _fold(reshape(x, len(x), x.shape[1] // taps, taps, down.places, across.places), slides)


@composite("fold", upcast=ALL)
def _fold(windows: Tensor, slides: list[Slide]) -> Tensor:
    return add_windows(windows, slides, 2)


def _rearranged(x: Tensor, split: Shape, order: Shape, joined: Shape) -> Tensor:
    lead = x.ndim - 3
    parts = reshape(x, x.shape[:lead] + split)
    y = reshape(
        transpose(parts, (*range(lead), *(lead + n for n in order))), x.shape[:lead] + joined
    )
    return clone(y) if y._shares_block(x) else y


def _images_and_factor(name: str, x: Tensor, factor: int) -> tuple[int, ...]:
    require_tensor(name, x)
    if x.ndim < 3:
        raise ValueError(f"{name}: x must be (..., channels, height, width), not {x.shape}")
    return *x.shape[-3:], whole_number(name, "the factor", factor, least=1)


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r), for an `upscale_factor` r.

    Example:
        >>> functional.pixel_shuffle(tensor.arange(4).reshape(4, 1, 1), 2).tolist()
        [[[0, 1], [2, 3]]]
    """
    channels, height, width, r = _images_and_factor("pixel_shuffle", x, upscale_factor)
    channels, rest = divmod(channels, r * r)
    if rest:
        raise ValueError(f"pixel_shuffle: the channels of {x.shape} do not divide by {r} * {r}")
    split = channels, r, r, height, width
    return _rearranged(x, split, (0, 3, 1, 4, 2), (channels, height * r, width * r))


def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`: from (..., C, H * r, W * r) to (..., C * r * r, H, W).

    Example:
        >>> functional.pixel_unshuffle(tensor.ones((8, 3, 32, 32)), 4).shape
        (8, 48, 8, 8)
    """
    channels, height, width, r = _images_and_factor("pixel_unshuffle", x, downscale_factor)
    if height % r or width % r:
        raise ValueError(f"pixel_unshuffle: the sides of {x.shape} do not divide by {r}")
    split = channels, height // r, r, width // r, r
    return _rearranged(x, split, (0, 2, 4, 1, 3), (channels * r * r, height // r, width // r))
