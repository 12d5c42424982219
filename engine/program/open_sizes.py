"""Sizes that are left open while a step is compiled, so that one compilation serves many of them.

An OpenSize is a formula over dimensions, each of which is at least 1. It passes for an integer, so ops and compilers
need no second version. A question about it, such as `length < 512`, gets the answer that holds for the feeds at
hand, and that answer is noted as a condition. The compiled step is used again only where its conditions hold. So
code that takes no care stays right, and merely causes more compiling. Code that only looks for a short cut should
ask `same`, `surely_at_most` or `typical` instead, which note nothing.

There is one exception. `size == 1` is false without a condition, since an axis that is treated as long gives the right
result when it is 1 too. An op whose meaning changes at 1 must ask `size < 2`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

# Schedules are chosen for this value of every dimension, so that they do not depend on which feeds came first.
TYPICAL = 96
_REMEMBERED = 2**14  # Results of each operation. A model asks for the same few again in every layer.


class Quotient(str):
    """The text of a factor that is a quotient, rounded down, with its parts. The divisor is above 0."""

    dividend: int
    divisor: int


Terms = dict[tuple[str, ...], int]  # Each product of dimensions and quotients has a coefficient.


class OpenSize:
    """Equal formulas are the same object."""

    __slots__ = ("__weakref__", "names", "terms", "text")
    __array_ufunc__ = None  # So that numpy's scalars defer to the operators below.
    terms: Terms
    names: frozenset[str]
    text: str

    def __add__(self, other: Any) -> Any:
        return _sum(self, _whole(other)) if _is_whole(other) else _as_float(operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, list | tuple | str):
            return other * int(self)
        return _product(self, _whole(other)) if _is_whole(other) else _as_float(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + other * -1 if _is_whole(other) else _as_float(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _divided(self, _whole(other)) if _is_whole(other) else _as_float(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _divided(_whole(other), self) if _is_whole(other) else other // int(self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return _as_float(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return math.prod([self] * other) if type(other) is int and 0 <= other <= 4 else int(self) ** other

    def __rpow__(self, other: Any) -> Any:
        return other ** int(self)

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        if not _is_whole(other):
            return isinstance(other, float) and other.is_integer() and self == int(other)
        if type(other) is int and other == 1 and value_of(self, _assumed().values) != 1:
            return False
        return _assumed().is_zero(self - other)

    def __hash__(self) -> int:
        return hash(self.text)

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

    def __reduce__(self) -> tuple[Any, ...]:
        return _size, (self.terms,)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | OpenSize | np.integer)


def _whole(value: SupportsIndex) -> Any:
    return value if type(value) is OpenSize else operator.index(value)


def _as_float(function: Callable[[Any, Any], Any], size: OpenSize, other: Any) -> Any:
    """What is neither a number nor an array, such as a Tensor, gets its own turn."""
    is_number = isinstance(other, int | float | OpenSize) or hasattr(other, "__array__")
    return function(int(size), other) if is_number else NotImplemented


_interned: weakref.WeakValueDictionary[str, OpenSize] = weakref.WeakValueDictionary()


def _size(terms: Terms) -> Any:
    terms = {factors: terms[factors] for factors in sorted(terms, key=_degree, reverse=True) if terms[factors]}
    if not any(terms):
        return terms.get((), 0)
    products = [
        " * ".join(factors if factors and scale == 1 else (str(scale), *factors)) for factors, scale in terms.items()
    ]
    text = " + ".join(products).replace("+ -", "- ")
    size = _interned.get(text)
    if size is None:
        size = _interned[text] = OpenSize()
        size.terms, size.text = terms, text
        size.names = frozenset(name for factors in terms for factor in factors for name in _names_of(factor))
    return size


def _degree(factors: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    return len(factors), factors


def _names_of(factor: str) -> Iterable[str]:
    return names_in([factor.dividend, factor.divisor]) if isinstance(factor, Quotient) else [factor]


def text_of(size: int) -> str:
    return size.text if isinstance(size, OpenSize) else str(size)


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, OpenSize) else {(): size}


@functools.lru_cache(_REMEMBERED)
def _sum(a: Any, b: Any) -> Any:
    terms = defaultdict(int, terms_of(a))
    for factors, scale in terms_of(b).items():
        terms[factors] += scale
    return _size(terms)


@functools.lru_cache(_REMEMBERED)
def _product(a: Any, b: Any) -> Any:
    terms: Terms = defaultdict(int)
    for mine, one in terms_of(a).items():
        for theirs, other in terms_of(b).items():
            terms[tuple(sorted(mine + theirs))] += one * other
    return _size(terms)


def _divided(dividend: Any, divisor: Any) -> Any:
    if divisor <= 0:
        return _divided(-dividend, -divisor) if divisor else 1 // 0
    return _quotient(dividend, divisor)


@functools.lru_cache(_REMEMBERED)
def _quotient(dividend: Any, divisor: Any) -> Any:
    """In a normal form, so that two ways to halve an image give the same formula."""
    whole, rest = whole_and_rest(dividend, divisor)
    if same(rest, 0) or (surely_at_most(0, rest) and surely_at_most(rest + 1, divisor)):
        return whole
    if is_open(rest) and next(iter(terms_of(rest).values())) < 0:
        return whole - _quotient(divisor - 1 - rest, divisor)
    common = math.gcd(*(scale for factors, scale in terms_of(rest).items() if factors), *terms_of(divisor).values())
    if common > 1:
        return whole + _quotient(
            _size({factors: scale // common for factors, scale in terms_of(rest).items()}), divisor // common
        )
    for factors, scale in terms_of(rest).items():
        if scale == 1 and len(factors) == 1 and isinstance(inner := factors[0], Quotient):
            others = rest - _size({factors: 1})
            return whole + _quotient(inner.dividend + others * inner.divisor, inner.divisor * divisor)
    parts = (f"({text})" if " " in text else text for text in map(text_of, (rest, divisor)))
    factor = Quotient(f"({' // '.join(parts)})")
    factor.dividend, factor.divisor = rest, divisor
    return whole + _size({(factor,): 1})


def whole_and_rest(dividend: int, divisor: int) -> tuple[int, int]:
    """`dividend` is `whole * divisor + rest`. The rest holds the terms that cannot be seen to divide."""
    if not is_open(dividend) and not is_open(divisor):
        return divmod(dividend, divisor)
    return _long_division(dividend, divisor)


@functools.lru_cache(_REMEMBERED)
def _long_division(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    leading, unit = next(iter(terms_of(divisor).items()))
    whole, rest, left = 0, 0, dividend
    while not same(left, 0):
        factors, scale = next(iter(terms_of(left).items()))
        has_factors = Counter(leading) <= Counter(factors)
        if has_factors and scale // unit and (scale % unit == 0 or not factors):
            part = _size({tuple((Counter(factors) - Counter(leading)).elements()): scale // unit})
            whole, left = whole + part, left - part * divisor
        else:
            rest, left = rest + _size({factors: scale}), left - _size({factors: scale})
    return whole, rest


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """`dividend / divisor`, if it is whole whatever is fed."""
    whole, rest = whole_and_rest(dividend, divisor)
    return whole if same(rest, 0) else None


def divides(divisor: int, dividend: int) -> bool:
    """Whatever is fed."""
    return exact_quotient(dividend, divisor) is not None


def dimension(name: str) -> Any:
    return _size({(name,): 1})


def dimension_in(size: object) -> str | None:
    """Its name, if the size is one dimension and nothing more."""
    return size.text if isinstance(size, OpenSize) and size.text in size.names else None


def is_open(size: object) -> bool:
    return type(size) is OpenSize


def names_in(sizes: Iterable[object]) -> frozenset[str]:
    return frozenset().union(*(size.names for size in sizes if type(size) is OpenSize))


def same(a: object, b: object) -> bool:
    """Whether two sizes, or two tuples of them, are equal whatever is fed."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (type(a) is not OpenSize and type(b) is not OpenSize and a == b)


def surely_at_most(a: int, b: int) -> bool:
    """Whether `a <= b` can be proved for all feeds."""
    difference = b - a
    return _never_negative(difference) if is_open(difference) else difference >= 0


@functools.lru_cache(_REMEMBERED)
def _never_negative(size: Any) -> bool:
    if not is_open(size):
        return bool(size >= 0)
    factors = dict.fromkeys(factor for product in size.terms for factor in product)
    least = {factor: _least(factor) for factor in factors}
    if None not in least.values():
        # Each factor is its least value and something more. If no coefficient is then negative, neither is the sum.
        shifted = sum(
            math.prod((_size({(factor,): 1}) + least[factor] for factor in product), start=scale)
            for product, scale in size.terms.items()
        )
        if min(terms_of(shifted).values()) >= 0:
            return True
    for product, scale in size.terms.items():
        if len(product) == 1 and isinstance(part := product[0], Quotient) and not is_open(part.divisor):
            # Rounding down loses less than 1. The size is whole, so it is enough that it is above -1.
            lowest = part.dividend - (part.divisor - 1 if scale > 0 else 0)
            return _never_negative((size - _size({product: scale}) + 1) * part.divisor + scale * lowest - 1)
    return False


def _least(factor: str) -> int | None:
    if not isinstance(factor, Quotient):
        return 1
    return 1 if surely_at_most(factor.divisor, factor.dividend) else 0 if surely_at_most(0, factor.dividend) else None


def value_of(size: int | OpenSize, values: Mapping[str, int]) -> int:
    if not isinstance(size, OpenSize):
        return size
    total = 0
    for factors, term in size.terms.items():
        for f in factors:
            term *= _value_of_quotient(f, values) if isinstance(f, Quotient) else values[f]
        total += term
    return total


def _value_of_quotient(quotient: Quotient, values: Mapping[str, int]) -> int:
    """Where the divisor is not above 0, a condition fails, and so the value does not matter."""
    return value_of(quotient.dividend, values) // max(value_of(quotient.divisor, values), 1)


def typical(size: int) -> int:
    """For choosing among ways that are all right."""
    return _typical(size) if is_open(size) else size


@functools.lru_cache(_REMEMBERED)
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
