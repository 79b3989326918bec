"""Categories as people spell them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from cysinga.data._paths import listed, plain, warn
from cysinga.data._table_file import Table

# Fewer than for numbers: a class may well be named "none" or "-".
_NO_CATEGORY = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_ANSWERS = dict.fromkeys(("yes", "y", "true", "t", "1"), "1")
_ANSWERS |= dict.fromkeys(("no", "n", "false", "f", "0"), "0")
_WHOLE = re.compile(r"(-?[0-9]+)[.,]0{1,2}")


def category(cell: str) -> str:
    """Empty for every spelling of a missing value."""
    return "" if cell in _NO_CATEGORY else cell


def respelt(table: Table, name: str) -> dict[str, str]:
    """The category of each cell: its commonest spelling. "A" and "a", or "Co" and "CO", differ."""
    cells = [cell for cell, _ in Counter(table.columns[name]).most_common()]
    keys = {cell: _spelling(category(cell)) for cell in cells}
    # Among answers, or among m and f, capitals cannot be what tells two values apart.
    caseless = set(keys.values()) <= {"", "m", "male", "female", *_ANSWERS}
    usual: dict[str, str] = {}
    spellings = {
        cell: usual.setdefault(key, category(cell))
        if len(key) > 2 or caseless or not key.islower()
        else cell
        for cell, key in keys.items()
    }
    if odd := next((cell for cell, ours in spellings.items() if ours not in (cell, "")), None):
        warn(f"{table.where(name, odd)}: {odd!r} is taken as a spelling of {spellings[odd]!r}")
    return spellings


def codes_among(cells: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """The place of each cell among the known categories, or -1."""
    answers = all(_spelling(each) in _ANSWERS for each in known if each)

    def loosely(cell: str) -> str:
        """Spreadsheets strip a code's leading zeros, and programs write 1 for true."""
        key = _spelling(cell)
        return _ANSWERS.get(key, key) if answers else re.sub(r"^0+(?=[0-9]+$)", "", key)

    exact = {each: code for code, each in enumerate(known)}
    spelt = {_spelling(each): code for each, code in exact.items()}
    loose = {loosely(each): code for each, code in exact.items()}
    return {
        cell: exact.get(category(cell), spelt.get(_spelling(cell), loose.get(loosely(cell), -1)))
        for cell in dict.fromkeys(cells)
    }


def codes_of(table: Table, name: str, known: Sequence[str]) -> NDArray[np.float64]:
    cells = table.columns[name]
    codes = codes_among(cells, known)
    if unseen := [cell for cell, code in codes.items() if code < 0 and category(cell)]:
        warn(
            f"{table.where(name, unseen[0])}: taken as none of the categories from training: "
            f"{listed(unseen)}"
        )
    return np.array([codes[cell] for cell in cells], np.float64)


def warn_of_numeric_text(table: Table, name: str, found: Collection[str]) -> None:
    """Many categories that start with a digit are more likely numbers with a unit."""
    numeric = [each for each in found if re.match(r"\W{0,2}\d", each)]
    if len(numeric) > max(10, len(found) // 2):
        warn(
            f"{table.where(name, numeric[0])}: {numeric[0]!r} is taken as a category, not a number"
        )


def _spelling(cell: str) -> str:
    return whole[1] if (whole := _WHOLE.fullmatch(cell)) else plain(cell)
