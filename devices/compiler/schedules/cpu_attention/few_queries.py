"""Attention for a few queries, as in a language model's step. The lanes run along the depth.

Its time goes to reading the keys and values. So a work-item reads a stretch of them straight through, once, for all the
heads that lie side by side and all the queries that share them. Where that leaves too few work-items, the keys are cut
into *parts*, and a second kernel joins the parts' results.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.index import ZERO, Index, Var, extent, number, spread, unflatten
from tfl.devices.compiler.schedules.attention_grid import (
    Grid,
    Operand,
    clamped,
    constant,
    finite_top,
    named,
    with_branches,
    with_scores,
)
from tfl.devices.compiler.schedules.reduction_loops import across_lanes
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.open_sizes import divides, is_open, typical

_LINE = 16  # Elements in a cache line.
_ITEMS, _LEAST_PART = 16, 128  # Enough work-items, and the fewest keys that are worth one.

_Place = Mapping[Var, Index]


def _lies_within_a_key(axis: Var, key: Var, operand: Operand) -> bool:
    """Whether a step along it is shorter than one to the next key, as it is for the heads in a cache."""
    steps = [
        (load.index.stride(axis), [scale for atom, scale in load.index.terms.items() if key in atom.vars])
        for load in x.loads_in([operand.value])
        if load.index and operand.depth in load.index.vars
    ]
    pairs = [(own, other) for own, others in steps for other in others]
    return bool(pairs) and all(own and typical(own) < typical(other) for own, other in pairs)


class FewQueries:
    """A block is as many keys as a vector has lanes. Each query has a record: its sums of values, its sums of powers
    by lane, and its largest logit so far."""

    def __init__(self, grid: Grid) -> None:
        self.g, self.lanes, self.flops, axes = grid, grid.lanes, grid.flops, grid.nest.axes
        (self.store,) = grid.sums
        self.queries, self.keys = grid.factors_of(grid.scores[0])
        self.values = Operand(self.store.value, grid.depth_of(self.store))
        self.rows = [axis for axis in axes if axis not in grid.batch and not is_open(axis.size)]
        heads = [axis for axis in grid.batch if _lies_within_a_key(axis, grid.key, self.keys)]
        others = extent([axis for axis in axes if axis not in (*self.rows, *heads)])
        most_parts = _ITEMS if is_open(grid.key.size) else max(1, grid.key.size // _LEAST_PART)
        is_enough = not is_open(others * extent(heads)) and others * most_parts >= _ITEMS
        self.heads = heads if is_enough else []
        self.outer = [axis for axis in axes if axis not in (*self.rows, *self.heads)]
        self.outer_items = extent(self.outer)
        self.parts = 1 if is_open(self.outer_items) else min(most_parts, ceil_div(_ITEMS, self.outer_items))
        self.items, self.count = self.outer_items * self.parts, extent([*self.heads, *self.rows])
        self.record = self.values.depth.size + 2 * self.lanes
        self.records = Region(FLOAT32, self.items * self.count * self.record) if self.parts > 1 else None
        fitting = grid.target.registers * 3 // 4 * self.lanes // self.values.depth.size
        self.tile = max(size for size in range(1, max(fitting, 1) + 1) if extent(self.rows) % size == 0)

    def __str__(self) -> str:
        return f"{self.g}, {self.tile} at a time" + f", in {self.parts} parts" * (self.parts > 1)

    def write(self, w: Writer, item: Index) -> None:
        self.w, lanes, (outer, part) = w, self.lanes, unflatten(item, [self.outer_items, self.parts])
        records = self.records or w.local_array(FLOAT32, self.count * self.record)
        first_record, depth = item * self.count if self.records else ZERO, self.queries.depth.size
        self.stashed = w.local_array(FLOAT32, self.count * depth)
        with w.vectors(lanes) as self.lane:
            with w.loop(Var(self.count)) as query:
                for i, vector in enumerate(self._vectors(self.queries, self._place(outer, query))):
                    w.store(self.stashed, query * depth + self.lane + i * lanes, w.value(vector, lanes))
                for i in range(0, self.record, lanes):
                    start = constant(-math.inf if i == self.record - lanes else 0)
                    w.store(records, (first_record + query) * self.record + self.lane + i, w.value(start, lanes))
            blocks = Var(ceil_div(self.g.key.size, lanes))
            begin, end = (f"{w.index(part + i)} * {w.size(blocks.size)} / {self.parts}" for i in (0, 1))
            with w.loop(blocks, begin, end) as block, w.loop(Var(self.count // self.tile)) as tile:
                queries = [tile * self.tile + i for i in range(self.tile)]
                starts = [(first_record + query) * self.record for query in queries]
                self._add_block(outer, queries, records, starts, block * lanes)
            if not self.records:
                self._finish(outer, records, ZERO)

    def write_joining(self, w: Writer, item: Index) -> None:
        assert self.records
        self.w = w
        with w.vectors(self.lanes) as self.lane:
            self._finish(item, self.records, item * self.parts * self.count)

    def _place(self, outer: Index, query: Index) -> dict[Var, Index]:
        return spread(outer, self.outer) | spread(query, [*self.heads, *self.rows])

    def _vectors(self, operand: Operand, place: _Place) -> list[Expr]:
        value, starts = with_branches(*operand), range(0, operand.depth.size, self.lanes)
        return [x.substitute([value], {**place, operand.depth: self.lane + i})[0] for i in starts]

    def _across_lanes(self, kind: str, vector: str) -> str:
        return across_lanes(self.w, x.make("reduce", FLOAT32, [constant(0)], (kind, ())), vector, self.lanes)

    def _add_block(
        self, outer: Index, queries: Sequence[Index], records: Region, starts: Sequence[Index], first: Index
    ) -> None:
        w, g, lanes, c_type = self.w, self.g, self.lanes, self.g.c_type
        keys = {g.key: clamped(first + self.lane, g.key.size, lanes)}
        places = [self._place(outer, query) | keys for query in queries]
        tops = [x.load(records, start + self.record - lanes) for start in starts]
        tests = zip(map(g.visibility, tops), places, strict=True)
        seen = " | ".join(w.value(x.substitute([test], place)[0], lanes) for test, place in tests if test)
        with w.block(f"if (any_{c_type.replace('f', 'i')}({seen}))" if seen else None):
            powers, sums = w.local_array(FLOAT32, self.tile * lanes), []
            for i, logits in enumerate(self._logits(queries, places, first)):
                before, of_total = w.value(tops[i]), starts[i] + self.values.depth.size + self.lane
                top = w.declare("f32", f"first_maximum_f32({before}, {self._across_lanes('maximum', logits)})")
                shift = finite_top(w, top, "f32")
                shrink = w.declare(c_type, f"splat_{c_type}(exp_f32({before} - {shift}))")
                w.store(powers, self.lane + i * lanes, power := w.declare(c_type, f"exp_{c_type}({logits} - {shift})"))
                w.store(records, of_total, f"fma_{c_type}({w.value(x.load(records, of_total))}, {shrink}, {power})")
                w.store(records, starts[i] + self.record - lanes, top)
                old = [x.load(records, starts[i] + self.lane + j) for j in range(0, self.values.depth.size, lanes)]
                sums.append([w.declare(c_type, f"{w.value(vector)} * {shrink}", "total") for vector in old])
            with w.loop(Var(lanes), stop=w.index(w.at_most(number(g.key.size) - first, lanes))) as key:
                for j, value in enumerate(self._vectors(self.values, places[0] | {g.key: first + key})):
                    for i, own in enumerate(sums):
                        factors = f"{w.value(x.load(powers, key + i * lanes), lanes)}, {w.value(value, lanes)}"
                        w.line(f"{own[j]} = fma_{c_type}({factors}, {own[j]});")
            for start, own in zip(starts, sums, strict=True):
                for j, vector in enumerate(own):
                    w.store(records, start + self.lane + j * lanes, vector)

    def _logits(self, queries: Sequence[Index], places: Sequence[dict[Var, Index]], first: Index) -> list[str]:
        w, g, lanes, c_type = self.w, self.g, self.lanes, self.g.c_type
        products, depth = w.local_array(FLOAT32, self.tile * lanes * lanes), self.keys.depth.size
        with w.loop(Var(lanes)) as key:
            vectors = self._vectors(self.keys, places[0] | {g.key: w.at_most(first + key, g.key.size - 1)})
            self._prefetch(places[0] | {g.key: w.at_most(first + key + lanes, g.key.size - 1)})
            for i, query in enumerate(queries):
                total = w.declare(c_type, w.value(constant(0), lanes), "total")
                for j, vector in enumerate(vectors):
                    own = w.value(x.load(self.stashed, query * depth + self.lane + j * lanes))
                    w.line(f"{total} = fma_{c_type}({own}, {w.value(vector, lanes)}, {total});")
                w.store(products, (key + i * lanes) * lanes + self.lane, total)
        found = []
        for i, place in enumerate(places):
            # Each round adds neighbouring lanes, and packs two vectors into one. At the end a lane is a key's score.
            sums = [w.value(x.load(products, self.lane + (i * lanes + key) * lanes)) for key in range(lanes)]
            while len(sums) > 1:
                pairs = zip(sums[::2], sums[1::2], strict=True)
                sums = [w.declare(c_type, f"even_{c_type}({a}, {b}) + odd_{c_type}({a}, {b})") for a, b in pairs]
            (logit,) = with_scores([g.logits], {g.scores[0]: named(w, sums[0], self.lane)}, place)
            if not divides(lanes, g.key.size):
                logit = x.make("select", FLOAT32, (x.within(first + self.lane, g.key.size), logit, constant(-math.inf)))
            found.append(w.value(logit, lanes))
        return found

    def _prefetch(self, place: _Place) -> None:
        """A cache has left the processor's own by the time that a model comes back to it."""
        for operand in (self.keys, self.values):
            for load in x.loads_in([operand.value]):
                if load.index and load.index.is_contiguous(operand.depth) and self.g.key in load.index.vars:
                    for vector in self._vectors(Operand(load, operand.depth), place)[:: max(1, _LINE // self.lanes)]:
                        self.w.prefetch(vector, 0, is_far=True)

    def _finish(self, outer: Index, records: Region, first_record: Index) -> None:
        """Each part counts as much as its largest logit says."""
        w, g, lanes, c_type = self.w, self.g, self.lanes, self.g.c_type
        with w.loop(Var(self.count)) as query:

            def field(part: Index, offset: Index) -> str:
                return w.value(x.load(records, (first_record + part * self.count + query) * self.record + offset))

            top, of_top = w.declare("f32", "-INFINITY", "top"), number(self.record - lanes)
            with w.loop(Var(self.parts)) as part:
                w.line(f"{top} = first_maximum_f32({top}, {field(part, of_top)});")
            shift = finite_top(w, top, "f32")
            sums = [w.declare(c_type, w.value(constant(0), lanes), "total") for _ in range(self.record // lanes - 1)]
            with w.loop(Var(self.parts)) as part:
                share = w.declare(c_type, f"splat_{c_type}(exp_f32({field(part, of_top)} - {shift}))")
                for i, vector in enumerate(sums):
                    w.line(f"{vector} = fma_{c_type}({field(part, self.lane + i * lanes)}, {share}, {vector});")
            total, place = self._across_lanes("add", sums.pop()), self._place(outer, query)
            for store in g.nest.stores:
                if store is not self.store:
                    w.store(store.region, store.index.substitute(place), top if store.value.op == "largest" else total)
            for i, vector in enumerate(sums):
                index = self.store.index.substitute(place | {self.values.depth: self.lane + i * lanes})
                w.store(self.store.region, index, f"{vector} / {total}")
