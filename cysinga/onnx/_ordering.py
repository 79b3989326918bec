"""Putting the nodes of an ONNX graph in an order in which they can run."""

import graphlib
from collections.abc import Container, Iterable, Iterator

from onnx import AttributeProto, NodeProto


def title(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def toposort(nodes: Iterable[NodeProto], given: Container[str]) -> list[NodeProto]:
    """The file's own order if that works, as it should. `given` has the graph's other values."""
    nodes, producers = list(nodes), dict[str, int]()
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ValueError(f"the value {name!r} is defined twice")
            producers[name] = position
    needs = {
        position: {producers[name] for name in _reads(node) if name in producers}
        for position, node in enumerate(nodes)
    }
    if all(producer < position for position, needed in needs.items() for producer in needed):
        return nodes
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = [f"{nodes[place].op_type} {title(nodes[place])!r}" for place in error.args[1]]
        raise ValueError(f"the graph has a cycle: {' -> '.join(cycle)}") from None


def used_by(nodes: Iterable[NodeProto], outputs: Iterable[str]) -> set[str]:
    return {*outputs, *(name for node in nodes for name in _reads(node))} - {""}


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in (each.g for each in node.attribute if each.type == AttributeProto.GRAPH):
        made = {value.name for values in (graph.input, graph.initializer) for value in values}
        made.update(name for inner in graph.node for name in inner.output)
        yield from used_by(graph.node, (value.name for value in graph.output)) - made
