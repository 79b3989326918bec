"""Passes for weights that a step only reads, as in inference: work on them is done once."""

from dataclasses import replace
from typing import Any

import numpy as np

from cysinga._core import Device, dtype_code
from cysinga._graph.fusion import RELU_FLAG, Editor
from cysinga._graph.nodes import Buffer, BufferView, Node, Uses, buffers_in, new_view

# A constant is only worth its memory if it is small, or not much larger than what it comes from.
SMALL_BYTES, MOST_GROWTH = 1 << 16, 16


def _constant_buffers(nodes: list[Node]) -> set[Buffer]:
    uses = Uses(nodes)
    constant: set[Buffer] = set()
    for node in nodes:
        # A call to Python may change a fixed buffer, as an optimizer does its learning rate.
        if not uses.host_calls:
            constant.update(b for b in node.read() if b.role == "fixed" and b not in uses.writers)
        if node.host or node.fault or not constant.issuperset(node.read()):
            continue
        budget = max(SMALL_BYTES, MOST_GROWTH * sum(buffer.size for buffer in node.read()))
        outputs = [x for x in node.outputs if x is not None]
        if all(uses.only_writer(x) is not None and x.nbytes <= budget for x in outputs):
            constant.update(node.written())
    return constant


def fold_batch_norm(nodes: list[Node]) -> list[Node]:
    """Scale a convolution's filters, instead of its outputs."""
    editor, constant = Editor(nodes), _constant_buffers(nodes)
    before: dict[Node, list[Node]] = {}
    for position, norm in enumerate(nodes):
        if norm.kernel != "batch_norm" or not constant.issuperset(buffers_in(norm.inputs[1:])):
            continue
        source = editor.movable_source(position, norm.inputs[0])
        if source is None or (conv := editor.nodes[source]).kernel != "conv2d":
            continue
        if constant.issuperset(buffers_in(conv.inputs[1:])):
            preparation, weight, bias = _folded(conv, norm)
            inputs = [conv.inputs[0], weight, bias]
            merged = replace(conv, outputs=norm.outputs, inputs=inputs, absorbed=(norm.kernel,))
            editor.put(source, None)
            editor.put(position, merged)
            before[merged] = preparation
    return [each for node in editor.result() for each in (*before.get(node, ()), node)]


def _folded(conv: Node, norm: Node) -> tuple[list[Node], BufferView, BufferView]:
    _, weight, bias = conv.inputs
    _, mean, scale, gain, shift = norm.inputs
    nodes = []

    def compute(row: str, a: Any, b: Any, like: BufferView = mean) -> BufferView:
        result = new_view(like.shape, like.dtype)
        nodes.append(Node(row, [result], [a, b], (dtype_code(like.dtype),), scope=norm.scope))
        return result

    factor = compute("multiply", scale, gain or 1.0)
    centred = compute("multiply", compute("subtract", bias or 0.0, mean), factor)
    by_filter = factor._replace(shape=(*factor.shape, 1, 1, 1), strides=(1, 0, 0, 0))
    folded = compute("multiply", weight, by_filter, weight), compute("add", centred, shift or 0.0)
    return nodes, *folded


def prepare_filters(nodes: list[Node], device: Device) -> list[Node]:
    """Pack or transform constant filters in a node of their own."""
    constant, result = _constant_buffers(nodes), []
    for node in nodes:
        is_float32 = node.kernel == "conv2d" and node.outputs[0].dtype == np.float32
        if is_float32 and node.inputs[1].buffer in constant:
            x, weight, bias, *epilogue = node.inputs
            addend, mask = epilogue or (None, None)
            ints = (*node.ints, 0)[: RELU_FLAG + 1]
            inputs = [x._replace(buffer=None), weight, node.outputs[0]._replace(buffer=None)]
            nothing = new_view((0,), np.dtype("float32"))
            prepare = Node("conv2d_prepare", [nothing], inputs, ints, scope=node.scope)
            if size := device._workspace(prepare):
                prepare.outputs = [new_view((size // nothing.dtype.itemsize,), nothing.dtype)]
                inputs = [x, weight._replace(buffer=None), bias, addend, mask, *prepare.outputs]
                result.append(prepare)
                node = replace(node, inputs=inputs, ints=ints)
        result.append(node)
    return result


def prepare_matrices(nodes: list[Node], device: Device) -> list[Node]:
    """Pack the constant right operand of a product in a node of its own, shared by all its uses."""
    constant, result = _constant_buffers(nodes), []
    packed: dict[BufferView, BufferView] = {}
    for node in nodes:
        is_float32 = node.kernel == "matmul" and node.outputs[0].dtype == np.float32
        if is_float32 and (b := node.inputs[1]).buffer in constant and len(b.shape) == 2:
            prepare = Node("matmul_prepare", [new_view((0,), b.dtype)], [b], scope=node.scope)
            size = device._workspace(prepare) or 0
            packing = packed.get(b) or new_view((size // b.dtype.itemsize,), b.dtype)
            a, _, bias, *epilogue = node.inputs
            inputs = [a, b._replace(buffer=None), bias, *(epilogue or (None, None)), packing]
            ready = replace(node, inputs=inputs, ints=node.ints or (0,) * (RELU_FLAG + 1))
            if size and device._workspace(ready) is not None:
                result += [] if b in packed else [replace(prepare, outputs=[packing])]
                packed[b], node = packing, ready
        result.append(node)
    return result


def hoist_constants(nodes: list[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes to run when the weights have changed, and those to run every time."""
    constant = _constant_buffers(nodes)
    once: list[Node] = []
    always: list[Node] = []
    for node in nodes:
        (once if not constant.isdisjoint(node.written()) else always).append(node)
    for node in always:
        for buffer in node.read():
            if buffer.role == "temporary" and buffer in constant:
                buffer.role = "constant"
    return once, always
