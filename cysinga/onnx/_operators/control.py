"""Branches and loops. A body comes as a function from its inputs to its outputs."""

import itertools
from collections.abc import Callable

import numpy as np

from cysinga import tensor
from cysinga.device import Device
from cysinga.onnx._operators.table import Either, Number, Value, on_device, on_host, operator
from cysinga.tensor import Tensor

Body = Callable[..., list[Value]]


@operator("If", outputs=None, folds=False)
def branch(condition: Number, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return then_branch() if condition else else_branch()


def _stacked(rows: list[list[Value]], count: int, device: Device) -> list[Tensor]:
    if count and not rows:
        raise ValueError("it made no trips, so the shapes of the outputs it collects are unknown")
    return [tensor.stack(on_device(row[place], device) for row in rows) for place in range(count)]


@operator("Loop", outputs=None, folds=False)
def loop(
    trips: Number = None,
    condition: Either | None = None,
    *carried: Either,
    body: Body,
    outputs: int,
    device: Device,
) -> list[Value]:
    if trips is None and condition is None:
        raise ValueError("with neither a trip count nor a condition, it would never end")
    state, rows = list(carried), []
    keep_going = np.array(True) if condition is None else condition
    for trip in itertools.count() if trips is None else range(trips):
        if condition is not None and not on_host(keep_going).item():
            break
        keep_going, *results = body(np.array(trip, np.int64), keep_going, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *_stacked(rows, outputs - len(state), device)]


@operator("Scan", outputs=None, folds=False, since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    outputs: int,
    device: Device,
) -> list[Value]:
    def each(setting: list[int] | None, count: int) -> list[int]:
        return setting or [0] * count

    state: list[Value] = list(inputs[:-num_scan_inputs])
    settings = each(scan_input_axes, num_scan_inputs), each(scan_input_directions, num_scan_inputs)
    sequences = [
        tensor.moveaxis(x, axis, 0)[:: -1 if backward else 1]
        for x, axis, backward in zip(inputs[len(state) :], *settings, strict=True)
    ]
    rows, count = [], outputs - len(state)
    for items in zip(*sequences, strict=True):
        results = body(*state, *items)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    settings = each(scan_output_axes, count), each(scan_output_directions, count)
    return state + [
        tensor.moveaxis(y[:: -1 if backward else 1], 0, axis)
        for y, axis, backward in zip(_stacked(rows, count, device), *settings, strict=True)
    ]
