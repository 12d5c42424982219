"""Finds the header and the data among the rows of a CSV or TSV file."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tfl.graphio.data.cells import clean, decimal_marks, is_missing, is_number, number_of
from tfl.graphio.data.rows import SAMPLE, Row, choose_delimiter, holds_names, name_key, split_rows, usual_width
from tfl.graphio.diagnostics import Location, SourceFile, TflError, counted, suggest

_SUMMARY = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


@dataclass
class Table:
    source: SourceFile
    delimiter: str
    header: list[str] | None
    rows: list[Row]  # All equally wide.

    def place(self, row: Row) -> Location:
        return Location(self.source, row.line, 1, len(self.source.line(row.line)))

    def column_name(self, column: int) -> str:
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def select(self, wanted: Sequence[str]) -> list[int]:
        """Columns by name, or by number from 0. All of them if none are named."""
        width = len(self.rows[0].cells)
        return [self._find(name, width) for name in wanted] or list(range(self._numbers_its_rows(), width))

    def _numbers_its_rows(self) -> bool:
        """Whether the first column is the nameless one that pandas and R write."""
        if not self.header or len(self.header) < 2 or self.header[0] not in ("", "Unnamed: 0"):
            return False
        return len({row.cells[0] for row in self.rows if row.cells[0].strip().isdecimal()}) == len(self.rows)

    def _find(self, name: str, width: int) -> int:
        header = self.header or []
        found = [i for i, cell in enumerate(header) if cell == name] or [
            i for i, cell in enumerate(header) if name_key(cell) == name_key(name)
        ]
        if len(found) > 1:
            raise TflError(f"{self.source.path} has {len(found)} columns called {name}", help="rename one", code="data")
        if found or is_column_number(name, width):
            return found[0] if found else int(name)
        help = suggest(name, header) if header else "it has no header, so give column numbers, from 0"
        raise TflError(f"{self.source.path} has no column called {name}", help=help, code="data")


def is_column_number(name: str, width: int) -> bool:
    return name.isdecimal() and len(name) < 10 and int(name) < width


def read_table(source: SourceFile, columns: Sequence[str] = (), has_header: bool | None = None) -> Table:
    names = [name for name in columns if not name.isdecimal()]
    delimiter = choose_delimiter(source, names)
    rows = list(split_rows(source, delimiter))
    if not rows:
        raise TflError(f"{source.path} is empty", help="export or save it again", code="data")
    first, is_header = _find_start([row.cleaned() for row in rows[:SAMPLE]], names, has_header)
    header, rows = (rows[first], rows[first + 1 :]) if is_header else (None, rows[first:])
    if header and any(cell and not is_number(cell) for cell in header.cleaned().cells) and len(header.cells) > 1:
        rows = [row for row in rows if row.cells != header.cells]  # As where several files were joined.
    if not rows:
        raise TflError(
            f"{source.path} has a header and no rows", help="if that row is data, say header: false", code="data"
        )
    table = Table(source, delimiter, None, rows[:-1] if _sums_up(rows[-1].cleaned(), rows[:-1]) else rows)
    _even_out(table, [header, *table.rows] if header else table.rows)
    table.header = header.cleaned().cells if header else None
    if has_header is None and not is_header and not columns and _may_be_header(table):
        help = "say header: true or header: false in the source"
        raise TflError("this row could be a header or data", table.place(table.rows[0]), help, "data")
    return table


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _find_start(sample: list[Row], names: Sequence[str], has_header: bool | None) -> tuple[int, bool]:
    """The first row after any titles, and whether it is the header."""
    later = sample[len(sample) // 2 :]
    width = max(map(_filled, later))
    named = next((i for i, row in enumerate(sample) if _filled(row) >= width - 1 and holds_names(row, names)), None)
    if named is not None and has_header is not False:
        return named, True
    numeric = [column for column in range(len(sample[-1].cells)) if _is_numeric(later, column)]

    def is_text(row: Row, column: int) -> bool:
        return column < len(row.cells) and not is_missing(row.cells[column]) and not is_number(row.cells[column])

    def heads(row: Row) -> bool:
        return _filled(row) + (not row.cells[0]) >= width and any(is_text(row, column) for column in numeric)

    def is_title(position: int) -> bool:
        row = sample[position]
        if _filled(row) < width and (row.cells[0].startswith("# ") or (_filled(row) == 1 and not has_number(row))):
            return True
        before_header = not is_number(row.cells[0]) and any(map(heads, sample[position + 1 : position + 12]))
        return before_header and (width == 1 or (_filled(row) < width and not heads(row)))

    def has_number(row: Row) -> bool:
        return any(map(is_number, row.cells))

    first = next((position for position in range(len(sample) - 1) if not is_title(position)), len(sample) - 1)
    return first, (heads(sample[first]) or bool(names)) if has_header is None else has_header


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    cells = [row.cells[column] for row in rows if column < len(row.cells) and not is_missing(row.cells[column])]
    return 2 * sum(map(is_number, cells)) > len(cells)


def _sums_up(last: Row, rows: Sequence[Row]) -> bool:
    """Whether the last row says that it holds totals or means, and some column bears that out."""
    if len(rows) < 2 or not _SUMMARY.fullmatch(next(filter(None, last.cells))):
        return False
    if any(row.cells[:1] == last.cells[:1] != [""] for row in rows):  # Then it is a class like any other.
        return False
    for column, cell in enumerate(last.cells):
        for mark in decimal_marks(cell):
            above = (clean(row.cells[column]) for row in rows if column < len(row.cells))
            total = sum(number_of(other, mark) for other in above if mark in decimal_marks(other))
            if any(math.isclose(number_of(cell, mark), total / count, rel_tol=1e-3) for count in (1, len(rows))):
                return True
    return False


def _even_out(table: Table, rows: list[Row]) -> None:
    """Drops the columns that are empty throughout, and refuses a row of another width."""
    width = usual_width(rows)[0]
    ends_in_delimiter = all(row.cells[width - 1 :] == [""] for row in rows[-3:])
    for row in (row for row in rows if len(row.cells) != width):
        if any(map(clean, row.cells[width:])) or len(row.cells) < width - ends_in_delimiter:
            message = f"row {row.line} has {counted(len(row.cells), 'cell')}, and the others have {width}"
            help = f"quote a cell that holds {table.delimiter!r}, and remove notes and totals"
            raise TflError(message, table.place(row), help, "data")
        row.cells[:] = [*row.cells, ""][:width]
    used = [column for column in range(width) if any(clean(row.cells[column]) for row in rows)]
    for row in rows if len(used) < width else ():
        row.cells[:] = [row.cells[column] for column in used]


def _may_be_header(table: Table) -> bool:
    """Whether the first row is all text that never comes again, while other rows do repeat or there are none."""
    first, *others = table.rows
    if any(map(is_number, first.cleaned().cells)):
        return False
    if not others:
        return len(first.cells) > 1
    columns = [[row.cells[column] for row in others] for column in range(len(first.cells))]
    return all(
        cell not in column and len(set(column)) < len(column) for cell, column in zip(first.cells, columns, strict=True)
    )
