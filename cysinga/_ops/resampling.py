"""Changing the size of signals, images and volumes, by PyTorch's rules."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from cysinga._core import Tensor
from cysinga._engine.op import composite
from cysinga._ops.arguments import Shape, ShapeLike, float32, require_floats, require_tensor
from cysinga._ops.copies import clone
from cysinga._ops.pooling import adaptive_pool
from cysinga._ops.spatial import LAYOUTS, separably, take_pixels
from cysinga._ops.taps import Taps, resample, unchanged
from cysinga._utils.validate import per_axis, real_number

Mode = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"]
Factors = float | Sequence[float]

_ANY_AXES = 1, 2, 3
_AXES_OF_MODE = {
    "nearest": _ANY_AXES,
    "nearest-exact": _ANY_AXES,
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
    "area": _ANY_AXES,
}


def check_settings(
    name: str, size: object, scale_factor: object, mode: str, align_corners: bool
) -> None:
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{name}: give either size or scale_factor")
    if not isinstance(mode, str) or mode not in _AXES_OF_MODE:
        raise ValueError(f"{name}: mode must be one of {', '.join(_AXES_OF_MODE)}, not {mode!r}")
    if align_corners and mode.startswith(("nearest", "area")):
        raise ValueError(f"{name}: align_corners is for the linear and cubic modes, not {mode!r}")


def scale_factors(name: str, scale_factor: Factors) -> tuple[float, ...]:
    given = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    factors = tuple([real_number(name, "scale_factor", factor) for factor in given])
    if not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"{name}: scale_factor must be positive and finite, not {scale_factor}")
    return factors


def interpolate(
    x: Tensor,
    size: ShapeLike | None = None,
    scale_factor: Factors | None = None,
    mode: Mode = "nearest",
    align_corners: bool = False,
) -> Tensor:
    """Resize (batch, channels, ...) with one, two or three spatial axes, without antialiasing.

    Args:
        size: The new length of each spatial axis, or one for all.
        scale_factor: In place of `size`, what multiplies each length. The product is rounded down.
        mode: "nearest" takes the pixel under a new pixel's first corner, and "nearest-exact" that
            under its centre; both keep any dtype. "linear" is for signals, "bilinear" and
            "bicubic" for images, and "trilinear" for volumes. "area" is an adaptive average pool.
        align_corners: Whether the centres of the first and last pixels stay in place, rather than
            their outer edges.

    Example:
        >>> x = tensor.from_numpy([[[0.0, 4.0]]])
        >>> functional.interpolate(x, scale_factor=2).tolist()
        [[[0.0, 0.0, 4.0, 4.0]]]
        >>> functional.interpolate(x, 4, mode="linear").tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    name = "interpolate"
    require_tensor(name, x)
    check_settings(name, size, scale_factor, mode, align_corners)
    lengths = x.shape[2:]
    if len(lengths) not in _AXES_OF_MODE[mode] or 0 in x.shape[1:]:
        layouts = " or ".join(LAYOUTS[axes] for axes in _AXES_OF_MODE[mode])
        raise ValueError(f"{name}: for mode {mode!r}, x must be {layouts}, not {x.shape}")
    sizes, steps = _sizes_and_steps(name, lengths, size, scale_factor)
    if sizes == lengths and mode != "bicubic":
        return clone(x)
    if not mode.startswith("nearest"):
        require_floats(name, x=x)
    if mode == "area":
        return adaptive_pool("avg", len(sizes), x, sizes)
    return resize(x, sizes, steps, mode, bool(align_corners))


@composite("interpolate")
def resize(x: Tensor, sizes: Shape, steps: list[float], mode: Mode, align_corners: bool) -> Tensor:
    taps = [
        _taps(*along, mode, align_corners) for along in zip(x.shape[2:], sizes, steps, strict=True)
    ]
    if x._is_float and len(taps) == 3:
        return separably(x, lambda x: resample(x, taps[1:]), lambda x: resample(x, taps[:1]))
    if x._is_float:
        return resample(x, taps)
    for axis, along in enumerate(taps, 2):
        if along.new != along.old:
            x = take_pixels("interpolate", x, along.operands(x.device, float32)[1], axis)
    return x


def _sizes_and_steps(
    name: str, lengths: Shape, size: ShapeLike | None, scale_factor: Factors | None
) -> tuple[Shape, list[float]]:
    """A step is the distance between two new pixels, in old ones."""
    if scale_factor is None:
        sizes = per_axis(name, "size", size, 1, len(lengths))
        return sizes, [old / new for old, new in zip(lengths, sizes, strict=True)]
    factors = scale_factors(name, scale_factor)
    if len(factors) not in (1, len(lengths)):
        raise ValueError(f"{name}: scale_factor {scale_factor} does not match lengths {lengths}")
    factors *= len(lengths) // len(factors)
    scaled = [math.floor(old * factor) for old, factor in zip(lengths, factors, strict=True)]
    return per_axis(name, "the scaled size", scaled, 1, len(lengths)), [1 / f for f in factors]


@functools.lru_cache(maxsize=64)
def _taps(old: int, new: int, step: float, mode: Mode, align_corners: bool) -> Taps:
    if new == old and (mode != "bicubic" or step == 1):  # as in PyTorch
        return unchanged(old)
    numbers = np.arange(new)
    centres = (
        numbers * (old - 1) / max(new - 1, 1) if align_corners else (numbers + 0.5) * step - 0.5
    )
    if mode == "bicubic":
        sources = np.floor(centres) + np.arange(-1, 3)[:, None]
        return Taps(new, old, numbers, sources, cubic_weights(centres % 1))
    if mode.endswith("linear"):
        shares, before = np.modf(np.clip(centres, 0, old - 1))
        return Taps(new, old, numbers, [before, before + 1], [1 - shares, shares])
    if new >= old and step == 1 / (new // old):
        return Taps(new, old, numbers, numbers // (new // old), 1)
    # In float32, as in PyTorch: the rounding decides which side of a border a pixel takes.
    places = numbers.astype(float32) + np.float32(0.5 if mode == "nearest-exact" else 0)
    return Taps(new, old, numbers, places * np.float32(step), 1)


def cubic_weights(share: Any) -> list[Any]:
    """Of the four pixels around a place that is `share` past the second. Keys's a is -0.75."""

    def near(distance: Any) -> Any:
        return (1.25 * distance - 2.25) * distance * distance + 1

    def far(distance: Any) -> Any:
        return ((3.75 - 0.75 * distance) * distance - 6) * distance + 3

    return [far(share + 1), near(share), near(1 - share), far(2 - share)]
