"""Layers that are given their parts ready made, so that a configuration holds whatever they are."""

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from cysinga._io.config import saveable
from cysinga.layer._base import Layer

_Class = TypeVar("_Class", bound=type[Layer])


@dataclass_transform(eq_default=False, kw_only_default=True)
def composed(cls: _Class) -> _Class:
    """The annotated attributes are the constructor's arguments, and part of the file format."""
    cls.__annotations__ = {**vars(cls).get("__annotations__", {}), "name": str | None}
    dataclass(eq=False, repr=False, kw_only=True)(cls)
    return saveable(cls)
