"""From integer ids to vectors."""

from typing import Any

from cysinga._core import Tensor, empty, launch
from cysinga._engine.autograd import linear_map
from cysinga._engine.op import Op, upcast
from cysinga._ops.arguments import Operand, int64, require_floats, require_tensor
from cysinga._ops.checks import checked_ids
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import count_up
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.selection import Selection
from cysinga._ops.views import expand_dims
from cysinga._utils.validate import whole_number


def _embedding_forward(
    context: Any, weight: Tensor, ids: Tensor, padding_idx: int | None
) -> Tensor:
    ids = _ids_below("embedding", "id", ids, len(weight))
    shape, carried = (*ids.shape, weight.shape[1]), (*[None] * ids.ndim, 1)
    rows = Selection("embedding", shape, carried, ((0,),), (0,))
    context.shape, context.left_out = weight.shape, -1 if padding_idx is None else padding_idx
    context.save_for_backward(ids)
    return rows.take(weight, (expand_dims(ids, -1),))


def _embedding_backward(context: Any, dy: Tensor) -> Tensor:
    shape, left_out = context.shape, context.left_out

    def spread(rows: Tensor, ids: Tensor) -> Tensor:
        values = contiguous(upcast(rows))
        total = empty(shape, values.dtype, rows.device)
        launch("embedding_gradient", (total,), (values, ids), (left_out,))
        return as_type(total, rows.dtype)

    def look_up(total: Tensor, ids: Tensor) -> Tensor:
        return where(expand_dims(ids, -1) == left_out, 0, EMBEDDING(total, ids, None))

    return linear_map(spread, look_up, dy, *context.saved_tensors)


EMBEDDING = Op("embedding", _embedding_forward, _embedding_backward, backward_is_ops=True)


def _ids_below(name: str, role: str, ids: Tensor, count: int) -> Tensor:
    if not ids._is_integer:
        raise TypeError(f"{name}: {role}s must be integers, not {ids.dtype}")
    return checked_ids(
        ids, count, lambda value: IndexError(f"{name}: {role} {value} is not from 0 to {count - 1}")
    )


def padding_row(name: str, padding_idx: int | None, count: int) -> int | None:
    """It may be counted from the end."""
    if padding_idx is None:
        return None
    row = whole_number(name, "padding_idx", padding_idx)
    if not -count <= row < count:
        raise ValueError(f"{name}: padding_idx {row} is not among the {count} embeddings")
    return row % count


def embedding(ids: Operand, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `ids` name: (...) gives (..., features).

    Args:
        ids: Integers of any shape. One that is negative or too large is an IndexError.
        weight: (embeddings, features).
        padding_idx: A row that gets no gradient.

    Example:
        >>> weight = tensor.from_numpy([[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]])
        >>> functional.embedding([2, 0], weight).tolist()
        [[2.0, 2.5], [0.0, 0.5]]
    """
    require_floats("embedding", weight=weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: weight must be (embeddings, features), not {weight.shape}")
    ids = as_tensor("embedding", ids, weight.device)
    return EMBEDDING(weight, ids, padding_row("embedding", padding_idx, len(weight)))


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """int64 ones at the labels and zeros elsewhere, along a new last axis of `num_classes`.

    Example:
        >>> functional.one_hot(tensor.from_numpy([2, 0]), 3).tolist()
        [[0, 0, 1], [1, 0, 0]]
    """
    require_tensor("one_hot", labels)
    count = whole_number("one_hot", "num_classes", num_classes, least=1)
    checked = _ids_below("one_hot", "label", labels, count)
    return as_type(expand_dims(checked, -1) == count_up(count, labels.device), int64)
