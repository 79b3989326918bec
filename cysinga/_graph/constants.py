"""Passes for weights that a step only reads, as in inference: work on them is done once."""

from dataclasses import replace
from typing import Any

import numpy as np

from cysinga._core import Device, dtype_code
from cysinga._graph.fusion import RELU_FLAG, Editor
from cysinga._graph.steps import Buffer, Place, Step, Uses, buffers_in, new_place

# A constant is only worth its memory if it is small, or not much larger than what it comes from.
SMALL_BYTES, MOST_GROWTH = 1 << 16, 16


def _constant_buffers(steps: list[Step]) -> set[Buffer]:
    uses = Uses(steps)
    constant: set[Buffer] = set()
    for step in steps:
        # A call to Python may change a fixed buffer, as an optimizer does its learning rate.
        if not uses.host_calls:
            constant.update(b for b in step.read() if b.role == "fixed" and b not in uses.writers)
        if step.host or step.fault or not constant.issuperset(step.read()):
            continue
        budget = max(SMALL_BYTES, MOST_GROWTH * sum(buffer.size for buffer in step.read()))
        outputs = [x for x in step.outputs if x is not None]
        if all(uses.only_writer(x) is not None and x.nbytes <= budget for x in outputs):
            constant.update(step.written())
    return constant


def fold_batch_norm(steps: list[Step]) -> list[Step]:
    """Scale a convolution's filters, instead of its outputs."""
    editor, constant = Editor(steps), _constant_buffers(steps)
    before: dict[Step, list[Step]] = {}
    for position, norm in enumerate(steps):
        if norm.kernel != "batch_norm" or not constant.issuperset(buffers_in(norm.inputs[1:])):
            continue
        source = editor.movable_source(position, norm.inputs[0])
        if source is None or (conv := editor.steps[source]).kernel != "conv2d":
            continue
        if constant.issuperset(buffers_in(conv.inputs[1:])):
            preparation, weight, bias = _folded(conv, norm)
            inputs = [conv.inputs[0], weight, bias]
            merged = replace(conv, outputs=norm.outputs, inputs=inputs, absorbed=(norm.kernel,))
            editor.put(source, None)
            editor.put(position, merged)
            before[merged] = preparation
    return [each for step in editor.result() for each in (*before.get(step, ()), step)]


def _folded(conv: Step, norm: Step) -> tuple[list[Step], Place, Place]:
    _, weight, bias = conv.inputs
    _, mean, scale, gain, shift = norm.inputs
    steps = []

    def compute(row: str, a: Any, b: Any, like: Place = mean) -> Place:
        result = new_place(like.shape, like.dtype)
        steps.append(Step(row, [result], [a, b], (dtype_code(like.dtype),), scope=norm.scope))
        return result

    slope = compute("multiply", scale, gain or 1.0)
    centred = compute("multiply", compute("subtract", bias or 0.0, mean), slope)
    by_filter = slope._replace(shape=(*slope.shape, 1, 1, 1), steps=(1, 0, 0, 0))
    folded = compute("multiply", weight, by_filter, weight), compute("add", centred, shift or 0.0)
    return steps, *folded


def prepare_filters(steps: list[Step], device: Device) -> list[Step]:
    """Pack or transform constant filters in a step of their own."""
    constant, result = _constant_buffers(steps), []
    for step in steps:
        is_float32 = step.kernel == "conv2d" and step.outputs[0].dtype == np.float32
        if is_float32 and step.inputs[1].buffer in constant:
            x, weight, bias, *epilogue = step.inputs
            addend, gate = epilogue or (None, None)
            ints = (*step.ints, 0)[: RELU_FLAG + 1]
            inputs = [x._replace(buffer=None), weight, step.outputs[0]._replace(buffer=None)]
            nothing = new_place((0,), np.dtype("float32"))
            prepare = Step("conv2d_prepare", [nothing], inputs, ints, scope=step.scope)
            if size := device._workspace(prepare):
                prepare.outputs = [new_place((size // nothing.dtype.itemsize,), nothing.dtype)]
                inputs = [x, weight._replace(buffer=None), bias, addend, gate, *prepare.outputs]
                result.append(prepare)
                step = replace(step, inputs=inputs, ints=ints)
        result.append(step)
    return result


def prepare_matrices(steps: list[Step], device: Device) -> list[Step]:
    """Pack the constant right operand of a product in a step of its own, shared by all its uses."""
    constant, result = _constant_buffers(steps), []
    packed: dict[Place, Place] = {}
    for step in steps:
        is_float32 = step.kernel == "matmul" and step.outputs[0].dtype == np.float32
        if is_float32 and (b := step.inputs[1]).buffer in constant and len(b.shape) == 2:
            prepare = Step("matmul_prepare", [new_place((0,), b.dtype)], [b], scope=step.scope)
            size = device._workspace(prepare) or 0
            room = packed.get(b) or new_place((size // b.dtype.itemsize,), b.dtype)
            a, _, bias, *epilogue = step.inputs
            inputs = [a, b._replace(buffer=None), bias, *(epilogue or (None, None)), room]
            ready = replace(step, inputs=inputs, ints=step.ints or (0,) * (RELU_FLAG + 1))
            if size and device._workspace(ready) is not None:
                result += [] if b in packed else [replace(prepare, outputs=[room])]
                packed[b], step = room, ready
        result.append(step)
    return result


def hoist_constants(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """The steps to run when the weights have changed, and those to run every time."""
    constant = _constant_buffers(steps)
    once: list[Step] = []
    always: list[Step] = []
    for step in steps:
        (once if not constant.isdisjoint(step.written()) else always).append(step)
    for step in always:
        for buffer in step.read():
            if buffer.role == "temporary" and buffer in constant:
                buffer.role = "constant"
    return once, always
