"""Turns a table's columns into numbers, classes or text, and refuses to guess."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.cells import clean, decimal_marks, is_missing, is_number, is_quantity, number_of
from tfl.graphio.data.grid import Texts
from tfl.graphio.data.headers import holds_names, name_key
from tfl.graphio.data.literals import array_of
from tfl.graphio.data.tables import COLUMNS_HELP, Table
from tfl.graphio.diagnostics import TflError, announce, listed, suggest
from tfl.graphio.syntax.classes import COLUMN_NAMES, Classes

_CLASS_NUMBER = re.compile(r"-?[0-9]{1,18}")
_DIGIT = re.compile(r"[0-9]")
_FRACTION = re.compile(r"[0-9][.,eE]|[.,][0-9]")


def read_columns(table: Table, as_text: bool, classes: Classes) -> NDArray[Any]:
    """[rows, columns]. A text column that `classes` lacks is added to it."""
    chosen = table.select(table.source.columns) or _columns_as_in_training(table, classes)
    if as_text:
        distinct, codes = table.texts(chosen)
        return np.asarray(np.array([text.strip() for text in distinct], "T")[codes])
    keys = [str(i) for i in range(len(chosen))]
    likely = [c for c, key in zip(chosen, keys, strict=True) if key not in classes and _begins_with_numbers(table, c)]
    block, found = _numbers_in_bulk(table, likely)
    if all(column in found for column in chosen) and likely == chosen:
        return block
    rest = [(c, key) for c, key in zip(chosen, keys, strict=True) if key in classes or c not in found]
    cells = _each_column(table, [column for column, _ in rest])
    read = {key: column.numbers(classes, key) for (_, key), column in zip(rest, cells, strict=True)}
    return np.stack([read[key] if key in read else found[c] for c, key in zip(chosen, keys, strict=True)], axis=1)


def column_values(table: Table) -> dict[str, NDArray[Any]]:
    """Each column by name: numbers if that is all that it holds, and else its text."""
    chosen = table.all_columns()
    block = table.data_rows(table.grid.plain_numbers(chosen, _decimal_mark(table)))
    found = {c: _whole_if_written_so(table, [c], block[:, i]) for i, c in enumerate(chosen)}
    for cells in _each_column(table, [column for column in chosen if np.isnan(found[column]).any()]):
        are_numbers = all(cells.marks.values())
        found[cells.column] = cells.numbers({}, "") if are_numbers else np.array(cells.raw, "T")[cells.codes]
    return {table.column_name(column): found[column] for column in chosen}


def _columns_as_in_training(table: Table, classes: Classes) -> list[int]:
    """A later table may hold the first one's columns in another order, or among others."""
    columns = table.all_columns()
    names = [table.header[column] for column in columns] if table.header else []
    if len(names) < 2 or len({name_key(name) for name in names if name}) < len(names):
        return columns
    known = classes.setdefault(COLUMN_NAMES, names)
    if not holds_names(names, known):
        return columns
    chosen = table.select(known)
    if unknown := sorted(set(columns) - set(chosen)):
        names = [table.column_name(column) for column in unknown]
        message = f"left out of {table.grid.name}, as unknown to training: column {listed(names)}"
        announce(message, COLUMNS_HELP)
    return chosen


def _is_missing(table: Table, cell: str) -> bool:
    return is_missing(cell) or cell in (table.source.missing or ())


def _begins_with_numbers(table: Table, column: int) -> bool:
    cell = next((row[column] for row in table.sample if not _is_missing(table, row[column])), "0")
    return is_number(cell)


def _decimal_mark(table: Table) -> str:
    """For numbers such as 1,234: the one that the other cells use, or else the one that goes with the separator."""
    return table.source.decimal or _sure_mark(table) or ("," if table.grid.separator == ";" else ".")


def _sure_mark(table: Table) -> str | None:
    cells = {cell for row in table.sample for cell in row if "." in cell or "," in cell}
    marks = set(map(decimal_marks, cells)) & {".", ","}
    return marks.pop() if len(marks) == 1 else None


def _numbers_in_bulk(table: Table, columns: Sequence[int]) -> tuple[NDArray[Any], dict[int, NDArray[Any]]]:
    """Large tables are written by programs, whose numbers need none of the care of `_Column`.

    Gives a block of all the columns, and a view of each that it holds rightly: those of plain numbers and gaps.
    """
    if not columns:
        return np.empty((0, 0)), {}
    decimal, markers = _decimal_mark(table), table.source.missing or ()
    everything = table.grid.plain_numbers(columns, decimal, markers)
    block, unread = table.data_rows(everything), set()
    if np.isnan(block.sum()):
        rows, places = np.nonzero(np.isnan(everything))
        distinct, codes = table.grid.other_cells(columns, decimal, markers)
        is_data = table.kept[rows]
        rows, places, codes = np.searchsorted(table.indices, rows[is_data]), places[is_data], codes[is_data]
        by_column = np.argsort(places, kind="stable")
        found, starts = np.unique(places[by_column], return_index=True)
        for place, own in zip(found, np.split(by_column, starts[1:]), strict=True):
            gaps = _Column(table, columns[place], Texts(distinct, codes[own]), rows[own])
            if gaps.are_gaps(len(block)):
                block[gaps.rows, place] = gaps.values()
            else:
                block[:, place] = 0
                unread.add(place)
    block = _whole_if_written_so(table, [c for i, c in enumerate(columns) if i not in unread], block)
    return block, {column: block[:, i] for i, column in enumerate(columns) if i not in unread}


def _whole_if_written_so(table: Table, columns: Sequence[int], values: NDArray[Any]) -> NDArray[Any]:
    if any(_FRACTION.search(row[column]) for row in table.sample for column in columns):
        return values
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    return whole if np.array_equal(whole, values) else values


def _each_column(table: Table, columns: Sequence[int]) -> Iterator[_Column]:
    if columns:
        distinct, codes = table.texts(columns)
        for i, column in enumerate(columns):
            yield _Column(table, column, Texts(distinct, codes[:, i]), np.arange(len(codes)))


def _class_key(name: str) -> str:
    """What two spellings of one class share. Single letters, such as `c` and `C`, are codes and differ."""
    return (name.casefold().rstrip(".") or name) if len(name) > 1 else name


class _Column:
    """Cells of one column. Each different text is read once."""

    def __init__(self, table: Table, column: int, cells: Texts, rows: NDArray[Any]) -> None:
        self.table, self.column, self.source, self.rows = table, column, table.source, rows
        used, first, counts = np.unique(cells.codes, return_index=True, return_counts=True)
        order = np.argsort(first)  # So that an error is about the earliest row.
        renumbered = np.zeros(len(cells.distinct), cells.codes.dtype)
        renumbered[used[order]] = np.arange(len(used))
        self.codes, self.first_rows = renumbered[cells.codes], rows[first[order]]
        self.raw = [cells.distinct[code] for code in used[order].tolist()]
        self.cleaned = [clean(cell) for cell in self.raw]
        self.counts: Counter[str] = Counter()
        for cell, count in zip(self.cleaned, counts[order].tolist(), strict=True):
            self.counts[cell] += count
        # The decimal marks under which each is a number.
        self.marks = {cell: "" if _is_missing(table, cell) else decimal_marks(cell) for cell in self.counts}
        self.words = [cell for cell, marks in self.marks.items() if not marks and not _is_missing(table, cell)]

    @property
    def _name(self) -> str:
        return f"column {self.table.column_name(self.column)} of {self.table.grid.name}"

    def _error(self, cell: str, problem: str, help: str) -> TflError:
        row = int(self.first_rows[self.cleaned.index(cell)])
        if row == 0 and self.table.header and not any(map(is_number, self.table.sample[0])):
            help += "; a row of units, or a second header, must go"
        place = self.table.place(row)
        return TflError(f"row {place.line}, {self._name} {problem}", place, help, "data")

    def _is_text(self, other_numbers: int = 0) -> bool:
        numbers = other_numbers + sum(count for cell, count in self.counts.items() if self.marks[cell])
        return sum(self.counts[word] for word in self.words) > numbers

    def are_gaps(self, length: int) -> bool:
        """Whether these cells can be read apart from the plain numbers that make up the rest of the column."""
        has_digits = any(marks and _DIGIT.search(cell) for cell, marks in self.marks.items())
        return not has_digits and not self._is_text(length - len(self.rows))

    def numbers(self, classes: Classes, key: str) -> NDArray[Any]:
        return self._spread(self._class_numbers(classes, key)) if key in classes or self._is_text() else self.values()

    def _spread(self, values: Mapping[str, float]) -> NDArray[Any]:
        return np.asarray(array_of([values[cell] for cell in self.cleaned], str(self.source))[self.codes])

    def _fill(self, cell: str) -> str:
        if self.source.fill is None:
            raise self._error(
                cell, f"has no value: {cell}" if cell else "is blank", "fill it in, or give the source a fill value"
            )
        return clean(self.source.fill)

    def values(self) -> NDArray[Any]:
        for word in self.words:
            help = f"correct it, or if it marks a gap say missing: [{word!r}] in the source"
            raise self._error(word, f"holds {word!r} among numbers", help)
        decimal, values = self._own_decimal_mark(), {}
        for cell, marks in self.marks.items():
            if marks and decimal not in marks:
                raise self._error(
                    cell, f"holds {cell}, where the decimal mark is {decimal!r}", "use one decimal mark throughout"
                )
            values[cell] = number_of(cell, decimal) if marks else self._fill_number(cell)
        return self._spread(values)

    def _fill_number(self, cell: str) -> float:
        fill = re.sub(r"\.(?=inf|nan)", "", self._fill(cell).lower())  # YAML writes .nan.
        if "." not in decimal_marks(fill):
            message = f"fill must be a number for this column, not {self.source.fill}"
            raise TflError(message, self.source.location, code="data")
        return number_of(fill)

    def _own_decimal_mark(self) -> str:
        doubtful = [cell for cell, marks in self.marks.items() if marks == ".," and ("." in cell or "," in cell)]
        sure = next((marks for marks in self.marks.values() if len(marks) == 1), None)
        if self.source.decimal or sure or not doubtful:
            return self.source.decimal or sure or "."
        usual = _decimal_mark(self.table)
        if _sure_mark(self.table):
            return usual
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
        names = [cell for cell in self.marks if cell and cell not in (self.source.missing or ())]
        fill = clean(self.source.fill or "")
        if all(map(is_quantity, self.words)):
            problem = f"holds {self.words[0]!r}, an amount or date that is no plain number"
            raise self._error(self.words[0], problem, "save it as a number")
        for raw, name in zip(self.raw, self.cleaned, strict=True):
            if "\n" in raw.strip() and self.table.grid.separator in raw:
                raise self._error(name, "holds several lines", "check its quotes")
        number = next((name for name in names if self.marks[name] and _DIGIT.search(name)), None)
        if number and self.source.missing is None:
            help = f"if words mark gaps, say missing: [{self.words[0]!r}] in the source; if not, say missing: []"
            announce(f"{self._name} is mostly text, so it is read as classes, and {number} as one of them", help)
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(_class_key(name), name)) != name:
                raise self._error(name, f"holds {name!r}, and other rows hold {other!r}", "spell each class one way")
        return sorted({*names, fill} if fill and not _CLASS_NUMBER.fullmatch(fill) else names)
