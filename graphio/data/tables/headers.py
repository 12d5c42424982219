"""Tells a table's titles and header from its data, by its first rows, cleaned."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.tables.cells import clean, decimal_marks, is_missing, is_number, number_of
from tfl.graphio.syntax.data_source import Source

Cells = Sequence[str]
_MOST_TITLES = 12
_ROWS_COMPARED = 12  # Enough that chance rarely makes the first row unlike them all.


class Start(NamedTuple):
    row: int  # The first after any titles.
    is_header: bool
    is_doubtful: bool = False


def name_key(name: str) -> str:
    """What two spellings of one column's name share. numpy writes `# ` before a header."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", clean(name)).removeprefix("# ").casefold())


def holds_names(cells: Cells, names: Sequence[str]) -> bool:
    return 0 < len(set(names)) <= len(cells) and set(map(name_key, names)) <= set(map(name_key, cells))


def find_start(sample: Sequence[Cells], source: Source) -> Start:
    later, names = sample[len(sample) // 2 :], source.names
    width = max(map(_filled, later))
    candidates = sample[:1] if source.tidy is False else sample
    named = next((i for i, row in enumerate(candidates) if _filled(row) >= width - 1 and holds_names(row, names)), None)
    if named is not None and source.header is not False:
        return Start(named, True)
    numeric = [column for column in range(len(sample[-1])) if is_numeric(later, column)]

    def heads(row: Cells) -> bool:
        return _filled(row) + (not row[0]) >= width and any(map(_is_text, _at(row, numeric)))

    def is_title(position: int) -> bool:
        row = sample[position]
        if not row[0] and heads(row) and not heads(sample[position + 1]):  # As pandas writes one column.
            return False
        if source.header and len(row) == width == 2 and not row[0] and sample[position + 1][0].isdecimal():
            return False  # The same for a column of text, which only the caller can tell from its header.
        if _filled(row) < width and (row[0].startswith("# ") or (_filled(row) == 1 and not any(map(is_number, row)))):
            return True
        before_header = not is_number(row[0]) and any(map(heads, sample[position + 1 : position + _MOST_TITLES]))
        return before_header and (width == 1 or (_filled(row) < width and not heads(row)))

    last = len(candidates) - 1
    first = next((position for position in range(last) if not is_title(position)), last)
    row, below = sample[first], sample[first + 1 :]
    if source.header is not None or names:
        return Start(first, source.header is not False)
    if below and any(kind_of(cell) and not kind_of(above) for above, cell in zip(row, below[0], strict=False)):
        return Start(first, True)  # It stands above the names of files.
    numbered = [column for column in numeric if column < len(row) and is_number(row[column])]
    if not heads(row):
        return Start(first, False, _are_labels(row, below, numbered) if numeric else not _has_classes(row, below))
    # Beside a name, one or two numbers say too little to pass for labels.
    has_data = bool(numbered) and (len(numbered) < 3 or not _are_labels(row, below, numbered))
    return Start(first, True, has_data or _has_classes(row, [other for other in below if other != row]))


def _filled(row: Cells) -> int:
    return sum(map(bool, row))


def _at(row: Cells, columns: Sequence[int]) -> list[str]:
    return [row[column] for column in columns if column < len(row)]


def _is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def is_numeric(rows: Sequence[Cells], column: int) -> bool:
    cells = [row[column] for row in rows if column < len(row) and not is_missing(row[column])]
    return 2 * sum(map(is_number, cells)) > len(cells)


def _numbers(row: Cells, columns: Sequence[int]) -> list[float]:
    return [number_of(cell, marks[0]) for cell in _at(row, columns) if (marks := decimal_marks(cell))]


def _are_labels(row: Cells, below: Sequence[Cells], columns: Sequence[int]) -> bool:
    """Whether a row's numbers are unlike those below it, as column numbers, years and wavelengths are."""
    numbers, others = _numbers(row, columns), [_numbers(other, columns) for other in below[:_ROWS_COMPARED]]
    if not numbers or not others or len(set(numbers)) < len(numbers):
        return False
    step = _step(numbers)
    is_run = step > 0 and (len(numbers) > 2 or step == 1) and any(_step(other) != step for other in others)
    are_whole = [all(isinstance(number, int) for number in line) for line in (numbers, *others)]
    return is_run or (are_whole[0] and not any(are_whole[1:])) or numbers == [0, 1]


def _step(numbers: Sequence[float]) -> float:
    """How far apart they are if they are evenly spaced, and else 0."""
    steps = {round(later - earlier, 6) for earlier, later in itertools.pairwise(numbers)}
    return steps.pop() if len(steps) == 1 else 0


def _has_classes(row: Cells, below: Sequence[Cells]) -> bool:
    """Whether one of a row's words comes again in its column."""
    words = [(column, cell) for column, cell in enumerate(row) if _is_text(cell)]
    return any(_at(other, [column]) == [word] for other in below for column, word in words)
