"""Matrix products: c <- a, b over equal batch axes, a bias for the columns, and an epilogue.

c is contiguous, and a and b each have a unit stride along one axis of their matrices.
"""

import itertools
import math
from typing import Any

import numpy as np

from cysinga._backends.cuda import cublas
from cysinga._backends.cuda.kernels.elementwise import copy
from cysinga._backends.cuda.kernels.finishing import Result
from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.staging import is_in_runs, round_up, staged, tensor_core_operand
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.kernels.tiles import matrix, tiling_for
from cysinga._backends.cuda.launcher import (
    FLOATS,
    HALVES,
    REALS,
    DeclinedError,
    Plan,
    View,
    declined,
    planner,
)
from cysinga._backends.cuda.source import DType
from cysinga._backends.cuda.strided_index import MOST_NARROW, broadcast_strides, strided_index

INTEGERS = np.dtype("int32"), np.dtype("int64")
WORTH_PADDING = 128  # the shortest side of a product whose operands are copied for their layout
LARGE_PRODUCTS = 1 << 24  # below this, one launch that includes the bias and the epilogue wins
DEEPEST_FOR_CUBLAS = 1 << 20  # it does not promise to cut up a sum that would stall in float32


@planner("matmul", signature="*")
def plan_matmul(plan: Plan, c: View, a: View, b: View, bias: View | None) -> None:
    """Beside a first operand of 16 bits, the second and the result may each be float32."""
    dtype = np.dtype("float32") if a.dtype in HALVES else a.dtype
    result = Result(c, bias, *plan.epilogue)
    are_alike = {c.dtype, b.dtype} <= {a.dtype, dtype} and (bias is None or bias.dtype == dtype)
    if not are_alike or dtype not in (*REALS, *INTEGERS):
        raise declined("matmul", (c, a, b, bias))
    if dtype in INTEGERS:
        if any(plan.epilogue):
            raise DeclinedError("matmul: a product of integers has no epilogue")
        dtype = np.dtype(f"u{dtype.itemsize}")  # signed overflow is undefined
        c, a, b = (x._replace(dtype=dtype) for x in (c, a, b))
        result = Result(c)
    is_vector = min(c.shape[-2:]) == 1
    if not is_vector and _suits_cublas(c, a, b) and cublas.is_available():
        _by_cublas(plan, result, a, b)
    else:
        a, b = (x if x.dtype == dtype else _staged(plan, x, dtype, x.shape) for x in (a, b))
        (_by_dots if is_vector else _by_tiles)(plan, result, a, b)


def _batch(c: View, a: View, b: View) -> dict[str, Any]:
    return strided_index(c.shape, (c, a, b), range(len(c.shape) - 2))


def _contiguous_axis(x: View) -> int:
    return -1 if x.strides[-1] == 1 or x.shape[-1] == 1 else -2


def _staged(plan: Plan, x: View, dtype: DType, shape: tuple[int, ...]) -> View:
    """With the same contiguous axis. What is broadcast along the batch is copied only once."""
    *axes, rows, columns = range(len(shape))
    own = [n if stride else 1 for n, stride in zip(shape[:-2], x.strides, strict=False)]
    order = [*axes, rows, columns] if _contiguous_axis(x) == -1 else [*axes, columns, rows]
    dense = staged(plan, x._replace(shape=(*own, *x.shape[-2:])), dtype, (*own, *shape[-2:]), order)
    return dense._replace(
        shape=shape, strides=tuple(broadcast_strides(dense, shape)[:-2]) + dense.strides[-2:]
    )


def _by_dots(plan: Plan, result: Result, a: View, b: View) -> None:
    c, last = result.out, len(a.shape) - 1
    (rows, columns), a_stride, b_stride = c.shape[-2:], a.strides[-1], b.strides[-2]
    strides = c.strides, (*a.strides[:-1], 0), (*b.strides[:-2], 0, b.strides[-1]), [0] * last + [1]
    is_across = (a.strides[-2] if rows > 1 else b.strides[-1]) == 1
    groups = thread_groups(c.size, a.shape[-1], side_by_side=rows * columns * is_across, split=True)
    kernel = summing_source("dots", a.dtype, OPERANDS=4)["dots"]
    target = result.target(plan, groups.parts)
    indexer = strided_index(c.shape, strides, range(last + 1))
    plan.launch(kernel, *groups, indexer, a_stride, b_stride, a, b, *target)
    result.collect(plan, target, last)


def _by_tiles(plan: Plan, result: Result, a: View, b: View) -> None:
    c, depth = result.out, a.shape[-1]
    (rows, columns), batch = c.shape[-2:], _batch(c, a, b)
    tiling = tiling_for(plan, "matmul", a.dtype, (batch["size"], rows, columns, depth))
    left = matrix(a.dtype, rows, depth, a.strides[-2], a.strides[-1])
    right = matrix(a.dtype, columns, depth, b.strides[-1], b.strides[-2])
    target = result.target(plan, tiling.parts)
    arguments = tiling.described(c.size), batch, left, right, depth, a, b, *target
    tiling.launch(plan, a.dtype, *arguments)
    result.collect(plan, target, len(c.shape) - 1)


def _suits_cublas(c: View, a: View, b: View) -> bool:
    """One call takes one axis of the batch, so it is each call that has to be large."""
    batch, depth = _batch(c, a, b), a.shape[-1]
    count = max(batch["length"])
    is_large = count * math.prod(c.shape[-2:]) * depth >= LARGE_PRODUCTS
    return (
        a.dtype in FLOATS
        and (is_large or (a.dtype in HALVES and count == batch["size"]))
        and depth <= DEEPEST_FOR_CUBLAS
        and count <= MOST_NARROW
        and min(map(min, batch["stride"])) >= 0
    )


def _by_cublas(plan: Plan, result: Result, a: View, b: View) -> None:
    c = result.out
    operand = tensor_core_operand(plan, a.dtype, min(c.shape[-2:]))
    if operand is not None or a.dtype in HALVES:
        c, a, b = _for_tensor_cores(plan, c, a, b, operand or a.dtype)
    batch = _batch(c, a, b)
    *others, (count, batch_strides) = sorted(zip(batch["length"], batch["stride"], strict=True))
    for place in itertools.product(*(range(length) for length, _ in others)):
        operands = []
        for n, x in enumerate((c, a, b)):
            shift = sum(i * strides[n] for i, (_, strides) in zip(place, others, strict=True))
            shape, strides = (count, *x.shape[-2:]), (batch_strides[n], *x.strides[-2:])
            operands.append(x.shifted(shift)._replace(shape=shape, strides=strides))
        plan.actions.append(cublas.Product(*operands, tf32=operand == np.float32))
    if c is not result.out:
        copy(plan, result.out, c._replace(shape=result.out.shape))
    if any(result[1:]):
        result.finish(plan, result.out, len(a.shape) - 1)


def _for_tensor_cores(plan: Plan, c: View, a: View, b: View, dtype: DType) -> tuple[View, ...]:
    """cuBLAS is several times slower unless every contiguous axis is in whole runs.

    Its rounding may follow the addresses, so those are always aligned.
    """
    lengths = {"rows": c.shape[-2], "columns": c.shape[-1], "depth": a.shape[-1]}
    axes = ("rows", "columns"), ("rows", "depth"), ("depth", "columns")
    pads = min(lengths.values()) >= WORTH_PADDING
    for x, names in zip((c, a, b), axes, strict=True):
        name = names[_contiguous_axis(x)]
        lengths[name] = round_up(lengths[name], run_length(dtype) if pads else 1)
    shapes = [(*c.shape[:-2], lengths[rows], lengths[columns]) for rows, columns in axes]

    def ready(x: View, shape: tuple[int, ...]) -> View:
        is_laid_out = is_in_runs(x, _contiguous_axis(x)) if pads else x.is_aligned
        is_ready = is_laid_out and (x.shape, x.dtype) == (shape, dtype)
        return x if is_ready else _staged(plan, x, dtype, shape)

    c = c if c.shape == shapes[0] else plan.scratch(shapes[0], c.dtype)
    return c, ready(a, shapes[1]), ready(b, shapes[2])
