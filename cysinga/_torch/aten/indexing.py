"""Reading and writing at tensors of indices."""

from collections.abc import Sequence
from typing import Any

from cysinga import functional, tensor
from cysinga._core import Tensor, empty
from cysinga._ops.arguments import bool_, uint8
from cysinga._ops.checks import checked_ids
from cysinga._ops.copies import clone
from cysinga._ops.views import reshape
from cysinga._torch.aten.layout import axis_of
from cysinga._torch.aten.table import Traced, rule, transposed


def checked(index: Tensor, length: int) -> Tensor:
    """Only ``x[index]`` counts from the end. PyTorch then runs the segment, and words the error."""
    return checked_ids(index, length, IndexError)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple([slice(None) if index is None else index for index in indices])


def _has_no_masks(indices: Sequence[Traced | None]) -> bool:
    return all(index is None or index.dtype not in (bool_, uint8) for index in indices)


rule("index.Tensor _unsafe_index.Tensor", "copy", _has_no_masks)(lambda x, key: x[_key(key)])


def _can_put(self: Traced, indices: Sequence[Traced | None], accumulate: bool) -> bool:
    return _has_no_masks(indices) and (self.is_float or not accumulate)


@rule("index_put _unsafe_index_put", when=_can_put)
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    key = _key(indices)
    if adds:
        spread = tensor.broadcast_to(values, x[key].shape)
        return x + transposed(lambda x: x[key], empty(x.shape, x.dtype), spread)
    result = clone(x)
    result[key] = values
    return result


def _has_axes(self: Traced, index: Traced) -> bool:
    return bool(self.shape and index.shape)


@rule("index_select", "copy", _has_axes)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.take(checked(index, x.shape[dim]), dim)


@rule("index_add", when=_has_axes)
def _index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: float) -> Tensor:
    return x.index_add(checked(index, x.shape[dim]), values if alpha == 1 else values * alpha, dim)


def _corner(index: Tensor, whole: int | None = None) -> tuple[slice, ...]:
    """PyTorch does not broadcast: indices that are smaller reach only a corner of a tensor."""
    return tuple([slice(None if axis == whole else n) for axis, n in enumerate(index.shape)])


@rule("gather", "copy", _has_axes)
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x[_corner(index, axis_of(x, dim))].gather(checked(index, x.shape[dim]), dim)


def _scatter(function: Any) -> Any:
    def run(x: Tensor, dim: int, index: Tensor, values: Any) -> Tensor:
        corner = _corner(index, axis_of(x, dim))
        values = values[_corner(index)] if isinstance(values, Tensor) else values
        part: Tensor = function(x[corner], checked(index, x.shape[dim]), values, dim)
        if part.shape == x.shape:
            return part
        result = clone(x)
        result[corner] = part
        return result

    return run


rule("scatter.src scatter.value", "copy", _has_axes)(_scatter(tensor.scatter))
rule("scatter_add", when=_has_axes)(_scatter(tensor.scatter_add))


@rule("embedding", "copy", lambda weight: weight.is_float)
def _embedding(weight: Tensor, ids: Tensor, *_: object) -> Tensor:
    return functional.embedding(ids, weight)


@rule("embedding_dense_backward", when=lambda scale_grad_by_freq: not scale_grad_by_freq)
def _embedding_backward(g: Tensor, ids: Tensor, count: int, padding: int, _: bool) -> Tensor:
    def look_up(weight: Tensor) -> Tensor:
        return functional.embedding(ids, weight, None if padding < 0 else padding)

    weight = empty((count, g.shape[-1]), g.dtype)
    return transposed(look_up, weight, reshape(g, *ids.shape, -1))
