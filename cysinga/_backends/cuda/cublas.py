"""cuBLAS through ctypes, because CuPy's own binding refuses to be captured in a graph."""

import ctypes
import functools
import warnings
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cysinga._backends.cuda import libraries
from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.launcher import View
from cysinga._backends.cuda.requirements import INSTALL, import_cupy

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper, and more than older GPUs need
AS_IS, TRANSPOSED = 0, 1  # cublasOperation_t
ALLOC_FAILED = 3  # cublasStatus_t
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType_t
IN_FLOAT32, IN_FLOAT64, IN_TF32 = 68, 70, 77  # cublasComputeType_t
ANY_ALGORITHM = -1
NO_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t. Otherwise partial sums may have 16 bits


def _product_parameters(*stride: Any) -> list[Any]:
    matrix = [c_void_p, c_int, c_int, *stride]
    return [c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, c_int, c_int]


PARAMETERS = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": _product_parameters(),
    "cublasGemmStridedBatchedEx": [*_product_parameters(c_longlong), c_int],
}


@functools.cache
def _functions() -> dict[str, Any]:
    try:
        library = libraries.open_cublas(import_cupy())
        functions = {name: getattr(library, name) for name in PARAMETERS}
    except (OSError, AttributeError) as error:
        message = (
            f"cuda: large matrix products will be slower, as cuBLAS does not load ({error}); "
            f"run {INSTALL}"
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
        _call("cublasSetMathMode", self._pointer, NO_REDUCED_PRECISION_REDUCTION)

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

    def __init__(self, c: View, a: View, b: View, *, tf32: bool) -> None:
        (count, rows, columns), depth, is_double = c.shape, a.shape[2], c.dtype == "float64"
        self._name = "cublasGemmStridedBatchedEx" if count > 1 else "cublasGemmEx"
        self._problem = _layout(b)[0], _layout(a)[0], columns, rows, depth
        self._one, self._zero = (
            ctypes.byref((c_double if is_double else c_float)(n)) for n in (1, 0)
        )
        computed = IN_FLOAT64 if is_double else IN_TF32 if tf32 else IN_FLOAT32
        self._rest = *[count] * (count > 1), computed, ANY_ALGORITHM
        self._operands = [
            (x.slot, x.offset, (DATA_TYPES[x.dtype.name], _layout(x)[1], *x.strides[: count > 1]))
            for x in (b, a, c)
        ]

    def __call__(self, driver: Driver, addresses: Sequence[int]) -> None:
        b, a, c = [(addresses[slot] + offset, *layout) for slot, offset, layout in self._operands]
        handle = _handle_of(driver).on(driver.current_stream)
        _call(self._name, handle, *self._problem, self._one, *b, *a, self._zero, *c, *self._rest)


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
