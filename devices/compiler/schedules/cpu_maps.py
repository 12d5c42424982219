"""The CPU schedule of elementwise kernels and reductions: a few long-running work-items, each over vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.in_place import overwrites_its_input
from tfl.devices.compiler.loops.index import Index, Var, extent, sizes_text, spread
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
from tfl.engine.program.open_sizes import (
    divides,
    is_open,
    same,
    surely_at_most,
    typical,
)

_ITEMS_PER_CORE = 4  # So that a core which starts late does not hold up the others.
_LONG_RUN = 256  # Vectors, beside which working out a row's place costs nothing.
_EVEN_ENOUGH = 32  # Rows for each work-item, so that one row more or less is a few percent.


def work_of(nest: Nest) -> int:
    parts = x.walk(nest.exprs)
    repeats = max([typical(extent(part.data[1])) for part in parts if part.op == "reduce"], default=1)
    return typical(extent(nest.axes)) * repeats * len(parts)


def lanes_for(stores: Sequence[Store], axis: Var, target: Target) -> int:
    """The width of the vectors along `axis`, which is 1 where they would not pay."""
    exprs = [store.value for store in stores]
    parts, reductions = x.walk(exprs), reductions_in(exprs)
    lanes = widest(axis.size, most_lanes(exprs, axis, target))
    for reduction in reductions:
        inner = reduction.data[1][-1]
        if typical(inner.size) >= 8 and contiguity(reduction.args, inner) > contiguity(reduction.args, axis):
            return 1
    if reductions:
        lanes = doubled(lanes, axis, target)
    conditions = [part.args[0] for part in parts if part.op == "branch" and axis in part.args[0].vars]
    while lanes > 1 and conditions:
        lane = Var(lanes)
        position = Var(axis.size // lanes).index * lanes + lane.index
        if divides(lanes, axis.size) and not any(lane in c.vars for c in x.substitute(conditions, {axis: position})):
            break
        lanes //= 2
    return lanes


@contextlib.contextmanager
def share(w: Writer, count: int, item: Index, items: int, end: int | None = None) -> Iterator[Index]:
    """A loop over one work-item's part of `count` iterations. The last work-item goes on to `end`."""
    end = count if end is None else end
    if divides(items, count) and same(end, count):
        with w.loop(Var(count // items)) as offset:
            yield item * (count // items) + offset
    elif items == 1:
        with w.loop(Var(end)) as position:
            yield position
    else:
        first, last = (f"{w.index(item * count + shift)} / {items}" for shift in (0, count))
        if not same(end, count):
            last = w.index(w.let(end + 1, f"{w.index(item)} == {items - 1} ? {w.size(end)} : {last}"))
        with w.loop(Var(end), first, last) as position:
            yield position


class MapSchedule:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest = nest = nest.merged()
        self.kind = "reduce" if reductions_in(nest.exprs) else "map"
        *self.outer, self.inner = nest.axes or [Var(1)]
        self.lanes = lanes_for(nest.stores, self.inner, target)
        least_work = 10_000 if target.runs_in_process else 60_000  # Operations worth handing to another core.
        wanted = widest(max(1, work_of(nest) // least_work), target.units * _ITEMS_PER_CORE)
        # Rows are shared out whole if there are enough of them. Otherwise each is cut into runs.
        rows, vectors = extent(self.outer), max(1, typical(self.inner.size) // self.lanes)
        if is_open(rows):  # There may be just one.
            self.runs = min(wanted, max(1, vectors // _LONG_RUN))
        else:
            self.runs = min(wanted, vectors) if rows < 2 * wanted else 1
        self.items = min(wanted, max(1, typical(rows)) * self.runs)

    def __str__(self) -> str:
        over = [f"over {sizes_text(r.data[1])}" for r in reductions_in(self.nest.exprs)[:1]]
        return ", ".join([sizes_text([*self.outer, self.inner]), *over, f"{self.lanes} lanes"])

    def _shares_evenly(self, axes: Sequence[Var]) -> bool:
        return divides(self.items, extent(axes)) or surely_at_most(_EVEN_ENOUGH * self.items, extent(axes))

    def write(self, w: Writer, item: Index) -> None:
        w.hoist(self.nest.exprs, frozenset(self.nest.axes))
        with contextlib.ExitStack() as loops:
            # The innermost of the outer axes get loops of their own, which saves dividing for every row.
            shared = list(self.outer)
            own: list[Var] = []
            while shared and self.runs == 1 and self._shares_evenly(shared[:-1]):
                own.insert(0, shared.pop())
            row = loops.enter_context(share(w, extent(shared) * self.runs, item, self.items))
            stores = moved(self.nest.stores, spread(row // self.runs, shared))
            for axis in own:
                loops.enter_context(w.loop(axis))
            w.hoist([store.value for store in stores], self.inner.vars)
            for has_a_vector in w.either(self.lanes == 1 or w.at_least(self.inner.size, self.lanes)):
                self._write_run(w, stores, row % self.runs, self.lanes if has_a_vector else 1)

    def _write_run(self, w: Writer, stores: Sequence[Store], run: Index, lanes: int) -> None:
        """The last vector moves back to fit, and stores some values again. So it belongs to the run before it.
        An update in place must not be applied twice, so there the last values are done one by one."""

        def store(position: Index) -> None:
            placed = moved(stores, {self.inner: position})
            write_reductions(w, [store.value for store in placed], vectorize=self.lanes == 1)
            w.store_all(placed)

        size = self.inner.size
        has_tail = not divides(lanes, size) and overwrites_its_input(self.nest)
        end = size // lanes if has_tail else ceil_div(size, lanes)
        with share(w, size // lanes, run, self.runs, end) as vector, w.vectors(lanes) as lane:
            store(w.at_most(vector * lanes, size - lanes) + lane)
        if has_tail:
            with w.when_equal(run, self.runs - 1), w.loop(Var(size % lanes)) as element:
                store(element + end * lanes)
