"""Sizes that are left open while a step is compiled, so that one compilation serves many of them.

A question about an OpenSize, such as `length < 512`, gets the answer that holds for the feeds at hand, and that answer
is noted as a condition. The compiled step is used again only where its conditions hold. So code that takes no care
stays right, and merely causes more compiling. Code that only looks for a short cut should ask `same`, `surely_at_most`
or `typical` instead, which note nothing. A dimension here is at least 1.

There is one exception. `size == 1` is false without a condition, since an axis that is treated as long gives the right
result when it is 1 too. An op whose meaning changes at 1 must ask `size < 2`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program.sizes import Formula, Size, exact_quotient, remembered, terms_of, value_of, whole_and_rest

# Schedules are chosen for this value of every dimension, so that they do not depend on which feeds came first.
TYPICAL = 96


class OpenSize(Size):
    """Its only formulas are quotients, whose divisors are above 0."""

    puts_off = False
    __array_ufunc__ = None  # So that numpy's scalars defer to its operators.
    __hash__ = Size.__hash__

    @functools.cached_property
    def text(self) -> str:
        return self.spelled(self.terms)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Its dimensions."""
        factors = {factor for product in self.terms for factor in product}
        return frozenset().union(*(names_in(f.operands) if isinstance(f, Formula) else [f] for f in factors))

    @staticmethod
    def quotient(a: int, b: int) -> Any:
        return _quotient(a, b) if b > 0 else _quotient(-a, -b) if b else 1 // 0

    @staticmethod
    def remainder(a: int, b: int) -> int:
        return a - a // b * b

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        if not _is_whole(other):
            return isinstance(other, float) and other.is_integer() and self == int(other)
        if type(other) is int and other == 1 and value_of(self, _assumed().values) != 1:
            return False
        return _assumed().is_zero(self - other)

    def __ge__(self, other: Any) -> bool:
        if isinstance(other, float):
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        return _assumed().is_not_negative(self - other) if _is_whole(other) else NotImplemented

    def __le__(self, other: Any) -> bool:
        if isinstance(other, float):
            return self <= math.floor(other) if math.isfinite(other) else other > 0
        return _assumed().is_not_negative(other - self) if _is_whole(other) else NotImplemented

    def __gt__(self, other: Any) -> bool:
        return not self <= other if _is_whole(other) or isinstance(other, float) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return not self >= other if _is_whole(other) or isinstance(other, float) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Whatever needs the number itself fixes the dimensions in it."""
        _assumed().fixed.update(self.names)
        return value_of(self, _assumed().values)

    def bit_length(self) -> int:
        return next(bits for bits in itertools.count() if abs(self) < 2**bits)

    def __repr__(self) -> str:
        """Marked, so that a message that is made now can be given the number later."""
        if assumptions := _assumptions.get():
            assumptions.mentioned[self.text] = self
        return f"⟦{self.text}⟧"

    def __format__(self, specification: str) -> str:
        return repr(self)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | OpenSize | np.integer)


def text_of(size: int) -> str:
    return size.text if isinstance(size, OpenSize) else str(size)


@remembered
def _quotient(dividend: Any, divisor: Any) -> Any:
    """In a normal form, so that two ways to halve an image give the same formula."""
    whole, rest = whole_and_rest(dividend, divisor)
    if same(rest, 0) or (surely_at_most(0, rest) and surely_at_most(rest + 1, divisor)):
        return whole
    if is_open(rest) and next(iter(terms_of(rest).values())) < 0:
        return whole - _quotient(divisor - 1 - rest, divisor)
    common = math.gcd(*(scale for factors, scale in terms_of(rest).items() if factors), *terms_of(divisor).values())
    if common > 1:
        reduced = OpenSize.of({factors: scale // common for factors, scale in terms_of(rest).items()})
        return whole + _quotient(reduced, divisor // common)
    for factors, scale in terms_of(rest).items():
        if scale == 1 and len(factors) == 1 and isinstance(inner := factors[0], Formula):
            top, bottom = inner.operands
            return whole + _quotient(top + (rest - dimension(inner)) * bottom, bottom * divisor)
    parts = (f"({text})" if " " in text else text for text in map(text_of, (rest, divisor)))
    return whole + OpenSize.formula(f"({' // '.join(parts)})", "//", rest, divisor)


def divides(divisor: int, dividend: int) -> bool:
    """Whatever is fed."""
    return exact_quotient(dividend, divisor) is not None


def dimension(name: str) -> Any:
    return OpenSize.of({(name,): 1})


def dimension_in(size: object) -> str | None:
    """Its name, if the size is one dimension and nothing more."""
    return size.text if isinstance(size, OpenSize) and size.text in size.names else None


def is_open(size: object) -> bool:
    return type(size) is OpenSize


def names_in(sizes: Iterable[object]) -> frozenset[str]:
    return frozenset().union(*(size.names for size in sizes if type(size) is OpenSize))


def same(a: object, b: object) -> bool:
    """Whether two sizes, or two tuples of them, are equal whatever is fed."""
    if a is b:
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is not OpenSize and type(b) is not OpenSize and a == b


def surely_at_most(a: int, b: int) -> bool:
    """Whether `a <= b` can be proved for all feeds."""
    difference = b - a
    return _never_negative(difference) if is_open(difference) else difference >= 0


@remembered
def _never_negative(size: Any) -> bool:
    if not is_open(size):
        return bool(size >= 0)
    factors = dict.fromkeys(factor for product in size.terms for factor in product)
    least = {factor: _least(factor) for factor in factors}
    if None not in least.values():
        # Each factor is its least value and something more. If no coefficient is then negative, neither is the sum.
        shifted = sum(
            math.prod((dimension(factor) + least[factor] for factor in product), start=scale)
            for product, scale in size.terms.items()
        )
        if min(terms_of(shifted).values()) >= 0:
            return True
    for product, scale in size.terms.items():
        if len(product) == 1 and isinstance(part := product[0], Formula) and not is_open(part.operands[1]):
            # Rounding down loses less than 1. The size is whole, so it is enough that it is above -1.
            dividend, divisor = part.operands
            lowest = dividend - (divisor - 1 if scale > 0 else 0)
            return _never_negative((size - dimension(part) * scale + 1) * divisor + scale * lowest - 1)
    return False


def _least(factor: str) -> int | None:
    if not isinstance(factor, Formula):
        return 1
    dividend, divisor = factor.operands
    return 1 if surely_at_most(divisor, dividend) else 0 if surely_at_most(0, dividend) else None


def typical(size: int) -> int:
    """For choosing among ways that are all right."""
    return _typical(size) if is_open(size) else size


@remembered
def _typical(size: Any) -> int:
    return value_of(size, dict.fromkeys(size.names, TYPICAL)) or 1


class Condition(NamedTuple):
    size: int
    relation: str  # Of the size to 0: >=, == or !=

    def holds(self, values: Mapping[str, int]) -> bool:
        value = value_of(self.size, values)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")


@dataclass
class Assumptions:
    """The dimensions' values in the feeds at hand, and what has been concluded from them."""

    values: Mapping[str, int]
    conditions: dict[Condition, None] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    mentioned: dict[str, OpenSize] = field(default_factory=dict)

    def is_not_negative(self, size: int) -> bool:
        if surely_at_most(0, size) or surely_at_most(size, -1):
            return surely_at_most(0, size)
        answer = value_of(size, self.values) >= 0
        self.conditions[Condition(size if answer else -size - 1, ">=")] = None
        return answer

    def is_zero(self, size: int) -> bool:
        if not is_open(size) or surely_at_most(1, size) or surely_at_most(size, -1):
            return same(size, 0)
        answer = value_of(size, self.values) == 0
        self.conditions[Condition(size, "==" if answer else "!=")] = None
        return answer

    def hold_for(self, values: Mapping[str, int]) -> bool:
        are_fixed = all(values[name] == self.values[name] for name in self.fixed)
        return are_fixed and all(condition.holds(values) for condition in self.conditions)

    def filled_in(self, message: str, values: Mapping[str, int]) -> str:
        def number(found: re.Match[str]) -> str:
            return str(value_of(self.mentioned[found[1]], values)) if found[1] in self.mentioned else found[0]

        return re.sub("⟦(.*?)⟧", number, message)


_assumptions: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


def _assumed() -> Assumptions:
    assumptions = _assumptions.get()
    assert assumptions, "an open size was asked about after its step was compiled"
    return assumptions


def current_assumptions() -> Assumptions | None:
    return _assumptions.get()


@contextlib.contextmanager
def assuming(assumptions: Assumptions | None) -> Iterator[None]:
    token = _assumptions.set(assumptions)
    try:
        yield
    finally:
        _assumptions.reset(token)
