"""Importing a package that only an extra installs."""

import importlib
from typing import Any


def imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        message = f'this needs the package {package}: pip install "cysinga[{extra}]"'
        raise ImportError(message, name=package) from error
