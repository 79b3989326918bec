"""Rules for convolution, pooling and resizing, of signals and images."""

import functools
from typing import Any

import numpy as np

from cysinga._core import Tensor
from cysinga._ops import convolution, pooling, resampling, spatial, taps
from cysinga._ops.arguments import Shape, float32
from cysinga._utils.validate import per_axis
from cysinga.onnx._export.rules import rule
from cysinga.onnx._export.values import (
    Value,
    apply,
    cast,
    computable,
    ints,
    literal,
    reduce,
    refused,
    reshape,
)


def _for_each(axes: int, *settings: Any) -> list[Shape]:
    return [per_axis("export", "a setting", setting, 0, axes) for setting in settings]


@rule(convolution._convolve)
def _convolve(
    y: Tensor,
    name: str,
    axes: int,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Value:
    strides, dilations = _for_each(axes, stride, dilation)
    if isinstance(padding, str):
        spans = np.multiply(dilations, np.subtract(weight.shape[2:], 1)) * (padding == "same")
        pads = (*(spans // 2).tolist(), *(spans - spans // 2).tolist())
    else:
        pads = _for_each(axes, padding)[0] * 2
    geometry = {"strides": strides, "pads": pads, "dilations": dilations, "group": int(groups)}
    return apply("Conv", x, weight, bias, kernel_shape=weight.shape[2:], **geometry)


@rule(convolution._spread)
def _spread(
    y: Tensor,
    name: str,
    axes: int,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> Value:
    strides, pads, extra, dilations = _for_each(axes, stride, padding, output_padding, dilation)
    geometry = {"strides": strides, "dilations": dilations, "group": int(groups)}
    spread = functools.partial(apply, "ConvTranspose", kernel_shape=weight.shape[2:], **geometry)
    if np.less(extra, strides).all():
        return spread(x, weight, bias, pads=pads * 2, output_padding=extra)
    # ONNX Runtime takes no more than that. A negative width cuts.
    widths = ints([*np.negative(pads), *np.subtract(extra, pads)])
    result = apply("Pad", spread(x, weight), widths, None, ints(range(2, x.ndim)))
    return result if bias is None else result + reshape(bias, (-1, *[1] * axes))


@rule(pooling._pool)
def _pool(
    y: Tensor,
    kind: str,
    axes: int,
    x: Value,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
) -> Value:
    op = "MaxPool" if kind == "max" else "AveragePool"
    window, strides, pads = _for_each(axes, size, size if stride is None else stride, padding)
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
    for axis in range(axes):
        scale.swapaxes(0, axis)[-1] *= window[axis] / (window[axis] - overhangs[axis])
    return pool(count_include_pad=1) * literal(scale, x.dtype)


@rule(spatial.take_pixels)
def _take_pixels(y: Tensor, name: str, x: Value, positions: Value, axis: int) -> Value:
    return apply("Gather", x, positions, axis=axis)


def _side_by_side(starts: Any, ends: Any) -> Any:
    """The numbers of each range, in a row. Short ones repeat their last."""
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)


@rule(pooling._uneven_maxima)
def _uneven_maxima(y: Tensor, x: Value, sizes: Shape) -> Value:
    for axis, windows in enumerate(map(pooling._Windows, x.shape[2:], sizes), 2):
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
        x = cast(x, np.promote_types(x.dtype, float32))
        terms = apply("Gather", x, ints(along.sources[chosen]), axis=axis)
        upright = weights.reshape(weights.shape + (1,) * (y.ndim - 1 - axis))
        x = reduce("ReduceSum", terms * literal(upright, x.dtype), [axis + 1], False)
    return x


@rule(resampling.interpolate)
def _interpolate(
    y: Tensor, x: Value, size: Any, scale_factor: Any, mode: str, align_corners: bool
) -> Value | None:
    """Any other resizing stays as it was traced: a runtime would round the places its own way."""
    sizes, steps = resampling._sizes_and_steps("export", x.shape[2:], size, scale_factor)
    ratios = np.divide(sizes, x.shape[2:])
    if (ratios == 1).all() or not (align_corners or np.allclose(ratios * steps, 1, rtol=1e-12)):
        return None
    are_whole = not (ratios % 1).any()
    if mode.startswith("nearest") and not are_whole:
        return None
    options: dict[str, Any] = {"mode": "nearest", "nearest_mode": "floor"}
    transformation = "asymmetric"
    if mode.endswith("linear"):
        options = {"mode": "linear"}
        transformation = "align_corners" if align_corners else "half_pixel"
    target: list[Value | None] = [literal([1, 1, *ratios], float32)]
    if not are_whole:
        target, options["axes"] = [None, ints(sizes)], list(range(2, x.ndim))
    x = cast(x, float32) if x.dtype.itemsize == 2 else computable(x)
    return apply(
        "Resize", x, None, *target, coordinate_transformation_mode=transformation, **options
    )
