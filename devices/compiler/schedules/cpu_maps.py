"""The CPU schedule of elementwise kernels and reductions: a few long-running work-items, each over vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.index import Index, Var, extent, spread
from tfl.devices.compiler.loops.nests import Nest, Store
from tfl.devices.compiler.schedules.reduction_loops import (
    contiguity,
    doubled,
    most_lanes,
    reductions_in,
    widest,
    write_reductions,
)
from tfl.devices.compiler.target import Target
from tfl.engine.program.dims import ceil_div

_ITEMS_PER_CORE = 4  # So that a core which starts late does not hold up the others.


def work_of(nest: Nest) -> int:
    parts = x.walk(nest.exprs)
    repeats = max([extent(part.data[1]) for part in parts if part.op == "reduce"], default=1)
    return extent(nest.axes) * repeats * len(parts)


def lanes_for(stores: Sequence[Store], axis: Var, target: Target) -> int:
    """The width of the vectors along `axis`, which is 1 where they would not pay."""
    exprs = [store.value for store in stores]
    parts, reductions = x.walk(exprs), reductions_in(exprs)
    lanes = widest(axis.size, most_lanes(exprs, axis, target))
    for reduction in reductions:
        inner = reduction.data[1][-1]
        if inner.size >= 8 and contiguity(reduction.args, inner) > contiguity(reduction.args, axis):
            return 1
    if reductions:
        lanes = doubled(lanes, axis, target)
    conditions = [part.args[0] for part in parts if part.op == "branch" and axis in part.args[0].vars]
    while lanes > 1 and conditions:
        lane = Var(lanes)
        position = Var(axis.size // lanes).index * lanes + lane.index
        if axis.size % lanes == 0 and not any(lane in c.vars for c in x.substitute(conditions, {axis: position})):
            break
        lanes //= 2
    return lanes


@contextlib.contextmanager
def share(w: Writer, count: int, item: Index, items: int) -> Iterator[Index]:
    """A loop over one work-item's part of `count` iterations."""
    if count % items == 0:
        with w.loop(Var(count // items)) as offset:
            yield item * (count // items) + offset
    else:
        first, last = (f"{w.index(item * count + shift)} / {items}" for shift in (0, count))
        with w.loop(Var(count), first, last) as position:
            yield position


class MapSchedule:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest = nest = nest.merged()
        self.kind = "reduce" if reductions_in(nest.exprs) else "map"
        *self.outer, self.inner = nest.axes or [Var(1)]
        self.lanes = lanes_for(nest.stores, self.inner, target)
        self.vectors = ceil_div(self.inner.size, self.lanes)
        least_work = 10_000 if target.runs_in_process else 60_000  # Operations worth handing to another core.
        wanted = widest(max(1, work_of(nest) // least_work), target.units * _ITEMS_PER_CORE)
        # Rows are shared out whole if there are enough of them. Otherwise each is cut into runs.
        # A last vector that moves back must stay within its run, or two threads would store the same values.
        most_runs = self.vectors if self.inner.size % self.lanes == 0 else self.vectors // 2
        self.runs = min(most_runs, wanted) if extent(self.outer) < 2 * wanted else 1
        self.items = min(wanted, extent(self.outer) * self.runs)

    def __str__(self) -> str:
        over = [f"over {'*'.join(str(var.size) for var in r.data[1])}" for r in reductions_in(self.nest.exprs)[:1]]
        return ", ".join(["*".join(str(axis.size) for axis in (*self.outer, self.inner)), *over, f"{self.lanes} lanes"])

    def write(self, w: Writer, item: Index) -> None:
        exprs = self.nest.exprs
        w.hoist(exprs, frozenset(self.nest.axes))
        with contextlib.ExitStack() as loops:
            # The innermost of the outer axes get loops of their own, which saves dividing for every row.
            shared = list(self.outer)
            own: list[Var] = []
            while shared and self.runs == 1 and extent(shared[:-1]) % self.items == 0:
                own.insert(0, shared.pop())
            row = loops.enter_context(share(w, extent(shared) * self.runs, item, self.items))
            stores = moved(self.nest.stores, spread(row // self.runs, shared))
            for axis in own:
                loops.enter_context(w.loop(axis))
            w.hoist([store.value for store in stores], self.inner.vars)
            vector = loops.enter_context(share(w, self.vectors, row % self.runs, self.runs))
            lane = loops.enter_context(w.vectors(self.lanes))
            # The last vector moves back to fit. It stores some values twice, which is harmless.
            stores = moved(stores, {self.inner: w.at_most(vector * self.lanes, self.inner.size - self.lanes) + lane})
            write_reductions(w, [store.value for store in stores], vectorize=self.lanes == 1)
            w.store_all(stores)
