"""Attention for many queries, a block of queries by a block of keys at a time.

A vector's lanes are queries. So the softmax needs no sum across lanes, and each product multiplies a vector of
queries by one element of a key or a value.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.index import Index, Var, extent, number, spread, unflatten
from tfl.devices.compiler.loops.nests import Store
from tfl.devices.compiler.schedules.attention_grid import (
    Grid,
    Operand,
    clamped,
    constant,
    finite_top,
    with_branches,
    with_scores,
)
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.open_sizes import divides, typical

_ANY_DEPTH = Var(2**16)  # Operands that are equal along it share one copy.
_HEIGHT = 4  # Of a register tile. It divides every depth.
_LONG = 256  # Queries. Below this, smaller blocks waste less at the end and on the diagonal of a causal mask.


class _Blocks:
    """What the forward and the backward pass share."""

    def __init__(self, grid: Grid) -> None:
        self.g, self.lanes, self.flops = grid, grid.lanes, grid.flops
        is_long = typical(grid.query.size) >= _LONG
        self.width = 2 if not is_long else 4 if grid.target.registers > 16 else 3  # Vectors of queries in a block.
        # A tile of fewer sums than 16 would wait for the latency of each.
        self.height = 2 * _HEIGHT if self.width == 2 and grid.target.registers > 16 else _HEIGHT
        self.queries, self.keys = self.width * self.lanes, 64 if is_long else 32
        self.query_blocks = ceil_div(grid.query.size, self.queries)
        self.rounds = grid.target.precision == "bfloat16" and self.lanes >= 4
        self.copies: dict[Hashable, Region] = {}

    def __str__(self) -> str:
        return f"{self.g}, block {self.queries}x{self.keys}{', in pairs of bfloat16' * self.rounds}"

    def begin(self, w: Writer, place: Mapping[Var, Index], block: Index) -> None:
        """Starts a block of queries."""
        g, self.w, self.place, self.first = self.g, w, place, block * self.queries
        self.factors = {score: list(map(self._in_pairs, g.factors_of(score))) for score in g.scores}
        self.turned = {score: self.turn(self.factors[score][0]) for score in g.scores}
        self.blocks = {score: w.local_array(FLOAT32, self.keys * self.queries) for score in g.scores}

    def _in_pairs(self, operand: Operand) -> Operand:
        """Each place in the first half of the depth then holds that in the second half too."""
        if not self.rounds or operand.depth.size % (2 * self.lanes):
            return operand
        half, value = Var(operand.depth.size // 2), with_branches(*operand)
        sides = (x.substitute([value], {operand.depth: half.index + start})[0] for start in (0, half.size))
        return Operand(x.pair(*sides), half)

    def array(self, rows: int, fill: float) -> Region:
        """[rows, queries]"""
        w, array = self.w, self.w.local_array(FLOAT32, rows * self.queries)
        with w.loop(Var(rows * self.width)) as vector, w.vectors(self.lanes) as lane:
            w.store_all([Store(array, vector * self.lanes + lane, constant(fill))])
        return array

    @contextlib.contextmanager
    def squares(self, depth: Var) -> Iterator[tuple[Index, Index, Index]]:
        """Over the squares of lanes by lanes in [queries, depth]. Gives the first query and depth, and the lane."""
        w, lanes = self.w, self.lanes
        with w.loop(Var(self.width)) as down, w.loop(Var(depth.size // lanes)) as across, w.vectors(lanes) as lane:
            yield down * lanes, across * lanes, lane

    def query_at(self, offset: Index) -> dict[Var, Index]:
        return {**self.place, self.g.query: self.w.at_most(self.first + offset, self.g.query.size - 1)}

    def turn(self, operand: Operand) -> Region:
        """The block's queries as [depth, queries]."""
        w, rows = self.w, self.copy(operand, self.queries, self.query_at)
        turned = w.local_array(FLOAT32, operand.depth.size * self.queries)
        with self.squares(operand.depth) as (query, depth, lane):
            square = [w.value(x.load(rows, (query + i) * operand.depth.size + depth + lane)) for i in range(self.lanes)]
            for i, vector in enumerate(w.transposed(square, FLOAT32)):
                w.store(turned, (depth + i) * self.queries + query + lane, vector)
        return turned

    def turn_back(self, turned: Region, store: Store, divisors: Region | None = None) -> None:
        """The last query's result is stored again for those past the end, which are copies of it."""
        w, axis = self.w, self.g.depth_of(store)
        with self.squares(axis) as (query, depth, lane):
            square = [x.load(turned, (depth + i) * self.queries + query + lane) for i in range(self.lanes)]
            if divisors:
                scale = x.make("divide", FLOAT32, (constant(1), x.load(divisors, query + lane)))
                square = [x.make("multiply", FLOAT32, (vector, scale)) for vector in square]
            for i, vector in enumerate(w.transposed([w.value(vector) for vector in square], FLOAT32)):
                w.store(store.region, store.index.substitute(self.query_at(query + i) | {axis: depth + lane}), vector)

    def copy(self, operand: Operand, count: int, place_of: Callable[[Index], Mapping[Var, Index]]) -> Region:
        """As [count, depth]. Rows that lie far apart would crowd a few sets of the cache."""
        w, size = self.w, operand.depth.size
        key = (x.substitute([operand.value], {operand.depth: _ANY_DEPTH.index})[0], size, place_of)
        if key not in self.copies:
            rows = self.copies[key] = w.local_array(FLOAT32, count * size)
            with w.loop(Var(count)) as row:
                place = place_of(row)
                with w.loop(Var(size // self.lanes), unroll=4) as vector, w.vectors(self.lanes) as lane:
                    (value,) = x.substitute(
                        [with_branches(*operand)], {**place, operand.depth: vector * self.lanes + lane}
                    )
                    w.store_all([Store(rows, row * size + vector * self.lanes + lane, value)])
        return self.copies[key]

    def key_at(self, offset: Index) -> dict[Var, Index]:
        return {**self.place, self.g.key: self.w.at_most(self.first_key + offset, self.g.key.size - 1)}

    def keys_of(self, operand: Operand) -> Region:
        return self.copy(operand, self.keys, self.key_at)

    @contextlib.contextmanager
    def visible_keys(self, largest: Callable[[Index], Expr]) -> Iterator[None]:
        """A loop over the blocks of keys that the mask does not hide. It computes their scores."""
        w, g = self.w, self.g
        with w.loop(Var(ceil_div(g.key.size, self.keys))) as block:
            self.first_key = block * self.keys
            left = number(g.key.size) - self.first_key
            self.key_count = str(self.keys) if divides(self.keys, g.key.size) else w.index(w.at_most(left, self.keys))
            with w.block(self._test_of_mask(largest)):
                for score in g.scores:
                    self._multiply_scores(score)
                yield

    def _test_of_mask(self, largest: Callable[[Index], Expr]) -> str | None:
        w, g, mask_type = self.w, self.g, self.g.c_type.replace("f", "i")
        if g.visibility(constant(0)) is None:
            return None
        seen = w.declare(mask_type, f"splat_{mask_type}(0)", "seen")
        with self.vectors_of_queries() as (queries, place):
            visible = g.visibility(largest(queries))
            assert visible
            with self.each_key([visible], place) as (_, (visible,)):
                w.line(f"{seen} |= {w.value(visible, self.lanes)};")
        return f"if (any_{mask_type}({seen}))"

    @contextlib.contextmanager
    def vectors_of_queries(self) -> Iterator[tuple[Index, Mapping[Var, Index]]]:
        """Gives their offsets in the block, and their place in the grid."""
        w, query = self.w, self.g.query
        with w.loop(Var(self.width)) as vector, w.vectors(self.lanes) as lane:
            offset = vector * self.lanes + lane
            yield offset, {**self.place, query: clamped(self.first + offset, query.size, self.queries)}

    @contextlib.contextmanager
    def each_key(
        self, exprs: Sequence[Expr], place: Mapping[Var, Index], queries: Index | None = None
    ) -> Iterator[tuple[Index, list[Expr]]]:
        """Gives the key's offset, and `exprs` there. With the `queries`' offsets, they may use the scores."""
        key = Var(self.keys)
        scores = {s: x.load(block, key.index * self.queries + queries) for s, block in self.blocks.items() if queries}
        exprs = with_scores(exprs, scores, {**place, self.g.key: self.first_key + key.index})
        self.w.hoist(exprs, key.vars)
        with self.w.loop(key, stop=self.key_count, unroll=2):
            yield key.index, exprs

    def tile(
        self,
        shape: tuple[int, int],
        factors: Callable[[int, int, Index], tuple[Expr, Expr]],
        start: Callable[[int, int], Expr],
        inner: Var,
        stop: str | None = None,
        is_paired: bool = False,
    ) -> dict[tuple[int, int], str]:
        """Sums of a scalar for each row times a vector for each column, in registers."""
        w, c_type, cells = self.w, self.g.c_type, list(itertools.product(range(shape[0]), range(shape[1])))
        totals = {cell: w.declare(c_type, w.value(start(*cell), self.lanes), "total") for cell in cells}
        with w.loop(inner, stop=stop, unroll=4) as step:
            for cell, total in totals.items():
                a, b = (w.value(factor, self.lanes) for factor in factors(*cell, step))
                w.line(f"{total} = {'dot2' if is_paired else 'fma'}_{c_type}({a}, {b}, {total});")
        return totals

    def _multiply_scores(self, score: Expr) -> None:
        w, keys, height = self.w, self.factors[score][1], self.height
        rows, depth = self.keys_of(keys), keys.depth.size
        stop = f"({self.key_count} + {height - 1}) / {height}"
        with w.loop(Var(self.keys // height), stop=stop) as down, w.vectors(self.lanes) as lane:

            def factors(i: int, j: int, step: Index) -> tuple[Expr, Expr]:
                query = x.load(self.turned[score], step * self.queries + lane + j * self.lanes)
                return x.load(rows, (down * height + i) * depth + step), query

            shape, is_paired = (height, self.width), keys.value.op == "pair"
            for (i, j), total in self.tile(shape, factors, lambda *_: constant(0), Var(depth), None, is_paired).items():
                w.store(self.blocks[score], (down * height + i) * self.queries + lane + j * self.lanes, total)

    def add_over_keys(self, weights: Region, operand: Operand, into: Region, shrink: Region | None = None) -> None:
        """To [depth, queries], which is first multiplied by each query's `shrink`."""
        w, depth, rows = self.w, operand.depth.size, self.keys_of(operand)
        height = self.height if depth % self.height == 0 else _HEIGHT
        steps, stop = Var(self.keys), self.key_count
        if self.rounds:
            weights, rows = self._pairs_of_keys(weights, self.queries), self._pairs_of_keys(rows, depth)
            steps, stop = Var(self.keys // 2), f"({stop} + 1) / 2"
        with w.loop(Var(depth // height)) as down, w.vectors(self.lanes) as lane:

            def place(i: int, j: int) -> Index:
                return (down * height + i) * self.queries + lane + j * self.lanes

            def start(i: int, j: int) -> Expr:
                old = x.load(into, place(i, j))
                return x.make("multiply", FLOAT32, (old, x.load(shrink, lane + j * self.lanes))) if shrink else old

            def factors(i: int, j: int, key: Index) -> tuple[Expr, Expr]:
                weight = x.load(weights, key * self.queries + lane + j * self.lanes)
                return x.load(rows, key * depth + down * height + i), weight

            for cell, total in self.tile((height, self.width), factors, start, steps, stop, self.rounds).items():
                w.store(into, place(*cell), total)

    def _pairs_of_keys(self, array: Region, width: int) -> Region:
        """[keys, width] as [keys / 2, width]. An odd last key is paired with 0."""
        w, paired = self.w, self.w.local_array(FLOAT32, self.keys // 2 * width)
        with w.loop(Var(self.keys // 2), stop=f"({self.key_count} + 1) / 2") as step:
            has_second = x.within(self.first_key + step * 2 + 1, self.g.key.size)
            with w.loop(Var(width // self.lanes), unroll=4) as vector, w.vectors(self.lanes) as lane:
                place = vector * self.lanes + lane
                first, second = (x.load(array, (step * 2 + i) * width + place) for i in (0, 1))
                value = x.pair(first, x.branch(has_second, second, constant(0)))
                w.store_all([Store(paired, step * width + place, value)])
        return paired


class Forward(_Blocks):
    """A work-item is a block of queries. It keeps their largest logit so far, and shrinks its sums when that grows."""

    @property
    def items(self) -> int:
        return extent([*self.g.batch, *self.g.groups]) * self.query_blocks

    def write(self, w: Writer, item: Index) -> None:
        g, outer = self.g, [*self.g.batch, *self.g.groups]
        which, block = unflatten(item, [extent(outer), self.query_blocks])
        self.begin(w, spread(which, outer), block)
        results = {store: self.array(g.depth_of(store).size, 0) for store in g.sums}
        statistics = {"largest": self.array(1, float("-inf")), "total": self.array(1, 0)}
        shrink, weights = w.local_array(FLOAT32, self.queries), self.blocks[g.scores[0]]
        with self.visible_keys(lambda queries: x.load(statistics["largest"], queries)):
            self._powers(weights, shrink, **statistics)
            for store, result in results.items():
                self.add_over_keys(weights, Operand(store.value, g.depth_of(store)), result, shrink)
        for store in g.nest.stores:
            if store in results:
                self.turn_back(results[store], store, statistics["total"])
                continue
            with w.loop(Var(self.queries)) as query:
                value = x.load(statistics[store.value.op], query)
                w.store_all([Store(store.region, store.index.substitute(self.query_at(query)), value)])

    def _powers(self, weights: Region, shrink: Region, largest: Region, total: Region) -> None:
        w, c_type = self.w, self.g.c_type
        with self.vectors_of_queries() as (queries, place):
            before = w.value(x.load(largest, queries))
            top = w.declare(c_type, before, "top")
            with self.each_key([self.g.logits], place, queries) as (key, (logit,)):
                w.store(weights, key * self.queries + queries, w.value(logit, self.lanes))
                w.line(f"{top} = first_maximum_{c_type}({top}, {w.value(logit, self.lanes)});")
            shift, added = finite_top(w, top, c_type), w.declare(c_type, w.value(constant(0), self.lanes), "total")
            with self.each_key([], place) as (key, _):
                index = key * self.queries + queries
                power = w.declare(c_type, f"exp_{c_type}({w.value(x.load(weights, index))} - {shift})")
                w.store(weights, index, power)
                w.line(f"{added} += {power};")
            factor = w.declare(c_type, f"exp_{c_type}({before} - {shift})")
            w.store(total, queries, f"fma_{c_type}({w.value(x.load(total, queries))}, {factor}, {added})")
            w.store(shrink, queries, factor)
            w.store(largest, queries, top)


class Backward(_Blocks):
    """A work-item has all the queries that share their keys, so that it alone adds to the keys' gradients, in order."""

    @property
    def items(self) -> int:
        return extent(self.g.batch)

    def write(self, w: Writer, item: Index) -> None:
        g, batch = self.g, spread(item, self.g.batch)
        for_keys = [store for store in g.sums if g.key in store.index.vars]
        for store in for_keys:
            axis = g.depth_of(store)
            blank = [Store(store.region, store.index, constant(0))]
            with w.loop(g.key), w.loop(Var(axis.size // self.lanes)) as vector, w.vectors(self.lanes) as lane:
                w.store_all(moved(blank, batch | {axis: vector * self.lanes + lane}))
        with w.loop(Var(extent(g.groups))) as group, w.loop(Var(self.query_blocks)) as block:
            self.begin(w, batch | spread(group, g.groups), block)
            self._add_block(for_keys)

    def _add_block(self, for_keys: Sequence[Store]) -> None:
        w, g = self.w, self.g
        assert g.largest
        operands = {store: Operand(store.value.args[1], g.depth_of(store)) for store in g.sums}
        rows = {store: self.copy(operands[store], self.queries, self.query_at) for store in for_keys}
        results = {store: self.array(g.depth_of(store).size, 0) for store in g.sums if store not in rows}
        exprs = list(dict.fromkeys(store.value.args[0] for store in g.sums))
        weights = {expr: w.local_array(FLOAT32, self.keys * self.queries) for expr in exprs}
        largest = g.largest
        with self.visible_keys(lambda queries: largest):
            with self.vectors_of_queries() as (queries, place), self.each_key(exprs, place, queries) as (key, values):
                pairs = zip(weights.values(), values, strict=True)
                w.store_all([Store(block, key * self.queries + queries, value) for block, value in pairs])
            for store, result in results.items():
                self.add_over_keys(weights[store.value.args[0]], operands[store], result)
            for store in for_keys:
                self._add_over_queries(weights[store.value.args[0]], rows[store], store)
        for store, result in results.items():
            self.turn_back(result, store)

    def _add_over_queries(self, weights: Region, rows: Region, store: Store) -> None:
        """Here the lanes run along the depth."""
        w, g, axis = self.w, self.g, self.g.depth_of(store)
        vectors = axis.size // self.lanes
        width = max(n for n in range(1, 4 + 1 if g.target.registers > 16 else 3) if vectors % n == 0)
        height = 2 * _HEIGHT if width * 2 * _HEIGHT <= g.target.registers // 2 else _HEIGHT
        count = w.index(w.at_most(number(g.query.size) - self.first, self.queries))
        with (
            w.loop(Var(self.keys // height), stop=f"({self.key_count} + {height - 1}) / {height}") as down,
            w.loop(Var(vectors // width)) as across,
            w.vectors(self.lanes) as lane,
        ):

            def depth(j: int) -> Index:
                return (across * width + j) * self.lanes + lane

            def factors(i: int, j: int, query: Index) -> tuple[Expr, Expr]:
                weight = x.load(weights, (down * height + i) * self.queries + query)
                return weight, x.load(rows, query * axis.size + depth(j))

            stop = None if divides(self.queries, g.query.size) else count
            totals = self.tile((height, width), factors, lambda *_: constant(0), Var(self.queries), stop)
            for i in range(height):
                key = down * height + i
                with w.block(None if divides(height, g.key.size) else f"if ({w.index(key)} < {self.key_count})"):
                    for j in range(width):
                        index = store.index.substitute({**self.place, g.key: self.first_key + key, axis: depth(j)})
                        w.store(store.region, index, f"{w.value(x.load(store.region, index))} + {totals[i, j]}")
