"""Whole training and inference steps beside PyTorch and ONNX Runtime: float32, all cores.

Each net's numbers are checked against the peer's before it is timed.
"""

import argparse
import resource
import subprocess
import sys
from collections.abc import Callable

import numpy as np
from contest import medians, require_close
from nets import MAIN, OTHERS, RECIPE, Work
from scipy.linalg.blas import sgemm

import cysinga as cs
from cysinga import loss, opt, tensor

PEAK_SIDE = 1536  # BLAS multiplying matrices this large stands for the machine's peak
WORKS = MAIN | OTHERS
Calls = dict[str, Callable[[], object]]


def prepare(work: Work) -> tuple[cs.FeedForwardNet, np.ndarray, np.ndarray]:
    cs.seed(0)
    random = np.random.default_rng(0)
    if work.vocabulary:  # as in real text, a few words make up most of it
        x = (work.vocabulary ** random.random(work.shape)).astype(np.int64) - 1
    else:
        x = work.spread * random.standard_normal(work.shape, dtype=np.float32)
    net = work.make().build((1, *work.shape[1:]), x.dtype)
    net.compile(opt.Adam() if work.adam else opt.SGD(**RECIPE), loss.SoftmaxCrossEntropy())
    pixels = work.shape[2:] if work.labels_pixels else ()
    return net, x, random.integers(len(net.parameters()[-1]), size=(len(x), *pixels))


def in_float64(x: np.ndarray) -> np.ndarray:
    return x.astype("float64") if x.dtype.kind == "f" else x


def our_step(net: cs.FeedForwardNet, x: np.ndarray, y: np.ndarray) -> Callable[[], object]:
    batch = tensor.from_numpy(x), tensor.from_numpy(y)
    return lambda: net.train_on_batch(*batch)


def training_calls(work: Work, compiled: bool) -> Calls:
    import peers

    net, x, y = prepare(work)
    calls = {"cysinga": our_step(net, x, y), **peers.torch_steps(net, x, y, compiled)}
    module = peers.to_torch(net).double()
    expected = peers.torch_step(net, module, in_float64(x), y, "eager")()
    require_close("the loss", net.train_on_batch(x, y)[0].item(), expected.item(), 1e-5)
    for name, parameter in net.named_parameters():
        # In a deep net, a ReLU or a maximum that rounding tips the other way moves the gradient.
        theirs = module.get_parameter(name)
        require_close(f"the gradient of {name}", parameter.grad, theirs.grad.numpy(), 2e-2)
        require_close(f"the new {name}", parameter, theirs.detach().numpy(), 2e-2)
    return calls


def inference_calls(work: Work) -> Calls:
    import peers

    net, x, y = prepare(work)
    net.train_on_batch(np.concatenate([x, -x]), np.tile(y, 2))  # statistics that are not 0 and 1
    calls = {"cysinga": lambda: net.predict(x), "ONNX Runtime": peers.onnx_runtime_call(net, x)}
    require_close("the output", *(call() for call in calls.values()), 1e-4)
    return calls


def gigaflops_in(call: Callable[[], object]) -> float:
    with cs.profile() as profile:
        call()
    return sum(row["flops"] for row in profile.rows()) / 1e9


def time_works(names: list[str], compiled: bool) -> None:
    import torch

    torch.set_num_threads(cs.get_num_threads())
    square = np.ones((PEAK_SIDE, PEAK_SIDE), np.float32, order="F")
    print(f"{cs.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print("| Work | ms | GFLOP/s | Of peak | Quickest peer | Its ms | Ratio |")
    print("|---|--:|--:|--:|---|--:|--:|")
    for name in names:
        work = WORKS[name]
        calls = training_calls(work, compiled) if work.trains else inference_calls(work)
        times = medians(calls | {"peak": lambda: sgemm(1, square, square)})
        ours, peak = times.pop("cysinga"), 2 * PEAK_SIDE**3 / 1e9 / times.pop("peak")
        peer, speed = min(times, key=times.__getitem__), gigaflops_in(calls["cysinga"]) / ours
        cells = name, f"{ours * 1e3:.3g}", f"{speed:.0f}", f"{speed / peak:.0%}", peer
        cells += f"{times[peer] * 1e3:.4g}", f"{times[peer] / ours:.2f}x"
        print(f"| {' | '.join(cells)} |", flush=True)


def take_steps(name: str, side: str) -> None:
    """Print this process's peak memory after a few steps."""
    net, x, y = prepare(WORKS[name])
    if side == "cysinga":
        step = our_step(net, x, y)
    else:
        import peers

        step = peers.torch_step(net, peers.to_torch(net), x, y, side)
        del net
        cs.device.get_default_device().empty_cache()
    for _ in range(4):
        step()
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(kilobytes / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def compare_memory(name: str) -> None:
    def peak(side: str) -> float:
        return float(subprocess.check_output([sys.executable, __file__, name, "--steps-of", side]))

    ours, theirs = peak("cysinga"), min(peak("eager"), peak("channels-last"))
    print(
        f"Peak memory of {name}: {ours:.0f} MB, PyTorch {theirs:.0f} MB, {ours / theirs:.2f} of it"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "works", nargs="*", help=f"of {', '.join(WORKS)}; by default the first {len(MAIN)}"
    )
    parser.add_argument("--others", action="store_true", help="time the rest instead")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--steps-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.works or list(OTHERS if options.others else MAIN)
    if unknown := set(names) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    if options.steps_of:
        take_steps(names[0], options.steps_of)
        return
    if "resnet18" in names:  # first, since a child inherits its parent's peak
        compare_memory("resnet18")
    time_works(names, not options.no_compile)


if __name__ == "__main__":
    main()
