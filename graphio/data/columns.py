"""Turns a table's columns into numbers, classes or text, and refuses to guess."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.cells import clean, decimal_marks, is_missing, is_number, is_quantity, number_of
from tfl.graphio.data.literals import array_of
from tfl.graphio.data.rows import SAMPLE, Row, holds_names, name_key
from tfl.graphio.data.tables import Table
from tfl.graphio.diagnostics import TflError, suggest
from tfl.graphio.syntax.train_section import Source

# For each text column, by its position among those chosen. Under `_HEADER`, the names of a table that was read whole.
Classes = dict[str, list[str]]
_HEADER = "columns"
_CLASS_NUMBER = re.compile(r"-?[0-9]{1,18}")
_NOT_PLAIN = re.compile(r"[^-+0-9.,eE]")


def read_columns(table: Table, source: Source, as_text: bool, classes: Classes) -> NDArray[Any]:
    """[rows, columns]. A text column that `classes` lacks is added to it."""
    chosen = table.select(source.columns or _names_in_training(table, classes))
    if as_text:
        return np.array([[row.cells[column].strip() for column in chosen] for row in table.rows], "T")
    cells = list(zip(*(row.cells for row in table.rows), strict=True)) if len(chosen) > 1 else None
    columns = (
        _Column(table, column, cells[column] if cells else [row.cells[column] for row in table.rows], source)
        for column in chosen
    )
    return np.stack([column.numbers(classes, str(i)) for i, column in enumerate(columns)], axis=1)


def column_values(table: Table, column: int) -> NDArray[Any]:
    """Numbers if that is all that the column holds, and else its text."""
    cells = [row.cells[column] for row in table.rows]
    if not all(is_number(clean(cell)) for cell in set(cells)):
        return np.array(cells, "T")
    return _Column(table, column, cells, Source(table.source.path)).numbers({}, "")


def class_names(classes: Classes) -> list[str]:
    return [name for key, names in classes.items() if key != _HEADER for name in names]


def _names_in_training(table: Table, classes: Classes) -> list[str]:
    """A later table may hold the first one's columns in another order, or among others."""
    names = [table.header[column] for column in table.select(())] if table.header else []
    if len(names) < 2 or len({name_key(name) for name in names if name}) < len(names):
        return []
    known = classes.setdefault(_HEADER, names)
    return known if holds_names(Row(0, names), known) else []


def _class_key(name: str) -> str:
    """What two spellings of one class share. Single letters, such as `c` and `C`, are codes and differ."""
    return (name.casefold().rstrip(".") or name) if len(name) > 1 else name


class _Column:
    def __init__(self, table: Table, column: int, cells: Sequence[str], source: Source) -> None:
        self.table, self.column, self.cells, self.source = table, column, cells, source

    @cached_property
    def cleaned(self) -> dict[str, str]:
        return {cell: clean(cell) for cell in dict.fromkeys(self.cells)}

    @cached_property
    def marks(self) -> dict[str, str]:
        """Each different cell, cleaned, with the decimal marks under which it is a number."""
        return {cell: decimal_marks(cell) for cell in self.cleaned.values()}

    def _error(self, cell: str, problem: str, help: str) -> TflError:
        row = next(row for row, raw in zip(self.table.rows, self.cells, strict=True) if self.cleaned[raw] == cell)
        where = f"row {row.line}, column {self.table.column_name(self.column)} of {self.table.source.path}"
        if row is self.table.rows[0] and self.table.header and not any(map(is_number, row.cleaned().cells)):
            help += "; a row of units, or a second header, must go"
        return TflError(f"{where} {problem}", self.table.place(row), help, "data")

    def numbers(self, classes: Classes, key: str) -> NDArray[Any]:
        if key not in classes and (plain := self._plain_numbers()) is not None:
            return plain
        counts = [(self.cleaned[raw], count) for raw, count in Counter(self.cells).items()]
        is_text = sum(-count if self.marks[cell] else count for cell, count in counts if not is_missing(cell)) > 0
        values = self._class_numbers(classes, key) if is_text or key in classes else self._values()
        return array_of([values[self.cleaned[raw]] for raw in self.cells], str(self.source))

    def _plain_numbers(self) -> NDArray[Any] | None:
        """Large tables are written by programs, whose numbers need none of the care below."""
        text = "".join(self.cells)
        marks = "".join(mark for mark in ".," if mark in text)
        sure = (found for found in map(decimal_marks, self.cells[:SAMPLE]) if len(found) == 1)
        if _NOT_PLAIN.search(text) or (marks and marks != (self.source.decimal or next(sure, None))):
            return None
        cells = [cell.replace(",", ".") for cell in self.cells] if marks == "," else self.cells
        with contextlib.suppress(ValueError, OverflowError):
            return np.array(cells, np.float64 if re.search("[.,eE]", text) else np.int64)
        return None

    def _fill(self, cell: str) -> str:
        if self.source.fill is None:
            raise self._error(
                cell, f"has no value: {cell}" if cell else "is blank", "fill it in, or give the source a fill value"
            )
        return clean(self.source.fill)

    def _values(self) -> Mapping[str, float]:
        for cell, marks in self.marks.items():
            if not marks and not is_missing(cell):
                raise self._error(cell, f"holds {cell!r} among numbers", "correct it, or remove the row")
        decimal, values = self._decimal_mark(), {}
        for cell, marks in self.marks.items():
            if marks and decimal not in marks:
                raise self._error(
                    cell, f"holds {cell}, where the decimal mark is {decimal!r}", "use one decimal mark throughout"
                )
            values[cell] = number_of(cell, decimal) if marks else self._fill_number(cell)
        return values

    def _fill_number(self, cell: str) -> float:
        fill = re.sub(r"\.(?=inf|nan)", "", self._fill(cell).lower())  # YAML writes .nan.
        if "." not in decimal_marks(fill):
            message = f"fill must be a number for this column, not {self.source.fill}"
            raise TflError(message, self.source.location, code="data")
        return number_of(fill)

    def _decimal_mark(self) -> str:
        doubtful = [cell for cell, marks in self.marks.items() if marks == ".," and ("." in cell or "," in cell)]
        sure = next((marks for marks in self.marks.values() if len(marks) == 1), None)
        if self.source.decimal or sure or not doubtful:
            return self.source.decimal or sure or "."
        # Such as 1,234. The other columns may settle it, or else the way that the cells are separated.
        others = {clean(cell) for row in self.table.rows[:SAMPLE] for cell in row.cells}
        if len(elsewhere := set(map(decimal_marks, others)) & {".", ","}) == 1:
            return elsewhere.pop()
        usual = "," if self.table.delimiter == ";" else "."
        if unusual := next((cell for cell in doubtful if usual not in cell), None):
            help = "say which is the decimal mark, with decimal: '.' or decimal: ',' in the source"
            raise self._error(unusual, f"holds {unusual}, which could be thousands or a fraction", help)
        return usual

    def _class_numbers(self, classes: Classes, key: str) -> Mapping[str, float]:
        if key not in classes:
            classes[key] = self._new_classes()
        number = {clean(name): i for i, name in enumerate(classes[key])}
        spelled = {_class_key(name): i for name, i in number.items()}
        number = {cell: spelled[_class_key(cell)] for cell in self.marks if _class_key(cell) in spelled} | number
        for cell in [cell for cell in self.marks if cell not in number]:
            if cell and self.source.fill is None:
                raise self._error(
                    cell, f"holds {cell!r}, a class that training did not see", suggest(cell, classes[key])
                )
            fill = self._fill(cell)
            if fill not in number and not _CLASS_NUMBER.fullmatch(fill):
                message = f"fill must be a class or a number, not {fill}"
                raise TflError(message, self.source.location, suggest(fill, classes[key]), "data")
            number[cell] = number[fill] if fill in number else int(fill)
        return number

    def _new_classes(self) -> list[str]:
        names, fill = [cell for cell in self.marks if cell], clean(self.source.fill or "")
        words = [name for name in names if not is_missing(name) and not self.marks[name]]
        if all(map(is_quantity, words)):
            problem = f"holds {words[0]!r}, an amount or date that is no plain number"
            raise self._error(words[0], problem, "save it as a number")
        for raw, name in self.cleaned.items():
            if "\n" in raw.strip() and self.table.delimiter in raw:
                raise self._error(name, "holds several lines", "check its quotes")
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(_class_key(name), name)) != name:
                raise self._error(name, f"holds {name!r}, and other rows hold {other!r}", "spell each class one way")
        return sorted({*names, fill} if fill and not _CLASS_NUMBER.fullmatch(fill) else names)
