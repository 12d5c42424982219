"""Puts numbers into symbolic sizes, so that sizes which are spelled differently can be compared."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping

from tfl.engine.program.dims import Formula, Sym

_UNKNOWN = 1009  # For a size that has no value, such as one that the data decides.
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // (b or 1),
    "%": lambda a, b: a % (b or 1),
    "min": min,
    "max": max,
    "broadcast": max,
}


def value_at(size: int | Sym, sizes: Mapping[str, int]) -> int:
    def factor(name: str) -> int:
        if isinstance(name, Formula):
            return _FUNCTIONS[name.function](*(value_at(operand, sizes) for operand in name.operands))
        return sizes.get(name, _UNKNOWN)

    if not isinstance(size, Sym):
        return operator.index(size)
    return sum(coefficient * math.prod(map(factor, names)) for names, coefficient in size.terms.items())
