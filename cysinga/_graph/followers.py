"""Fusing kernels that work along the same rows, so that a block of those visits memory once.

A product or a convolution may lead. Its followers, such as batch norm, its statistics, activations,
dropout and layer norm, and the gradients of those, take each block while it is in cache. They are
the kernels that eager mode runs, with the same blocks, so no bit changes.
"""

import math
from dataclasses import replace

from cysinga._core import Device
from cysinga._graph.dce import overwrites
from cysinga._graph.nodes import Buffer, BufferView, Node, Uses

LEADERS = ("matmul", "conv2d", "conv2d_input_gradient")
MOST_STAGES = 12  # as in followers.h
REACH = 32  # nodes that a follower may move back past


def _views(node: Node) -> list[BufferView]:
    return [x for x in node.outputs + node.inputs if isinstance(x, BufferView) and x.buffer]


def _size(node: Node) -> int:
    """The elements that its blocks cover."""
    views = node.outputs[:1] if node.kernel in LEADERS else _views(node)
    return max((math.prod(x.shape) for x in views), default=0)


def used_by_rows(node: Node) -> set[Buffer]:
    """The buffers of which each stage touches only the block that it is working on."""
    size, stages = _size(node), node.stages
    found: set[Buffer] = set()
    others = set(stages[0].read() if node.kernel in LEADERS else ())
    for view in (view for stage in stages for view in _views(stage)):
        assert view.buffer is not None
        (found if view.is_whole and math.prod(view.shape) == size else others).add(view.buffer)
    return found - others


class _Group:
    """A node, with what is needed to tell whether others can pass it or join it."""

    def __init__(self, node: Node, width: int | None) -> None:
        self.node, self.width = node, width
        self.read, self.written = set(node.read()), set(node.written())
        self.rows = set() if width is None else used_by_rows(node)
        self.is_visible = any(b.role not in ("temporary", "result") for b in self.written)

    def contested(self, other: "_Group") -> set[Buffer]:
        return self.written & (other.read | other.written) | self.read & other.written

    def keeps_order_with(self, other: "_Group") -> bool:
        for one, two in ((self, other), (other, self)):
            if one.node.host or (one.node.fault and (two.node.fault or two.is_visible)):
                return True
        return bool(self.contested(other))

    def joined(self, later: "_Group") -> "_Group | None":
        widths = {self.width, later.width} - {0}
        followers = (*self.node.followers, *later.node.stages)
        if len(widths) > 1 or len(followers) >= MOST_STAGES:
            return None
        both = _Group(replace(self.node, followers=followers), self.width or later.width)
        return both if self.contested(later) <= both.rows else None


def _join_earlier(groups: list[_Group], position: int) -> int | None:
    """Move a group into the latest that shares rows with it. Returns where that then is."""
    group = groups[position]
    if not group.rows or group.node.kernel in LEADERS:
        return None
    needed: list[_Group] = []  # those in between that must still come first
    for place in range(position - 1, max(position - REACH, 0) - 1, -1):
        other = groups[place]
        if other.node.scope.backward != group.node.scope.backward:
            break
        is_needed = any(map(other.keeps_order_with, needed))
        if other.rows & group.rows and _size(other.node) == _size(group.node):
            if is_needed or (both := other.joined(group)) is None:
                return None
            passed = [each for each in groups[place + 1 : position] if each not in needed]
            groups[place : position + 1] = [*needed[::-1], both, *passed]
            return place + len(needed)
        if is_needed or other.keeps_order_with(group):
            needed.append(other)
    return None


def gather_followers(nodes: list[Node], device: Device) -> list[Node]:
    groups: list[_Group] = []
    for node in nodes:
        width = None if node.host or node.fault else device._row_length(node)
        groups.append(_Group(node, 0 if node.kernel in LEADERS else width))
        position: int | None = len(groups) - 1
        while position is not None:
            position = _join_earlier(groups, position)
    nodes = [group.node for group in groups]
    uses = Uses(nodes)
    for position, group in enumerate(groups):
        made = {group.node.outputs[0].buffer} if group.node.kernel in LEADERS else set()
        for buffer in group.rows - made if group.node.followers else ():
            users = {*uses.readers.get(buffer, ()), *uses.writers.get(buffer, ())}
            if buffer.role == "temporary" and users == {position}:
                buffer.role = "local"
    return nodes


def recompute_batch_norm(nodes: list[Node], device: Device) -> list[Node]:
    """Where an activation's gradient needs batch norm's output, make that again from the input.

    Batch norm's own gradient is about to read the input anyway. With followers, the output is then
    never stored in either direction.
    """
    uses = Uses(nodes)
    before: dict[int, list[Node]] = {}
    for position, norm in enumerate(nodes):
        if norm.kernel != "batch_norm" or norm.arguments["addend"] or norm.arguments["mask"]:
            continue
        y, x = norm.outputs[0], norm.inputs[0]
        readers = sorted(uses.readers.get(y.buffer, ()))
        if uses.only_writer(y) is None or len(readers) != 2 or device._row_length(norm) is None:
            continue
        last = readers[1]
        is_near = any(0 < place - last <= REACH for place in uses.readers[x.buffer])
        is_elementwise = all(
            overwrites(nodes[place]) and device._row_length(nodes[place]) == 0 for place in readers
        )
        if is_near and is_elementwise and uses.unchanged(norm.inputs, position, last):
            again, reader = y.fresh(), nodes[last]
            before.setdefault(last, []).append(replace(norm, outputs=[again], scope=reader.scope))
            reader.inputs = [
                each._replace(buffer=again.buffer)
                if isinstance(each, BufferView) and each.buffer is y.buffer
                else each
                for each in reader.inputs
            ]
    return [each for place, node in enumerate(nodes) for each in (*before.get(place, ()), node)]
