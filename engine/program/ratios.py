"""Floating-point arithmetic on open sizes, such as `floor(cast(height, float32) * 0.5)`, which exported models use to
compute shapes. It is followed only as far as it gives exactly what floats would."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfl.engine.program.dims import NotKnownYet, is_symbolic
from tfl.engine.program.dtypes import DType
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.sizes import exact_quotient
from tfl.graphio.data.tensors.floats import float_limits, is_float


@dataclass(frozen=True)
class Ratio:
    """A float that depends on open sizes, and need not be whole. The divisor is above 0."""

    dividend: int
    divisor: int

    @property
    def is_exact(self) -> bool:
        """Otherwise the float is a rounded quotient, which still lies between the same whole numbers."""
        return not is_open(self.divisor) and self.divisor.bit_count() == 1


def sizes_in(element: object) -> list[Any]:
    return [element.dividend, element.divisor] if isinstance(element, Ratio) else [element]


def depends_on_sizes(element: object) -> bool:
    return isinstance(element, Ratio) or is_open(element)


def _parts(x: Any) -> Ratio:
    if isinstance(x, Ratio):
        return x
    if is_symbolic(x) or not (is_open(x) or math.isfinite(x)):
        raise NotKnownYet
    return Ratio(x, 1) if is_open(x) else Ratio(*float(x).as_integer_ratio())


def _float(dividend: int, divisor: int, dtype: DType) -> Any:
    limit = 2 ** (float_limits(dtype).nmant + 1)  # Every whole number below this is a float.
    if divisor <= 0:
        raise NotKnownYet
    if (whole := exact_quotient(dividend, divisor)) is not None:
        dividend, divisor = whole, 1
    if not (-limit < dividend < limit and divisor < limit):
        raise NotKnownYet
    return Ratio(dividend, divisor) if whole is None else dividend


_ARITHMETIC: dict[str, Callable[[Ratio, Ratio], tuple[int, int]]] = {
    "add": lambda a, b: (a.dividend * b.divisor + b.dividend * a.divisor, a.divisor * b.divisor),
    "subtract": lambda a, b: (a.dividend * b.divisor - b.dividend * a.divisor, a.divisor * b.divisor),
    "multiply": lambda a, b: (a.dividend * b.dividend, a.divisor * b.divisor),
    "divide": lambda a, b: (a.dividend * b.divisor, a.divisor * b.dividend),
}
FOLLOWED = frozenset({*_ARITHMETIC, "cast", "floor", "ceil"})


def computed(prim: str, dtype: DType, *operands: Any) -> Any:
    """One element of a primitive's result, whose type is `dtype`. It raises NotKnownYet if floats might differ."""
    x, *others = ratios = list(map(_parts, operands))
    if prim in ("floor", "ceil") or dtype.kind in "iu":
        is_down = prim == "floor" or (prim == "cast" and x.dividend >= 0)
        return x.dividend // x.divisor if is_down else -(-x.dividend // x.divisor)
    if not is_float(dtype) or not all(ratio.is_exact for ratio in ratios):
        raise NotKnownYet
    return _float(*(_ARITHMETIC[prim](x, *others) if others else (x.dividend, x.divisor)), dtype)
