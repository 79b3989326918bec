"""Convolution and its gradients. Results that are images are dense and channels-last.

The launch's ints are the strides, the paddings and the dilations, each as a pair, then the groups.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cysinga._backends.cuda.kernels.elementwise import copy
from cysinga._backends.cuda.kernels.finishing import Result
from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.kernels.tiles import matrix, tiling_for
from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.strided_index import MOST_NARROW, divisor, strided_index

HEIGHT, WIDTH = 2, 3
LONGEST_SIDE = 1 << 30  # with its padding, so that a `Site` cannot wrap around into the image
NARROW_GROUP = 4  # filters. Up to here, a tile would be mostly empty
SECTOR = 8


class Phase(NamedTuple):
    """Along one axis: some outputs, each of which sees the same taps. Both are ranges."""

    outputs: range
    taps: range
    first: int  # the input that the first tap of the first output sees
    stride: int
    dilation: int
    taps_before: int = 0


def _geometry(plan: Plan, axis: int) -> tuple[int, ...]:
    return plan.ints[axis - HEIGHT : 6 : 2]


def _forward_phase(plan: Plan, axis: int, w: View, y: View) -> Phase:
    stride, pad, dilation = _geometry(plan, axis)
    return Phase(range(y.shape[axis]), range(w.shape[axis]), -pad, stride, dilation)


def _gradient_phases(plan: Plan, axis: int, w: View, dx: View) -> list[Phase]:
    """Input i gets a gradient through a tap if i + pad - tap * dilation is a multiple of stride."""
    stride, pad, dilation = _geometry(plan, axis)
    window, period = w.shape[axis], stride // math.gcd(stride, dilation)
    first_taps = {(tap * dilation - pad) % stride: tap for tap in range(min(period, window))}
    phases, before = [], 0
    for start in range(min(stride, dx.shape[axis])):
        taps = range(first_taps.get(start, window), window, period)
        first = (start + pad - taps.start * dilation) // stride if taps else 0
        outputs = range(start, dx.shape[axis], stride)
        phases.append(Phase(outputs, taps, first, 1, -period * dilation // stride, before))
        before += len(taps)
    return phases


class Problem:
    """The images that are read, those that are written or weigh them, and the filters."""

    def __init__(self, plan: Plan, x: View, y: View, w: View) -> None:
        self.groups = plan.ints[6]
        self.channels, self.filters = x.shape[1] // self.groups, y.shape[1] // self.groups
        self.is_direct = self.groups > 1 and self.filters <= NARROW_GROUP
        self.y, self.w, self.dtype = y, w, y.dtype
        sides = [max(x.shape[a], y.shape[a]) + 2 * _geometry(plan, a)[1] for a in (HEIGHT, WIDTH)]
        if max(sides) > LONGEST_SIDE or y.size // y.shape[1] > MOST_NARROW:
            raise ValueError(f"conv2d: images of {x.shape} and {y.shape} are too large for the GPU")

        wide = run_length(self.dtype)
        if self.is_direct:
            self.in_runs = self.channels == self.filters == 1 and self.groups % wide == 0
        else:
            self.in_runs = self.channels % wide == 0
        # A few channels, as of a photograph, are gathered from wherever they lie.
        self.x = _channels_last(plan, x) if self.in_runs or x.shape[1] > SECTOR else x

    def described(self, rows: Sequence[Phase], columns: Sequence[Phase]) -> dict[str, Any]:
        return {
            "rows": [self._axis(HEIGHT, phase) for phase in rows],
            "columns": [self._axis(WIDTH, phase) for phase in columns],
            "column_phases": len(columns),
            "window_width": self.w.shape[WIDTH],
            "images": self.y.shape[0],
            "groups": self.groups,
            "channels": divisor(self.channels),
            "filters": divisor(self.filters),
            "all_filters": divisor(self.y.shape[1]),
            "image_stride": self.x.strides[0],
            "channel_stride": self.x.strides[1],
            "out_image_stride": self.y.strides[0],
            "in_runs": self.in_runs,
        }

    def _axis(self, axis: int, phase: Phase) -> dict[str, Any]:
        return {
            "outputs": divisor(len(phase.outputs)),
            "taps": divisor(len(phase.taps)),
            "tap_count": len(phase.taps),
            "inputs": self.x.shape[axis],
            "first": phase.first,
            "stride": phase.stride,
            "dilation": phase.dilation,
            "in_stride": self.x.strides[axis],
            "out_start": phase.outputs.start * self.y.strides[axis],
            "out_stride": phase.outputs.step * self.y.strides[axis],
            "taps_before": phase.taps_before,
            "filter_start": phase.taps.start * self.w.strides[axis],
            "filter_stride": phase.taps.step * self.w.strides[axis],
        }

    def extent(self, rows: Sequence[Phase], columns: Sequence[Phase]) -> tuple[int, int]:
        """The most pixels, and the most terms, of any pair of phases."""
        pixels = self.y.shape[0] * len(rows[0].outputs) * len(columns[0].outputs)
        taps = math.prod(max(len(phase.taps) for phase in axis) for axis in (rows, columns))
        return pixels, taps * self.channels


def _channels_last(plan: Plan, x: View) -> View:
    _, c, h, w = x.shape
    dense = h * w * c, 1, w * c, c
    if all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, dense, strict=True)):
        return x._replace(strides=dense)
    laid = plan.scratch(x.shape, x.dtype)._replace(strides=dense)
    copy(plan, laid, x)
    return laid


@planner("conv2d")
def _forward(plan: Plan, y: View, x: View, w: View, bias: View | None) -> None:
    problem = Problem(plan, x, y, w)
    rows, columns = ([_forward_phase(plan, axis, w, y)] for axis in (HEIGHT, WIDTH))
    strides = problem.filters * w.strides[0], w.strides[0], w.strides[1]
    _convolve(plan, problem, Result(y, bias, *plan.epilogue), rows, columns, strides)


@planner("conv2d_input_gradient")
def _input_gradient(plan: Plan, dx: View, dy: View, w: View) -> None:
    """A convolution of dy, in which the filters and the channels have changed places."""
    problem = Problem(plan, dy, dx, w)
    rows, columns = (_gradient_phases(plan, axis, w, dx) for axis in (HEIGHT, WIDTH))
    strides = problem.channels * w.strides[0], w.strides[1], w.strides[0]
    _convolve(plan, problem, Result(dx, None, *plan.epilogue), rows, columns, strides)


def _convolve(
    plan: Plan,
    problem: Problem,
    result: Result,
    rows: list[Phase],
    columns: list[Phase],
    strides: tuple[int, int, int],  # of the weights: between groups, filters and channels
) -> None:
    dtype, groups = problem.dtype, problem.groups
    direct, wide = summing_source("direct_convolution", dtype), run_length(dtype)
    pitch = problem.filters if problem.is_direct else ceil_div(problem.filters, wide) * wide
    line, (pixels, terms) = groups * pitch, problem.extent(rows, columns)
    packed = plan.scratch(math.prod(problem.w.shape[HEIGHT:]) * problem.channels * line, dtype)
    packing = {"pitch": divisor(pitch), "sectors": ceil_div(line, SECTOR)}
    packing |= zip(("group_stride", "filter_stride", "channel_stride"), strides, strict=True)

    most = direct.constants["MOST_PHASES"]
    batches = ([axis[n : n + most] for n in range(0, len(axis), most)] for axis in (rows, columns))
    jobs = [(problem.described(r, c), len(r) * len(c)) for r, c in itertools.product(*batches)]
    for job, phases in jobs:
        arguments = job, packing, packed, problem.w
        plan.launch_each(direct["pack_filters"], terms * line, *arguments, layers=phases)

    if problem.is_direct:
        count = pixels * line // (wide if problem.in_runs else 1)
        for job, phases in jobs:
            operands = problem.x, packed, *result
            plan.launch_each(direct["convolve_directly"], count, job, *operands, layers=phases)
        return
    tiling = tiling_for(dtype, groups, pixels, problem.filters, terms, len(rows) * len(columns))
    kernel = tiling.code("convolution", dtype)["convolve"]
    target = result.target(plan, tiling.parts)
    cut = tiling.described(result.out.size), matrix(dtype, pitch, terms, 1, line)
    for job, phases in jobs:
        plan.launch(kernel, (*tiling.grid, phases), job, *cut, problem.x, packed, *target)
    result.collect(plan, target, 1)


@planner("conv2d_filter_gradient")
def _filter_gradient(plan: Plan, dw: View, x: View, dy: View) -> None:
    dy = _channels_last(plan, dy)
    problem, dtype = Problem(plan, x, dy, dw), dw.dtype
    groups, filters, channels = problem.groups, problem.filters, problem.channels
    phases = [[_forward_phase(plan, axis, dw, dy)] for axis in (HEIGHT, WIDTH)]
    job, (pixels, terms), line = problem.described(*phases), problem.extent(*phases), dy.shape[1]
    if problem.is_direct:
        code = summing_source("direct_convolution", dtype)
        count = ceil_div(terms, code.constants["GROUP_TERMS"]) * line
        sums = thread_groups(count, pixels, side_by_side=line, split=True)
        parts, group_stride, term_stride = plan.scratch((sums.parts, dw.size), dtype), filters, line
        plan.launch(code["correlate_directly"], *sums, job, problem.x, dy, parts)
    else:
        tiling = tiling_for(dtype, groups, terms, filters, pixels)
        parts = plan.scratch((tiling.parts, dw.size), dtype)
        group_stride, term_stride = terms * filters, filters
        cut = tiling.described(dw.size), matrix(dtype, filters, pixels, 1, line)
        kernel = tiling.code("filter_gradient", dtype)["correlate"]
        plan.launch(kernel, tiling.grid, job, *cut, problem.x, dy, parts)

    # A warp reads a sector of filters and writes along the taps, as `pack_filters` does in reverse.
    near, tap_stride = math.gcd(filters, SECTOR), channels * term_stride
    shape = groups, filters // near, *dw.shape[1:], near
    in_dw = filters * dw.strides[0], near * dw.strides[0], *dw.strides[1:], dw.strides[0]
    in_part = group_stride, near, term_stride, dw.shape[WIDTH] * tap_stride, tap_stride, 1
    indexer = strided_index(shape, (in_dw, in_part, None), range(len(shape)))
    Result(dw).add_parts(plan, parts, indexer)
