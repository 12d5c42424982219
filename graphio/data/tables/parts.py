"""Opens a table of any format, whole or a part at a time, so that a long one needs no more memory than a short one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import IO

from tfl.graphio.data.tables.cell_grid import RecordGrid
from tfl.graphio.data.tables.grid import SAMPLE, Grid, WholeFile
from tfl.graphio.data.tables.parquet import ParquetFile, is_parquet
from tfl.graphio.data.tables.records import (
    begins_with_record,
    is_one_json_value,
    is_record_list,
    json_lines_grids,
    json_list_grid,
)
from tfl.graphio.data.tables.separators import read_grid
from tfl.graphio.data.tables.table import read_table
from tfl.graphio.data.tables.text_grid import TextGrid
from tfl.graphio.data.tables.workbooks import sheet_grid
from tfl.graphio.data.tensors.file_bytes import Contents, stream_of
from tfl.graphio.data.tensors.readers import format_suffix
from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import reading
from tfl.graphio.input_watch import reading_slowly, require_unchanged
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.markdown import unfenced
from tfl.graphio.text import text_pieces

_JSON_LINES, _PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
TYPED_SUFFIXES = (".xlsx", *_PARQUET, *_JSON_LINES)
TABLE_SUFFIXES = (".csv", ".tsv", *TYPED_SUFFIXES)
# A part takes about twenty times its text in memory, and a few hundredths of a second to set up.
PART_CHARACTERS, PART_ROWS = 2**23, 100_000
_NOT_LAST = WholeFile({}, (), list, is_last=False)


class TableFile:
    def __init__(self, data: Contents, path: str, source: Source) -> None:
        self.data, self.path, self.source = data, path, source
        self.name, self.suffix = "standard input" if path == "-" else path, format_suffix(path)
        self._parquet = ParquetFile(data, self.name) if self.suffix in _PARQUET or is_parquet(data) else None
        self._keys: dict[str, None] = {}  # Of all the records, which a part of them may not show.

    def whole(self) -> Grid:
        (grid,) = self._grids(is_whole=True)
        return grid

    def parts(self) -> Iterator[Grid]:
        """Each begins with the header, if the table has one. A long table is first read once for its spellings."""
        grids, spellings, count = self._grids(), defaultdict[str, list[str]](list), 0
        start = list(itertools.islice(grids, 2))
        if len(start) == 1:
            yield from start
            return
        numeric = None
        for grid in itertools.chain((start.pop(0) for _ in range(2)), grids):
            grid.whole, count = _NOT_LAST, count + 1
            table = read_table(grid, self.source)
            numeric = table.numeric_names() if numeric is None else numeric
            for name, cells in table.own_spellings().items():
                spellings[name] = sorted({*spellings[name], *cells})
            self._keys |= dict.fromkeys(grid.keys if isinstance(grid, RecordGrid) else ())
        for index, grid in enumerate(self._grids()):
            earlier = functools.partial(self._first_parts, index)
            grid.whole = WholeFile(spellings, numeric or (), earlier, index == count - 1)
            if len(grid.sizes) > SAMPLE or read_table(grid, self.source).kept.any():  # The last may hold only a total.
                yield grid

    def _first_parts(self, count: int) -> Iterator[Grid]:
        for grid in itertools.islice(self._grids(), count):
            grid.whole = _NOT_LAST
            yield grid

    def _grids(self, is_whole: bool = False) -> Iterator[Grid]:
        data, name, source, rows = self.data, self.name, self.source, None if is_whole else PART_ROWS
        is_text_table = self.suffix in (".csv", ".tsv")
        if self._parquet:
            yield from self._parquet.grids(rows)
        elif self.suffix in (".xls", ".ods", ".numbers") and b"\0" in bytes(data[:4096]):  # Some exports are text.
            raise TflError(f"{name} is a workbook that tfl does not read", help="save it as .xlsx", code="format")
        elif self.suffix == ".xlsx":
            yield sheet_grid(data, name, source)
        elif not is_text_table and (is_one_json_value(data) or (source.key and begins_with_record(data))):
            yield json_list_grid(data, name, source)
        else:
            with self._opened() as file:
                pieces = map(unfenced, text_pieces(file, name, source.encoding))
                if self.suffix in _JSON_LINES or (
                    not is_text_table and (begins_with_record(data) or is_record_list(data))
                ):
                    yield from json_lines_grids(pieces, name, rows, list(self._keys))
                else:
                    yield from [read_grid(pieces, name, source)] if is_whole else _text_parts(pieces, name, source)
        require_unchanged()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """A mapping would count as memory once it has been read."""
        if (
            len(self.data) > PART_CHARACTERS
            and os.path.isfile(self.path)
            and os.path.getsize(self.path) == len(self.data)
        ):
            with reading(self.path), open(self.path, "rb") as file, reading_slowly(file, self.name):
                yield file
        else:
            yield stream_of(self.data)


def _text_parts(pieces: Iterator[str], name: str, source: Source) -> Iterator[Grid]:
    texts = _next_part(pieces, source)
    yield (first := read_grid(iter(texts), name, source))
    lines, header = 0, None
    while following := _next_part(pieces, source):
        lines += sum(text.count("\n") for text in texts)
        header = _header_line(first, source) if header is None else header
        texts, quotes = following, False if first.stray_quote else source.quotes
        part = TextGrid(name, [header + texts[0], *texts[1:]], first.separator, quotes, lines - bool(header))
        part.has_header = bool(header)
        if not part.blank[bool(header) :].all():
            yield part


def _next_part(pieces: Iterator[str], source: Source) -> list[str]:
    """It ends outside any quotes, and not with an empty line, which may be a row."""
    texts, size, quotes = [], 0, 0
    for piece in pieces:
        texts.append(piece)
        size, quotes = size + len(piece), quotes + piece.count('"') * (source.quotes is not False)
        if size >= PART_CHARACTERS and quotes % 2 == 0 and piece[:-1].rpartition("\n")[2].strip(' "'):
            break
    return texts


def _header_line(first: Grid, source: Source) -> str:
    first.whole = _NOT_LAST
    names = read_table(first, source).header or []
    cells = ['"' + name.replace('"', '""') + '"' if first.separator in name else name for name in names]
    return first.separator.join(cells) + "\n" if names else ""
