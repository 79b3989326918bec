"""Matrix products: c <- a, b over equal batch axes, a bias for the columns, and an epilogue.

c is contiguous, and a and b each have a unit stride along one axis of their matrices.
"""

import itertools
import math
from typing import Any

import numpy as np

from cysinga._backends.cuda import cublas
from cysinga._backends.cuda.kernels.finishing import Result
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.kernels.tiles import matrix, tiling_for
from cysinga._backends.cuda.launcher import REALS, DeclinedError, Plan, View, planner
from cysinga._backends.cuda.strided_index import MOST_NARROW, strided_index

LARGE_PRODUCTS = 1 << 24  # below this, one launch that includes the bias and the epilogue wins
DEEPEST_FOR_CUBLAS = 1 << 20  # it does not promise to cut up a sum that would stall in float32


@planner("matmul", dtypes=(*REALS, np.dtype("int32"), np.dtype("int64")))
def plan_matmul(plan: Plan, c: View, a: View, b: View, bias: View | None) -> None:
    if c.dtype not in REALS:
        if any(plan.epilogue):
            raise DeclinedError("matmul: a product of integers has no epilogue")
        unsigned = np.dtype(f"u{c.dtype.itemsize}")  # signed overflow is undefined
        c, a, b = (x._replace(dtype=unsigned) for x in (c, a, b))
    result = Result(c, bias, *plan.epilogue)
    if min(c.shape[-2:]) == 1:
        _by_dots(plan, result, a, b)
        return
    batch = strided_index(c.shape, (c, a, b), range(len(c.shape) - 2))
    if _suits_cublas(c, a.shape[-1], batch) and cublas.is_available():
        _by_cublas(plan, result, a, b, batch)
    else:
        _by_tiles(plan, result, a, b, batch)


def _by_dots(plan: Plan, result: Result, a: View, b: View) -> None:
    c, last = result.out, len(a.shape) - 1
    (rows, columns), a_stride, b_stride = c.shape[-2:], a.strides[-1], b.strides[-2]
    strides = c.strides, (*a.strides[:-1], 0), (*b.strides[:-2], 0, b.strides[-1]), [0] * last + [1]
    is_across = (a.strides[-2] if rows > 1 else b.strides[-1]) == 1
    groups = thread_groups(c.size, a.shape[-1], side_by_side=rows * columns * is_across, split=True)
    kernel = summing_source("dots", c.dtype, OPERANDS=4)["dots"]
    target = result.target(plan, groups.parts)
    indexer = strided_index(c.shape, strides, range(last + 1))
    plan.launch(kernel, *groups, indexer, a_stride, b_stride, a, b, *target)
    result.collect(plan, target, last)


def _by_tiles(plan: Plan, result: Result, a: View, b: View, batch: dict[str, Any]) -> None:
    c, depth = result.out, a.shape[-1]
    rows, columns = c.shape[-2:]
    tiling = tiling_for(c.dtype, batch["size"], rows, columns, depth)
    left = matrix(c.dtype, rows, depth, a.strides[-2], a.strides[-1])
    right = matrix(c.dtype, columns, depth, b.strides[-1], b.strides[-2])
    target = result.target(plan, tiling.parts)
    arguments = tiling.described(c.size), batch, left, right, depth, a, b, *target
    plan.launch(tiling.code("matmul", c.dtype)["matmul"], tiling.grid, *arguments)
    result.collect(plan, target, len(c.shape) - 1)


def _suits_cublas(c: View, depth: int, batch: dict[str, Any]) -> bool:
    """One call takes one axis of the batch, so it is each call that has to be large."""
    count = max(batch["length"])
    return (
        c.dtype in REALS
        and count * math.prod(c.shape[-2:]) * depth >= LARGE_PRODUCTS
        and depth <= DEEPEST_FOR_CUBLAS
        and count <= MOST_NARROW
        and min(map(min, batch["stride"])) >= 0
    )


def _by_cublas(plan: Plan, result: Result, a: View, b: View, batch: dict[str, Any]) -> None:
    *others, (count, batch_strides) = sorted(zip(batch["length"], batch["stride"], strict=True))
    for place in itertools.product(*(range(length) for length, _ in others)):
        operands = []
        for n, x in enumerate((result.out, a, b)):
            shift = sum(i * strides[n] for i, (_, strides) in zip(place, others, strict=True))
            shape, strides = (count, *x.shape[-2:]), (batch_strides[n], *x.strides[-2:])
            operands.append(x.shifted(shift)._replace(shape=shape, strides=strides))
        plan.actions.append(cublas.Product(*operands))
    if any(result[1:]):
        result.finish(plan, result.out, len(a.shape) - 1)
