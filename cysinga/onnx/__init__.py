"""Models in and out, as ONNX files. It needs the ``onnx`` extra."""

import importlib
import os
from types import ModuleType

from cysinga._utils.extras import imported
from cysinga.onnx import _model
from cysinga.onnx._export import export

__all__ = ["export", "load"]


def load(path: str | os.PathLike[str]) -> _model.ImportedModel:
    """The model in an ONNX file, in evaluation mode. It can be trained, moved and saved.

    It takes its inputs by position or by name, and gives a Tensor, or a tuple for several outputs.
    Its ``input_names`` and ``output_names`` are the file's, as are the names of its weights.

    Raises:
        ValueError: If the file is damaged, or uses something unsupported. The error lists every
            such operator, attribute and dtype.
    """
    imported("onnx", "onnx", "cysinga.onnx.load")
    from cysinga.onnx._loading import from_file

    return from_file(path)


def __getattr__(name: str) -> ModuleType:
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend")
