"""A stand-in for cupy.cuda.nccl, which moves its bytes over MPI and insists on stream order."""

import os

import numpy as np

from emulator import fake_cupy
from emulator.gpu import GPU, SPOILT

available = True
NCCL_SUM = 0
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = 6, 7, 8, 9
_DTYPES = {NCCL_FLOAT16: np.float16, NCCL_FLOAT32: np.float32, NCCL_FLOAT64: np.float64}
_DTYPES[NCCL_BFLOAT16] = np.dtype("bfloat16")


def get_unique_id():
    return os.urandom(128)


class NcclCommunicator:
    """A sum only appears once the GPU's own stream has been made to wait for it."""

    def __init__(self, ndev, commId, rank):
        from mpi4py import MPI

        self._world, self._held_back = MPI.COMM_WORLD.Dup(), 0
        fake_cupy.get_current_stream()  # the GPU has been selected
        assert (ndev, rank) == (self._world.size, self._world.rank)
        assert self._world.allgather(commId) == [commId] * ndev

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        fake_cupy._refuse_during_capture()
        assert op == NCCL_SUM
        assert stream in fake_cupy.STREAMS
        self._held_back += 1
        assert GPU.counts[f"stream {stream} held back"] >= self._held_back, "it did not wait"
        GPU.counts["sums"] += 1
        GPU.run_until(GPU.queued)
        parts = self._world.allgather(GPU.array(sendbuf, count, _DTYPES[datatype]).copy())
        result = GPU.array(recvbuf, count, _DTYPES[datatype])
        result.view(np.uint8)[:] = SPOILT
        fake_cupy.UNFINISHED.setdefault(stream, []).append(lambda: np.sum(parts, 0, out=result))

    def check_async_error(self):
        pass
