"""The AlexNet recipe on single-threaded ranks, beside PyTorch's DistributedDataParallel.

Run it as `mpiexec -n 2 python benchmarks/ranks.py`, on one host with a core for each rank. The same
processes take turns at training alone and in parallel, so both meet the same machine.
"""

import argparse
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import numpy as np
from nets import RECIPE

import cysinga as cs
from cysinga import distributed, loss, metric, opt, zoo
from cysinga._distributed import process_group

BATCH = 100  # the recipe's
COMPRESSIONS = {
    "none": {},
    "float16": {"float16": True},
    "top_k=0.01": {"top_k": 0.01},
    "top_k=0.01, float16": {"top_k": 0.01, "float16": True},
    "threshold=0.001": {"threshold": 0.001},
}

GROUP, RANKS = process_group.current(), distributed.size()
Timer = Callable[[], float]  # runs some steps, and gives the seconds of one


def pixels(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.integers(0, 256, (count, 3, 32, 32), np.uint8), random.integers(10, size=count)


class Ours:
    """Epochs of `fit`. With `options`, those of DistOpt, `batch` is that of all ranks."""

    def __init__(self, batch: int, steps: int, options: dict | None = None) -> None:
        cs.seed(0)
        self.net, sgd = zoo.alexnet(), opt.SGD(**RECIPE)
        self.net.preprocessing = cs.Preprocessing(mean=np.full((3, 32, 32), 127.5))
        optimizer = sgd if options is None else opt.DistOpt(sgd, **options)
        self.net.compile(optimizer, loss.SoftmaxCrossEntropy(), metric.Accuracy())
        self.data, self.batch, self.steps, self.bytes = pixels(batch * steps), batch, steps, 0.0

    def __call__(self) -> float:
        before = GROUP.bytes_sent
        (epoch,) = self.net.fit(*self.data, batch_size=self.batch, verbose=False)
        self.bytes = (GROUP.bytes_sent - before) / self.steps
        return epoch["seconds"] / self.steps


def theirs(local: int, steps: int, parallel: bool) -> Timer:
    import peers
    import torch

    x, y = pixels(local)
    net = zoo.alexnet().build(x.shape)
    module = peers.to_torch(net).to(memory_format=torch.channels_last)
    if parallel:
        wrapped = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        wrapped.get_parameter = module.get_parameter  # by the names without "module."
        module = wrapped
    step = peers.torch_step(net, module, x - np.float32(127.5), y, "channels-last")

    def timer() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps

    return timer


def median_times(timers: dict[object, Timer], rounds: int) -> dict[object, float]:
    """Median seconds per step. Runs that are alone count by their combined speed."""
    times = {name: [] for name in timers}
    for _ in range(1 + rounds):
        for name, timer in timers.items():
            distributed.barrier()
            times[name].append(statistics.harmonic_mean(GROUP.all_gather("a time", timer())))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def table(*rows: list[object]) -> None:
    if GROUP.rank == 0:
        for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
            print("|", " | ".join(map(str, row)), "|")
        print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=20, help="in a round; PyTorch takes a fifth")
    parser.add_argument("--no-peer", action="store_true", help="leave PyTorch out")
    given = parser.parse_args()
    if GROUP is None or BATCH % RANKS:
        parser.error(f"start it with mpiexec, on a number of ranks that divides {BATCH}")
    cs.set_num_threads(1)
    warnings.filterwarnings("ignore", "fit: each rank trains")
    local = BATCH // RANKS
    nets = {name: Ours(BATCH * RANKS, given.steps, it) for name, it in COMPRESSIONS.items()}
    timers: dict[object, Timer] = {
        ("cysinga", "alone", local): Ours(local, given.steps),
        ("cysinga", "parallel", local): Ours(BATCH, given.steps, {}),
        ("cysinga", "alone", BATCH): Ours(BATCH, given.steps),
        **nets,
    }
    with tempfile.TemporaryDirectory() as folder:
        if not given.no_peer:
            import torch

            torch.set_num_threads(1)
            meeting = GROUP.broadcast_from_root("a file", lambda: f"file://{folder}/meeting")
            torch.distributed.init_process_group("gloo", meeting, rank=GROUP.rank, world_size=RANKS)
            for size in (BATCH, local):
                for how in ("alone", "parallel"):
                    steps = math.ceil(given.steps / 5)
                    timers["PyTorch", how, size] = theirs(size, steps, how == "parallel")
        times = median_times(timers, given.rounds)
        if not given.no_peer:
            torch.distributed.destroy_process_group()
            distributed.barrier()
    times["cysinga", "parallel", BATCH] = times["none"]

    rows = [["Library", "Batch alone", "Global batch", "Samples/s alone", "Data parallel", "Ratio"]]
    for library in ("cysinga", "PyTorch")[: 2 - given.no_peer]:
        for own, each in ((BATCH, BATCH), (local, local), (BATCH, local)):
            alone = RANKS * own / times[library, "alone", own]
            parallel = RANKS * each / times[library, "parallel", each]
            speeds = f"{alone:,.0f}", f"{parallel:,.0f}", f"{parallel / alone:.2f}"
            rows.append([library, own, RANKS * each, *speeds])
    table(*rows)
    table(
        ["Compression", "Bytes from each rank per step", "Time per step"],
        *([name, f"{it.bytes:,.0f}", f"{1e3 * times[name]:.2f} ms"] for name, it in nets.items()),
    )


if __name__ == "__main__":
    main()
