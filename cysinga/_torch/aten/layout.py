"""Views, copies, new tensors, and putting tensors together."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from cysinga import functional, tensor
from cysinga._core import Tensor, empty, is_float
from cysinga._ops.arguments import DType, Shape, bool_
from cysinga._ops.copies import as_type, assign, clone
from cysinga._ops.joining import padded
from cysinga._ops.views import broadcast_to, narrow, reshape
from cysinga._torch.aten.table import Traced, rule, transposed


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def _along(x: Tensor, dim: int, key: slice | int) -> tuple[Any, ...]:
    return (slice(None),) * axis_of(x, dim) + (key,)


# Our layout may differ from the traced one, so a view can take a copy.
rule("view _unsafe_view", "view")(lambda x, shape: reshape(x, shape))
rule("alias detach", "view")(lambda x: x)
rule("t", "view")(lambda x: x.T)
rule("transpose.int", "view")(lambda x, a, b: x.swapaxes(a, b) if x.ndim else x)
rule("permute", "view")(lambda x, order: x.transpose(tuple(order)) if x.ndim else x)
rule("unsqueeze", "view")(lambda x, dim: x.expand_dims(dim))
rule("squeeze", "view")(lambda x: x.squeeze())
rule("select.int", "view")(lambda x, dim, index: x[_along(x, dim, index)])
rule("slice.Tensor", "view")(lambda x, dim, *bounds: x[_along(x, dim, slice(*bounds))])
rule("unbind.int", "view")(lambda x, dim: list(tensor.moveaxis(x, dim, 0)))
rule("diagonal", "view")(lambda x, offset, a, b: x.diagonal(offset, a, b))
rule("empty.memory_format", "view")(lambda shape, *, dtype: empty(shape, dtype))


@rule("squeeze.dim squeeze.dims", "view")
def _squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    dims = [dims] if isinstance(dims, int) else dims
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


@rule("expand", "view")
def _expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return broadcast_to(x, [x.shape[i - len(shape)] if n < 0 else n for i, n in enumerate(shape)])


@rule("split_with_sizes", "view")
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return x.split(list(itertools.accumulate(sizes))[:-1], dim)


@rule("split.Tensor unsafe_split.Tensor", "view")
def _split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    return x.split(list(range(size, x.shape[dim], size)), dim)


def _is_defined_cast(self: Traced, result: Traced) -> bool:
    """PyTorch wraps a float that 8 bits cannot hold."""
    return not self.is_float or result.dtype.itemsize > 1 or result.dtype is bool_


rule("clone lift_fresh_copy", "copy")(lambda x: x)
rule("_to_copy", "copy", _is_defined_cast)(lambda x: x)
rule("copy", "copy", lambda src, result: _is_defined_cast(src, result))(
    lambda x, source, _, *, dtype: broadcast_to(as_type(source, dtype), x.shape)
)
rule("sym_size.int", "copy")(lambda x, dim: x.shape[dim])
rule("sym_numel", "copy")(lambda x: x.size)


def _full(shape: Sequence[int], value: float, dtype: DType) -> Tensor:
    return broadcast_to(tensor.full((), value, dtype), shape)


def _constant(name: str, value: int) -> None:
    rule(name, "copy")(lambda shape, *, dtype: _full(shape, value, dtype))
    rule(f"{name}_like", "copy")(lambda x, *, dtype: _full(x.shape, value, dtype))
    rule(f"new_{name}", "copy")(lambda _, shape, *, dtype: _full(shape, value, dtype))


_constant("zeros", 0)
_constant("ones", 1)
rule("full", "copy")(lambda shape, value, *, dtype: _full(shape, value, dtype))
rule("new_full", "copy")(lambda _, shape, value, *, dtype: _full(shape, value, dtype))
rule("full_like fill.Scalar", "copy")(lambda x, value, *, dtype: _full(x.shape, value, dtype))
rule("fill.Tensor", "copy")(lambda x, value: broadcast_to(value, x.shape))
rule("scalar_tensor", "copy")(lambda value, *, dtype: _full((), value, dtype))


def _counts_alike(result: Traced, end: float, start: float = 0, step: float = 1) -> bool:
    return is_float(result.dtype) or all(isinstance(n, int) for n in (start, end, step))


@rule("arange arange.start arange.start_step", "copy", _counts_alike)
def _arange(*bounds: Any, dtype: DType) -> Tensor:
    start, stop, step = (*bounds, 1)[:3] if len(bounds) > 1 else (0, bounds[0], 1)
    return tensor.arange(start, stop, step, dtype if is_float(dtype) else None)


@rule("cat", "copy")
def _cat(parts: Sequence[Tensor], dim: int, *, dtype: DType) -> Tensor:
    kept = [part for part in parts if part.shape != (0,)] or parts
    return tensor.concatenate([as_type(part, dtype) for part in kept], dim)


rule("stack", "copy")(lambda xs, dim, *, dtype: tensor.stack([as_type(x, dtype) for x in xs], dim))
rule("repeat", "copy")(lambda x, counts: x.tile(counts))
rule("flip", "copy")(lambda x, dims: x.flip(dims) if x.ndim else x)
rule("roll", "copy")(lambda x, shifts, dims: x.roll(shifts, dims or None))
rule("tril", "copy")(lambda x, k: x.tril(k))
rule("triu", "copy")(lambda x, k: x.triu(k))


def _filled(shape: Sequence[int], value: float, like: Tensor) -> Tensor:
    """Channels-last if `like` is, so that a convolutional net stays so."""
    is_image = len(shape) == like.ndim == 4 and like._strides[1] == 1 < like.shape[1]
    return assign("full", empty(shape, like.dtype, channels_last=is_image), value)


def _with_part(whole: Tensor, part: Tensor, dim: int, key: slice | int) -> Tensor:
    whole[_along(whole, dim, key)] = part
    return whole


@rule("slice_scatter", "copy")
def _slice_scatter(x: Tensor, part: Tensor, dim: int, *bounds: int | None) -> Tensor:
    return _with_part(clone(x), part, dim, slice(*bounds))


@rule("select_scatter", "copy")
def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    return _with_part(clone(x), part, dim, index)


@rule("slice_backward", "copy")
def _slice_backward(g: Tensor, shape: Sequence[int], dim: int, *bounds: int) -> Tensor:
    if g.shape == tuple(shape):
        return g
    return _with_part(_filled(shape, 0, g), g, dim, slice(*bounds))


@rule("select_backward", "copy")
def _select_backward(g: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    return _with_part(_filled(shape, 0, g), g, dim, index)


def _pairs(ndim: int, widths: Sequence[int]) -> list[Shape]:
    """(before, after) for each axis. PyTorch lists them from the last axis back."""
    pairs = [tuple(widths[i : i + 2]) for i in range(0, len(widths), 2)]
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@rule("constant_pad_nd", "copy")
def _constant_pad(x: Tensor, widths: Sequence[int], value: float) -> Tensor:
    pairs = _pairs(x.ndim, widths)
    for axis, (before, after) in enumerate(pairs):
        start = max(-before, 0)
        x = narrow(x, axis, start, x.shape[axis] - start - max(-after, 0))
    if max(widths, default=0) <= 0:
        return x
    ends = [
        (max(before, 0), n, max(after, 0))
        for n, (before, after) in zip(x.shape, pairs, strict=True)
    ]
    result = _filled(list(map(sum, ends)), value, x)
    result[tuple(slice(before, before + n) for before, n, _ in ends)] = x
    return result


def _padding(name: str, mode: str) -> None:
    def forward(x: Tensor, widths: Sequence[int]) -> Tensor:
        return padded(x, _pairs(x.ndim, widths), mode, 0)

    def backward(g: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
        return transposed(lambda x: forward(x, widths), x, g)

    for axes in (1, 2, 3):
        rule(f"{name}{axes}d", "copy", lambda padding: min(padding) >= 0)(forward)
        rule(f"{name}{axes}d_backward", when=lambda padding: min(padding) >= 0)(backward)


_padding("reflection_pad", "reflect")
_padding("replication_pad", "edge")


def _on_images(function: Any) -> Any:
    def run(x: Tensor, factor: int) -> Tensor:
        y = function(reshape(x, math.prod(x.shape[:-3]), *x.shape[-3:]), factor)
        return reshape(y, x.shape[:-3] + y.shape[1:])

    return run


rule("pixel_shuffle", "copy")(_on_images(functional.pixel_shuffle))
rule("pixel_unshuffle", "copy")(_on_images(functional.pixel_unshuffle))
