"""The matrix products of published nets beside MKL and OpenBLAS, in GFLOP/s on all cores.

A dense layer or 1 x 1 convolution makes three: its output, and the gradients of its input and of
its weight. Each has its operands transposed in another way.
"""

import argparse
import functools
from collections.abc import Callable

import numpy as np
import torch
from contest import AtPrecision, medians, require_close

import cysinga as cs
from cysinga import tensor

# Rows (pixels or tokens), inputs and outputs.
LAYERS = {
    "ResNet-50, stage 1": (25088, 64, 256),
    "ResNet-50, stage 3": (1568, 1024, 256),
    "ResNet-50, stage 4": (392, 512, 2048),
    "MobileNetV2": (25600, 24, 144),
    "ConvNeXt-T, stage 1": (12544, 384, 96),
    "ConvNeXt-T, stage 4": (196, 768, 3072),
    "ViT-S": (788, 384, 1536),
    "MiniLM": (1024, 384, 384),
    "DistilBERT": (1024, 3072, 768),
}
TOLERANCES = {"highest": 1e-5, "high": 5e-4}


def calls_for(a: np.ndarray, b: np.ndarray) -> dict[str, Callable[[], object]]:
    """The peers get an output to write into, so that they are not timed on allocating it."""
    out = np.empty((len(a), b.shape[1]), a.dtype)
    theirs = [torch.from_numpy(x) for x in (a, b, out)]
    ours = functools.partial(tensor.matmul, *map(tensor.from_dlpack, (a, b)))
    calls = {precision: AtPrecision(precision, ours) for precision in TOLERANCES}
    for precision, tolerance in TOLERANCES.items():
        require_close(f"the product in {precision}", calls[precision](), a @ b, tolerance)
    return calls | {
        "MKL": lambda: torch.mm(*theirs[:2], out=theirs[2]),
        "OpenBLAS": lambda: np.matmul(a, b, out=out),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(cs.get_num_threads())
    print("| Layer | Product | MKL | OpenBLAS | `highest` | `high` |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (rows, inputs, outputs) in LAYERS.items():
        shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
        x, w, dy = (torch.randn(shape).numpy() for shape in shapes)
        for title, pair in {"x @ w.T": (x, w.T), "dy @ w": (dy, w), "dy.T @ x": (dy.T, x)}.items():
            times = medians(calls_for(*pair), rounds, block_seconds=0.15)
            peers = [times.pop("MKL"), times.pop("OpenBLAS")]
            cells = [f"{2e-9 * rows * inputs * outputs / seconds:.0f}" for seconds in peers]
            cells += [f"{min(peers) / seconds:.2f}x" for seconds in times.values()]
            print(f"| {name} | `{title}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
