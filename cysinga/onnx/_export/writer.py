"""One ONNX graph from the traces of several batch sizes.

The traces are walked side by side, from the outputs. They must have the same operators, and each
number that differs among them must be a simple function of the batch size, or of a text's length.
"""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from cysinga._core import is_float
from cysinga._ops.arguments import finfo, float64, int64
from cysinga._ops.exchange import to_numpy
from cysinga.onnx._export.tracer import Trace
from cysinga.onnx._export.values import (
    ExportError,
    Value,
    apply,
    cast,
    count_up,
    expand,
    literal,
    reshape,
)

Versions = tuple[Value, ...]  # the same value in each trace
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
HINT = "fixed_batch=True exports it for the example's batch size alone"


class Writer:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces, self._sizes = traces, [trace.batch for trace in traces]
        self._lengths = [trace.length for trace in traces]
        self._nodes: list[NodeProto] = []
        self._initializers: dict[str, Any] = {}  # arrays, and the model's own tensors
        self._names: dict[Versions, str] = {}
        self._repeats: dict[object, str] = {}  # so that equal work is done once
        self._outputs_of: dict[str, Sequence[str]] = {}
        self._scope = ""
        if any(trace.found != traces[0].found for trace in traces):
            raise ExportError(
                "the model uses a tensor that it does not compute within the call, and that is "
                "another one at each call: it is kept from the last call, or made on another thread"
            )
        if any(list(trace.outputs) != list(traces[0].outputs) for trace in traces):
            raise ExportError(f"the model's number of outputs depends on the batch size; {HINT}")
        self._outputs = {
            name: self._name(tuple(trace.outputs[name] for trace in traces))
            for name in traces[0].outputs
        }

    def graph(self, title: str) -> GraphProto:
        if sum(x.size * x.dtype.itemsize for x in self._initializers.values()) > _MOST_BYTES:
            raise ExportError("the weights are over the 2 GiB that one ONNX file can hold")
        first = self._traces[0]
        renamed: dict[str, str] = {}
        for name, inner in self._outputs.items():
            if inner in renamed or inner in self._initializers or inner in first.inputs:
                self._nodes.append(helper.make_node("Identity", [inner], [name], name))
            else:
                renamed[inner] = name
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        graph = helper.make_graph(
            self._nodes,
            title,
            [
                self._signature(name, [t.inputs[name] for t in self._traces])
                for name in first.inputs
            ],
            [
                self._signature(name, [t.outputs[name] for t in self._traces])
                for name in first.outputs
            ],
        )
        for name, x in self._initializers.items():
            array = x if isinstance(x, np.ndarray) else to_numpy(x)
            graph.initializer.append(numpy_helper.from_array(array, name))
        return graph

    def _signature(self, name: str, versions: list[Value]) -> ValueInfoProto:
        if len({value.ndim for value in versions}) > 1:
            raise ExportError(f"the rank of {name} depends on the batch size; {HINT}")
        names = {tuple(self._lengths): "length", tuple(self._sizes): "batch"}
        shape = [
            lengths[0] if len(set(lengths)) == 1 else names.get(lengths)
            for lengths in zip(*(value.shape for value in versions), strict=True)
        ]
        element = helper.np_dtype_to_tensor_dtype(versions[0].dtype)
        return helper.make_tensor_value_info(name, element, shape)

    def _name(self, versions: Versions) -> str:
        """Runs `_emit` on a stack of its own, since a graph may be deeper than Python's."""
        stack = [(versions, self._emit(versions), versions[0].scope)]
        name: Any = None
        while stack:
            waiting, emitter, self._scope = stack[-1]
            try:
                needed = emitter.send(name)
            except StopIteration as done:
                name = self._names[waiting] = done.value
                stack.pop()
                continue
            if (name := self._names.get(needed)) is None:
                stack.append((needed, self._emit(needed), needed[0].scope or self._scope))
        return str(name)

    def _emit(self, versions: Versions) -> Generator[Versions, str, str]:
        """Adds what computes a value and returns its name. It yields to ask for another's."""
        first = versions[0]
        arrays = [value.array for value in versions if value.array is not None]
        if len(arrays) == len(versions) and first.op != "Expand" and _all_equal(arrays):
            return self._constant(arrays[0])
        self._require_alike(versions)
        if first.op == "refused":
            raise ExportError(f"{self._scope or 'the model'} {first.attributes['reason']}")
        if first.op == "literal":
            return (yield self._fitted(arrays))
        if first.op in ("input", "state"):
            if first.op == "state":
                self._initializers[first.attributes["name"]] = first.attributes["tensor"]
            return str(first.attributes["name"])
        columns: list[Any] = list(zip(*(value.inputs for value in versions), strict=True))
        if first.op in ("Reshape", "Expand"):
            if all(
                x.known_shape == y.known_shape for x, y in zip(columns[0], versions, strict=True)
            ):
                return (yield columns[0])
            if first.op == "Reshape" and not first.attributes:
                columns[1] = _with_one_length_left_out(columns[1])
        inputs = []
        for column in columns:
            inputs.append("" if column[0] is None else (yield column))
        if first.op == "part":
            return str(self._outputs_of[inputs[0]][first.attributes["place"]])
        return self._node(first, inputs)

    def _require_alike(self, versions: Versions) -> None:
        def outline(value: Value) -> object:
            return value.op, value.dtype, [x is None for x in value.inputs], _settings(value)

        for size, value in zip(self._sizes, versions, strict=True):
            if outline(value) != outline(versions[0]):
                one, other = (
                    x.op if x.op != y.op else f"{x.op} of {len(x.inputs)} inputs {_settings(x)}"
                    for x, y in ((versions[0], value), (value, versions[0]))
                )
                raise ExportError(
                    f"{self._scope or 'the model'} branches or loops on the batch size: it has "
                    f"{one} for a batch of {self._sizes[0]} where it has {other} for {size}; {HINT}"
                )

    def _unused(self, name: str) -> str:
        """A model that was loaded from such a file has names like these of its own."""
        while name in self._traces[0].names:
            name += "'"
        return name

    def _constant(self, array: NDArray[Any]) -> str:
        key = array.dtype, array.shape, array.tobytes()
        name = self._repeats.setdefault(key, self._unused(f"constant:{len(self._initializers)}"))
        self._initializers[name] = array
        return name

    def _node(self, value: Value, inputs: list[str]) -> str:
        key = value.op, tuple(inputs), _settings(value)
        if key not in self._repeats:
            path = self._scope.rpartition(" ")[0]  # it ends with the layer's class
            name = self._repeats[key] = self._unused(f"{path}/{value.op}:{len(self._nodes)}")
            outputs = self._outputs_of[name] = [
                name,
                *(f"{name}:{n}" for n in range(1, value.outputs)),
            ]
            attributes: dict[str, Any] = {
                key: helper.np_dtype_to_tensor_dtype(x) if isinstance(x, np.dtype) else x
                for key, x in value.attributes.items()
            }
            while inputs and not inputs[-1]:
                inputs.pop()
            self._nodes.append(helper.make_node(value.op, inputs, outputs, name, **attributes))
        return self._repeats[key]

    def _fitted(self, arrays: list[NDArray[Any]]) -> Versions:
        """Constants that differ among the traces, as something computed from the batch size."""
        if len({array.ndim for array in arrays}) == 1 and len(set(self._sizes)) > 2:
            if len({array.shape for array in arrays}) > 1:
                if versions := _stretched(arrays):
                    return versions
            elif formula := self._formula(arrays) or self._formula_of_length(arrays):
                return (formula,) * len(arrays)
        shown = "an array"
        if all(array.size <= 8 for array in arrays):
            pairs = zip(arrays, self._sizes, strict=True)
            shown = f"a number ({', '.join(f'{a.tolist()} for a batch of {n}' for a, n in pairs)})"
        cause = "changes from call to call"
        if len(set(self._sizes)) > 1:
            cause += f", or follows the batch size in a way that could not be worked out; {HINT}"
        raise ExportError(f"{self._scope or 'the model'} uses {shown} that {cause}")

    def _formula(self, arrays: list[NDArray[Any]]) -> Value | None:
        """``slope * batch ** power + base``, if that gives them all."""
        dtype = arrays[0].dtype
        exact = not is_float(dtype)
        wide = int64 if exact else float64
        found = np.stack(arrays, -1).astype(wide)
        steady = (found == found[..., :1]).all(-1)
        slack = 0 if exact else 4 * finfo(dtype).eps
        for power in (1, 2) if exact else (1, 2, -1, 0.5, -0.5):
            terms = np.array(self._sizes, wide) ** power
            with np.errstate(all="ignore"):
                rise, run = found[..., -1] - found[..., 0], terms[-1] - terms[0]
                slope = np.where(steady, 0, rise // run if exact else rise / run)
                base = found[..., terms.argmin()] - slope * terms.min()
                error = abs(slope[..., None] * terms + base[..., None] - found)
                if not (steady[..., None] | (error <= slack * abs(found))).all():
                    continue
            source = next(iter(self._traces[0].inputs.values()))
            result = reshape(Value("Shape", (source,), int64, end=1), ())
            if power != 1:
                result = result * result if exact else apply("Pow", cast(result, wide), power)
            result = cast(result, wide)
            result = result if slope.shape == () and slope == 1 else result * literal(slope)
            return cast(result + literal(base) if base.any() else result, dtype)
        return None

    def _formula_of_length(self, arrays: list[NDArray[Any]]) -> Value | None:
        """Integers that are linear in the batch size, the length and their product."""
        if None in self._lengths or is_float(arrays[0].dtype):
            return None
        pairs = zip(self._sizes, self._lengths, strict=True)
        terms = np.array([(1, n, m, n * m) for n, m in pairs if m])
        found = np.stack(arrays).reshape(len(arrays), -1)
        factors = np.linalg.lstsq(terms, found)[0].round().astype(int64)
        if (terms @ factors != found).any():
            return None
        source = next(iter(self._traces[0].inputs.values()))
        batch, length = (
            reshape(Value("Shape", (source,), int64, start=n, end=n + 1), ()) for n in (0, 1)
        )
        result, *slopes = (literal(it.reshape(arrays[0].shape)) for it in factors)
        for term, slope, used in zip(
            (batch, length, batch * length), slopes, factors[1:].any(1), strict=True
        ):
            result = result + term * slope if used else result
        return cast(result, arrays[0].dtype)


def _settings(value: Value) -> str:
    return repr({key: x for key, x in value.attributes.items() if key != "tensor"})


def _all_equal(arrays: Sequence[NDArray[Any]]) -> bool:
    return len({(array.dtype, array.shape, array.tobytes()) for array in arrays}) == 1


def _with_one_length_left_out(shapes: Versions) -> Versions:
    """A shape in which one length varies needs no arithmetic: that length can be -1."""
    if len({shape.shape for shape in shapes}) > 1:
        return shapes
    table = np.stack([shape.array for shape in shapes if shape.array is not None])
    varying = (table != table[0]).any(0)
    return (
        (literal(np.where(varying, -1, table[0])),) * len(shapes) if varying.sum() == 1 else shapes
    )


def _stretched(arrays: list[NDArray[Any]]) -> Versions:
    """Arrays whose shapes differ, if they only repeat or count along those axes."""
    lengths = np.array([array.shape for array in arrays])
    axes = np.flatnonzero((lengths != lengths[0]).any(0))
    corner = tuple(slice(1 if axis in axes else None) for axis in range(lengths.shape[1]))
    if all((array == array[corner]).all() for array in arrays):
        return tuple(expand(literal(x[corner]), x.shape) for x in arrays) if lengths.all() else ()
    versions = []
    for array in arrays:
        count = reshape(count_up(array.shape[axes[0]]), (-1, *[1] * (array.ndim - axes[0] - 1)))
        if (array != array[corner] + np.indices(array.shape, sparse=True)[axes[0]]).any():
            return ()
        versions.append(expand(cast(count, array.dtype) + literal(array[corner]), array.shape))
    return tuple(versions)
