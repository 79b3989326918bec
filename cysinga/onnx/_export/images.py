"""Rules for convolution, pooling and resizing, of signals and images."""

import functools
from typing import Any

import numpy as np

from cysinga._core import Tensor
from cysinga._ops import convolution, pooling, resampling, spatial, taps
from cysinga._ops.arguments import Shape, float32
from cysinga.onnx._export.rules import rule
from cysinga.onnx._export.values import (
    Value,
    apply,
    computable,
    ints,
    literal,
    reduce,
    refused,
    reshape,
    upcast,
)


def _settings(weight: Value, geometry: convolution.Geometry) -> dict[str, Any]:
    strides, _, dilations, _, groups = geometry
    return dict(kernel_shape=weight.shape[2:], strides=strides, dilations=dilations, group=groups)


@rule(convolution.CONV, convolution.conv_nd)
def _conv(y: Tensor, x: Value, weight: Value, bias: Any, _: Shape, geometry: Any) -> Value:
    pads = (*geometry.pads, *np.add(geometry.pads, geometry.extra).tolist())
    return apply("Conv", x, weight, bias, pads=pads, **_settings(weight, geometry))


@rule(convolution.CONV_TRANSPOSE, convolution.conv_transpose_nd)
def _transposed(y: Tensor, x: Value, weight: Value, bias: Any, _: Shape, geometry: Any) -> Value:
    strides, pads, _, extra, _ = geometry
    spread = functools.partial(apply, "ConvTranspose", **_settings(weight, geometry))
    if np.less(extra, strides).all():
        return spread(x, weight, bias, pads=pads * 2, output_padding=extra)
    # ONNX Runtime takes no more than that. A negative width cuts.
    widths = ints([*np.negative(pads), *np.subtract(extra, pads)])
    result = apply("Pad", spread(x, weight), widths, None, ints(range(2, x.ndim)))
    return result if bias is None else result + reshape(bias, (-1, *[1] * len(pads)))


@rule(pooling.POOL)
def _pool(y: Tensor, x: Value, kind: str, sizes: Shape, settings: pooling.Window) -> Value:
    op = "MaxPool" if kind == "max" else "AveragePool"
    window, strides, pads, counts_padding = settings
    if not any(strides):
        return _uneven_maxima(x, sizes)
    if window == x.shape[2:] and not any(pads):
        return apply(f"Global{op}", x)
    pool = functools.partial(apply, op, x, kernel_shape=window, strides=strides, pads=pads * 2)
    counts_padding = counts_padding and any(pads)
    reaches = np.subtract(y.shape[2:], 1) * strides + window
    overhangs = reaches - x.shape[2:] - np.multiply(pads, 2)
    if (overhangs <= 0).all():
        return pool(count_include_pad=1) if counts_padding else pool()
    if (overhangs >= 0).all() and not counts_padding:
        return pool(ceil_mode=1)
    # Here runtimes differ on what ceil_mode means, so the overhang becomes more padding.
    overhangs = np.maximum(overhangs, 0)
    pool = functools.partial(pool, pads=[*pads, *(overhangs + pads).tolist()])
    if not counts_padding:
        return pool()
    scale = np.ones(y.shape[2:])  # the overhang does not count
    for axis in range(len(sizes)):
        scale.swapaxes(0, axis)[-1] *= window[axis] / (window[axis] - overhangs[axis])
    return pool(count_include_pad=1) * literal(scale, x.dtype)


@rule(spatial.take_pixels)
def _take_pixels(y: Tensor, name: str, x: Value, positions: Value, axis: int) -> Value:
    return apply("Gather", x, positions, axis=axis)


def _side_by_side(starts: Any, ends: Any) -> Any:
    """The numbers of each range, in a row. Short ones repeat their last."""
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)


def _uneven_maxima(x: Value, sizes: Shape) -> Value:
    for axis, windows in enumerate(map(pooling.AdaptiveWindows, x.shape[2:], sizes), 2):
        numbers = np.arange(windows.total)
        positions = _side_by_side(windows.start(numbers), windows.end(numbers))
        x = reduce("ReduceMax", apply("Gather", x, ints(positions), axis=axis), [axis + 1], False)
    return x


@rule(taps.resample)
def _resample(y: Tensor, x: Value, all_taps: list[taps.Taps]) -> Value:
    for axis, along in enumerate(all_taps, 2):
        if len(along.weights) == along.new and (along.weights == 1).all():
            if not np.array_equal(along.sources, np.arange(along.old)):
                x = apply("Gather", x, ints(along.sources), axis=axis)
            continue
        if not np.diff(along.bounds).all():
            return refused("resizes to pixels that have no source", y.dtype, x)
        chosen = _side_by_side(along.bounds[:-1], along.bounds[1:])
        # Repeats share their tap's weight: a weight of 0 would make NaN of an infinite pixel.
        weights = along.weights[chosen] / np.bincount(chosen.ravel())[chosen]
        x = upcast(x)
        terms = apply("Gather", x, ints(along.sources[chosen]), axis=axis)
        upright = weights.reshape(weights.shape + (1,) * (y.ndim - 1 - axis))
        x = reduce("ReduceSum", terms * literal(upright, x.dtype), [axis + 1], False)
    return x


@rule(resampling.resize)
def _interpolate(
    y: Tensor, x: Value, sizes: Shape, steps: list[float], mode: str, align_corners: bool
) -> Value | None:
    """Any other resizing stays as it was traced: a runtime would round the places its own way."""
    ratios = np.divide(sizes, x.shape[2:])
    if not (align_corners or np.allclose(ratios * steps, 1, rtol=1e-12)):
        return None
    are_whole = not (ratios % 1).any()
    if mode == "bicubic" or (mode.startswith("nearest") and not are_whole):
        return None
    options: dict[str, Any] = {"mode": "nearest", "nearest_mode": "floor"}
    transformation = "asymmetric"
    if mode.endswith("linear"):
        options = {"mode": "linear"}
        transformation = "align_corners" if align_corners else "half_pixel"
    target: list[Value | None] = [literal([1, 1, *ratios], float32)]
    if not are_whole:
        target, options["axes"] = [None, ints(sizes)], list(range(2, x.ndim))
    x = computable(upcast(x))
    return apply(
        "Resize", x, None, *target, coordinate_transformation_mode=transformation, **options
    )
