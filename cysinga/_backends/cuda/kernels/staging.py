"""Laying an operand out in scratch memory, where it is not as a kernel needs it."""

import math
from collections.abc import Sequence

import numpy as np

from cysinga._backends.cuda.kernels.elementwise import copy
from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.launcher import HALVES, Plan, View, ceil_div
from cysinga._backends.cuda.source import DType

WORTH_ROUNDING = 1024  # uses of an element that pay for a copy in bfloat16


def round_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def is_in_runs(x: View, axis: int) -> bool:
    """Whether `axis` is the contiguous one, and each of its lines is whole runs of 16 bytes."""
    wide, pairs = run_length(x.dtype), enumerate(zip(x.shape, x.strides, strict=True))
    others = (stride for other, (n, stride) in pairs if other != axis % len(x.shape) and n > 1)
    is_whole = x.shape[axis] % wide == 0 and not any(stride % wide for stride in others)
    return x.is_aligned and x.strides[axis] == 1 and is_whole


def staged(
    plan: Plan, x: View, dtype: DType, shape: Sequence[int] = (), order: Sequence[int] = ()
) -> View:
    """A dense copy, with zeros up to `shape`. `order` has the axes from slowest to quickest."""
    shape, order = tuple(shape or x.shape), order or range(len(x.shape))
    strides = [math.prod(shape[a] for a in order[order.index(n) + 1 :]) for n in range(len(shape))]
    result = plan.scratch(shape, dtype)._replace(strides=tuple(strides))
    if result.size >= 1.25 * x.size:
        copy(plan, result, 0)
    else:
        for axis, (length, padded) in enumerate(zip(x.shape, shape, strict=True)):
            if length < padded:
                margin = result._replace(shape=(*shape[:axis], padded - length, *shape[axis + 1 :]))
                copy(plan, margin.shifted(length * strides[axis]), 0)
    copy(plan, result._replace(shape=x.shape), x)
    return result


def tensor_core_operand(plan: Plan, dtype: DType, uses: int) -> DType | None:
    """What tensor cores would multiply, if they may. Each element takes part in `uses` products."""
    precision = plan.options.precision
    if not plan.options.has_tensor_cores:
        return None
    if dtype != np.float32 or precision == "highest":
        return dtype if dtype in HALVES else None
    return np.dtype("bfloat16") if precision == "medium" and uses >= WORTH_ROUNDING else dtype
