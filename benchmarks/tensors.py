"""Time tensor operations against NumPy, PyTorch and SciPy's BLAS.

The libraries take turns, a block of calls at a time, and each figure is the median of its blocks.
The last column is our time over that of the quickest of the others.

Usage: tensors.py [--threads N] [--rounds N] [--dtype NAME] [--side N] [TEXT ...]
With TEXT, only the rows that contain it are run.
"""

import argparse
import contextlib
import statistics
import time
import timeit
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special

import cysinga as cs
from cysinga import tensor

try:
    import torch
except ImportError:
    torch = None

BLOCK_SECONDS = 0.01
IDLE_SECONDS = 0.15  # OpenBLAS's and OpenMP's idle workers spin for about this long

# Our expression, then NumPy's and PyTorch's where they differ. `xp` is each library's module.
ROWS = {
    "16 elements": [
        ("s + t",),
        ("s * 2.0",),
        ("xp.exp(s)",),
        ("s.sum()",),
        ("s[1:3]",),
        ("s.reshape(2, 8)",),
        ("s.T",),
    ],
    "elementwise": [
        ("a + b",),
        ("a * 2.0",),
        ("a + row",),
        ("a * column",),
        ("a + b.T",),
        ("a > b",),
        ("xp.maximum(a, b)",),
        ("xp.where(mask, a, b)",),
        ("xp.sqrt(positive)",),
        ("xp.exp(a)",),
        ("xp.log(positive)",),
        ("xp.tanh(a)",),
        ("xp.sin(a)",),
        ("xp.sigmoid(a)", "scipy.special.expit(a)"),
        ("xp.erf(a)", "scipy.special.erf(a)"),
    ],
    "reductions": [
        ("a.sum()",),
        ("a.sum(0)",),
        ("a.sum(1)",),
        ("narrow.sum(0)",),
        ("narrow.sum(1)",),
        ("images.mean((0, 2, 3))",),
        ("a.max()",),
        ("a.max(0)", "a.max(0)", "a.amax(0)"),
        ("a.max(1)", "a.max(1)", "a.amax(1)"),
        ("a.argmax()",),
        ("a.argmax(0)",),
        ("a.argmax(1)",),
        ("narrow.argmax(1)",),
        ("a.var()",),
        ("a.var(0)",),
        ("a.var(1)",),
        ("mask.sum()",),
        ("mask.any(0)",),
        ("a.logsumexp(1)", "scipy.special.logsumexp(a, 1)"),
        ("a.cumsum(1)",),
    ],
    "softmax": [
        ("a.softmax(1)", "scipy.special.softmax(a, 1)"),
        ("a.softmax(0)", "scipy.special.softmax(a, 0)"),
        ("narrow.softmax(1)", "scipy.special.softmax(narrow, 1)"),
        ("a.log_softmax(1)", "scipy.special.log_softmax(a, 1)"),
    ],
    "copies": [
        ("a.T.contiguous()", "a.T.copy()"),
        ("narrow.T.contiguous()", "narrow.T.copy()"),
        (
            "images.transpose(0, 2, 3, 1).contiguous()",
            "images.transpose(0, 2, 3, 1).copy()",
            "images.permute(0, 2, 3, 1).contiguous()",
        ),
        ("xp.concatenate([a, b], 1)",),
        ("xp.concatenate([narrow, narrow], 1)",),
        ("a[order]",),
    ],
    # BLAS is column-major, so it is given the transposes, which need no copy.
    "matmul, with SciPy's BLAS in NumPy's column": [
        ("m @ n", "gemm(1, n.T, m.T)"),
        ("m @ n.T", "gemm(1, n.T, m.T, trans_a=1)"),
        ("a @ row", "gemv(1, a.T, row, trans=1)"),
    ],
}


def namespaces(dtype: str, side: int) -> list[dict[str, Any]]:
    """The same operands, for each library."""
    random = np.random.default_rng(0)
    shapes = {
        "s": (4, 4), "t": (4, 4), "a": (side, side), "b": (side, side), "row": (side,),
        "column": (side, 1), "narrow": (side * side // 10, 10), "m": (1000, 1000),
        "n": (1000, 1000), "images": (max(1, side * side // 2**16), 64, 32, 32),
    }  # fmt: skip
    arrays = {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    arrays.update(positive=abs(arrays["a"]) + 1, mask=arrays["b"] > 0)
    arrays.update(order=random.permutation(side))
    gemm, gemv = scipy.linalg.get_blas_funcs(("gemm", "gemv"), (arrays["m"],))
    found = [
        {"xp": tensor, **{name: tensor.from_numpy(x) for name, x in arrays.items()}},
        {"xp": np, "scipy": scipy, "gemm": gemm, "gemv": gemv, **arrays},
    ]
    if torch is not None:
        found.append({"xp": torch, **{name: torch.tensor(x) for name, x in arrays.items()}})
    return found


def block_time(timer: timeit.Timer) -> float:
    """Seconds a call, over a block that follows at least one call to warm up."""
    calls = 1
    while (seconds := timer.timeit(calls)) < BLOCK_SECONDS / 4:
        calls *= 4
    calls = max(1, round(calls * BLOCK_SECONDS / seconds))
    return timer.timeit(calls) / calls


def measure(
    rows: list[tuple[str, ...]], libraries: list[dict[str, Any]], rounds: int
) -> list[list[float]]:
    times: list[list[list[float]]] = [[[] for _ in libraries] for _ in rows]
    for _ in range(rounds):
        for place, names in enumerate(libraries):
            time.sleep(IDLE_SECONDS)
            for row, found in zip(rows, times, strict=True):
                expression = row[place] if place < len(row) else row[0]
                found[place].append(block_time(timeit.Timer(expression, globals=names)))
    return [[statistics.median(blocks) for blocks in found] for found in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*")
    parser.add_argument("--threads", type=int, help="for cysinga and PyTorch; BLAS keeps its own")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--side", type=int, default=2000, help="of the large matrices")
    options = parser.parse_args()
    threads = options.threads or cs.get_num_threads()
    cs.set_num_threads(threads)
    with contextlib.suppress(AttributeError):
        torch.set_num_threads(threads)
    libraries = namespaces(options.dtype, options.side)

    print(f"{options.dtype}, {options.side} x {options.side}, {threads} threads, microseconds")
    for title, rows in ROWS.items():
        rows = [row for row in rows if any(t in title + row[0] for t in options.texts or [""])]
        if not rows:
            continue
        names = ["cysinga", "NumPy", "PyTorch"][: len(libraries)]
        print(f"\n{title:44}" + "".join(f"{name:>11}" for name in [*names, "ratio"]))
        for row, times in zip(rows, measure(rows, libraries, options.rounds), strict=True):
            cells = "".join(
                f"{seconds * 1e6:11.{2 if seconds < 1e-4 else 0}f}" for seconds in times
            )
            print(f"{row[0]:44}{cells}{times[0] / min(times[1:]):11.2f}", flush=True)


if __name__ == "__main__":
    main()
