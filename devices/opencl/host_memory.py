"""Memory of this process that kernels use in place, on drivers that run them on its own threads."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.runtime.device import Resident

CACHE_LINE = 64


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def aligned_bytes(count: int) -> Array:
    spare = np.empty(count + CACHE_LINE, np.uint8)
    return spare[-address_of(spare) % CACHE_LINE :][:count]


class HostArray(Resident):
    """A variable's value. Its memory is kept for a later value of that size, so that steps allocate nothing."""

    __slots__ = ("address", "dtype", "memory", "shape")
    _spare: defaultdict[int, list[tuple[Array, int]]] = defaultdict(list)  # noqa: RUF012

    def __init__(self, dtype: DType, shape: Shape, nbytes: int) -> None:
        self.dtype, self.shape = dtype, shape
        if spare := self._spare[nbytes]:
            self.memory, self.address = spare.pop()
        else:
            self.memory = aligned_bytes(nbytes)
            self.address = address_of(self.memory)

    @classmethod
    def of(cls, array: Array) -> HostArray:
        kept = cls(array.dtype, array.shape, array.nbytes)
        kept._view()[...] = array
        return kept

    def __del__(self) -> None:
        if hasattr(self, "address"):
            self._spare[len(self.memory)].append((self.memory, self.address))

    def _view(self) -> Array:
        return self.memory.view(self.dtype).reshape(self.shape)

    def to_host(self) -> Array:
        return self._view().copy()
