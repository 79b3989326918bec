"""What a step leaves in `.grad`. If its own optimizer has used that, probably nobody else will.

So an embedding's gradient stays as the few rows that are not zero, and other large ones stay in the
arena, where activations have made room. Either becomes a tensor of its own when it is first read.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from cysinga._core import Device, Tensor
from cysinga._engine.observer import unobserved
from cysinga._graph.memory import plan_memory
from cysinga._graph.nodes import Buffer, BufferView, Node, Uses, new_view
from cysinga._ops.arguments import int64
from cysinga._ops.copies import clone

UPDATES = ("sgd_update", "adaptive_update")
LARGE_BYTES = 1 << 16
MOST_HELD = 8  # gradients may hold on to an arena of this many times their size


@dataclass
class GradientUse:
    """With `make`, the step leaves ``make(*parts)`` in place of `after`."""

    tensor: Tensor
    is_read: bool
    before: BufferView | None
    after: BufferView | None
    make: Callable[..., Tensor] | None = None
    parts: tuple[BufferView, ...] = ()


def _unshared(gradients: list[GradientUse], results: list[BufferView]) -> dict[Buffer, GradientUse]:
    """The new gradients that are each the whole of a buffer, which nothing else hands out."""
    views = [*results, *(use.after for use in gradients if use.after)]
    counts = Counter(view.buffer for view in views)
    return {
        buffer: use
        for use in gradients
        if use.after and use.after.is_whole and (buffer := use.after.buffer)
        if buffer.role == "result" and counts[buffer] == 1
    }


def sparsify(
    nodes: list[Node], gradients: list[GradientUse], results: list[BufferView], device: Device
) -> None:
    """Rewrite, in place, the gradients of embeddings that only an update reads."""
    uses, unshared = Uses(nodes), _unshared(gradients, results)
    for position, node in enumerate(nodes):
        if node.kernel != "embedding_gradient" or f"sparse_{node.kernel}" not in device._kernels:
            continue
        dense, tokens = node.outputs[0], math.prod(node.inputs[1].shape)
        use, readers = unshared.get(dense.buffer), uses.readers.get(dense.buffer, set())
        if not (dense.is_same(use.after) if use else dense.is_whole_temporary):
            continue
        if len(readers) != 1 or uses.writers[dense.buffer] != [position]:
            continue
        update = nodes[reader := min(readers)]
        if update.kernel in UPDATES and dense.is_same(update.inputs[0]) and tokens < dense.shape[0]:
            rows = new_view((1 + tokens, dense.shape[1]), dense.dtype, dense.buffer.role)
            slots = new_view(dense.shape[:1], int64, dense.buffer.role)
            nodes[position] = replace(node, kernel=f"sparse_{node.kernel}", outputs=[rows, slots])
            inputs = [rows, *update.inputs[1:], slots]
            nodes[reader] = replace(update, kernel=f"sparse_{update.kernel}", inputs=inputs)
            if use:
                use.after, use.make, use.parts = None, _from_rows, (rows, slots)


def leave_in_arena(
    nodes: list[Node], gradients: list[GradientUse], results: list[BufferView]
) -> set[Buffer]:
    """Returns the buffers, which are now temporaries that must last to the end."""
    applied = {node.inputs[0].buffer for node in nodes if node.kernel in UPDATES}
    found = {
        buffer: use
        for buffer, use in _unshared(gradients, results).items()
        if buffer in applied and buffer.size >= LARGE_BYTES
    }
    if (
        not found
        or MOST_HELD * sum(b.size for b in found) < plan_memory(nodes, [0] * len(nodes), 1)[1]
    ):
        return set()
    for buffer, use in found.items():
        assert use.after is not None
        use.make, use.parts, use.after = _from_arena, (use.after,), None
        buffer.role = "temporary"
    return set(found)


# To a step that is being recorded, the results of these are older tensors.
def _from_rows(rows: Tensor, slots: Tensor) -> Tensor:
    with unobserved():
        return rows.take(slots, 0)


def _from_arena(gradient: Tensor) -> Tensor:
    with unobserved():
        return clone(gradient)
