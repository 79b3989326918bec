"""Dead-code elimination, and the renaming of buffers that comes before it."""

from cysinga._graph.nodes import Buffer, BufferView, Node
from cysinga._ops.elementwise import KERNELS as ELEMENTWISE


def overwrites(node: Node) -> bool:
    """Whether the node writes each element of its output from the inputs at that position only."""
    return node.kernel in ELEMENTWISE or node.kernel in ("copy", "chain")


def separate_versions(nodes: list[Node]) -> list[Node]:
    """Give a temporary a new buffer whenever all of it is overwritten.

    Then most values have one writer, which the other passes rely on. The memory plan puts the
    writes back in place.
    """
    latest: dict[Buffer | None, Buffer | None] = {}

    def current(operand: object) -> object:
        if isinstance(operand, BufferView) and operand.buffer in latest:
            return operand._replace(buffer=latest[operand.buffer])
        return operand

    for node in nodes:
        node.inputs = list(map(current, node.inputs))
        if overwrites(node) and node.outputs[0].is_whole_temporary:
            latest[node.outputs[0].buffer] = node.outputs[0].fresh().buffer
        node.outputs = list(map(current, node.outputs))
    return nodes


def eliminate_dead_code(nodes: list[Node]) -> list[Node]:
    """Keep what reaches memory outside the step, calls Python, or could raise an error."""
    needed: set[Buffer] = set()
    kept = []
    for node in reversed(nodes):
        useful = any(buffer.role != "temporary" or buffer in needed for buffer in node.written())
        if useful or node.host or node.fault:
            needed.update(node.read(), node.written())
            kept.append(node)
    return kept[::-1]
