"""Cutting a graph into segments of ours, and the calls that PyTorch makes between them.

Views belong to neither side. Each side repeats those that it needs, on their base. So a result that
PyTorch sees has the strides, the aliases and the version counter that it would have in eager mode.
"""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from torch.fx import Node

from cysinga._torch import internals
from cysinga._torch.lowering import Call, is_item, is_number, is_view, rule_for, with_ancestors
from cysinga._torch.program import Program
from cysinga._torch.segment import Segment

Step: TypeAlias = Node | list[Node]  # PyTorch's, or a segment's


def _sources(nodes: Iterable[Node]) -> list[Node]:
    """What these nodes come from, looking through views. `_schedule` has noted that on each."""
    return [source for node in nodes for source in node.meta["cysinga_sources"]]


def _schedule(graph: Any) -> list[Step]:
    """Each side keeps its order. PyTorch's nodes go before the open segment or wait until after
    it, so that it is only closed when one of our nodes needs one that waits."""
    steps: list[Step] = []
    segment: dict[Node, None] = {}
    waiting: dict[Node, None] = {}
    owners: dict[Node, list[Node]] = {}  # of the nodes in closed segments

    def close() -> None:
        closed = list(segment)
        owners.update(dict.fromkeys(closed, closed))
        steps.extend([closed] * bool(closed) + list(waiting))
        segment.clear()
        waiting.clear()

    for node in graph.nodes:
        sources = list(dict.fromkeys(_sources(node.all_input_nodes)))
        node.meta["cysinga_sources"] = sources if is_view(node) else [node]
        if node.op in ("placeholder", "output") or is_view(node):
            continue
        follows_us, must_wait = (any(x in it for x in sources) for it in (segment, waiting))
        if is_item(node) and sources[0] in owners:
            owners[node] = owners[sources[0]]
            owners[node].append(node)
        elif is_item(node) or is_number(node):
            is_ours = follows_us and not must_wait and _is_arithmetic(node)
            if follows_us or must_wait:
                (segment if is_ours else waiting)[node] = None
            else:
                steps.append(node)
        elif rule_for(node) is not None:
            if must_wait:
                close()
            segment[node] = None
        elif getattr(internals.schema_of(node.target), "is_mutable", False):
            close()
            steps.append(node)
        elif follows_us or waiting:
            waiting[node] = None
        else:
            steps.append(node)
    close()
    return steps


def _is_arithmetic(node: Node) -> bool:
    """Whether an item or a number can be found without PyTorch."""
    if is_item(node) or rule_for(node) is not None:
        return True
    return internals.schema_of(node.target) is None and all(map(is_number, node.all_input_nodes))


def _with_views(nodes: Iterable[Node], known: dict[Node, None]) -> list[Node]:
    """The nodes, each after the views that it needs and that are not `known` yet."""
    found: list[Node] = []
    for node in nodes:
        if node not in known:
            more = with_ancestors(node, lambda x: x not in known and is_view(x))
            known.update(dict.fromkeys(more))
            found += more
    return found


def _seen_by_torch(steps: list[Step], results: Iterable[Any]) -> set[Node]:
    theirs = [x for step in steps if isinstance(step, Node) for x in step.all_input_nodes]
    return set(_sources([*theirs, *(x for x in results if isinstance(x, Node))]))


def partition(module: Any, visible: int | None, backward: Any) -> Program:
    """Results from `visible` on are only saved for the `backward` module. They keep our layout,
    unless PyTorch is to read them there."""
    graph = module.graph
    steps, (results,) = _schedule(graph), graph.output_node().args
    promised = list(results)
    if backward is not None:
        seen = _seen_by_torch(_schedule(backward.graph), [])
        names = {node.name for node in seen if node.op == "placeholder"}
        promised[visible:] = [x for x in results[visible:] if x.name in names or is_view(x)]
    is_promised = _seen_by_torch(steps, promised)

    is_backward = any(map(internals.is_backward, graph.nodes))
    segments = {id(step): _with_views(step, {}) for step in steps if isinstance(step, list)}
    inputs = {key: _inputs_of(nodes) for key, nodes in segments.items()}
    needed = _seen_by_torch(steps, results).union(*inputs.values())
    calls: list[Call] = []
    known: dict[Node, None] = {}
    for step in steps:
        if isinstance(step, Node):
            calls += [_in_torch(node, module) for node in _with_views([step], known)]
        elif outputs := {node: node in is_promised for node in step if node in needed}:
            segment = Segment(inputs[id(step)], segments[id(step)], outputs, is_backward)
            calls.append(Call(list(outputs), segment, inputs[id(step)], {}))
    views = filter(is_view, graph.output_node().all_input_nodes)
    calls += [_in_torch(node, module) for node in _with_views(views, known)]
    return Program(graph.find_nodes(op="placeholder"), calls, results)


def _inputs_of(nodes: list[Node]) -> list[Node]:
    own = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))


def _in_torch(node: Node, module: Any) -> Call:
    if node.op == "get_attr":
        return Call(node, operator.attrgetter(node.target), (module,), {})
    return Call(node, node.target, node.args, node.kwargs)
