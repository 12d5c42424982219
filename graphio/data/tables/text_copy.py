"""A table's text in a temporary file that DuckDB can read, and what was seen of it on the way there."""

from __future__ import annotations

import os
import re
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.writer import writing

# Decoded text holds no NUL, so no file holds these. DuckDB would pass over an empty line, and lose count of the lines.
EMPTY_LINE, LAST_LINE = "\0", "\0\0"
_DIGIT_GROUPS = re.compile(r"_(?<=[0-9]_)[0-9]")  # Beginning with the underscore makes the search quick.
_ENDING = 2**16  # How many characters of the end are kept.


def temporary_path(owner: object) -> str:
    """A file that lasts as long as `owner`. On Linux it has no name, so a process that is killed leaves nothing."""
    descriptor, path = tempfile.mkstemp(prefix="tfl-")
    weakref.finalize(owner, os.close, descriptor)
    if os.path.exists(nameless := f"/proc/self/fd/{descriptor}"):
        os.unlink(path)
        return nameless
    weakref.finalize(owner, os.unlink, path)
    return path


class Outline(NamedTuple):
    """A few figures for each row."""

    sizes: NDArray[Any]  # Its number of cells, unless it is unusual.
    is_usual: NDArray[np.bool_]  # It surely has that many, and is surely not blank.
    keys: NDArray[Any]  # Equal for equal rows.


class TableCopy:
    def __init__(self, name: str, pieces: Iterable[str], separator: str) -> None:
        self.separator = separator
        self.ending = ""  # The last line that holds anything.
        self.longest_piece = 0
        self.has_quotes = self.has_false_numbers = False
        outlines = []
        with writing(f"a copy of {name} to {tempfile.gettempdir()}"):
            self.path = temporary_path(self)
            with open(self.path, "wb") as file:
                for piece in pieces:
                    data, outline = self._encoded(self._tidied(piece))
                    file.write(data)
                    outlines.append(outline)
                file.write(last := f"{LAST_LINE}\n".encode())
        outlines.append(self._outline(last)[0])
        self.lines = Outline(*map(np.concatenate, zip(*outlines, strict=True)))  # As if every line were a row.

    def line(self, number: int) -> str:
        with open(self.path, "rb") as file:
            return next((text for at, text in enumerate(file, 1) if at == number), b"").decode().rstrip("\n\0")

    def _tidied(self, piece: str) -> str:
        if self.separator == " ":
            piece = "\n".join(" ".join(line.removeprefix("# ").split()) for line in piece.split("\n"))
        if '"' in piece:
            self.has_quotes = True
            # DuckDB takes one space before an opening quote, and no more. One inside a cell is doubled, or ends it.
            if '  "' in piece:
                separator = re.escape(self.separator)
                piece = re.sub(rf'(?m)(^|{separator}) ++"(?!"| *(?:{separator}|$))', r'\1"', piece)
        # DuckDB takes 1_000 and +-1 for numbers.
        if ("_" in piece and _DIGIT_GROUPS.search(piece)) or ("+" in piece and "+-" in piece):
            self.has_false_numbers = True
        self.ending = piece.rstrip(f'{self.separator}" \t\n')[-_ENDING:].rpartition("\n")[2] or self.ending
        return piece if piece.endswith("\n") else piece + "\n"

    def _encoded(self, piece: str) -> tuple[bytes, Outline]:
        data = piece.encode(errors="replace")
        outline, has_empty_lines = self._outline(data)
        if has_empty_lines:
            data = re.sub(rb"(?m)^\n", f"{EMPTY_LINE}\n".encode(), data)
        self.longest_piece = max(self.longest_piece, len(data))
        return data, outline

    def _outline(self, data: bytes) -> tuple[Outline, bool]:
        """That of whole lines, and whether one is empty. Counting here takes a fifth of the time of a scan."""
        codes, mark = np.frombuffer(data, np.uint8), self.separator.encode()[0]
        ends = np.flatnonzero(codes == ord("\n"))
        starts = np.concatenate([[0], ends[:-1] + 1])
        first, lengths = codes[starts], ends - starts
        sizes = np.add.reduceat(codes == mark, starts, dtype=np.int32) + 1
        # A separator of several bytes shares its first with other characters, so then no count is sure.
        is_usual = (first >= ord("!")) & (first <= ord("~")) & (first != mark) & self.separator.isascii()
        return Outline(sizes, is_usual, (lengths << 8 | first).astype(np.uint32)), not lengths.all()
