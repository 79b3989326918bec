"""cysinga: Apache SINGA's tensor core and model layer, rebuilt for today's Python."""

import gc as _gc
import importlib as _importlib
import sys as _sys
import typing as _typing

try:
    from cysinga import _core  # noqa: F401
except ImportError as error:
    if error.name not in ("cysinga", "cysinga._core"):
        raise
    raise ImportError(
        f"cysinga's compiled core is not in {__path__[0]}. If that is a source checkout, start "
        "Python from another folder, or build it there with `make env`."
    ) from error

# These make no garbage, and one full collection among them would add a quarter to their time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    # The CPU comes first: it is the device of every tensor that an import makes.
    from cysinga._backends import cpu as _cpu  # noqa: F401

    # isort: split
    from cysinga import (
        autograd,
        callback,
        data,
        device,
        distributed,
        functional,
        graph,
        initializer,
        layer,
        linalg,
        loss,
        metric,
        opt,
        tensor,
    )
    from cysinga._backends.settings import (
        get_matmul_precision,
        get_num_threads,
        set_matmul_precision,
        set_num_threads,
        set_winograd,
    )
    from cysinga._engine.autocast import autocast
    from cysinga._graph.profiler import profile
    from cysinga._io.config import LAZY_MODULES as _LAZY_MODULES
    from cysinga._model import FeedForwardNet, History, Model, load
    from cysinga._model.quantization import quantize
    from cysinga._model.report import Report
    from cysinga._model.singa_states import read_singa_states
    from cysinga._ops.random import seed
    from cysinga._utils.moved import MovedModules as _MovedModules
    from cysinga.data._preprocessing import Preprocessing
finally:
    if _was_collecting:
        _gc.enable()

_sys.meta_path.append(_MovedModules())

if _typing.TYPE_CHECKING:
    from cysinga import onnx, zoo
else:

    def __getattr__(name: str) -> object:
        if (module := f"{__name__}.{name}") not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

__all__ = [
    "FeedForwardNet",
    "History",
    "Model",
    "Preprocessing",
    "Report",
    "autocast",
    "autograd",
    "callback",
    "data",
    "device",
    "distributed",
    "functional",
    "get_matmul_precision",
    "get_num_threads",
    "graph",
    "initializer",
    "layer",
    "linalg",
    "load",
    "loss",
    "metric",
    "onnx",
    "opt",
    "profile",
    "quantize",
    "read_singa_states",
    "seed",
    "set_matmul_precision",
    "set_num_threads",
    "set_winograd",
    "tensor",
    "zoo",
]
