"""cuBLAS through ctypes, because CuPy's own binding refuses to be captured in a graph."""

import ctypes
import functools
import warnings
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.launcher import View

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper, and more than older GPUs need
AS_IS, TRANSPOSED = 0, 1  # cublasOperation_t
ALLOC_FAILED = 3  # cublasStatus_t


def _product_parameters(real: Any, *stride: Any) -> list[Any]:
    matrix, factor = [c_void_p, c_int, *stride], POINTER(real)
    return [c_void_p, *[c_int] * 5, factor, *matrix, *matrix, factor, *matrix]


# A new handle is in the default math mode, in which these use no TF32.
PARAMETERS = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSgemm_v2": _product_parameters(c_float),
    "cublasDgemm_v2": _product_parameters(c_double),
    "cublasSgemmStridedBatched": [*_product_parameters(c_float, c_longlong), c_int],
    "cublasDgemmStridedBatched": [*_product_parameters(c_double, c_longlong), c_int],
}


def open_library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def _functions() -> dict[str, Any]:
    try:
        library = open_library()
        functions = {name: getattr(library, name) for name in PARAMETERS}
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]  # the rest lists each folder that was searched
        message = (
            f"cuda: large matrix products will be slower, as cuBLAS does not load ({reason}); "
            "install cysinga with the `cuda13` or `cuda12` extra"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}
    for name, function in functions.items():
        function.argtypes, function.restype = PARAMETERS[name], c_int
    return functions


def is_available() -> bool:
    """If not, the first call warns."""
    return bool(_functions())


def _call(name: str, *arguments: Any) -> None:
    status = _functions()[name](*arguments)
    if status == ALLOC_FAILED:
        raise MemoryError("cuda: the GPU has too little memory free for cuBLAS")
    if status:
        raise RuntimeError(f"cuda: {name} failed with status {status}")


class _Handle:
    """A GPU's. It is made by the first product, and a plan always runs before it is captured."""

    def __init__(self, driver: Driver) -> None:
        self._workspace = driver.allocate(WORKSPACE_BYTES)
        self._pointer = c_void_p()
        self._stream: int | None = None
        _call("cublasCreate_v2", ctypes.byref(self._pointer))

    def on(self, stream: int) -> c_void_p:
        if stream != self._stream:
            self._stream = None
            _call("cublasSetStream_v2", self._pointer, stream)  # which forgets the workspace
            _call("cublasSetWorkspace_v2", self._pointer, self._workspace.ptr, WORKSPACE_BYTES)
            self._stream = stream
        return self._pointer


_handle_of = functools.cache(_Handle)


class Product:
    """The action c = a @ b, for Views of (batch, rows, columns). c is row-major.

    cuBLAS reads by columns, which makes each matrix its transpose. So it is asked for b' @ a'.
    """

    def __init__(self, c: View, a: View, b: View) -> None:
        (count, rows, columns), depth = c.shape, a.shape[2]
        letter, real = ("S", c_float) if c.dtype == "float32" else ("D", c_double)
        self._name = f"cublas{letter}gemm{'StridedBatched' if count > 1 else '_v2'}"
        self._problem = _layout(b)[0], _layout(a)[0], columns, rows, depth
        self._one, self._zero = real(1), real(0)
        self._count = (count,) if count > 1 else ()
        self._operands = [
            (x.slot, x.offset, (_layout(x)[1], x.strides[0]) if count > 1 else (_layout(x)[1],))
            for x in (b, a, c)
        ]

    def __call__(self, driver: Driver, addresses: Sequence[int]) -> None:
        b, a, c = [(addresses[slot] + offset, *strides) for slot, offset, strides in self._operands]
        handle = _handle_of(driver).on(driver.current_stream)
        _call(self._name, handle, *self._problem, self._one, *b, *a, self._zero, *c, *self._count)


def _layout(x: View) -> tuple[int, int]:
    """The operation and the leading dimension, which cuBLAS checks even for a single line."""
    (_, rows, columns), (_, down, across) = x.shape, x.strides
    if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
        operation, pitch = AS_IS, down if rows > 1 else columns
    else:
        operation, pitch = TRANSPOSED, across if columns > 1 else rows
    if c_int(pitch).value != pitch:
        raise ValueError(f"matmul: a stride of {pitch} is too large for cuBLAS")
    return operation, pitch
