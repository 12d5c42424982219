"""Reads a sheet of an Excel workbook, through calamine."""

from __future__ import annotations

import contextlib
import functools
import posixpath
import re
import zipfile
from typing import Any

from tfl.graphio.data.tables.cell_grid import CellGrid, spelled
from tfl.graphio.data.tables.grid import EXACT, SAMPLE
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tensors.file_bytes import Contents, check_compression, parsing, stream_of
from tfl.graphio.diagnostics import TflError, listed, suggest
from tfl.graphio.syntax.data_source import Source

_LINKS = "_rels/workbook.xml.rels"
# A formula that gives empty text has the type str.
_NO_VALUE = re.compile(rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f(?:[^>]*/>|[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')


def sheet_grid(data: Contents, name: str, source: Source) -> CellGrid:
    """The sheet that `key` names, or else the only one that holds the columns asked for."""
    sheets = _sheets(data, name)
    if source.key is not None and source.key not in sheets:
        raise TflError(f"{name} has no sheet called {source.key}", help=suggest(source.key, sheets), code="data")
    filled = [title for title, rows in sheets.items() if rows and source.key in (None, title)]
    fitting = [
        title
        for title in filled
        if any(holds_names(list(map(spelled, row)), source.names) for row in sheets[title][:SAMPLE])
    ]
    if not filled:
        raise TflError(f"{name} is empty", help="export or save it again", code="data")
    if len(chosen := fitting or filled) > 1:
        message = f"{name} has the sheets {listed(chosen)}, and nothing says which to read"
        raise TflError(message, help=f"name one, as {name}:{chosen[0]}", code="data")
    columns = [list(map(_as_typed, cells)) for cells in zip(*sheets[chosen[0]], strict=True)]
    for letters, row in _formulas_without_values(data, name, chosen[0]):
        column = functools.reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0) - 1
        top = [spelled(cell) for cells in columns[column : column + 1] for cell in cells[:SAMPLE]]
        if not source.names or any(holds_names(top, [wanted]) for wanted in source.names):
            message = f"cell {(letters + row).decode()} of {name} is a formula that has never been computed"
            raise TflError(message, help="open the workbook in a spreadsheet program, and save it", code="data")
    return CellGrid(name, [cells[0] for cells in columns], [cells[1:] for cells in columns])


def _sheets(data: Contents, name: str) -> dict[str, list[list[Any]]]:
    import python_calamine as calamine

    with parsing(name):
        unpacked = sum(entry.file_size for entry in zipfile.ZipFile(stream_of(data)).infolist())
        check_compression(name, len(data), unpacked, is_text=True)
        try:
            book = calamine.CalamineWorkbook.from_filelike(stream_of(data))
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
            return {title: _rows_of(book.get_sheet_by_name(title, load_merged_cells=True)) for title in titles}
        except BaseException as error:  # A panic in the library's Rust is no Exception.
            if not isinstance(error, calamine.CalamineError) and type(error).__name__ != "PanicException":
                raise
            raise ValueError(error) from None


def _rows_of(sheet: Any) -> list[list[Any]]:
    """A cell that is merged with those below it stands for all their rows."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _formulas_without_values(data: Contents, name: str, title: str) -> list[tuple[bytes, bytes]]:
    """The letters and row of the first in each column. Libraries write them so, and calamine takes them for blanks."""
    from xml.etree import ElementTree

    with parsing(name), contextlib.suppress(KeyError, StopIteration, ElementTree.ParseError):
        book = zipfile.ZipFile(stream_of(data))
        sheets, links = (ElementTree.XML(book.read(f"xl/{part}")) for part in ("workbook.xml", _LINKS))
        sheet = next(entry for entry in sheets.iterfind(".//{*}sheet") if entry.get("name") == title)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        path = next(entry.get("Target", "") for entry in links if entry.get("Id") == link)
        found = _NO_VALUE.findall(book.read(posixpath.join("/xl", path)[1:]))
        return list(dict(reversed(found)).items())
    return []


def _as_typed(cell: Any) -> Any:
    """A workbook keeps every number as a float."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < EXACT else cell
