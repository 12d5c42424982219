"""Which examples are held out for validation."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tfl.engine.inference.dataset import Dataset
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import Array
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.sources import is_bytes
from tfl.graphio.data.tensors.readers import BINARY_SUFFIXES, format_suffix
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source


class Fold(NamedTuple):
    """Examples by their places in the sources."""

    learning: Array  # Any share for validation is taken from these.
    test: Array
    in_time: bool = False  # Then they are in order of time.

    @property
    def checksum(self) -> str:
        return f"{zlib.crc32(self.test.data, zlib.crc32(self.learning.data)):08x}"


@dataclass(frozen=True)
class Split:
    share: float = 0.0
    shuffled: bool = False
    span: int = 1  # Of a series: how many rows the windows of one example cover together,
    stride: int = 1  # and how far apart examples begin.
    in_time: bool = False
    fold: Fold | None = None

    @property
    def overlap(self) -> int:
        """How many of the examples before one share a row with it."""
        return ceil_div(self.span, self.stride) - 1 if self.in_time else 0

    def over(self, sources: Collection[Source]) -> Split:
        """Windows are of a series in time, unless they are pieces of a text that do not slide."""
        windowed = [source for source in sources if source.window]
        if not windowed:
            return self
        span = max(source.offset + (source.window or 0) for source in windowed)
        stride = min(source.stride or source.window or 1 for source in windowed)
        in_time = not all(_is_text(source) and not source.stride for source in windowed)
        return replace(self, span=span, stride=stride, in_time=in_time)

    def parts(self, count: int) -> tuple[Array, Array]:
        """The examples to train on, and those to hold out: the same whatever the seed, and the last unless shuffled.

        In a series, the examples that share a row with a held-out one are in neither part.
        """
        rows = self.fold.learning if self.fold else np.arange(count)
        if not self.share:
            return rows, rows[:0]
        count, gap = len(rows), self.overlap
        held = max(1, round(count * self.share))
        if held + gap >= count:
            others = f", and the {gap} whose windows overlap them," if gap else ""
            raise TflError(f"holding out {self.share} of {count} examples{others} leaves none to train on", code="data")
        if self.shuffled and not self.in_time and not (self.fold and self.fold.in_time):
            rows = rows[np.random.default_rng(0).permutation(count)]
        return np.sort(rows[: -held - gap]), np.sort(rows[-held:])

    def of(self, data: Dataset) -> tuple[Dataset, Dataset]:
        """The part to train on, and the part to hold out."""
        parts = self.over([column.source for column in data.columns.values()]).parts(data.source_length)
        training, held_out = (replace(data, rows=rows[np.isin(rows, data.rows)]) for rows in parts)
        if not len(training) or (self.share and not len(held_out)):
            raise TflError("so many rows were left out that a part of the data is empty", code="data")
        return training, held_out

    @property
    def holds_out(self) -> bool:
        return bool(self.share or self.fold)

    def training_examples(self, count: int) -> Array | slice:
        return self.parts(count)[0] if self.holds_out else slice(None)

    def training_rows_of_series(self, length: int) -> Array | slice:
        if not self.holds_out or not self.in_time or length < self.span:
            return slice(None)
        return slice(int(self.parts((length - self.span) // self.stride + 1)[0][-1]) * self.stride + self.span)


def _is_text(source: Source) -> bool:
    holds_numbers = format_suffix(source.file) in (*BINARY_SUFFIXES, ".json") or kind_of(source.file) == "sound"
    return source.is_tokenized or (is_bytes(source, source.file) and not holds_numbers)
