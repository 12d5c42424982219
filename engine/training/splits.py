"""Which examples are held out for validation."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import Array
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import LEARNT_FILLS, Source


@dataclass(frozen=True)
class Split:
    share: float = 0.0
    shuffled: bool = False
    span: int = 1  # Of a series: how many rows the windows of one example cover together,
    stride: int = 1  # and how far apart examples begin.
    in_time: bool = False

    def over(self, sources: Collection[Source]) -> Split:
        """Windows that slide, or that hold several columns, are a series in time. Others are pieces of a text."""
        windowed = [source for source in sources if source.window]
        if not windowed:
            return self
        span = max(source.offset + (source.window or 0) for source in windowed)
        stride = min(source.stride or source.window or 1 for source in windowed)
        in_time = any(source.stride or len(source.columns) > 1 or source.fill in LEARNT_FILLS for source in windowed)
        return Split(self.share, self.shuffled, span, stride, in_time or self.in_time)

    def parts(self, count: int) -> tuple[Array, Array]:
        """The examples to train on, and those to hold out: the same whatever the seed, and the last unless shuffled.

        In a series, the examples that share a row with a held-out one are in neither part.
        """
        if not self.share:
            return np.arange(count), np.arange(0)
        held, gap = max(1, round(count * self.share)), ceil_div(self.span, self.stride) - 1 if self.in_time else 0
        if held + gap >= count:
            others = f", and the {gap} whose windows overlap them," if gap else ""
            raise TflError(f"holding out {self.share} of {count} examples{others} leaves none to train on", code="data")
        rows = np.random.default_rng(0).permutation(count) if self.shuffled and not self.in_time else np.arange(count)
        return np.sort(rows[: -held - gap]), np.sort(rows[-held:])

    def training_examples(self, count: int) -> Array | slice:
        return self.parts(count)[0] if self.share else slice(None)

    def training_rows_of_series(self, length: int) -> Array | slice:
        if not self.share or not self.in_time or length < self.span:
            return slice(None)
        return slice(int(self.parts((length - self.span) // self.stride + 1)[0][-1]) * self.stride + self.span)
