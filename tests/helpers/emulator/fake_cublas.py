"""cuBLAS as its header and manual describe it: C functions that read matrices by columns."""

import ctypes
import itertools
from ctypes import POINTER, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from emulator import fake_cupy
from emulator.gpu import GPU

INVALID_VALUE, EXECUTION_FAILED = 7, 13
DATA_TYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
# By the compute type, those of the operands with that of the result.
SUPPORTED = {
    COMPUTE_32F: {(0, 0), (2, 2), (2, 0), (14, 14), (14, 0)},
    COMPUTE_32F_FAST_TF32: {(0, 0)},
    COMPUTE_64F: {(1, 1)},
}

_handles = {}
_numbers = itertools.count(1 << 40)  # too large for an int, as a pointer is
_callbacks = []


def _exported(function, *parameters):
    """As ctypes finds it in a library, knowing nothing of its parameters."""

    def with_status(*arguments):
        try:
            function(*arguments)
        except fake_cupy.CUDARuntimeError:
            return EXECUTION_FAILED
        except Exception:  # ctypes would swallow it, and report success
            return INVALID_VALUE
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(c_int, *parameters)(with_status))
    return ctypes.CDLL(None)._FuncPtr(ctypes.cast(_callbacks[-1], c_void_p).value)


def _create(pointer):
    assert fake_cupy.get_current_stream().captured is None
    pointer[0] = next(_numbers)
    _handles[pointer[0]] = SimpleNamespace(stream=None, workspace=None, math_mode=0)


def _set_math_mode(handle, mode):
    _handles[handle].math_mode = mode


def _set_stream(handle, stream):
    _handles[handle].stream, _handles[handle].workspace = fake_cupy.STREAMS[stream], None


def _set_workspace(handle, address, size):
    assert address % 256 == 0
    _handles[handle].workspace = GPU.array(address, size, np.uint8)


def _matrices(count, rows, columns, operation, address, data_type, leading, stride):
    dtype = np.dtype(DATA_TYPES[data_type])
    assert operation in (0, 1)
    rows, columns = (columns, rows) if operation else (rows, columns)
    assert leading >= max(1, rows)
    assert stride >= 0
    assert address % dtype.itemsize == 0
    if any(n % 16 for n in (address, leading * dtype.itemsize, rows * dtype.itemsize)):
        GPU.launched.add("cublas, unaligned")
    memory = GPU.array(address, (count - 1) * stride + (columns - 1) * leading + rows, dtype)
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    stored = np.ndarray((count, rows, columns), dtype, memory.view(np.uint8), 0, strides)
    return stored.swapaxes(1, 2) if operation else stored


def _to_tf32(x):
    bits = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(x), bits.view(np.float32), x)


def _batched(handle, transa, transb, m, n, k, alpha, *rest):
    a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    state, real = _handles[handle], c_double if compute == COMPUTE_64F else c_float
    alpha, beta = (real.from_address(address).value for address in (alpha, beta))
    assert min(m, n, k, count) > 0
    assert (b[1], algorithm) == (a[1], -1)
    assert (a[1], c[1]) in SUPPORTED[compute]
    assert state.math_mode == DISALLOW_REDUCED_PRECISION_REDUCTION
    assert state.stream is fake_cupy.get_current_stream()
    assert state.workspace is not None, "cuBLAS would allocate its own"
    assert count == 1 or c[3] >= (n - 1) * c[2] + m, "the results overlap"
    a, b = _matrices(count, m, k, transa, *a), _matrices(count, k, n, transb, *b)
    c = _matrices(count, m, n, 0, *c)
    GPU.launched.add("cublas")

    def run():
        left, right = (x.astype(real) for x in (a, b))
        if compute == COMPUTE_32F_FAST_TF32:
            left, right = _to_tf32(left), _to_tf32(right)
        with np.errstate(all="ignore"):
            c[...] = alpha * (left @ right) + (beta * c if beta else 0)

    state.stream.enqueue(run)


def _single(*arguments):
    problem, a, b, beta, c = (
        arguments[:7],
        arguments[7:10],
        arguments[10:13],
        arguments[13],
        arguments[14:17],
    )
    _batched(*problem, *a, 0, *b, 0, beta, *c, 0, 1, *arguments[17:])


def open_library():
    library = SimpleNamespace(
        cublasCreate_v2=_exported(_create, POINTER(c_void_p)),
        cublasSetMathMode=_exported(_set_math_mode, c_void_p, c_int),
        cublasSetStream_v2=_exported(_set_stream, c_void_p, c_void_p),
        cublasSetWorkspace_v2=_exported(_set_workspace, c_void_p, c_void_p, c_size_t),
    )
    start = c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p
    for name, function, matrix, end in (
        ("GemmEx", _single, (c_void_p, c_int, c_int), ()),
        ("GemmStridedBatchedEx", _batched, (c_void_p, c_int, c_int, c_longlong), (c_int,)),
    ):
        parameters = *start, *matrix, *matrix, c_void_p, *matrix, *end, c_int, c_int
        setattr(library, f"cublas{name}", _exported(function, *parameters))
    return library
