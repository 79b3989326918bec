"""Keeping an embedding's gradient as the few rows that are not zero."""

import math
from dataclasses import replace

from cysinga._core import Device, Tensor
from cysinga._engine.observer import unobserved
from cysinga._graph.nodes import Buffer, BufferView, Node, Uses, new_view
from cysinga._ops.arguments import int64


def sparsify_gradients(
    nodes: list[Node], device: Device, needed_whole: set[Buffer | None]
) -> dict[Buffer | None, tuple[BufferView, BufferView]]:
    """Rewrite those that only an optimizer's update reads, in place. Returns the rows and the slots
    that stand for each of them."""
    uses = Uses(nodes)
    replaced: dict[Buffer | None, tuple[BufferView, BufferView]] = {}
    for position, node in enumerate(nodes):
        if node.kernel != "embedding_gradient" or node.outputs[0].buffer in needed_whole:
            continue
        dense, tokens = node.outputs[0], math.prod(node.inputs[1].shape)
        readers = uses.readers.get(dense.buffer, set())
        if len(readers) != 1 or uses.writers[dense.buffer] != [position] or not dense.is_whole:
            continue
        if dense.buffer.role not in ("temporary", "result"):
            continue
        update = nodes[reader := min(readers)]
        if f"sparse_{update.kernel}" not in device._kernels or not update.kernel.endswith("_update"):
            continue
        if tokens < dense.shape[0] and dense.is_same(update.inputs[0]):
            rows = new_view((1 + tokens, dense.shape[1]), dense.dtype)
            slots = new_view(dense.shape[:1], int64)
            for view in rows, slots:
                assert view.buffer is not None
                view.buffer.role = dense.buffer.role
            nodes[position] = replace(node, kernel=f"sparse_{node.kernel}", outputs=[rows, slots])
            inputs = [rows, *update.inputs[1:], slots]
            nodes[reader] = replace(update, kernel=f"sparse_{update.kernel}", inputs=inputs)
            replaced[dense.buffer] = rows, slots
    return replaced


def to_dense(rows: Tensor, slots: Tensor) -> Tensor:
    """For when `.grad` is read after all. A step that is being recorded sees an older tensor."""
    with unobserved():
        return rows.take(slots, 0)
