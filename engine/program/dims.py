"""Symbolic sizes.

Ops are checked on sizes such as `batch` and run on integers, by the same code. A Sym does an integer's
arithmetic, so shapes are annotated as integers throughout. A question that a Sym cannot answer, such as
`batch < 3`, raises NotKnownYet, and whatever asked is checked later, once the graph is fed.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tfl.engine.program.open_sizes import OpenSize, current_assumptions, names_in, surely_at_most

Shape = tuple[int, ...]
_Terms = dict[tuple[str, ...], int]  # A polynomial: each product of names has a coefficient.
_LONGEST = 2000  # A size whose formula outgrows this waits until it is fed, since formulas can double at each node.


class NotKnownYet(Exception):
    """The answer depends on something that has not been fed."""


class Formula(str):
    """The name of a size that is no polynomial. It keeps its parts, so that an exported model can compute it."""

    function: str
    operands: tuple[Any, Any]


class Sym:
    __slots__ = ("terms",)

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms

    def __add__(self, other: Any) -> Any:
        terms = dict(self.terms)
        for names, coefficient in _terms(other).items():
            terms[names] = terms.get(names, 0) + coefficient
        return _size(terms)

    def __mul__(self, other: Any) -> Any:
        if sum(map(len, self.terms)) * sum(map(len, _terms(other))) > _LONGEST:
            raise NotKnownYet
        return sum(
            _size({tuple(sorted(mine + theirs)): a * b})
            for mine, a in self.terms.items()
            for theirs, b in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        quotient = _exact_quotient(self.terms, _terms(other))
        return _formula("//", self, other) if quotient is None else quotient

    def __rfloordiv__(self, other: Any) -> Any:
        return _formula("//", other, self)

    def __mod__(self, other: Any) -> Any:
        return _formula("%", self, other) if _exact_quotient(self.terms, _terms(other)) is None else 0

    def __rmod__(self, other: Any) -> Any:
        return _formula("%", other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def _unknown(self, *_: object) -> NoReturn:
        raise NotKnownYet

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __int__ = __float__ = _unknown
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _unknown

    def __repr__(self) -> str:
        products = [
            " * ".join(([str(coefficient)] if coefficient != 1 or not names else []) + list(names))
            for names, coefficient in sorted(self.terms.items(), reverse=True)
        ]
        return " + ".join(products).replace("+ -", "- ")

    @property
    def name(self) -> str | None:
        """The dimension's name, if this is nothing more."""
        (names, coefficient), *others = self.terms.items()
        return names[0] if not others and coefficient == 1 and len(names) == 1 else None


def symbol(name: str) -> Any:
    if len(name) > _LONGEST and " " in name:
        raise NotKnownYet
    return Sym({(name,): 1})


def _formula(function: str, a: Any, b: Any) -> Any:
    left, right = (f"({size})" if is_symbolic(size) else size for size in (a, b))
    name = Formula(f"{function}({a}, {b})" if function.isalpha() else f"{left} {function} {right}")
    name.function, name.operands = function, (a, b)
    return symbol(name)


def anonymous(owner: str, axis: int) -> Any:
    """The size of an axis declared `null`. It is shown as `?`."""
    return symbol(f"?<{owner}:{axis}>")


def _terms(size: Any) -> _Terms:
    if isinstance(size, Sym):
        return size.terms
    if isinstance(size, OpenSize):  # Nothing symbolic is ever run, so there is no need to fix it.
        return {(size.text,): 1}
    if isinstance(size, float):
        raise NotKnownYet
    return {(): operator.index(size)}


def _size(terms: _Terms) -> Any:
    terms = {names: coefficient for names, coefficient in terms.items() if coefficient}
    return Sym(terms) if any(terms) else terms.get((), 0)


def _exact_quotient(dividend: _Terms, divisor: _Terms) -> Any:
    if dividend == divisor:
        return 1
    (factors, scale), *others = divisor.items()
    quotient = {}
    for names, coefficient in dividend.items():
        left = list(names)
        for factor in factors:
            if factor not in left:
                return None
            left.remove(factor)
        if others or scale == 0 or coefficient % scale:
            return None
        quotient[tuple(left)] = coefficient // scale
    return _size(quotient)


def is_symbolic(size: object) -> bool:
    return isinstance(size, Sym)


def dimension_name(size: object) -> str | None:
    """The name that the user gave this size, if it is one."""
    name = size.name if isinstance(size, Sym) else None
    return name if name and name.isidentifier() else None


def differ(a: int, b: int) -> bool:
    """Whether two sizes are unequal whatever is fed."""
    return is_symbolic(a) == is_symbolic(b) and a != b and not is_symbolic(a - b)


def may_be_same(before: int, after: int) -> bool:
    """Whether a size that a loop's body gives back can be taken for the one that it was given. A symbolic one can
    unless arithmetic has changed it, since two placeholders may name one size differently."""
    if not is_symbolic(before) or before == after:
        return before == after
    name = after.name if isinstance(after, Sym) else "a number"
    return name is not None and (not isinstance(name, Formula) or name.function == "broadcast")


def shapes_differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def is_negative(size: int) -> bool:
    """Whether a size is negative whatever is fed."""
    return not is_symbolic(size) and size < 0


def at_least(size: int, bound: int) -> int:
    if not is_symbolic(size) and not is_symbolic(bound):
        return bound if surely_at_most(size, bound) else max(size, bound)
    if never_negative(size - bound) or never_negative(bound - size):
        return size if never_negative(size - bound) else bound
    result: int = _formula("max", size, bound)
    return result


def at_most(size: int, bound: int) -> int:
    if not is_symbolic(size) and not is_symbolic(bound):
        return bound if surely_at_most(bound, size) else min(size, bound)
    if never_negative(size - bound) or never_negative(bound - size):
        return bound if never_negative(size - bound) else size
    result: int = _formula("min", size, bound)
    return result


def broadcast_size(a: int, b: int) -> int | None:
    """The size that two sizes broadcast to, or None if they cannot. Either of two open sizes may turn out to be 1."""
    if b == 1:
        return a
    if a == 1:
        return b
    if a == b:
        return a
    if not (is_symbolic(a) and is_symbolic(b)):
        return b if is_symbolic(a) else a if is_symbolic(b) else None
    sizes = {*_broadcast_operands(a), *_broadcast_operands(b)}
    # A table cut to a length, as positions' embeddings are, broadcasts with that length to that length.
    kept = [size for size in sizes if not any(_is_capped(size, other) for other in sizes)]
    result: int = functools.reduce(functools.partial(_formula, "broadcast"), sorted(kept, key=repr))
    return result


def _operands(size: object, function: str) -> tuple[Any, ...]:
    """Empty unless the size is a formula of `function`."""
    name = size.name if isinstance(size, Sym) else None
    return name.operands if isinstance(name, Formula) and name.function == function else ()


def _broadcast_operands(size: Any) -> list[Any]:
    return [leaf for operand in _operands(size, "broadcast") for leaf in _broadcast_operands(operand)] or [size]


def _is_capped(size: int, other: int) -> bool:
    """Whether `size` is the smaller of `other` and a positive number."""
    operands = _operands(size, "min")
    return other in operands and any(not is_symbolic(cap) and cap > 0 for cap in operands)


def never_negative(size: Any) -> bool:
    """Whether a size is 0 or more whatever is fed. A dimension is, and a formula may not be."""
    if not isinstance(size, Sym):
        return bool(size >= 0)
    formulas = [name for names in size.terms for name in names if isinstance(name, Formula)]
    return min(size.terms.values()) > 0 and all(
        (any if name.function == "max" else all)(map(never_negative, name.operands)) for name in formulas
    )


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def multiple_of(size: object, name: str) -> int | None:
    """`k` if the size is `k * name`, or is that broadcast with other sizes."""
    if operands := _operands(size, "broadcast"):
        return multiple_of(operands[0], name) or multiple_of(operands[1], name)
    return size.terms.get((name,)) if isinstance(size, Sym) and len(size.terms) == 1 else None


def resolve(shape: Shape, sizes: Mapping[str, int]) -> Shape:
    """Puts in the named dimensions that are known."""
    return tuple(sizes.get(dimension_name(size) or "", size) for size in shape)


def format_shape(shape: Iterable[object]) -> str:
    return re.sub(r"\?<.*?:\d+>", "?", f"[{', '.join(map(str, shape))}]")


def fix_sizes(sizes: Iterable[object]) -> None:
    """Asks for the step to be traced again, with numbers for the dimensions in any of these that are open."""
    if (names := names_in(sizes)) and (assumptions := current_assumptions()):
        assumptions.fixed.update(names)
        raise NotKnownYet
