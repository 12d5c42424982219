"""Reads a sheet of an Excel workbook, through calamine."""

from __future__ import annotations

import zipfile
from typing import Any

from tfl.graphio.data.tables.cell_grid import CellGrid, spelled
from tfl.graphio.data.tables.grid import EXACT, SAMPLE
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tensors.file_bytes import Contents, check_compression, parsing, stream_of
from tfl.graphio.diagnostics import TflError, listed, suggest
from tfl.graphio.syntax.data_source import Source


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
    return CellGrid(name, [cells[0] for cells in columns], [cells[1:] for cells in columns])


def _sheets(data: Contents, name: str) -> dict[str, list[list[Any]]]:
    import python_calamine as calamine

    with parsing(name):
        unpacked = sum(entry.file_size for entry in zipfile.ZipFile(stream_of(data)).infolist())
        check_compression(name, len(data), unpacked, is_text=True)
        try:
            book = calamine.CalamineWorkbook.from_filelike(stream_of(data))
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
            sheets = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
            return {title: sheet.to_python(skip_empty_area=False) for title, sheet in sheets.items()}
        except BaseException as error:  # A panic in the library's Rust is no Exception.
            if not isinstance(error, calamine.CalamineError) and type(error).__name__ != "PanicException":
                raise
            raise ValueError(error) from None


def _as_typed(cell: Any) -> Any:
    """A workbook keeps every number as a float."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < EXACT else cell
