"""Passes that merge nodes, so that values make fewer trips to memory. None changes a bit."""

from dataclasses import replace
from typing import Any

from cysinga._core import DTYPES, Device, is_float
from cysinga._graph.nodes import BufferView, Node, Uses
from cysinga._graph.schemas import CLAMP
from cysinga._ops.elementwise import KERNELS as ELEMENTWISE

RELU_GRADIENT = "relu_gradient_a"  # g where y is positive, and 0 elsewhere

MOST_CHAIN_INPUTS, MOST_CHAIN_ROWS = 6, 12


class Editor:
    """A list of nodes, with its uses kept up to date. Removed nodes leave a gap until `result`."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = dict(enumerate(nodes))
        self.uses = Uses(nodes)

    def put(self, position: int, node: Node | None) -> None:
        self.uses.remove(position, self.nodes.pop(position))
        if node is not None:
            self.nodes[position] = node
            self.uses.add(position, node)

    def movable_source(self, position: int, value: Any) -> int | None:
        """The node that makes `value` for this one alone, if it could as well run in its place."""
        source = self.uses.only_writer(value)
        if source is None or self.uses.readers.get(value.buffer) != {position}:
            return None
        producer, output = self.nodes[source], self.nodes[position].outputs[0]
        if len(producer.outputs) != 1 or not value.is_same(producer.outputs[0]):
            return None
        if output.buffer in producer.read():
            return None
        return source if self.uses.unchanged(producer.inputs, source, position) else None

    def result(self) -> list[Node]:
        return [node for _, node in sorted(self.nodes.items())]


def mask_before_pooling(nodes: list[Node]) -> list[Node]:
    """Going back through ReLU and then max pooling, mask the small gradient instead of the large.

    Only a window's maximum gets a gradient, and that is positive just when the pooled value is.
    The large activation is then not needed after the forward pass.
    """
    editor = Editor(nodes)
    for position, mask in enumerate(nodes):
        if mask.kernel != RELU_GRADIENT:
            continue
        source, activation = editor.movable_source(position, mask.inputs[0]), mask.inputs[1]
        if source is None or "argmax" not in (named := editor.nodes[source].arguments):
            continue
        forward = editor.uses.only_writer(named["argmax"])
        if forward is None or not activation.is_same(editor.nodes[forward].inputs[0]):
            continue
        pooled = editor.nodes[forward].outputs[0]
        is_unchanged = editor.uses.unchanged([pooled, activation], forward, position)
        if is_unchanged and mask.outputs[0].same_layout(mask.inputs[0]):
            masked = named["dy"].fresh()
            spread = editor.nodes[source].with_arguments(dy=masked)
            editor.put(source, replace(mask, outputs=[masked], inputs=[named["dy"], pooled]))
            editor.put(position, replace(spread, outputs=mask.outputs))
    return editor.result()


def absorb_epilogues(nodes: list[Node], device: Device) -> list[Node]:
    """Move residual additions, ReLU, its gradient and clamps into the kernel before them."""
    editor = Editor(nodes)
    for position, node in enumerate(nodes):
        if _is_plain_clamp(node):
            node = replace(node, inputs=node.inputs[:1], reals=tuple(node.inputs[1:]))
        elif node.kernel not in ("add", "relu", RELU_GRADIENT):
            continue
        if not all(
            isinstance(x, BufferView) and x.same_layout(node.outputs[0]) for x in node.inputs
        ):
            continue
        node = _shaped_like_product(editor, node)
        output = node.outputs[0]
        orders = [node.inputs, node.inputs[::-1]] if node.kernel == "add" else [node.inputs]
        options = []
        for value, *others in orders:
            source = editor.movable_source(position, value)
            if source is None or any(x.buffer in (value.buffer, output.buffer) for x in others):
                continue
            merged = _with_epilogue(editor.nodes[source], node, others)
            if merged is not None and device._workspace(merged) is not None:
                options.append((source, merged))
        if options:
            source, merged = max(options, key=lambda option: option[0])
            editor.put(source, None)
            editor.put(position, merged)
    return editor.result()


def _is_plain_clamp(node: Node) -> bool:
    if node.kernel not in ("clamp", "hardtanh"):
        return False
    bounds = node.inputs[1:]
    return all(isinstance(x, int | float) for x in bounds) and bounds[0] < bounds[1]


def _shaped_like_product(editor: Editor, node: Node) -> Node:
    """A dense layer makes (batch * steps, features), and what follows sees a reshape of that."""
    for value in node.inputs:
        source = editor.uses.only_writer(value)
        if source is not None and editor.nodes[source].kernel == "matmul":
            made = editor.nodes[source].outputs[0]
            if made.is_whole_temporary and made.is_row_major and value.is_row_major:
                outputs, inputs = (
                    [x._replace(shape=made.shape, strides=made.strides) for x in operands]
                    for operands in (node.outputs, node.inputs)
                )
                return replace(node, outputs=outputs, inputs=inputs)
    return node


def _with_epilogue(producer: Node, node: Node, others: list[BufferView]) -> Node | None:
    if not (named := producer.arguments):
        return None
    if named["mask"] or (named["relu"] and node.kernel != RELU_GRADIENT):
        return None  # they come in a fixed order
    if named["addend"] and node.kernel == "add":
        return None
    merged = producer.with_arguments(
        addend=others[0] if node.kernel == "add" else named["addend"],
        relu=named["relu"] or (CLAMP if node.reals else node.kernel == "relu"),
        mask=others[0] if node.kernel == RELU_GRADIENT else None,
    )
    absorbed, reals = (*producer.absorbed, node.kernel), node.reals or producer.reals
    return replace(merged, outputs=node.outputs, absorbed=absorbed, reals=reals)


def chain_elementwise(nodes: list[Node]) -> list[Node]:
    """Run consecutive elementwise operations a tile at a time, with no temporary between them."""
    editor = Editor(nodes)
    for position, node in enumerate(nodes):
        if not _can_chain(node):
            continue
        for value in list(node.inputs):
            consumer = editor.nodes[position]
            source = editor.movable_source(position, value)
            if source is None or not _can_chain(producer := editor.nodes[source]):
                continue
            uses = [
                x for x in consumer.inputs if isinstance(x, BufferView) and x.buffer is value.buffer
            ]
            if value.shape != node.outputs[0].shape or not all(map(value.is_same, uses)):
                continue
            if producer.ints == node.ints and (merged := _chained(producer, consumer)):
                editor.put(source, None)
                editor.put(position, merged)
    return editor.result()


def _can_chain(node: Node) -> bool:
    """A value between two rows must be a float that is stored as it is computed."""
    if node.kernel != "chain" and not ELEMENTWISE.get(node.kernel):
        return False
    dtype = node.outputs[0].dtype
    return is_float(dtype) and dtype is DTYPES[node.ints[0]]


def _chained(producer: Node, consumer: Node) -> Node | None:
    value = producer.outputs[0]
    inputs: list[Any] = []

    def number_of(operand: Any) -> int:
        for number, known in enumerate(inputs):
            if isinstance(operand, BufferView) and operand.is_same(known):
                return number
        inputs.append(operand)
        return len(inputs) - 1

    first = [number_of(x) for x in producer.inputs]
    second = [None if value.is_same(x) else number_of(x) for x in consumer.inputs]
    chain: list[tuple[str, tuple[int, ...]]] = []
    for node, numbers in ((producer, first), (consumer, second)):
        last = len(inputs) + len(chain) - 1
        values = [last if number is None else number for number in numbers]
        for row, operands in node.chain or [(node.kernel, tuple(range(len(numbers))))]:
            chain.append((row, tuple(values[operand] for operand in operands)))
            values.append(len(inputs) + len(chain) - 1)
    if len(inputs) > MOST_CHAIN_INPUTS or len(chain) > MOST_CHAIN_ROWS:
        return None
    rows = tuple(row for row, _ in chain)
    return replace(consumer, kernel="chain", inputs=inputs, chain=tuple(chain), absorbed=rows)
