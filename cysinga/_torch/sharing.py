"""Sharing tensors, threads and settings with PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from cysinga._backends.cpu import runtime
from cysinga._core import DTYPES, MAX_DIMS, Tensor, host_device
from cysinga._ops import host
from cysinga._ops.arguments import Shape
from cysinga._torch import internals
from cysinga._torch.aten.table import Traced

OUR_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES}
_OPENMP = internals.openmp_functions()
_CPU = 1, 0  # to DLPack


def borrow(value: Any) -> Any:
    """Our tensor on the memory of PyTorch's. A number passes through."""
    if not isinstance(value, torch.Tensor):
        return value
    value = value.resolve_neg() if value.is_neg() else value
    address, dtype = value.data_ptr(), OUR_DTYPES[value.dtype]
    if not address and value.numel():
        raise BufferError("the tensor has no memory")
    return host.borrow_at(address, dtype, value.shape, value.stride(), value, False, host_device())


def lend(value: Any) -> Any:
    """PyTorch's tensor on the memory of ours."""
    if not isinstance(value, Tensor):
        return value
    return torch.from_dlpack(host.to_capsule(value, _CPU, True, False))


@contextlib.contextmanager
def torchs_settings() -> Iterator[tuple[int, int]]:
    """For this thread alone. Gives what a recording then depends on."""
    is_exact = torch.backends.mkldnn.matmul.fp32_precision not in ("tf32", "bf16")
    precision = runtime.FLOAT32_PRODUCTS if is_exact else runtime.INT16_IF_QUICKER
    settings = torch.get_num_threads(), precision
    runtime.set_local(*settings, *_OPENMP)
    try:
        yield settings
    finally:
        runtime.set_local(0, 0, 0, 0)


def traced(value: Any) -> Traced | None:
    """None for a tensor that we could not hold."""
    is_usual = value.layout == torch.strided and not value.is_nested and value.device.type == "cpu"
    if not (is_usual and value.dtype in OUR_DTYPES and value.ndim < MAX_DIMS):
        return None
    shape, strides = (tuple(map(internals.hint, each)) for each in (value.shape, value.stride()))
    if None in shape + strides:
        return None
    order = tuple(sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] > 1)))
    pairs = zip(shape, strides, dense_strides(shape, order), strict=True)
    is_dense = all(length < 2 or stride == dense for length, stride, dense in pairs)
    starts_at_0 = internals.hint(value.storage_offset()) == 0
    return Traced(shape, OUR_DTYPES[value.dtype], order if is_dense and starts_at_0 else None)


def dense_strides(shape: Shape, order: Shape) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in order:
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)
