"""Tells floating-point types from others. To numpy, bfloat16 is no float but a type of the kind V."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return str(dtype.char) == "E"  # By its letter, so that ml_dtypes is imported only where the type occurs.


@functools.cache
def kind_of(dtype: np.dtype[Any]) -> str:
    """numpy's letter for the type's kind, which is `f` for bfloat16 too."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_float(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) == "f"


def is_half(dtype: np.dtype[Any]) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def float_limits(dtype: np.dtype[Any]) -> np.finfo[Any]:
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def without_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 as float32, which holds it exactly, for formats and readers that lack the type."""
    if not is_bfloat16(array.dtype):
        return array
    wide = array.astype(np.float32)
    wide.flags.writeable = array.flags.writeable  # A device need not copy what cannot change.
    return wide


def with_short_digits(array: NDArray[Any]) -> NDArray[Any]:
    """Floats as float64 with only the digits that their own type needs: 0.1, and not 0.10000000149."""
    return without_bfloat16(array).astype(str).astype(np.float64) if is_float(array.dtype) else array
