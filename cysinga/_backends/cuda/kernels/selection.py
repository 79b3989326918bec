"""Fancy indexing. dense[p] pairs with the element offsets[p] beyond picked[p]; the launch's ints
are picked's strides along the axes of dense."""

import numpy as np

from cysinga._backends.cuda.kernels.sorting import sorted_order
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import DType, Source, source
from cysinga._backends.cuda.strided_index import broadcast_strides, memory_order, strided_index
from cysinga._core import DTYPES, compute_dtype

SUMMABLE = [dtype for dtype in DTYPES if compute_dtype(dtype) == dtype != "bool"]
ORDERED = [dtype for dtype in SUMMABLE if dtype.itemsize > 1]
ACTIONS = "put", "put_add", "put_prod", "put_max", "put_min"


def _code(dtype: DType) -> Source:
    return source("selection", T=dtype, OPERANDS=3)


def _as_bits(x: View) -> View:
    """Moving elements only takes their size."""
    return x._replace(dtype=np.dtype(f"u{x.dtype.itemsize}"))


@planner("offsets", signature="ll")
def _offsets(plan: Plan, offsets: View, indices: View) -> None:
    kernel, size = _code(offsets.dtype)["to_offsets"], offsets.size
    plan.launch_each(kernel, size, size, *plan.ints, offsets, indices, plan.faults, plan.ticket)


@planner("take", signature="TTl", dtypes=DTYPES)
def _take(plan: Plan, values: View, picked: View, offsets: View) -> None:
    values, picked = _as_bits(values), _as_bits(picked)
    indexer = strided_index(values.shape, (values, offsets, plan.ints))
    plan.launch_each(_code(values.dtype)["take"], values.size, indexer, values, offsets, picked)


@planner("put", signature="TTl", dtypes=DTYPES)
@planner("put_add", signature="TTl", dtypes=SUMMABLE)
@planner("put_prod", signature="TTl", dtypes=ORDERED)
@planner("put_max", signature="TTl", dtypes=ORDERED)
@planner("put_min", signature="TTl", dtypes=ORDERED)
def _put(plan: Plan, picked: View, values: View, offsets: View) -> None:
    if not values.size:
        return
    if not (action := ACTIONS.index(plan.name)):
        values, picked = _as_bits(values), _as_bits(picked)
    shape, strides = values.shape, (values, broadcast_strides(offsets, values.shape), plan.ints)
    # Along an axis that the offsets do not vary on, no two writes can meet.
    rides = [not moves and bool(stride) for moves, stride in zip(*strides[1:], strict=True)]
    choices = strided_index(shape, strides, [axis for axis, it in enumerate(rides) if not it])
    axes = [axis for axis in memory_order(plan.ints) if rides[axis]]
    riding = strided_index(shape, strides, axes)

    code, places = _code(values.dtype), plan.scratch((1, choices["size"]), "int64")
    plan.launch_each(code["find_places"], places.size, choices, places, offsets)
    order = sorted_order(plan, places)
    plan.launch_each(
        code["put"], values.size, choices, riding, action, picked, values, places, order
    )
