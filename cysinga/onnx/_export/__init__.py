"""Writing a model as an ONNX file: trace it at several batch sizes, merge the traces, and check."""

import os
from typing import Any

from cysinga._utils.extras import imported
from cysinga._utils.files import write_atomically
from cysinga.layer import Layer


def export(
    model: Layer, example: Any, path: str | os.PathLike[str], *, fixed_batch: bool = False
) -> None:
    """Write an ONNX file that computes what ``model.predict`` does, preprocessing included.

    The file appears whole or not at all. The graph is first run, by ONNX Runtime if that is
    installed, and compared with the model.

    Args:
        example: A batch of inputs, as for `predict`. The graph takes their dtypes and the shape of
            a sample, with any number of samples.
        fixed_batch: Take the example's shapes as they are, for a model that needs that batch size.

    Raises:
        ValueError: If a graph cannot repeat what the model does, as when it reads values on the
            host or branches on the batch size.
    """
    imported("onnx", "onnx", "export")
    if not isinstance(model, Layer):
        raise TypeError(f"export: expected a Model or a Layer, not {type(model).__name__}")
    path = os.fspath(path)
    from cysinga.onnx._export.exporter import serialized

    write_atomically(path, serialized(model, example, fixed_batch))
