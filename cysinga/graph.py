"""Graph mode: record a step's kernels once, then replay them with no Python in between."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga._graph import recording
from cysinga._graph.replayer import EagerWarning, Replayer, WarnOnce
from cysinga._ops.exchange import from_numpy

__all__ = ["EagerWarning", "replay", "set_enabled"]

_Result = TypeVar("_Result")


def replay(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a whole step: forward, and any ``backward`` and optimizer update.

    Its Python runs only when there is no recording for the shapes of the tensor arguments and the
    values of the others. NumPy arrays among the arguments become tensors. Results are new tensors
    on every call, and have no history.
    """
    if not callable(function):
        raise TypeError(f"replay: expected a function, not {type(function).__name__}")
    return _Replayed(function)


class _Replayed:
    """A class, since a copy of a function would go on calling the original's bound method."""

    _unwatched = ("_replayer",)
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(
            self, function, updated=["__dict__"] * inspect.isfunction(function)
        )
        warning = WarnOnce(getattr(function, "__qualname__", type(function).__name__))
        self._replayer = Replayer(lambda args, kwargs: function(*args, **kwargs), function, warning)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_converted, args))
        return self._replayer(args, {name: _converted(value) for name, value in kwargs.items()})

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Where it has taken its function's name, as a decorator does, it goes by that name."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (replay, (self.__wrapped__,))


def _converted(value: object) -> object:
    """A list or dict with no arrays is passed on as it is, since the step may change it."""
    has_arrays = any(isinstance(leaf, np.ndarray | np.generic) for leaf in tree_leaves(value))
    return tree_map(_as_argument, value) if has_arrays else value


def _as_argument(value: object) -> object:
    if isinstance(value, np.ndarray):
        return from_numpy(value)
    return value.item() if isinstance(value, np.generic) else value


def set_enabled(enabled: bool) -> None:
    """Switch graph mode on or off everywhere. ``CYSINGA_GRAPH=0`` starts with it off."""
    recording.set_enabled(bool(enabled))
