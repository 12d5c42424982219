"""An attention's nest as its schedules see it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Loaded
from tfl.devices.compiler.loops.index import Index, Var, extent, sizes_text
from tfl.devices.compiler.loops.nests import Nest, Store
from tfl.devices.compiler.schedules.reduction_loops import reductions_in
from tfl.devices.compiler.target import Target
from tfl.engine.program.dtypes import BOOL, FLOAT32, INT64
from tfl.engine.program.open_sizes import divides, typical

# A mask of this or less swallows any score. Beside a logit ten times as high, its weight is exactly 0.
_SWALLOWING = -1e30


class Operand(NamedTuple):
    """An element of the queries, the keys or the like."""

    value: Expr
    depth: Var


class Grid:
    def __init__(self, nest: Nest, target: Target) -> None:
        assert nest.attention
        self.nest, self.target = nest, target
        self.key, rows, self.logits, self.largest = nest.attention
        self.query = max(reversed(rows), key=lambda axis: typical(axis.size), default=Var(1))
        self.batch = [axis for axis in nest.axes if axis not in rows]
        self.groups = [axis for axis in rows if axis is not self.query]  # Such as the heads that share their keys.
        self.scores = reductions_in(nest.exprs)
        self.sums = [store for store in nest.stores if store.value.op not in ("largest", "total")]
        depths = [score.data[1][0].size for score in self.scores] + [self.depth_of(store).size for store in self.sums]
        self.lanes = functools.reduce(math.gcd, depths, target.lanes(FLOAT32))
        self.flops = 2 * sum(depths) * extent([*nest.axes, self.key])
        self.c_type = f"f32x{self.lanes}" if self.lanes > 1 else "f32"

    def __str__(self) -> str:
        return f"{sizes_text(self.nest.axes)} x {sizes_text([self.key])} keys"

    def depth_of(self, store: Store) -> Var:
        """It is the last axis of the result."""
        (depth,) = (var for var in store.index.vars - {*self.nest.axes, self.key} if store.index.is_contiguous(var))
        return depth

    @staticmethod
    def factors_of(score: Expr) -> list[Operand]:
        return [Operand(factor, score.data[1][0]) for factor in score.args[0].args]

    def visibility(self, largest: Expr) -> Expr | None:
        """False only where the weight is surely 0, given the row's largest logit so far. None if nothing is masked."""
        floor = _floor(self.logits)
        if floor.op == "constant":
            return None
        is_low = _holds("less_equal", floor, constant(_SWALLOWING))
        is_beaten = _holds("and", is_low, _holds("less", constant(_SWALLOWING / 10), largest))
        return _holds("not", _holds("or", _holds("equal", floor, constant(-math.inf)), is_beaten))


def _holds(op: str, *args: Expr) -> Expr:
    return x.make(op, BOOL, args)


def constant(value: float) -> Expr:
    return x.scalar(value, FLOAT32)


def _floor(logits: Expr) -> Expr:
    """The logits for a score of 0, as far as masks are chosen or added. Any other function of the score counts as 0."""
    if not reductions_in([logits]):
        return logits
    if logits.op == "select" and not reductions_in(logits.args[:1]):
        return x.make("select", FLOAT32, [logits.args[0], *map(_floor, logits.args[1:])])
    if logits.op == "add":
        terms = [term for term in map(_floor, logits.args) if term is not constant(0)]
        return x.make("add", FLOAT32, terms) if len(terms) > 1 else next(iter(terms), constant(0))
    return constant(0)


def clamped(index: Index, size: int, block: int) -> Index:
    """A position in a block, lane by lane. Those past the end repeat the last one."""
    return index if divides(block, size) else Index({Loaded(x.position(index, INT64), size): 1})


def with_branches(value: Expr, depth: Var) -> Expr:
    """A choice of whole rows, as between a cache and its new row, then loads only the one that is chosen."""
    is_of_rows = value.op == "select" and depth not in value.args[0].vars
    return x.branch(*value.args) if is_of_rows else value


def with_scores(exprs: Sequence[Expr], scores: Mapping[Expr, Expr], values: Mapping[Var, Index]) -> list[Expr]:
    return x.transform(exprs, scores.get, values)


def named(w: Writer, name: str, lane: Index) -> Expr:
    """An expression that stands for a variable of the kernel."""
    expr = x.make("accumulator", FLOAT32, data=name, index=lane)
    w.known[expr] = name
    return expr


def finite_top(w: Writer, top: str, c_type: str) -> str:
    """What to subtract from the logits. While all so far are hidden, 0 keeps their powers 0 and not NaN."""
    return w.declare(c_type, f"select_{c_type}({top} == -INFINITY, splat_{c_type}(0.0f), {top})")
