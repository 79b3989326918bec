"""Training steps on a GPU beside PyTorch, at like precision.

PyTorch has cuDNN's autotuning, its fused optimizers, and the quicker of its two layouts. Each
mode's loss and gradients are checked against PyTorch's in float64 before they are timed.
Most of a run goes to compiling and autotuning, so each stage is reported on standard error.
"""

import argparse
import copy
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gpt2
import numpy as np
import peers
import torch
from contest import medians, require_close
from nets import Work
from training import WORKS as CPU_WORKS
from training import in_float64, prepare

import cysinga as cs
from cysinga import device, loss, opt, tensor, zoo

WORKS = CPU_WORKS | {
    "resnet18": Work(zoo.resnet18, (128, 3, 224, 224)),
    "resnet50": Work(zoo.resnet50, (128, 3, 224, 224)),
    "gpt2": Work(gpt2.GPT2, (8, gpt2.POSITIONS)),
}
BETWEEN_WAITS = 0.05  # seconds
STARTED = time.perf_counter()
Step = Callable[[], Any]


class Mode(NamedTuple):
    precision: Any
    mixed_precision: str | None
    tf32: tuple[bool, bool]  # whether PyTorch may use it in products, and in convolutions
    loss_tolerance: float


MODES = {
    "highest": Mode("highest", None, (False, False), 1e-5),
    "high": Mode("high", None, (True, True), 2e-3),
    "bfloat16": Mode("high", "bfloat16", (True, True), 2e-2),
}
TORCH_DEFAULT = False, True


def report(stage: str) -> None:
    print(f"{time.perf_counter() - STARTED:4.0f} s: {stage}", file=sys.stderr, flush=True)


def allow_tf32(flags: tuple[bool, bool]) -> None:
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = flags


def graphed(step: Step) -> Step:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # the step keeps the graph's tensors alive


def seconds_per_step(step: Step) -> float:
    def run(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()  # which waits for every stream
        return time.perf_counter() - started

    run(3)
    count = math.ceil(BETWEEN_WAITS / run(1))
    return medians({"": lambda: run(count)}, rounds=1, block_seconds=0.25, pause=0)[""] / count


def prepare_work(name: str) -> tuple[cs.Model, np.ndarray, np.ndarray]:
    if name != "gpt2":
        net, x, y = prepare(WORKS[name])
        for part in net.named_parameters():
            # As recipes do. Without it, a random ResNet-50 turns any rounding into chaos.
            if part[0].endswith("bn3.weight"):
                part[1].set_value(0.1)
        return net, x, y
    cs.seed(0)
    ids = gpt2.WORDS ** np.random.default_rng(0).random((2, *WORKS[name].shape))
    x, y = ids.astype(np.int64) - 1
    return gpt2.GPT2().compile(opt.AdamW(lr=1e-4), loss.SoftmaxCrossEntropy()), x, y


def gradient_of(module: Any) -> dict[str, torch.Tensor]:
    return {name: torch.from_dlpack(p.grad).double() for name, p in module.named_parameters()}


def error_in(gradient: dict[str, torch.Tensor], exact: dict[str, torch.Tensor]) -> float:
    squares = sum(((gradient[name] - value) ** 2).sum() for name, value in exact.items())
    return math.sqrt(squares / sum((value**2).sum() for value in exact.values()))


def our_step(net: cs.Model, x: np.ndarray, y: np.ndarray, mode: Mode) -> tuple[cs.Model, Step]:
    gpu, own = device.create_cuda_gpu(), copy.deepcopy(net)
    cs.set_matmul_precision(mode.precision)
    own.compile(own.optimizer, loss.SoftmaxCrossEntropy(), mixed_precision=mode.mixed_precision)
    own.to_device(gpu)
    batch = tensor.from_numpy(x, gpu), tensor.from_numpy(y, gpu)
    return own, lambda: own.train_on_batch(*batch)[0]


def time_work(name: str, modes: list[str], compiled: bool) -> None:
    report(f"building {name}")
    net, x, y = prepare_work(name)
    report("PyTorch in float64")
    module = peers.to_torch(net).cuda()
    reference = copy.deepcopy(module).double()
    torch.backends.cudnn.benchmark = False
    expected = peers.torch_step(net, reference, in_float64(x), y, "eager")().item()
    exact = gradient_of(reference)
    torch.backends.cudnn.benchmark = True
    del reference

    def peer(tf32: tuple[bool, bool], options: str) -> tuple[float, float, Callable[[], Step]]:
        """In its quicker layout: the seconds, the gradient's error, and a maker of such steps."""
        allow_tf32(tf32)
        found = []
        for layout in ("eager", "channels-last") if x.ndim == 4 else ("eager",):
            own, how = copy.deepcopy(module), f"{layout} {options}"
            report(f"PyTorch, {how}")
            step = peers.torch_step(net, own, x, y, how)
            step()
            error = error_in(gradient_of(own), exact)
            found.append((seconds_per_step(step), error, how))
        seconds, error, how = min(found)
        return seconds, error, lambda: peers.torch_step(net, copy.deepcopy(module), x, y, how)

    for title in modes:
        mode = MODES[title]
        torch.cuda.empty_cache()
        report(f"cysinga, {title}")
        own, step = our_step(net, x, y, mode)
        require_close(f"the loss in {title}", step().item(), expected, mode.loss_tolerance)
        error, ours = error_in(gradient_of(own), exact), seconds_per_step(step)
        del own, step
        device.create_cuda_gpu().empty_cache()

        eager, their_error, make_step = peer(mode.tf32, mode.mixed_precision or "")
        if not error < max(3 * their_error, 2e-2):
            raise SystemExit(f"the gradient is off by {error:.2g}, PyTorch's by {their_error:.2g}")
        times = [eager, seconds_per_step(graphed(make_step()))]
        if compiled:
            times.append(peer(mode.tf32, f"compiled {mode.mixed_precision}")[0])
        cells = [name, title, f"{ours * 1e3:.3g}"]
        cells += [f"{seconds * 1e3:.3g} ({seconds / ours:.2f}x)" for seconds in times]
        print(f"| {' | '.join(cells)} | {error:.1e} | {their_error:.1e} |", flush=True)
    print(f"| {name} | PyTorch's default | | {peer(TORCH_DEFAULT, '')[0] * 1e3:.3g} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["alexnet", "resnet50", "gpt2"]
    parser.add_argument("works", nargs="*", default=usual, help=", ".join(WORKS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    options = parser.parse_args()
    peer_titles = ["PyTorch eager", "With CUDA graphs", *["Compiled"] * options.compile]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(f"| Work | Mode | ms | {' | '.join(peer_titles)} | Gradient's error | PyTorch's |")
    print(f"|---|---|{'--:|' * (3 + len(peer_titles))}")
    for name in options.works:
        time_work(name, options.modes, options.compile)


if __name__ == "__main__":
    main()
