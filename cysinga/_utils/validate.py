"""What counts as an integer or a number. Errors open with the caller's name.

`integer`, `pair`, `real` and `flag` are for settings that are kept and saved: those are finite, and
a size is positive.
"""

import math
import numbers
import operator
from typing import Any, SupportsIndex

SEQUENCES = (list, tuple, range)


def whole_number(name: str, role: str, value: SupportsIndex, least: int | None = None) -> int:
    try:
        if isinstance(value, bool):  # most likely a flag in the wrong place
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {role} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name}: {role} must be at least {least}, not {number}")
    return number


def real_number(name: str, role: str, value: object) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: {role} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name}: {role} is too large for a float") from None


def whole_numbers(name: str, role: str, values: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(values) is int:
        return (values,)
    if not (isinstance(values, SEQUENCES) or getattr(values, "ndim", False)):
        return (whole_number(name, role, values),)
    for value in values:
        if type(value) is not int:
            return tuple([whole_number(name, role, value) for value in values])
    return tuple(values)


def per_axis(name: str, role: str, value: Any, least: int, axes: int) -> tuple[int, ...]:
    """A length for each of `axes` spatial axes, from that many or from one for all."""
    values = whole_numbers(name, role, value)
    if len(values) not in (1, axes) or not least <= min(values) <= max(values) < 2**31:
        count = {1: "one integer", 2: "one or two integers"}.get(axes, f"one or {axes} integers")
        raise ValueError(f"{name}: {role} must be {count} from {least} to 2**31 - 1, not {value!r}")
    return values if len(values) == axes else values * axes


def integer(owner: str, name: str, value: Any, minimum: int | None = 1) -> int:
    """`value` as an int of at least `minimum`."""
    return whole_number(owner, name, value, minimum)


def pair(owner: str, name: str, value: object, minimum: int = 1) -> tuple[int, int]:
    """(height, width), from one integer or two."""
    height, width = per_axis(owner, name, value, minimum, 2)
    return height, width


def real(owner: str, name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    number = real_number(owner, name, value)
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
