"""A float32 tensor as its file stores it, in fewer bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tensors.file_bytes import page_out
from tfl.graphio.data.tensors.floats import is_float


class Storage(NamedTuple):
    format: str  # float16, bfloat16, or a type of GGML's blocks, such as Q4_K.
    by_columns: bool = False  # The blocks of a matrix run down its columns, and not along its rows.


class StoredTensor(NamedTuple):
    storage: Storage
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]  # The floats, or a row of bytes for each row or column of blocks.

    @classmethod
    def of_halves(cls, array: NDArray[Any]) -> StoredTensor:
        return cls(Storage(array.dtype.name), array.shape, lambda: array)

    def widened(self) -> NDArray[Any]:
        stored = values = self.read()
        if not is_float(stored.dtype):
            import gguf

            with np.errstate(invalid="ignore"):  # A scale may be infinite.
                values = gguf.dequantize(stored, gguf.GGMLQuantizationType[self.storage.format])
            values = values.T if self.storage.by_columns else values
        wide = np.asarray(values, np.float32, order="C")
        page_out(stored)
        return wide
