"""The primitives that convert between strings and numbers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfl.engine.program.dtypes import STRING, Array, misfit
from tfl.engine.program.ir import Tensor
from tfl.engine.program.registry import Primitive, any_types
from tfl.graphio.data.tensors.floats import is_float


def _each(function: Callable[[Any], Any], values: Array, dtype: Any) -> Array:
    return np.array([function(value) for value in values.ravel().tolist()], dtype).reshape(values.shape)


def _format(out: Tensor, values: Array, pattern: str) -> Array:
    return _each(lambda value: pattern % (str(value).lower() if isinstance(value, bool) else value), values, STRING)


def _length(out: Tensor, texts: Array, in_bytes: bool) -> Array:
    return _each(lambda text: len(text.encode() if in_bytes else text), texts, np.int32)


def _parse(outs: Sequence[Tensor], texts: Array) -> list[Array]:
    dtype = outs[0].dtype

    def number(text: str) -> float | None:
        with contextlib.suppress(ValueError, OverflowError):
            value = float(text) if is_float(dtype) else int(text)
            if "_" not in text and (
                is_float(dtype) or misfit(np.array(value, np.uint64 if value > 0 else np.int64), dtype) is None
            ):
                return value
        return None

    return [_each(lambda text: number(text) or 0, texts, dtype), _each(lambda text: number(text) is None, texts, bool)]


_conversion = functools.partial(Primitive, types_fit=any_types, folds=False)
_conversion("format", attributes={"pattern": str}, reference=_format)
_conversion("string_length", attributes={"in_bytes": bool}, reference=_length)
_conversion("parse", reference=_parse, gives_list=True)  # The numbers, and which texts were unreadable.
