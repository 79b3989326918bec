"""Check a GPU and its install: train small nets on it at each precision, beside the CPU."""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cysinga import __version__, layer, loss, opt, tensor
from cysinga._backends.settings import Precision, set_matmul_precision
from cysinga._cli import console, options
from cysinga._model.feedforward import FeedForwardNet
from cysinga._ops.random import seed
from cysinga.device import Device, get_default_device

SUMMARY = "check a GPU against the CPU"
BATCH, CLASSES, STEPS = 8, 10, 3  # the last step is a CUDA graph


class Mode(NamedTuple):
    precision: Precision
    mixed_precision: str | None
    tolerance: float  # of the gradient's error, relative to its norm


MODES = {
    "highest": Mode("highest", None, 2e-5),
    "high": Mode("high", None, 4e-3),
    "bfloat16": Mode("highest", "bfloat16", 4e-2),
    "float16": Mode("highest", "float16", 5e-3),
}


# They are smooth, since a rounding that tips a ReLU or a maximum would hide a small fault.
def _convnet() -> tuple[list[layer.Layer], Any]:
    layers: list[layer.Layer] = []
    for filters, stride, groups in ((16, 1, 1), (16, 1, 16), (72, 2, 1)):
        convolution = layer.Conv2d(filters, 3, stride=stride, padding=1, groups=groups, bias=False)
        layers += [convolution, layer.BatchNorm2d(), layer.GELU()]
    return [*layers, layer.AvgPool2d(2)], tensor.randn((BATCH, 3, 12, 12))


def _transformer() -> tuple[list[layer.Layer], Any]:
    block = layer.TransformerEncoderLayer(64, 2, 512, 0.0, "gelu", batch_first=True)
    return [layer.Embedding(100, 64), block], tensor.randint(0, 100, (BATCH, 70))


def _lstm() -> tuple[list[layer.Layer], Any]:
    return [layer.LSTM(24, batch_first=True, returns="last")], tensor.randn((BATCH, 6, 10))


NETS: dict[str, Callable[[], tuple[list[layer.Layer], Any]]] = {
    "convnet": _convnet,
    "transformer": _transformer,
    "lstm": _lstm,
}


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    parser.add_argument(
        "--device", type=options.device_name, default="cuda", metavar="D", help="(default: cuda)"
    )
    parser.set_defaults(precision=None)


def run(given: argparse.Namespace) -> None:
    started, device = time.perf_counter(), options.open_device(given)
    console.table([("cysinga", __version__), ("device", device.name), *device._facts().items()])
    console.say("")
    rows = [*_results(device)]
    console.table([("net", "mode", "error", "allowed", "result"), *rows])
    if failed := sum(row[-1] != "ok" for row in rows):
        raise RuntimeError(f"{failed} of the {len(rows)} checks failed on {device.name}")
    console.say(f"\nall {len(rows)} checks passed, in {time.perf_counter() - started:.0f} s")


def _results(device: Device) -> Iterator[tuple[str, ...]]:
    for name, make in NETS.items():
        seed(0)
        layers, x = make()
        net = FeedForwardNet([*layers, layer.Flatten(), layer.Linear(CLASSES)])
        net.build(x.shape, x.dtype)
        expected = _gradient(net, x, get_default_device(), MODES["highest"], use_graph=False)
        for title, mode in MODES.items():
            eager, replayed = (_gradient(net, x, device, mode, use_graph=n) for n in (False, True))
            error = np.linalg.norm(eager - expected) / np.linalg.norm(expected)
            result = "ok" if np.array_equal(eager, replayed) else "REPLAY DIFFERS"
            result = result if error <= mode.tolerance else "WRONG"
            yield name, title, f"{error:.1e}", f"{mode.tolerance:.0e}", result


def _gradient(net: FeedForwardNet, x: Any, device: Device, mode: Mode, *, use_graph: bool) -> Any:
    """That of the last step, as one vector."""
    set_matmul_precision(mode.precision)
    own = copy.deepcopy(net).to_device(device)
    own.compile(opt.SGD(lr=1e-3), loss.SoftmaxCrossEntropy(), mixed_precision=mode.mixed_precision)
    own.use_graph = use_graph
    for _ in range(STEPS):
        own.train_on_batch(x, np.arange(BATCH))
    gradients = [p.grad for p in own.parameters() if p.grad is not None]
    return np.concatenate([tensor.to_numpy(gradient).ravel() for gradient in gradients])
