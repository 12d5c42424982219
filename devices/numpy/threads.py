"""The threads among which numpy's large operations are shared out."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from tfl.devices.host.cores import thread_count
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.program.registry import Kernel

_T = TypeVar("_T")
BLOCK = 2**17  # Elements. A few such arrays stay in a core's cache, and a pass over one repays taking turns in Python.


@functools.cache
def _threads(count: int, process: int) -> ThreadPoolExecutor:
    """By process, since a forked child inherits none of the threads."""
    return ThreadPoolExecutor(count)


def share_out(work: Callable[[_T], object], pieces: Iterable[_T]) -> None:
    def quietly(piece: _T) -> None:
        with np.errstate(all="ignore"):  # Each thread has its own setting.
            work(piece)

    list(_threads(thread_count(), os.getpid()).map(quietly, pieces))


def in_blocks(function: Kernel, dtype: DType, shape: Shape, *operands: Array) -> Array:
    """For an elementwise function that passes over its operands many times."""
    flat = [x.reshape(()) if x.size == 1 else np.broadcast_to(x, shape).reshape(-1) for x in operands]
    result = np.empty(shape, dtype)

    def fill(start: int) -> None:
        block = slice(start, start + BLOCK)
        result.reshape(-1)[block] = function(*(x[block] if x.ndim else x for x in flat))

    share_out(fill, range(0, result.size, BLOCK))
    return result
