"""The weights of a compiled model: every value that it is not given, laid end to end."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np
from xxhash import xxh3_128_digest

from tfl.devices.compiler.target import CACHE_LINE
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import Array

_MOST_IN_SOURCE = 64 * 1024  # Bytes. A C compiler is slow to read numbers.
_CHUNK_BYTES = 2**22


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Weights:
    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.nbytes = CACHE_LINE  # Never 0, since C has no empty array.
        self._offsets: dict[Hashable, int] = {}

    def add(self, array: Array, variable: str | None = None) -> int:
        """Gives its offset. Equal values share one, except that of a `variable` that is written."""
        key = xxh3_128_digest(_bytes_of(array).data) if variable is None else variable
        if key not in self._offsets:
            self._offsets[key] = self.nbytes - CACHE_LINE
            self.arrays.append(array)
            self.nbytes += ceil_div(array.nbytes, CACHE_LINE) * CACHE_LINE
        return self._offsets[key]

    @property
    def need_a_file(self) -> bool:
        return self.nbytes > _MOST_IN_SOURCE

    def chunks(self) -> Iterator[bytes]:
        """Each is a whole number of cache lines."""
        for array in self.arrays:
            data = _bytes_of(array)
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES].tobytes()
                yield chunk + bytes(-len(chunk) % CACHE_LINE)
        yield bytes(CACHE_LINE)

    def checksum(self) -> tuple[int, int]:
        """As session.c computes it: the sum of the 32-bit words, and the sum of that sum's steps."""
        total = total_of_totals = 0
        for chunk in self.chunks():
            running = np.cumsum(np.frombuffer(chunk, "<u4"), dtype=np.uint64)
            total_of_totals += total * len(running) + int(running.sum())
            total += int(running[-1])
        return total % 2**64, total_of_totals % 2**64
