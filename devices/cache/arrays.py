"""Large arrays in the cache. They are mapped from there, so steps and processes share one copy.

A cache file is never written again in place, as a user's file may be while a session is using it.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from tfl.devices.cache.fingerprints import digest_of_parts
from tfl.devices.cache.store import map_entry, size_limit, write_entry
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType

_ALIGNMENT = 64  # A cache line, and the widest vector.
_PIECE = 8 * 2**20  # Of a file, that is in memory at once while it is checked.


class ArrayFile(NamedTuple):
    key: str  # The digest of its content.
    checksum: int  # Quicker to compute, and enough to notice damage.


class Place(NamedTuple):
    file: ArrayFile
    offset: int
    dtype: DType
    shape: Shape


_mapped: weakref.WeakValueDictionary[ArrayFile, Array] = weakref.WeakValueDictionary()


def fits_in_cache(nbytes: int, is_derived: bool = False) -> bool:
    """A model's arrays must leave room for those that its steps derive from them, such as its quantized weights."""
    return nbytes <= size_limit() // 3 * (2 if is_derived else 1)


def store_arrays(arrays: Sequence[Array], is_derived: bool = False) -> list[Place] | None:
    """Writes those that do not lie in a mapped file already. None if they are too large."""
    places = {i: place for i, array in enumerate(arrays) if (place := _place_of(array))}
    new = {i: array for i, array in enumerate(arrays) if i not in places}
    if not fits_in_cache(sum(array.nbytes for array in new.values()), is_derived):
        return None
    if new:
        places |= zip(new, _write(list(new.values())), strict=True)
    return [places[i] for i in range(len(arrays))]


def mapped_arrays(places: Sequence[Place]) -> list[Array] | None:
    """None if a file is missing or damaged."""
    files = {file: _map(file) for file in {place.file for place in places}}
    if any(memory is None for memory in files.values()):
        return None
    return [np.ndarray(place.shape, place.dtype, files[place.file], place.offset) for place in places]


def _place_of(array: Array) -> Place | None:
    for file, memory in _mapped.items():
        offset = array.ctypes.data - memory.ctypes.data
        if array.flags.c_contiguous and 0 <= offset < len(memory):
            return Place(file, offset, array.dtype, array.shape)
    return None


def _write(arrays: Sequence[Array]) -> list[Place]:
    parts: list[Any] = []
    offsets, checksum = [0], xxh3_64()
    for array in arrays:
        padding = -array.nbytes % _ALIGNMENT
        parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8), bytes(padding)]
        offsets.append(offsets[-1] + array.nbytes + padding)
    for part in parts:
        checksum.update(part)
    file = ArrayFile(digest_of_parts(parts[::2]).hex(), checksum.intdigest())
    if map_entry("arrays", file.key) is None or _map(file) is None:  # It may be evicted, and yet mapped here.
        write_entry("arrays", file.key, parts)
    return [Place(file, offset, array.dtype, array.shape) for array, offset in zip(arrays, offsets, strict=False)]


def _map(file: ArrayFile) -> Array | None:
    memory = _mapped.get(file)
    if memory is None and (mapping := map_entry("arrays", file.key)) and _checksum(mapping) == file.checksum:
        memory = _mapped[file] = np.frombuffer(mapping, np.uint8)
    return memory


def _checksum(mapping: mmap.mmap) -> int:
    checksum = xxh3_64()
    for start in range(0, len(mapping), _PIECE):
        checksum.update(memoryview(mapping)[start : start + _PIECE])
        if hasattr(mmap, "MADV_DONTNEED"):  # A step may use little of it, such as a few rows of a table.
            mapping.madvise(mmap.MADV_DONTNEED, start, _PIECE)
    return checksum.intdigest()
