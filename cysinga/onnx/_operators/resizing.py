"""Resize. Which elements to blend follows from the shapes, and is worked out on the host."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Literal

import numpy as np

from cysinga import tensor
from cysinga._ops.arguments import some_axes
from cysinga._ops.taps import Taps, resample, unchanged
from cysinga.onnx._operators.table import Array, Numbers, on_device, operator
from cysinga.tensor import Tensor

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Filters = dict[int, tuple[Array, Array | None]]  # by axis, the indices and any weights
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(old: int, new: int, scale: float, mode: Coordinates, region: Sequence[float]) -> Array:
    """Where each new element lies among the old ones."""
    places = np.arange(new, dtype=np.float64)
    # Dividing by a rounded new / old could put a place that is exactly an element just below it.
    is_ratio = old and np.float32(scale) == np.float32(new / old)

    def unscaled(places: Array) -> Array:
        """In float32, as elsewhere, where 3 / 0.6 is 5 and not just below it."""
        return places * old / new if is_ratio else (places / scale).astype("f4").astype("f8")

    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = (0, 1) if mode == "align_corners" else region
        if new == 1:
            return places + (0 if mode == "align_corners" else (start + end) / 2 * (old - 1))
        return start * (old - 1) + places * (end - start) * (old - 1) / (new - 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
        return unscaled(places)
    if mode == "tf_half_pixel_for_nn":
        return unscaled(places + 0.5)
    offset = (old - new / scale) / 2 if mode == "half_pixel_symmetric" else 0
    return offset + unscaled(places + 0.5) - 0.5


def _filter(sources: Array, cubic: float | None, width: float) -> tuple[Array, Array]:
    """The indices and weights, (taps, new), of a triangle or a cubic, stretched `width` times."""
    reach = math.ceil(width * (1 if cubic is None else 2))
    indices = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - sources) / width
    if cubic is None:
        return indices, np.maximum(1 - distance, 0)
    near = ((cubic + 2) * distance - cubic - 3) * distance**2 + 1
    far = cubic * (distance - 1) * (distance - 2) ** 2
    return indices, np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taken(x: Tensor, indices: Array, axis: int) -> Tensor:
    inside = np.clip(indices, 0, x.shape[axis] - 1).astype(np.int64)
    return x.take(on_device(inside, x.device), axis)


def _along(values: Array, x: Tensor, axis: int) -> Tensor:
    return on_device(values.reshape(-1, *[1] * (x.ndim - 1 - axis)), x.device)


def _filtered(x: Tensor, filters: Filters) -> Tensor:
    for axis, (indices, weights) in filters.items():
        if weights is None:
            x = _taken(x, indices, axis)
        else:
            pairs = zip(indices, weights.astype(x.dtype), strict=True)
            x = reduce(tensor.add, [_taken(x, i, axis) * _along(w, x, axis) for i, w in pairs])
    return x


def _resampled(x: Tensor, filters: Filters) -> Tensor:
    """`_filtered` in one kernel, for the spatial axes of float signals and images."""
    taps = list(map(unchanged, x.shape[2:]))
    for axis, (indices, weights) in filters.items():
        new, shares = indices.shape[-1], 1 if weights is None else weights
        taps[axis - 2] = Taps(new, x.shape[axis], np.arange(new), indices, shares)
    return resample(x, taps)


@operator("Upsample", since=7)
def upsample(x: Tensor, scales: Numbers, *, mode: Literal["nearest", "linear"]) -> Tensor:
    """Also Resize of opset 10, whose nearest element is the later one where an axis shrinks."""
    scaled = partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    if min(scales, default=1) < 1:
        x = scaled(x, scales=[min(scale, 1) for scale in scales], nearest_mode="ceil")
    return scaled(x, scales=[max(scale, 1) for scale in scales], nearest_mode="floor")


@operator("Resize")
def resize(
    x: Tensor,
    roi: Numbers | None = None,
    scales: Numbers | None = None,
    sizes: Numbers | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    nearest_mode: Rounding = "round_prefer_floor",
    version: int = 11,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    if version == 10:  # its second input is the scales
        return upsample(x, roi or [], mode="nearest" if mode == "nearest" else "linear")
    chosen = some_axes("Resize", axes, x.ndim)
    lengths, crops = [x.shape[a] for a in chosen], coordinate_transformation_mode.startswith("tf_c")
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(chosen):
        raise ValueError(f"expected either a scale or a size for each of {len(chosen)} axes")
    if sizes:
        scales = [new / old if old else 1 for new, old in zip(sizes, lengths, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            pick = min if keep_aspect_ratio_policy == "not_larger" else max
            scales = [pick(scales)] * len(sizes)
            sizes = [int(old * scales[0] + 0.5) for old in lengths]
    assert scales is not None
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"the scales {scales} are not all positive")
    # In float32, so that ten times a scale of 0.7 is 7.
    sizes = sizes or [int(np.float32(n * scale)) for n, scale in zip(lengths, scales, strict=True)]
    roi = roi or [0] * len(chosen) + [1] * len(chosen)
    if mode != "nearest" and not x._is_float:
        raise TypeError(f"{mode} interpolation of {x.dtype} is not supported")

    filters: Filters = {}
    outside: list[Tensor] = []
    for place, (old, new, scale) in enumerate(zip(lengths, sizes, scales, strict=True)):
        axis, region = chosen[place], roi[place :: len(chosen)]
        if scale == 1 and new == old and (not crops or region == [0, 1]):
            continue
        sources = _sources(old, new, scale, coordinate_transformation_mode, region)
        if crops:
            outside.append(_along((sources < 0) | (sources > old - 1), x, axis))
        if mode == "nearest":
            filters[axis] = _ROUNDINGS[nearest_mode](sources), None
            continue
        width = max(1 / scale, 1) if antialias else 1
        indices, weights = _filter(sources, cubic_coeff_a if mode == "cubic" else None, width)
        if exclude_outside:
            weights = np.where((indices < 0) | (indices >= old), 0, weights)
        totals = weights.sum(0)
        filters[axis] = indices, weights / np.where(totals == 0, 1, totals)
    is_spatial = x.ndim in (3, 4) and min(filters, default=0) >= 2
    y = (_resampled if is_spatial and x._is_float and x.size else _filtered)(x, filters)
    for mask in outside:
        y = tensor.where(mask, extrapolation_value if y._is_float else int(extrapolation_value), y)
    return y
