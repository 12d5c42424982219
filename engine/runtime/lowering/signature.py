"""What a step's Program takes and gives, as plain data: no tracer, node or tensor is needed to call it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program.checks import DETAIL, decoded
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import INT64, UINT32, Array, DType
from tfl.engine.program.open_sizes import Assumptions, dimension_in
from tfl.engine.program.sizes import value_of
from tfl.engine.program.storage_formats import Encoding
from tfl.engine.runtime.device import Stored, to_host
from tfl.engine.runtime.lowering.stages import Interlude
from tfl.graphio.diagnostics import Diagnostic

SETTINGS = ("step", "seed", "share", "weight")  # The inputs that every step takes first.


class Share(NamedTuple):
    """The part of a batch that a step computes."""

    first: int = 0
    total: int = 0
    weight: float = 1.0  # In a mean over ranks.


WHOLE = Share()


class Slot(NamedTuple):
    name: str
    dtype: DType
    shape: Shape


class Failure(NamedTuple):
    diagnostic: Diagnostic
    has_detail: bool  # Whether its message has a place for the offending value.


class Signature(NamedTuple):
    """The Program maps [*SETTINGS, *feeds, *read] to [*fetched, *patches' parts, *written, status]."""

    feeds: tuple[Slot, ...]
    read: tuple[Slot, ...]
    written: tuple[Slot, ...]
    layout: list[Any]  # For each fetch: the position of its result, None, or a list of such.
    fixed: dict[str, Array]  # The feeds whose values decided a shape. The Program holds only for those values.
    failures: tuple[Failure, ...]  # What a status other than 0 may mean.
    assumptions: Assumptions | None = None  # If the feeds have open sizes.
    interlude: Interlude | None = None  # If it is a stage that others follow.
    patched: Mapping[str, tuple[int, int]] = {}  # Variables that are written in place, and which results say how.
    encodings: Mapping[str, Encoding] = {}  # Of the variables that are read in a storage format.

    @property
    def input_names(self) -> list[str]:
        return [*SETTINGS, *(slot.name for slot in (*self.feeds, *self.read))]

    def sizes_for(self, feeds: Mapping[str, Array]) -> dict[str, int] | None:
        """The value of each open dimension, or None if the Program does not hold for these feeds."""
        if not all(np.array_equal(feeds[name], value) for name, value in self.fixed.items()):
            return None
        axes = [pair for slot in self.feeds for pair in zip(slot.shape, feeds[slot.name].shape, strict=True)]
        sizes = {name: fed for size, fed in axes if (name := dimension_in(size))}
        if min(sizes.values(), default=1) < 1 or any(value_of(size, sizes) != fed for size, fed in axes):
            return None
        return sizes if self.assumptions is None or self.assumptions.hold_for(sizes) else None

    def arguments(
        self, number: int, seed: int, share: Share, feeds: Mapping[str, Array], read: Sequence[Stored]
    ) -> list[Stored]:
        fed = [feeds[slot.name] for slot in self.feeds]
        return [np.array(number, INT64), *_steady_settings(seed, share), *fed, *read]

    def fetches(self, results: Sequence[Stored]) -> list[Any]:
        return [_filled(layout, results) for layout in self.layout]

    def writes(self, results: Sequence[Stored]) -> dict[str, Stored]:
        values = results[-1 - len(self.written) : -1]
        return {slot.name: value for slot, value in zip(self.written, values, strict=True)}

    def patches(self, results: Sequence[Stored]) -> Iterator[tuple[str, Array, Array]]:
        """The name, the indices and the rows."""
        for name, (indices, rows) in self.patched.items():
            yield name, to_host(results[indices]), to_host(results[rows])

    def failure(self, results: Sequence[Stored], sizes: Mapping[str, int]) -> Diagnostic | None:
        if not (status := int(to_host(results[-1]))):
            return None
        index, detail = decoded(status)
        diagnostic = copy.copy(self.failures[index].diagnostic)
        if self.assumptions:
            diagnostic.message = self.assumptions.filled_in(diagnostic.message, sizes)
        if self.failures[index].has_detail:
            diagnostic.message = diagnostic.message.replace(DETAIL, str(detail))
        return diagnostic


@functools.lru_cache(maxsize=4)
def _steady_settings(seed: int, share: Share) -> list[Array]:
    return [np.array([seed % 2**32, seed // 2**32], UINT32), np.array(share[:2], UINT32), np.array(share.weight)]


def _filled(layout: Any, results: Sequence[Stored]) -> Any:
    if isinstance(layout, list):
        return [_filled(item, results) for item in layout]
    return None if layout is None else to_host(results[layout])
