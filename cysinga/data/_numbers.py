"""Numbers as people and spreadsheets write them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

_MISSING = {
    "", "?", ".", "-", "--", "\u2013", "\u2014", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null",
    "none", "\\n",
}  # fmt: skip
_NOT_PLAIN = re.compile(r"[^-+.0-9eE]")
_SIGN, _MONEY, _GAP = "[-+\u2212\u2013]", "[$€£¥₹₩₽]", "'\u2019 \u00a0\u2009\u202f"
_FORMATTED = re.compile(
    rf"'?(?P<open>\()?(?P<sign>{_SIGN})?\s*(?P<before>{_MONEY})?\s*(?P<inner>{_SIGN})?"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,{_GAP}]*[0-9.,])?)(?P<power>[eE][-+]?[0-9]+)?"
    rf"\s*(?P<after>{_MONEY}|%)?(?P<minus>-)?(?(open)\))"
)
# By decimal mark. Groups are of three digits, or in India of two and then three.
_DIGITS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:[{group}{_GAP}][0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+"
        rf"{group}[0-9]{{3}})(?:[{mark}]([0-9]*))?"
    )
    for mark, group in ((".", ","), (",", r"\."))
}
_SIMPLE = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?")
_INFINITE = re.compile(r"(?i)[-+]?(inf|infinity|\u221e)")
_EITHER_WAY = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return bool(_SIMPLE.fullmatch(cell) or _readings(cell)[0])


def is_plain(cells: Sequence[str]) -> bool:
    """Whether they are all numbers as programs write them."""
    return all(cells) and not _NOT_PLAIN.search("".join(cells)) and is_number(cells[0])


def mostly_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of the cells that are not missing are numbers."""
    counts = Counter(cells[:: len(cells) // 500 + 1])
    if all(map(is_missing, counts)):
        counts = Counter(cells)
    votes = (n if is_number(cell) else -n for cell, n in counts.items() if not is_missing(cell))
    return sum(votes) >= 0


def _readings(cell: str) -> tuple[dict[str, float], str]:
    """The value under each decimal mark that makes sense of the cell, and its unit."""
    parts = _FORMATTED.fullmatch(cell)
    if parts is None:
        return {}, ""
    signs = [sign for sign in parts.group("open", "sign", "inner", "minus") if sign]
    unit = (parts["before"] or "") + (parts["after"] or "")
    values = {}
    for mark, pattern in _DIGITS.items():
        if len(signs) < 2 and (digits := pattern.fullmatch(parts["digits"])):
            whole = "".join(filter(str.isdigit, digits[1]))
            value = float(f"{whole}.{digits[2] or ''}{parts['power'] or ''}")
            value = value / 100 if unit == "%" else value
            values[mark] = value if signs in ([], ["+"]) else -value
    return values, unit


class NumberColumn:
    """Cells that should all be numbers or missing.

    Attributes:
        marks: The decimal marks that some cell can only be read with, and such a cell.
        possible_zero: A cell that is taken as missing and could well stand for 0, if there is one.
    """

    def __init__(self, cells: Sequence[str], refuse: Callable[[str, str], ValueError]) -> None:
        """`refuse` makes the error for a cell and what is wrong with it."""
        self._cells, self._refuse = cells, refuse
        self.marks: dict[str, str] = {}
        self.possible_zero = ""
        self._doubtful: list[str] = []  # such as 1.234, which may be 1234
        self._values: dict[str, dict[str, float]] = {".": {}, ",": {}}
        self._plain = self._read_plain()
        if self._plain is None:
            self._read_formatted()

    def values(self, mark: str | None, forced: bool) -> NDArray[np.float64]:
        """NaN where missing. `mark` is the file's, if known; the column's own outranks it."""
        if forced and (wrong := [cell for its, cell in self.marks.items() if its != mark]):
            raise self._refuse(wrong[0], f"is not a number with the decimal mark {mark!r}")
        if len(self.marks) > 1:
            common = max(self._values, key=lambda each: len(self._values[each]))
            raise self._refuse(
                self.marks["," if common == "." else "."],
                f"has another decimal mark than {self.marks[common]!r} in the same column",
            )
        mark = next(iter(self.marks), mark)
        if mark is None and self._doubtful:
            raise self._refuse(
                self._doubtful[0],
                "could have a decimal mark or a thousands separator; give the decimal mark",
            )
        if self._plain is not None and (mark != "," or not self._doubtful):
            return self._plain
        if self._plain is not None:
            self._read_formatted()
        known = self._values[mark or "."]
        if self.marks and not forced:
            self._refuse_typos(known)
        return np.array([known.get(cell, math.nan) for cell in self._cells])

    def _read_plain(self) -> NDArray[np.float64] | None:
        """The quick way, for what programs write."""
        if _NOT_PLAIN.search("".join(self._cells)):
            return None
        try:
            values = np.fromiter((float(cell or "nan") for cell in self._cells), np.float64)
        except ValueError:
            return None
        for cell in self._cells:
            if "." in cell:
                if not _EITHER_WAY.fullmatch(cell):
                    self.marks["."] = cell
                    break
                self._doubtful.append(cell)
        return None if np.isinf(values).any() else values

    def _read_formatted(self) -> None:
        units: dict[str, str] = {}
        self._doubtful = []
        for cell in dict.fromkeys(self._cells):
            if is_missing(cell):
                self.possible_zero = cell if cell.lower() == "none" else self.possible_zero
                continue
            readings, unit = _readings(cell)
            if _INFINITE.fullmatch(cell) or any(map(math.isinf, readings.values())):
                raise self._refuse(cell, "is infinite; write a large number, or leave it empty")
            if not readings:
                raise self._refuse(
                    cell,
                    "is not a number, in a column of numbers; correct it, or train with the column "
                    "as categorical",
                )
            units.setdefault(unit, cell)
            if len(units) > (1 if "%" in units or "" not in units else 2):
                first = next(iter(units.values()))
                raise self._refuse(cell, f"has another unit than {first!r} in the same column")
            for mark, value in readings.items():
                self._values[mark][cell] = value
            if len(readings) == 1:
                self.marks.setdefault(next(iter(readings)), cell)
            elif readings["."] != readings[","]:
                self._doubtful.append(cell)

    def _refuse_typos(self, known: dict[str, float]) -> None:
        """Among 1,5 and 2,25, a 1.234 is more likely typed with the wrong mark than a thousand."""
        (mark,), doubtful = self.marks, set(self._doubtful)
        grouped = [cell for cell in self._doubtful if mark not in cell]
        others = [abs(value) for cell, value in known.items() if cell not in doubtful]
        if grouped and max(others) < 100:
            raise self._refuse(
                grouped[0],
                f"would be thousands, unlike {self.marks[mark]!r}; give the decimal mark",
            )
