"""ONNX's standard backend interface: ``prepare(model).run(inputs)``, with NumPy arrays.

Unlike a model from `cysinga.onnx.load`, it has no modes: a Dropout or BatchNormalization node
trains if the file says so, and nothing is kept from one run to the next.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cysinga import autograd, tensor
from cysinga import device as devices
from cysinga._model import Model
from cysinga._utils.extras import imported

imported("onnx", "onnx", "cysinga.onnx.backend")

import onnx  # noqa: E402
from onnx.backend.base import Backend, BackendRep, namedtupledict  # noqa: E402

from cysinga.onnx._loading import from_file, from_proto  # noqa: E402
from cysinga.onnx._model import ImportedModel  # noqa: E402

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Source = onnx.ModelProto | str | os.PathLike[str]


class _Prepared(BackendRep):
    def __init__(self, model: ImportedModel) -> None:
        self._model = model
        self._results = namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for one array, a list of them, or a dict by name."""
        model = self._model
        device = model._input_device()
        if isinstance(inputs, Mapping):
            given: Any = {name: tensor.from_numpy(x, device) for name, x in inputs.items()}
        else:
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            given = tuple(tensor.from_numpy(x, device) for x in arrays)
        with model._mode(), autograd.no_grad():
            outputs = model._run(Model._predict_step, given)
        tensors = outputs if isinstance(outputs, tuple) else [outputs]
        return self._results(*map(tensor.to_numpy, tensors))


def _device(name: str) -> devices.Device:
    kind, _, number = name.partition(":")
    if kind == "CPU":
        return devices.get_default_device()
    if kind == "CUDA":
        return devices.create_cuda_gpu(int(number or 0))
    raise ValueError(f"backend: there is no device {name!r}")


class _Backend(Backend):
    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **_: Any) -> BackendRep:
        """Something to `run`, from a model or its path. Raises ValueError as `load` does."""
        imported = from_proto(model) if isinstance(model, onnx.ModelProto) else from_file(model)
        imported._follows_mode = False
        return _Prepared(imported.to_device(_device(device)))

    @classmethod
    def is_compatible(cls, model: Source, device: str = "CPU", **_: Any) -> bool:
        """Whether `prepare` accepts the model."""
        try:
            cls.prepare(model, device)
        except ValueError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, with its meaning in the newest opset or in ``opset_version``."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.get("opset_version", onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
        return cls.run_model(model, arrays, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has "CPU", "CUDA" or, say, "CUDA:1"."""
        try:
            _device(device)
        except (ValueError, OSError):
            return False
        return True


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device
