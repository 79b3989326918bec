"""The GPU's own graph passes. Like the others, they change no bit."""

from dataclasses import replace
from typing import Any

from cysinga._backends.cuda.launcher import HALVES
from cysinga._core import Device
from cysinga._graph.dce import overwrites
from cysinga._graph.fusion import Editor
from cysinga._graph.gradients import UPDATES
from cysinga._graph.nodes import Buffer, BufferView, Node

# By the kernel that sums an image's channels: the place of that image, and who can sum it instead.
SUMMED = {
    "batch_statistics": (0, "conv2d"),
    "batch_norm_parameter_gradients": (1, "conv2d_input_gradient"),
}
# Beside the elementwise ones, the kernels that convert an operand as a copy would.
NARROWS_OUTPUT = ("layer_norm",)
WIDENS_INPUT = {"layer_norm_gradient": 4, "softmax_cross_entropy": 0}


def fuse(nodes: list[Node], device: Device) -> list[Node]:
    return gather_updates(absorb_channel_sums(absorb_casts(nodes, device)))


def absorb_casts(nodes: list[Node], device: Device) -> list[Node]:
    """Have kernels write and read 16 bits themselves, in place of a copy from or to float32."""
    editor = Editor(nodes)
    for position in range(len(nodes)):
        cast = editor.nodes[position]
        if cast.kernel != "copy" or not isinstance(source := cast.inputs[0], BufferView):
            continue
        target = cast.outputs[0]
        if not target.is_whole or not source.is_whole:
            continue
        if not source.same_layout(target._replace(dtype=source.dtype)):
            continue
        if target.dtype in HALVES and source.dtype == "float32":
            _narrow_earlier(editor, position, source, target, device)
        elif source.dtype in HALVES and target.dtype == "float32":
            _widen_later(editor, position, source, target, device)
    return editor.result()


def _within(whole: BufferView, view: Any, old: Buffer | None) -> Any:
    """A view of the `old` buffer, as the same elements of another."""
    if not isinstance(view, BufferView) or view.buffer is not old:
        return view
    offset = view.offset // view.dtype.itemsize * whole.dtype.itemsize
    return view._replace(buffer=whole.buffer, offset=offset, dtype=whole.dtype)


def _narrow_earlier(
    editor: Editor, position: int, wide: BufferView, narrow: BufferView, device: Device
) -> None:
    place = editor.uses.only_writer(wide)
    if place is None or editor.uses.readers[wide.buffer] != {position}:
        return
    producer = editor.nodes[place]
    if producer.kernel == "copy" or not (overwrites(producer) or producer.kernel in NARROWS_OUTPUT):
        return
    if editor.uses.only_writer(narrow) == position and producer.outputs[0].buffer is wide.buffer:
        merged = replace(
            producer, outputs=[_within(narrow, x, wide.buffer) for x in producer.outputs]
        )
        if device._workspace(merged) is not None:
            editor.put(position, None)
            editor.put(place, merged)


def _widen_later(
    editor: Editor, position: int, narrow: BufferView, wide: BufferView, device: Device
) -> None:
    places = editor.uses.readers.get(wide.buffer, set())
    if editor.uses.only_writer(wide) != position or not places:
        return
    if not editor.uses.unchanged([narrow], position, max(places) + 1):
        return
    merged = {}
    for place in places:
        reader = editor.nodes[place]
        inputs = [_within(narrow, x, wide.buffer) for x in reader.inputs]
        changed = [n for n, x in enumerate(inputs) if x is not reader.inputs[n]]
        merged[place] = replace(reader, inputs=inputs)
        is_elementwise = overwrites(reader) and reader.kernel != "copy"
        if not is_elementwise and changed != [WIDENS_INPUT.get(reader.kernel)]:
            return
        if device._workspace(merged[place]) is None:
            return
    editor.put(position, None)
    for place, node in merged.items():
        editor.put(place, node)


def absorb_channel_sums(nodes: list[Node]) -> list[Node]:
    """Have a convolution sum its result's channels for batch norm, while it has them at hand."""
    editor = Editor(nodes)
    for position, sums in enumerate(nodes):
        if sums.kernel not in SUMMED:
            continue
        image, kernel = sums.inputs[SUMMED[sums.kernel][0]], SUMMED[sums.kernel][1]
        place = editor.uses.only_writer(image)
        if place is None or (leader := editor.nodes[place]).kernel != kernel or leader.followers:
            continue
        if not image.is_same(leader.outputs[0]) or sums.outputs[0].shape != image.shape[1:2]:
            continue
        between = [editor.nodes[n] for n in range(place + 1, position) if n in editor.nodes]
        if not any(_keep_order(sums, other) for other in between):
            editor.put(position, None)
            editor.put(place, replace(leader, followers=(sums,)))
    return editor.result()


def _keep_order(one: Node, other: Node) -> bool:
    written, used = set(one.written()), {*one.read(), *one.written()}
    has_effects = other.host is not None or other.fault is not None
    return has_effects or not (
        written.isdisjoint(other.read()) and used.isdisjoint(other.written())
    )


def gather_updates(nodes: list[Node]) -> list[Node]:
    """Make one node of an optimizer's updates of one parameter after another."""
    groups: list[list[Node]] = []
    settings, written, read = None, set[Buffer](), set[Buffer]()
    for node in nodes:
        if node.kernel not in UPDATES:
            groups.append([node])
            continue
        counting = groups.pop() if groups and _counts_for(groups[-1][0], node) else []
        own = [node, *counting]
        # What the parameters of one launch have in common.
        alike = [node.kernel, node.ints, node.reals[3:], node.outputs[0].dtype]
        alike += node.inputs[1], node.inputs[-1], [each.inputs[1] for each in counting]
        writes = {buffer for each in own for buffer in each.written()}
        follows = groups and groups[-1][0].kernel in UPDATES and alike == settings
        if not follows or writes & (written | read) or not written.isdisjoint(node.read()):
            groups.append([])
            settings, written, read = alike, set(), set()
        groups[-1] += own
        written |= writes
        read.update(node.read())
    return [replace(first, followers=tuple(rest)) if rest else first for first, *rest in groups]


def _counts_for(node: Node, update: Node) -> bool:
    """Whether it raises Adam's count of steps by 1, or by a bool."""
    count = update.inputs[2] if update.kernel == "adaptive_update" else None
    if node.kernel != "add" or count is None or [node.outputs[0], node.inputs[0]] != [count] * 2:
        return False
    step = node.inputs[1]
    return bool(step.dtype == "bool" if isinstance(step, BufferView) else step == 1)
