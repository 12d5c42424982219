"""Integer expressions over loop variables, kept in a normal form.

Reshapes turn into division and remainder, and the ranges of the variables usually let those cancel. What is left
tells whether an access is contiguous, and whether two accesses are the same. Any number here may be an open size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tfl.engine.program.open_sizes import divides, is_open, same, surely_at_most, text_of, typical
from tfl.engine.program.sizes import exact_quotient, terms_of, whole_and_rest


class Atom(Protocol):
    """A term that cannot be taken apart. Its values lie in [0, size)."""

    @property
    def size(self) -> int: ...
    @property
    def vars(self) -> frozenset[Var]: ...
    def substitute(self, values: Mapping[Var, Index]) -> Index: ...


class Var:
    __slots__ = ("size", "vars")

    def __init__(self, size: int) -> None:
        self.size = size
        self.vars = frozenset([self])

    @property
    def index(self) -> Index:
        return Index({self: 1})

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return values.get(self) or self.index


@dataclass(frozen=True, slots=True)
class Digit:
    """`(of // divisor) % modulus`, where `of` is never negative."""

    of: Index
    divisor: int
    modulus: int | None

    @property
    def size(self) -> int:
        return self.of.highest // self.divisor + 1 if self.modulus is None else self.modulus

    @property
    def vars(self) -> frozenset[Var]:
        return self.of.vars

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        quotient = self.of.substitute(values) // self.divisor
        return quotient if self.modulus is None else quotient % self.modulus


class Index:
    """A constant plus a sum of multiples of atoms."""

    __slots__ = ("_hash", "constant", "terms", "vars")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms = {atom: scale for atom, scale in terms.items() if not same(scale, 0) and is_long(atom.size)}
        self.constant = constant
        self.vars: frozenset[Var] = frozenset().union(*[atom.vars for atom in self.terms])
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if (
            not isinstance(other, Index)
            or not same(self.constant, other.constant)
            or len(self.terms) != len(other.terms)
        ):
            return False
        return all(same(scale, other.terms.get(atom)) for atom, scale in self.terms.items())

    @property
    def lowest(self) -> int:
        return self.constant + sum(scale * (atom.size - 1) for atom, scale in self.terms.items() if scale < 0)

    @property
    def highest(self) -> int:
        return self.constant + sum(scale * (atom.size - 1) for atom, scale in self.terms.items() if scale > 0)

    def stays_below(self, bound: int) -> bool:
        """Whether no number that computing it meets has a magnitude of `bound` or more."""
        inner = (atom.of.stays_below(bound) for atom in self.terms if isinstance(atom, Digit))
        return self.highest < bound and -self.lowest < bound and all(inner)

    @property
    def is_open(self) -> bool:
        """Whether an open size has any part in it."""
        inner = (atom.of.is_open or is_open(atom.divisor) for atom in self.terms if isinstance(atom, Digit))
        return any(map(is_open, [self.constant, *self.terms.values(), *(atom.size for atom in self.terms)])) or any(
            inner
        )

    def lies_within(self, size: int) -> bool:
        return surely_at_most(0, self.lowest) and surely_at_most(self.highest + 1, size)

    def __add__(self, other: Index | int) -> Index:
        return weighted((self, other), (1, 1)) if isinstance(other, Index) else Index(self.terms, self.constant + other)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return Index({atom: scale * factor for atom, scale in self.terms.items()}, self.constant * factor)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, where this is `whole * divisor + rest` and `rest` is at least 0."""
        whole = {
            atom: part for atom, scale in self.terms.items() if (part := exact_quotient(scale, divisor)) is not None
        }
        rest = Index({atom: scale for atom, scale in self.terms.items() if atom not in whole}, self.constant)
        shift, left = whole_and_rest(rest.lowest, divisor)
        shift = shift if surely_at_most(0, left) else rest.lowest // divisor
        return Index(whole, shift), rest - shift * divisor

    def _coarsened(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor of `divisor` with the same split, whose rest is too small to carry, such as a vector's lane."""
        factors = {_common_factor(scale, divisor) for scale in self.terms.values()} - {1}
        for factor in sorted(factors, key=by_size, reverse=True):
            whole, rest = self._split(factor)
            if rest.lies_within(factor):
                return factor, whole, rest
        return None

    def __floordiv__(self, divisor: int) -> Index:
        if same(divisor, 1):
            return self
        whole, rest = self._split(divisor)
        if surely_at_most(rest.highest + 1, divisor):
            return whole
        if not rest.terms:
            return whole + rest.constant // divisor
        if coarse := rest._coarsened(divisor):
            return whole + coarse[1] // (divisor // coarse[0])
        return whole + Index({Digit(rest, divisor, None): 1})

    def __mod__(self, modulus: int) -> Index:
        _, rest = self._split(modulus)
        if surely_at_most(rest.highest + 1, modulus):
            return rest
        if not rest.terms:
            return number(rest.constant % modulus)
        if coarse := rest._coarsened(modulus):
            return coarse[1] % (modulus // coarse[0]) * coarse[0] + coarse[2]
        atom = next(iter(rest.terms))
        if isinstance(atom, Digit) and atom.modulus is None and rest == Index({atom: 1}):
            return Index({Digit(atom.of, atom.divisor, modulus): 1})
        return Index({Digit(rest, 1, modulus): 1})

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.vars.isdisjoint(values):
            return self
        return weighted([atom.substitute(values) for atom in self.terms], self.terms.values()) + self.constant

    def stride(self, var: Var) -> int | None:
        """How much it grows with `var`, or None if that varies."""
        if any(var in atom.vars for atom in self.terms if atom is not var):
            return None
        return self.terms.get(var, 0)

    def is_contiguous(self, var: Var) -> bool:
        return same(self.stride(var), 1)


def is_long(size: int) -> bool:
    """Whether it may be more than 1."""
    return is_open(size) or size > 1


def by_size(size: int) -> tuple[int, str]:
    """A key that sorts sizes without asking about open ones."""
    return typical(size), text_of(size)


def _common_factor(a: int, b: int) -> int:
    for one, other in ((a, b), (b, a)):
        if is_open(one) and divides(one, other):
            return abs(one)
    return math.gcd(*terms_of(a).values(), *terms_of(b).values())


def number(value: int) -> Index:
    return Index({}, value)


ZERO = number(0)


def weighted(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    terms: dict[Atom, int] = {}
    constant = 0
    for index, weight in zip(indices, weights, strict=True):
        constant += index.constant * weight
        for atom, scale in index.terms.items():
            terms[atom] = terms.get(atom, 0) + scale * weight
    return _recombined(Index(terms, constant))


def _recombined(index: Index) -> Index:
    """Turns `x // 4 * 4 + x % 4` back into `x`."""
    digits = [atom for atom in index.terms if isinstance(atom, Digit)]
    for low in digits:
        for high in digits:
            if low.modulus is None or high.of != low.of or not same(high.divisor, low.divisor * low.modulus):
                continue
            if same(index.terms[high], index.terms[low] * low.modulus):
                modulus = None if high.modulus is None else high.modulus * low.modulus
                both = Digit(low.of, low.divisor, modulus).substitute({})
                rest = Index({a: scale for a, scale in index.terms.items() if a not in {low, high}}, index.constant)
                return rest + both * index.terms[low]
    return index


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted(coordinates, dense_strides(shape))


def unflatten(position: Index, shape: Sequence[int]) -> list[Index]:
    if len(shape) == 1 and position.lies_within(shape[0]):
        return [position]
    return [position // stride % size for stride, size in zip(dense_strides(shape), shape, strict=True)]


def spread(position: Index, axes: Sequence[Var]) -> dict[Var, Index]:
    """The value of each axis at a position in their joint range."""
    return dict(zip(axes, unflatten(position, [axis.size for axis in axes]), strict=True))


def extent(axes: Iterable[Var]) -> int:
    return math.prod(axis.size for axis in axes)


def sizes_text(axes: Iterable[Var]) -> str:
    return "*".join(f"({text})" if " " in text else text for text in (text_of(axis.size) for axis in axes))


def joint(axes: Sequence[Var]) -> Index:
    """The position in the axes' joint range."""
    return Index({axis: extent(axes[i + 1 :]) for i, axis in enumerate(axes)})
