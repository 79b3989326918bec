"""Layers that are given their parts ready made, so that a configuration holds whatever they are."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar, dataclass_transform, get_args, get_origin

from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.layer._base import Layer

_Class = TypeVar("_Class", bound=type[Layer])


@dataclass_transform(eq_default=False, kw_only_default=True)
def composed(cls: _Class) -> _Class:
    """The annotated attributes are the constructor's arguments, and part of the file format.

    So each is checked against its annotation, in which `Any` is a layer and `int` a size.
    """
    finish = getattr(cls, "__post_init__", lambda _: None)

    def check_and_finish(self: Any) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                _check(type(self).__name__, field.name, value, field.type, int(field.default != 0))
        finish(self)

    cls.__post_init__ = check_and_finish  # type: ignore[attr-defined]
    cls.__annotations__ = {**inspect.get_annotations(cls), "name": str | None}
    dataclass(eq=False, repr=False, kw_only=True)(cls)
    return saveable(cls)


def _check(owner: str, name: str, value: object, kind: Any, least: int) -> None:
    kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
    origin = get_origin(kind)
    if kind is int:
        validate.integer(owner, name, value, least)
    elif kind is float:
        validate.real(owner, name, value)
    elif kind is bool:
        validate.flag(owner, name, value)
    elif origin is Literal:
        if value not in get_args(kind):
            raise ValueError(f"{owner}: {name} must be one of {get_args(kind)}, not {value!r}")
    elif origin is Sequence:
        if not isinstance(value, list | tuple):
            raise TypeError(f"{owner}: {name} must be a list, not {value!r}")
        for item in value:
            _check(owner, f"each of {name}", item, get_args(kind)[0], 0)
    elif not isinstance(value, wanted := Layer if kind is Any else origin or kind):
        raise TypeError(f"{owner}: {name} must be a {wanted.__name__}, not {value!r:.80}")
