"""The library's objects as plain data, ``{"type": name, **arguments}``, and back.

Only classes marked `@saveable` can be named, so reading a configuration runs none but our code.
Their names and arguments are part of the file format.
"""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from cysinga._utils.hints import init_with_hints

_Class = TypeVar("_Class", bound=type["Configurable"])
_Kind = TypeVar("_Kind")
_classes: dict[str, type["Configurable"]] = {}
# `import cysinga` leaves these until they are used, or a file names one of their classes.
LAZY_MODULES = ("cysinga.onnx", "cysinga.zoo")


class NotSaveableError(TypeError):
    """Something that plain data cannot describe, such as a class of the user's."""


class Configurable:
    """An object that keeps its constructor's arguments as attributes of the same names."""

    _unwatched: ClassVar[tuple[str, ...]] = ()  # graph mode watches all the other attributes

    def _arguments(self) -> dict[str, Any]:
        """The keyword arguments that would make this object again."""
        return constructor_arguments(self)

    def __repr__(self) -> str:
        arguments = self._arguments() if is_saveable(self) else {}
        shown = (f"{name}={value!r}" for name, value in arguments.items() if value is not None)
        return f"{type(self).__name__}({', '.join(shown)})"


def constructor_arguments(value: object) -> dict[str, Any]:
    """Its attributes that are named as its constructor's parameters are."""
    names = inspect.signature(type(value)).parameters
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def saveable(cls: _Class) -> _Class:
    """Let configurations name this class. Its subclasses are not included."""
    _classes[cls.__name__.lstrip("_")] = cls
    return init_with_hints(cls)


def is_saveable(value: object) -> bool:
    return _classes.get(type(value).__name__.lstrip("_")) is type(value)


def encode(value: Any) -> Any:
    """`value` as data that JSON can hold."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if not is_saveable(value):
        name = getattr(value, "__name__", type(value).__name__)
        raise NotSaveableError(f"{name} is not part of cysinga, so no configuration can name it")
    return {"type": type(value).__name__.lstrip("_"), **encode(value._arguments())}


def decode(config: object, kind: type[_Kind]) -> _Kind:
    """The object, of class `kind`, that `config` describes."""
    value = _decode(config)
    if not isinstance(value, kind):
        raise ValueError(f'expected the "type" and arguments of a {kind.__name__}, not {config!r}')
    return value


def _decode(config: object) -> object:
    if isinstance(config, list):
        return [_decode(item) for item in config]
    if not isinstance(config, Mapping):
        return config
    arguments = {key: _decode(item) for key, item in config.items() if key != "type"}
    if "type" not in config:
        return arguments
    return _class_named(config["type"])(**arguments)


def _class_named(name: object) -> type[Configurable]:
    if isinstance(name, str) and name not in _classes:
        for module in LAZY_MODULES:
            importlib.import_module(module)
    if not isinstance(name, str) or name not in _classes:
        raise ValueError(f"this version of cysinga has no type {name!r}")
    return _classes[name]
