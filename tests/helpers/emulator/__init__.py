"""A stand-in for CuPy, under which the real back end runs its real kernels on the CPU.

It is as strict as a GPU where it can be. Queued work runs only once something waits for it, the
host cannot use a device address, and new memory is filled with NaN and fenced.
"""

import sys
from types import ModuleType

from cysinga._backends.cuda import libraries
from emulator import fake_cublas, fake_cupy, fake_nccl
from emulator.gpu import GPU

__all__ = ["GPU", "install"]


def install():
    """From now on, `import cupy` gives the stand-in, and cuBLAS has one too."""
    # The real one's lazy modules would load, and fail, when Hypothesis looks through them all.
    for name in [name for name in sys.modules if name.startswith("cupy")]:
        if type(sys.modules[name]) is not ModuleType:
            del sys.modules[name]
    sys.modules["cupy"] = fake_cupy.MODULE
    sys.modules["cupy.cuda"] = fake_cupy.MODULE.cuda
    fake_cupy.MODULE.cuda.nccl = fake_nccl
    libraries.open_cublas = lambda cupy: fake_cublas.open_library()
    libraries.open_driver = lambda: fake_cupy.DRIVER
