"""From an ONNX file, or a model in memory, to an `ImportedModel`."""

import json
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from cysinga import autograd, tensor
from cysinga._model.fileformat import checked_class_names
from cysinga.onnx._batches import free_batch
from cysinga.onnx._model import ImportedModel, describe
from cysinga.onnx._reader import Reader
from cysinga.onnx._weights import classify


def from_file(path: str | os.PathLike[str]) -> ImportedModel:
    name = os.fspath(path)
    try:
        return from_proto(onnx.ModelProto.FromString(Path(name).read_bytes()), Path(name).parent)
    except DecodeError:
        raise ValueError(f"{name}: it is cut off, or not an ONNX model") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def from_proto(proto: onnx.ModelProto, folder: Path | None = None) -> ImportedModel:
    class_names, parameters, metadata = _metadata(proto)
    try:
        reader = Reader(proto, folder)
        graph = reader.graph.pruned()
        inputs = free_batch(graph, reader.inputs, reader.arrays, reader.batch_size_of)
        kinds = classify(graph, reader.arrays, reader.initializers, parameters)
        network = describe(graph, inputs, reader.output_names, reader.arrays, kinds, metadata)
    except RecursionError:
        raise ValueError("its graphs or functions are nested too deeply") from None
    except TypeError as error:  # protobuf gives bytes for a name that is not UTF-8
        raise ValueError(f"it is damaged ({error})") from None
    model = ImportedModel(network)
    with autograd.no_grad():
        for name, attribute in model._owned.items():
            getattr(model, attribute)[...] = tensor.from_numpy(reader.arrays.pop(name))
    model.class_names = class_names
    return model.eval()


def _metadata(proto: onnx.ModelProto) -> tuple[list[str] | None, set[str] | None, dict[str, Any]]:
    """The class names, parameters' names and whatever else `export` has left beside the graph.

    The preprocessing is part of the graph, and must not be applied again.
    """
    text = next((entry.value for entry in proto.metadata_props if entry.key == "cysinga"), "{}")
    try:
        metadata = json.loads(text)
        parameters = set(metadata["parameters"]) if "parameters" in metadata else None
        kept = {name: metadata.get(name) for name in ("preprocessing", "scores")}
        return checked_class_names(metadata.get("class_names")), parameters, kept
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ValueError("its metadata under the key 'cysinga' is damaged") from None
