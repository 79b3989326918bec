"""Each .cu file has the kernels of one job, and the .py file beside it plans their launches."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
