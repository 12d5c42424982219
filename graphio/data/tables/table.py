"""Finds the header and the data among the rows of a CSV or TSV file, and says what it leaves out or assumes."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tables.cells import clean, decimal_marks, is_number, number_of
from tfl.graphio.data.tables.grid import Grid, Row, Texts
from tfl.graphio.data.tables.headers import Start, find_start, is_numeric, name_key
from tfl.graphio.data.tables.text_grid import TextGrid
from tfl.graphio.diagnostics import Location, TflError, announce, counted, did_you_mean, listed
from tfl.graphio.syntax.data_source import Source

_SUMMARY = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_HEADER_HELP = "say header: true or header: false in the source"
COLUMNS_HELP = "name the columns to read, with columns: [...] in the source"
_TIDY_HELP = "say tidy: true in the source to leave such rows out, or tidy: false to read every row"
_QUOTES_HELP = "say quotes: false in the source if quotes are ordinary text, or quotes: true if they enclose cells"
_MOST_ROWS_NAMED = 3


@dataclass
class Table:
    grid: Grid
    source: Source
    header: list[str] | None
    kept: NDArray[np.bool_]  # Which of the grid's rows are data.
    sample: list[list[str]]  # The first of those, cleaned, and all equally wide.
    proofs: dict[bool, dict[str, str]] = field(default_factory=dict)  # conventions.py looks for them only once.

    @property
    def width(self) -> int:
        return len(self.sample[0])

    @functools.cached_property
    def indices(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.kept)

    def data_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Those of the grid's rows that are data, without a copy where that can be."""
        first, last = self.indices[[0, -1]]
        return values[first : last + 1] if last + 1 - first == len(self.indices) else values[self.kept]

    def texts(self, columns: Sequence[int]) -> Texts:
        distinct, codes = self.grid.texts(columns)
        return Texts(distinct, self.data_rows(codes))

    def numeric_names(self) -> list[str]:
        return [self.column_name(column) for column in range(self.width) if is_numeric(self.sample, column)]

    def own_spellings(self) -> dict[str, list[str]]:
        found = self.grid.spellings(self.width, int(self.kept.argmax()))
        return {self.column_name(column): list(map(clean, cells)) for column, cells in enumerate(found)}

    @functools.cached_property
    def _spellings(self) -> Mapping[str, list[str]]:
        return self.grid.whole.spellings if self.grid.whole else self.own_spellings()

    def spellings(self, column: int) -> list[str]:
        """Cells from anywhere in the file that show how the column's numbers and dates are written."""
        return self._spellings.get(self.column_name(column), [])

    def described(self, column: int) -> str:
        return f"column {self.column_name(column)} of {self.grid.name}"

    def place(self, row: int) -> Location:
        """`row` counts the rows of data."""
        return self.grid.place(self.grid.line_of(int(self.indices[row])))

    def column_name(self, column: int) -> str:
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def select(self, wanted: Sequence[str | int]) -> list[int]:
        """Columns by name, or by number from 0."""
        named = [self._called(str(name)) for name in wanted]
        numbers = [i for i, name in enumerate(wanted) if isinstance(name, int) and name < self.width]
        if any(named[i] is None for i in numbers):  # If one number is a position, all are.
            named = [None if i in numbers else found for i, found in enumerate(named)]
        elif moved := [wanted[i] for i in numbers if named[i] != wanted[i]]:
            message = f"column {moved[0]} of {self.grid.name} is taken to be the one so named, not the one so numbered"
            announce(message, f"put names in quotes, as in columns: ['{moved[0]}']")
        return [
            self._numbered(str(name)) if found is None else found for name, found in zip(wanted, named, strict=True)
        ]

    def _called(self, name: str) -> int | None:
        found = self._names.get(name) or self._name_keys.get(name_key(name), [])
        if len(found) > 1:
            raise TflError(f"{self.grid.name} has {len(found)} columns called {name}", help="rename one", code="data")
        return found[0] if found else None

    @functools.cached_property
    def _names(self) -> dict[str, list[int]]:
        return _positions(self.header or [])

    @functools.cached_property
    def _name_keys(self) -> dict[str, list[int]]:
        return _positions([name_key(name) for name in self.header or []])

    def _numbered(self, name: str) -> int:
        if is_column_number(name, self.width):
            return int(name)
        help = "it has no header, so give column numbers, from 0"
        if self.header:
            help = did_you_mean(name, self.header) or f"it has {listed(self.header)}"
        help += "; for a gap, give it as null" * (self.grid.has_header is True and not self.grid.separator)
        raise TflError(f"{self.grid.name} has no column called {name}", help=help, code="data")

    def all_columns(self) -> list[int]:
        """Apart from those that have neither a name nor a value, and the row numbers that pandas and R write."""
        rows = [self.header or self.sample[0], *self.sample]
        empty = [column for column in range(self.width) if not any(row[column] for row in rows)]
        if empty:
            distinct, codes = self.texts(empty)
            is_filled = np.array([bool(clean(text)) for text in distinct])[codes].any(axis=0)
            empty = [column for column, filled in zip(empty, is_filled, strict=True) if not filled]
        if empty:
            numbers = listed(column + 1 for column in empty)
            announce(f"left out of {self.grid.name}, as empty: column {numbers}", COLUMNS_HELP)
        columns = sorted(set(range(self.width)) - set(empty))
        if len(columns) > 1 and self._numbers_the_rows(columns[0]):
            announce(f"left out of {self.grid.name}, as row numbers: column {columns.pop(0) + 1}", COLUMNS_HELP)
        return columns

    def _numbers_the_rows(self, column: int) -> bool:
        if not self.header or self.header[column] not in ("", "Unnamed: 0"):
            return False
        if not all(row[column].isdecimal() for row in self.sample):
            return False
        numbers = np.sort(self.data_rows(self.grid.plain_numbers([column], "."))[:, 0])
        return bool((numbers % 1 == 0).all() and np.diff(numbers).all())


def _positions(names: Sequence[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        found.setdefault(name, []).append(position)
    return found


def is_column_number(name: str, width: int) -> bool:
    return name.isdecimal() and len(name) < 10 and int(name) < width


def read_table(grid: Grid, source: Source) -> Table:
    source = grid.settle(source)
    if isinstance(grid, TextGrid):
        _report_quotes(grid, source)
    sample = [row.cleaned() for row in grid.first_rows()]
    if not sample:
        raise TflError(f"{grid.name} is empty", help="export or save it again", code="data")
    is_known = grid.has_header is not None
    start = Start(0, bool(grid.has_header)) if is_known else find_start([row.cells for row in sample], source)
    first = sample[start.row]
    header = first if start.is_header else None
    kept = _data_rows(grid, source, first, header)
    if not kept.any() and grid.whole:  # A long table's last part may hold only its total.
        return Table(grid, source, first.cells if header else None, kept, [first.cells])
    if not kept.any():
        help = "if that row is data, say header: false"
        raise TflError(f"{grid.name} has a header and no rows", help=help, code="data")
    width = _even_width(grid, kept, header)
    rows = [row for row in sample if kept[row.position]] or [grid.rows([int(kept.argmax())])[0].cleaned()]
    names, *cells = [(row.cells + [""] * width)[:width] for row in (first, *rows)]
    table = Table(grid, source, names if header else None, kept, cells)
    if start.is_doubtful:
        _report_header(table, first)
    return table


def _report_quotes(grid: TextGrid, source: Source) -> None:
    if grid.stray_quote:
        message = f"row {grid.stray_quote} of {grid.name} has a quote out of place, so no quote hides a separator"
        announce(message, _QUOTES_HELP)
    elif source.quotes is None and (swallowed := grid.swallowed_rows()).any():
        message = f"quotes join several lines of {grid.name} that look like rows: {_row_list(grid, swallowed)}"
        announce(message, _QUOTES_HELP)


def _report_header(table: Table, first: Row) -> None:
    line = table.grid.line_of(first.position)
    if not table.header and not table.source.columns and _may_be_class_header(table.sample):
        raise TflError("this row could be a header or data", table.grid.place(line), _HEADER_HELP, "data")
    taken, other = ("the header", "data") if table.header else ("data", "a header")
    announce(f"row {line} of {table.grid.name} is read as {taken}, though it could be {other}", _HEADER_HELP)


def _may_be_class_header(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is all words, while other rows do repeat theirs or there are none."""
    first, *others = rows
    if any(map(is_number, first)):
        return False
    return all(len(set(column)) < len(others) for column in zip(*others, strict=True)) if others else len(first) > 1


def _row_list(grid: Grid, rows: NDArray[np.bool_]) -> str:
    found = np.flatnonzero(rows)
    lines: list[object] = [grid.line_of(int(row)) for row in found[:_MOST_ROWS_NAMED]]
    more = [f"{len(found) - len(lines):,} more"] if len(found) > len(lines) else []
    return f"row{'s' * (len(found) > 1)} {listed([*lines, *more])}"


def _data_rows(grid: Grid, source: Source, first: Row, header: Row | None) -> NDArray[np.bool_]:
    filled = np.flatnonzero(~grid.blank)
    # An empty line is no row, unless it stands for a cell in a table of one column.
    kept: NDArray[np.bool_] = ~grid.blank | (grid.sizes > 1)
    kept[first.position if grid.has_header is None else 0 : filled[-1]] |= len(first.cells) == 1

    def leave_out(rows: NDArray[np.bool_], what: str) -> None:
        if (rows := rows & kept).any() and source.tidy is None:
            announce(f"left out of {grid.name}, as {what}: {_row_list(grid, rows)}", _TIDY_HELP)
        kept[rows] = False

    positions = np.arange(len(kept))
    if header:
        kept[: header.position + 1] &= ~grid.blank[: header.position + 1]
        kept[header.position] = False
    if source.tidy is False or grid.is_tidy:
        return kept
    leave_out(~grid.blank & (positions < first.position), "a title")
    # An empty row among the others is a gap where each row's place counts, or if it is one cell that can be filled.
    has_gaps = source.keeps_gaps or source.window or (len(first.cells) == 1 and (source.fill or source.unseen))
    is_double_spaced = len(first.cells) == 1 and not (np.diff(filled) == 1).any()
    end = len(kept) if grid.whole and not grid.whole.is_last else filled[-1]
    is_gap = (positions > (-1 if grid.has_header is False else first.position)) & (positions < end)
    is_gap &= bool(has_gaps and source.tidy is None and not is_double_spaced)
    leave_out(grid.blank & ~is_gap, "empty")
    if header and len(header.cells) > 1 and any(cell and not is_number(cell) for cell in header.cells):
        leave_out(grid.repeats(header.position), "a repeat of the header")  # Files were joined.
    may_end_in_total = grid.whole.is_last if grid.whole else kept.sum() > 2
    if may_end_in_total and _SUMMARY.search(clean(grid.ending)):
        last = grid.rows([int(np.flatnonzero(kept)[-1])])[0].cleaned()
        if _sums_up(grid, last, kept & (positions < last.position), source):
            leave_out(positions == last.position, "a total or a mean")
    return kept


def _sums_up(grid: Grid, last: Row, above: NDArray[np.bool_], source: Source) -> bool:
    """Whether the last row says that it holds totals or means, and some column bears that out."""
    label = next((column for column, cell in enumerate(last.cells) if cell), 0)
    if not _SUMMARY.fullmatch(last.cells[label]):
        return False
    numeric = [column for column, cell in enumerate(last.cells) if is_number(cell)]
    counts = {column: Counter[str]() for column in (label, *numeric)}
    for part, rows in _rows_above(grid, above, source):
        distinct, codes = part.texts(list(counts))
        for counter, own in zip(counts.values(), codes[rows].T, strict=True):
            for code, count in zip(*np.unique(own, return_counts=True), strict=True):
                counter[clean(distinct[code])] += int(count)
    if last.cells[label] in counts[label]:  # It is a class.
        return False
    if any(_bears_out(last.cells[column], counts[column]) for column in numeric):
        return True
    if source.tidy is None:
        where = f"row {grid.line_of(last.position)} of {grid.name}"
        announce(f"{where} is read as data, though it is called {last.cells[label]}", "say tidy: false, or remove it")
    return False


def _rows_above(grid: Grid, above: NDArray[np.bool_], source: Source) -> Iterator[tuple[Grid, NDArray[np.bool_]]]:
    for earlier in grid.whole.earlier() if grid.whole else ():
        yield earlier, read_table(earlier, source).kept
    yield grid, above


def _bears_out(cell: str, above: Counter[str]) -> bool:
    for mark in decimal_marks(cell):
        total = sum(number_of(other, mark) * count for other, count in above.items() if mark in decimal_marks(other))
        # A column of one value is its own mean, and one of zeros its own total, which proves nothing.
        figures = [total, total / above.total()] if len(above) > 1 else [total] * bool(total)
        if any(math.isclose(number_of(cell, mark), figure, rel_tol=1e-3) for figure in figures):
            return True
    return False


def _even_width(grid: Grid, kept: NDArray[np.bool_], header: Row | None) -> int:
    """The number of columns. A row may have more cells that are blank, or lack the blank one that ends the others."""
    checked = kept & ~grid.blank
    checked[[header.position] if header else []] = True
    sizes = grid.sizes[checked]
    counts = np.bincount(sizes)
    width = int(sizes[counts[sizes] == counts.max()][-1])
    if (sizes == width).all():
        return width
    if not (grid.filled_beyond(width - 1) & checked & (grid.sizes == width)).any() and width - 1 in sizes:
        width -= 1
    wrong = checked & ((grid.sizes < width) | grid.filled_beyond(width))
    if wrong.any():
        row = int(wrong.argmax())
        line = grid.line_of(row)
        message = f"row {line} has {counted(int(grid.sizes[row]), 'cell')}, and the others have {width}"
        help = f"quote a cell that holds {grid.separator!r}, and remove notes and totals"
        raise TflError(message, grid.place(line), help, "data")
    return width
