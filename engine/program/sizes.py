"""The algebra of sizes that are not plain numbers.

A Size is a polynomial whose factors are dimensions and formulas, such as `batch * (width // 2) + 1`. It does an
integer's arithmetic, so the same code works on both, and shapes are annotated as integers throughout.

A subclass is a policy for what the polynomial cannot decide, such as `batch < 3`. `dims.Sym` puts the question off,
for checking a graph. `open_sizes.OpenSize` answers it for the feeds at hand, for compiling.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

Terms = dict[tuple[str, ...], int]  # Each product of factors has a coefficient.
remembered = functools.lru_cache(2**14)  # A model asks for the same few results again in every layer.
LONGEST = 2000  # Formulas can double at each node, so checking puts off any that outgrow this.


class NotKnownYet(Exception):
    """The answer depends on something that has not been fed."""


class Formula(str):
    """The text of a factor that is no polynomial, with its parts."""

    function: str  # One of `_FUNCTIONS`.
    operands: tuple[Any, Any]


# A step that divides by a size of 0 fails one of its conditions, so that value does not matter.
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // (b or 1),
    "%": lambda a, b: a % (b or 1),
    "min": min,
    "max": max,
    "broadcast": max,
}


def _operators(on_numbers: Callable[[Any, Any], Any], on_sizes: Callable[[Any, Any], Any] | None = None) -> Any:
    """An operator and its reflection. Where the result is no polynomial, they ask the policy for the number."""

    def apply(size: Size, other: Any, reflected: bool = False) -> Any:
        if on_sizes and isinstance(other, (int, Size, np.integer)):
            other = other if isinstance(other, Size) else int(other)
            return on_sizes(other, size) if reflected else on_sizes(size, other)
        if isinstance(other, int | float | Size) or hasattr(other, "__array__"):
            return on_numbers(other, int(size)) if reflected else on_numbers(int(size), other)
        return NotImplemented

    return apply, lambda size, other: apply(size, other, True)


@remembered
def _sum(a: Any, b: Any) -> Any:
    terms = defaultdict(int, terms_of(a))
    for factors, scale in terms_of(b).items():
        terms[factors] += scale
    return _policy(a, b).of(terms)


@remembered
def _product(a: Any, b: Any) -> Any:
    if _policy(a, b).puts_off and sum(map(len, terms_of(a))) * sum(map(len, terms_of(b))) > LONGEST:
        raise NotKnownYet
    terms: Terms = defaultdict(int)
    for mine, one in terms_of(a).items():
        for theirs, other in terms_of(b).items():
            terms[tuple(sorted(mine + theirs))] += one * other
    return _policy(a, b).of(terms)


def _policy(a: Any, b: Any) -> Any:
    """The class of a result. One that involves a size that was never fed can only be checked."""
    return type(a) if isinstance(a, Size) and not (isinstance(b, Size) and b.puts_off) else type(b)


_interned: weakref.WeakValueDictionary[object, Size] = weakref.WeakValueDictionary()
_interning = threading.Lock()


class Size:
    """Equal polynomials are the same object. A subclass adds comparisons, `__index__`, `quotient` and `remainder`."""

    puts_off: ClassVar[bool]
    __index__: ClassVar[Callable[[Any], int]]

    def __init__(self, terms: Terms) -> None:
        self.terms = terms  # From the highest degree down.

    @classmethod
    def of(cls, terms: Terms) -> Any:
        """A plain integer if no factor is left."""
        terms = {key: terms[key] for key in sorted(terms, key=lambda key: (len(key), key), reverse=True) if terms[key]}
        if not any(terms):
            return terms.get((), 0)
        with _interning:
            return _interned.setdefault((cls, *terms.items()), cls(terms))

    @classmethod
    def formula(cls, text: str, function: str, a: Any, b: Any) -> Any:
        factor = Formula(text)
        factor.function, factor.operands = function, (a, b)
        return cls.of({(factor,): 1})

    @property
    def name(self) -> str | None:
        """Its one dimension or Formula, if it is nothing more."""
        (factors, scale), *others = self.terms.items()
        return factors[0] if not others and scale == 1 and len(factors) == 1 else None

    def spelled(self, order: Iterable[tuple[str, ...]]) -> str:
        products = [" * ".join(key if key and self.terms[key] == 1 else (str(self.terms[key]), *key)) for key in order]
        return " + ".join(products).replace("+ -", "- ")

    __add__, __radd__ = _operators(operator.add, _sum)
    __mul__, __rmul__ = _operators(operator.mul, _product)
    __sub__, __rsub__ = _operators(operator.sub, lambda a, b: _sum(a, -b))
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, lambda a, b: _policy(a, b).quotient(a, b))
    __mod__, __rmod__ = _operators(operator.mod, lambda a, b: _policy(a, b).remainder(a, b))
    __divmod__, __rdivmod__ = _operators(divmod, lambda a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __rpow__ = _operators(operator.pow)[1]

    def __pow__(self, other: Any) -> Any:
        return math.prod([self] * other) if type(other) is int and 0 <= other <= 4 else int(self) ** other

    def __neg__(self) -> Any:
        return _product(self, -1)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (self.terms,)


def terms_of(size: int | Size) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def value_of(size: int | Size, values: Mapping[str, int]) -> int:
    if not isinstance(size, Size):
        return size
    total = 0
    for factors, term in size.terms.items():
        for factor in factors:
            if isinstance(factor, Formula):
                a, b = factor.operands
                term *= _FUNCTIONS[factor.function](value_of(a, values), value_of(b, values))
            else:
                term *= values[factor]
        total += term
    return total


def whole_and_rest(dividend: int, divisor: int) -> tuple[int, int]:
    """`dividend` is `whole * divisor + rest`. The rest holds the terms that cannot be seen to divide."""
    if isinstance(dividend, Size) or isinstance(divisor, Size):
        return _long_division(dividend, divisor)
    return divmod(dividend, divisor)


@remembered
def _long_division(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    (leading, unit), size = next(iter(terms_of(divisor).items())), _policy(dividend, divisor).of
    whole, rest, left = 0, 0, dividend
    while isinstance(left, Size) or left:
        factors, scale = next(iter(terms_of(left).items()))
        if Counter(leading) <= Counter(factors) and scale // unit and (scale % unit == 0 or not factors):
            part = size({tuple((Counter(factors) - Counter(leading)).elements()): scale // unit})
            whole, left = whole + part, left - part * divisor
        else:
            rest, left = rest + size({factors: scale}), left - size({factors: scale})
    return whole, rest


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """`dividend / divisor`, if it is whole whatever is fed."""
    whole, rest = whole_and_rest(dividend, divisor)
    return None if isinstance(rest, Size) or rest else whole
