"""Sums over the GPUs of several ranks, by NCCL."""

import socket
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from cysinga._backends.cuda.requirements import import_cupy
from cysinga._core import Tensor


class ProcessGroup(Protocol):
    rank: int
    size: int

    def all_gather(self, what: str, value: Any) -> list[Any]: ...
    def broadcast_from_root(self, what: str, make: Callable[[], Any]) -> Any: ...


class Communicator:
    """It has a stream of its own, so that the kernels queued after a sum run beside it."""

    def __init__(self, device: Any, nccl: Any, group: ProcessGroup) -> None:
        self._driver, self._nccl = device._driver, nccl
        name = group.broadcast_from_root("the start of NCCL", nccl.get_unique_id)
        with self._driver:
            self._stream = import_cupy().cuda.Stream(non_blocking=True)
            self._communicator = nccl.NcclCommunicator(group.size, name, group.rank)

    def start_sum(self, values: Tensor) -> None:
        kind = getattr(self._nccl, f"NCCL_{values.dtype.name.upper()}")
        address, stream = values._address, self._stream.ptr
        with self._driver:
            self._driver.hold_back(stream)
            self._communicator.allReduce(
                address, address, values.size, kind, self._nccl.NCCL_SUM, stream
            )

    def finish_sums(self) -> None:
        """The GPU's later kernels wait for them. The host does not."""
        with self._driver:
            self._communicator.check_async_error()
            self._driver.follow(self._stream.ptr)


def connect(device: Any, group: ProcessGroup) -> Communicator | None:
    """None, with a warning from rank 0, unless every rank has NCCL and a GPU to itself."""
    nccl = _import_nccl()
    gpu = socket.gethostname(), import_cupy().cuda.Device(device._index).pci_bus_id
    gpus = group.all_gather("the start of NCCL", None if nccl is None else gpu)
    if None in gpus:
        reason = "NCCL is missing (pip install nvidia-nccl-cu13, or -cu12)"
    elif len(set(gpus)) < len(gpus):
        reason = "NCCL does not let ranks share a GPU"
    else:
        return Communicator(device, nccl, group)
    if group.rank == 0:
        message = f"distributed: gradients go through the host, as {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None


def _import_nccl() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            from cupy.cuda import nccl
        except ImportError:
            return None
    return nccl if nccl.available else None
