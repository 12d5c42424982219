"""Finds the header and the rows of a CSV or TSV file, however it was saved."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfl.graphio.cells import is_missing, is_number
from tfl.graphio.diagnostics import Location, SourceFile, TflError, counted, suggest

_DELIMITERS = "\t;|,"  # The comma comes last, because it also turns up inside numbers and sentences.
_SAMPLE = 200
# Full-width letters and digits become ASCII, and invisible marks go.
_PLAIN_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys((0xFEFF, 0x200B))


class Row(NamedTuple):
    line: int
    cells: list[str]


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
        if not wanted:
            if (
                self.header
                and not self.header[0]
                and [row.cells[0] for row in self.rows[:3]] == ["0", "1", "2"][: len(self.rows)]
            ):
                return list(range(1, width))  # The row numbers that pandas writes.
            return list(range(width))
        return [self._find(name, width) for name in wanted]

    def _find(self, name: str, width: int) -> int:
        header = self.header or []
        found = [i for i, cell in enumerate(header) if cell == name] or [
            i for i, cell in enumerate(header) if _key(cell) == _key(name)
        ]
        if len(found) > 1:
            raise TflError(f"{self.source.path} has {len(found)} columns called {name}", help="rename one", code="data")
        if found or (name.isdecimal() and int(name) < width):
            return found[0] if found else int(name)
        help = suggest(name, header) if header else "it has no header, so give column numbers, from 0"
        raise TflError(f"{self.source.path} has no column called {name}", help=help, code="data")


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _clean(cell: str) -> str:
    return (cell if cell.isascii() else unicodedata.normalize("NFC", cell).translate(_PLAIN_FORMS)).strip()


def _split(source: SourceFile, delimiter: str, most: int | None = None) -> list[Row]:
    reader, rows, line = csv.reader(io.StringIO(source.text), delimiter=delimiter, skipinitialspace=True), [], 1
    try:
        for cells in reader:
            cells = [_clean(cell) for cell in cells]
            if any(cells) and not (line == 1 and source.text.lower().startswith("sep=")):
                rows.append(Row(line, cells))
            if len(rows) == most:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        raise TflError(
            f"cannot read row {line}: {error}", Location(source, line, 1), "check its quotes", "data"
        ) from None
    return rows


def _usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it. Later rows win a tie over titles."""
    width, count = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0] if rows else (0, 0)
    return width, count / max(len(rows), 1)


def _holds(row: Row, names: Sequence[str]) -> bool:
    return bool(names) and {_key(name) for name in names} <= {_key(cell) for cell in row.cells}


def _choose_delimiter(source: SourceFile, names: Sequence[str]) -> str:
    if hint := re.match(r"sep=(.)\n", source.text, re.IGNORECASE):
        return hint[1]

    def merit(delimiter: str) -> tuple[bool, bool]:
        rows = _split(source, delimiter, _SAMPLE)
        width, share = _usual_width(rows)
        last_fits = bool(rows) and len(rows[-1].cells) == width
        return any(_holds(row, names) and len(row.cells) == width for row in rows), width > 1 and (
            share > 0.5 or last_fits
        )

    return max(_DELIMITERS, key=merit)


def read_table(source: SourceFile, columns: Sequence[str] = (), has_header: bool | None = None) -> Table:
    names = [name for name in columns if not name.isdecimal()]
    delimiter = _choose_delimiter(source, names)
    rows = _split(source, delimiter)
    if not rows:
        raise TflError(f"{source.path} is empty", code="data")
    first, is_header = _find_start(rows, names, has_header)
    table = Table(source, delimiter, rows[first].cells if is_header else None, rows[first + is_header :])
    if not table.rows:
        raise TflError(
            f"{source.path} has a header and no rows", help="if that row is data, say header: false", code="data"
        )
    _even_out(table, rows[first:])
    if has_header is None and not is_header and not columns and _may_be_header(table):
        help = "say header: true or header: false in the source"
        raise TflError("this row could be a header or data", table.place(table.rows[0]), help, "data")
    return table


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _find_start(rows: list[Row], names: Sequence[str], has_header: bool | None) -> tuple[int, bool]:
    """The first row after any titles, and whether it is the header."""
    sample = rows[:_SAMPLE]
    width = max(map(_filled, sample[len(sample) // 2 :]))
    named = next((i for i, row in enumerate(sample) if _holds(row, names) and _filled(row) >= width - 1), None)
    if named is not None and has_header is not False:
        return named, True
    numeric = [column for column in range(len(sample[-1].cells)) if _is_numeric(sample[len(sample) // 2 :], column)]

    def is_text(row: Row, column: int) -> bool:
        return column < len(row.cells) and not is_missing(row.cells[column]) and not is_number(row.cells[column])

    def heads(row: Row) -> bool:
        return _filled(row) + (not row.cells[0]) >= width and any(is_text(row, column) for column in numeric)

    first = 0
    while first + 1 < len(sample):
        row, lone = sample[first], _filled(sample[first]) == 1 and width > 1
        before_header = any(map(heads, sample[first + 1 : first + 12])) and not any(map(is_number, row.cells[:1]))
        is_title = (lone and not is_number("".join(row.cells))) or (
            row.cells[0].startswith("# ") and _filled(row) < width
        )
        if not is_title and not (
            before_header and (_filled(row) < width or width == 1) and (width == 1 or not heads(row))
        ):
            break
        first += 1
    return first, (heads(sample[first]) and first + 1 < len(rows)) or bool(names) if has_header is None else has_header


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    cells = [row.cells[column] for row in rows if column < len(row.cells) and not is_missing(row.cells[column])]
    return 2 * sum(map(is_number, cells)) > len(cells)


def _even_out(table: Table, rows: list[Row]) -> None:
    """Drops the columns that are empty throughout, and refuses a row of another width."""
    width = _usual_width(rows)[0]
    for row in rows:
        if any(row.cells[width:]) or len(row.cells) < width - (
            not any(r.cells[width - 1 :] != [""] for r in rows[-3:])
        ):
            message = f"row {row.line} has {counted(len(row.cells), 'cell')}, and the others have {width}"
            raise TflError(
                message,
                table.place(row),
                f"quote a cell that holds {table.delimiter!r}, and remove notes and totals",
                "data",
            )
    used = [column for column in range(width) if any(column < len(row.cells) and row.cells[column] for row in rows)]
    for row in rows:
        row.cells[:] = [row.cells[column] if column < len(row.cells) else "" for column in used]


def _may_be_header(table: Table) -> bool:
    """Whether the first row is all text that never comes again, while other rows do repeat."""
    first, *others = table.rows
    if any(map(is_number, first.cells)):
        return False
    columns = [[row.cells[column] for row in others] for column in range(len(first.cells))]
    return all(
        cell not in column and len(set(column)) < len(column) for cell, column in zip(first.cells, columns, strict=True)
    )
