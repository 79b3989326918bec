"""NVIDIA's shared libraries, in the major version of CUDA that CuPy was built for.

Left to itself, cuda-pathfinder takes the newest that is installed, such as another package's.
"""

import contextlib
import ctypes
import functools
from importlib import metadata
from typing import Any

from cysinga._utils.extras import install_command


def cuda_version(cupy: Any) -> int:
    return int(cupy.cuda.runtime.runtimeGetVersion()) // 1000


def open_from_wheel(package: str, name: str, version: int) -> ctypes.CDLL | None:
    """A library that one of NVIDIA's wheels has brought."""
    for wheel in (f"{package}-cu{version}", package):
        with contextlib.suppress(metadata.PackageNotFoundError):
            for file in metadata.files(wheel) or ():
                if file.name.startswith(f"lib{name}.so.{version}"):
                    return ctypes.CDLL(str(file.locate()))
    return None


def open_cublas(cupy: Any) -> ctypes.CDLL:
    version = cuda_version(cupy)
    from_wheel = open_from_wheel("nvidia-cublas", "cublas", version)
    return from_wheel or ctypes.CDLL(f"libcublas.so.{version}")


def open_nvrtc(version: int) -> ctypes.CDLL | None:
    open_from_wheel("nvidia-cuda-nvrtc", "nvrtc-builtins", version)  # which 13.0 would not find
    return open_from_wheel("nvidia-cuda-nvrtc", "nvrtc", version)


def load_nvrtc(cupy: Any) -> None:
    """CuPy takes one that is loaded already."""
    version = cuda_version(cupy)
    open_nvrtc(version)
    install = install_command(f"cuda{version}")
    try:
        found = cupy.cuda.nvrtc.getVersion()[0]
    except (RuntimeError, ImportError, OSError) as error:
        raise OSError(
            f"cuda: NVRTC, which compiles the kernels, does not load ({error}); run {install}"
        ) from None
    if found > cupy.cuda.runtime.driverGetVersion() // 1000:
        raise OSError(
            f"cuda: CuPy is for CUDA {version} but has loaded the NVRTC of CUDA {found}, whose "
            f"kernels this driver cannot run; run {install}, and "
            "open the GPU before importing the package that brings the other"
        )


@functools.cache
def open_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def has_context(index: int) -> bool:
    """Whether anything in this process uses that GPU. Asking CuPy would start to."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    open_driver().cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)
