"""Running the graph that was written, to see that it gives what the model does."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from cysinga._backends.settings import get_num_threads
from cysinga._core import compute_dtype, is_float
from cysinga.onnx import backend
from cysinga.onnx._export.values import ExportError
from cysinga.onnx._export.writer import HINT

Arrays = Mapping[str, NDArray[Any]]
Runtime = Callable[[Arrays], list[Any]]


class NoRuntimeError(Exception):
    """Nothing here can run the graph."""


def runtime_for(content: bytes) -> Runtime:
    """ONNX Runtime or else the library's importer."""
    return _onnx_runtime(content) or _importer(content)


def _importer(content: bytes) -> Runtime:
    try:
        prepared = backend.prepare(ModelProto.FromString(content))
    except ValueError as error:
        raise NoRuntimeError(f"ONNX Runtime is absent or cannot run it, and {error}") from None
    return lambda inputs: list(prepared.run(inputs))


def _onnx_runtime(content: bytes) -> Runtime | None:
    """None if it is not installed, or lacks a kernel for one of the graph's dtypes."""
    try:
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
    except ImportError:
        return None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except NoKernel:
        return None
    except Exception as error:
        raise ExportError(f"ONNX Runtime does not take the graph: {error}") from error
    if any("bfloat16" in end.type for end in session.get_inputs() + session.get_outputs()):
        return None  # it has no arrays of those
    return lambda inputs: list(session.run(None, dict(inputs)))


def verify(runtime: Runtime, batch: int | None, inputs: Arrays, expected: Arrays) -> None:
    """`batch` is None for the example itself."""
    given = f"a batch of {batch}" if batch else "the example"
    causes = "The model may keep state between calls, or meet NaN or an overflow"
    if batch:
        causes += f". If it branches on the batch size, {HINT}"
    try:
        outputs = runtime(inputs)
    except Exception as error:
        raise ExportError(f"the graph fails to run on {given}: {error}") from error
    for (name, wanted), found in zip(expected.items(), outputs, strict=True):
        if difference := _difference(np.asarray(found), wanted):
            raise ExportError(f"for {given}, the graph's {name} {difference}. {causes}")


def _difference(found: NDArray[Any], wanted: NDArray[Any]) -> str:
    if found.squeeze().shape != wanted.squeeze().shape:  # squeeze() takes a batch axis of 1 too
        return f"has shape {found.shape}, and the model's {wanted.shape}"
    found, wanted = found.ravel(), wanted.ravel()
    if is_float(wanted.dtype):
        # It is looking for other work, not for rounding, which deep models pile up.
        share = 0.002 if wanted.dtype == compute_dtype(wanted.dtype) else 0.05
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0.01))
        wrong = ~np.isclose(found, wanted, rtol=0, atol=share * largest, equal_nan=True)
    else:
        wrong = found != wanted
    if not wrong.any():
        return ""
    return f"has {found[wrong][0]} where the model's has {wanted[wrong][0]}"
