"""Time the less common operations, layers, losses and optimizers against PyTorch's.

A row is the forward and backward pass together, in float32 and without replay, after the first
result has been compared. The last column is our time over PyTorch's.

Usage: operations.py [--rounds N] [TEXT ...]
With TEXT, only the rows that contain it are run.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from contest import medians, require_close

import cysinga as cs
from cysinga import tensor

SHAPES = {
    "rows": (512, 768), "others": (512, 768), "points": (1000, 64), "few": (200, 16),
    "images": (16, 32, 56, 56), "grid": (16, 56, 56, 2), "theta": (16, 2, 3),
    "patches": (16, 288, 784), "volumes": (4, 16, 16, 32, 32), "filters": (16, 16, 3, 3, 3),
    "queries": (8, 8, 256, 64), "keys": (8, 2, 256, 64), "messages": (50_000, 64),
    "nodes": (5000, 64), "frames": (200, 32, 40), "square": (256, 256), "stack": (256, 16, 16),
    "tall": (1024, 128), "state": (64, 256), "tokens": (16, 64, 256),
    "photos": (16, 3, 128, 128), "flow": (16, 128, 128, 2),
}  # fmt: skip
LAYERS = {
    "lstm": ("LSTMCell", (256, 256), {}),
    "gru": ("GRUCell", (256, 256), {}),
    "norm": ("BatchNorm3d", (16,), {}),
    "reflecting": ("Conv2d", (32, 32, 3), {"padding": 1, "padding_mode": "reflect"}),
    "circular": ("Conv2d", (32, 32, 3), {"padding": 1, "padding_mode": "circular"}),
    "decoder": ("TransformerDecoderLayer", (256, 8, 1024, 0.0), {"batch_first": True}),
}
# Our expression, then PyTorch's where it differs. `F`, `L` and `xp` are each library's modules.
ROWS = [
    ("F.normalize(rows)",),
    ("F.cosine_similarity(rows, others)",),
    ("F.glu(rows)",),
    ("xp.cdist(points, points * 2)",),
    ("xp.cdist(few, few * 2, 1)",),
    ("rows.scatter(order, others, 1)", "rows.scatter(1, order, others)"),
    *[
        (f"nodes.scatter(edges[:, None], messages, 0, reduce='{how}')",
         f"nodes.scatter_reduce(0, edges[:, None].expand(-1, 64), messages, '{how}')")
        for how in ("sum", "mean", "amax")
    ],
    ("nodes.index_add(edges, messages, 0)", "nodes.index_add(0, edges, messages)"),
    ("xp.bincount(edges)",),
    ("xp.multinomial(chances, 1)",),
    ("xp.multinomial(chances, 20)",),
    ("xp.multinomial(chances, 20, True)",),
    ("rows.quantile(0.9, 1)",),
    ("rows.quantile(0.5)",),
    ("F.pixel_shuffle(images, 2)",),
    ("F.pixel_unshuffle(images, 2)",),
    ("F.unfold(images, 3, 1, 1, 2)",),
    ("F.fold(patches, 56, 3, 1, 1, 2)",),
    *[(f"F.grid_sample(images, grid, '{how}', 'zeros', False)",)
      for how in ("bilinear", "nearest", "bicubic")],
    ("F.grid_sample(photos, flow, align_corners=False)",),
    ("F.affine_grid(theta, (16, 3, 224, 224), False)",),
    ("F.interpolate(images, 112, mode='bicubic')",),
    ("F.interpolate(images, 24, mode='area')",),
    ("F.interpolate(volumes, scale_factor=2, mode='trilinear')",),
    ("F.rotary_embedding(queries)", "rotary(queries)"),
    ("F.scaled_dot_product_attention(queries, keys, keys, is_causal=True, enable_gqa=True)",),
    ("F.conv3d(volumes, filters, padding=1)",),
    ("F.conv_transpose3d(volumes, filters, stride=2)",),
    ("F.max_pool3d(volumes, 2)",),
    ("F.avg_pool3d(volumes, 2)",),
    ("F.adaptive_avg_pool3d(volumes, 1)",),
    ("norm(volumes)",),
    ("reflecting(images)",),
    ("circular(images)",),
    ("lstm(state, (state, state))",),
    ("gru(state, state)",),
    ("decoder(tokens, tokens)",),
    ("F.nll_loss(rows, labels)",),
    ("F.binary_cross_entropy(chances, targets)",),
    ("F.kl_div(rows, targets, reduction='batchmean')",),
    ("F.smooth_l1_loss(rows, others)",),
    ("F.ctc_loss(frames.log_softmax(2), spelt, [200] * 32, [30] * 32)",),
    *[(f"L.{name}({matrix})",)
      for name in ("inv", "slogdet", "cholesky") for matrix in ("definite", "definites")],
    ("L.det(stack)",),
    ("L.solve(definite, square)",),
    ("L.solve(definites, stack)",),
    ("L.solve_triangular(definite, square, upper=True)",),
    ("[abs(x) for x in L.qr(tall)]",),
    ("[abs(x) for x in L.qr(stack)]",),
    ("L.svd(tall, False)[1]",),
    ("L.svd(stack, False)[1]",),
    ("L.eigh(definite)[0]",),
    ("L.eigh(definites)[0]",),
]  # fmt: skip


def rotary(x: torch.Tensor) -> torch.Tensor:
    """As language models write it, with the angles kept from call to call."""
    first, second = x.chunk(2, -1)
    return x * COSINES + torch.cat([-second, first], -1) * SINES


ANGLES = (torch.arange(256.0)[:, None] * 1e4 ** -(torch.arange(32.0) / 32)).repeat(1, 2)
COSINES, SINES = ANGLES.cos(), ANGLES.sin()


def namespaces() -> tuple[dict[str, Any], dict[str, Any]]:
    """The same operands and layers, for each library."""
    random = np.random.default_rng(0)
    floats = {name: random.standard_normal(shape, "float32") for name, shape in SHAPES.items()}
    for name, root in (("definite", floats["square"]), ("definites", floats["stack"])):
        side = root.shape[-1]
        floats[name] = root @ root.swapaxes(-1, -2) / side + np.eye(side, dtype="float32")
    floats["grid"] /= 2
    floats["chances"] = random.uniform(0.01, 0.99, (512, 768)).astype("float32")
    fixed = {
        "targets": random.random((512, 768), "float32"),
        "order": floats["rows"].argsort(1),
        "edges": random.integers(0, 5000, 50_000),
        "labels": random.integers(0, 768, 512),
        "spelt": random.integers(1, 40, (32, 30)),
    }
    ours = {"xp": tensor, "F": cs.functional, "L": cs.linalg}
    theirs = {"xp": torch, "F": torch.nn.functional, "L": torch.linalg, "rotary": rotary}
    for name, array in (floats | fixed).items():
        ours[name] = tensor.from_numpy(array, requires_grad=name in floats)
        theirs[name] = torch.tensor(array, requires_grad=name in floats)
    for name, (kind, sizes, options) in LAYERS.items():
        theirs[name] = getattr(torch.nn, kind)(*sizes, **options)
        ours[name] = getattr(cs.layer, kind)(*sizes, **options)
        ours[name].load_state_dict(theirs[name].state_dict())
    return ours, theirs


def both_passes(expression: str, names: dict[str, Any]) -> Callable[[], Any]:
    code, ones_like = compile(expression, "row", "eval"), names["xp"].ones_like
    used = [names[name] for name in code.co_names if name in names]
    leaves = [x for x in used if getattr(x, "requires_grad", False)]
    leaves += [x for each in used if hasattr(each, "parameters") for x in each.parameters()]
    upstream: list[Any] = []

    def call() -> Any:
        for leaf in leaves:
            leaf.grad = None
        result = eval(code, names)
        result = result[-1] if isinstance(result, tuple | list) else result
        if result.requires_grad:
            upstream[:] = upstream or [ones_like(result)]
            result.backward(upstream[0])
        return result.detach()

    return call


def optimizer_steps(kind: str) -> dict[str, Callable[[], Any]]:
    """Muon on a transformer block's matrices, and 20 iterations of L-BFGS on a quadratic."""
    random, steps = np.random.default_rng(0), {}
    shapes = [(768, 256), (256, 256), (1024, 256), (256, 1024)] if kind == "Muon" else [(100, 100)]
    arrays = [random.standard_normal(shape, "float32") for shape in shapes]
    for name, make, parameter, module in (
        ("cysinga", tensor.from_numpy, cs.layer.Parameter, cs.opt),
        ("PyTorch", torch.tensor, torch.nn.Parameter, torch.optim),
    ):
        weights = [parameter(make(array)) for array in arrays]
        if kind == "Muon":
            for weight, array in zip(weights, arrays, strict=True):
                weight.grad = make(array)
            steps[name] = module.Muon(weights, lr=0.02).step
            continue

        def minimize(make: Any = make, parameter: Any = parameter, module: Any = module) -> None:
            weight, scales = parameter(make(arrays[0])), make(abs(arrays[0]) ** 2)
            optimizer = module.LBFGS([weight], line_search_fn="strong_wolfe")

            def closure() -> Any:
                optimizer.zero_grad()
                (cost := (weight * weight * scales).sum()).backward()
                return cost.detach()

            optimizer.step(closure)

        steps[name] = minimize
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = namespaces()
    print(f"{'milliseconds':86}{'cysinga':>9}{'PyTorch':>9}{'ratio':>7}")
    for row in itertools.chain(ROWS, [("Muon",), ("LBFGS",)]):
        if not any(text in row[0] for text in options.texts):
            continue
        if row[0].isidentifier():
            calls = optimizer_steps(row[0])
        else:
            calls = {"cysinga": both_passes(row[0], ours), "PyTorch": both_passes(row[-1], theirs)}
            if "multinomial" not in row[0]:
                require_close(row[0], *(np.asarray(call()) for call in calls.values()), 1e-4)
        mine, peer = medians(calls, options.rounds, block_seconds=0.05, pause=0.1).values()
        print(f"{row[0]:86}{mine * 1e3:9.2f}{peer * 1e3:9.2f}{mine / peer:7.2f}", flush=True)


if __name__ == "__main__":
    main()
