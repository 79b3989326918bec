"""cuBLAS as its header and manual describe it: C functions that read matrices by columns."""

import ctypes
import functools
import itertools
from ctypes import POINTER, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from emulator import fake_cupy
from emulator.gpu import GPU

INVALID_VALUE, EXECUTION_FAILED = 7, 13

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
    _handles[pointer[0]] = SimpleNamespace(stream=None, workspace=None)


def _set_stream(handle, stream):
    _handles[handle].stream, _handles[handle].workspace = fake_cupy.STREAMS[stream], None


def _set_workspace(handle, address, size):
    assert address % 256 == 0
    _handles[handle].workspace = GPU.array(address, size, np.uint8)


def _matrices(dtype, count, rows, columns, operation, address, leading, stride):
    assert operation in (0, 1)
    rows, columns = (columns, rows) if operation else (rows, columns)
    assert leading >= max(1, rows)
    assert stride >= 0
    assert address % dtype.itemsize == 0
    memory = GPU.array(address, (count - 1) * stride + (columns - 1) * leading + rows, dtype)
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    stored = np.lib.stride_tricks.as_strided(memory, (count, rows, columns), strides)
    return stored.swapaxes(1, 2) if operation else stored


def _batched(real, handle, transa, transb, m, n, k, alpha, *rest):
    a, b, beta, c, count = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
    state, dtype, alpha, beta = _handles[handle], np.dtype(real), alpha[0], beta[0]
    assert min(m, n, k, count) > 0
    assert state.stream is fake_cupy.get_current_stream()
    assert state.workspace is not None, "cuBLAS would allocate its own"
    assert count == 1 or c[2] >= (n - 1) * c[1] + m, "the results overlap"
    a, b = _matrices(dtype, count, m, k, transa, *a), _matrices(dtype, count, k, n, transb, *b)
    c = _matrices(dtype, count, m, n, 0, *c)
    GPU.launched.add("cublas")

    def run():
        with np.errstate(all="ignore"):
            c[...] = alpha * (a.copy() @ b.copy()) + (beta * c if beta else 0)

    state.stream.enqueue(run)


def _single(real, *arguments):
    *problem, a, lda, b, ldb, beta, c, ldc = arguments
    _batched(real, *problem, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)


def open_library():
    library = SimpleNamespace(
        cublasCreate_v2=_exported(_create, POINTER(c_void_p)),
        cublasSetStream_v2=_exported(_set_stream, c_void_p, c_void_p),
        cublasSetWorkspace_v2=_exported(_set_workspace, c_void_p, c_void_p, c_size_t),
    )
    for letter, real in (("S", c_float), ("D", c_double)):
        start = c_void_p, c_int, c_int, c_int, c_int, c_int, POINTER(real)
        for name, function, matrix, end in (
            ("gemm_v2", _single, (c_void_p, c_int), ()),
            ("gemmStridedBatched", _batched, (c_void_p, c_int, c_longlong), (c_int,)),
        ):
            parameters = *start, *matrix, *matrix, POINTER(real), *matrix, *end
            exported = _exported(functools.partial(function, real), *parameters)
            setattr(library, f"cublas{letter}{name}", exported)
    return library
