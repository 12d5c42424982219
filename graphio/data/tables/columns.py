"""Turns a table's columns into numbers, classes or text, and refuses to guess."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.examples import Need
from tfl.graphio.data.folders import in_class_order
from tfl.graphio.data.tables.cells import clean, decimal_marks, is_missing, is_number, is_quantity, number_of
from tfl.graphio.data.tables.conventions import DATE_HELP, SETTLED, date_order, decimal_mark
from tfl.graphio.data.tables.dates import PARTS, is_date, parse_date
from tfl.graphio.data.tables.grid import EXACT, Texts, Typed
from tfl.graphio.data.tables.headers import name_key
from tfl.graphio.data.tables.imputation import filled
from tfl.graphio.data.tables.table import COLUMNS_HELP, Table
from tfl.graphio.data.tensors.literals import array_of
from tfl.graphio.diagnostics import TflError, announce, counted, listed, suggest
from tfl.graphio.syntax.classes import COLUMN_NAMES
from tfl.graphio.syntax.data_source import LEARNT_FILLS

_CELLS_JUDGED = 100  # Enough that a few stray cells do not hide a column of dates.
_USUALLY_SEEN, _MANY_UNSEEN = 0.05, 0.2  # Shares of the rows whose class is unseen: in training, and later.
_CLASS_NUMBER = re.compile(r"-?[0-9]{1,18}")
_DIGIT = re.compile(r"[0-9]")
_FRACTION = re.compile(r"[0-9][.,eE]|[.,][0-9]")


def read_columns(table: Table, need: Need) -> NDArray[Any]:
    """[rows, columns], where a date is several columns. If `need` learns, a class list that it lacks is added."""
    chosen = chosen_columns(table, need)
    if need.as_text:
        distinct, codes = table.texts(chosen)
        return np.asarray(np.array([_as_unicode(text.strip()) for text in distinct], "T")[codes])
    numbers = _numbers(table, chosen, need)
    table.source.learnt[SETTLED] = "yes"
    return numbers


def read_texts(table: Table, need: Need) -> list[list[str]]:
    """Each row's cells as they are, since a space can change a text's tokens."""
    chosen = chosen_columns(table, need)
    distinct, codes = table.texts(chosen)
    rows = np.array(list(map(_as_unicode, distinct)), object)[codes].tolist()
    top = table.grid.first_rows()[0].cells
    # Someone who types a space after each separator does so in the first row too.
    if table.grid.separator and len(top) > 1 and all(cell.startswith(" ") for cell in top[1:]):
        return [[cell.lstrip(" ") for cell in row] for row in rows]
    return list(rows)


def _as_unicode(text: str) -> str:
    """JSON can spell half of a surrogate pair."""
    return str(text) if text.isascii() else text.encode(errors="replace").decode()


def chosen_columns(table: Table, need: Need) -> list[int]:
    chosen = table.select(table.source.columns) or _columns_as_in_training(table, need)
    _note_names(table, chosen)
    return chosen


def _numbers(table: Table, chosen: list[int], need: Need) -> NDArray[Any]:
    source, classes, keys = table.source, need.classes, [str(i) for i in range(len(chosen))]
    unsettled = {
        c: k for c, k in zip(chosen, keys, strict=True) if k not in classes and f"date {k}" not in source.learnt
    }
    likely = {column: key for column, key in unsettled.items() if _holds_numbers(table, column)}
    block, found = _numbers_in_bulk(table, likely, need)
    if len(found) == len(chosen) and source.fill not in LEARNT_FILLS:
        return block
    rest = [
        (c, key)
        for c, key in zip(chosen, keys, strict=True)
        if key in classes or likely.get(c) != key or c not in found
    ]
    cells = _each_column(table, [column for column, _ in rest], need)
    read = {key: column.numbers(key) for (_, key), column in zip(rest, cells, strict=True)}
    parts = []
    for column, key in zip(chosen, keys, strict=True):
        values, name = read[key] if key in read else found[column], table.described(column)
        named = {key: values} if values.ndim == 1 else {f"{key}.{i}": part for i, part in enumerate(values.T)}
        parts += [filled(v, source, need, k, name) if source.fill in LEARNT_FILLS else v for k, v in named.items()]
    if any(part.dtype.kind == "i" and np.abs(part).max() >= EXACT for part in parts):  # Floats would round those.
        parts = list(map(_whole_if_possible, parts))
    return np.stack(parts, axis=1)


def _note_names(table: Table, chosen: Sequence[int]) -> None:
    """Where columns are chosen by number, a later table may still hold them in another order."""
    source, header = table.source, table.header or []
    if len(source.names) < len(source.columns) and len({name_key(name) for name in header if name}) == table.width:
        for position, column in enumerate(chosen):
            source.learnt.setdefault(f"column {position}", header[column])


def column_values(table: Table) -> dict[str, NDArray[Any]]:
    """Each column by name: numbers if that is all that it holds, and else its text."""
    chosen, need = table.all_columns(), Need(gaps_are_nan=True)
    block = table.data_rows(table.grid.plain_numbers(chosen, "."))
    found = {c: _whole_if_written_so(table, [c], block[:, i]) for i, c in enumerate(chosen)}
    careful = [column for column in chosen if np.isnan(found[column]).any() or table.grid.may_hold_commas]
    for cells in _each_column(table, careful, need):
        are_numbers = all(cells.marks.values())
        found[cells.column] = cells.values(str(cells.column)) if are_numbers else np.array(cells.raw, "T")[cells.codes]
    return {table.column_name(column): found[column] for column in chosen}


def _columns_as_in_training(table: Table, need: Need) -> list[int]:
    """A later table may hold the first one's columns in another order, or among others."""
    columns = table.all_columns()
    names = [table.header[column] for column in columns] if table.header else []
    if names and COLUMN_NAMES not in need.classes and need.learns:
        if len({name_key(name) for name in names if name}) == len(names):
            need.classes[COLUMN_NAMES] = names
        return columns
    if not names or COLUMN_NAMES not in need.classes:
        return columns
    known, present = need.classes[COLUMN_NAMES], set(map(name_key, names))
    if lacking := [name for name in known if name_key(name) not in present]:
        message = f"{table.grid.name} lacks what training read: column {listed(lacking)}"
        raise TflError(message, help=f"rename its columns, or {COLUMNS_HELP}", code="data")
    chosen = table.select(known)
    if unknown := sorted(set(columns) - set(chosen)):
        names = [table.column_name(column) for column in unknown]
        message = f"left out of {table.grid.name}, as unknown to training: column {listed(names)}"
        announce(message, COLUMNS_HELP)
    return chosen


def _missing_numbers(table: Table) -> list[float]:
    """-999 marks a gap however a program writes it, also as -999.0."""
    return [number_of(mark) for mark in table.source.missing or () if "." in decimal_marks(mark)]


def _is_missing(table: Table, cell: str) -> bool:
    return is_missing(cell) or cell in (table.source.missing or ())


def _is_gap(table: Table, cell: str) -> bool:
    """Among classes, where `nan` is no number."""
    return _is_missing(table, cell) or cell.lower() == "nan"


def _holds_numbers(table: Table, column: int) -> bool:
    """As far as its first value tells."""
    cell = next((row[column] for row in table.sample if not _is_missing(table, row[column])), "")
    if table.source.classes or (table.source.dates and (not cell or is_date(cell, table.source.date_format))):
        return False
    return is_number(cell or "0")


def _numbers_in_bulk(table: Table, keys: Mapping[int, str], need: Need) -> tuple[NDArray[Any], dict[int, NDArray[Any]]]:
    """Large tables are written by programs, whose numbers need none of the care of `_Column`.

    Gives a block of all the columns, and a view of each that it holds rightly: those of plain numbers and gaps.
    """
    if not (columns := list(keys)):
        return np.empty((0, 0)), {}
    marks = [decimal_mark(table, column, key) for column, key in keys.items()]
    decimal = next(filter(None, marks), ".")
    everything = table.grid.plain_numbers(columns, decimal)
    block, unread = table.data_rows(everything), {i for i, mark in enumerate(marks) if mark not in (None, decimal)}
    if markers := _missing_numbers(table):
        unread |= set(np.flatnonzero(np.isin(block, markers).any(axis=0)).tolist())
    if np.isnan(block.sum()):
        rows, places = np.nonzero(np.isnan(everything))
        distinct, codes = table.grid.other_cells(columns, decimal)
        is_data = table.kept[rows]
        rows, places, codes = np.searchsorted(table.indices, rows[is_data]), places[is_data], codes[is_data]
        by_column = np.argsort(places, kind="stable")
        found, starts = np.unique(places[by_column], return_index=True)
        for place, own in zip(found, np.split(by_column, starts[1:]), strict=True):
            gaps = _Column(table, columns[place], Texts(distinct, codes[own]), rows[own], need)
            if gaps.are_gaps(len(block)):
                block[gaps.rows, place] = gaps.values(keys[columns[place]])
            else:
                unread.add(place)
    block[:, list(unread)] = 0
    block = _whole_if_written_so(table, [c for i, c in enumerate(columns) if i not in unread], block)
    return block, {column: block[:, i] for i, column in enumerate(columns) if i not in unread}


def _whole_if_written_so(table: Table, columns: Sequence[int], values: NDArray[Any]) -> NDArray[Any]:
    if any(_FRACTION.search(row[column]) for row in table.sample for column in columns):
        return values
    return _whole_if_possible(values)


def _whole_if_possible(values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    return whole if np.array_equal(whole, values) else values


def _each_column(table: Table, columns: Sequence[int], need: Need) -> Iterator[_Column]:
    if columns:
        distinct, codes = table.texts(columns)
        for i, column in enumerate(columns):
            yield _Column(table, column, Texts(distinct, codes[:, i]), np.arange(len(codes)), need)


def _without_point_zero(cell: str) -> str:
    """pandas writes 3 as 3.0 in a column that has gaps."""
    return re.sub(r"^(-?[0-9]+)\.0$", r"\1", cell)


def _class_key(name: str) -> str:
    """What two spellings of one class share. Single letters, such as `c` and `C`, are codes and differ."""
    name = _without_point_zero(name)
    name = (name.casefold().rstrip(".") or name) if len(name) > 1 else name
    return {"false": "0", "true": "1"}.get(name, name)


class _Column:
    """Cells of one column. Each different text is read once."""

    def __init__(self, table: Table, column: int, cells: Texts, rows: NDArray[Any], need: Need) -> None:
        self.table, self.column, self.source, self.rows, self.need = table, column, table.source, rows, need
        used, first, counts = np.unique(cells.codes, return_index=True, return_counts=True)
        order = np.argsort(first)  # So that an error is about the earliest row.
        renumbered = np.zeros(len(cells.distinct), cells.codes.dtype)
        renumbered[used[order]] = np.arange(len(used))
        self.codes, self.first_rows = renumbered[cells.codes], rows[first[order]]
        self.raw = [cells.distinct[code] for code in used[order].tolist()]
        has_gaps = self.source.fill or self.source.unseen or self.source.classes  # Which typed formats may hold as NaN.
        self.cleaned = ["" if has_gaps and type(cell) is Typed and cell == "nan" else clean(cell) for cell in self.raw]
        if self.source.classes:
            self.cleaned = list(map(_without_point_zero, self.cleaned))
        self.counts: Counter[str] = Counter()
        for cell, count in zip(self.cleaned, counts[order].tolist(), strict=True):
            self.counts[cell] += count
        # The decimal marks under which each is a number.
        self.marks = {cell: "" if _is_missing(table, cell) else decimal_marks(cell) for cell in self.counts}
        self.words = [cell for cell, marks in self.marks.items() if not marks and not _is_missing(table, cell)]

    @property
    def _name(self) -> str:
        return self.table.described(self.column)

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

    def numbers(self, key: str) -> NDArray[Any]:
        if self.source.dates and key not in self.need.classes and self._holds_dates(key):
            return self._date_parts(key)
        # Once a table has been read, a column that has no class list is numbers in every later one.
        is_class = key in self.need.classes or self.source.classes or (self._is_text() and not self._is_settled)
        return self._spread(self._class_numbers(key)) if is_class else self.values(key)

    @property
    def _is_settled(self) -> bool:
        return SETTLED in self.source.learnt

    def _holds_dates(self, key: str) -> bool:
        if self._is_settled:
            return f"date {key}" in self.source.learnt
        first = [cell for cell in self.counts if not _is_missing(self.table, cell)][:_CELLS_JUDGED]
        return 2 * sum(is_date(cell, self.source.date_format) for cell in first) > len(first)

    def _date_parts(self, key: str) -> NDArray[Any]:
        source, parts = self.source, {}
        order = None if source.date_format else date_order(self.table, self.column, key)
        source.learnt.setdefault(f"date {key}", "any order")
        for cell in self.counts:
            if _is_missing(self.table, cell):
                parts[cell] = [self._fill_number(cell)] * len(source.dates)
            elif date := parse_date(_without_point_zero(cell), order, source.date_format):
                parts[cell] = [PARTS[part](date) for part in source.dates]
            else:
                raise self._error(cell, f"holds {cell!r} among dates", f"correct it; {DATE_HELP}")
        return np.asarray(np.array([parts[cell] for cell in self.cleaned], np.float64)[self.codes])

    def _spread(self, values: Mapping[str, float]) -> NDArray[Any]:
        return np.asarray(array_of([values[cell] for cell in self.cleaned], str(self.source))[self.codes])

    def _fill(self, cell: str) -> str:
        if self.source.fill is None:
            raise self._error(
                cell,
                f"has no value: {cell}" if cell else "is blank",
                "fill it in, or give the source a fill value, or fill: mean, or for a label skip_gaps: true",
            )
        return clean(self.source.fill)

    def values(self, key: str) -> NDArray[Any]:
        for word in self.words:
            help = f"correct it, or if it marks a gap say missing: [{word!r}] in the source"
            raise self._error(word, f"holds {word!r} among numbers", help)
        # The mean or median of a column of true and false lies from 0 to 1.
        truth = next((cell for cell in self.counts if cell.lower() in ("true", "false")), None)
        if truth and not 0 <= number_of(self.source.learnt.get(f"fill {key}", "0")) <= 1:
            raise self._error(truth, f"holds {truth}, where training had numbers", "give a number")
        cells = [(cell, type(raw) is Typed) for cell, raw in zip(self.cleaned, self.raw, strict=True)]
        written = [cell for cell, is_typed in cells if self.marks[cell] and not is_typed]
        decimal, markers = decimal_mark(self.table, self.column, key, written) or ".", _missing_numbers(self.table)
        for cell in (cell for cell in written if decimal not in self.marks[cell]):
            problem = f"holds {cell}, where the decimal mark is {decimal!r}"
            raise self._error(cell, problem, "use one decimal mark throughout")

        def value(cell: str, is_typed: bool) -> float:
            number = number_of(cell, "." if is_typed else decimal) if self.marks[cell] else None
            is_gap = number is None or number in markers or (math.isnan(number) and self.source.fill is not None)
            return self._fill_number(cell) if is_gap or number is None else number

        numbers = [value(*cell) for cell in cells]
        if any(type(number) is int and abs(number) >= EXACT for number in numbers):  # Floats would round those.
            numbers = [int(number) if abs(number) < EXACT and number % 1 == 0 else number for number in numbers]
        return np.asarray(array_of(numbers, str(self.source))[self.codes])

    def _fill_number(self, cell: str) -> float:
        stays_a_gap = self.source.skip_gaps or (self.source.fill is None and self.need.gaps_are_nan)
        if self.source.fill in LEARNT_FILLS or stays_a_gap:
            return math.nan
        fill = re.sub(r"\.(?=inf|nan)", "", self._fill(cell).lower())  # YAML writes .nan.
        if "." not in decimal_marks(fill):
            message = f"fill must be a number for this column, not {self.source.fill}"
            raise TflError(message, self.source.location, code="data")
        return number_of(fill)

    def _class_numbers(self, key: str) -> Mapping[str, float]:
        if key not in self.need.classes:
            self.need.classes[key] = self._new_classes()
            if any(type(raw) is Typed and cell for raw, cell in zip(self.raw, self.cleaned, strict=True)):
                self.source.learnt[f"typed {key}"] = "yes"
        names = self.need.classes[key]
        known = {clean(name): i for i, name in enumerate(names)}
        spelled = {_class_key(name): i for name, i in known.items()}
        # A single letter may be in the other case, unless that is a class too.
        spelled = {name.swapcase(): i for name, i in known.items() if len(name) == 1} | spelled
        number = {cell: spelled[_class_key(cell)] for cell in self.marks if _class_key(cell) in spelled} | known
        self._match_by_value(known, f"typed {key}" in self.source.learnt)
        others = [cell for cell in dict.fromkeys(self.cleaned) if cell not in number]
        if self.source.unseen and (unseen := [cell for cell in others if not _is_gap(self.table, cell)]):
            self._watch_unseen(key, unseen)
        return number | {cell: self._stand_in(cell, number, names) for cell in others}

    def _watch_unseen(self, key: str, unseen: Sequence[str]) -> None:
        """If a column that seldom had them in training has many, its values have probably been renamed."""
        chosen = set(unseen)
        count = int(np.array([cell in chosen for cell in self.cleaned])[self.codes].sum())
        if not self._is_settled and count > _USUALLY_SEEN * len(self.codes):
            self.source.learnt[f"rare {key}"] = "yes"
        elif self._is_settled and count > _MANY_UNSEEN * len(self.codes) and f"rare {key}" not in self.source.learnt:
            message = f"in {count:,} of {counted(len(self.codes), 'row')}, {self._name} holds what training seldom or "
            message += f"never saw, such as {unseen[0]!r}"
            announce(
                message, f"the model cannot tell those apart; it knows {listed(self.need.classes[key][1:], most=5)}"
            )

    def _match_by_value(self, names: Collection[str], are_typed: bool) -> None:
        """A program that gives cells a type makes 420 of the code 00420, and any may write 1,5 for 1.50."""
        if not (unknown := [i for i, cell in enumerate(self.cleaned) if self.marks[cell] and cell not in names]):
            return
        fractions = {i for i in unknown if self.source.classes and _FRACTION.search(self.cleaned[i])}
        # A number that is shorter than every code has lost its zeros, as on its way through pandas.
        shortest = min((len(name) for name in names if name.isdecimal()), default=0)
        short = {i for i in unknown if self.cleaned[i].isdecimal() and len(self.cleaned[i]) < shortest}
        unknown = [i for i in unknown if are_typed or i in fractions or i in short or type(self.raw[i]) is Typed]
        by_value = defaultdict[float, set[str]](set)
        for name in names if unknown else ():
            for mark in decimal_marks(name)[: 1 if are_typed else 2]:
                by_value[number_of(name, mark)].add(name)
        for i in unknown:
            marks = "." if type(self.raw[i]) is Typed else self.marks[self.cleaned[i]]
            if len(alike := {name for mark in marks for name in by_value[number_of(self.cleaned[i], mark)]}) == 1:
                (self.cleaned[i],) = alike

    def _stand_in(self, cell: str, number: Mapping[str, int], names: Sequence[str]) -> float:
        """For a gap, or a class that has no number."""
        source = self.source
        if _is_gap(self.table, cell) and (
            source.skip_gaps or (source.fill in LEARNT_FILLS and source.fill not in number)
        ):
            return math.nan
        if source.unseen and clean(source.unseen) in number:
            return number[clean(source.unseen)]
        if cell and (source.fill is None or (source.fill in LEARNT_FILLS and source.fill not in number)):
            raise self._error(cell, f"holds {cell!r}, a class that training did not see", suggest(cell, names))
        fill = self._fill(cell)
        if fill not in number and not _CLASS_NUMBER.fullmatch(fill):
            message = f"fill must be a class or a number, not {fill}"
            raise TflError(message, source.location, suggest(fill, names), "data")
        return number[fill] if fill in number else int(fill)

    def _new_classes(self) -> list[str]:
        source, need = self.source, self.need
        names = [cell for cell in self.marks if cell and cell not in (source.missing or ())]
        if source.unseen and source.classes:  # Then `Male` and `male` are taken as one, in the commonest spelling.
            usual = {_class_key(name): name for name in sorted(names, key=self.counts.__getitem__)}
            self.cleaned = [usual.get(_class_key(cell), cell) for cell in self.cleaned]
            names = list(usual.values())
        self._check_classes(names)
        need.require_learning(f"class list for {self._name}")
        if source.unseen:  # A class that only validation holds is unseen, as it would be in a later table.
            seen: Counter[str] = Counter()
            counts = np.bincount(self.codes[need.training_rows(len(self.codes))], minlength=len(self.cleaned))
            for cell, count in zip(self.cleaned, counts.tolist(), strict=True):
                seen[cell] += count
            common = {name for name in names if seen[name] >= source.min_count}
            return [clean(source.unseen), *in_class_order(common - {clean(source.unseen)})]
        fill = "" if source.fill in LEARNT_FILLS else clean(source.fill or "")
        return in_class_order({*names, fill} if fill and not _CLASS_NUMBER.fullmatch(fill) else set(names))

    def _check_classes(self, names: Sequence[str]) -> None:
        if all(map(is_quantity, self.words)) and not self.source.classes:
            problem = f"holds {self.words[0]!r}, an amount or date that is no plain number"
            help = "say what it becomes, as in dates: [month, weekday]" if is_date(self.words[0]) else None
            raise self._error(self.words[0], problem, help or "save it as a number")
        for raw, name in zip(self.raw, self.cleaned, strict=True):
            if "\n" in raw.strip() and (self.table.grid.separator or "\0") in raw:
                raise self._error(name, "holds several lines", "check its quotes")
        numbers = [name for name in names if self.marks[name] and _DIGIT.search(name)]
        if len(numbers) >= len(self.words) > 0 and self.source.missing is None and not self.source.classes:
            help = f"if words mark gaps, say missing: [{self.words[0]!r}] in the source; if not, say missing: []"
            raise self._error(numbers[0], f"holds {numbers[0]} among words, so it could be numbers or classes", help)
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(_class_key(name), name)) != name:
                raise self._error(name, f"holds {name!r}, and other rows hold {other!r}", "spell each class one way")
