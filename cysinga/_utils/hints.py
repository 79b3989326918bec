"""Errors that lead from PyTorch's and Keras's spellings to ours, which stay the only ones."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

# The first of these that the function takes is the one that was meant.
_RENAMED = {
    **dict.fromkeys(("dim", "dims"), ("axis", "axes")),
    "keepdim": ("keepdims",),
    **dict.fromkeys(("unbiased", "correction"), ("ddof",)),
    "start_dim": ("start",),
    "end_dim": ("end",),
    "index": ("indices",),
    **dict.fromkeys(("src", "source"), ("values",)),
    "interpolation": ("method",),
    "p": ("ord",),
    "diagonal": ("k",),
    "shifts": ("shift",),
    "size": ("shape",),
    "learning_rate": ("lr",),
    "params": ("parameters",),
    "rate": ("p",),
    "epsilon": ("eps",),
    "use_bias": ("bias",),
    "strides": ("stride",),
    "metric": ("metrics",),
    "units": ("out_features", "hidden_size"),
    "filters": ("out_channels",),
    "validation_data": ("validation",),
    "validation_split": ("validation",),
    "eta_min": ("final",),
    **dict.fromkeys(("step_size", "T_max", "total_steps", "milestones"), ("steps",)),
}
_ADVICE = {
    "inplace": "leave it out, as graph mode reuses memory by itself",
    "device": "call to_device on the result",
    "activation": "an activation is a layer of its own",
    "input_shape": "pass a batch's shape to build",
    "return_sequences": "write returns='sequence' or returns='last'",
    "restore_best_weights": "add callback.KeepBest",
    "class_weight": "give the loss a weight",
    "regularizer": "write weight_decay, or put it in a parameter's spec",
    "strict": "to load a part, pass model.state_dict() | part",
    **dict.fromkeys(("start_dim", "end_dim"), "it keeps axis 0 and joins the rest; see Reshape"),
    **dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), "pass a constraint"),
}


def with_hints(function: _Function, title: str | None = None) -> _Function:
    """Arguments that do not fit `function` get an error that lists those that do."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # from the function's body
            problem = re.sub(r"^\S+\(\) ", "", str(error))
        explanation = _explanation(function, len(arguments), named, problem)
        raise TypeError(f"{title or function.__name__}: {explanation}")

    return cast(_Function, call)


def init_with_hints(cls: _Class) -> _Class:
    """Python's own error would name whichever private base class has the constructor."""
    if inspect.isfunction(constructor := inspect.unwrap(cls.__init__)):  # type: ignore[misc]
        cls.__init__ = with_hints(constructor, cls.__name__)  # type: ignore[misc]
    return cls


def explain_keywords(function: Callable[..., Any], named: Iterable[str]) -> None:
    """Raise if a plain function has not got one of these arguments."""
    if set(named) - inspect.signature(function).parameters.keys():
        explanation = _explanation(function, 0, named, "", skipped=0)
        raise TypeError(f"{function.__name__}: {explanation}") from None


def _explanation(
    method: Callable[..., Any], count: int, named: Iterable[str], problem: str, skipped: int = 1
) -> str:
    """For a call with `count` positional arguments, with self. `problem` is Python's message."""
    taken = list(inspect.signature(method).parameters.values())[skipped:]
    names, spec = [parameter.name for parameter in taken], inspect.getfullargspec(method)
    if not spec.varkw and (given := next((name for name in named if name not in names), None)):
        meant = next((name for name in _RENAMED.get(given, ()) if name in names), None)
        advice = _ADVICE.get(given) if meant is None else f"write {meant}"
        problem = f"there is no argument {given!r}" + (f"; {advice}" if advice else "")
    elif not spec.varargs and count > len(spec.args):
        problem = "too many positional arguments"
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in taken]
    return f"{problem}. It takes {inspect.Signature(bare)}"


def module_getattr(module: str, instead: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``. `instead` says what to use for each space-separated name."""

    def missing(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        for names, ours in instead.items():
            if name in names.split():
                # With no name, Python does not add a guess of its own, which may be wrong.
                raise AttributeError(f"{message}; use {ours}", name="")
        raise AttributeError(message)

    return missing


class Instead:
    """In a class, an attribute that it does not have, and says so with what to use."""

    def __init__(self, name: str, ours: str) -> None:
        self._name, self._ours = name, ours

    def __get__(self, instance: object, owner: type) -> NoReturn:
        message = f"{owner.__name__} has no attribute {self._name!r}; use {self._ours}"
        raise AttributeError(message, name="")


def attribute_hints(instead: Mapping[str, str]) -> dict[str, Any]:
    """Members for a class. A ``__getattr__`` would slow every other attribute."""
    hints = {name: Instead(name, ours) for names, ours in instead.items() for name in names.split()}

    def listed(instance: object) -> list[str]:
        return [
            name
            for name in object.__dir__(instance)
            if hasattr(type(instance), name) or name not in hints
        ]

    return hints | {"__dir__": listed}
