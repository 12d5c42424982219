"""Keeps the steps that are traced from a cached graph, so that a later process need not trace them."""

from __future__ import annotations

import functools
import os
import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tfl.devices.cache.arrays import Place, mapped_arrays, store_arrays
from tfl.devices.cache.store import recall, remember
from tfl.engine.graph.nodes import Graph
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.lowering.pickles import NOT_PLAIN_DATA, Parts, parts_of, step_from_bytes, step_to_bytes
from tfl.engine.runtime.lowering.signature import Signature
from tfl.engine.runtime.lowering.traces import Traced, Traces

_T = TypeVar("_T")
_MOST_VARIANTS = 32  # Under one key.
# Initial values are kept only if computing them is slow enough to notice, and slower than reading a disk.
_LEAST_SECONDS, _READ_BYTES_A_SECOND = 0.05, 1e9


class TraceCache(Traces):
    """A key's entry lists its steps' names and the feeds that each holds for, so that only one step is read."""

    keeps_any = True

    def __init__(self, graph: Graph, token: str, setting: object = None) -> None:
        self.graph, self.token, self.setting = graph, token, setting

    def given(self, setting: object) -> TraceCache:
        return TraceCache(self.graph, self.token, setting)

    @functools.cached_property
    def _parts(self) -> Parts:
        return parts_of(self.graph)

    def _index(self, *key: object) -> str:
        """Training learns the lists of classes after the graph is built, and ops use them."""
        return repr((self.token, self.graph.document.classes, *key))

    def found_or(self, key: object, feeds: Mapping[str, Array], afresh: Callable[[], Traced]) -> Traced:
        index = self._index(self.setting, key)
        variants: list[tuple[str, Signature]] = pickle.loads(stored) if (stored := recall("trace", index)) else []
        for name, guard in reversed(variants):
            if (sizes := guard.sizes_for(feeds)) is not None and (step := self._read_step(name)):
                if assumptions := step.signature.assumptions:  # What compiling concludes must hold for these feeds.
                    assumptions.values = {**assumptions.values, **sizes}
                return step
        step = afresh()
        if (places := self._write(name := os.urandom(16).hex(), step)) is None:
            return step
        guard = Signature(step.signature.feeds, (), (), [], step.signature.fixed, (), step.signature.assumptions)
        remember("trace", index, pickle.dumps([*variants[-_MOST_VARIANTS:], (name, guard)]))
        return (self._read_step(name) if places else None) or step  # That copy shares its weights with other steps.

    def values_or(
        self, key: object, afresh: Callable[[], dict[str, Array]], last: Callable[[], bool] = lambda: True
    ) -> dict[str, Array]:
        index = self._index(key)
        values: dict[str, Array] | None = self._read(index)
        if values:
            return values
        start = time.perf_counter()
        values = afresh()
        seconds = time.perf_counter() - start
        nbytes = sum(value.nbytes for value in values.values() if any(value.strides))
        if seconds > max(_LEAST_SECONDS, nbytes / _READ_BYTES_A_SECOND) and last():
            self._write(index, values)
        return values

    def facts_or(self, key: object, afresh: Callable[[], _T], lasts: Callable[[_T], bool] = lambda facts: True) -> _T:
        index = self._index(self.setting, key)
        if (facts := self._read(index)) is None and lasts(facts := afresh()):
            self._write(index, facts)
        return cast(_T, facts)

    def _read_step(self, name: str) -> Traced | None:
        return cast(Traced | None, self._read(name))

    def _read(self, name: str) -> Any:
        if (stored := recall("trace", name)) is None:
            return None
        data, places = pickle.loads(stored)
        arrays = mapped_arrays(places)
        return None if arrays is None else step_from_bytes(data, arrays, self._parts)

    def _write(self, name: str, step: object) -> list[Place] | None:
        """Gives where its large arrays lie, or None if it cannot be kept."""
        try:
            data, arrays = step_to_bytes(step, self._parts)
        except NOT_PLAIN_DATA:
            return None
        if (places := store_arrays(arrays, is_derived=True)) is not None:
            remember("trace", name, pickle.dumps((data, places)))
        return places
