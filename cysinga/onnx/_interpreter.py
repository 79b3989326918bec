"""Running a graph: shape arithmetic on the host, and the rest on the device."""

from functools import partial
from typing import Any, NamedTuple

from cysinga._core import compute_dtype, host_device
from cysinga._engine.observer import unobserved
from cysinga.device import Device
from cysinga.onnx._export.tracer import is_tracing
from cysinga.onnx._graph import Graph, Node
from cysinga.onnx._operators import OPERATORS
from cysinga.onnx._operators.table import Operator, Value, on_host
from cysinga.onnx._patterns import FUSED
from cysinga.tensor import Tensor

MAX_HOST_SIZE = 64  # elements
_FOLD_CACHE_SIZE = 256  # folded results, for each node


class Context(NamedTuple):
    """One call of a model. Without modes, each node has the one that the file gives it."""

    values: dict[str, Value]
    device: Device
    training: bool | None = None
    updates_stats: bool | None = None  # training, and not frozen


class Program:
    """A graph that is ready to run. Each value is dropped after its last use."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        last_use = dict.fromkeys(graph.inputs, 0)
        for position, node in enumerate(graph.nodes):
            used = [name for name in node.reads() if name in last_use] + node.outputs
            last_use.update((name, position) for name in used if name)
        self._own_outputs = {name for name in graph.outputs if name in last_use}
        self._instructions = [(Instruction(node), list[str]()) for node in graph.nodes]
        for name, position in last_use.items():
            if name not in self._own_outputs and self._instructions:
                self._instructions[position][1].append(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._graph,)

    def __call__(self, context: Context, *inputs: Value) -> list[Value]:
        values = context.values
        values.update(zip(self._graph.inputs, inputs, strict=True))
        for instruction, dead in self._instructions:
            instruction(context)
            for name in dead:
                del values[name]
        results = [values[name] for name in self._graph.outputs]
        for name in self._own_outputs:
            del values[name]
        return results


class Instruction:
    """A node, bound to its operator."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._operator: Operator = FUSED.get(node.op) or OPERATORS[node.op]
        self._bodies = {name: Program(graph) for name, graph in node.graphs.items()}
        self._unfused = self._bodies.pop("unfused", None)
        slots = [self._operator.slot(position) for position in range(len(node.inputs))]
        self._conversions = [slot.convert for slot in slots if slot]
        fixed = dict(version=node.version, outputs=len(node.outputs), result_type=node.dtypes[0])
        # Only a Cast rounds to a dtype that is computed in another.
        self._dtypes = [compute_dtype(t) if t and node.op != "Cast" else t for t in node.dtypes]
        wanted = self._operator.parameters
        self._keywords = node.attributes | {key: fixed[key] for key in fixed if key in wanted}
        self._from_context = [key for key in Context._fields[1:] if key in wanted]
        self._folded: dict[object, list[Value] | None] = {}

    def __call__(self, context: Context) -> None:
        node, values = self._node, context.values
        inputs = [values[name] if name else None for name in node.inputs]
        try:
            folds = self._operator.folds and not any(isinstance(x, Tensor) for x in inputs)
            # What is small enough to fold goes by the batch size, which an export leaves free.
            results = self._fold(inputs, context) if folds and not is_tracing() else None
            results = results or self._compute(inputs, context)
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            kind = next((k for k in (TypeError, IndexError) if isinstance(error, k)), ValueError)
            raise kind(f"{node.op} node {node.name!r}: {error}") from None
        if results is None:  # a pattern whose operands turn out not to suit the fused operation
            assert self._unfused is not None
            results = self._unfused(context)
        for name, result in zip(node.outputs, results, strict=True):
            if name:
                values[name] = result

    def _compute(self, inputs: list[Any], context: Context) -> list[Value] | None:
        arguments = [
            None if x is None else convert(x, context.device)
            for x, convert in zip(inputs, self._conversions, strict=True)
        ]
        keywords = self._keywords
        if self._from_context or self._bodies:
            keywords = keywords | {key: getattr(context, key) for key in self._from_context}
            keywords |= {name: partial(body, context) for name, body in self._bodies.items()}
        results = self._operator.function(*arguments, **keywords)
        if results is None:
            return None
        results = results if isinstance(results, tuple | list) else [results]
        return [
            x.as_type(dtype) if dtype and isinstance(x, Tensor) else x
            for x, dtype in zip(results, self._dtypes, strict=False)
        ]

    def _fold(self, inputs: list[Any], context: Context) -> list[Value] | None:
        """The results as arrays, which no recording sees. None if they are too large."""
        key = tuple([x if x is None else (x.shape, x.tobytes()) for x in inputs])
        try:
            return self._folded[key]
        except KeyError:
            pass
        with unobserved():
            results = self._compute(inputs, context._replace(device=host_device()))
            if results is not None and all(x.size <= MAX_HOST_SIZE for x in results):
                results = [on_host(x) for x in results]
            else:
                results = None
        if len(self._folded) >= _FOLD_CACHE_SIZE:
            self._folded.clear()
        self._folded[key] = results
        return results
