"""Unchanged PyTorch training scripts, with ``torch.compile(model, backend="cysinga")``.

A step is in training mode, with dropout, and ends with PyTorch's fused AdamW. The peer is eager
PyTorch, at the quicker of its two layouts. The loss and gradients are first checked against it.
"""

import argparse
import copy
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import published_nets as nets
import torch
from contest import medians, require_close
from published import LR, TOLERANCES, resident
from torch import nn

import cysinga as cs
from cysinga._torch import sharing


def vgg() -> nn.Module:
    layers, before = [], 3
    for width in (64, 128, 256):
        for _ in range(2):
            convolution = nn.Conv2d(before, width, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            before = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, nets.CLASSES))


NETS = {name: net for name, net in nets.NETS.items() if name != "distilbert"}
NETS["vgg"] = nets.Net("VGG style", vgg, (64, 3, 32, 32))


def module_for(name: str) -> nn.Module:
    return vgg() if name == "vgg" else nets.module_for(NETS[name])


def step_for(name: str, module: nn.Module, side: str) -> Callable[[], Any]:
    """A side is "eager", "channels-last", "inductor", or one of our precisions."""
    inputs, y = nets.batch_for(NETS[name])
    labels, *x = map(torch.from_numpy, (y, *inputs))
    if side in ("channels-last", "inductor") and x[0].ndim == 4:
        module.to(memory_format=torch.channels_last)
        x = [x[0].contiguous(memory_format=torch.channels_last)]
    optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)
    backend = "cysinga" if side in TOLERANCES else side
    forward = module if side in eager_sides(name) else torch.compile(module, backend=backend)

    def step() -> float:
        torch.set_float32_matmul_precision(side if side in TOLERANCES else "highest")
        optimizer.zero_grad()
        cost = nn.functional.cross_entropy(forward(*x), labels)
        cost.backward()
        optimizer.step()
        return cost.item()

    return step


def eager_sides(name: str) -> list[str]:
    return ["eager", "channels-last"] if len(NETS[name].shape) == 4 else ["eager"]


def check(name: str, module: nn.Module) -> None:
    """Without dropout, whose masks differ."""

    def results(side: str) -> tuple[float, np.ndarray]:
        own = nets.use_batch_statistics(copy.deepcopy(module).eval())
        cost = step_for(name, own, side)()
        return cost, np.concatenate([each.grad.numpy().ravel() for each in own.parameters()])

    expected = results("eager")
    for side, tolerances in TOLERANCES.items():
        pairs = zip(("loss", "gradient"), results(side), expected, tolerances, strict=True)
        for what, *compared in pairs:
            require_close(f"the {what} in {side}", *compared)


def alone(name: str, side: str) -> None:
    """Print the seconds of the first step, and the peak memory beyond that of the imports."""
    make = NETS[name].make
    with torch.device("meta"):
        torch.optim.AdamW(make().parameters())  # which imports the rest
    before = resident("VmRSS")
    module = make() if name == "vgg" else nets.Logits(make())
    start, step = time.perf_counter(), step_for(name, module.train(), side)
    step()
    seconds = time.perf_counter() - start
    for _ in range(4):
        step()
    print(seconds, resident("VmHWM") - before)


def measured_alone(name: str, side: str) -> list[float]:
    command = [sys.executable, __file__, name, "--alone", side]
    return list(map(float, subprocess.check_output(command).split()))


def compare(name: str, options: Any) -> None:
    torch.compiler.reset()
    module, peers = module_for(name), eager_sides(name)
    if not options.quick:
        check(name, module)
    sides = [*TOLERANCES, *["inductor"] * options.inductor]
    calls = {side: step_for(name, copy.deepcopy(module).train(), side) for side in peers + sides}
    times = medians(calls, options.rounds)
    best = min(map(times.__getitem__, peers))
    cells = [NETS[name].title, f"{best * 1e3:.0f}", *(f"{best / times[it]:.2f}x" for it in sides)]
    if not options.quick:
        first, memory = measured_alone(name, "highest")
        least = min(measured_alone(name, side)[1] for side in peers)
        cells += [f"{first:.1f}", f"{memory / least:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    if options.profile:
        with cs.profile() as profile:
            calls["highest"]()
        print(profile.table("operation"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", help=f"by default all: {', '.join(NETS)}")
    parser.add_argument("--inductor", action="store_true", help="time PyTorch's compiler too")
    parser.add_argument("--quick", action="store_true", help="only the steps' times")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    parser.add_argument("--two-pools", action="store_true", help="keep our own threads")
    options = parser.parse_args()
    if options.two_pools:
        sharing._OPENMP = 0, 0
    if options.alone:
        alone(options.nets[0], options.alone)
        return
    columns = ["Eager ms", "`highest`", "`high`", *["Inductor"] * options.inductor]
    columns += [] if options.quick else ["First step, s", "Memory"]
    print(f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print(f"| Net | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in options.nets or NETS:
        compare(name, options)


if __name__ == "__main__":
    main()
