"""Products, convolutions, norms, pools, resizing, attention and dropout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cysinga import tensor
from cysinga._core import Tensor, empty
from cysinga._ops import attention, table
from cysinga._ops.arguments import Shape
from cysinga._ops.convolution import (
    CONV,
    CONV_TRANSPOSE,
    FilterGradient,
    Geometry,
    convolve,
    convolve_transposed,
)
from cysinga._ops.copies import as_type, channels_last, clone, contiguous
from cysinga._ops.layer_norm import as_matrix, layer_norm_gradients, layer_norm_rows
from cysinga._ops.normalization import NORMALIZE, Statistics, batch_statistics, normalize_gradients
from cysinga._ops.pooling import (
    Window,
    adaptive_pool,
    argmax_dtype,
    pool,
    pool_gradient,
    pool_with_argmax,
    pooled_sizes,
)
from cysinga._ops.products import product
from cysinga._ops.random import noise_from
from cysinga._ops.resampling import resize
from cysinga._ops.views import broadcast_to, reshape
from cysinga._torch.aten.table import Traced, gives_floats, rule, transposed

Lengths = Sequence[int]
Wanted = Sequence[bool]
Optional = Tensor | None


def _has_one_float_dtype(**arguments: Any) -> bool:
    dtypes = {x.dtype for x in arguments.values() if isinstance(x, Traced)}
    return len(dtypes) == 1 and arguments["result"].is_float


rule("mm bmm mv dot", when=_has_one_float_dtype)(tensor.matmul)


@rule("addmm baddbmm", when=_has_one_float_dtype)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Any:
    if beta == alpha == 1 and bias.shape == b.shape[1:] and b.ndim == 2:
        return product(a, b, bias)
    y = product(a, b) if alpha == 1 else product(a, b) * alpha
    return y if beta == 0 else y + (bias if beta == 1 else bias * beta)


def _per_axis(lengths: Lengths, axes: int) -> Shape:
    return tuple(lengths) * (axes // len(lengths))


@rule("convolution", when=gives_floats)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Optional,
    stride: Lengths,
    padding: Lengths,
    dilation: Lengths,
    is_transposed: bool,
    extra: Lengths,
    groups: int,
) -> Tensor:
    axes = x.ndim - 2
    stride, padding, dilation = (_per_axis(each, axes) for each in (stride, padding, dilation))
    if is_transposed:
        settings = stride, padding, _per_axis(extra, axes), groups, dilation
        return convolve_transposed("convolution", axes, x, weight, bias, *settings)
    return convolve("convolution", axes, x, weight, bias, stride, padding, dilation, groups)


@rule("cysinga::padded_convolution", when=gives_floats)
def _padded_convolution(
    x: Tensor, weight: Tensor, bias: Optional, geometry: Sequence[Any]
) -> Tensor:
    stride, padding, dilation, extra, groups = geometry
    settings = stride, padding, dilation, groups, tuple(extra)
    return convolve("convolution", x.ndim - 2, x, weight, bias, *settings)


@rule("cysinga::padded_convolution_backward")
def _convolution_gradients(
    g: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Wanted, is_transposed: bool = False
) -> tuple[Optional, ...]:
    geometry = Geometry._make([*(_per_axis(it, x.ndim - 2) for it in geometry[:4]), geometry[4]])
    g, dx, dweight = channels_last(g), None, None
    dbias = g.sum((0, *range(2, g.ndim))) if wanted[2] else None
    if wanted[1]:
        pair = (g, x) if is_transposed else (x, g)
        dweight = FilterGradient.apply(*pair, weight.shape, geometry)
    if wanted[0]:
        dx = (CONV if is_transposed else CONV_TRANSPOSE)(g, weight, None, x.shape, geometry)
    return dx, dweight, dbias


@rule("convolution_backward")
def _convolution_backward(
    g: Tensor, x: Tensor, weight: Tensor, _: object, *settings: Any
) -> tuple[Optional, ...]:
    stride, padding, dilation, is_transposed, extra, groups, wanted = settings
    if x.ndim < 5:
        geometry = stride, padding, dilation, extra, groups
        return _convolution_gradients(g, x, weight, geometry, wanted, is_transposed)

    def convolved(x: Tensor, weight: Tensor) -> Tensor:
        return _convolution(x, weight, None, *settings[:-1])

    return (
        transposed(lambda x: convolved(x, weight), x, g) if wanted[0] else None,
        transposed(lambda weight: convolved(x, weight), weight, g) if wanted[1] else None,
        g.sum((0, *range(2, g.ndim))) if wanted[2] else None,
    )


@rule("cysinga::normalized")
def _normalized(x: Tensor, weight: Optional, bias: Optional, mean: Tensor, scale: Tensor) -> Tensor:
    statistics = Statistics(contiguous(mean), contiguous(scale), 0, 0)
    return NORMALIZE(channels_last(x), weight, bias, statistics)


@rule("_native_batch_norm_legit_functional", when=lambda training: training)
def _batch_norm(x: Tensor, weight: Optional, bias: Optional, *arguments: Any) -> tuple[Tensor, ...]:
    *running, _, momentum, eps = arguments
    x, running = channels_last(x), [clone(vector) for vector in running]
    mean, scale = batch_statistics(x, x.shape[1], 1, running, (momentum, eps))
    return _normalized(x, weight, bias, mean, scale), mean, scale, *running


rule("_native_batch_norm_legit.no_stats", when=lambda training: training)(_batch_norm)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm_inference(
    x: Tensor, weight: Optional, bias: Optional, mean: Tensor, var: Tensor, _: float, eps: float
) -> tuple[Tensor, ...]:
    y = _normalized(x, weight, bias, mean, table.rsqrt(var + eps))
    return y, empty(0, x.dtype), empty(0, x.dtype)


def _dense(vector: Optional) -> Any:
    return vector if vector is None else contiguous(vector)


@rule("native_batch_norm_backward")
def _batch_norm_backward(g: Tensor, x: Tensor, weight: Optional, *arguments: Any) -> Any:
    running_mean, running_var, mean, scale, training, eps, wanted = arguments
    if not training:
        mean, scale = running_mean, table.rsqrt(running_var + eps)
    statistics = Statistics(contiguous(mean), contiguous(scale), int(training), eps)
    return normalize_gradients(g, channels_last(x), _dense(weight), statistics, wanted)


@rule("native_group_norm")
def _group_norm(x: Tensor, weight: Optional, bias: Optional, *arguments: Any) -> Any:
    batch, channels, _, groups, eps = arguments
    x, width = channels_last(x), channels // groups
    mean, scale = batch_statistics(x, (batch, channels), width, [], (0, eps))
    return _normalized(x, weight, bias, mean, scale), mean[:, ::width], scale[:, ::width]


@rule("native_group_norm_backward")
def _group_norm_backward(
    g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Optional, *arguments: Any
) -> Any:
    _, channels, _, groups, wanted = arguments
    width = channels // groups
    statistics = Statistics(mean.repeat(width, 1), scale.repeat(width, 1), width, 0)
    dx, *by_sample = normalize_gradients(g, channels_last(x), _dense(weight), statistics, wanted)
    return dx, *(each.sum(0) for each in by_sample)


@rule("native_layer_norm")
def _layer_norm(x: Tensor, shape: Lengths, weight: Optional, bias: Optional, eps: float) -> Any:
    y, *statistics = layer_norm_rows(as_matrix(x, tuple(shape)), weight, bias, eps)
    kept = x.shape[: -len(shape)] + (1,) * len(shape)
    return reshape(y, x.shape), *(reshape(each, kept) for each in statistics)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: Lengths, mean: Tensor, scale: Tensor, weight: Optional, *_: object
) -> Any:
    mean, scale = (reshape(contiguous(each), -1) for each in (mean, scale))
    return layer_norm_gradients(g, as_matrix(x, tuple(shape)), mean, scale, weight, tuple(shape))


def _window(size: Lengths, stride: Lengths, padding: Lengths) -> Window:
    return Window(_per_axis(size, 2), _per_axis(stride or size, 2), _per_axis(padding, 2))


def _is_plain_pool(self: Traced, dilation: Lengths) -> bool:
    return self.is_float and len(self.shape) == 4 and max(dilation) == 1


@rule("max_pool2d_with_indices", when=_is_plain_pool)
def _max_pool(
    x: Tensor, size: Lengths, stride: Lengths, padding: Lengths, _: Lengths, ceil_mode: bool
) -> Any:
    window = _window(size, stride, padding)
    sizes = pooled_sizes("max_pool2d", x.shape, window, ceil_mode)
    return pool_with_argmax(x, "max", sizes, window, True)


@rule("max_pool2d_with_indices_backward", when=_is_plain_pool)
def _max_pool_backward(
    g: Tensor, x: Tensor, size: Lengths, stride: Lengths, padding: Lengths, *arguments: Any
) -> Tensor:
    argmax = channels_last(as_type(arguments[-1], argmax_dtype(g)))
    return pool_gradient("max", x.shape, _window(size, stride, padding), g, argmax)


def _with_backward(name: str, forward: Callable[..., Tensor], when: Any = gives_floats) -> None:
    """For a linear function, whose gradient takes its input and the same settings."""

    def backward(g: Tensor, x: Tensor, *settings: Any) -> Tensor:
        blank = empty(x.shape, x.dtype, channels_last=x.ndim > 3)
        return transposed(lambda x: forward(x, *(settings or [g.shape[-axes:]])), blank, g)

    axes = int(name[-2])
    rule(name, when=when)(forward)
    rule(f"{name}_backward", when=when)(backward)


def _average_pool(axes: int, x: Tensor, size: Lengths, stride: Lengths, *settings: Any) -> Tensor:
    padding, ceil_mode, count_padding, _ = settings
    size, stride, padding = (_per_axis(each, axes) for each in (size, stride or size, padding))
    return pool("avg", axes, x, size, stride, padding, ceil_mode, count_padding)


def _is_plain_mean(result: Traced, divisor_override: int | None) -> bool:
    return result.is_float and divisor_override is None


for _axes in (2, 3):
    _with_backward(f"avg_pool{_axes}d", functools.partial(_average_pool, _axes), _is_plain_mean)
    _with_backward(f"_adaptive_avg_pool{_axes}d", functools.partial(adaptive_pool, "avg", _axes))


def _upsampling(name: str, mode: Any) -> None:
    def forward(x: Tensor, sizes: Lengths, *settings: Any) -> Tensor:
        aligned, *factors = (False, *settings) if mode.startswith("nearest") else settings
        axes = zip(x.shape[2:], sizes, factors, strict=True)
        steps = [1 / factor if factor else old / new for old, new, factor in axes]
        return resize(x, tuple(sizes), steps, mode, aligned)

    def backward(g: Tensor, sizes: Lengths, shape: Lengths, *settings: Any) -> Tensor:
        blank = empty(shape, g.dtype, channels_last=True)
        return transposed(lambda x: forward(x, sizes, *settings), blank, g)

    def has_whole_factors(result: Traced, **arguments: Any) -> bool:
        """With others, PyTorch's kernels differ among themselves on where a pixel comes from."""
        factors = [value for name, value in arguments.items() if name.startswith("scales")]
        return result.is_float and all(not factor or factor % 1 == 0 for factor in factors)

    rule(name, when=has_whole_factors)(forward)
    rule(f"{name}_backward", when=has_whole_factors)(backward)


UPSAMPLINGS = {
    **{f"upsample_nearest{axes}d": "nearest" for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": "nearest-exact" for axes in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
    "upsample_trilinear3d": "trilinear",
}
for _name, _mode in UPSAMPLINGS.items():
    _upsampling(_name, _mode)


@rule("cysinga::dropout")
def _dropout(x: Tensor, generator: Tensor, p: float) -> Tensor:
    """The noise is row-major whatever `x` is, so that the gradient gets the same."""
    return table.drop(x, noise_from(generator, empty(x.shape, x.dtype)), p)


def _attention_operands(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    mask, generator, p, is_causal, scale = arguments
    if mask is not None:
        mask = attention.as_addend("attention", "attn_mask", mask, query.dtype, hides=False)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if key.shape[-3] != query.shape[-3]:
        query, key, value, mask = attention.in_groups(query, key, value, mask)
        key, value = (broadcast_to(x, query.shape[:-2] + x.shape[-2:]) for x in (key, value))
    return query, key, value, mask, generator, attention.Settings(is_causal, scale, p)


@rule("cysinga::attention")
def _attention(query: Tensor, *arguments: Any) -> Tensor:
    y = attention.ATTENTION(*_attention_operands(query, *arguments))
    return reshape(y, *query.shape[:-1], -1)


@rule("cysinga::attention_backward")
def _attention_backward(g: Tensor, *arguments: Any) -> list[Tensor]:
    *operands, settings = _attention_operands(*arguments)
    g, inputs = reshape(g, *operands[0].shape[:-1], -1), attention.kernel_inputs(*operands)
    dquery, *others = attention.attention_gradients(g, inputs, (settings[:1], settings[1:]))
    if dquery.ndim > arguments[0].ndim:
        return [dquery.flatten(-4, -3), *(each.sum(-3) for each in others)]
    return [dquery, *others]
