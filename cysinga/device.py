"""Devices: where tensors live and kernels run."""

from cysinga import _core
from cysinga._core import Device

__all__ = ["Device", "create_cuda_gpu", "get_default_device"]


def get_default_device() -> Device:
    """The CPU."""
    return _core.host_device()


def create_cuda_gpu() -> Device:
    """An NVIDIA GPU. This release has no GPU back end, so it raises `OSError`."""
    raise OSError("create_cuda_gpu: this release of cysinga has no GPU back end")
