"""What one element of a tensor is: an expression over loads. Equal expressions are the same object."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfl.devices.compiler.loops.index import Index, Var, by_size, extent
from tfl.engine.program.dtypes import BOOL, Array, DType
from tfl.engine.program.open_sizes import (
    divides,
    is_open,
    same,
    surely_at_most,
)


class Frame(NamedTuple):
    """Kernels write only the inside of a region that has one. The border is filled beforehand."""

    key: Hashable  # The same for regions whose borders are the same.
    fill: float
    is_open: bool  # The border moves when a dimension changes.


@dataclass(eq=False)
class Region:
    """Memory that kernels read or write. Two regions that never overlap may lie in one buffer."""

    dtype: DType
    size: int
    data: Array | None = None  # A constant's.
    within: Region | None = None
    frame: Frame | None = None

    @property
    def buffer(self) -> Region:
        return self.within or self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_open(self) -> bool:
        return is_open(self.size) or (self.frame is not None and self.frame.is_open)


class Expr:
    """`op` is an elementwise primitive, or one of these, with what `data` holds:

    constant     its bytes
    load         the Region, at `index`
    position     nothing: it is `index` as a number
    fma          nothing: it is a * b + c
    pair         nothing: it is a word of its two arguments as bfloat16, held like a float32 but never computed with
    from_bits    nothing: it is the float whose bits are the lowest ones of an int32
    within       a size: whether 0 <= `index` < size
    branch       nothing: like `select`, but the side not chosen may be out of bounds, so it is not evaluated
    reduce       the combining primitive and the variables that it runs over
    largest      nothing, like `total`: they are the statistics of a row of attention
    rounded      whether it is for int4, and for scales by halves: its argument is stored in records of bytes
    codes        a storage format: its argument is the first word of a column of such a weight
    accumulator  nothing: it is a contraction's result at `index`, before it is stored
    """

    __slots__ = ("__weakref__", "args", "data", "dtype", "index", "op", "vars")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    data: Any
    index: Index | None
    vars: frozenset[Var]


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def make(op: str, dtype: DType, args: Sequence[Expr] = (), data: Any = None, index: Index | None = None) -> Expr:
    key = (op, dtype, tuple(args), data, index)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr()
        found.op, found.dtype, found.args, found.data, found.index = key
        found.vars = frozenset(index.vars if index else ()).union(*[arg.vars for arg in args])
        if op == "reduce":
            found.vars -= set(data[1])
    return found


def scalar(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return make("constant", dtype, data=np.asarray(value).astype(dtype).tobytes())


def value_of(constant: Expr) -> Any:
    return np.frombuffer(constant.data, constant.dtype)[0].item()


def load(region: Region, index: Index) -> Expr:
    return make("load", region.dtype, data=region, index=index)


def pair(first: Expr, second: Expr) -> Expr:
    return make("pair", first.dtype, (first, second))


def position(index: Index, dtype: DType) -> Expr:
    is_known = not index.terms and not is_open(index.constant)
    return scalar(index.constant, dtype) if is_known else make("position", dtype, index=index)


def within(index: Index, size: int) -> Expr:
    if index.lies_within(size) or surely_at_most(size, index.lowest) or surely_at_most(index.highest, -1):
        return scalar(index.lies_within(size), BOOL)
    # In units of a stride that no smaller term can cross, the test is the same in every lane of a vector.
    for unit in sorted({abs(scale) for scale in index.terms.values()} - {1}, key=by_size, reverse=True):
        if divides(unit, size) and (index // unit).terms.keys() < index.terms.keys():
            return within(index // unit, size // unit)
    return make("within", BOOL, data=size, index=index)


def branch(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if condition.op == "constant":
        return if_true if value_of(condition) else if_false
    return make("branch", if_true.dtype, (condition, if_true, if_false))


@functools.cache
def _reduction_var(depth: int, size: int) -> Var:
    return Var(size)


def reduction(kind: str, body: Expr, over: Sequence[Var]) -> Expr:
    """Reductions of one shape share their variables, so that one loop can serve several."""
    merged, renaming = merge_axes(over, indices_in([body]))
    if not merged:
        return substitute([body], renaming)[0]
    shared = {var: _reduction_var(depth, var.size) for depth, var in enumerate(merged)}
    (body,) = substitute(substitute([body], renaming), {var: new.index for var, new in shared.items()})
    return make("reduce", body.dtype, [body], (kind, tuple(shared.values())))


@dataclass(frozen=True, slots=True)
class Loaded:
    """An index that comes from data, clamped into [0, size)."""

    expr: Expr
    size: int

    @property
    def vars(self) -> frozenset[Var]:
        return self.expr.vars

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return Index({Loaded(substitute([self.expr], values)[0], self.size): 1})


def substitute(exprs: Sequence[Expr], values: Mapping[Var, Index]) -> list[Expr]:
    return transform(exprs, lambda expr: expr if expr.vars.isdisjoint(values) else None, values)


def transform(exprs: Sequence[Expr], replace: Callable[[Expr], Expr | None], values: Mapping[Var, Index]) -> list[Expr]:
    """Rebuilds expressions with `values` in their indices. `replace` may give a whole part's replacement."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = replace(expr) or rebuild(expr)
        return done[expr]

    def rebuild(expr: Expr) -> Expr:
        args, index = [visit(arg) for arg in expr.args], expr.index and expr.index.substitute(values)
        if expr.op == "within" and index:
            return within(index, expr.data)
        if expr.op == "position" and index:
            return position(index, expr.dtype)
        return branch(*args) if expr.op == "branch" else make(expr.op, expr.dtype, args, expr.data, index)

    return [visit(expr) for expr in exprs]


def _loaded_in(index: Index) -> Iterator[Expr]:
    for atom in index.terms:
        if isinstance(atom, Loaded):
            yield atom.expr
        elif not isinstance(atom, Var):
            yield from _loaded_in(atom.of)  # type: ignore[attr-defined]


def walk(exprs: Iterable[Expr], into_indices: bool = True) -> list[Expr]:
    """Every part, once, each before the parts that it is made of when they are first met."""
    found: dict[Expr, None] = {}
    pending = list(exprs)[::-1]
    while pending:
        expr = pending.pop()
        if expr not in found:
            found[expr] = None
            pending += reversed(expr.args)
            pending += _loaded_in(expr.index) if expr.index and into_indices else ()
    return list(found)


def loads_in(exprs: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(exprs) if expr.op == "load"]


def indices_in(exprs: Iterable[Expr]) -> list[Index]:
    return [expr.index for expr in walk(exprs) if expr.index]


def merge_axes(axes: Sequence[Var], indices: Sequence[Index]) -> tuple[list[Var], dict[Var, Index]]:
    """Joins neighbouring axes that every index walks as one. Gives the new axes, and the old ones' values."""
    runs: list[list[Var]] = []
    for axis in axes:
        if not same(axis.size, 1):
            if runs and all(_continues(index, runs[-1][-1], axis) for index in indices):
                runs[-1].append(axis)
            else:
                runs.append([axis])
    merged = [run[0] if len(run) == 1 else Var(extent(run)) for run in runs]
    values: dict[Var, Index] = {}
    for run, joint in zip(runs, merged, strict=True):
        if len(run) > 1:  # The last axis's stride walks them all.
            values |= {axis: joint.index * int(axis is run[-1]) for axis in run}
    return merged, values


def _continues(index: Index, outer: Var, inner: Var) -> bool:
    stride = index.stride(inner)
    return stride is not None and same(index.stride(outer), stride * inner.size)
