"""Checks on the settings that layers, optimizers and models are given."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

__all__ = ["flag", "integer", "pair", "real"]


def integer(owner: str, name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{owner}: {name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{owner}: {name} must be at least {minimum}, not {value}")
    return int(value)


def pair(owner: str, name: str, value: object, minimum: int = 1) -> tuple[int, int]:
    """(height, width), from one integer or two."""
    sides = value if isinstance(value, Sequence) and not isinstance(value, str) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"{owner}: {name} must be one integer or two, not {value!r}")
    return integer(owner, name, sides[0], minimum), integer(owner, name, sides[1], minimum)


def real(owner: str, name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{owner}: {name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{owner}: {name} must be finite, not {value}")
    if not low <= number <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{owner}: {name} must be {bounds}, not {value}")
    return number


def flag(owner: str, name: str, value: object) -> bool:
    """`value` as a bool. The text "false" of a configuration must not pass for true."""
    if isinstance(value, str) or value not in (True, False):
        raise TypeError(f"{owner}: {name} must be True or False, not {value!r}")
    return bool(value)
