"""Passes for weights that a step only reads, being frozen or in inference: work is done once."""

from collections.abc import Set
from dataclasses import replace
from typing import Any

from cysinga._core import Device, dtype_code
from cysinga._graph.fusion import Editor
from cysinga._graph.nodes import Buffer, BufferView, Node, Uses, buffers_in, new_view

# A constant is only worth its memory if it is small, or not much larger than what it comes from.
SMALL_BYTES, MOST_GROWTH = 1 << 16, 16

_WEIGHTS = {"conv2d": 1, "conv2d_prepare": 1, "matmul": 1, "matmul_prepare": 0}  # among the inputs


def _weight_of(node: Node) -> Any:
    return node.inputs[_WEIGHTS[node.kernel]] if node.kernel in _WEIGHTS else None


def _constant_buffers(nodes: list[Node]) -> set[Buffer]:
    uses = Uses(nodes)
    constant: set[Buffer] = set()
    for node in nodes:
        # A call to Python may change a fixed buffer, as an optimizer does its learning rate. It
        # leaves weights to kernels.
        steady = buffers_in([_weight_of(node)]) if uses.host_calls else node.read()
        constant.update(b for b in steady if b.role == "fixed" and b not in uses.writers)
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
        given = {name: value for name, value in norm.arguments.items() if value}
        source = editor.movable_source(position, given.pop("x", None))
        if source is None or not given.keys() <= {"mean", "rstd", "weight", "bias"}:
            continue
        conv = editor.nodes[source]
        is_constant = constant.issuperset(buffers_in(conv.inputs[1:]))
        if conv.kernel == "conv2d" and conv.arguments and is_constant:
            *preparation, folded = _folded(conv, norm)
            editor.put(source, None)
            editor.put(position, folded)
            before[folded] = preparation
    return [each for node in editor.result() for each in (*before.get(node, ()), node)]


def _folded(conv: Node, norm: Node) -> list[Node]:
    """The nodes that make the new filters and bias, and then the convolution with those."""
    old, named, nodes = conv.arguments, norm.arguments, []

    def compute(row: str, a: Any, b: Any, like: BufferView = named["mean"]) -> BufferView:
        result = new_view(like.shape, like.dtype)
        nodes.append(Node(row, [result], [a, b], (dtype_code(like.dtype),), scope=norm.scope))
        return result

    factor = compute("multiply", named["rstd"], named["weight"] or 1.0)
    centred = compute("multiply", compute("subtract", old["bias"] or 0.0, named["mean"]), factor)
    by_filter = factor._replace(shape=(*factor.shape, 1, 1, 1), strides=(1, 0, 0, 0))
    weight = compute("multiply", old["weight"], by_filter, old["weight"])
    conv = conv.with_arguments(weight=weight, bias=compute("add", centred, named["bias"] or 0.0))
    return [*nodes, replace(conv, outputs=norm.outputs, absorbed=(norm.kernel,))]


def pack_weights(
    nodes: list[Node], device: Device, trained: Set[Buffer | None] = frozenset()
) -> list[Node]:
    """Pack or transform constant filters and right operands of products, in nodes of their own.

    The `trained` ones change between steps. The backward pass is left alone, since it would need a
    second copy of each.
    """
    constant, result = _constant_buffers(nodes) - trained, []
    matrices: dict[tuple[BufferView, int], BufferView] = {}  # each is packed once for all uses
    for node in nodes:
        name = "weight" if node.kernel == "conv2d" else "b"
        weight = None if node.scope.backward else node.arguments.get(name)
        if weight and weight.buffer in constant and (prepare := _packing(node, weight, device)):
            key = weight, prepare.outputs[0].nbytes  # the size tells 16 bits from 32
            packed = matrices.get(key, prepare.outputs[0])
            ready = node.with_arguments(**{name: weight._replace(buffer=None)}, packed=packed)
            if device._workspace(ready) is not None:
                result += [] if key in matrices else [prepare]
                matrices |= {key: packed} if node.kernel == "matmul" else {}
                node = ready
        result.append(node)
    return result


def _packing(node: Node, weight: BufferView, device: Device) -> Node | None:
    """Given an empty output, these kernels ask for a workspace of the size that it should have."""
    prepare = Node(f"{node.kernel}_prepare", [new_view((0,), weight.dtype)], [weight])
    if node.kernel == "conv2d":
        x, y = (view._replace(buffer=None) for view in (node.arguments["x"], node.outputs[0]))
        prepare.inputs, prepare.ints = [x, weight, y], node.with_arguments(packed=None).ints
    elif len(weight.shape) == 2:
        prepare.inputs.append(node.arguments["a"]._replace(buffer=None))
    else:
        return None
    count = (device._workspace(prepare) or 0) // weight.dtype.itemsize
    outputs = [new_view((count,), weight.dtype)]
    return replace(prepare, outputs=outputs, scope=node.scope) if count else None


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
