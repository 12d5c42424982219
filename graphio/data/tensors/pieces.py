"""Walks a large array a piece at a time, so that neither a copy of it nor all of its mapped file is ever in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tensors.file_bytes import page_out

_PIECE = 2**20  # Elements.
_CACHE_LINE = 64


def pieces_of(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Its elements in C order, as contiguous vectors."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _PIECE):
        yield (piece := flat[start : start + _PIECE])
        page_out(piece)


def copy_pieces(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Into a contiguous array of the same shape."""
    if not source.flags.c_contiguous:
        target[...] = source
        return
    for start, piece in zip(range(0, source.size, _PIECE), pieces_of(source), strict=True):
        target.reshape(-1)[start : start + _PIECE] = piece


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """It begins on a cache line, so that kernels can use it where it lies."""
    spare = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, spare, -spare.ctypes.data % _CACHE_LINE)


def read_only_copy(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "T":
        copy = np.array(array)
    else:
        copy_pieces(array, copy := aligned_empty(array.shape, array.dtype))
    copy.flags.writeable = False
    return copy
