"""Published architectures, imported through ONNX, on all cores.

An AdamW step is timed beside PyTorch in float32, and inference on one sample beside ONNX Runtime.
Each net's numbers are checked against the peer's first.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contest import AtPrecision, medians, require_close

import cysinga as cs
from cysinga import loss, opt, tensor

LR = 1e-5
# For all the gradients together. A ReLU that rounding tips the other way moves them.
TOLERANCES = {"highest": (1e-4, 2e-2), "high": (5e-3, 2e-1)}  # of the loss, and of those
Step = Callable[[], Any]


def our_net(path: Path, batch_statistics: bool) -> cs.Model:
    net = cs.onnx.load(path)
    if not batch_statistics:
        for parameter in net.freeze().parameters():
            parameter.requires_grad = True
    return net.compile(opt.AdamW(lr=LR), loss.SoftmaxCrossEntropy())


def our_step(net: cs.Model, inputs: list[np.ndarray], y: np.ndarray) -> Step:
    labels, *x = map(tensor.from_numpy, (y, *inputs))
    return lambda: net.train_on_batch(tuple(x) if len(x) > 1 else x[0], labels)[0]


def torch_step(module: Any, inputs: list[np.ndarray], y: np.ndarray, mode: str) -> Step:
    import torch

    labels, *x = map(torch.from_numpy, (y, *inputs))
    if "channels-last" in mode:
        module.to(memory_format=torch.channels_last)
        x = [x[0].contiguous(memory_format=torch.channels_last)]
    optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)
    forward = torch.compile(module, dynamic=False) if "compiled" in mode else module

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        cost = torch.nn.functional.cross_entropy(forward(*x), labels)
        cost.backward()
        optimizer.step()
        return cost

    return step


def torch_modes(inputs: list[np.ndarray], compiled: bool) -> list[str]:
    modes = ["eager", "channels-last"] if inputs[0].ndim == 4 else ["eager"]
    return modes + [f"{modes[-1]}, compiled".removeprefix("eager, ")] * compiled


def time_training(path: Path, module: Any, batch: Any, options: Any) -> list[str]:
    modes = torch_modes(batch[0], options.compile)
    calls = {mode: torch_step(copy.deepcopy(module), *batch, mode) for mode in modes}
    reference = copy.deepcopy(module)
    expected = torch_step(reference, *batch, "eager")().item()
    theirs = {name: parameter.grad for name, parameter in reference.named_parameters()}
    for precision, (of_loss, of_gradients) in TOLERANCES.items():
        net = our_net(path, options.batch_statistics)
        calls[precision] = AtPrecision(precision, our_step(net, *batch))
        require_close(f"the loss in {precision}", calls[precision]().item(), expected, of_loss)
        ours = dict(net.named_parameters())
        pairs = [(np.ravel(ours[name].grad), theirs[name].numpy().ravel()) for name in theirs]
        joined = map(np.concatenate, zip(*pairs, strict=True))
        require_close(f"the gradient in {precision}", *joined, of_gradients)
    times = medians(calls, options.rounds)
    peer = min(modes, key=times.__getitem__)
    ratios = [f"{times[peer] / times[precision]:.2f}x" for precision in TOLERANCES]
    return [peer, f"{times[peer] * 1e3:.0f}", *ratios]


def time_inference(path: Path, inputs: list[np.ndarray], rounds: int) -> str:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cs.get_num_threads()
    session, net = onnxruntime.InferenceSession(path, settings), cs.onnx.load(path)
    named = dict(zip(net.input_names, inputs, strict=True))
    ours = AtPrecision("highest", lambda: net.predict(named))
    calls = {"ours": ours, "peer": lambda: session.run(None, named)[0]}
    require_close("the output", *(call() for call in calls.values()), 1e-4)
    times = medians(calls, rounds)
    return f"{times['peer'] / times['ours']:.2f}x"


def take_steps(name: str, side: str, folder: Path, batch_statistics: bool) -> None:
    """Print how much memory this process had at its peak, beyond that of its imports."""
    y, *inputs = np.load(folder / "batch.npz").values()
    if side == "cysinga":
        import onnx  # noqa: F401

        before = resident("VmRSS")
        step = our_step(our_net(folder / "batch.onnx", batch_statistics), inputs, y)
    else:
        import published_nets as nets

        before, module = resident("VmRSS"), nets.Logits(nets.NETS[name].make()).eval()
        module = nets.use_batch_statistics(module) if batch_statistics else module
        step = torch_step(module, inputs, y, side)
    for _ in range(3):
        step()
    print(resident("VmHWM") - before)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def compare_memory(name: str, folder: Path, batch: Any, batch_statistics: bool) -> str:
    def peak(side: str) -> int:
        command = [sys.executable, __file__, name, "--steps-of", side, str(folder)]
        return int(subprocess.check_output(command + ["--batch-statistics"] * batch_statistics))

    if sys.platform != "linux":
        return ""
    np.savez(folder / "batch.npz", batch[1], *batch[0])
    return f"{peak('cysinga') / min(map(peak, torch_modes(batch[0], False))):.2f}"


def compare(name: str, folder: Path, options: Any) -> None:
    import published_nets as nets

    net = nets.NETS[name]
    module, batch = nets.module_for(net), nets.batch_for(net)
    sample = [x[:1] for x in batch[0]]
    nets.export(module, batch[0], folder / "batch.onnx")
    nets.export(module, sample, folder / "sample.onnx")
    if options.batch_statistics:
        nets.use_batch_statistics(module)
    cells = [net.title, " x ".join(map(str, net.shape))]
    cells += time_training(folder / "batch.onnx", module, batch, options)
    cells.append(compare_memory(name, folder, batch, options.batch_statistics))
    cells.append(time_inference(folder / "sample.onnx", sample, options.rounds))
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", help="keys of NETS in published_nets.py; by default all")
    parser.add_argument("--batch-statistics", action="store_true", help="train batch norm's too")
    parser.add_argument("--compile", action="store_true", help="try torch.compile too")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps_of:
        side, folder = options.steps_of
        take_steps(options.nets[0], side, Path(folder), options.batch_statistics)
        return
    import torch
    from published_nets import NETS

    if unknown := set(options.nets) - set(NETS):
        parser.error(f"no such net: {', '.join(unknown)}; there are {', '.join(NETS)}")
    torch.set_num_threads(cs.get_num_threads())
    print(f"{cs.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print("| Net | Batch | PyTorch | Its ms | `highest` | `high` | Memory | Inference |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for name in options.nets or NETS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), options)


if __name__ == "__main__":
    main()
