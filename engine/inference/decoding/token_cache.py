"""What a decoder's layers keep of the tokens of many sequences. Those that begin alike share their first slots."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Ref
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype, declared_shape
from tfl.graphio.diagnostics import TflError, byte_size

_FIRST_CAPACITY = 256  # Tokens.
_LINE = 64  # Bytes. A vector that straddles two cache lines takes two loads.


class Stretch(NamedTuple):
    """The beginning of a sequence, and the slot of each of its tokens."""

    tokens: Array
    slots: Array


def shared_length(first: Array, second: Array) -> int:
    """How many tokens the two begin with alike."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


class TokenCache:
    """A slot is free if no stretch lists it. So a sequence that ends, for whatever reason, has nothing to give back."""

    def __init__(self, placeholders: Sequence[Ref], most_bytes: int) -> None:
        self._forms = {ref: ((declared_shape(ref) or ())[2:], np.dtype(declared_dtype(ref))) for ref in placeholders}
        self._token_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._forms.values())
        self.most_tokens = max(most_bytes // self._token_bytes, _FIRST_CAPACITY)
        self.feeds = {ref: _zeros((1, _FIRST_CAPACITY, *shape), dtype) for ref, (shape, dtype) in self._forms.items()}
        self.capacity, self._free = _FIRST_CAPACITY, np.arange(1, _FIRST_CAPACITY, dtype=np.int32)

    def take(self, count: int, in_use: Iterable[Stretch]) -> Array:
        """Free slots. Slot 0 is never one: blanks read it, so it must stay 0 whatever a sequence computes."""
        if len(self._free) < count:
            is_used = np.zeros(self.capacity, bool)
            is_used[np.concatenate([[0], *(stretch.slots for stretch in in_use)])] = True
            if (needed := int(is_used.sum()) + count) > self.most_tokens:
                size = byte_size(self.most_tokens * self._token_bytes)
                message = f"the cache would hold more than {self.most_tokens:,} tokens, which take {size} of memory"
                raise TflError(message, help="use shorter texts, or a smaller --batch-size", code="memory")
            if needed > self.capacity * 3 // 4:
                self._grow(min(2 * needed, self.most_tokens))
            self._free = np.setdiff1d(np.arange(self.capacity, dtype=np.int32), np.flatnonzero(is_used), True)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _grow(self, capacity: int) -> None:
        """A layer at a time, so that the old cache and the new one are never both whole."""
        for ref, (shape, dtype) in self._forms.items():
            larger = _zeros((1, capacity, *shape), dtype)
            larger[:, : self.capacity] = self.feeds[ref][:, : self.capacity]
            self.feeds[ref] = larger
        self.capacity = capacity

    def store(self, slots: Array, entries: Sequence[Array]) -> None:
        """Each layer's entries are [rows, new, ...], and the first of them go to the slots."""
        for cache, entry in zip(self.feeds.values(), entries, strict=True):
            cache[0, slots] = entry.reshape(-1, *entry.shape[2:])[: len(slots)]


def _zeros(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Pages that are never touched cost no memory."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size].view(dtype).reshape(shape)
