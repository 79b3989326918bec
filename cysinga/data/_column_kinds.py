"""What each column of a table holds, and its values as numbers."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data._categories import (
    category,
    codes_among,
    codes_of,
    respelt,
    warn_of_numeric_text,
)
from cysinga.data._dates import date_format, days_of
from cysinga.data._encodings import TEXT, Columns
from cysinga.data._numbers import NumberColumn, is_missing, is_number, is_plain, mostly_numbers
from cysinga.data._paths import listed, warn
from cysinga.data._table_file import Table, numbered_name

# For each column: a list of its categories, or else its entry in `Columns.formats`.
Kinds = Mapping[str, list[str] | str | None]

IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(u?u?id|index|idx|no\.?|nr\.?)|#|row[ _.]?(id|num|number|names)?|unnamed: 0"
    r"|column 1)|.*[a-z]I[Dd]"
)
_POSTCODE = re.compile(r"(?i)(.*[ _.-])?(zip([ _-]?code)?|post(al)?[ _-]?code|plz)")
_WORD = re.compile(r"[\u0e00-\u0e7f]{4}|[\u2e80-\u9fff]{2}|[^\W\d]{2,}")
_SAMPLED = 300
_WORDS_OF_PROSE = 6  # more than in a name or an address


class FreeTextError(ValueError):
    """The samples are texts, which take a model that has a tokenizer."""


def kinds_of(columns: Columns) -> Kinds:
    each = zip(columns.names, columns.categories, columns.formats, strict=True)
    return {name: form if known is None else list(known) for name, known, form in each}


def require(table: Table, names: Collection[str]) -> list[str]:
    """The table's own spelling of the names."""
    found = {name: table.find(name) for name in ([names] if isinstance(names, str) else names)}
    taken = Counter(found.values())  # as when 'a' would stand in for 'A' too
    if absent := [
        name for name, ours in found.items() if not ours or (ours != name and taken[ours] > 1)
    ]:
        place = f", line {table.header_line}" if table.header_line else ""
        raise ValueError(
            f"{table.path}{place}: there is no column {listed(absent)}; "
            f"it has {listed(table.columns)}"
        )
    return list(filter(None, found.values()))


def _mostly_unique(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return len(set(present)) > max(10, len(present) // 2)


def words_per_cell(cells: Sequence[str]) -> float:
    """Addresses on the web have none, nor do dates. Some scripts put no spaces between theirs."""
    some = cells[:: len(cells) // _SAMPLED + 1]
    worded = (cell for cell in some if 4 * sum(map(str.isdigit, cell)) < len(cell))
    return sum(len(_WORD.findall(re.sub(r"\S*/\S*", "", cell))) for cell in worded) / len(some)


def is_free_text(cells: Sequence[str], words: int = 3) -> bool:
    """Whether they often differ, and have this many words."""
    some = cells[:: len(cells) // _SAMPLED + 1]
    return len(set(some)) > len(some) // 4 and words_per_cell(cells) >= words


def has_numeric_target(table: Table, target: str, task: str | None) -> bool:
    cells = table.columns[target]
    distinct = set(filter(category, cells))
    if task == "classification" or len(distinct) <= min(20, len(cells) // 2):
        # As numbers, these would lose their spelling or be merged: 007, 1.10 beside 1.1, long ids.
        fractions = [
            cell.rstrip("0") for cell in distinct if re.fullmatch(r"\d+\.0*[1-9]\d*", cell)
        ]
        if task and len(set(fractions)) < len(fractions):
            return False
        if any(re.fullmatch(r"0\d+|\d{16,}", cell) for cell in distinct):
            return False
    if task == "classification":  # classes such as 1, 2 and "other" are text
        return all(map(is_number, distinct))
    if mostly_numbers(cells):
        return True
    if _mostly_unique(cells):
        raise (FreeTextError if is_free_text(cells, 2) else ValueError)(
            f"{table.where(target, cells[0])}: the target is text such as {cells[0]!r}, and "
            "different in most rows; choose another target, or give the task as classification"
        )
    warn_of_numeric_text(table, target, sorted(distinct))
    return False


def inputs_of(
    table: Table, target: str | None, categorical: Collection[str], ignore: Collection[str]
) -> Kinds:
    categories: dict[str, list[str] | str | None] = {}
    categorical = {*categorical, *(name for name, it in table.types.items() if it == "categories")}
    for name in table.columns:
        if name == target or name in ignore:
            continue
        numeric = name not in categorical and _holds_numbers(table, name)
        if not numeric and name not in categorical and (form := date_format(table, name)):
            categories[name] = form
        elif name not in categorical and (reason := _why_useless(table, name, numeric)):
            is_prose = is_free_text(table.columns[name], _WORDS_OF_PROSE)
            advice = "; to learn from it, start from a pretrained model of text" * is_prose
            warn(f"{table.path}: left out the column {name!r}, {reason}{advice}")
        elif numeric:
            categories[name] = TEXT if table.types.get(name) == "text" else None
        else:
            categories[name] = known = sorted(set(respelt(table, name).values()))
            if name not in categorical and not _POSTCODE.fullmatch(name):
                warn_of_numeric_text(table, name, known)
    if not categories:
        has_text = any(is_free_text(it, 2) for name, it in table.columns.items() if name != target)
        raise (FreeTextError if has_text else ValueError)(
            f"{table.path}: {f'besides the target {target!r} ' if target else ''}it has no column "
            "to learn from"
            + f", with {table.separator!r} as the separator"
            * (table.unit == "line")
        )
    return categories


def _holds_numbers(table: Table, name: str) -> bool:
    """Text among numbers is a fault for `NumberColumn` to report, unless there is system in it."""
    cells = table.columns[name]
    if _POSTCODE.fullmatch(name):
        return False
    if table.is_all_numbers(name):
        return True
    if not mostly_numbers(cells):
        return False
    counts = Counter(cells[:: len(cells) // 2000 + 1])
    if sum(not is_missing(cell) for cell in counts) < 2 and _is_ticked(cells):
        return False
    text = {cell: n for cell, n in counts.items() if not (is_number(cell) or is_missing(cell))}
    codes = [cell for cell in text if re.match(r"[^\W\d]", cell)]  # "A/5 21171" beside "113803"
    if len(codes) > 10 and 10 * len(codes) > len(counts) and _mostly_unique(cells):
        return False
    grades = [cell for cell, n in text.items() if n > 2 and re.search(r"\d", cell)]  # 1, 2 and "3+"
    if text and len(grades) == len(text) and len(counts) <= 10:
        warn(f"{table.where(name, grades[0])}: taken as categories, because of {grades[0]!r}")
        return False
    return True


def _is_ticked(cells: Sequence[str]) -> bool:
    """Whether it has just one number, and gaps. The median would make every row the same."""
    counts = Counter(cells)
    numbers = [cell for cell in counts if not is_missing(cell)]
    return len(numbers) == 1 and 1 < counts[numbers[0]] < len(cells)


def _why_useless(table: Table, name: str, numeric: bool) -> str | None:
    cells = table.columns[name]
    if numeric and table.is_all_numbers(name):
        values = table.numbers[name][:_SAMPLED]
        if len(np.unique(values)) < len(values) or (values % 1).any():
            return None
    if all(map(is_missing, cells)):
        return "which is empty"
    if not numeric and _mostly_unique(cells):
        return f"whose text, such as {next(filter(category, cells))!r}, is different in most rows"
    if len(cells) < 3 or any(len(set(some)) < len(some) for some in (cells[:_SAMPLED], cells)):
        return None
    whole = [int(m[1]) for cell in cells if (m := re.fullmatch(r"(\d{1,30})([.,]0+)?", cell))]
    if numeric and len(whole) < len(cells):
        return None
    counts_rows = numeric and max(whole) - min(whole) == len(cells) - 1
    is_nameless = table.header_line is None and name == numbered_name(0)
    is_measure = numeric and re.fullmatch(r"(?i)(?!row).+index", name)  # "price index"
    may_be_data = is_nameless or (is_measure and whole != sorted(whole))
    if IDENTIFIER.fullmatch(name) and (counts_rows or not may_be_data):
        return "which identifies the rows"
    if counts_rows and len(cells) >= 20:
        warn(f"{table.path}: the column {name!r} numbers the rows; unless that matters, ignore it")
    return None


def encoded(table: Table, categories: Kinds, decimal: str | None) -> NDArray[np.float64]:
    """As `Columns` takes them."""
    wanted = dict(zip(require(table, categories), categories.values(), strict=True))
    for name, kind in wanted.items():
        _require_same_type(table, name, kind)
    numbers = dict(table.numbers) if table.types or decimal != "," else {}
    written = [
        name for name, kind in wanted.items() if kind in (None, TEXT) and name not in numbers
    ]
    numbers |= _numbers(table, written, decimal)

    def values(name: str, kind: list[str] | str | None) -> NDArray[Any]:
        if isinstance(kind, list):
            return codes_of(table, name, kind)
        if kind is not None and kind != TEXT:
            return days_of(table, name, kind)
        for row in np.flatnonzero(np.isinf(numbers[name]))[:1]:
            raise ValueError(
                f"{table.at(row)}, column {name!r}: it is infinite; give a large number, or leave "
                "it out"
            )
        return numbers[name]

    columns = [values(name, kind) for name, kind in wanted.items()]
    rows = np.empty((len(table.lines), len(columns)))
    for start in range(0, len(rows), 1024):  # a block at a time, as wide rows outrun the cache
        rows[start : start + 1024] = np.array([each[start : start + 1024] for each in columns]).T
    return rows


def _require_same_type(table: Table, name: str, kind: list[str] | str | None) -> None:
    found = table.types.get(name)
    if isinstance(kind, list):
        # A new number or date among such categories is just one that training has not seen.
        is_alike = (
            any(map(is_number, kind))
            if found == "numbers"
            else found == "dates" and kind[-1][:1].isdigit()
        )
        is_retyped = found in ("numbers", "dates", "booleans") and not is_alike
        codes = codes_among(table.columns[name], kind) if is_retyped else {}
        trained, has_changed = (
            "categories",
            is_retyped and all(code < 0 for cell, code in codes.items() if cell),
        )
    elif kind in (None, TEXT):
        is_retyped = found == "text" and kind is None and is_plain(table.columns[name])
        trained, has_changed = "numbers", is_retyped or found == "dates"
    else:
        trained, has_changed = "dates", found == "numbers"
    if has_changed:
        raise ValueError(
            f"{table.path}: the column {name!r} holds {found}, and in training it held {trained}"
        )


def _numbers(table: Table, names: Sequence[str], decimal: str | None) -> dict[str, NDArray[Any]]:
    def refuse(name: str, cell: str, fault: str) -> ValueError:
        return ValueError(f"{table.where(name, cell)}: {cell!r} {fault}")

    columns = {n: NumberColumn(table.columns[n], functools.partial(refuse, n)) for n in names}
    marks = {mark for column in columns.values() for mark in column.marks}
    has_commas = any("," in "".join(table.columns[name]) for name in names)
    if not marks and not has_commas and table.separator != ";":
        marks = {"."}
    for name, column in columns.items():
        if word := column.possible_zero:
            warn(f"{table.where(name, word)}: {word!r} is taken as missing; if it means 0, write 0")
    mark = decimal or (marks.pop() if len(marks) == 1 else None)
    return {name: column.values(mark, decimal is not None) for name, column in columns.items()}
