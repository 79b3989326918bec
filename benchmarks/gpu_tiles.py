"""Time every tile on the convolutions and small products of some nets, on a GPU.

It prints the quickest for each, as the lines of cysinga/_backends/cuda/kernels/tiles.csv. A tile
that spills registers is left out, however quick it may be on this card.
"""

import argparse
import csv
import functools
import math
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np

from cysinga import device, tensor
from cysinga._backends.cuda.compiler import compiled_file, compiled_program
from cysinga._backends.cuda.kernels import matmul, tiles
from cysinga._backends.cuda.kernels.tiles import Choice, Problem, Tile, Tiling
from cysinga._backends.cuda.launcher import Call, Plan
from cysinga._backends.cuda.program import operands_of, plan_node
from cysinga._core import empty
from cysinga._graph.nodes import Node

PLAIN_TILES = Tile(64, 32), Tile(128, 32), Tile(128, 64)
MMA_TILES = [
    Tile(*shape, through_l1)
    for shape in (
        (128, 32, 128, 4, 3, 3),
        (128, 64, 128, 2, 2, 4),
        (128, 64, 128, 2, 3, 3),
        (128, 128, 128, 2, 3, 2),
        (128, 128, 256, 2, 2, 2),
        (128, 128, 256, 2, 3, 2),
        (256, 64, 128, 4, 2, 2),
        (256, 128, 256, 4, 3, 1),
        (128, 256, 256, 2, 3, 1),
    )
    for through_l1 in ((0, 1) if shape[1] <= 64 else (0,))
]
MODES = {"highest": "float32", "high": "float32", "bfloat16": "bfloat16"}
MULTIPROCESSORS, REPEATS = 132, 3
ARCHITECTURES = 80, 90  # one table serves them all

# The side of the input, channels, filters, window and stride.
RESNET50 = [(224, 3, 64, 7, 2), (56, 64, 64, 1, 1)]
for side, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
    RESNET50 += [(side, width, width, 3, 1), (side, width, 4 * width, 1, 1)]
    RESNET50 += [(side, 4 * width, width, 1, 1)]
    if width > 64:
        RESNET50 += [(2 * side, 2 * width, width, 1, 1), (2 * side, width, width, 3, 2)]
        RESNET50 += [(2 * side, 2 * width, 4 * width, 1, 2)]
SMALL_NETS = [(32, 3, 32, 5, 1), (16, 32, 32, 5, 1), (8, 32, 64, 5, 1), (32, 3, 64, 3, 1)]
SMALL_NETS += [(32, 64, 64, 3, 1), (16, 128, 128, 3, 1), (8, 256, 256, 3, 1), (2, 512, 512, 3, 1)]
CONVOLUTIONS = [(128, *each) for each in RESNET50] + [(100, *each) for each in SMALL_NETS]
CONVOLUTIONS += [(8, *each) for each in RESNET50[2::2]]
PRODUCTS = [(32, 32, 16), (100, 10, 1024), (10, 1024, 100), (128, 256, 256), (64, 1024, 128)]
PRODUCTS += [(4096, 32, 64), (32, 64, 4096)]


def nodes_for(mode: str, gpu: Any) -> Iterator[Node]:
    """With tensors for operands. Convolutions have what they absorb around batch norm and ReLU."""

    def random(*shape: int, dtype: str = "float32") -> Any:
        is_image = len(shape) == 4 and dtype == MODES[mode]
        return empty(shape, dtype, gpu, channels_last=is_image).gaussian()

    for batch, side, channels, filters, window, stride in CONVOLUTIONS:
        x, mask, dx = (random(batch, channels, side, side, dtype=MODES[mode]) for _ in range(3))
        y = random(batch, filters, side // stride, side // stride, dtype=MODES[mode])
        w = tensor.randn((filters, channels, window, window), device=gpu)
        ints = stride, stride, window // 2, window // 2, 1, 1, 1, 0, 0
        outputs = [random(filters), random(filters), None, None]
        sums = Node("batch_statistics", outputs, [y], (1,), (0.1, 1e-5))
        yield Node("conv2d", [y], [x, w, None], ints, followers=(sums,))
        yield Node("conv2d_filter_gradient", [tensor.zeros_like(w)], [x, y], ints)
        if channels > 3:
            vectors = [random(channels) for _ in range(4)]
            sums = Node("batch_norm_parameter_gradients", vectors[:2], [x, dx, *vectors[2:]])
            yield Node("conv2d_input_gradient", [dx], [y, w, None, mask], ints, followers=(sums,))
    for rows, columns, depth in PRODUCTS if mode == "highest" else ():
        operands = [random(rows, depth), random(columns, depth).T, random(columns)]
        yield Node("matmul", [random(rows, columns)], operands)


@functools.cache
def spills(file: str, dtype: str, tile: Tile) -> bool:
    nvrtc, result = cupy.cuda.nvrtc, np.dtype("float32" if "gradient" in file else dtype)
    text = Tiling(file, np.dtype(dtype), tile, 1, 1, 1, 1, 1).kernel(result).source
    options = ["--ptxas-options=-v"]
    options += ["--no-cache"] * (nvrtc.getVersion() >= (12, 9))  # so that the assembler runs
    for architecture in ARCHITECTURES:
        with compiled_program(nvrtc, text, f"sm_{architecture}", *options) as program:
            log = nvrtc.getProgramLog(program)
        if max(map(int, re.findall(r"(\d+) bytes spill", log))):
            return True
    return False


def plans_for(node: Node, mode: str, gpu: Any) -> tuple[Problem, dict[Choice, Plan]]:
    options, asked = gpu._options("highest" if mode == "highest" else "high"), []

    def planned(choice: Choice) -> Plan:
        tiles.choose = lambda problem, _: asked.append(problem) or choice
        return plan_node(node, options)

    candidates = PLAIN_TILES if mode == "highest" else MMA_TILES
    planned(Choice(candidates[0], 0))
    problem, plans = asked[0], {}
    with ThreadPoolExecutor() as threads:
        spilt = list(
            threads.map(functools.partial(spills, problem.kernel, MODES[mode]), candidates)
        )
    for tile in (it for it, does in zip(candidates, spilt, strict=True) if not does):
        count = math.ceil(problem.rows / tile.rows) * math.ceil(problem.columns / tile.columns)
        is_too_wide = tile.columns >= 2 * max(problem.columns, 32)
        is_too_narrow = tile.stages and 4 * tile.columns <= min(problem.columns, 128)
        if is_too_wide or is_too_narrow or tile.shared_bytes + 8192 > options.shared_bytes:
            continue
        resident = tile.resident or 3
        for blocks in {0, MULTIPROCESSORS, *(n * resident * MULTIPROCESSORS for n in (1, 2))}:
            if blocks >= 2 * count or (not blocks and (count >= 32 or problem.depth < 2048)):
                plans[Choice(tile, blocks)] = planned(Choice(tile, blocks))
    return problem, plans


def compile_ahead(plans: list[Plan], gpu: Any) -> None:
    def compile_one(text: str) -> None:
        with compiled_file(cupy.cuda.nvrtc, text, gpu._driver._architecture):
            pass

    calls = [action for plan in plans for action in plan.actions if isinstance(action, Call)]
    texts = {call.kernel.source for call in calls} - gpu._driver._modules.keys()
    with ThreadPoolExecutor() as threads:
        list(threads.map(compile_one, texts))


def microseconds(plan: Plan, node: Node, gpu: Any) -> float:
    with gpu._driver:
        driver, workspace = gpu._driver, gpu._driver.allocate(plan.workspace)
        addresses = [getattr(x, "_address", 0) for x in operands_of(node)]
        addresses += driver.faults.ptr, workspace.ptr
        plan.run(driver, addresses)
        graph = driver.capture(lambda: [plan.run(driver, addresses) for _ in range(REPEATS)])
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        graph()  # which keeps the GPU busy while the timed one is launched
        start.record()
        graph()
        end.record()
        end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) * 1e3 / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(MODES), help=", ".join(MODES))
    parser.add_argument("--log", type=argparse.FileType("w"), help="a file for every time")
    options, gpu = parser.parse_args(), device.create_cuda_gpu()
    matmul.LARGE_PRODUCTS, seen = np.inf, set()
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow([*Problem._fields, *(f"tile_{name}" for name in Tile._fields), "blocks"])
    for mode in options.modes:
        for node in nodes_for(mode, gpu):
            problem, plans = plans_for(node, mode, gpu)
            compile_ahead([*plans.values()], gpu)
            times = {choice: microseconds(plan, node, gpu) for choice, plan in plans.items()}
            for (tile, blocks), time in times.items() if options.log else ():
                print(
                    node.kernel, *problem, *tile, blocks, f"{time:.1f}", sep=",", file=options.log
                )
            tile, blocks = min(times, key=times.__getitem__)
            if problem not in seen:
                table.writerow([*problem, *tile, blocks])
            seen.add(problem)


if __name__ == "__main__":
    main()
