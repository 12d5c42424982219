"""A table whose cells have types, as Parquet, JSON, a workbook and Python have them."""

from __future__ import annotations

import datetime
import decimal
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tables.grid import DAY_AND_MONTH, EXACT, MARKED_NUMBER, Grid, Row, Texts, Typed
from tfl.graphio.diagnostics import Excerpt, Location, TflError
from tfl.graphio.syntax.data_source import Source

Cells = list[Any] | NDArray[Any]  # Python's values with None for a gap, or a masked array of numbers.
_NESTED = (list, tuple, dict, np.ndarray)
_LONGEST_LIST = 10_000  # Each item becomes a column.


def spelled(cell: Any) -> str:
    """As a CSV file would hold it."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, int | float | np.number | decimal.Decimal):
        return Typed(cell)
    if isinstance(cell, _NESTED):
        return json.dumps(cell.tolist() if isinstance(cell, np.ndarray) else cell, ensure_ascii=False, default=str)
    return str(cell.date() if isinstance(cell, datetime.datetime) and cell.time() == datetime.time() else cell)


def _texts_of(cells: Iterable[Any]) -> Texts:
    numbers: dict[tuple[str, type], int] = {}  # The number 1.234 and the text "1.234" may mean different things.
    codes = [numbers.setdefault((text, type(text)), len(numbers)) for text in map(spelled, cells)]
    return Texts([text for text, _ in numbers], np.array(codes, np.intp))


def _as_list(cells: Cells) -> list[Any]:
    return cells.tolist() if isinstance(cells, np.ndarray) else cells


class CellGrid(Grid):
    """A sheet, in which the header is still to be found."""

    def __init__(self, name: str, top: Sequence[Any], columns: Sequence[Cells]) -> None:
        """`columns` hold what is below the `top` row."""
        self.name, self.top, self.columns = name, top, columns
        count = 1 + (len(columns[0]) if columns else 0)
        self.sizes, self.blank = np.full(count, len(top)), self._blank_rows(count)
        self.ending = "".join(self.rows(np.flatnonzero(~self.blank)[-1:].tolist() or [0])[0].cells)

    def _blank_rows(self, count: int) -> NDArray[np.bool_]:
        return np.array([not "".join(row.cells).strip() for row in self.rows(range(count))])

    def _column(self, column: int) -> list[Any]:
        return [self.top[column], *_as_list(self.columns[column])]

    def line_of(self, row: int) -> int:
        return row + 1

    def place(self, line: int) -> Location:
        text = ", ".join(self.rows([line - self.line_of(0)])[0].cells).replace("\n", " ")
        return Location(Excerpt(self.name, line, text), line, 1, len(text))

    def rows(self, indices: Sequence[int]) -> list[Row]:
        first, end = (max(indices[0] - 1, 0), indices[-1]) if indices else (0, 0)
        below = list(zip(*(_as_list(cells[first:end]) for cells in self.columns), strict=True))
        return [Row(i, list(map(spelled, below[i - 1 - first] if i else self.top))) for i in indices]

    def repeats(self, row: int) -> NDArray[np.bool_]:
        cells = self.cells(range(len(self.top)))
        return np.asarray((cells == cells[row]).all(axis=1))

    def plain_numbers(self, columns: Sequence[int], decimal: str) -> NDArray[np.float64]:
        def numbers(cells: Cells) -> NDArray[Any]:
            if isinstance(cells, np.ndarray):
                return np.asarray(np.ma.filled(cells.astype(np.float64), np.nan))
            return np.array([x if type(x) in (int, float) and abs(x) < EXACT else np.nan for x in cells], np.float64)

        values = np.stack([np.append(numbers([self.top[c]]), numbers(self.columns[c])) for c in columns], axis=1)
        return np.where(np.abs(values) < EXACT, values, np.nan)

    def other_cells(self, columns: Sequence[int], decimal: str) -> Texts:
        def cell(row: int, column: int) -> Any:
            found = self.columns[column][row - 1] if row else self.top[column]
            return None if found is np.ma.masked else found

        places = np.argwhere(np.isnan(self.plain_numbers(columns, decimal))).tolist()
        self._refuse_nested(columns)
        return _texts_of(cell(row, columns[i]) for row, i in places)

    def cells(self, columns: Sequence[int]) -> NDArray[np.object_]:
        return np.array([[str(spelled(cell)) for cell in self._column(column)] for column in columns], object).T

    def texts(self, columns: Sequence[int]) -> Texts:
        self._refuse_nested(columns)
        distinct, codes = _texts_of(cell for column in columns for cell in self._column(column))
        return Texts(distinct, codes.reshape(len(columns), -1).T)

    def _refuse_nested(self, columns: Sequence[int]) -> None:
        for column in (column for column in columns if isinstance(self.columns[column], list)):
            if row := next((i for i, cell in enumerate(self.columns[column], 1) if isinstance(cell, _NESTED)), 0):
                where = f"row {self.line_of(row)}, column {self.top[column]} of {self.name}"
                help = f"a cell is a number, a text, or a list of up to {_LONGEST_LIST:,} numbers, as many in each row"
                if len(self.columns[column]) == 1 and self.name.endswith(".json"):  # Perhaps it is no record at all.
                    help = f"if the examples are in that entry, name it as {self.name}:{self.top[column]}; otherwise "
                    help += "save a list of records, as pandas does with to_json(orient='records')"
                raise TflError(f"{where} holds a list or a mapping", self.place(self.line_of(row)), help, "data")

    def spellings(self, width: int, first_row: int) -> list[list[str]]:
        def form(cell: str) -> str | None:
            if day := re.match(DAY_AND_MONTH, cell):
                return day[0]
            is_marked = ("." in cell or "," in cell) and re.match(MARKED_NUMBER, cell)
            return re.sub("[0-9]", "0", cell) + str(cell.lstrip(" +-(")[:1] == "0") if is_marked else None

        def examples(column: int) -> list[str]:
            cells = self._column(column)[first_row:] if isinstance(self.columns[column], list) else ()
            texts = sorted({cell for cell in cells if isinstance(cell, str)}, reverse=True)
            return sorted({kind: cell for cell in texts if (kind := form(cell))}.values())

        return list(map(examples, range(width)))


class RecordGrid(CellGrid):
    """Its columns have names, which the file keeps apart from the rows. A list of numbers gives a column an item."""

    has_header = is_tidy = True

    def __init__(self, name: str, columns: Mapping[str, Cells], rows_before: int = 0) -> None:
        self.keys, self.rows_before, self.lists = list(columns), rows_before, dict[str, list[str]]()
        named: list[tuple[str, Cells]] = []
        for key, cells in columns.items():
            if (items := _items_of(cells)) is None:
                named.append((key, cells))
            else:
                self.lists[key] = [f"{key}_{i}" for i in range(len(items))]
                named += zip(self.lists[key], items, strict=True)
        super().__init__(name, [key for key, _ in named], [cells for _, cells in named])

    def _blank_rows(self, count: int) -> NDArray[np.bool_]:
        return np.zeros(count, bool)

    def line_of(self, row: int) -> int:
        return row + self.rows_before

    def settle(self, source: Source) -> Source:
        columns = tuple(item for name in source.columns for item in self.lists.get(str(name), [name]))
        return replace(source, columns=columns, header=True)


def _items_of(cells: Cells) -> NDArray[Any] | None:
    """[items, rows], if the cells are lists of equally many numbers."""
    first = next((cell for cell in cells if cell is not None), None) if isinstance(cells, list) else None
    if not isinstance(first, list | tuple | np.ndarray):
        return None
    try:
        rows = [np.full(np.shape(first), None) if cell is None else cell for cell in cells]
        items = np.array([row.tolist() if np.ma.isMA(row) else row for row in rows]).reshape(len(rows), -1).T
        is_gap = np.equal(items, np.array(None)) if items.dtype == object else False
        numbers = np.array(np.where(is_gap, 0, items).tolist()) if items.dtype == object else items
    except (ValueError, TypeError):  # They are uneven.
        return None
    is_usable = numbers.dtype.kind in "biuf" and 0 < len(numbers) <= _LONGEST_LIST
    return np.ma.masked_array(numbers, is_gap) if is_usable else None
