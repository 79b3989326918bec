"""Cutting products into tiles and parts: the host's half of tiling.cuh.

A product gets the tile of the most similar one in tiles.csv, which benchmarks/gpu_tiles.py
writes. Nothing is timed at run time, so the order of a sum follows the shapes.
"""

import csv
import functools
import math
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.staging import round_up
from cysinga._backends.cuda.launcher import MOST_BLOCKS, Plan, ceil_div
from cysinga._backends.cuda.source import DType, Kernel, source
from cysinga._backends.cuda.strided_index import divisor

LONGEST_PART = 8192  # terms that are added one after another
MOST_PARTIAL_SUMS = 1 << 24
LINE_BYTES, PIXEL_BYTES = 128, 24  # of a row or column in a panel, and of a row in `Pixels`


class Tile(NamedTuple):
    """The rest is for tensor cores: see mma_tiles.cuh."""

    rows: int
    columns: int
    threads: int = 128
    warps_down: int = 0
    stages: int = 0
    resident: int = 0  # the blocks that its registers must leave room for
    through_l1: int = 0

    @property
    def shared_bytes(self) -> int:
        """Those that are dynamic: the ring, whose place the results then take."""
        ring = self.stages * (self.rows + self.columns) * LINE_BYTES
        return max(ring, self.rows * (self.columns + 8) * 4) if self.stages else 0


SMALL = Tile(64, 32)


class Problem(NamedTuple):
    kernel: str  # the name of a .cu file
    itemsize: int  # of an operand
    rows: int  # of all the products together
    columns: int
    depth: int


class Choice(NamedTuple):
    tile: Tile
    blocks: int  # to make by cutting the depth into parts, if there are fewer tiles


@functools.cache
def table() -> dict[Problem, Choice]:
    text = resources.files(__package__).joinpath("tiles.csv").read_text(encoding="utf-8")
    _, *lines = csv.reader(text.splitlines())
    numbers = [(kernel, [*map(int, rest)]) for kernel, *rest in lines]
    return {Problem(kernel, *n[:4]): Choice(Tile(*n[4:-1]), n[-1]) for kernel, n in numbers}


@functools.lru_cache(1024)
def choose(problem: Problem, shared_bytes: int) -> Choice:
    def waste(of: Problem, tile: Tile) -> float:
        covered = round_up(of.rows, tile.rows) * round_up(of.columns, tile.columns)
        return math.log2(covered / of.rows / of.columns)

    def distance(known: Problem) -> float:
        rows, columns, depth = (abs(math.log2(problem[n] / known[n])) for n in (2, 3, 4))  # type: ignore[operator]
        tile = options[known].tile
        return rows + 2 * columns + depth + 4 * max(waste(problem, tile) - waste(known, tile), 0)

    options = {
        known: choice
        for known, choice in table().items()
        if known.kernel == problem.kernel and known.itemsize == min(problem.itemsize, 4)
        if choice.tile.shared_bytes + PIXEL_BYTES * choice.tile.rows <= shared_bytes
    }
    return options[min(options, key=distance)]


class Tiling(NamedTuple):
    file: str
    dtype: DType  # of the operands
    tile: Tile
    products: int
    down: int
    across: int
    parts: int
    part_length: int

    def kernel(self, result: DType) -> Kernel:
        tile = self.tile
        settings = {"ROWS": tile.rows, "COLUMNS": tile.columns}
        if tile.stages:
            settings |= {"TILE_THREADS": tile.threads, "WARPS_DOWN": tile.warps_down}
            settings |= {"STAGES": tile.stages, "RESIDENT": tile.resident}
            settings |= {"THROUGH_L1": tile.through_l1}
        (kernel,) = source(self.file, T=result, Operand=self.dtype, **settings).kernels.values()
        return kernel

    def launch(self, plan: Plan, result: DType, *arguments: Any, layers: int = 1) -> None:
        grid = self.products * self.down * self.across, self.parts, layers
        plan.launch(self.kernel(result), grid, *arguments, shared=self.tile.shared_bytes)

    def described(self, part_stride: int) -> dict[str, Any]:
        return {
            "across": divisor(self.across),
            "down": divisor(self.down),
            "part_length": self.part_length,
            "part_stride": part_stride,
        }


def tiling_for(
    plan: Plan, file: str, dtype: DType, shape: tuple[int, int, int, int], layers: int = 1
) -> Tiling:
    """For `shape` of (products, rows, columns, depth). The grid has `layers` such along z."""
    (products, rows, columns, _), depth = shape, max(shape[3], 1)
    problem = Problem(file, dtype.itemsize, layers * products * rows, columns, depth)
    tile, blocks = choose(problem, plan.options.shared_bytes)
    tile = tile if tile.stages or dtype == np.float32 else SMALL
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    tiles, least = layers * products * down * across, ceil_div(depth, LONGEST_PART)
    waves = ceil_div(least * tiles, blocks) if blocks and least > 1 else 1
    most = min(MOST_PARTIAL_SUMS // (problem.rows * columns), MOST_BLOCKS[1])
    parts = max(1, min(max(waves * blocks // tiles, least), most))
    length = round_up(ceil_div(depth, parts), LINE_BYTES // dtype.itemsize)
    return Tiling(file, dtype, tile, products, down, across, ceil_div(depth, length), length)


def matrix(
    dtype: DType, side: int, depth: int, side_stride: int, depth_stride: int
) -> dict[str, int]:
    """A `Matrix`. One of the strides is 1, unless an axis has length 1."""
    along_depth = side_stride != 1 and (depth_stride == 1 or depth == 1)
    length, pitch = (depth, side_stride) if along_depth else (side, depth_stride)
    wide = run_length(dtype)
    return {
        "side_stride": side_stride,
        "depth_stride": depth_stride,
        "side": side,
        "along_depth": along_depth,
        "in_runs": length % wide == 0 and pitch % wide == 0,
    }
