"""Freeing the batch size that an exporter has fixed, where that is provably harmless."""

from collections.abc import Callable

import numpy as np

from cysinga.onnx._graph import Graph, Input, Node
from cysinga.onnx._operators.table import Array

_BROADCASTING = frozenset(("Add", "Div", "Mul", "PRelu", "Sub"))
# These treat each sample of their first input alone, and keep its rank.
_PER_SAMPLE = frozenset((
    "AveragePool", "BatchNormalization", "Cast", "Clip", "Conv", "ConvTranspose", "Dropout", "Elu",
    "Erf", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "HardSigmoid", "HardSwish",
    "InstanceNormalization", "LRN", "LeakyRelu", "MatMul", "MaxPool", "Relu", "Selu", "Sigmoid",
    "Softplus", "Tanh",
))  # fmt: skip


def free_batch(
    graph: Graph,
    inputs: list[Input],
    arrays: dict[str, Array],
    batch_size_of: Callable[[str], int | None],
) -> list[Input]:
    """The inputs, with any length along axis 0 if every node treats each sample alone.

    A Reshape to that batch size is then changed to keep its input's, by a shape added to `arrays`.
    """
    shapes = [each.shape or [] for each in inputs]
    sizes = {shape[0] if len(shape) > 1 else None for shape in shapes}
    if len(sizes) != 1 or not isinstance(size := sizes.pop(), int):
        return inputs
    ranks = dict(zip(graph.inputs, map(len, shapes), strict=True))  # of the batched values
    for node in graph.nodes:
        rank = _batched_rank(node, ranks, arrays)
        if rank < 2 or (node.op == "Reshape" and batch_size_of(node.outputs[0]) != size):
            return inputs
        ranks[node.outputs[0]] = rank
    for node in graph.nodes:
        if node.op == "Reshape":
            name = f"{node.outputs[0]}#shape"
            arrays[name] = np.array([0, *arrays[node.inputs[1]][1:]], np.int64)
            node.inputs[1], node.attributes["allowzero"] = name, 0
    return [x._replace(shape=[None, *shape[1:]]) for x, shape in zip(inputs, shapes, strict=True)]


def _batched_rank(node: Node, ranks: dict[str, int], arrays: dict[str, Array]) -> int:
    """The rank of the result, or 0 if the node could mix samples or depend on their number."""
    found = {ranks[name] for name in node.inputs if name in ranks}
    constants = [name for name in node.inputs if name and name not in ranks]
    if len(found) != 1 or any(name not in arrays for name in constants):
        return 0
    rank, known = found.pop(), [arrays[name] for name in constants]
    if node.op in _BROADCASTING:
        return rank * all(x.ndim < rank or x.shape[: x.ndim - rank + 1] == (1,) for x in known)
    if node.op == "Concat":
        return rank * (not known and node.attributes["axis"] % rank > 0)
    if node.op == "Gather" and node.inputs[0] not in ranks:  # an embedding
        return rank + known[0].ndim - 1 if node.attributes["axis"] == 0 else 0
    if [name for name in node.inputs if name in ranks] != node.inputs[:1]:
        return 0
    if node.op in ("Flatten", "LogSoftmax", "Softmax"):
        axis = node.attributes["axis"]
        return 2 * (axis in (1, 1 - rank)) if node.op == "Flatten" else rank * (axis % rank > 0)
    if node.op == "ReduceMean":
        axes = known[0].ravel().tolist() if known else node.attributes.get("axes", [])
        within = bool(axes) and all(axis % rank for axis in axes)
        return (rank if node.attributes["keepdims"] else rank - len(axes)) if within else 0
    if node.op == "Pad":
        widths = known[0].tolist() if known else node.attributes["pads"]
        return rank * (len(node.inputs) < 4 and not any(widths[::rank]))
    if node.op == "Transpose":
        return rank if node.attributes.get("perm", [-1])[0] == 0 else 0
    if node.op == "Reshape":
        shape = known[0].ravel().tolist()
        return len(shape) * (0 not in shape[1:])
    if node.op in ("Gemm", "MatMul") and (known[0].ndim != 2 or node.attributes.get("transA")):
        return 0
    return rank * (node.op in _PER_SAMPLE)
