"""Dates as people and programs write them."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta

import numpy as np
from numpy.typing import NDArray

from cysinga.data._numbers import is_missing
from cysinga.data._paths import warn
from cysinga.data._table_file import Table

ISO = "%Y-%m-%d"
_DAY_FIRST = {
    f"%m{mark}%d{mark}{year}": f"%d{mark}%m{mark}{year}" for mark in "/-" for year in ("%Y", "%y")
}
FORMATS = (
    *(ISO, "%Y/%m/%d", "%Y-%m", *_DAY_FIRST, *_DAY_FIRST.values(), "%d.%m.%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_WITH_TIME = re.compile(r"(.+?),?[ T](\d\d?)(:\d\d\S*?) ?([AP]M|UTC)?")
_ZONE = re.compile(r":\d\d(?:\.\d+)?(?:Z| ?UTC|([-+]\d\d)(?::?\d\d)?)$")  # its whole hours
_EPOCH, _DAY = datetime(1970, 1, 1), timedelta(1)


def _days(cell: str, form: str) -> float:
    """Since 1970, by the clock on the wall, which seasons follow. ISO 8601 always reads."""
    if is_missing(cell) or cell == "NaT":
        return math.nan
    if cell[4:5] == cell[7:8] == "-":
        with suppress(ValueError):
            return (datetime.fromisoformat(cell).replace(tzinfo=None) - _EPOCH) / _DAY
    clock = time()
    if parts := _WITH_TIME.fullmatch(cell):
        cell, hour, rest, half = parts.groups()
        hours = int(hour) % 12 + 12 * (half == "PM") if half in ("AM", "PM") else int(hour)
        clock = time.fromisoformat(f"{hours:02}{rest}")
    return (datetime.combine(datetime.strptime(cell, form), clock, None) - _EPOCH) / _DAY


def _fits(cells: Iterable[str], form: str) -> bool:
    try:
        return not all([math.isnan(_days(cell, form)) for cell in cells])
    except ValueError:
        return False


def date_format(table: Table, name: str) -> str | None:
    """The one that reads every cell, if there is one."""
    cells = dict.fromkeys(table.columns[name])
    form = next((form for form in FORMATS if _fits(cells, form)), None)
    if form in _DAY_FIRST and _fits(cells, _DAY_FIRST[form]):
        example = next(cell for cell in cells if not is_missing(cell))
        warn(
            f"{table.where(name, example)}: {example!r} is read with its month first; if the day "
            "is first, write the dates as 2024-12-31"
        )
    return form


def days_of(table: Table, name: str, form: str) -> NDArray[np.float64]:
    cells: Sequence[str] = table.columns[name]
    known = dict.fromkeys(cells, math.nan)
    for cell in known:
        try:
            known[cell] = _days(cell, form)
        except ValueError:
            known = _in_another_format(table, name, form, cell)
            break
    _warn_of_time_zones(table, name, known)
    return np.array([known[cell] for cell in cells])


def _in_another_format(table: Table, name: str, form: str, misfit: str) -> dict[str, float]:
    """A spreadsheet saves dates in its own way. That will do if there is no doubt about it."""
    cells = dict.fromkeys(table.columns[name])
    others = [it for it in FORMATS if "%d" in it and "%Y" in it and _fits(cells, it)]
    readings = [{cell: _days(cell, it) for cell in cells} for it in others]
    if any(_fits([cell], form) for cell in cells) or len({str(it) for it in readings}) != 1:
        raise ValueError(
            f"{table.where(name, misfit)}: {misfit!r} is not a date like those of training, "
            f"such as {datetime(2024, 12, 31):{form}}"
        ) from None
    return readings[0]


def _warn_of_time_zones(table: Table, name: str, cells: Iterable[str]) -> None:
    """An hour apart is one place in summer and in winter."""
    zones = {int(match[1] or 0): cell for cell in cells if (match := _ZONE.search(cell))}
    if zones and max(zones) - min(zones) > 1:
        west, east = zones[min(zones)], zones[max(zones)]
        warn(
            f"{table.where(name, east)}: {east!r} and {west!r} are in different time zones, and "
            "each is taken by its own clock; to compare them, convert the column to one zone"
        )
