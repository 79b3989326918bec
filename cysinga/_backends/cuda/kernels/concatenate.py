"""Joining tensors."""

import itertools

import numpy as np

from cysinga._backends.cuda.kernels.elementwise import copy
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import as_bits, dtype_code, strided_index
from cysinga._core import compute_dtype

MOST_PARTS = 11
LARGE_PART = 1 << 18  # elements that are worth a launch of their own


@planner("concatenate", signature="*")
def _concatenate(plan: Plan, out: View, *parts: View) -> None:
    (axis,), missing = plan.ints, MOST_PARTS - len(parts)
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    if out.size >= LARGE_PART * len(parts):
        for part, start in zip(parts, starts, strict=True):
            if part.size:
                copy(plan, out.shifted(start * out.strides[axis])._replace(shape=part.shape), part)
        return
    out, *joined = as_bits(out, *parts)
    dtype = out.dtype if out.dtype == np.uint16 else compute_dtype(out.dtype)
    position = [int(each == axis) for each in range(len(out.shape))]
    strides = [out, position, *(part.strides for part in parts)]
    described = {
        "out_dtype": dtype_code(out),
        "dtype": list(map(dtype_code, joined)),
        "end": starts[1:] + [length] * (1 + missing),
    }
    plan.launch_each(
        source("concatenate", T=dtype, OPERANDS=2 + MOST_PARTS)["concatenate"],
        out.size,
        strided_index(out.shape, strides),
        described,
        out,
        *(x.shifted(-start * x.strides[axis]) for x, start in zip(joined, starts, strict=True)),
        *[None] * missing,
    )
