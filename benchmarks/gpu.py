"""Training steps on a GPU beside PyTorch, eager and under CUDA graphs: float32, with TF32 off."""

import argparse
import copy
from collections.abc import Callable

import peers
import torch
from contest import medians
from training import WORKS, in_float64, prepare, require_close

from cysinga import device, tensor

STEPS = 20  # between two waits for the GPU


def graphed(step: Callable[[], object]) -> Callable[[], object]:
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


def several(step: Callable[[], object], wait: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for _ in range(STEPS):
            step()
        wait()

    return run


def time_work(name: str) -> None:
    gpu = device.create_cuda_gpu()
    net, x, y = prepare(WORKS[name])
    module = peers.to_torch(net)
    exact = copy.deepcopy(module).double()
    expected = peers.torch_step(net, exact, in_float64(x), y, "eager")()

    calls = {}
    for layout in ("eager", "channels-last") if x.ndim == 4 else ("eager",):
        eager, captured = (
            peers.torch_step(net, copy.deepcopy(module).cuda(), x, y, layout) for _ in range(2)
        )
        calls[f"eager {layout}"] = several(eager, torch.cuda.synchronize)
        calls[f"graph {layout}"] = several(graphed(captured), torch.cuda.synchronize)

    batch = tensor.from_numpy(x, gpu), tensor.from_numpy(y, gpu)
    first_loss = net.to_device(gpu).train_on_batch(*batch)[0]
    require_close("the loss", first_loss.item(), expected.item(), 1e-5)
    for part, parameter in net.named_parameters():
        gradients = tensor.to_numpy(parameter.grad), exact.get_parameter(part).grad.numpy()
        require_close(f"the gradient of {part}", *gradients, 2e-2)
    calls["cysinga"] = several(lambda: net.train_on_batch(*batch), gpu.synchronize)

    times = medians(calls, rounds=5, block_seconds=0.2)
    ours = times.pop("cysinga")
    cells = [name, f"{ours / STEPS * 1e3:.3f}"]
    for kind in ("eager", "graph"):
        best = min(seconds for peer, seconds in times.items() if peer.startswith(kind))
        cells += f"{best / STEPS * 1e3:.3f}", f"{best / ours:.2f}x"
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["alexnet", "vgg"], help=", ".join(WORKS))
    works = parser.parse_args().works
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Work | ms | PyTorch eager | Ratio | PyTorch with CUDA graphs | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in works:
        time_work(name)


if __name__ == "__main__":
    main()
