"""Attention for one query at a time, as in a language model's step. The lanes run along the depth."""

from __future__ import annotations

import math

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import ZERO, Index, Var, extent, number, spread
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
from tfl.engine.program.open_sizes import divides

_LINE = 16  # Elements in a cache line.


class SingleQueries:
    """A block is as many keys as a vector has lanes."""

    def __init__(self, grid: Grid) -> None:
        self.g, self.lanes, self.flops, self.items = grid, grid.lanes, grid.flops, extent(grid.nest.axes)

    def __str__(self) -> str:
        return f"{self.g}, one query at a time"

    def _vectors(self, value: Expr, depth: Var, lane: Index, key: Index = ZERO) -> list[Expr]:
        place = self.place | {self.g.key: key}
        value = with_branches(value, depth)
        return [x.substitute([value], place | {depth: lane + i})[0] for i in range(0, depth.size, self.lanes)]

    def write(self, w: Writer, item: Index) -> None:
        g, lanes, c_type = self.g, self.lanes, self.g.c_type
        self.w, self.place, zero = w, spread(item, g.nest.axes), w.value(constant(0), lanes)
        self.top, self.total = w.declare("f32", "-INFINITY", "top"), w.declare(c_type, zero, "total")
        self.sums = {s: [w.declare(c_type, zero, "total") for _ in range(g.depth_of(s).size // lanes)] for s in g.sums}
        with w.vectors(lanes) as lane:
            queries = [w.value(vector, lanes) for vector in self._vectors(*g.factors_of(g.scores[0])[0], lane)]
            with w.loop(Var(ceil_div(g.key.size, lanes))) as block:
                place = self.place | {g.key: clamped(block * lanes + lane, g.key.size, lanes)}
                visible = g.visibility(named(w, self.top, ZERO))
                seen = visible and w.value(x.substitute([visible], place)[0], lanes)
                with w.block(f"if (any_{c_type.replace('f', 'i')}({seen}))" if seen else None):
                    self._add_block(self._logits(queries, block * lanes, lane, place), block * lanes, lane)
            self._finish(lane)

    def _prefetch(self, operand: Operand, lane: Index, key: Index) -> None:
        """A cache has left the processor's own by the time that a model comes back to it."""
        for load in x.loads_in([operand.value]):
            if load.index and load.index.is_contiguous(operand.depth) and self.g.key in load.index.terms:
                for vector in self._vectors(load, operand.depth, lane, key)[:: max(1, _LINE // self.lanes)]:
                    self.w.prefetch(vector, 0)

    def _across_lanes(self, kind: str, vector: str) -> str:
        return across_lanes(self.w, x.make("reduce", FLOAT32, [constant(0)], (kind, ())), vector, self.lanes)

    def _add_block(self, logits: str, first: Index, lane: Index) -> None:
        w, g, lanes, c_type = self.w, self.g, self.lanes, self.g.c_type
        before, powers = w.declare("f32", self.top), w.local_array(FLOAT32, lanes)
        w.line(f"{self.top} = first_maximum_f32({self.top}, {self._across_lanes('maximum', logits)});")
        shift = finite_top(w, self.top, "f32")
        shrink = w.declare(c_type, f"splat_{c_type}(exp_f32({before} - {shift}))")
        w.store(powers, lane, power := w.declare(c_type, f"exp_{c_type}({logits} - {shift})"))
        w.line(f"{self.total} = fma_{c_type}({self.total}, {shrink}, {power});")
        for store, sums in self.sums.items():
            for vector in sums:
                w.line(f"{vector} *= {shrink};")
            with w.loop(Var(lanes), stop=w.index(w.at_most(number(g.key.size) - first, lanes))) as key:
                values = self._vectors(store.value, g.depth_of(store), lane, first + key)
                for vector, value in zip(sums, values, strict=True):
                    factors = f"{w.value(x.load(powers, key), lanes)}, {w.value(value, lanes)}"
                    w.line(f"{vector} = fma_{c_type}({factors}, {vector});")

    def _finish(self, lane: Index) -> None:
        w, g, total = self.w, self.g, self._across_lanes("add", self.total)
        for store in g.nest.stores:
            index = store.index.substitute(self.place)
            if store not in self.sums:
                w.store(store.region, index, self.top if store.value.op == "largest" else total)
            for i, vector in enumerate(self.sums.get(store, ())):
                place = index.substitute({g.depth_of(store): lane + i * self.lanes})
                w.store(store.region, place, f"{vector} / {total}")

    def _logits(self, queries: list[str], first: Index, lane: Index, place: dict[Var, Index]) -> str:
        w, g, lanes, c_type = self.w, self.g, self.lanes, self.g.c_type
        products = w.local_array(FLOAT32, lanes * lanes)
        with w.loop(Var(lanes)) as key:
            keys = g.factors_of(g.scores[0])[1]
            vectors = self._vectors(*keys, lane, w.at_most(first + key, g.key.size - 1))
            self._prefetch(keys, lane, first + key + lanes)
            for store in g.sums:
                self._prefetch(Operand(store.value, g.depth_of(store)), lane, first + key)
            total = w.declare(c_type, w.value(constant(0), lanes), "total")
            for query, vector in zip(queries, vectors, strict=True):
                w.line(f"{total} = fma_{c_type}({query}, {w.value(vector, lanes)}, {total});")
            w.store(products, key * lanes + lane, total)
        # Each round adds neighbouring lanes, and packs two vectors into one. At the end a lane is a key's score.
        sums = [w.value(x.load(products, lane + i * lanes)) for i in range(lanes)]
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [w.declare(c_type, f"even_{c_type}({a}, {b}) + odd_{c_type}({a}, {b})") for a, b in pairs]
        (logit,) = with_scores([g.logits], {g.scores[0]: named(w, sums[0], lane)}, place)
        if not divides(lanes, g.key.size):
            logit = x.make("select", FLOAT32, (x.within(first + lane, g.key.size), logit, constant(-math.inf)))
        return w.value(logit, lanes)
