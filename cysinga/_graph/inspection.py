"""What guards can find out about Python's functions and classes."""

import dis
import functools
import importlib.util
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

# Whatever these hold in C is either watched or cannot change.
_UNDERSTOOD = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque, np.ndarray)
_UNDERSTOOD += (int, float, complex, str, bytes, property, staticmethod, classmethod)  # type: ignore[assignment]
_POINTER = tuple.__itemsize__


class Names(NamedTuple):
    variables: frozenset[str]  # the globals that it reads
    attributes: frozenset[str]  # or any string, which might become one
    modules: frozenset[str]  # that it imports. A relative one starts with dots


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    """With those of the functions that are defined within it."""
    variables, modules, attributes = set[str](), set[str](), set(code.co_names)
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(each.argval)
        elif each.opname == "IMPORT_NAME":
            modules.add("." * instructions[place - 2].argval + each.argval)
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, CodeType):
            for own, inner in zip(
                (variables, attributes, modules), names_in(constant), strict=True
            ):
                own |= inner
        elif isinstance(constant, str):
            attributes.add(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
    return Names(frozenset(variables), frozenset(attributes), frozenset(modules))


def imported_modules(names: Iterable[str], package: str | None) -> Iterator[str]:
    """Their full names, and those of the packages that they are in."""
    for name in names:
        with suppress(ImportError):  # the step itself is going to say so
            parts = importlib.util.resolve_name(name, package).split(".")
            yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def has_hidden_state(kind: type) -> bool:
    """Whether its instances hold something in C, beside their attributes and slots."""
    for each in kind.__mro__[:-1]:
        base: Any = each.__base__
        if each in _UNDERSTOOD or "__slots__" in vars(each):
            continue
        pointers = (each.__dictoffset__ != base.__dictoffset__) + (
            each.__weakrefoffset__ != base.__weakrefoffset__
        )
        if each.__basicsize__ > base.__basicsize__ + pointers * _POINTER:
            return True
    return False


def slots_of(kind: type) -> set[str]:
    members = (pair for each in kind.__mro__ for pair in vars(each).items())
    slots = {name for name, member in members if isinstance(member, MemberDescriptorType)}
    return slots - {"__dict__", "__weakref__"}


class Attributes(Mapping[str, Any]):
    """Some that are in no ``__dict__``, as a live mapping."""

    def __init__(self, owner: object, names: set[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        try:
            if name in self._names:
                return object.__getattribute__(self._owner, name)
        except AttributeError:  # a slot that is not set
            pass
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
