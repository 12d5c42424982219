"""Turns a table's columns into numbers, classes or text, and refuses to guess."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.cells import decimal_marks, is_missing, is_quantity, plain_number
from tfl.graphio.diagnostics import TflError, suggest
from tfl.graphio.tables import Table
from tfl.graphio.train_section import Source

Classes = dict[str, list[str]]  # For each text column, by its position among those chosen.


def read_columns(table: Table, source: Source, as_text: bool, classes: Classes) -> NDArray[Any]:
    """[rows, columns]. A text column that `classes` lacks is added to it."""
    columns = [_Column(table, column, source) for column in table.select(source.columns)]
    if as_text:
        return np.array([column.cells for column in columns], "T").T
    return np.stack([column.numbers(classes, str(i)) for i, column in enumerate(columns)], axis=1)


class _Column:
    def __init__(self, table: Table, column: int, source: Source) -> None:
        self.table, self.column, self.source = table, column, source
        self.cells = [row.cells[column] for row in table.rows]
        self.marks = {cell: decimal_marks(cell) for cell in dict.fromkeys(self.cells)}

    def _error(self, cell: str, problem: str, help: str) -> TflError:
        row = self.table.rows[self.cells.index(cell)]
        where = f"row {row.line}, column {self.table.column_name(self.column)} of {self.table.source.path}"
        return TflError(f"{where} {problem}", self.table.place(row), help, "data")

    def numbers(self, classes: Classes, key: str) -> NDArray[Any]:
        present = [cell for cell in self.cells if not is_missing(cell)]
        if key in classes or 2 * sum(not self.marks[cell] for cell in present) > len(present):
            values: dict[str, Any] = self._class_numbers(classes, key)
        else:
            values = self._values()
        return np.array([values[cell] for cell in self.cells])

    def _fill(self, cell: str) -> str:
        if self.source.fill is None:
            raise self._error(
                cell, f"has no value: {cell}" if cell else "is blank", "fill it in, or give the source a fill value"
            )
        return self.source.fill

    def _values(self) -> dict[str, float]:
        for cell, marks in self.marks.items():
            if not marks and not is_missing(cell):
                raise self._error(cell, f"holds {cell!r} among numbers", "correct it, or remove the row")
        decimal, values = self._decimal_mark(), {}
        for cell, marks in self.marks.items():
            if marks and decimal not in marks:
                raise self._error(
                    cell, f"holds {cell}, where the decimal mark is {decimal!r}", "use one decimal mark throughout"
                )
            if not marks and "." not in decimal_marks(self._fill(cell)):
                raise TflError(
                    f"fill must be a number for this column, not {self.source.fill}", self.source.location, code="data"
                )
            text = plain_number(cell, decimal) if marks else plain_number(self._fill(cell), ".")
            values[cell] = (
                int(text) if len(text) < 20 and text.lstrip("+-").isdigit() and abs(int(text)) < 2**63 else float(text)
            )
        return values

    def _decimal_mark(self) -> str:
        doubtful = next(
            (cell for cell, marks in self.marks.items() if marks == ".," and ("." in cell or "," in cell)), None
        )
        sure = next((marks for marks in self.marks.values() if len(marks) == 1), None)
        if self.source.decimal or sure or doubtful is None:
            return self.source.decimal or sure or "."
        # Such as 1,234. The other columns may settle it, or else the way that the cells are separated.
        elsewhere = {marks for row in self.table.rows for cell in row.cells if len(marks := decimal_marks(cell)) == 1}
        usual = "," if self.table.delimiter == ";" else "."
        if len(elsewhere) == 1 or not any(
            usual not in cell and len(cell) > 4 and cell[-4] in ".," for cell in self.marks
        ):
            return elsewhere.pop() if len(elsewhere) == 1 else usual
        help = "say which is the decimal mark, with decimal: '.' or decimal: ',' in the source"
        raise self._error(doubtful, f"holds {doubtful}, which could be thousands or a fraction", help)

    def _class_numbers(self, classes: Classes, key: str) -> dict[str, int]:
        fill = self.source.fill
        if key not in classes:
            classes[key] = self._new_classes()
        number = {name: i for i, name in enumerate(classes[key])}
        for cell in [cell for cell in self.marks if cell not in number]:
            if cell and fill is None:
                raise self._error(
                    cell, f"holds {cell!r}, a class that training did not see", suggest(cell, classes[key])
                )
            fill = self._fill(cell)
            if fill not in number and not fill.lstrip("-").isdecimal():
                raise TflError(
                    f"fill must be a class or a number, not {fill}",
                    self.source.location,
                    suggest(fill, classes[key]),
                    "data",
                )
            number[cell] = number[fill] if fill in number else int(fill)
        return number

    def _new_classes(self) -> list[str]:
        names, fill = [cell for cell in self.marks if cell], self.source.fill
        if all(is_quantity(name) or is_missing(name) for name in names):
            raise self._error(
                names[0], f"holds {names[0]!r}, an amount or date that is no plain number", "save it as a number"
            )
        spellings: dict[str, str] = {}
        for name in names:
            if (
                len(name) > 1
                and (other := spellings.setdefault(" ".join(name.casefold().split()).rstrip("."), name)) != name
            ):
                raise self._error(name, f"holds {name!r}, and other rows hold {other!r}", "spell each class one way")
        is_class = fill is not None and not fill.lstrip("-").isdecimal()
        return sorted({*names, fill} if fill and is_class else names)
