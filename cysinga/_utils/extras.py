"""Importing a package that only an extra installs."""

import importlib
from typing import Any


def install_command(extra: str) -> str:
    """It works from any folder, since pip finds the cysinga that is installed."""
    return f'pip install "cysinga[{extra}]"'


def imported(module: str, extra: str, needer: str = "this") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        message = f"{needer} needs the package {package}: {install_command(extra)}"
        raise ImportError(message, name=package) from error
