"""Joining tensors."""

import itertools

from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import dtype_code, strided_index
from cysinga._core import compute_dtype

MOST_PARTS = 11


@planner("concatenate", signature="*")
def _concatenate(plan: Plan, out: View, *parts: View) -> None:
    (axis,), missing = plan.ints, MOST_PARTS - len(parts)
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    position = [int(each == axis) for each in range(len(out.shape))]
    strides = [out, position, *(part.strides for part in parts)]
    described = {
        "out_dtype": dtype_code(out),
        "dtype": list(map(dtype_code, parts)),
        "end": starts[1:] + [length] * (1 + missing),
    }
    plan.launch_each(
        source("concatenate", T=compute_dtype(out.dtype), OPERANDS=2 + MOST_PARTS)["concatenate"],
        out.size,
        strided_index(out.shape, strides),
        described,
        out,
        *(x.shifted(-start * x.strides[axis]) for x, start in zip(parts, starts, strict=True)),
        *[None] * missing,
    )
