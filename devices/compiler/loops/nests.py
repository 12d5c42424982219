"""Loop nests: what a Program becomes before it is scheduled for a device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from tfl.devices.compiler.loops.expr import Expr, Region, indices_in, load, loads_in, make, merge_axes, substitute, walk
from tfl.devices.compiler.loops.index import ZERO, Index, Var, dense_strides, extent, weighted
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import INT64
from tfl.engine.program.open_sizes import (
    is_open,
)


class Home(NamedTuple):
    """Where a tensor's elements lie."""

    region: Region
    strides: Sequence[int]
    offset: Index = ZERO

    def at(self, coordinates: Sequence[Index]) -> Index:
        return weighted([*coordinates, self.offset], [*self.strides, 1])

    def load(self, coordinates: Sequence[Index]) -> Expr:
        return load(self.region, self.at(coordinates))

    def row(self, position: Index) -> Home:
        return Home(self.region, self.strides[1:], self.offset + position * self.strides[0])


def dense_home(region: Region, shape: Shape) -> Home:
    return Home(region, dense_strides(shape))


@dataclass(frozen=True, slots=True)
class Store:
    region: Region
    index: Index
    value: Expr


class Product(NamedTuple):
    """The sum over `inner` of `a * b`. `a` is a plain load; `b` depends on the nest's last axis, and `a` does not.

    `b` is a load too, or decodes a weight. If they are int32, each is a word of four bytes, and so four terms.
    If `b` is `codes`, each term is a group, as byte_products.py says.
    """

    a: Expr
    b: Expr
    inner: Sequence[Var]
    may_round: bool = False  # Its operands to bfloat16.


class Sweep(NamedTuple):
    """Work that must go in order along `along`: a running sum, or adding updates to the rows that `target` names."""

    along: Var
    target: Var | None = None  # For a scatter: the axis of rows, which start as the identity of `kind`.
    row: Index = ZERO
    kind: str = "add"
    is_sparse: bool = False  # Nothing reads the rows that no update names, so they need not be written.


class Attention(NamedTuple):
    """Sums over a grid of the nest's axes and `key`. Each store has one more axis, its depth, and reductions in its
    value are the scores.

    Forward, the stores' values are averaged over `key` with the softmax of `logits`, or are a row's `largest` logit or
    `total` of powers. Backward, each is a weight times an operand, summed over `key` or else over the `rows`.
    """

    key: Var
    rows: Sequence[Var]  # The axes that the keys and values lack.
    logits: Expr
    largest: Expr | None = None  # Backward, what the forward pass found.


@dataclass(eq=False)
class Nest:
    """For every point of `axes`, the stores. With a product, they may use its `accumulator`."""

    axes: list[Var]
    stores: list[Store]
    product: Product | None = None
    sweep: Sweep | None = None
    attention: Attention | None = None

    @property
    def exprs(self) -> list[Expr]:
        row = [make("position", INT64, index=self.sweep.row)] if self.sweep else []
        logits = filter(None, self.attention[2:] if self.attention else ())
        return [*(store.value for store in self.stores), *row, *logits, *(self.product[:2] if self.product else ())]

    @property
    def has_own_order(self) -> bool:
        """Whether its axes cannot be merged, or walked in any order."""
        return bool(self.sweep or self.attention or self.rounds)

    @property
    def rounds(self) -> bool:
        """Whether it stores its last axis as groups of bytes."""
        return any(store.value.op == "rounded" for store in self.stores)

    @property
    def indices(self) -> list[Index]:
        return [*(store.index for store in self.stores), *indices_in(self.exprs)]

    @property
    def reads(self) -> list[Region]:
        return list(dict.fromkeys(expr.data for expr in loads_in(self.exprs)))

    @property
    def writes(self) -> list[Region]:
        return [store.region for store in self.stores]

    @property
    def flops(self) -> int:
        return 2 * extent([*self.axes, *self.product.inner]) if self.product else 0

    @property
    def has_open_sizes(self) -> bool:
        bounds = [expr.data for expr in walk(self.exprs) if expr.op == "within"]
        return any(map(is_open, [extent(self.axes), *bounds])) or any(index.is_open for index in self.indices)

    def substituted(self, axes: Sequence[Var], values: Mapping[Var, Index]) -> Nest:
        exprs = substitute(self.exprs, values)
        stores = [
            Store(s.region, s.index.substitute(values), value) for s, value in zip(self.stores, exprs, strict=False)
        ]
        product = self.product and self.product._replace(a=exprs[-2], b=exprs[-1])
        return replace(self, axes=list(axes), stores=stores, product=product)

    def merged(self) -> Nest:
        """The same nest, with as few axes as its indices allow."""
        return self.substituted(*merge_axes(self.axes, self.indices))


class Touches(Protocol):
    """A nest, or the kernel that it becomes."""

    @property
    def reads(self) -> Sequence[Region]: ...
    @property
    def writes(self) -> Sequence[Region]: ...


_Leaf = TypeVar("_Leaf", bound=Touches)


@dataclass(eq=False)
class Control(Generic[_Leaf]):
    """A loop or a branch."""

    kind: str  # scan, while or cond; or map, whose iterations need nothing from one another
    bodies: list[list[_Leaf | Control[_Leaf]]]
    writes: list[Region]
    counter: Var
    limit: int | None = None
    flag: Region | None = None  # The boolean at `counter` in it says whether to go on, or to take the first body.
    carried: list[Region] = field(default_factory=list)

    @property
    def counter_bits(self) -> int:
        """Of the count of iterations. A `while` may go on for ever, and needs to know only whether that is odd."""
        return 1 if self.kind == "while" else -1

    @property
    def reads(self) -> list[Region]:
        inner = [region for body in self.bodies for statement in body for region in statement.reads]
        return inner + self.carried + ([self.flag] if self.flag else [])


def all_statements(bodies: Sequence[Sequence[_Leaf | Control[_Leaf]]]) -> Iterator[_Leaf | Control[_Leaf]]:
    for body in bodies:
        for statement in body:
            yield statement
            if isinstance(statement, Control):
                yield from all_statements(statement.bodies)  # type: ignore[misc]


def read_by(statements: Iterable[Touches]) -> dict[Region, None]:
    return dict.fromkeys(region for statement in statements for region in statement.reads)
