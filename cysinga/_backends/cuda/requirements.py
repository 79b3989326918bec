"""Saying which of CuPy, a driver and a GPU is missing, and how to get it."""

import sys
from typing import Any

from cysinga._utils.extras import install_command

INSTALL = f"{install_command('cuda13')} (cuda12 if nvidia-smi shows CUDA 12)"
_NO_DEVICE = 100  # cudaErrorNoDevice


def import_cupy() -> Any:
    if sys.platform != "linux":
        raise OSError("cuda: the GPU back end is for Linux; on Windows, run it under WSL 2")
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        raise OSError(f"cuda: CuPy {state}; run {INSTALL}") from None
    return cupy


def require_gpu(cupy: Any, index: int) -> None:
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            raise OSError(f"cuda: {_driver_trouble(runtime, error)}") from None
        count = 0
    if not count:
        raise OSError(
            "cuda: the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    if index >= count:
        raise OSError(f"cuda: there is no GPU {index}; this machine shows {count}, from 0")


def gpu_count() -> int:
    cupy = import_cupy()
    require_gpu(cupy, 0)
    return int(cupy.cuda.runtime.getDeviceCount())


def gpu_holding(address: int) -> int:
    return int(import_cupy().cuda.runtime.pointerGetAttributes(address).device)


def _driver_trouble(runtime: Any, error: Exception) -> str:
    driver, needed = runtime.driverGetVersion() // 1000, runtime.runtimeGetVersion() // 1000
    if not driver:
        return "no NVIDIA driver is loaded; install one from nvidia.com/drivers, or use the CPU"
    if driver < needed:
        return (
            f"the NVIDIA driver is for CUDA {driver} and CuPy for CUDA {needed}; update the "
            f"driver, or run {INSTALL}"
        )
    return f"the NVIDIA driver does not start ({error}); check nvidia-smi"
