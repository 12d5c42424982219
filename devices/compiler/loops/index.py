"""Integer expressions over loop variables, kept in a normal form.

Reshapes turn into division and remainder, and the ranges of the variables usually let those cancel. What is left
tells whether an access is contiguous, and whether two accesses are the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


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
        return self.modulus or self.of.highest // self.divisor + 1

    @property
    def vars(self) -> frozenset[Var]:
        return self.of.vars

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        quotient = self.of.substitute(values) // self.divisor
        return quotient % self.modulus if self.modulus else quotient


class Index:
    """A constant plus a sum of multiples of atoms."""

    __slots__ = ("_hash", "constant", "terms", "vars")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms = {atom: scale for atom, scale in terms.items() if scale and atom.size > 1}
        self.constant = constant
        self.vars: frozenset[Var] = frozenset().union(*[atom.vars for atom in self.terms])
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    @property
    def lowest(self) -> int:
        return self.constant + sum(scale * (atom.size - 1) for atom, scale in self.terms.items() if scale < 0)

    @property
    def highest(self) -> int:
        return self.constant + sum(scale * (atom.size - 1) for atom, scale in self.terms.items() if scale > 0)

    @property
    def reach(self) -> int:
        """The largest magnitude that computing it can meet."""
        inner = [atom.of.reach for atom in self.terms if isinstance(atom, Digit)]
        return max([self.highest, -self.lowest, *inner])

    def __add__(self, other: Index | int) -> Index:
        return Index(self.terms, self.constant + other) if isinstance(other, int) else weighted((self, other), (1, 1))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return Index({atom: scale * factor for atom, scale in self.terms.items()}, self.constant * factor)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, where this is `whole * divisor + rest` and `rest` is at least 0."""
        rest = Index({atom: scale for atom, scale in self.terms.items() if scale % divisor}, self.constant)
        shift = rest.lowest // divisor
        whole = {atom: scale // divisor for atom, scale in self.terms.items() if scale % divisor == 0}
        return Index(whole, shift), rest - shift * divisor

    def _coarsened(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor of `divisor` with the same split, whose rest is too small to carry, such as a vector's lane."""
        for factor in sorted({math.gcd(scale, divisor) for scale in self.terms.values()} - {1}, reverse=True):
            whole, rest = self._split(factor)
            if rest.highest < factor:
                return factor, whole, rest
        return None

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.highest < divisor:
            return whole
        if coarse := rest._coarsened(divisor):
            return whole + coarse[1] // (divisor // coarse[0])
        return whole + Index({Digit(rest, divisor, None): 1})

    def __mod__(self, modulus: int) -> Index:
        _, rest = self._split(modulus)
        if rest.highest < modulus:
            return rest
        if coarse := rest._coarsened(modulus):
            return coarse[1] % (modulus // coarse[0]) * coarse[0] + coarse[2]
        (atom, scale), *others = rest.terms.items()
        if not others and scale == 1 and rest.constant == 0 and isinstance(atom, Digit) and atom.modulus is None:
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
            adjacent = low.modulus and high.of == low.of and high.divisor == low.divisor * low.modulus
            if low.modulus and adjacent and index.terms[high] == index.terms[low] * low.modulus:
                both = Digit(low.of, low.divisor, high.modulus and high.modulus * low.modulus).substitute({})
                rest = Index({a: scale for a, scale in index.terms.items() if a not in (low, high)}, index.constant)
                return rest + both * index.terms[low]
    return index


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted(coordinates, dense_strides(shape))


def unflatten(position: Index, shape: Sequence[int]) -> list[Index]:
    if len(shape) == 1 and 0 <= position.lowest <= position.highest < shape[0]:
        return [position]
    return [position // stride % size for stride, size in zip(dense_strides(shape), shape, strict=True)]


def spread(position: Index, axes: Sequence[Var]) -> dict[Var, Index]:
    """The value of each axis at a position in their joint range."""
    return dict(zip(axes, unflatten(position, [axis.size for axis in axes]), strict=True))


def extent(axes: Iterable[Var]) -> int:
    return math.prod(axis.size for axis in axes)


def joint(axes: Sequence[Var]) -> Index:
    """The position in the axes' joint range."""
    return Index({axis: extent(axes[i + 1 :]) for i, axis in enumerate(axes)})
