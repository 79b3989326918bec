"""Sums over the ranks that run behind the kernels, in eager and in graph mode.

Kernels fill a tensor, `start` and `finish` are steps on the host, and kernels then read the sum
from it. Graph mode moves no use of a persistent tensor across a step on the host.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._core import Device, Tensor, dtype_code, host_device, launch
from cysinga._distributed.process_group import ProcessGroup
from cysinga._engine.observer import unobserved
from cysinga._ops.host import borrow

# On one host a transfer takes the cores that the kernels use, so a small one gains nothing from a
# thread of its own.
_THREAD_BYTES = 1 << 20


class AllReduce:
    """Replaces `values`, which are contiguous, by their sum over the ranks."""

    _may_use_nccl = True

    def __init__(self, group: ProcessGroup, values: Tensor) -> None:
        self.values, self._group, self._request = values, group, group.mpi.REQUEST_NULL
        self._is_on_host = values.device is host_device()
        self._staging: Tensor | None = None

    def run(self, what: str) -> None:
        """Start and finish, with a collective check."""
        if self._is_on_host:
            self._group.check(what, meanwhile=self.start)
        else:  # a GPU would wait for ever for a lost rank
            self._group.check(what)
            self.start()
        self.finish()

    def start(self) -> None:
        wants_nccl = self._may_use_nccl and not self._is_on_host
        if wants_nccl and (nccl := _nccl_communicator(self._group, self.values.device)):
            nccl.start_sum(self.values)
            return
        with unobserved():
            self._staging = self.values if self._is_on_host else self.values.clone(host_device())
            array = np.asarray(self._staging)
        self._request = self._send(array)
        is_worth_it = array.nbytes >= _THREAD_BYTES or not self._group.is_on_one_host
        if not self._request.Test() and is_worth_it:
            self._group.poll_in_background(self._request)

    def finish(self) -> None:
        staging, self._staging = self._staging, None
        if staging is None:
            _nccl_communicator(self._group, self.values.device).finish_sums()
            return
        self._group.wait(self._request)
        with unobserved():
            self._receive(staging)
            if staging is not self.values:
                launch("copy", (self.values,), (staging,))

    @property
    def nbytes(self) -> int:
        """What this rank contributed last."""
        return self.values.size * self.values.dtype.itemsize

    def _send(self, array: NDArray[Any]) -> Any:
        mpi, comm = self._group.mpi, self._group.comm
        if array.dtype in (tensor.float16, tensor.bfloat16):  # few MPIs can add these
            bits = array.view(np.uint16), mpi.UINT16_T
            return comm.Iallreduce(mpi.IN_PLACE, bits, _half_sum(mpi, array.dtype))
        return comm.Iallreduce(mpi.IN_PLACE, array)

    def _receive(self, staging: Tensor) -> None:
        pass


class SparseAllReduce(AllReduce):
    """Each rank sends only its largest values, with their indices, and keeps the rest for later."""

    _may_use_nccl = False

    def __init__(
        self, group: ProcessGroup, values: Tensor, sent_as: Any, k: int, threshold: float | None
    ) -> None:
        """It sends the `k` largest or, if `k` is 0, those of at least `threshold`."""
        super().__init__(group, values)
        self._k, self._threshold = k, threshold
        self._entry = np.dtype([("index", np.uint32), ("value", sent_as)])
        self.residual = tensor.zeros(values.size, values.dtype)
        self._unsent = np.asarray(self.residual)
        self._outgoing = self._incoming = np.empty(0, self._entry)

    @property
    def nbytes(self) -> int:
        return self._outgoing.nbytes

    def _send(self, array: NDArray[Any]) -> Any:
        group, unsent = self._group, self._unsent
        with np.errstate(all="ignore"):  # NaN counts as large, so that it is noticed
            unsent += array
            if self._k:  # the bits of a magnitude are in its order, and quicker to select from
                sizes = np.abs(unsent).view(f"i{unsent.itemsize}")
                indices = np.argpartition(-sizes, self._k - 1)[: self._k]
                counts = [self._k] * group.size
            else:
                indices = np.flatnonzero(~(np.abs(unsent) < self._threshold))
                counts = group.check("the sending of gradients", len(indices))
            outgoing = self._outgoing = np.empty(len(indices), self._entry)
            outgoing["index"], outgoing["value"] = indices, unsent[indices]
            unsent[indices] -= outgoing["value"]
        self._incoming = np.empty(sum(counts), self._entry)
        lengths = [count * self._entry.itemsize for count in counts]
        return group.comm.Iallgatherv(
            outgoing.view(np.uint8), (self._incoming.view(np.uint8), lengths)
        )

    def _receive(self, staging: Tensor) -> None:
        total = np.asarray(staging)
        total[:] = 0
        with np.errstate(all="ignore"):
            np.add.at(total, self._incoming["index"], self._incoming["value"].astype(total.dtype))


@functools.cache
def _half_sum(mpi: Any, dtype: Any) -> Any:
    def add(more: Any, total: Any, _: Any) -> None:
        with unobserved():
            a, b = (borrow(np.frombuffer(x, dtype)) for x in (total, more))
            launch("add", (a,), (a, b), (dtype_code(tensor.float32),))

    return mpi.Op.Create(add, commute=True)


@functools.cache
def _nccl_communicator(group: ProcessGroup, device: Device) -> Any:
    """NCCL's communicator, or None where sums have to go through the host."""
    return device._communicator(group)
