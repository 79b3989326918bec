"""Convolution and its gradients. Results that are images are dense and channels-last.

The launch's ints are the strides, the paddings and the dilations, each as a pair, then the groups.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cysinga._backends.cuda.kernels.batch_norm import SLAB, ChannelSums
from cysinga._backends.cuda.kernels.finishing import Result
from cysinga._backends.cuda.kernels.runs import run_length
from cysinga._backends.cuda.kernels.staging import round_up, staged, tensor_core_operand
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.kernels.tiles import matrix, tiling_for
from cysinga._backends.cuda.launcher import Plan, View, ceil_div, planner
from cysinga._backends.cuda.source import DType, source
from cysinga._backends.cuda.strided_index import MOST_NARROW, divisor, strided_index

HEIGHT, WIDTH = 2, 3
LONGEST_SIDE = 1 << 30  # with its padding, so that a `Site` cannot wrap around into the image
NARROW_GROUP = 4  # filters. Up to here, a tile would be mostly empty
SECTOR = 8
MOST_PHASES = 4  # along an axis, in one launch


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
        self.y, self.w = y, w
        sides = [max(x.shape[a], y.shape[a]) + 2 * _geometry(plan, a)[1] for a in (HEIGHT, WIDTH)]
        if max(sides) > LONGEST_SIDE or y.size // y.shape[1] > MOST_NARROW:
            raise ValueError(f"conv2d: images of {x.shape} and {y.shape} are too large for the GPU")

        operand = None if self.is_direct else self._tensor_core_operand(plan, x.dtype)
        self.on_tensor_cores = operand is not None
        self.dtype = operand or (x.dtype if self.is_direct else w.dtype)  # that kernels read
        wide = run_length(self.dtype)
        if self.is_direct:
            self.in_runs = self.channels == self.filters == 1 and self.groups % wide == 0
        else:
            self.in_runs = self.channels % wide == 0 or self.on_tensor_cores
        # A few channels, as of a photograph, are gathered from wherever they lie.
        is_ready = not self.in_runs and x.shape[1] <= SECTOR and x.dtype == self.dtype
        self.x = x if is_ready else self.laid_out(plan, x)
        self.channels = self.x.shape[1] // self.groups

    def _tensor_core_operand(self, plan: Plan, dtype: DType) -> DType | None:
        uses = self.filters * math.prod(self.w.shape[HEIGHT:])
        operand = tensor_core_operand(plan, dtype, uses)
        if operand is None or self.groups == 1:
            return operand
        return None if math.gcd(self.channels, self.filters) % run_length(operand) else operand

    def laid_out(self, plan: Plan, x: View) -> View:
        """Dense and channels-last. For tensor cores, it is in whole runs."""
        n, c, h, w = x.shape
        dense = h * w * c, 1, w * c, c
        padded = round_up(c, run_length(self.dtype)) if self.on_tensor_cores else c
        is_dense = all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, dense, strict=True))
        is_aligned = x.is_aligned or not self.on_tensor_cores
        if is_dense and is_aligned and (x.dtype, c) == (self.dtype, padded):
            return x._replace(strides=dense)
        return staged(plan, x, self.dtype, (n, padded, h, w), (0, HEIGHT, WIDTH, 1))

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


@planner("conv2d", signature="aaTTaa")
def _forward(plan: Plan, y: View, x: View, w: View, bias: View | None) -> None:
    problem = Problem(plan, x, y, w)
    rows, columns = ([_forward_phase(plan, axis, w, y)] for axis in (HEIGHT, WIDTH))
    strides = problem.filters * w.strides[0], w.strides[0], w.strides[1]
    _convolve(plan, problem, Result(y, bias, *plan.epilogue), rows, columns, strides)


@planner("conv2d_input_gradient", signature="aaTaa")
def _input_gradient(plan: Plan, dx: View, dy: View, w: View) -> None:
    """A convolution of dy, in which the filters and the channels have changed places."""
    problem = Problem(plan, dy, dx, w)
    rows, columns = (_gradient_phases(plan, axis, w, dx) for axis in (HEIGHT, WIDTH))
    strides = w.shape[0] // problem.groups * w.strides[0], w.strides[1], w.strides[0]
    _convolve(plan, problem, Result(dx, None, *plan.epilogue), rows, columns, strides)


def _convolve(
    plan: Plan,
    problem: Problem,
    result: Result,
    rows: list[Phase],
    columns: list[Phase],
    strides: tuple[int, int, int],  # of the weights: between groups, filters and channels
) -> None:
    dtype, groups, (pixels, terms) = problem.dtype, problem.groups, problem.extent(rows, columns)
    batches = (
        [axis[n : n + MOST_PHASES] for n in range(0, len(axis), MOST_PHASES)]
        for axis in (rows, columns)
    )
    jobs = [(problem.described(r, c), len(r) * len(c)) for r, c in itertools.product(*batches)]
    packed, pitch = _packed(plan, problem, jobs, terms, strides)
    sums = ChannelSums(plan, plan.followers[0]) if plan.followers else None
    is_summed, layers = False, len(rows) * len(columns)

    if problem.is_direct:
        kernel = summing_source("direct_convolution", dtype)["convolve_directly"]
        count = pixels * groups * pitch // (run_length(dtype) if problem.in_runs else 1)
        for job, phases in jobs:
            plan.launch_each(kernel, count, job, problem.x, packed, *result, layers=phases)
    else:
        file = "mma_convolution" if problem.on_tensor_cores else "convolution"
        tiling = tiling_for(plan, file, dtype, (groups, pixels, problem.filters, terms), layers)
        target = result.target(plan, tiling.parts, can_narrow=problem.on_tensor_cores)
        layout = [] if problem.on_tensor_cores else [matrix(dtype, pitch, terms, 1, groups * pitch)]
        operands = [
            tiling.described(result.out.size),
            *layout,
            problem.x,
            packed,
            *target,
            None,
            None,
            None,
        ]
        if sums is not None and target is result and layers == 1 and tiling.tile.rows % SLAB == 0:
            # The centre of a slab's statistics is taken before any epilogue.
            is_summed = sums.x is not None or not any(plan.epilogue)
            operands[-3:] = (sums.parts, sums.x, sums.means) if is_summed else operands[-3:]
        for job, phases in jobs:
            tiling.launch(plan, target.out.dtype, job, *operands, layers=phases)
        result.collect(plan, target, 1)
    if sums is not None:
        if not is_summed:
            sums.sum_slabs()
        sums.finish()


def _packed(
    plan: Plan, problem: Problem, jobs: list[Any], terms: int, strides: tuple[int, int, int]
) -> tuple[View, int]:
    """The filters as the problem's kernel reads them, and how many a group then has."""
    w, pitch = problem.w, problem.filters
    packing: dict[str, Any] = dict(
        zip(("group_stride", "filter_stride", "channel_stride"), strides, strict=True)
    )
    if problem.on_tensor_cores:
        code = source("mma_packing", T=w.dtype, Operand=problem.dtype)
        kernel, dtype = code["mma_pack_filters"], problem.dtype
        packing["channels"] = math.prod(w.shape[:HEIGHT]) // (problem.groups * pitch)
        count = problem.groups * pitch * round_up(problem.channels, code.constants["SIDE"])
    else:
        kernel, dtype = summing_source("direct_convolution", w.dtype)["pack_filters"], w.dtype
        pitch = pitch if problem.is_direct else round_up(pitch, run_length(dtype))
        packing |= {"pitch": divisor(pitch), "sectors": ceil_div(problem.groups * pitch, SECTOR)}
        count = terms * problem.groups * pitch
    size = math.prod(w.shape[HEIGHT:]) * problem.channels * problem.groups * pitch
    if problem.on_tensor_cores and size > 2 * MOST_NARROW:
        raise ValueError(f"conv2d: weights of {w.shape} are too large for the GPU")
    packed = plan.scratch(size, dtype)
    for job, phases in jobs:
        plan.launch_each(kernel, count, job, packing, packed, w, layers=phases)
    return packed, pitch


@planner("conv2d_filter_gradient", signature="Taa")
def _filter_gradient(plan: Plan, dw: View, x: View, dy: View) -> None:
    problem = Problem(plan, x, dy, dw)
    dy, dtype = problem.laid_out(plan, dy), problem.dtype
    groups, filters, channels = problem.groups, problem.filters, problem.channels
    phases = [[_forward_phase(plan, axis, dw, dy)] for axis in (HEIGHT, WIDTH)]
    job, (pixels, terms), line = problem.described(*phases), problem.extent(*phases), dy.shape[1]
    size = groups * terms * filters
    if problem.is_direct:
        code = summing_source("direct_convolution", dtype)
        count = ceil_div(terms, code.constants["GROUP_TERMS"]) * line
        sums = thread_groups(count, pixels, side_by_side=line, split=True)
        parts, group_stride, term_stride = plan.scratch((sums.parts, size), dw.dtype), filters, line
        plan.launch(code["correlate_directly"], *sums, job, problem.x, dy, parts)
    else:
        file = "mma_filter_gradient" if problem.on_tensor_cores else "filter_gradient"
        tiling = tiling_for(plan, file, dtype, (groups, terms, filters, pixels))
        parts = plan.scratch((tiling.parts, size), dw.dtype)
        group_stride, term_stride = terms * filters, filters
        layout = line if problem.on_tensor_cores else matrix(dtype, filters, pixels, 1, line)
        tiling.launch(plan, dw.dtype, job, tiling.described(size), layout, problem.x, dy, parts)

    # A warp reads a sector of filters and writes along the taps, as `pack_filters` does in reverse.
    near, tap_stride = math.gcd(filters, SECTOR), channels * term_stride
    shape = groups, filters // near, *dw.shape[1:], near
    in_dw = filters * dw.strides[0], near * dw.strides[0], *dw.strides[1:], dw.strides[0]
    in_part = group_stride, near, term_stride, dw.shape[WIDTH] * tap_stride, tap_stride, 1
    indexer = strided_index(shape, (in_dw, in_part, None), range(len(shape)))
    Result(dw).add_parts(plan, parts, indexer)
