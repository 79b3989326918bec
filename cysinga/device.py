"""Devices: where tensors live and kernels run."""

from cysinga import _core
from cysinga._core import Device
from cysinga._utils.validate import whole_number

__all__ = ["Device", "create_cuda_gpu", "get_default_device"]


def get_default_device() -> Device:
    """The CPU."""
    return _core.host_device()


def create_cuda_gpu(index: int | None = None) -> Device:
    """An NVIDIA GPU, by default the first. The same GPU always gives the same Device.

    The ranks of an MPI job take the GPUs of their host in turn.

    Raises:
        OSError: If CuPy, a driver or the GPU is missing. It says which.
    """
    from cysinga._backends.cuda.device import open_device
    from cysinga._backends.cuda.requirements import gpu_count
    from cysinga._distributed import process_group

    if index is None:
        index = 0 if (place := process_group.local_rank()) == 0 else place % gpu_count()
    return open_device(whole_number("create_cuda_gpu", "index", index, 0))
