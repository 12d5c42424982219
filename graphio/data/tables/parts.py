"""Reads a table a part at a time, so that one of any length needs no more memory than a short one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO, cast

from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.records import RECORD_SUFFIXES, is_parquet, record_grids
from tfl.graphio.data.tables.separators import read_grid
from tfl.graphio.data.tables.table import read_table
from tfl.graphio.data.tensors.file_bytes import file_contents, stream_of
from tfl.graphio.data.tensors.readers import format_suffix
from tfl.graphio.files import reading
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.text import streamed_pieces

# A part takes about twenty times its text in memory, and a few hundredths of a second to set up.
PART_CHARACTERS, PART_ROWS = 2**23, 100_000


class _LaterPart(Grid):
    """It is written as the first part was, whatever its own rows would suggest."""

    has_header = False

    def settle(self, source: Source) -> Source:
        return replace(source, header=self.has_header)


def table_parts(path: str, source: Source, is_whole: bool) -> Iterator[Grid]:
    """Each part begins with the header, if the table has one. With `is_whole` there is just one."""
    name, data = "standard input" if path == "-" else path, file_contents(path)
    if format_suffix(path) in RECORD_SUFFIXES or is_parquet(data):
        yield from record_grids(data, path, name, source, None if is_whole else PART_ROWS)
        return
    is_plain = path != "-" and os.path.isfile(path) and os.path.getsize(path) == len(data)
    with contextlib.ExitStack() as stack:
        with reading(path):  # A mapping would count as memory once it has been read.
            file = stack.enter_context(open(path, "rb")) if is_plain else cast(BinaryIO, stream_of(data))
        pieces = streamed_pieces(file, name, source.encoding)
        texts = _next_part(pieces, source, is_whole)
        yield (first := read_grid(iter(texts), name, source))
        lines, header = 0, None
        while following := _next_part(pieces, source, is_whole):
            lines += sum(text.count("\n") for text in texts)
            header = _header_line(first, source) if header is None else header
            texts, quotes = following, False if first.stray_quote else source.quotes
            part = _LaterPart(name, [header + texts[0], *texts[1:]], first.separator, quotes, lines - bool(header))
            part.has_header = bool(header)
            if not part.blank[bool(header) :].all():
                yield part


def _next_part(pieces: Iterator[str], source: Source, is_whole: bool) -> list[str]:
    """It ends outside any quotes, and not with an empty line, which may be a row."""
    texts, size, quotes = [], 0, 0
    for piece in pieces:
        texts.append(piece)
        size, quotes = size + len(piece), quotes + piece.count('"') * (source.quotes is not False)
        if size >= PART_CHARACTERS and not is_whole and quotes % 2 == 0 and not piece.endswith("\n\n"):
            break
    return texts


def _header_line(first: Grid, source: Source) -> str:
    names = read_table(first, source).header or []
    cells = ['"' + name.replace('"', '""') + '"' if first.separator in name else name for name in names]
    return first.separator.join(cells) + "\n" if names else ""
