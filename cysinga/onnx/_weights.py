"""Telling a file's weights from its other constants, which ONNX does not do."""

from collections import defaultdict
from functools import cache
from typing import Literal

import numpy as np

from cysinga._core import is_float
from cysinga.onnx._graph import Graph, Node
from cysinga.onnx._interpreter import MAX_HOST_SIZE
from cysinga.onnx._operators import OPERATORS
from cysinga.onnx._operators.table import Array

Kind = Literal["parameter", "buffer", "constant"]

_MASKED = -1e4  # the mildest value that people add to a score to rule it out
_REARRANGING = frozenset(
    ("Cast", "Concat", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
)


def classify(
    graph: Graph, arrays: dict[str, Array], initializers: set[str], parameters: set[str] | None
) -> dict[str, Kind]:
    """What becomes of each array that the graph uses. `parameters` has their names, if known.

    A batch norm whose statistics are shared gets copies, which are added to `arrays`.
    """
    _separate_statistics(graph, arrays)
    uses = _uses(graph)
    products = {node.outputs[0] for node in graph.all_nodes() if node.op == "MatMul"}
    raw = set(graph.inputs)  # the inputs, before any weight has touched them
    centred: set[str] = set()

    def normalizes(op: str, place: int, other: str) -> bool:
        return (
            other in centred if op == "Mul" else op in ("Sub", "Div") and place > 0 and other in raw
        )

    @cache
    def roles(name: str) -> set[str]:
        found = set()
        for node, place in uses[name]:
            slot = OPERATORS[node.op].slot(place)
            role = slot.role if slot else "data"
            other = node.inputs[place - 1]
            if role == "data" and node.op in _REARRANGING:
                found |= {r for r in roles(node.outputs[0]) if r != "statistic"} or {role}
            elif node.op == "Add" and other in products:
                found.add("bias" if name in arrays and arrays[name].ndim == 1 else role)
            elif node.dtypes[0] == "bool" or normalizes(node.op, place, other):
                found.add("setting")
            else:
                found.add(role)
        return found

    for node in graph.nodes:
        if node.op in (*_REARRANGING, "Sub", "Div", "Resize") and node.inputs[0] in raw:
            raw.add(node.outputs[0])
            if node.op == "Sub" or (node.op in _REARRANGING and node.inputs[0] in centred):
                centred.add(node.outputs[0])
        elif node.op == "Mul" and any(x in arrays and arrays[x].size == 1 for x in node.inputs):
            raw.update(node.outputs if raw.intersection(node.inputs) else ())

    kinds: dict[str, Kind] = {}
    for name in graph.captured():
        array = arrays[name]
        may_learn = name in initializers and is_float(array.dtype)
        found = roles(name) if is_float(array.dtype) or array.size > MAX_HOST_SIZE else set()
        if "statistic" in found:
            kinds[name] = "buffer"
        elif may_learn and (_is_weight(array, found) if parameters is None else name in parameters):
            kinds[name] = "parameter"
        elif array.size <= MAX_HOST_SIZE or found == {"host"}:
            kinds[name] = "constant"
        else:
            kinds[name] = "buffer"
    return {name: kinds[name] for name in arrays if name in kinds}


def _is_weight(array: Array, roles: set[str]) -> bool:
    if not array.size or "host" in roles:
        return False
    if "weight" in roles:
        return True
    if not roles & {"bias", "data"} or not _MASKED < array.min() <= array.max() < np.inf:
        return False
    is_mask = array.ndim > 1 and 0 < np.count_nonzero(array) == np.sum(array == 1) < array.size
    return "bias" in roles or (array.size > 1 and not is_mask)


def _uses(graph: Graph) -> dict[str, list[tuple[Node, int]]]:
    uses = defaultdict(list)
    for node in graph.all_nodes():
        for place, name in enumerate(node.inputs):
            uses[name].append((node, place))
    return uses


def _separate_statistics(graph: Graph, arrays: dict[str, Array]) -> None:
    uses = _uses(graph)
    for name in [name for name in arrays if len(uses[name]) > 1]:
        for node, place in uses[name]:
            if node.op == "BatchNormalization" and place >= 3:
                node.inputs[place] = copy = f"{node.outputs[0]}#{('mean', 'var')[place - 3]}"
                arrays[copy] = arrays[name]
