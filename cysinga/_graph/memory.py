"""Placing temporaries in one arena, so that those whose lives do not overlap share memory."""

import bisect
from collections.abc import Iterator, Set

from cysinga._graph.dce import overwrites
from cysinga._graph.followers import used_by_rows
from cysinga._graph.nodes import Buffer, BufferView, Node


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order

    def take(self, size: int) -> int:
        """The tightest gap that fits, or else more memory at the end."""
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if not fitting:
            at_end = self._gaps and self._gaps[-1][1] == self.size
            start = self._gaps.pop()[0] if at_end else self.size
            self.size = start + size
            return start
        start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
        index = self._gaps.index((start, end))
        self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, start: int, size: int) -> None:
        end, index = start + size, bisect.bisect(self._gaps, (start,))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


def _replaceable(node: Node) -> Iterator[Buffer]:
    """The inputs that the first output may overwrite.

    The kernel must read each of their elements only to make the same element of the output, and
    no other operand may be a different view of their buffer.
    """
    others: dict[str, object] = {}
    if overwrites(node) or node.kernel in ("batch_norm", "batch_norm_input_gradient"):
        candidates = node.inputs
    elif node.kernel != "matmul" and (others := node.arguments):  # that one sums in its output
        candidates = [others.pop("addend"), others.pop("mask")]
    else:
        return
    output = node.outputs[0]
    for value in candidates:
        if isinstance(value, BufferView) and value.is_whole_temporary and value.same_layout(output):
            sharing = [
                x for x in node.inputs if isinstance(x, BufferView) and x.buffer is value.buffer
            ]
            if all(map(value.is_same, sharing)) and not any(map(value.is_same, others.values())):
                assert value.buffer is not None
                yield value.buffer


def _reusable(node: Node, number: int) -> list[Buffer]:
    """The buffers whose memory the first output of one stage may take, if the node is their last
    user. A follower is best served by one that has just passed through the cache."""
    stages = node.stages
    if not node.followers:
        return list(_replaceable(node))
    output, rows = stages[number].outputs[0].buffer, used_by_rows(node)
    later = {b for stage in stages[number + 1 :] for b in (*stage.read(), *stage.written())}
    if number == 0:
        return [b for b in _replaceable(stages[0]) if b not in later]
    earlier = [b for stage in stages[:number] for b in stage.written()][::-1]
    earlier += [b for stage in stages[: number + 1] for b in stage.read()]
    return [b for b in earlier if {b, output} <= rows and b.size == output.size and b not in later]


def plan_memory(
    nodes: list[Node], workspaces: list[int], alignment: int, kept: Set[Buffer] = frozenset()
) -> tuple[dict[object, int], int]:
    """The offset of each temporary and of each node's workspace, and the size of the arena.

    Nothing takes the place of those that are `kept`.
    """

    def padded(size: int) -> int:
        return max(1, -(-size // alignment)) * alignment

    used = [
        [b for b in dict.fromkeys((*node.read(), *node.written())) if b.role == "temporary"]
        for node in nodes
    ]
    last_use = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    arena = Arena()
    offsets: dict[object, int] = {}
    for position, (node, workspace) in enumerate(zip(nodes, workspaces, strict=True)):
        dying = [buffer for buffer in used[position] if last_use[buffer] == position]
        dying = [buffer for buffer in dying if buffer not in kept]
        for number, stage in enumerate(node.stages):
            output = stage.outputs[0] if stage.outputs else None
            if output and output.is_whole_temporary and output.buffer not in offsets:
                for buffer in _reusable(node, number):
                    if buffer in dying and buffer in offsets:
                        offsets[output.buffer] = offsets[buffer]
                        dying.remove(buffer)
                        break
            for buffer in (*stage.read(), *stage.written()):
                if buffer.role == "temporary" and buffer not in offsets:
                    offsets[buffer] = arena.take(padded(buffer.size))
        offsets[node] = arena.take(padded(workspace))
        arena.give_back(offsets[node], padded(workspace))
        for buffer in dying:
            arena.give_back(offsets[buffer], padded(buffer.size))
    return offsets, arena.size
