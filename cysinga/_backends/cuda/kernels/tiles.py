"""Cutting products into tiles and parts: the host's half of tiles.cuh."""

from typing import Any, NamedTuple

import numpy as np

from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.launcher import MOST_BLOCKS, ceil_div
from cysinga._backends.cuda.source import DType, Source, source
from cysinga._backends.cuda.strided_index import divisor

# Those of an H100. They are not asked of the GPU, so that the order of a sum follows the shapes.
MULTIPROCESSORS, PRODUCTS_PER_CYCLE = 132, 128

# Estimates, for comparing one way of cutting with another.
SETTING_UP = 48  # a tile's start and end, counted in terms
IDLING = 0.6  # the blocks' worth of time that a multiprocessor waits for memory with none to run
SECOND_LAUNCH_CYCLES, PARTIAL_SUMS_PER_CYCLE = 4000, 256

LONGEST_PART = 8192  # terms that are added one after another
MOST_PARTIAL_SUMS = 1 << 24
PART_MULTIPLE = 16  # of any DEPTH


class Shape(NamedTuple):
    rows: int
    columns: int
    efficiency: float  # larger tiles load less for each multiplication


SMALL, NARROW, LARGE = Shape(64, 32, 0.5), Shape(128, 32, 0.68), Shape(128, 64, 0.8)
FLOAT32_SHAPES = (SMALL, NARROW, LARGE)


class Tiling(NamedTuple):
    shape: Shape
    products: int
    down: int
    across: int
    parts: int
    part_length: int

    @property
    def grid(self) -> tuple[int, int]:
        return self.products * self.down * self.across, self.parts

    def code(self, file: str, dtype: DType) -> Source:
        return source(file, T=dtype, ROWS=self.shape.rows, COLUMNS=self.shape.columns)

    def described(self, part_stride: int) -> dict[str, Any]:
        return {
            "across": divisor(self.across),
            "down": divisor(self.down),
            "part_length": self.part_length,
            "part_stride": part_stride,
        }


def tiling_for(
    dtype: DType, products: int, rows: int, columns: int, depth: int, layers: int = 1
) -> Tiling:
    """The one that looks quickest. The grid will have `layers` such sets of products along z."""
    results, depth = layers * products * rows * columns, max(depth, 1)
    most_parts = max(1, min(MOST_PARTIAL_SUMS // results, MOST_BLOCKS[1]))
    least_parts = min(ceil_div(depth, LONGEST_PART), most_parts)

    def cycles(tiling: Tiling) -> float:
        shape, blocks = tiling.shape, layers * tiling.grid[0] * tiling.parts
        work = shape.rows * shape.columns * (tiling.part_length + SETTING_UP) / shape.efficiency
        adding = SECOND_LAUNCH_CYCLES + tiling.parts * results / PARTIAL_SUMS_PER_CYCLE
        waves = ceil_div(blocks, MULTIPROCESSORS) + IDLING
        return waves * work / PRODUCTS_PER_CYCLE + adding * (tiling.parts > 1)

    options = []
    for shape in FLOAT32_SHAPES if dtype == np.float32 else (SMALL,):
        down, across = ceil_div(rows, shape.rows), ceil_div(columns, shape.columns)
        tiles = layers * products * down * across
        for parts in (1, *(waves * MULTIPROCESSORS // tiles for waves in range(1, 9))):
            length = ceil_div(depth, min(max(parts, least_parts), most_parts))
            length = ceil_div(length, PART_MULTIPLE) * PART_MULTIPLE
            options.append(Tiling(shape, products, down, across, ceil_div(depth, length), length))
    return min(options, key=cycles)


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
