"""A table's text as rows of cells. DuckDB splits them and converts them in bulk."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tables.grid import DAY_AND_MONTH, EXACT, MARKED_NUMBER, SAMPLE, Grid, Row, Texts
from tfl.graphio.data.tables.text_copy import LAST_LINE, Outline, TableCopy
from tfl.graphio.diagnostics import Excerpt, Location, TflError
from tfl.graphio.limits import MAX_QUOTED_COLUMNS

_NO_TEXT = "\0\1"  # Decoded text holds no NUL, so this is no cell.
_UNSEEN = r"\s\pZ\x00\x{feff}\x{200b}\x{200e}\x{200f}\xad"  # What a blank cell may hold.
_WIDE = 1000  # DuckDB's time to plan a scan grows with the square of its columns, and shows from here on.
_LEAST_BUFFER = 2**21


_local = threading.local()


def connection() -> Any:
    """This thread's, since a connection serves one query at a time."""
    import duckdb

    if not hasattr(_local, "database"):
        # DuckDB must neither fetch extensions nor spill into the working directory.
        settings = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false", "temp_directory": ""}
        _local.database = duckdb.connect(config=dict(settings))
        _local.database.execute("SET enable_progress_bar = false")
    return _local.database


def _fetch(query: str) -> list[NDArray[Any]]:
    import duckdb

    try:
        return list(connection().execute(query).fetchnumpy().values())
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except RuntimeError as error:
        if "interrupted" not in str(error):
            raise
        connection().interrupt()
        raise KeyboardInterrupt from None  # DuckDB drops whatever the signal's handler raised.


def sql_text(text: str) -> str:
    return "decode(unhex('" + text.encode(errors="replace").hex() + "'))"


class TextGrid(Grid):
    def __init__(
        self, name: str, pieces: Iterable[str], separator: str, quotes: bool | None, lines_before: int = 0
    ) -> None:
        """`lines_before` is for a later part of a file."""
        self.name, self.separator, self.lines_before = name, separator, lines_before
        self.stray_quote: int | None = None  # The line of one that made all quotes count as text.
        self._copy = copy = TableCopy(name, pieces, separator)
        self.ending, widths = copy.ending, copy.lines.sizes
        self._width, widest = int(np.sort(widths[:SAMPLE])[len(widths[:SAMPLE]) // 2]), int(widths.max())
        if copy.has_quotes and quotes is not False:
            if self._width < _WIDE or not self._unwrap_quotes():
                self._parse_quotes(may_be_text=quotes is None)
            return
        if widest < _WIDE:
            self._use_fields(widest, quote="", escape="")
        else:
            self._use_lines()
        self._survey(copy.lines)

    def _scan(self, width: int, options: str) -> str:
        columns = ", ".join(f"c{i}: 'VARCHAR'" for i in range(width))
        longest_row = max(_LEAST_BUFFER, 2 * self._copy.longest_piece)
        return (
            f"read_csv({sql_text(self._copy.path)}, columns = {{{columns}}}, auto_detect = false, header = false, "
            f"new_line = '\\n', nullstr = {sql_text(_NO_TEXT)}, hive_partitioning = false, "
            f"max_line_size = {longest_row}, buffer_size = {2 * longest_row}, {options})"
        )

    # Each of the next two sets `_rows`, a query of `line`, `cells` and `size`, and `_fields`, which are the cells again
    # as columns of their own if it has those.

    def _use_fields(self, width: int, quote: str, escape: str) -> None:
        """A row has up to `width` cells. Padding works in parallel only where no quote can hide a line end."""
        separator, self._fields = sql_text(self.separator), [f"c{i}" for i in range(width)]
        dialect = f"delim = {separator}, quote = '{quote}', escape = '{escape}'"
        scan = self._scan(width, f"{dialect}, null_padding = true, parallel = {not quote}")
        names = ", ".join(self._fields)
        size = " ".join(f"WHEN c{i} IS NOT NULL THEN {i + 1}" for i in reversed(range(width)))
        self._rows = (
            f"(SELECT *, concat_ws({separator}, {names}) AS line, [{names}] AS cells, CASE {size} ELSE 0 END AS size "
            f"FROM {scan})"
        )

    def _use_lines(self, unwrap: bool = False) -> None:
        """A row is a line, however wide. With `unwrap`, quotes around a whole cell go."""
        cells = f"string_split(c0, {sql_text(self.separator)})"
        unwrapped = f"""list_transform({cells}, lambda cell: regexp_replace(cell, '^ *"([^"]*)" *$', '\\1'))"""
        lines = self._scan(1, "delim = chr(0) || chr(2), quote = '', escape = ''")
        self._fields = []
        self._rows = (
            f"(SELECT c0 AS line, {unwrapped if unwrap else cells} AS cells, len({cells}) AS size FROM {lines})"
        )

    def _survey(self, outline: Outline) -> None:
        """Finds each row's size, and which are blank. Only rows up to the last unusual one need a close look."""
        self.sizes, self.blank, self._keys = outline.sizes.copy(), ~outline.is_usual, outline.keys
        self.sizes[-1:] = 1
        if count := int(np.flatnonzero(self.blank[:-1]).max(initial=-1)) + 1:
            # Only "" leaves nothing of a line. It is how programs write a gap in a table of one column.
            is_blank = self._is_blank("line") + (" AND line <> ''" if self._width == 1 else "")
            query = f"SELECT size, {is_blank} FROM {self._rows} LIMIT {count}"
            self.sizes[:count], self.blank[:count] = _fetch(query)

    def _is_blank(self, text: str) -> str:
        return f"regexp_full_match({text}, '[{_UNSEEN}\\x{{{ord(self.separator):x}}}]*')"

    def _unwrap_quotes(self) -> bool:
        """Splits the lines, and says whether that was enough, as it is where no quote hides a separator."""
        self._use_lines(unwrap=True)
        self._survey(self._copy.lines)
        return not self._flags("""list_bool_or(list_transform(cells, lambda cell: ltrim(cell) ^@ '"'))""").any()

    def _parse_quotes(self, may_be_text: bool) -> None:
        row = self._first_misquoted('"')
        row = row and row + self.lines_before
        # Databases and R write \" where others write "".
        if row and (self.separator == "\\" or self._first_misquoted("\\")):
            if not may_be_text:
                raise self._quote_error(row, "a quote is out of place")
            self.stray_quote = row
            self._unwrap_quotes()
        elif not self._is_closed:
            raise self._quote_error(self.line_of(max(len(self.sizes) - 1, 0)), "a quote is never closed")

    def _first_misquoted(self, escape: str) -> int | None:
        """Reads the rows, and gives the number of the first whose quotes DuckDB refuses."""
        import duckdb

        width = self._width + 1
        fits = f"c{width - 2} IS NOT NULL AND c{width - 1} IS NULL AND ascii(c0) BETWEEN ascii('!') AND ascii('~')"
        while width <= MAX_QUOTED_COLUMNS:
            self._use_fields(width, '"', escape)
            try:
                is_usual, keys, is_last = _fetch(
                    f"SELECT coalesce({fits}, false), hash(c0), c0 IS NOT DISTINCT FROM {sql_text(LAST_LINE)} "
                    f"FROM {self._rows}"
                )
            except duckdb.InvalidInputException as error:
                if "\nExpected Number of Columns: " not in str(error):
                    return int(found[1]) if (found := re.search(r"Line: (\d+)", str(error))) else 1
                width *= 2
            else:
                self._is_closed = bool(is_last[-1:].any())  # An open quote swallows the last line.
                self._survey(Outline(np.full(len(keys), self._width, np.int32), is_usual, keys))
                return None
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
        return len(self.sizes) == len(self._copy.lines.sizes)

    def line_of(self, row: int) -> int:
        return self.lines_before + (row + 1 if self._is_a_row_a_line else int(self._first_lines[row]))

    def place(self, line: int) -> Location:
        text = self._copy.line(line - self.lines_before)
        return Location(Excerpt(self.name, line, text), line, 1, len(text))

    @property
    def may_hold_commas(self) -> bool:
        return self.separator != "," or self._copy.has_quotes

    def rows(self, indices: Sequence[int]) -> list[Row]:
        if not indices:
            return []
        count, first = indices[-1] + 1 - indices[0], indices[0]
        (found,) = _fetch(f"SELECT cells[:size] FROM {self._rows} LIMIT {count} OFFSET {first}")
        return [Row(index, [cell.replace("\0", "") for cell in found[index - first]]) for index in indices]

    def repeats(self, row: int) -> NDArray[np.bool_]:
        hashes = self._keys
        if np.count_nonzero(hashes == hashes[row]) > 1:
            (hashes,) = _fetch(f"SELECT hash(cells) FROM {self._rows}")
        return np.asarray(hashes == hashes[row])

    def filled_beyond(self, width: int) -> NDArray[np.bool_]:
        beyond = f"array_to_string(cells[{width + 1}:], '')"
        return self._flags(f"size > {width} AND NOT {self._is_blank(beyond)}")

    def swallowed_rows(self) -> NDArray[np.bool_]:
        """Which rows run over several lines that would each be a whole row, were it not for the quotes."""
        if self._is_a_row_a_line:
            return np.zeros(len(self.sizes), bool)
        is_whole = f"len(string_split(part, {sql_text(self.separator)})) = size"
        parts = f"list_transform(string_split(line, chr(10)), lambda part: {is_whole})"
        return self._flags(f"contains(line, chr(10)) AND list_bool_and({parts})")

    def _cells(self, columns: Sequence[int]) -> str:
        if self._fields:
            chosen = f"[{', '.join(self._fields[column] for column in columns)}]"
        else:
            chosen = f"list_select(cells, '{[column + 1 for column in columns]}'::BIGINT[])"
        return f"(SELECT unnest({chosen}) AS cell FROM {self._rows})"

    def plain_numbers(self, columns: Sequence[int], decimal: str) -> NDArray[np.float64]:
        (values,) = _fetch(f"SELECT {self._number(decimal)} FROM {self._cells(columns)}")
        values[(values >= EXACT) | (values <= -EXACT)] = np.nan
        return values.reshape(-1, len(columns))

    def other_cells(self, columns: Sequence[int], decimal: str) -> Texts:
        """To DuckDB, NaN is the largest number."""
        return _texts(f"{self._cells(columns)} WHERE abs({self._number(decimal)}) >= {EXACT}")

    def _number(self, decimal: str) -> str:
        text = "cell" if decimal == "." else "replace(replace(cell, '.', '?'), ',', '.')"
        if self._copy.has_false_numbers:
            text = f"if(contains(cell, '_') OR contains(cell, '+-'), NULL, {text})"
        return f"coalesce(try_cast({text} AS DOUBLE), 'nan'::DOUBLE)"

    def spellings(self, width: int, first_row: int) -> list[list[str]]:
        cells = f"SELECT unnest(cells[:{width}]) AS cell, unnest(range({width})) AS place"
        # Translating digits is slow, so a few figures stand for the form of a plain fraction, which most cells are.
        plain = (
            "CASE WHEN regexp_full_match(cell, '-?[0-9]{1,20}[.][0-9]{1,18}') THEN 256 * strlen(cell) "
            "+ 4 * instr(cell, '.') + 2 * prefix(cell, '-')::INT + (prefix(cell, '0') OR prefix(cell, '-0'))::INT END"
        )
        is_marked = f"(contains(cell, '.') OR contains(cell, ',')) AND regexp_matches(cell, '{MARKED_NUMBER}')"
        form = (
            "CASE WHEN plain IS NOT NULL THEN '' "
            f"WHEN regexp_matches(cell, '{DAY_AND_MONTH}') THEN regexp_extract(cell, '{DAY_AND_MONTH}') "
            f"WHEN {is_marked} THEN translate(cell, '123456789', '000000000') "
            "|| contains(' ' || ltrim(cell, ' +-('), ' 0') END"
        )
        rows = f"({cells} FROM (SELECT cells FROM {self._rows} OFFSET {first_row}))"
        places, examples = _fetch(
            f"SELECT place, min(cell) FROM (SELECT *, {plain} AS plain, {form} AS form FROM {rows}) "
            "GROUP BY place, plain, form HAVING form IS NOT NULL ORDER BY ALL"
        )
        found: list[list[str]] = [[] for _ in range(width)]
        for place, example in zip(places.tolist(), examples.tolist(), strict=True):
            found[place].append(example)
        return found

    def cells(self, columns: Sequence[int]) -> NDArray[np.object_]:
        return _fetch(f"SELECT coalesce(replace(cell, chr(0), ''), '') FROM {self._cells(columns)}")[0].reshape(
            -1, len(columns)
        )

    def texts(self, columns: Sequence[int]) -> Texts:
        distinct, codes = _texts(self._cells(columns))
        return Texts(distinct, codes.reshape(-1, len(columns)))


def _texts(cells: str) -> Texts:
    try:
        _fetch(f"CREATE TEMP TABLE found AS SELECT coalesce(replace(cell, chr(0), ''), '') AS cell FROM {cells}")
        _fetch("CREATE TYPE text_code AS ENUM (SELECT cell FROM found UNION SELECT '')")
        (distinct,) = _fetch("SELECT unnest(enum_range(NULL::text_code))")
        return Texts(distinct.tolist(), _fetch("SELECT enum_code(cell::text_code) FROM found")[0])
    finally:
        connection().execute("DROP TABLE IF EXISTS found; DROP TYPE IF EXISTS text_code")
