"""Counting, running totals, and the positions of true elements."""

import math

import numpy as np

from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import source
from cysinga._backends.cuda.strided_index import dtype_code, widest

INT64 = np.dtype("int64")
SHORTEST_CHUNK = 64
ENOUGH_LINES = 1 << 15


@planner("scan", signature="*")
def _scan(plan: Plan, out: View, x: View) -> None:
    """The int, which `nonzero` does without, says whether to multiply."""
    (outer, length, inner), dtype = out.shape, widest(out.dtype)
    lines = outer * inner
    chunk_length = length if lines >= ENOUGH_LINES else max(math.isqrt(length), SHORTEST_CHUNK)
    chunks = ceil_div(length, chunk_length)
    scan = {
        "out_dtype": dtype_code(out),
        "dtype": dtype_code(x),
        "is_product": any(plan.ints),
        "outer": outer,
        "length": length,
        "inner": inner,
        "chunks": chunks,
        "chunk_length": chunk_length,
        "out_stride": out.strides,
        "stride": x.strides,
    }
    kernel, totals = source("scans", T=dtype)["scan_chunks"], None
    if chunks > 1:
        totals = plan.scratch(lines * chunks, dtype)
        plan.launch_each(kernel, lines * chunks, scan, None, totals, x)
    plan.launch_each(kernel, lines * chunks, scan, out, totals, x)


@planner("nonzero", signature="lb")
def _nonzero(plan: Plan, positions: View, mask: View) -> None:
    counts = plan.scratch((1, mask.size, 1), INT64)
    _scan(plan, counts, mask._replace(strides=(0, 1, 0)))
    kernel = source("scans", T=INT64)["place_nonzero"]
    plan.launch_each(kernel, mask.size, mask.size, positions.size, positions, counts)


@planner("iota", signature="l")
def _iota(plan: Plan, out: View) -> None:
    plan.launch_each(source("scans", T=INT64)["iota"], out.size, out.size, out)
