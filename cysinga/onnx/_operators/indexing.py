"""Operators that pick or place elements by indices or masks."""

from typing import Literal

from cysinga import autograd, functional, tensor
from cysinga._ops.arguments import one_axis
from cysinga._ops.scatter import Reduce
from cysinga._ops.views import along_one_axis
from cysinga.device import Device
from cysinga.onnx._operators.table import (
    Either,
    EitherSetting,
    Number,
    Setting,
    as_stored,
    on_device,
    operator,
)
from cysinga.tensor import Tensor

Reduction = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS: dict[str, Reduce | None] = {
    "none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"
}  # fmt: skip


@operator("Gather")
def gather(data: Either, indices: EitherSetting, *, axis: int, device: Device) -> Tensor:
    x = as_stored(data, device)  # a table of float16 is not upcast whole
    axis = one_axis("Gather", axis, x.ndim)
    if not isinstance(indices, Tensor) and not indices.ndim:  # a view will do
        return x[(slice(None),) * axis + (indices.item(),)]
    ids = on_device(indices, x.device)
    if axis == 0 and x.ndim == 2 and x.size and x.requires_grad and autograd.is_grad_enabled():
        # Its gradient is the same as that of `take`, and costs less.
        return functional.embedding(
            tensor.where((ids < 0) & (ids >= -len(x)), ids + len(x), ids), x
        )
    return x.take(ids, axis)


def _covered(x: Tensor, indices: Tensor, axis: int) -> tuple[slice, ...]:
    """The part of `x` that the indices reach. Off the axis, they may be shorter than it."""
    axis = one_axis("index", axis, x.ndim)
    lengths = list(enumerate(zip(x.shape, indices.shape, strict=False)))
    if indices.ndim != x.ndim or any(n > most for a, (most, n) in lengths if a != axis):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    return tuple(slice(None if a == axis else n) for a, (_, n) in lengths)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x[_covered(x, indices, axis)].gather(indices, axis)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    if updates.shape != indices.shape:
        raise ValueError(f"updates of shape {updates.shape} do not match indices {indices.shape}")
    covered, result = _covered(x, indices, axis), x.contiguous().clone()
    result[covered] = x[covered].scatter(indices, updates, axis, reduce=_REDUCTIONS[reduction])
    return result


def _key(x: Tensor, indices: Tensor, batch_axes: int = 0) -> tuple[Tensor, ...]:
    """An index for each leading axis of `x`, from tuples along the last axis of `indices`."""
    has_tuples = indices.ndim and indices.shape[-1]
    if not has_tuples or indices.shape[:batch_axes] != x.shape[:batch_axes]:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    batch = [
        tensor.arange(length, device=x.device).reshape(length, *[1] * (indices.ndim - 2 - axis))
        for axis, length in enumerate(x.shape[:batch_axes])
    ]
    return (*batch, *tensor.moveaxis(indices, -1, 0))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[_key(x, indices, batch_dims)]


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ValueError(f"updates of shape {updates.shape} do not match indices {indices.shape}")
    if not indices.shape[-1]:  # each empty tuple addresses the whole
        x, indices = x[None], tensor.zeros((*indices.shape[:-1], 1), "int64", device=x.device)
        return scatter_nd(x, indices, updates, reduction=reduction)[0]
    if reduce := _REDUCTIONS[reduction]:
        places = tensor.arange(x.size, device=x.device).reshape(x.shape)[_key(x, indices)]
        return (
            x.flatten()
            .scatter(places.flatten(), updates.flatten(), 0, reduce=reduce)
            .reshape(x.shape)
        )
    result = x.contiguous().clone()
    result[_key(x, indices)] = updates
    return result


@operator("OneHot", since=11)
def one_hot(indices: Tensor, depth: Number, values: Setting, *, axis: int) -> Tensor:
    depth, axis = int(depth), one_axis("OneHot", axis, indices.ndim + 1)
    classes = tensor.arange(depth, device=indices.device).reshape(-1, *[1] * (indices.ndim - axis))
    chosen = indices.as_type(tensor.int64).expand_dims(axis)
    off, on = values
    return tensor.where(tensor.where(chosen < 0, chosen + depth, chosen) == classes, on, off)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = along_one_axis("Compress", x, axis)
    (places,) = condition.nonzero()
    return x.take(places, axis)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return tensor.stack(x.nonzero()) if x.ndim else tensor.stack(x[None].nonzero())[:0]


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]
) -> Tensor:
    if batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise ValueError(f"lengths of shape {lengths.shape} do not fit the batch of {x.shape}")
    x = x.swapaxes(0, time_axis)
    times = tensor.arange(len(x), device=x.device)[:, None]
    sources = tensor.where(times < lengths, lengths - 1 - times, times)
    return x.gather(sources.reshape(sources.shape + (1,) * (x.ndim - 2)), 0).swapaxes(0, time_axis)
