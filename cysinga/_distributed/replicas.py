"""Keeping the ranks' copies of tensors equal."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from cysinga import tensor
from cysinga._core import Tensor, host_device, launch
from cysinga._distributed.process_group import ProcessGroup
from cysinga._ops.random import GENERATORS


def broadcast_tensors(group: ProcessGroup, caller: str, tensors: Mapping[str, Tensor]) -> None:
    """Give every rank the values that rank 0 has."""
    group.require_same(
        caller, {name: (value.shape, value.dtype.name) for name, value in tensors.items()}
    )
    for value in {id(value): value for value in tensors.values()}.values():
        array = np.array(tensor.to_numpy(value), order="C")
        group.broadcast(array)
        if group.rank:
            launch("copy", (value,), (tensor.from_numpy(array, device=value.device),))


def broadcast_rng_state(group: ProcessGroup, tensors: Iterable[Tensor]) -> None:
    """Give the host, and the GPU that has these tensors, the random state that rank 0 has."""
    if any(device._random_state is None for device in GENERATORS):
        tensor.rand(0)  # seeds them
    devices = dict.fromkeys([host_device(), *(value.device for value in tensors)])
    states = {f"device {index}": device._random_state for index, device in enumerate(devices)}
    broadcast_tensors(group, "DistOpt", states)


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for value in tensors:
        total = zlib.crc32(tensor.to_numpy(value).tobytes(), total)
    return total
