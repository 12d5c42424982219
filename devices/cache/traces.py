"""Keeps the steps that are traced from a cached graph, so that a later process need not trace them."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

from tfl.devices.cache.arrays import mapped_arrays, store_arrays
from tfl.devices.cache.store import recall, remember
from tfl.engine.graph.nodes import Graph
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.lowering.pickles import NOT_PLAIN_DATA, step_from_bytes, step_to_bytes
from tfl.engine.runtime.lowering.signature import Signature
from tfl.engine.runtime.lowering.traces import Traced, Traces

_MOST_VARIANTS = 32  # Under one key.
# Initial values are kept only if computing them is slow enough to notice, and slower than reading a disk.
_LEAST_SECONDS, _READ_BYTES_A_SECOND = 0.2, 1e9


class TraceCache(Traces):
    """A key's entry lists its steps' names and the feeds that each holds for, so that only one step is read."""

    keeps_any = True

    def __init__(self, graph: Graph, token: str) -> None:
        self.graph, self.token = graph, token

    def found_or(self, key: object, feeds: Mapping[str, Array], afresh: Callable[[], Traced]) -> Traced:
        index = repr((self.token, key))
        variants: list[tuple[str, Signature]] = pickle.loads(stored) if (stored := recall("trace", index)) else []
        for name, guard in reversed(variants):
            if (sizes := guard.sizes_for(feeds)) is not None and (step := self._read_step(name)):
                if assumptions := step.signature.assumptions:  # What compiling concludes must hold for these feeds.
                    assumptions.values = {**assumptions.values, **sizes}
                return step
        step = afresh()
        if not self._write(name := os.urandom(16).hex(), step):
            return step
        guard = Signature(step.signature.feeds, (), (), [], step.signature.fixed, (), step.signature.assumptions)
        remember("trace", index, pickle.dumps([*variants[-_MOST_VARIANTS:], (name, guard)]))
        return self._read_step(name) or step  # That copy shares its weights with other steps.

    def values_or(self, key: object, afresh: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        index = repr((self.token, key))
        values: dict[str, Array] | None = self._read(index)
        if values:
            return values
        start = time.perf_counter()
        values = afresh()
        seconds = time.perf_counter() - start
        if seconds > max(_LEAST_SECONDS, sum(value.nbytes for value in values.values()) / _READ_BYTES_A_SECOND):
            self._write(index, values)
        return values

    def _read_step(self, name: str) -> Traced | None:
        return cast(Traced | None, self._read(name))

    def _read(self, name: str) -> Any:
        if (stored := recall("trace", name)) is None:
            return None
        data, places = pickle.loads(stored)
        arrays = mapped_arrays(places)
        return None if arrays is None else step_from_bytes(data, arrays, self.graph)

    def _write(self, name: str, step: object) -> bool:
        try:
            data, arrays = step_to_bytes(step, self.graph)
        except NOT_PLAIN_DATA:
            return False
        if (places := store_arrays(arrays)) is not None:
            remember("trace", name, pickle.dumps((data, places)))
        return places is not None
