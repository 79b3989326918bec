"""Finding the table in a CSV file: its separator, its header, and where its rows end."""

import csv
import itertools
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cysinga.data._numbers import is_missing, is_number, mostly_numbers
from cysinga.data._paths import plain, read_text, spelt_like, warn

_SEPARATORS = "\t;|,"  # the comma comes last, as it may be the decimal mark
_SAMPLED_ROWS = 200
_PACKED_ROWS = 1024
_LONGEST_FOOTER = 10
_SUMMARY = re.compile(
    r"((grand |sub-? ?)?totals?|sum|summe|gesamt|average|avg|mean|median|count)\b.{0,20}", re.I
)
_ALIGNED = re.compile(r"\d\.? {2,}-?\d[^\t]* {2,}-?\d")
# A value between tabs that starts with a quote, and is not quoted as a whole.
_BARE_QUOTE = re.compile(r'(?<![^\t]) *+"(?!(?:[^"\t]|"")*+" *(?:\t|$))[^\t]*')
_SUBTOTAL = re.compile(r"sub-? ?total|grand total", re.I)


class _Row(NamedTuple):
    line: int
    packed: str  # the cells, between NULs. A str for each would take ten times the file's size

    @property
    def cells(self) -> list[str]:
        return self.packed.split("\0")

    @property
    def length(self) -> int:
        return self.packed.count("\0") + 1

    @property
    def filled(self) -> int:
        return self.length - self.cells.count("")

    @property
    def extent(self) -> int:
        """The number of cells, up to the last that is not empty."""
        return self.packed.rstrip("\0").count("\0") + 1


@dataclass(frozen=True)
class Table:
    """The cells of each column, stripped, and the line that each row starts on.

    `numbers` has the values too of columns that are plain numbers, where that came cheaply.
    `empty_lines` are those left out as blank that could be rows with every value missing.
    `types` say what the columns of a DataFrame hold: numbers, text, categories and so on.
    """

    path: Path
    separator: str
    columns: dict[str, Sequence[str]]
    lines: Sequence[int]
    header_line: int | None
    numbers: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    empty_lines: Sequence[int] = ()
    types: dict[str, str] = field(default_factory=dict)
    unit: str = "line"

    def find(self, name: str) -> str | None:
        """The column of that name, or else the only one that has it in other capitals."""
        ours = spelt_like(name, self.columns)
        return ours if ours in self.columns else None

    def at(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def where(self, name: str, cell: str) -> str:
        return f"{self.at(operator.indexOf(self.columns[name], cell))}, column {name!r}"

    def is_all_numbers(self, name: str) -> bool:
        return name in self.numbers and not np.isnan(self.numbers[name]).any()


class _UncutColumn(Sequence[str]):
    """Cells that are cut from their lines only if somebody asks for them."""

    def __init__(self, lines: Sequence[str], separator: str, place: int) -> None:
        self._lines, self._separator, self._place = lines, separator, place

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index]

    @cached_property
    def _cells(self) -> list[str]:
        return [line.split(self._separator, self._place + 1)[self._place] for line in self._lines]


class _PackedColumn(Sequence[str]):
    """Cells that are kept between NULs, `_PACKED_ROWS` of them in each str."""

    def __init__(self, packs: Sequence[str], length: int) -> None:
        self._packs, self._length = packs, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(pack.split("\0") for pack in self._packs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(itertools.islice(self, *index.indices(self._length)))
        pack, place = divmod(range(self._length)[index], _PACKED_ROWS)
        return self._packs[pack].split("\0")[place]


def numbered_name(place: int) -> str:
    return f"column {place + 1}"


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    previous = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


@_cells_of_any_length()
def read_table(
    path: Path,
    encoding: str | None,
    separator: str | None,
    header: int | None,
    expected: Collection[str] = (),
    categories: Collection[str] = (),
) -> Table:
    """`header` is its line, or 0 for none. `expected` are names that it is known to have.

    `categories` are known values, so a last row that starts with one is no footer.
    """
    text = unicodedata.normalize("NFC", read_text(path, encoding)).replace("\ufeff", "")
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        separator, text = separator or hint[1], text[hint.end() - 1 :]
    if not text.strip(_SEPARATORS + " \n"):
        raise ValueError(f"{path}: it is empty")
    lines = text.split("\n")
    del text
    if separator is None:
        separator = _likely_separator(path, lines, expected)
    elif len(separator) != 1 or separator in '"\n':
        raise ValueError(f"the separator must be one character, not {separator!r}")
    reader = _rows(path, lines, separator)
    if not (rows := list(itertools.islice(reader, 2 * _SAMPLED_ROWS + (header or 0)))):
        raise ValueError(f"{path}: it is empty")
    if header in (None, rows[0].line) and _has_row_names(rows[:_SAMPLED_ROWS], lines):
        rows[0] = _Row(rows[0].line, "\0" + rows[0].packed)
    rows, has_header = _from_the_top(path, rows, header, expected)
    top = rows[0]
    width = top.extent if has_header else max(row.extent for row in _of_usual_length(rows))
    names = [top.cells[0].removeprefix("# "), *top.cells[1:width]] if has_header else [""] * width
    titles = distinct_titles(f"{path}, line {top.line}", names)
    header_line = top.line if has_header else None
    below = lines[top.line - 1 + has_header :]
    while below and not below[-1]:
        below.pop()
    columns: dict[str, Sequence[str]] = {}
    if (values := _plain_numbers(below, separator, width)) is not None:
        columns = {title: _UncutColumn(below, separator, n) for n, title in enumerate(titles)}
        starts = range(top.line + has_header, top.line + has_header + len(below))
        numbers = dict(zip(columns, values.T, strict=True))
        return Table(path, separator, columns, starts, header_line, numbers)
    rows.extend(reader)
    body = [row for row in rows[1:] if row.packed != top.packed] if has_header else rows
    body = _without_notes(path, body, width, categories)
    if not body:
        raise ValueError(f"{path}: there are no rows below its header, on line {top.line}")
    for row in body:
        if row.length < width or row.extent > width:
            raise ValueError(
                f"{path}, line {row.line}: it has {row.length} values, and "
                f"{'the header on ' if has_header else ''}line {top.line} has {width}"
                + (f"; put quotes round a value with a {separator!r}" if row.extent > width else "")
            )
    blocks = (body[start : start + _PACKED_ROWS] for start in range(0, len(body), _PACKED_ROWS))
    packed = [[*map("\0".join, zip(*(row.cells for row in it), strict=False))] for it in blocks]
    for name, title, *packs in zip(names, titles, *packed, strict=False):
        cells = _PackedColumn(packs, len(body))
        if name or any(cells):
            columns[title] = cells
    # A blank line is how a missing value is written only if there is no other column.
    blank = f'{separator}" '
    empty = [
        line
        for line, written in enumerate(below, top.line + has_header)
        if not written.strip(blank) and (written.strip() or width == 1)
    ]
    found = [row.line for row in body]
    return Table(path, separator, columns, found, header_line, empty_lines=_between(empty, body))


def _has_row_names(sample: Sequence[_Row], lines: Sequence[str]) -> bool:
    """R's write.table puts them first, in quotes, and gives them no place in the header."""
    header, *body = sample
    return (
        all(lines[row.line - 1].startswith('"') for row in sample)
        and {row.length for row in body} == {header.length + 1}
        and len({row.cells[0] for row in body if row.extent == row.length}) == len(body)
        and header.length > 1
    )


def distinct_titles(where: str, names: Sequence[str]) -> list[str]:
    """A name that comes again gets ".1", ".2" and so on, as in pandas."""
    wanted = [name or numbered_name(place) for place, name in enumerate(names)]
    taken, seen = set(wanted), Counter[str]()
    titles = []
    for name in wanted:
        title = name
        while seen[name] and title in taken:
            title = f"{name}.{seen[name]}"
            seen[name] += title in taken
        seen[name] += 1
        taken.add(title)
        titles.append(title)
    for name, title in [it for it in zip(wanted, titles, strict=True) if it[0] != it[1]][:1]:
        warn(f"{where}: two columns are named {name!r}, so the second is called {title!r}")
    return titles


def _between(lines: Sequence[int], rows: Sequence[_Row]) -> list[int]:
    """Those of the lines that are not inside a quoted value."""
    inside = {
        row.line + offset
        for row in (rows if lines else ())
        for offset in range(row.packed.count("\n") + 1)
    }
    return [line for line in lines if line not in inside]


def _plain_numbers(lines: list[str], separator: str, width: int) -> NDArray[np.float64] | None:
    """NumPy's reading of a long table of what programs write, which is many times quicker."""
    if len(lines) < _SAMPLED_ROWS or separator != ",":  # with another, 1.234 may be a thousand
        return None
    others = set().union(*(line.encode().translate(None, b"0123456789,-") for line in lines))
    if not all(lines) or not others <= set(b".+eE"):
        return None
    try:  # integers take a third of the time
        found = np.loadtxt(lines, float if others else np.int64, delimiter=separator, ndmin=2)
    except ValueError:
        return None
    values = found.astype(np.float64, copy=False)
    return values if values.shape[1] == width and np.isfinite(values).all() else None


def _rows(path: Path, lines: Sequence[str], separator: str) -> Iterator[_Row]:
    """The rows that are not blank."""
    source: Iterator[str] = iter(lines)
    if separator == " ":  # savetxt writes a "# " before its header
        first = [re.sub("^# ", "", line) for line in itertools.islice(source, 1)]
        source = (line.replace("\t", " ").strip(" ") for line in itertools.chain(first, source))
    elif separator == "\t" and _has_a_row_on_each_line(lines):
        source = (_BARE_QUOTE.sub(_quoted, line) if '"' in line else line for line in source)
    # The last line shows whether a quote is still open at the end.
    ended = (f"{line}\n" for line in itertools.chain(source, ("", "\1")))
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == ["\1"]:
                return
            written = lines[line - 1 : reader.line_num]
            if reader.line_num > line and _swallows_rows(cells, written, separator):
                raise ValueError(f"{path}, line {line}: a quote opens on it, and is not closed")
            if any(cells := list(map(str.strip, cells))):
                yield _Row(line, "\0".join(cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}") from None


def _has_a_row_on_each_line(lines: Sequence[str]) -> bool:
    """Then no quote hides a tab or a line break. Most programs write TSV with no quoting at all."""
    counts = (line.count("\t") for line in lines if line.strip())
    first = next(counts, 0)
    return first > 0 and all(count == first for count in counts)


def _quoted(value: re.Match[str]) -> str:
    return '"' + value[0].replace('"', '""') + '"'


def _swallows_rows(cells: list[str], written: Sequence[str], separator: str) -> bool:
    """Whether a row that is written on several lines has other rows in one of its values."""
    try:
        next(csv.reader(written, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two stray quotes may happen to pair up. Prose differs in having a space after its commas.
    tight = re.compile(rf"{re.escape(separator)}(?! )")
    return len(cells) > 1 and all(len(tight.findall(line)) == len(cells) - 1 for line in written)


def _of_usual_length(rows: Sequence[_Row]) -> list[_Row]:
    sample = rows[:_SAMPLED_ROWS]
    counts = Counter(row.length for row in sample)
    # Titles and footers may outnumber the rows of a tiny table, so single cells count for less.
    usual = max(counts, key=lambda length: counts[length] * (4 if length > 1 else 1))
    return [row for row in sample if row.length == usual]


def _likely_separator(path: Path, lines: Sequence[str], expected: Collection[str]) -> str:
    """The one that cuts the most rows into the same number of values."""

    def score(separator: str) -> tuple[int, int]:
        sample: list[_Row] = []
        with suppress(ValueError):  # it is raised again if this is the separator
            sample.extend(itertools.islice(_rows(path, lines, separator), _SAMPLED_ROWS))
        if not sample:
            return 0, 0
        usual = _of_usual_length(sample)
        named = max(sample, key=lambda row: _matches(row, expected))
        names, length = _matches(named, expected), usual[0].length
        alone = names and named.length == 1
        return names, len(usual) if length > 1 and not alone else 0

    scores = {separator: score(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # Numbers that are lined up by spaces may still have a tab before a last column of names.
    is_aligned = all(map(_ALIGNED.search, filter(None, lines[1:_SAMPLED_ROWS])))
    if best == "\t" and is_aligned and score(" ") >= scores[best]:
        return " "
    return best if any(scores[best]) or not any(score(" ")) else " "


def _matches(row: _Row, expected: Collection[str]) -> int:
    return len({*map(plain, set(row.cells))} & {*map(plain, expected)}) if expected else 0


def _from_the_top(
    path: Path, rows: list[_Row], header: int | None, expected: Collection[str]
) -> tuple[list[_Row], bool]:
    """The rows below any title, and whether the first is a header."""
    if header == 0:
        wide = _of_usual_length(rows)[0].length > 1

        def is_title(row: _Row) -> bool:
            return wide and row.length == 1 and not is_number(row.cells[0])

        return list(itertools.dropwhile(is_title, rows)), False
    if header is not None:
        rows = [row for row in rows if row.line >= header]
        if not rows or rows[0].line != header:
            raise ValueError(f"{path}, line {header}: there is no header on it")
        return rows, True
    first = _first_row(path, rows[:_SAMPLED_ROWS], expected)
    if _is_header(path, rows[first:], expected):
        return rows[first:], True
    if first:
        above, row = rows[first - 1 : first + 1]
        raise ValueError(
            f"{path}, line {row.line}: it has {row.filled} values, and line {above.line} above it "
            f"has {above.filled}; correct the header, or give its line as 0 if there is none"
        )
    return rows, False


def _first_row(path: Path, sample: Sequence[_Row], expected: Collection[str]) -> int:
    """The place of the first row that spans the table. What is above must look like a title."""
    if len(expected) > 1 and (named := max(_matches(row, expected) for row in sample)) > 1:
        return next(n for n, row in enumerate(sample) if _matches(row, expected) == named)
    usual = _of_usual_length(sample)
    full, length = max(row.filled for row in usual), usual[0].length

    def spans(row: _Row) -> bool:
        # A first row of data may have gaps, and a column of row numbers often has no name.
        most = row.length == length and row.filled > max(2, full // 2)
        unnamed_first = not row.cells[0] and row.filled == full - 1 > 1
        return (row.filled >= full or most or unnamed_first) and row.extent <= length

    spanning = [n for n, row in enumerate(sample) if spans(row)]
    place = spanning[0]
    if not _matches(sample[place], expected) and _has_second_header(sample, spanning):
        # A title may happen to have as many commas as the table.
        title, row = (sample[n] for n in spanning[:2])
        if row.line - title.line > spanning[1] - place or _matches(row, expected):
            return spanning[1]
        raise ValueError(
            f"{path}, line {row.line}: it looks like a header, and so does line {title.line}; give "
            "the line of the header, or if this one holds units, delete it"
        )
    row = sample[place]
    for index, above in enumerate(sample[:place]):
        set_apart = row.line - above.line > place - index
        if above.filled > max(2, full // 2) and not set_apart and above.cells[0][:1] != "#":
            raise ValueError(
                f"{path}, line {above.line}: it has {above.length} values, and line {row.line} "
                f"has {row.length}; if it is a title, give the line of the header"
            )
    return place


def _has_second_header(sample: Sequence[_Row], spanning: Sequence[int]) -> bool:
    """Whether each value of the second of these rows is out of place in its column."""
    rows = [sample[n].cells for n in spanning[1:]]
    misplaced = 0
    for name, *cells in zip(*rows, strict=False) if len(rows) > 3 else ():
        if name and (is_number(name) or name in cells or not any(cells)):
            return False
        if not is_missing(name) and (mostly_numbers(cells) or len(set(cells)) <= len(cells) // 4):
            misplaced += 1
    return misplaced > 1


def _is_header(path: Path, rows: Sequence[_Row], expected: Collection[str]) -> bool:
    top = rows[0]
    below = [
        r.cells for r in rows[1:_SAMPLED_ROWS] if r.packed != top.packed and r.length >= top.extent
    ]
    if _matches(top, expected):
        return True
    if not below:
        return not any(map(is_number, top.cells))
    over_numbers, recurring = [], []
    for name, *cells in zip(top.cells, *below, strict=False):
        if not is_missing(name) and not all(map(is_missing, cells)):
            if not mostly_numbers(cells):
                recurring.append(name in cells)
            elif is_number(name):
                over_numbers.append(name)
            else:
                return True
    if not over_numbers:
        return 2 * sum(recurring) <= len(recurring)
    first, count = over_numbers[0], len(over_numbers)
    # Numbers that count up from 0, as pandas names columns, or from a year.
    may_count = count > 1 and first.isdecimal() and (first == "0" or len(first) == 4)
    if may_count and over_numbers == [str(int(first) + n) for n in range(count)]:
        if not any(recurring) and (recurring or count > 3):
            return True
    elif any(recurring) or not recurring:
        return False
    raise ValueError(
        f"{path}, line {top.line}: it could be the header or a row of data; give the line of the "
        "header, or 0 if there is none"
    )


def _without_notes(
    path: Path, body: list[_Row], width: int, categories: Collection[str]
) -> list[_Row]:
    """Without comments, subtotals and footers."""

    def is_aside(row: _Row) -> bool:
        is_comment = row.packed[0] == "#" and row.extent != width != row.length
        return is_comment or bool(_SUBTOTAL.match(row.packed))

    notes = [row for row in body if is_aside(row)]
    body = [row for row in body if not is_aside(row)] if notes else body
    tail = range(max(len(body) - _LONGEST_FOOTER, 1), len(body))
    gap = min((n for n in tail if body[n].line > body[n - 1].line + 1), default=len(body))
    stop = len(body)
    while stop - 1 in tail and _is_footer(body, stop - 1, width, set_apart=stop > gap):
        last = body[stop - 1].cells
        if len(last) >= width and next(filter(None, last)) in categories:
            break
        stop -= 1
    if notes := sorted(notes + body[stop:]):
        shown = next(filter(None, notes[0].cells))
        warn(
            f"{path}, line {notes[0].line}: left out {shown!r}, as a note or a total"
            + (f", and {len(notes) - 1} more such lines" if len(notes) > 1 else "")
        )
    return body[:stop]


def _is_footer(body: Sequence[_Row], place: int, width: int, set_apart: bool) -> bool:
    row = body[place]
    column, label = next((n, cell) for n, cell in enumerate(row.cells) if cell)
    before = itertools.islice(body, place)
    above = (other.cells[column : column + 1] for other in before if label in other.packed)
    if is_number(label) or is_missing(label) or [label] in above:
        return False
    if _SUMMARY.fullmatch(label):
        return all(is_number(cell) or is_missing(cell) for cell in row.cells[column + 1 :])
    is_captioned = bool(re.search(r"(?<!\d):|:(?!\d)", label))  # "Source: a survey", not 12:30
    if row.filled == 1:
        # With all of its separators, it may be a row of data in which the rest is missing.
        sample = [
            cell for other in body[:place][:_SAMPLED_ROWS] for cell in other.cells[column:][:1]
        ]
        is_data = row.length >= width and not (set_apart or is_captioned or mostly_numbers(sample))
        return width > 1 and not is_data
    unlike = row.length < width or row.extent > width or row.filled <= 2 < width
    return unlike and (set_apart or is_captioned)
