"""A table's text as rows of cells. DuckDB splits them and converts them in bulk, from a temporary copy in UTF-8."""

from __future__ import annotations

import functools
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.cells import clean
from tfl.graphio.diagnostics import Excerpt, Location, TflError
from tfl.graphio.files import writing
from tfl.graphio.limits import MAX_QUOTED_COLUMNS

SAMPLE = 200  # How many rows decide a table's layout.
# Decoded text holds no NUL, so no file holds these. DuckDB would pass over an empty line, and lose count of the lines.
_EMPTY_LINE, _LAST_LINE, _NO_TEXT = "\0", "\0\0", "\0\1"
_UNSEEN = r"\s\pZ\x00\x{feff}\x{200b}\x{200e}\x{200f}\xad"  # What a blank cell may hold.
_WIDE = 1000  # DuckDB's time to plan a scan grows with the square of its columns, and shows from here on.
_LEAST_BUFFER = 2**21
_EXACT = 2**53  # A float64 holds every integer below this.
_DIGIT_GROUPS = re.compile(r"_(?<=[0-9]_)[0-9]")  # Beginning with the underscore makes the search quick.


class Row(NamedTuple):
    position: int
    cells: list[str]

    def cleaned(self) -> Row:
        return Row(self.position, [clean(cell) for cell in self.cells])


class Texts(NamedTuple):
    """Cells, of which many are alike."""

    distinct: list[str]
    codes: NDArray[Any]  # For each cell, its place in `distinct`.


@functools.cache
def _connection() -> Any:
    import duckdb

    # DuckDB must neither fetch extensions nor spill into the working directory.
    settings = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false", "temp_directory": ""}
    connection = duckdb.connect(config=dict(settings))
    connection.execute("SET enable_progress_bar = false")
    return connection


def _fetch(query: str) -> list[NDArray[Any]]:
    import duckdb

    try:
        return list(_connection().execute(query).fetchnumpy().values())
    except duckdb.OutOfMemoryException:
        raise MemoryError from None


def _literal(text: str) -> str:
    return "decode(unhex('" + text.encode().hex() + "'))"


class Grid:
    """Every row of a text, whatever its width. A short row gives blanks for the columns that it lacks."""

    def __init__(self, name: str, pieces: Iterable[str], separator: str, quotes: bool | None) -> None:
        self.name, self.separator = name, separator
        self.stray_quote: int | None = None  # The line of one that made all quotes count as text.
        self.ending = ""  # The last line that holds anything.
        self._line_count, self._buffer, self._width = 0, _LEAST_BUFFER, 0
        self._has_quotes = self._has_false_numbers = False
        with writing(f"a copy of {name} to {tempfile.gettempdir()}"):
            descriptor, self._path = tempfile.mkstemp(prefix="tfl-")
            weakref.finalize(self, os.unlink, self._path)
            with open(descriptor, "wb") as file:
                file.writelines(map(self._copied, pieces))
                file.write(f"{_LAST_LINE}\n".encode())
        if self._has_quotes and quotes is not False:
            if self._width < _WIDE or not self._unwrap_quotes():
                self._parse_quotes(may_be_text=quotes is None)
        elif self._width >= _WIDE or self._read_fields(self._width + 1, quote="", escape=""):
            self._split_lines()

    def _copied(self, piece: str) -> bytes:
        if self.separator == " ":
            piece = "\n".join(" ".join(line.removeprefix("# ").split()) for line in piece.split("\n"))
        if not piece.endswith("\n"):
            piece += "\n"
        if piece.startswith("\n") or "\n\n" in piece:
            piece = re.sub(r"(?m)^\n", f"{_EMPTY_LINE}\n", piece)
        if '"' in piece and '  "' in piece:  # DuckDB takes one space before a quote, and no more.
            piece = re.sub(rf'(?m)(^|{re.escape(self.separator)}) ++"', r'\1"', piece)
        data = piece.encode(errors="replace")
        self._take_note(piece, data)
        return data

    def _take_note(self, piece: str, data: bytes) -> None:
        """Of what spares a scan, or makes one cheaper."""
        if not self._width:
            widths = sorted(line.count(self.separator) + 1 for line in piece.split("\n", SAMPLE)[:-1])
            self._width = widths[len(widths) // 2]
        self._has_quotes |= '"' in piece
        # DuckDB takes 1_000 and +-1 for numbers.
        self._has_false_numbers |= ("+" in piece and "+-" in piece) or (
            "_" in piece and bool(_DIGIT_GROUPS.search(piece))
        )
        self.ending = piece.rstrip(f'{self.separator}" \t\n\0').rpartition("\n")[2] or self.ending
        self._line_count += data.count(b"\n")
        self._buffer = max(self._buffer, 2 * len(data))  # A row must fit in it.

    def _scan(self, width: int, options: str) -> str:
        columns = ", ".join(f"c{i}: 'VARCHAR'" for i in range(width))
        return (
            f"read_csv({_literal(self._path)}, columns = {{{columns}}}, auto_detect = false, header = false, "
            f"new_line = '\\n', nullstr = {_literal(_NO_TEXT)}, hive_partitioning = false, "
            f"max_line_size = {self._buffer}, buffer_size = {2 * self._buffer}, {options})"
        )

    def _read_fields(self, width: int, quote: str, escape: str) -> str | None:
        """Reads rows of up to `width` cells, or gives DuckDB's reason to refuse them."""
        import duckdb

        separator, fields = _literal(self.separator), [f"c{i}" for i in range(width)]
        # Padding works in parallel only where no quote can hide a line end.
        options = (
            f"delim = {separator}, quote = '{quote}', escape = '{escape}', null_padding = true, parallel = {not quote}"
        )
        size = " ".join(f"WHEN c{i} IS NOT NULL THEN {i + 1}" for i in reversed(range(width)))
        columns = f"concat_ws({separator}, {', '.join(fields)}) AS line, [{', '.join(fields)}] AS cells"
        try:
            self._survey(
                f"(SELECT *, {columns}, CASE {size} ELSE 0 END AS size FROM {self._scan(width, options)})", fields
            )
        except duckdb.InvalidInputException as error:
            return str(error)
        return None

    def _split_lines(self, unwrap: bool = False) -> None:
        """Reads each line as a row, however wide. With `unwrap`, quotes around a whole cell go."""
        cells = f"string_split(c0, {_literal(self.separator)})"
        unwrapped = f"""list_transform({cells}, lambda cell: regexp_replace(cell, '^ *"([^"]*)" *$', '\\1'))"""
        lines = self._scan(1, "delim = chr(0) || chr(2), quote = '', escape = ''")
        self._survey(
            f"(SELECT c0 AS line, {unwrapped if unwrap else cells} AS cells, len({cells}) AS size FROM {lines})"
        )

    def _survey(self, rows: str, fields: Sequence[str] = ()) -> None:
        """`rows` is a query of `line`, `cells` and `size`. Any `fields` are the cells again, and quicker to get."""
        self._rows, self._fields = rows, fields
        # Each field that a scan touches costs time, so only rows up to the last unusual one are looked at whole.
        first, width = fields[0] if fields else "cells[1]", self._width
        fits = f"{fields[width - 1]} IS NOT NULL AND {fields[width]} IS NULL" if fields else f"size = {width}"
        usual, self._first_hashes, ends = _fetch(
            f"SELECT coalesce({fits} AND ascii({first}) BETWEEN ascii('!') AND ascii('~'), false), hash({first}), "
            f"{first} IS NOT DISTINCT FROM {_literal(_LAST_LINE)} FROM {rows}"
        )
        self._is_whole = bool(ends[-1:].any())
        self.sizes, self.blank = np.where(ends, np.int32(1), np.int32(width)), ends
        if count := int(np.flatnonzero(~usual & ~ends).max(initial=-1)) + 1:
            query = f"SELECT size, {self._is_blank('line')} FROM {rows} LIMIT {count}"
            self.sizes[:count], self.blank[:count] = _fetch(query)

    def _is_blank(self, text: str) -> str:
        return f"regexp_full_match({text}, '[{_UNSEEN}\\x{{{ord(self.separator):x}}}]*')"

    def _unwrap_quotes(self) -> bool:
        """Splits the lines, and says whether that was enough, as it is where no quote hides a separator."""
        self._split_lines(unwrap=True)
        return not self._flags("""list_bool_or(list_transform(cells, lambda cell: ltrim(cell) ^@ '"'))""").any()

    def _parse_quotes(self, may_be_text: bool) -> None:
        row = self._first_misquoted('"')
        if row and self._first_misquoted("\\"):  # Databases and R write \" where others write "".
            if not may_be_text:
                raise self._quote_error(row, "a quote is out of place")
            self.stray_quote = row
            self._split_lines(unwrap=True)
        elif not self._is_whole:
            raise self._quote_error(self.line_of(max(len(self.sizes) - 1, 0)), "a quote is never closed")

    def _first_misquoted(self, escape: str) -> int | None:
        """Reads the rows, and gives the number of the first whose quotes DuckDB refuses."""
        width = self._width + 1
        while width <= MAX_QUOTED_COLUMNS:
            if (refusal := self._read_fields(width, '"', escape)) is None:
                return None
            if "\nExpected Number of Columns: " not in refusal:
                return int(found[1]) if (found := re.search(r"Line: (\d+)", refusal)) else 1
            width *= 2
        message = f"{self.name} has rows past the limit of {MAX_QUOTED_COLUMNS:,} cells for a table with quotes"
        raise TflError(message, help="save it without quotes, or as .npy", code="limit")

    def _quote_error(self, line: int, problem: str) -> TflError:
        help = "check its quotes; if they are ordinary text, say quotes: false in the source"
        return TflError(f"cannot read row {line}: {problem}", self.place(line), help, "data")

    def _flags(self, condition: str) -> NDArray[np.bool_]:
        return _fetch(f"SELECT coalesce({condition}, false) FROM {self._rows}")[0]

    @functools.cached_property
    def _first_lines(self) -> NDArray[Any]:
        (breaks,) = _fetch(f"SELECT coalesce(len(string_split(line, chr(10))), 1) FROM {self._rows}")
        return np.concatenate([[1], 1 + np.cumsum(breaks)])

    @property
    def _is_a_row_a_line(self) -> bool:
        return len(self.sizes) == self._line_count + 1

    def line_of(self, row: int) -> int:
        """The line of the file on which a row begins, from 1."""
        return row + 1 if self._is_a_row_a_line else int(self._first_lines[row])

    def place(self, line: int) -> Location:
        with open(self._path, "rb") as file:
            found = next((text for number, text in enumerate(file, 1) if number == line), b"")
        text = found.decode().rstrip("\n\0")
        return Location(Excerpt(self.name, line, text), line, 1, len(text))

    def first_rows(self) -> list[Row]:
        """A sample of those that are not blank."""
        return self.rows(np.flatnonzero(~self.blank)[:SAMPLE].tolist())

    def rows(self, indices: Sequence[int]) -> list[Row]:
        """`indices` are in rising order, and near each other."""
        if not indices:
            return []
        count, first = indices[-1] + 1 - indices[0], indices[0]
        query = f"SELECT cells[:size] FROM {self._rows} LIMIT {count} OFFSET {first}"
        found = _connection().execute(query).fetchall()
        return [Row(index, [cell.replace("\0", "") for cell in found[index - first][0]]) for index in indices]

    def repeats(self, row: int) -> NDArray[np.bool_]:
        """Which rows are the same as this one."""
        hashes = self._first_hashes
        if np.count_nonzero(hashes == hashes[row]) > 1:
            (hashes,) = _fetch(f"SELECT hash(cells) FROM {self._rows}")
        return np.asarray(hashes == hashes[row])

    def filled_beyond(self, width: int) -> NDArray[np.bool_]:
        """Which rows hold something after that many cells."""
        beyond = f"array_to_string(cells[{width + 1}:], '')"
        return self._flags(f"size > {width} AND NOT {self._is_blank(beyond)}")

    def swallowed_rows(self) -> NDArray[np.bool_]:
        """Which rows run over several lines that would each be a whole row, were it not for the quotes."""
        if self._is_a_row_a_line:
            return np.zeros(len(self.sizes), bool)
        is_whole = f"len(string_split(part, {_literal(self.separator)})) = size"
        parts = f"list_transform(string_split(line, chr(10)), lambda part: {is_whole})"
        return self._flags(f"contains(line, chr(10)) AND list_bool_and({parts})")

    def _cells(self, columns: Sequence[int]) -> str:
        if self._fields:
            chosen = f"[{', '.join(self._fields[column] for column in columns)}]"
        else:
            chosen = f"list_select(cells, '{[column + 1 for column in columns]}'::BIGINT[])"
        return f"(SELECT unnest({chosen}) AS cell FROM {self._rows})"

    def plain_numbers(self, columns: Sequence[int], decimal: str) -> NDArray[np.float64]:
        """[rows, columns], with NaN for each cell that is not a number as programs write them."""
        (values,) = _fetch(f"SELECT {self._number(decimal)} FROM {self._cells(columns)}")
        values[(values >= _EXACT) | (values <= -_EXACT)] = np.nan
        return values.reshape(-1, len(columns))

    def other_cells(self, columns: Sequence[int], decimal: str) -> Texts:
        """The cells for which `plain_numbers` gives NaN, row by row. To DuckDB, NaN is the largest number."""
        return _texts(f"{self._cells(columns)} WHERE abs({self._number(decimal)}) >= {_EXACT}")

    def _number(self, decimal: str) -> str:
        text = "cell" if decimal == "." else "replace(replace(cell, '.', '?'), ',', '.')"
        if self._has_false_numbers:
            text = f"if(contains(cell, '_') OR contains(cell, '+-'), NULL, {text})"
        return f"coalesce(try_cast({text} AS DOUBLE), 'nan'::DOUBLE)"

    def texts(self, columns: Sequence[int]) -> Texts:
        """Its codes are [rows, columns]."""
        distinct, codes = _texts(self._cells(columns))
        return Texts(distinct, codes.reshape(-1, len(columns)))


def _texts(cells: str) -> Texts:
    connection = _connection()
    try:
        _fetch(f"CREATE TEMP TABLE found AS SELECT coalesce(replace(cell, chr(0), ''), '') AS cell FROM {cells}")
        _fetch("CREATE TYPE text_code AS ENUM (SELECT cell FROM found UNION SELECT '')")
        (distinct,) = _fetch("SELECT unnest(enum_range(NULL::text_code))")
        return Texts(distinct.tolist(), _fetch("SELECT enum_code(cell::text_code) FROM found")[0])
    finally:
        connection.execute("DROP TABLE IF EXISTS found; DROP TYPE IF EXISTS text_code")
