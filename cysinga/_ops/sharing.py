"""Sharing memory with other libraries, through DLPack and the CUDA array interface."""

import sys
import weakref
from types import FrameType
from typing import Any

import numpy as np

from cysinga._core import Device, Tensor, alias, bind, copy_of, host_device
from cysinga._engine.observer import graph_break, host_read
from cysinga._ops import host
from cysinga._ops.arguments import bfloat16

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's kinds of memory
_DEFAULT_STREAM, _NO_STREAM = 1, -1

_Place = tuple[int, int]

# The array interface has no way to give memory back, so an export lasts as long as its tensor.
_exports: dict[int, dict[int, object]] = {}


def _place_of(x: Tensor) -> _Place:
    gpu: Any = x.device
    return (_CPU, 0) if gpu is host_device() else (_CUDA, gpu._index)


def _device_at(place: _Place) -> Any:
    if place[0] in (_CPU, _PINNED):
        return host_device()
    if place[0] not in (_CUDA, _MANAGED):
        raise BufferError("from_dlpack: only memory on the CPU or an NVIDIA GPU can be shared")
    from cysinga._backends.cuda.device import open_device

    return open_device(int(place[1]))


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of a NumPy, CuPy or PyTorch array, on the same device.

    It takes any object with ``__dlpack__`` or ``__cuda_array_interface__``.
    """
    if isinstance(source, Tensor):
        return alias(source)
    graph_break("makes a tensor from an array or a list")
    if not hasattr(source, "__dlpack__"):
        if not hasattr(source, "__cuda_array_interface__"):
            raise TypeError(f"from_dlpack: {type(source).__name__} has no __dlpack__ method")
        return _from_interface(source)
    device = _device_at(getattr(source, "__dlpack_device__", lambda: (_CPU, 0))())
    options = {} if device is host_device() else {"stream": device._stream}
    try:
        capsule = source.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a library from before DLPack 1.0
        capsule = source.__dlpack__(**options)
    return host.from_capsule(capsule, _device_at)


def _from_interface(source: Any) -> Tensor:
    from cysinga._backends.cuda.requirements import gpu_holding

    described = source.__cuda_array_interface__
    (address, read_only), dtype = described["data"], np.dtype(described["typestr"])
    strides = described.get("strides")
    if described.get("mask") is not None or any(n % dtype.itemsize for n in strides or ()):
        raise BufferError("from_dlpack: the array has a mask, or strides within its elements")
    device = _device_at((_CUDA, gpu_holding(address) if address else 0))
    device._wait_for(described.get("stream") or _DEFAULT_STREAM)
    strides = strides and [stride // dtype.itemsize for stride in strides]
    return host.borrow_at(address, dtype, described["shape"], strides, source, read_only, device)


def _dlpack(
    x: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: _Place | None = None,
    copy: bool | None = None,
) -> object:
    host_read()
    device: Device = x.device
    if dl_device is not None and tuple(dl_device) != _place_of(x):
        if tuple(dl_device) != (_CPU, 0) or copy is False:
            raise BufferError(f"__dlpack__: the tensor is on {device.name}, not {dl_device}")
        device, copy = host_device(), True
    if device is host_device() and stream not in (None, _NO_STREAM):
        raise BufferError("__dlpack__: the tensor is on the CPU, which has no streams")
    shared = copy_of(x, None, device) if copy else x
    # PyTorch aborts the process on these, and a consumer has no way to say who it is.
    if min(shared.strides, default=0) < 0 and _is_pytorch(sys._getframe(1)):
        raise BufferError("__dlpack__: PyTorch has no negative strides; pass x.contiguous()")
    if device is not host_device() and stream != _NO_STREAM:
        gpu: Any = device
        gpu._hand_over(stream or _DEFAULT_STREAM)
    versioned = max_version is not None and max_version[0] >= 1
    return host.to_capsule(shared, _place_of(shared), versioned, bool(copy))


def _is_pytorch(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).startswith("torch.")


def _cuda_array_interface(x: Tensor) -> dict[str, Any]:
    gpu: Any = x.device
    if gpu is host_device():
        raise AttributeError("__cuda_array_interface__: the tensor is on the CPU")
    if x.dtype is bfloat16:
        raise AttributeError("__cuda_array_interface__: it has no bfloat16; use from_dlpack")
    host_read()
    if id(x) not in _exports:
        weakref.finalize(x, _exports.pop, id(x))
    exports = _exports.setdefault(id(x), {})
    if x._address not in exports:
        exports[x._address] = host.to_capsule(x, _place_of(x), True, False)
    gpu._hand_over(_DEFAULT_STREAM)  # PyTorch takes no notice of the stream below
    return {
        "version": 3,
        "shape": x.shape,
        "typestr": x.dtype.str,
        "data": (x._address if x.size else 0, host.is_read_only(x)),
        "strides": None if x.is_contiguous() else x.strides,
        "stream": gpu._stream,
    }


bind("__dlpack__", _dlpack)
bind("__dlpack_device__", _place_of)
bind("__cuda_array_interface__", property(_cuda_array_interface))
