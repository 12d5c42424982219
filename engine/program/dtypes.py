"""The types of tensors, and the families of them that ops accept."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl.engine.program.dims import is_symbolic
from tfl.graphio.data.tensors.floats import bfloat16, is_bfloat16, is_float, without_bfloat16

DType = np.dtype[Any]
Array = NDArray[Any]

FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
INT32, INT64, UINT32, UINT64 = np.dtype("int32"), np.dtype("int64"), np.dtype("uint32"), np.dtype("uint64")
BOOL = np.dtype("bool")
STRING: DType = np.dtypes.StringDType()

DTYPE_NAMES = (
    *("float32", "float64", "float16", "bfloat16"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "string"),
)


class Family(NamedTuple):
    kinds: str  # numpy's letters
    description: str


FLOATS = Family("f", "floating-point numbers")
INTEGERS = Family("iu", "integers")
NUMBERS = Family("fiu", "numbers")
BOOLEANS = Family("b", "booleans")
STRINGS = Family("T", "strings")
NUMBERS_OR_STRINGS = Family("fiuT", "numbers or strings")
NUMBERS_OR_BOOLEANS = Family("fiub", "numbers or booleans")
ANYTHING = Family("fiubT", "tensors")


def dtype_called(name: str) -> DType:
    return STRING if name == "string" else bfloat16() if name == "bfloat16" else np.dtype(name)


def dtype_name(dtype: DType) -> str:
    return "string" if dtype.kind in "TUS" else dtype.name


def lowest(dtype: DType) -> float:
    return -np.inf if is_float(dtype) else False if dtype.kind == "b" else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    return np.inf if is_float(dtype) else True if dtype.kind == "b" else int(np.iinfo(dtype).max)


def index_type(count: int) -> DType:
    """The type that can count to `count`. An open size is given its type once it is fed."""
    return INT32 if is_symbolic(count) or count < 2**31 else INT64


def reduction_identity(kind: str, dtype: DType) -> float:
    """What a reduction gives over no elements."""
    return lowest(dtype) if kind == "maximum" else highest(dtype) if kind == "minimum" else int(kind == "multiply")


def misfit(values: Array, dtype: DType) -> Any:
    """The first of `values` that the integer or boolean `dtype` cannot hold exactly, or None."""
    if values.size == 0 or np.can_cast(values.dtype, dtype):
        return None
    if is_float(values.dtype):
        values = without_bfloat16(values)
        fractions = values[~np.isfinite(values) | (values != np.floor(values))]
        if fractions.size:
            return fractions.flat[0].item()
    least, most = values.min().item(), values.max().item()
    return least if least < lowest(dtype) else most if most > highest(dtype) else None


def can_skip_cast(source: DType, between: DType, target: DType) -> bool:
    """Whether casting straight to `target` gives what casting through `between` does."""
    if is_bfloat16(target):  # It is rounded from float32.
        return source == target and is_float(between) and between.itemsize > 2
    if not np.can_cast(source, between) or (is_float(source)) == (is_float(between)):
        return bool(np.can_cast(source, between))
    # numpy calls int64 to float64 safe. And a float saturates where an integer would wrap.
    return source.itemsize < between.itemsize and (is_float(target) or target == source)
