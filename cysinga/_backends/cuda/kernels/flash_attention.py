"""Attention on tensor cores, with heads of up to `LONGEST_HEAD`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.staging import is_in_runs, round_up, staged
from cysinga._backends.cuda.launcher import Plan, View, ceil_div
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import divisor, strided_index

HEADS = 32, 64, 128
LONGEST_HEAD, LONGEST_SEQUENCE = HEADS[-1], 1 << 30
SOFTMAX_BYTES = 16


class Shape(NamedTuple):
    threads: int
    span: int
    resident: int


def shape_for(row_bytes: int, *, splits: bool) -> Shape:
    """Each fits the 99 KB of shared memory that any GPU with tensor cores has."""
    span = (4096 if splits else 8192) // row_bytes
    return Shape(128 if row_bytes <= 256 else 64, min(max(span, 16), 64), 2)


def suits(plan: Plan, query: View, value: View) -> bool:
    (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
    is_in_range = max(depth, width) <= LONGEST_HEAD and max(queries, keys) <= LONGEST_SEQUENCE
    return plan.options.has_tensor_cores and query.dtype != np.float64 and is_in_range


def attend(plan: Plan, y: View, *inputs: Any) -> None:
    operands = [*(_in_runs(plan, x) for x in inputs[:3]), *inputs[3:]]
    _launch(plan, "attend", [*operands, None, y, None, None], *operands, y)


def differentiate(plan: Plan, dquery: View, dkey: View, dvalue: View, *inputs: Any) -> None:
    operands = [x if n in (3, 4) else _in_runs(plan, x) for n, x in enumerate(inputs)]
    softmaxes = plan.scratch((*dquery.shape[:-1], SOFTMAX_BYTES // 4), "float32")
    roles = [*operands, dquery, dkey, dvalue]
    _launch(plan, "query_gradient", roles, *operands, dquery, softmaxes)
    _launch(plan, "key_gradients", roles, *operands, dkey, dvalue, softmaxes)


def _in_runs(plan: Plan, x: View) -> View:
    shape = *x.shape[:-1], round_up(x.shape[-1], run_length(x.dtype))
    return x if is_in_runs(x, -1) else staged(plan, x, x.dtype, shape)


def _launch(plan: Plan, name: str, roles: Sequence[Any], *pointers: View | None) -> None:
    """`roles` are the operands in the order of the kernels' enum."""
    (query, key, value, mask, generator), (scale, dropout) = roles[:5], plan.reals
    scores = *query.shape[:-1], key.shape[-2]
    strides = tuple(math.prod(scores[axis + 1 :]) for axis in range(len(scores)))
    roles = [
        *roles[:4],
        generator and generator._replace(shape=scores, strides=strides),
        *roles[5:],
    ]
    dtype, batch_shape = query.dtype, query.shape[:-2]
    head = next(n for n in HEADS if n >= max(query.shape[-1], value.shape[-1]))
    splits = dtype == np.float32 and plan.options.precision == "highest"
    threads, span, resident = shape_for(row_bytes := head * dtype.itemsize, splits=splits)
    code = source(
        "flash_attention",
        T=dtype,
        Operand=dtype,
        SPLITS=splits,
        HEAD=head,
        THREADS=threads,
        SPAN=span,
        RESIDENT=resident,
        HAS_MASK=mask is not None,
        HAS_NOISE=generator is not None,
    )
    batch = strided_index(
        batch_shape, [x and x.strides[:-2] for x in roles], range(len(batch_shape))
    )
    job = {
        "heads": divisor(batch["size"]),
        "queries": query.shape[-2],
        "keys": key.shape[-2],
        "length": [x.shape[-1] if x else 0 for x in roles],
        "row_stride": [x.strides[-2] if x else 0 for x in roles],
        "causal": plan.ints[0],
        "in_pairs": all(x.shape[-1] % 2 == 0 for x in roles[6:] if x),  # they are dense
        "scale": scale,
        "dropout": dropout,
        "gain": 1 / (1 - dropout) if dropout < 1 else 0,
    }
    own = threads // 2
    blocks = batch["size"] * ceil_div(job["keys" if name == "key_gradients" else "queries"], own)
    shared = own * row_bytes * (1 if name == "attend" else 2) + 2 * span * (
        2 * row_bytes + SOFTMAX_BYTES
    )
    plan.launch(code[name], blocks, job, batch, *pointers, shared=shared)
