"""A table's cells, before anything is known about its header or its columns. Every format is read as one of these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tables.cells import clean
from tfl.graphio.diagnostics import Location
from tfl.graphio.syntax.data_source import Source

SAMPLE = 200  # How many rows decide a table's layout.
EXACT = 2**53  # A float64 holds every integer below this.
# The cells whose meaning may hang on a convention, in a syntax that Python and DuckDB share.
DAY_AND_MONTH = r"^\W*[0-9][0-9]?[-/.][0-9][0-9]?[-/.]"
MARKED_NUMBER = r"^[^A-DF-Za-df-z]{1,40}$"


class Row(NamedTuple):
    position: int
    cells: list[str]

    def cleaned(self) -> Row:
        return Row(self.position, [clean(cell) for cell in self.cells])


class Texts(NamedTuple):
    """Cells, of which many are alike."""

    distinct: list[str]
    codes: NDArray[Any]  # For each cell, its place in `distinct`.


class Typed(str):
    """A number from a format that has numbers, as Python writes it. No decimal mark applies to it."""


class WholeFile(NamedTuple):
    """What a part of a long table must know of the rest, to be read as the whole would be."""

    spellings: Mapping[str, list[str]]  # By the column's name.
    numeric: Collection[str]  # The columns that begin with numbers.
    earlier: Callable[[], Iterable[Grid]]
    is_last: bool


class Grid(ABC):
    """Every row, whatever its width. A short row gives blanks for the columns that it lacks."""

    name: str
    sizes: NDArray[Any]  # How many cells each row has.
    blank: NDArray[np.bool_]
    ending: str  # The last row that holds anything.
    is_tidy = False  # Whether the format has no room for titles, totals and the like.
    separator = ""  # If it is text.
    whole: WholeFile | None = None  # If it is one of several parts.
    has_header: bool | None = None  # If the format, or an earlier part, says so. The data then has no titles above it.

    @property
    def may_hold_commas(self) -> bool:
        return True

    def settle(self, source: Source) -> Source:
        """The source, with whatever the file's format decides."""
        return source

    def first_rows(self) -> list[Row]:
        """A sample of those that are not blank."""
        return self.rows(np.flatnonzero(~self.blank)[:SAMPLE].tolist())

    @abstractmethod
    def line_of(self, row: int) -> int:
        """Where in the file a row begins, from 1."""

    @abstractmethod
    def place(self, line: int) -> Location: ...

    @abstractmethod
    def rows(self, indices: Sequence[int]) -> list[Row]:
        """`indices` are in rising order, and near each other."""

    @abstractmethod
    def repeats(self, row: int) -> NDArray[np.bool_]:
        """Which rows are the same as this one."""

    def filled_beyond(self, width: int) -> NDArray[np.bool_]:
        """Which rows hold something after that many cells."""
        return np.asarray(self.sizes > width)

    @abstractmethod
    def plain_numbers(self, columns: Sequence[int], decimal: str) -> NDArray[np.float64]:
        """[rows, columns], with NaN for each cell that is not a number as programs write them."""

    @abstractmethod
    def other_cells(self, columns: Sequence[int], decimal: str) -> Texts:
        """The cells for which `plain_numbers` gives NaN, row by row."""

    @abstractmethod
    def cells(self, columns: Sequence[int]) -> NDArray[np.object_]:
        """[rows, columns], for cells that are mostly different."""

    @abstractmethod
    def texts(self, columns: Sequence[int]) -> Texts:
        """Its codes are [rows, columns]."""

    @abstractmethod
    def spellings(self, width: int, first_row: int) -> list[list[str]]:
        """For each column, an example of each way that it writes a number with a mark, and of each day and month."""
