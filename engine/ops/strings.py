"""Ops on strings, and their primitives. They run on numpy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfl.engine.ops.registry import op
from tfl.engine.program.checks import fail_if
from tfl.engine.program.dtypes import BOOL, FLOAT32, INT32, NUMBERS, STRING, STRINGS, Array, DType, misfit
from tfl.engine.program.elementwise import settle
from tfl.engine.program.errors import require, require_family
from tfl.engine.program.ir import Instr, Tensor, emit
from tfl.engine.program.registry import Primitive, any_types
from tfl.graphio.data.tensors.floats import is_float

FAMILY = "Strings"


@op
def as_string(
    input: Tensor,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
) -> Tensor:
    """Numbers or booleans as text. `fill` pads to `width`, and is one of ` `, `0`, `+` and `-`."""
    x = settle(input)
    require(
        fill in ("", " ", "0", "+", "-") and max(width, precision) <= 1000, "cannot use this fill, width or precision"
    )
    require(is_float(x.dtype) or not (scientific or shortest or precision >= 0), "formats only floats so")
    require(not (scientific and shortest), "cannot be both scientific and shortest")
    if x.dtype == STRING:
        return x
    for_floats = "e" if scientific else "g" if shortest else "f"
    letter = "s" if x.dtype == BOOL else for_floats if is_float(x.dtype) else "d"
    pattern = f"%{fill}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{letter}"
    return emit("format", [x], STRING, x.shape, pattern=pattern)


@op
def string_length(input: Tensor, *, unit: str = "BYTE") -> Tensor:
    """The length of each string in UTF-8 bytes, or in characters with `unit=UTF8_CHAR`."""
    require_family(input, STRINGS)
    require(unit.upper() in ("BYTE", "UTF8_CHAR"), "needs BYTE or UTF8_CHAR for unit")
    return emit("string_length", [input], INT32, input.shape, in_bytes=unit.upper() == "BYTE")


@op
def string_to_number(input: Tensor, out_type: DType = FLOAT32) -> Tensor:
    """Reads each string as a number."""
    require_family(input, STRINGS)
    require(out_type.kind in NUMBERS.kinds, "needs a numeric out_type")
    numbers, unreadable = Instr(
        "parse", [input], [Tensor(out_type, input.shape), Tensor(BOOL, input.shape)], {}
    ).outputs
    fail_if(unreadable, f"a string cannot be read as {out_type}")
    return numbers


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
