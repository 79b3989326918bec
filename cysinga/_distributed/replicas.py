"""Keeping the ranks' copies of tensors equal."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from cysinga import tensor
from cysinga._core import Tensor, host_device, launch
from cysinga._distributed.process_group import ProcessGroup
from cysinga._ops.random import GENERATORS


def copy_from_first(job: ProcessGroup, caller: str, tensors: Mapping[str, Tensor]) -> None:
    """Give every rank the values that rank 0 has."""
    job.require_same(
        caller, {name: (held.shape, held.dtype.name) for name, held in tensors.items()}
    )
    for held in {id(held): held for held in tensors.values()}.values():
        array = np.array(tensor.to_numpy(held), order="C")
        job.broadcast(array)
        if job.rank:
            launch("copy", (held,), (tensor.from_numpy(array, device=held.device),))


def copy_generators(job: ProcessGroup, tensors: Iterable[Tensor]) -> None:
    """Give the host, and the card that has these tensors, the random state that rank 0 has."""
    if any(device._random_state is None for device in GENERATORS):
        tensor.rand(0)  # seeds them
    devices = dict.fromkeys([host_device(), *(held.device for held in tensors)])
    states = {f"device {place}": device._random_state for place, device in enumerate(devices)}
    copy_from_first(job, "DistOpt", states)


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for held in tensors:
        total = zlib.crc32(tensor.to_numpy(held).tobytes(), total)
    return total
