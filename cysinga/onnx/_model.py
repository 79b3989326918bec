"""The Model that an ONNX file becomes."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from cysinga import tensor
from cysinga._core import is_float
from cysinga._io.config import decode, saveable
from cysinga._model import Model
from cysinga._model.scores import ScoreKind, checked_kind
from cysinga.data._preprocessing import Preprocessing
from cysinga.layer import Buffer, Parameter
from cysinga.onnx._graph import Graph, Input
from cysinga.tensor import Tensor

_OWNED = {"parameter": Parameter, "buffer": Buffer}
_FROM_THE_FILE = ("_applied", "_constants", "_inputs", "_owned")


@saveable
class ImportedModel(Model):
    """A graph of ONNX operators, whose weights are attributes under the names that the file uses.

    Args:
        network: JSON, as `describe` writes it. The weights start as zeros.
    """

    _unwatched = (*Model._unwatched, *_FROM_THE_FILE)  # type: ignore[assignment]
    _follows_mode = True

    def __init__(self, network: str, *, name: str | None = None) -> None:
        # The table of operators is not worth importing for those who load no such model.
        from cysinga.onnx._interpreter import Program
        from cysinga.onnx._patterns import fuse

        super().__init__(name=name)
        self._network = network
        try:
            data = json.loads(network)
            graph = Graph.from_data(data["graph"])
            self._inputs = tuple(Input(*each) for each in data["inputs"])
            self.input_names = tuple(each.name for each in self._inputs)
            self.output_names = tuple(data["outputs"])
            applied = data.get("preprocessing")
            self._applied = None if applied is None else decode(applied, Preprocessing)
            last = [node.op for node in graph.nodes if node.outputs == graph.outputs]
            scores = "probabilities" if last in (["Sigmoid"], ["Softmax"]) else data.get("scores")
            self._noted_kind = checked_kind(scores)
            self._constants = {
                key: np.frombuffer(base64.b64decode(content), _stored(dtype)).reshape(shape)
                for key, (dtype, shape, content) in data["constants"].items()
            }
            self._owned: dict[str, str] = {}  # the attribute that holds each value
            self._program = Program(fuse(graph, self._constants))
            for key, (kind, dtype, shape) in data["tensors"].items():
                self._own(key, _OWNED[kind](tensor.zeros(shape, dtype)))
            if unknown := set(graph.captured()) - self._constants.keys() - self._owned.keys():
                raise KeyError(min(unknown))
        except (LookupError, AttributeError, TypeError) as error:
            raise ValueError(f"its graph is damaged, or from a later cysinga ({error!r})") from None

    @property
    def _expects(self) -> Preprocessing | None:
        return self._applied if self.preprocessing is None else self.preprocessing

    def _score_kind(self) -> ScoreKind | None:
        noted = self._noted_kind
        return noted if noted == "probabilities" else super()._score_kind() or noted

    def _own(self, name: str, value: Tensor) -> None:
        attribute = f"tensor{name}" if name.startswith("_") else name
        while hasattr(self, attribute):
            attribute += "_"
        self._owned[name] = attribute
        setattr(self, attribute, value)

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Any:
        from cysinga.onnx._interpreter import Context
        from cysinga.onnx._operators.table import as_stored

        given = self._bind(inputs, named)
        attributes = vars(self)
        weights = {name: attributes[attribute] for name, attribute in self._owned.items()}
        device = given[0].device if given else self._input_device()
        modes = (self.training, self.training and not self._frozen)
        context = Context(self._constants | weights, device, *(modes if self._follows_mode else ()))
        outputs: list[Tensor] = []
        seen = [*given, *weights.values()]
        for value in self._program(context, *given):
            output = value if isinstance(value, Tensor) else as_stored(value, device)
            # Writing to an output must change nothing else.
            is_shared = output is not value or any(map(output._shares_block, seen + outputs))
            outputs.append(output.clone() if is_shared else output)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _bind(self, inputs: tuple[Tensor, ...], named: Mapping[str, Tensor]) -> list[Tensor]:
        names = self.input_names
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise TypeError(
                f"{self._title}: the inputs are {', '.join(names) or 'none'}, but it was given "
                f"{len(inputs)} by position and {', '.join(named) or 'none'} by name"
            )
        given = [*inputs, *(named[name] for name in names[len(inputs) :])]
        return list(map(self._checked, given, self._inputs))

    def _checked(self, x: Tensor, declared: Input) -> Tensor:
        if not isinstance(x, Tensor):
            raise self._not_a_tensor(x)
        name, dtype, shape = declared
        if not (is_float(dtype) or np.can_cast(x.dtype, dtype)):
            raise TypeError(f"{self._title}: input {name!r} must be {dtype}, not {x.dtype}")
        if shape is not None:
            lengths = zip(shape, x.shape, strict=False)
            if len(shape) != x.ndim or any(isinstance(n, int) and n != m for n, m in lengths):
                expected = ", ".join("any" if n is None else str(n) for n in shape)
                hint = ""
                if x.ndim == len(shape) > 1 and tuple(shape[1:]) == x.shape[1:]:
                    hint = f"; export it with a free batch axis, or pass batch_size={shape[0]}"
                raise ValueError(
                    f"{self._title}: input {name!r} must have shape ({expected}), not {x.shape}"
                    + hint
                )
        return x.as_type(dtype)

    def _arguments(self) -> dict[str, Any]:
        return {"network": self._network} | ({"name": self.name} if self.name else {})

    def __repr__(self) -> str:
        return f"ImportedModel({', '.join(self.input_names)} -> {', '.join(self.output_names)})"


def _stored(dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")


def describe(
    graph: Graph,
    inputs: list[Input],
    outputs: list[str],
    arrays: Mapping[str, Any],
    kinds: Mapping[str, str],
    metadata: Mapping[str, object],
) -> str:
    """Everything but the values of the parameters and buffers. It is part of the model file."""
    constants, tensors = {}, {}
    for name, kind in kinds.items():
        array = arrays[name]
        if kind in _OWNED:
            tensors[name] = kind, array.dtype.name, array.shape
        else:
            content = base64.b64encode(array.astype(_stored(array.dtype.name)).tobytes()).decode()
            constants[name] = array.dtype.name, array.shape, content
    data = {"inputs": inputs, "outputs": outputs, "constants": constants, "tensors": tensors}
    return json.dumps({**data, "graph": graph.to_data(), **metadata}, separators=(",", ":"))
