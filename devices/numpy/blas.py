"""Matrix products whose bits do not depend on the number of cores.

A BLAS library adds in another order when it has more threads. So it is held to one, and tfl shares a large product
out itself, in pieces that depend only on its shape.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfl.devices.numpy.threads import share_out
from tfl.engine.program.dtypes import Array

_LEAST_WORK = 2**24  # Multiply-adds in a piece: about 0.3 ms, which is several times what handing it over costs.
_WORK_PER_ELEMENT = 16  # Reading an operand from memory takes about as long as this many multiply-adds.
_LEAST_LINES = 128  # Rows or columns in a piece, since each piece packs the whole of the other operand again.
_MOST_PIECES = 64


class _Limit:
    """The library's setting is for the whole process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.lock, self.users = threading.Lock(), 0
        self.before: list[Any] = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.before = [library.get_num_threads() for library in self.libraries]
                for library in self.libraries:
                    library.set_num_threads(1)
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            for library, threads in () if self.users else zip(self.libraries, self.before, strict=True):
                library.set_num_threads(threads)


@functools.cache
def one_blas_thread() -> contextlib.AbstractContextManager[None]:
    return _Limit()


def _pieces(a: Array, b: Array, result: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Of stacks of matrices: along the stack if it is long enough, else by rows or by columns."""
    work = result.size * a.shape[2] + _WORK_PER_ELEMENT * (a.size + b.size)
    wanted = min(work // _LEAST_WORK, _MOST_PIECES)
    most = [result.shape[0], result.shape[1] // _LEAST_LINES, result.shape[2] // _LEAST_LINES]
    axis = 0 if most[0] >= wanted else most.index(max(most))
    count = 1 << (max(1, min(wanted, most[axis])).bit_length() - 1)  # A power of two suits most numbers of cores.
    of_a = [a] * count if axis == 2 else np.array_split(a, count, axis)
    of_b = [b] * count if axis == 1 else np.array_split(b, count, axis)
    return zip(of_a, of_b, np.array_split(result, count, axis), strict=True)


def is_worth_sharing(multiply_adds: int, elements: int) -> bool:
    return multiply_adds + _WORK_PER_ELEMENT * elements >= 2 * _LEAST_WORK


def shared_matmul(a: Array, b: Array) -> Array:
    """Of two matrices, or of two stacks of them."""
    if a.ndim == 2:
        return np.asarray(shared_matmul(a[None], b[None])[0])
    result = np.empty((*a.shape[:2], b.shape[2]), a.dtype)
    share_out(lambda piece: np.matmul(*piece), _pieces(a, b, result))
    return result
