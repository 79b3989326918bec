"""An imported graph as plain data, which needs no onnx package and is part of the model file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Node(NamedTuple):
    """An ONNX operator. Names are unique across all graphs, and "" is an omitted value."""

    op: str
    version: int  # the opset in which this meaning of the operator began
    name: str
    inputs: list[str]
    outputs: list[str]
    dtypes: list[str]  # of the outputs
    attributes: dict[str, Any]
    graphs: dict[str, Graph]

    def reads(self) -> list[str]:
        """The inputs, and what the bodies take from around them."""
        captured = [name for graph in self.graphs.values() for name in graph.captured()]
        return [name for name in self.inputs if name] + captured

    def map_graphs(self, convert: Callable[[Any], Any]) -> Node:
        """With `convert` applied to each of its graphs."""
        return self._replace(graphs={key: convert(body) for key, body in self.graphs.items()})


class Graph(NamedTuple):
    inputs: list[str]
    nodes: list[Node]  # in the order that they run
    outputs: list[str]

    def captured(self) -> list[str]:
        """The values that it uses but does not make."""
        made = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = [*(name for node in self.nodes for name in node.reads()), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in made]

    def pruned(self) -> Graph:
        """Without the nodes that no output depends on."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                nodes.append(node.map_graphs(Graph.pruned))
                needed.update(nodes[-1].reads())
        return self._replace(nodes=nodes[::-1])

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.graphs.values():
                yield from graph.all_nodes()

    def to_data(self) -> dict[str, Any]:
        nodes = [node.map_graphs(Graph.to_data)._asdict() for node in self.nodes]
        return {"inputs": self.inputs, "nodes": nodes, "outputs": self.outputs}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Graph:
        nodes = [Node(**node).map_graphs(Graph.from_data) for node in data["nodes"]]
        return Graph(data["inputs"], nodes, data["outputs"])


class Input(NamedTuple):
    """What the file says about an input. A free length is None, or its name."""

    name: str
    dtype: str
    shape: list[int | str | None] | None
