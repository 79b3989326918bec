"""Sorting. It is stable, and NaN counts as the largest value."""

from cysinga._core import Tensor, empty, launch
from cysinga._ops.arguments import int64, method, whole_number
from cysinga._ops.copies import contiguous
from cysinga._ops.selection import gather
from cysinga._ops.views import along_one_axis, reshape, swapaxes


def _first_indices(x: Tensor, axis: int, count: int, descending: bool) -> Tensor:
    rows = contiguous(swapaxes(x.detach(), axis, -1))
    indices = empty((*rows.shape[:-1], count), int64, x.device)
    if indices.size:
        matrices = reshape(indices, -1, count), reshape(rows, -1, rows.shape[-1])
        launch("argsort", matrices[:1], matrices[1:], (bool(descending),))
    return swapaxes(indices, axis, -1)


@method
def argsort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The indices that sort `x` along an axis."""
    x, axis = along_one_axis("argsort", x, axis)
    return _first_indices(x, axis, x.shape[axis], descending)


@method
def sort(x: Tensor, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """A copy that is sorted along an axis."""
    x, axis = along_one_axis("sort", x, axis)
    return gather(x, _first_indices(x, axis, x.shape[axis], descending), axis)


@method
def topk(
    x: Tensor, k: int, axis: int | None = -1, *, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest (or smallest) values along an axis, best first, and their indices."""
    x, axis = along_one_axis("topk", x, axis)
    if whole_number("topk", "k", k, least=0) > x.shape[axis]:
        raise ValueError(f"topk: k is {k}, but axis {axis} of shape {x.shape} has fewer elements")
    indices = _first_indices(x, axis, k, largest)
    return gather(x, indices.clone(), axis), indices
