"""Checks on values that are made on the device, so that they neither wait nor stop a recording."""

from collections.abc import Callable

from cysinga._core import Tensor, empty, launch
from cysinga._engine.op import primitive
from cysinga._ops.arguments import int64
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.pointwise import where
from cysinga._ops.reductions import sum

Fault = Callable[[int], Exception]


@primitive("check_range")
def _within(values: Tensor, limit: int, fault: Fault) -> Tensor:
    result = empty(values.shape, int64, values.device)
    launch("offsets", (result,), (contiguous(values),), (limit, 1), (), fault)
    return result


def checked_ids(ids: Tensor, count: int, fault: Fault) -> Tensor:
    """The integers as int64, if each is from 0 to ``count - 1``. `fault` gets one that is not."""
    ids = as_type(ids, int64)
    # Indexing takes negative numbers from the end, so they are moved beyond its reach.
    moved = where(ids < 0, ids - count, ids)
    return _within(moved, count, lambda value: fault(value + count if value < 0 else value))


def require_none(wrong: Tensor, fault: Fault) -> None:
    """Raise if any element of a mask is true. `fault` gets how many are."""
    _within(sum(wrong), 1, fault)
