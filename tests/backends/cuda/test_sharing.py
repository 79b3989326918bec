"""DLPack and the CUDA array interface. CuPy and PyTorch themselves need a real GPU."""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import pytest

from cysinga import autograd, graph, tensor


def through_dlpack(x):
    return SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)


def through_interface(x):
    return SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__, owner=x)


@pytest.mark.parametrize("export", [through_dlpack, through_interface])
def test_a_strided_view_is_shared_and_kept_alive(gpu, export):
    x = tensor.arange(12.0, device=gpu).reshape(3, 4)
    shared = tensor.from_dlpack(export(x[::-1, 1::2]))
    shared *= -1
    assert shared.device is gpu
    assert x.tolist() == [[0, -1, 2, -3], [4, -5, 6, -7], [8, -9, 10, -11]]
    del x
    gc.collect()
    assert shared.tolist() == [[-9, -11], [-5, -7], [-1, -3]]
    assert tensor.from_dlpack(export(tensor.zeros((0, 2), device=gpu))).shape == (0, 2)


@pytest.mark.parametrize("export", [through_dlpack, through_interface])
def test_a_tensor_with_a_gradient_is_exported_read_only(gpu, export):
    shared = tensor.from_dlpack(export(tensor.ones(2, device=gpu, requires_grad=True)))
    with pytest.raises(ValueError, match="read-only"):
        shared += 1


def test_the_interface_keeps_memory_that_the_tensor_leaves_but_no_longer_than_the_tensor(gpu):
    gc.collect()
    before = gpu.memory_stats()["in_use"]
    x = tensor.ones(100, device=gpu)
    shared = tensor.from_dlpack(through_interface(x))
    x.to_host()
    assert shared.sum().item() == 100
    assert not hasattr(x, "__cuda_array_interface__")
    del x, shared
    assert gpu.memory_stats()["in_use"] == before


def test_a_replay_sees_what_another_library_writes_to_its_weights(gpu):
    weight, x = tensor.ones(4, device=gpu), tensor.ones(4, device=gpu)
    step = graph.replay(lambda x: x * (weight * 2))
    shared = tensor.from_dlpack(through_interface(weight))
    with autograd.no_grad():
        for value in range(4):
            shared.set_value(value)
            assert step(x).tolist() == [2 * value] * 4


def test_streams_wait_for_each_other_and_the_host_does_not(gpu, counts):
    x = tensor.ones(3, device=gpu)
    counts.clear()
    for stream in (None, 77, -1):
        x.__dlpack__(stream=stream)
    assert counts == {"stream 1 held back": 1, "stream 77 held back": 1}
    described = x.__cuda_array_interface__ | {"stream": 88}
    tensor.from_dlpack(SimpleNamespace(__cuda_array_interface__=described))
    assert (counts["stream 88 followed"], counts["waits"]) == (1, 0)


def test_a_consumer_can_ask_for_a_copy_on_the_host(gpu):
    x = tensor.arange(3.0, device=gpu)
    assert x.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="cuda:0"):
        x.__dlpack__(dl_device=(1, 0), copy=False)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_a_negative_stride_as_cupy_writes_it(gpu, dtype):
    x = tensor.arange(4, dtype=dtype, device=gpu)
    size = x.dtype.itemsize
    capsule = x[::-1].__dlpack__()
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    fields = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    strides = ctypes.c_int64((2**64 - size) // size)
    fields[4] = ctypes.addressof(strides)
    shared = tensor.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    assert (shared.strides, shared.tolist()) == ((-size,), [3, 2, 1, 0])


def test_work_is_ordered_with_the_default_stream_and_a_capture_is_not(gpu):
    assert not gpu._driver._stream.is_non_blocking
    assert gpu._driver._capture_stream.is_non_blocking


@pytest.fixture(params=["cupy", "torch"])
def library(request, emulated):
    if emulated is not None:
        pytest.skip("needs a GPU")
    module = pytest.importorskip(request.param)
    if request.param == "torch" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


def test_sharing_with_the_real_libraries(gpu, library):
    x = tensor.arange(1e6, device=gpu) * 2
    by_interface = getattr(library, "as_tensor", library.asarray)
    for theirs in (library.from_dlpack(x), by_interface(x)):
        theirs += 1
        assert tensor.from_dlpack(theirs)._address == x._address
    assert x[-1].item() == 2e6


def test_an_exporter_does_not_reuse_memory_that_queued_work_has_yet_to_read(gpu, library):
    zeros = library.from_dlpack(tensor.zeros(1000, device=gpu))
    busy = tensor.ones(2**26, device=gpu)
    for value in range(1, 4):
        exported = tensor.from_dlpack(zeros + value)
        for _ in range(50):
            busy += 1
        total = exported.sum()
        del exported
        zeros - 1  # into the memory that was exported
        assert total.item() == 1000 * value
