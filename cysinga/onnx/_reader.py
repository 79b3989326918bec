"""From an ONNX model to a checked `Graph`, with functions expanded and every dtype known."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper
from onnx.shape_inference import InferenceError, infer_node_outputs

from cysinga._core import compute_dtype
from cysinga.onnx._definitions import DEFINITIONS, definition_of
from cysinga.onnx._graph import Graph, Input, Node
from cysinga.onnx._interpreter import MAX_HOST_SIZE
from cysinga.onnx._operators import OPERATORS
from cysinga.onnx._operators.table import Array
from cysinga.onnx._ordering import title, toposort, used_by
from cysinga.onnx._tensors import DTYPES, dtype_name, to_array

# Before the first, arithmetic broadcast by other rules. Operators that have changed since the
# last are refused, as their new meaning is not known here.
OLDEST_OPSET, NEWEST_OPSET = 7, 29
# A few lines of functions that call each other twice can stand for any number of nodes.
MAX_EXPANDED_NODES = 200_000

_INVALID = onnx.checker.ValidationError, InferenceError, RuntimeError, ValueError, IndexError
_WITH_BODIES, _BODIES = ("If", "Loop", "Scan"), {"body", "then_branch", "else_branch"}
_CONSTANT_DTYPES = {"value_float": np.float32, "value_int": np.int64}  # of one, or of a list


class Scope(NamedTuple):
    names: dict[str, str]  # from the file's to the unique ones
    opsets: dict[str, int]
    arguments: dict[str, AttributeProto]  # the attributes of the function that is being expanded
    callers: tuple[str, ...]
    nodes: list[Node]
    used: set[str]  # the names that something reads


class Reader:
    """Raises one ValueError that lists all that is unsupported, or one for the first fault."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        if not model.HasField("graph") or not model.opset_import or not model.graph.output:
            raise ValueError("it is cut off, or not an ONNX model: it lacks a graph or an opset")
        self.arrays: dict[str, Array] = {}
        self.initializers: set[str] = set()
        self._folder = folder
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        # None for a value that comes after something unsupported.
        self._types: dict[str, TypeProto | None] = {}
        self._unsupported: list[str] = []
        self._expanded = 0

        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in stored]
        scope = Scope({}, _opsets(model.opset_import), {}, (), [], set())
        self.graph = self._graph(model.graph, inputs, [value.type for value in inputs], scope)
        if unsupported := "; ".join(dict.fromkeys(self._unsupported)):
            raise ValueError(f"cysinga does not support {unsupported}")
        if untyped := [name for name, kind in self._types.items() if kind is None]:
            raise ValueError(f"the value {untyped[0]!r} has no type")
        self.inputs = [_described(value) for value in inputs]
        self.output_names = [value.name for value in model.graph.output]

    def batch_size_of(self, name: str) -> int | None:
        """The length of a value's first axis, if the inputs' shapes settle it."""
        kind = self._types[name]
        axes = kind.tensor_type.shape.dim if kind else ()
        return axes[0].dim_value if axes and axes[0].HasField("dim_value") else None

    def _refuse(self, scope: Scope, *errors: str) -> None:
        where = f" (in {scope.callers[0]})" if scope.callers else ""
        self._unsupported += [error + where for error in errors]

    def _define(self, name: str, kind: TypeProto | None, scope: Scope) -> str:
        unique = name if name not in self._types else f"{name}#{len(self._types)}"
        while unique in self._types:
            unique += "#"
        self._types[unique], scope.names[name] = kind, unique
        if kind is None:
            return unique
        form = kind.WhichOneof("value")
        if form not in (None, "tensor_type"):
            self._refuse(scope, f"values of {form.replace('_', ' ')}")
        elif not kind.tensor_type.elem_type:
            raise ValueError(f"the value {name!r} has no type")
        elif kind.tensor_type.elem_type not in DTYPES:
            self._refuse(scope, f"dtype {dtype_name(kind.tensor_type.elem_type)}")
        return unique

    def _find(self, name: str, scope: Scope) -> str:
        if name and name not in scope.names:
            raise ValueError(f"the value {name!r} is used, but nothing defines it")
        return scope.names.get(name, "")

    def _code(self, name: str) -> int:
        """ONNX's number for the value's dtype, or 0 if that is unknown."""
        kind = self._types.get(name)
        return 0 if kind is None else kind.tensor_type.elem_type

    def _dtype(self, name: str) -> str:
        return DTYPES.get(self._code(name), "")

    def _store(self, name: str, proto: TensorProto, scope: Scope) -> str:
        kind = helper.make_tensor_type_proto(proto.data_type, proto.dims)
        unique = self._define(name, kind, scope)
        if proto.data_type in DTYPES:
            self.arrays[unique] = to_array(proto, name, self._folder)
        return unique

    def _graph(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[onnx.ValueInfoProto],
        types: Sequence[TypeProto | None],
        outer: Scope,
    ) -> Graph:
        used = used_by(graph.node, (value.name for value in graph.output))
        scope = outer._replace(names=dict(outer.names), nodes=[], used=used)
        given = [value.name for value in (*inputs, *graph.initializer)]
        if len(set(given)) < len(given) or "" in given:
            raise ValueError("the names of the inputs and initializers are not all distinct")
        names = [self._define(x.name, kind, scope) for x, kind in zip(inputs, types, strict=True)]
        self.initializers.update(self._store(x.name, x, scope) for x in graph.initializer)
        for sparse in graph.sparse_initializer:
            self._refuse(scope, "sparse initializers")
            self._define(sparse.values.name, None, scope)
        for node in toposort(graph.node, set(given)):
            self._node(node, scope)
        outputs = [self._find(value.name, scope) for value in graph.output]
        for value, name in zip(graph.output, outputs, strict=True):
            declared, found = value.type.tensor_type.elem_type, self._code(name)
            if not name:
                raise ValueError("an output has no value")
            if declared and found and declared != found:
                raise ValueError(
                    f"the output {value.name!r} is declared as {dtype_name(declared)}, but is "
                    f"{dtype_name(found)}"
                )
        for place, name in enumerate(outputs):
            if (dtype := self._dtype(name)) and compute_dtype(dtype) != dtype:  # it was upcast
                outputs[place] = self._cast(name, name, self._types[name], scope)
        return Graph(names, scope.nodes, outputs)

    def _node(self, node: NodeProto, scope: Scope) -> None:
        self._expanded += bool(scope.callers)
        if self._expanded > MAX_EXPANDED_NODES:
            raise ValueError(f"its functions expand to more than {MAX_EXPANDED_NODES} nodes")
        node, op = self._resolved(node, scope), node.op_type
        inputs = [self._find(name, scope) for name in node.input]
        domain = "" if node.domain == "ai.onnx" else node.domain
        if (function := self._functions.get((node.domain, op, node.overload))) is not None:
            return self._expand(node, inputs, function, function.attribute_proto, scope)
        if domain not in scope.opsets and not domain:
            raise ValueError("it does not say which opset it uses")
        opset, name = scope.opsets.get(domain, 0), f"{domain}.{op}".lstrip(".")
        if name in DEFINITIONS:
            return self._expand_by_own_definition(name, node, inputs, scope)
        if not defs.has(op, opset, domain):
            return self._skip(node, scope, f"operator {name}")

        schema: Any = defs.get_schema(op, opset, domain)
        if not domain and not _is_supported(schema, opset):
            return self._skip(node, scope, f"operator {op} of opset {opset}")
        if name == "Constant":
            return self._constant(node, scope)
        attributes, errors = self._attributes(node, schema, scope)
        graphs = self._bodies(node, inputs, scope) if name in _WITH_BODIES else {}
        if not graphs and any(each.type == AttributeProto.GRAPH for each in node.attribute):
            return self._skip(node, scope, f"operator {name} with a graph")
        types = self._infer(node, schema, inputs, graphs, scope)
        if name in ("Identity", "Cast", "CastLike"):
            return self._convert(node, inputs[0], types[0], scope)
        if errors and (schema.has_function or schema.has_context_dependent_function):
            if any(each and self._types[each] is None for each in inputs):
                return self._skip(node, scope)
            if (function := self._definition(node, schema, inputs, opset)) is not None:
                defaults = [each.default_value for each in schema.attributes.values()]
                return self._expand(node, inputs, function, defaults, scope, types)
        self._refuse(scope, *errors)
        outputs = [
            output and self._define(output, kind, scope)
            for output, kind in zip(node.output, types, strict=True)
        ]
        if not errors:  # the mapping may lack outputs that nothing reads
            outputs = outputs[: OPERATORS[op].outputs]
        dtypes = list(map(self._dtype, outputs))
        scope.nodes.append(
            Node(
                op,
                schema.since_version,
                title(node),
                inputs,
                outputs,
                dtypes,
                attributes,
                graphs,
            )
        )
        return None

    def _expand_by_own_definition(
        self, name: str, node: NodeProto, inputs: list[str], scope: Scope
    ) -> None:
        kinds = [self._types.get(each) for each in inputs]
        if not kinds or kinds[0] is None:
            return self._skip(node, scope, *([] if any(inputs) else [f"{name} without an input"]))
        first = kinds[0].tensor_type
        try:
            rank = len(first.shape.dim) if first.HasField("shape") else None
            function = definition_of(name, node, rank)
        except ValueError as error:
            return self._skip(node, scope, f"operator {name} with {error}")
        return self._expand(node, inputs, function, (), scope)

    def _skip(self, node: NodeProto, scope: Scope, *errors: str) -> None:
        """Go on past a node, to find what else is unsupported."""
        self._refuse(scope, *errors)
        for output in filter(None, node.output):
            self._define(output, None, scope)

    def _resolved(self, node: NodeProto, scope: Scope) -> NodeProto:
        """With the function's arguments filled in, and no omitted values at the ends."""
        inputs = [name if scope.names.get(name) != "" else "" for name in node.input]
        outputs = list(node.output)
        references = any(attribute.ref_attr_name for attribute in node.attribute)
        if "" not in inputs + outputs and not references:
            return node
        # The operators that have any number of outputs count them.
        optional = node.op_type not in OPERATORS or OPERATORS[node.op_type].outputs is not None
        for names in (inputs, outputs) if optional else ():
            while names and not names[-1]:
                names.pop()
        result = helper.make_node(
            node.op_type, inputs, outputs, node.name, domain=node.domain, overload=node.overload
        )
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            given = scope.arguments.get(reference) if reference else attribute
            if given is not None:
                if given is not attribute and given.type == AttributeProto.GRAPH:
                    self._refuse(scope, "graphs as the attributes of functions")
                result.attribute.append(given)
                result.attribute[-1].name = attribute.name
        return result

    def _constant(self, node: NodeProto, scope: Scope) -> None:
        if len(node.attribute) != 1 or len(node.output) != 1:
            raise ValueError(f"Constant node {title(node)!r} must have one value and one output")
        (attribute,) = node.attribute
        if dtype := _CONSTANT_DTYPES.get(attribute.name.removesuffix("s")):
            values = np.array(helper.get_attribute_value(attribute), dtype)
            self._store(node.output[0], numpy_helper.from_array(values), scope)
        elif attribute.name == "value":
            self._store(node.output[0], attribute.t, scope)
        else:
            self._skip(node, scope, f"attribute {attribute.name} of Constant")

    def _cast(self, source: str, output: str, kind: TypeProto | None, scope: Scope) -> str:
        name = self._define(output, kind, scope)
        scope.nodes.append(Node("Cast", 13, output, [source], [name], [self._dtype(name)], {}, {}))
        return name

    def _convert(self, node: NodeProto, source: str, kind: TypeProto | None, scope: Scope) -> None:
        """Identity and the casts. Most are just another name for their input."""
        (output,) = node.output
        if kind is None:
            self._skip(node, scope)
        elif kind.tensor_type.elem_type != self._code(source):
            self._cast(source, output, kind, scope)
        elif node.op_type == "Identity" and source in self.initializers and _is_vector(kind):
            # PyTorch stores equal vectors once, such as fresh biases. They must train apart.
            name = self._define(output, kind, scope)
            self.initializers.add(name)
            self.arrays[name] = self.arrays.get(source, np.empty(0))
        else:
            scope.names[output] = source

    def _attributes(
        self, node: NodeProto, schema: defs.OpSchema, scope: Scope
    ) -> tuple[dict[str, Any], list[str]]:
        """The mapping's keyword arguments, and the reasons why it cannot run this node."""
        op = node.op_type
        operator = None if schema.domain else OPERATORS.get(op)
        if operator is None:
            return {}, [f"operator {f'{schema.domain}.{op}'.lstrip('.')}"]
        errors = [
            f"input {schema.inputs[place].name} of {op}"
            for place, name in enumerate(node.input[: len(schema.inputs)])
            if name and operator.slot(place) is None
        ] + [
            f"output {each.name} of {op}"
            for place, (each, name) in enumerate(zip(schema.outputs, node.output, strict=False))
            if place >= (operator.outputs or len(node.output)) and name in scope.used
        ]
        defaults = {
            name: self._value(each.default_value, scope)
            for name, each in schema.attributes.items()
            if each.default_value.type
        }
        given = {
            each.name: self._value(each, scope)
            for each in node.attribute
            if each.type != AttributeProto.GRAPH
        }
        keywords = {}
        for name, value in (defaults | given).items():
            choices = operator.choices(name)
            if choices is None or value in choices:
                if name in operator.parameters:
                    keywords[name] = value
            elif choices or name not in defaults or value != defaults[name]:
                errors.append(f"attribute {name}={value!r} of {op}")
        if operator.refuses and (names := list(operator.refuses(defaults | given))):
            settings = " with ".join(f"{name}={given.get(name)!r}" for name in names)
            errors.append(f"attribute {settings} of {op}")
        return keywords, errors

    def _value(self, attribute: AttributeProto, scope: Scope) -> Any:
        if attribute.type == AttributeProto.TENSOR:  # the one value of a ConstantOfShape
            if attribute.t.data_type not in DTYPES:
                self._refuse(scope, f"dtype {dtype_name(attribute.t.data_type)}")
                return 0
            return to_array(attribute.t, attribute.name, self._folder).item()
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _bodies(self, node: NodeProto, inputs: list[str], scope: Scope) -> dict[str, Graph]:
        """A body's inputs have the dtypes of the node's, but may change shape on every trip."""
        codes = [] if node.op_type == "If" else list(map(self._code, inputs))
        if node.op_type == "Loop":
            codes[:2] = TensorProto.INT64, TensorProto.BOOL
        graphs = {}
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                if len(attribute.g.input) != len(codes):
                    raise ValueError(
                        f"the {attribute.name} of {node.op_type} node {title(node)!r} has "
                        f"{len(attribute.g.input)} inputs instead of {len(codes)}"
                    )
                types = [_of_any_shape(code) for code in codes]
                graphs[attribute.name] = self._graph(attribute.g, attribute.g.input, types, scope)
        return graphs

    def _infer(
        self,
        node: NodeProto,
        schema: defs.OpSchema,
        inputs: list[str],
        graphs: dict[str, Graph],
        scope: Scope,
    ) -> list[TypeProto | None]:
        """Check the node against its schema, and find the types of its outputs."""
        pairs = [pair for pair in zip(node.input, inputs, strict=True) if pair[0]]
        types = {name: kind for name, unique in pairs if (kind := self._types[unique]) is not None}
        try:
            if not node.output or not schema.min_input <= len(inputs) <= schema.max_input:
                raise RuntimeError(f"it has {len(inputs)} inputs and {len(node.output)} outputs")
            if any(name not in types for name, _ in pairs):
                return [None] * len(node.output)
            if node.op_type in _WITH_BODIES:
                return list(map(_of_any_shape, self._body_results(node, schema, graphs)))
            known = {
                name: numpy_helper.from_array(self.arrays[unique])
                for name, unique in pairs
                if unique in self.arrays and self.arrays[unique].size <= MAX_HOST_SIZE
            }
            opsets = [helper.make_opsetid(*pair) for pair in scope.opsets.items()]
            found = infer_node_outputs(schema, node, types, known, None, opsets)
        except _INVALID as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"{node.op_type} node {title(node)!r} is invalid: {reason}") from None
        return [found.get(name, TypeProto()) for name in node.output]

    def _body_results(
        self, node: NodeProto, schema: defs.OpSchema, graphs: dict[str, Graph]
    ) -> list[int]:
        given = {attribute.name for attribute in node.attribute} - _BODIES
        required = {name for name, each in schema.attributes.items() if each.required}
        if not graphs or (missing := required - given - graphs.keys()):
            raise RuntimeError(f"it lacks {', '.join(sorted(missing if graphs else required))}")
        first, *others = [list(map(self._code, graph.outputs)) for graph in graphs.values()]
        results = first
        if node.op_type == "Loop":
            carried = list(map(self._code, graphs["body"].inputs[1:]))
            results, others = first[1:], [carried + first[len(carried) :]]
        differ = any(other != first and 0 not in first + other for other in others)
        if differ or len(results) != len(node.output):
            raise RuntimeError("the outputs of its graphs do not match, in number or in dtype")
        return results

    def _definition(
        self, node: NodeProto, schema: Any, inputs: list[str], opset: int
    ) -> onnx.FunctionProto | None:
        """The function by which ONNX defines the operator, if it has one for this node."""
        fixed = [v for v in schema.function_opset_versions if v <= opset]
        dependent = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
        # An old operator may be defined only in terms of newer ones. That serves as well.
        if not fixed and not dependent:
            fixed = schema.function_opset_versions[:1]
            dependent = schema.context_dependent_function_opset_versions[:1]
        if dependent:
            types = [(self._types.get(name) or TypeProto()).SerializeToString() for name in inputs]
            try:
                content = schema.get_context_dependent_function_with_opset_version(
                    max(dependent), node.SerializeToString(), types
                )
            except _INVALID:
                return None
        else:
            content = schema.get_function_with_opset_version(max(fixed))
        function = onnx.FunctionProto.FromString(content)
        return function if function.node else None

    def _expand(
        self,
        node: NodeProto,
        inputs: list[str],
        function: onnx.FunctionProto,
        defaults: Sequence[AttributeProto],
        outer: Scope,
        types: Sequence[TypeProto | None] = (),
    ) -> None:
        """`types` are those of the outputs, which a schema often knows better than the body."""
        name = f"{node.domain}.{node.op_type}:{node.overload}".strip(".:")
        if name in outer.callers:
            raise ValueError(f"the function {name} calls itself")
        if len(inputs) > len(function.input) or len(node.output) > len(function.output):
            raise ValueError(f"node {title(node)!r} has more inputs or outputs than {name} takes")
        scope = Scope(
            dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False)),
            outer.opsets | _opsets(function.opset_import),
            {each.name: each for each in (*defaults, *node.attribute) if each.type},
            (*outer.callers, name),
            outer.nodes,
            used_by(function.node, function.output),
        )
        for inner in toposort(function.node, set(function.input)):
            self._node(inner, scope)
        for place, output in enumerate(node.output):
            if output:
                result = outer.names[output] = self._find(function.output[place], scope)
                if not result:
                    raise ValueError(f"the function {name} gives nothing for {output!r}")
                if types and (kind := types[place]) and kind.tensor_type.HasField("shape"):
                    self._types[result] = self._types[result] and kind


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    for each in imports:
        if not 0 <= each.version < 2**31:
            raise ValueError(f"it has the opset {each.version}")
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


def _is_supported(schema: defs.OpSchema, opset: int) -> bool:
    version, name = schema.since_version, schema.name
    if name in OPERATORS and (version < OPERATORS[name].since or version > NEWEST_OPSET):
        return False
    if opset < OLDEST_OPSET:
        return version == defs.get_schema(name, OLDEST_OPSET, "").since_version
    return opset <= defs.onnx_opset_version()


def _of_any_shape(code: int) -> TypeProto | None:
    return helper.make_tensor_type_proto(code, None) if code else None


def _is_vector(kind: TypeProto) -> bool:
    return sum(dim.dim_value > 1 for dim in kind.tensor_type.shape.dim) <= 1


def _described(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.shape.dim
    ]
    return Input(value.name, DTYPES[kind.elem_type], shape if kind.HasField("shape") else None)
