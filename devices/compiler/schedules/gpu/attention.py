"""Attention that never stores its scores. A work-group owns a block of queries and walks over the blocks of keys, with
the scores of one block in its registers. For the gradients of the keys and the values, the two change places."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import ZERO, Index, Var, extent, number, spread, unflatten
from tfl.devices.compiler.loops.nests import Nest, Store
from tfl.devices.compiler.schedules.attention_grid import Grid, finite_top, named, with_scores
from tfl.devices.compiler.schedules.gpu.groups import BARRIER, Votes, chosen, clamped, guard, writer_for
from tfl.devices.compiler.schedules.gpu.panels import Block, Copier, Operand, Panel
from tfl.devices.compiler.schedules.gpu.tiles import Tile, pitch_of
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.open_sizes import typical

_DEPTH = 16
_LARGEST, _TOTAL = number(0), number(1)  # The columns of the block that holds each row's statistics.
_SQUARES = [Tile(16, 16, 4, 4, _DEPTH), Tile(16, 16, 2, 2, _DEPTH), Tile(8, 8, 2, 2, _DEPTH)]  # Largest first.
_LARGE_BYTES = 2**15  # The local memory that the squares of 16 by 16 items need.


def schedule_attention(nest: Nest, target: Target) -> list[Kernel]:
    g = Grid(nest, target)
    if not g.largest:
        return [_Pass(g, g.query, g.sums).forward()]
    for_keys = [store for store in g.sums if g.key in store.index.vars]
    for_queries = [store for store in g.sums if store not in for_keys]
    return [_Pass(g, own, sums).backward() for own, sums in ((g.query, for_queries), (g.key, for_keys)) if sums]


class _Pass:
    """One kernel. The rows of its blocks lie along `own`, and their columns along the axis that it sums over."""

    def __init__(self, g: Grid, own: Var, sums: Sequence[Store]) -> None:
        self.g, self.own, self.other = g, own, g.query if own is g.key else g.key
        # The heads that share their keys all add to those keys' gradients.
        outer, self.summed = (g.batch, g.groups) if own is g.key else ([*g.batch, *g.groups], [])
        self.tile = tile = _square(g.target, typical(extent(outer)), typical(own.size))
        self.w = w = writer_for([g.nest], g.target)
        grid = [extent(outer), ceil_div(own.size, tile.rows)]
        self.groups = grid[0] * grid[1]
        which, block = unflatten(w.work_item(self.groups), grid)
        self.place, self.first = spread(which, outer), block * tile.rows
        self.member = w.member(tile.items)
        self.results = {store: self._block(_covering(tile, g.depth_of(store).size)) for store in sums}
        staged = max(tile.staged, *(_DEPTH * pitch_of(block.tile.columns) for block in self.results.values()))
        self.stage = w.local_array(FLOAT32, staged)
        self.weights = Panel(w.local_array(FLOAT32, tile.rows * pitch_of(tile.rows)), ZERO, tile.rows, tile.rows)
        self.if_seen: str | None = None  # Skips the work on a block that a mask hides. Barriers stay outside of it.

    def _block(self, tile: Tile) -> Block:
        return Block(self.w, tile, self.member, FLOAT32)

    def forward(self) -> Kernel:
        w, g, rows = self.w, self.g, self._block(self.tile._replace(width=2))
        with rows.each_row() as i:
            w.line(f"{rows.cell(i, _LARGEST)} = -INFINITY;")
        with self._blocks(rows):
            self._powers(self._scores([g.logits]), rows)
            for store in self.results:
                self._mix(store, store.value)
        w.line(BARRIER)
        with rows.each_row() as i:
            self._share(rows, i, rows.cell(i, _TOTAL))
        w.line(BARRIER)
        with rows.each_row() as i:
            w.line(f"{rows.cell(i, _TOTAL)} = {self._over_row(rows, i, '{} + {}', '0.0f')};")
        for store in g.nest.stores:
            if store in self.results:
                self._store(store, rows)
            else:
                self._store_statistic(store, rows)
        return self._kernel(g.flops)

    def backward(self) -> Kernel:
        w = self.w
        with self._blocks(None):
            scores = self._scores([store.value.args[0] for store in self.results])
            like = next(iter(scores.values()))
            for store in self.results:
                w.line(BARRIER)
                with w.block(self.if_seen), like.each_row() as i, like.each_column() as j:
                    weight = self._in_cell(store.value.args[0], scores, like, i, j, beyond=0)
                    w.store(self.weights.array, self.weights.at(like.column(j), like.row(i)), weight)
                self._mix(store, store.value.args[1])
        for store in self.results:
            self._store(store, None)
        return self._kernel(self.g.flops * len(self.results) // len(self.g.sums))

    def _kernel(self, flops: int) -> Kernel:
        schedule = f"{self.g}, block {self.tile.rows}x{self.tile.rows}"
        return self.w.finish("attention", self.groups, self.tile.items, flops, schedule)

    @contextlib.contextmanager
    def _blocks(self, rows: Block | None) -> Iterator[None]:
        """A loop over the blocks of the other axis. Forward, `rows` has each row's largest logit so far."""
        w, g, outside = self.w, self.g, self.place
        with w.loop(Var(extent(self.summed))) as head, w.loop(Var(ceil_div(self.other.size, self.tile.rows))) as block:
            self.place, self.start = outside | spread(head, self.summed), block * self.tile.rows
            if g.visibility(x.scalar(0, FLOAT32)):
                like, seen, votes = self._block(self.tile), w.declare("i32", "0", "seen"), Votes(w, self.tile.items)
                with like.each_row() as i, like.each_column() as j:
                    largest = named(w, w.declare("f32", rows.cell(i, _LARGEST)), ZERO) if rows else g.largest
                    visible = largest and g.visibility(largest)
                    assert visible
                    w.line(f"{seen} |= {w.value(x.substitute([visible], self._cell(like, i, j))[0])};")
                votes.cast(self.member, seen)
                self.if_seen = f"if ({votes.any()})"
            yield
        self.place = outside

    def _cell(self, block: Block, i: Index, j: Index) -> dict[Var, Index]:
        return self.place | {
            self.own: clamped(self.w, self.first + block.row(i), self.own.size),
            self.other: clamped(self.w, self.start + block.column(j), self.other.size),
        }

    def _in_cell(self, expr: Expr, scores: dict[Expr, Block], like: Block, i: Index, j: Index, beyond: float) -> str:
        """A function of the scores, or `beyond` past the end of the other axis."""
        w = self.w
        known = {score: named(w, w.declare("f32", block.cell(i, j)), ZERO) for score, block in scores.items()}
        (value,) = with_scores([expr], known, self._cell(like, i, j))
        return w.value(chosen(x.within(self.start + like.column(j), self.other.size), value, beyond))

    def _scores(self, exprs: Sequence[Expr]) -> dict[Expr, Block]:
        w, tile, blocks = self.w, self.tile, {}
        for score in (score for score in self.g.scores if score in x.walk(exprs)):
            factors = self.g.factors_of(score)[:: -1 if self.own is self.g.key else 1]
            depth, block = factors[0].depth, self._block(tile)
            mine = Panel(self.stage, ZERO, tile.rows, math.gcd(_DEPTH, depth.size))
            panels = [mine, mine.followed_by(tile.rows)]
            copiers = [
                self._copier(Operand(factors[0].value, [self.own], [depth]), panels[0], self.first),
                self._copier(Operand(factors[1].value, [self.other], [depth]), panels[1], self.start),
            ]
            with w.loop(Var(depth.size // mine.depth)) as part:
                self._multiply(block, copiers, part * mine.depth, *panels)
            blocks[score] = block
        return blocks

    def _copier(self, operand: Operand, panel: Panel, first: Index) -> Copier:
        placed = operand._replace(value=x.substitute([operand.value], self.place)[0])
        return Copier(self.w, placed, panel, first, self.member, self.tile.items)

    def _multiply(self, block: Block, copiers: Sequence[Copier], start: Index, a: Panel, b: Panel) -> None:
        w = self.w
        w.line(BARRIER)
        with w.block(self.if_seen):
            for copier in copiers:
                copier.copy(start)
        w.line(BARRIER)
        with w.block(self.if_seen):
            block.multiply(a, b)

    def _mix(self, store: Store, operand: Expr) -> None:
        """Adds the block's weights times its part of the operand to a result."""
        block = self.results[store]
        panel = Panel(self.stage, ZERO, block.tile.columns, _DEPTH)
        copier = self._copier(Operand(operand, [self.g.depth_of(store)], [self.other]), panel, ZERO)
        with self.w.loop(Var(self.tile.rows // _DEPTH)) as part:
            weights = self.weights._replace(offset=self.weights.at(part * _DEPTH, ZERO))
            self._multiply(block, [copier], self.start + part * _DEPTH, weights, panel)

    def _powers(self, scores: dict[Expr, Block], rows: Block) -> None:
        """Turns the block's logits into weights, and shrinks what has been summed if a row's largest logit grows."""
        w, logits = self.w, next(iter(scores.values()))
        w.line(BARRIER)
        with w.block(self.if_seen), rows.each_row() as i:
            top = w.declare("f32", "-INFINITY", "top")
            with logits.each_column() as j:
                logit = self._in_cell(self.g.logits, scores, logits, i, j, beyond=-math.inf)
                w.line(f"{logits.cell(i, j)} = {logit};")
                w.line(f"{top} = first_maximum_f32({top}, {logit});")
            self._share(rows, i, top)
        w.line(BARRIER)
        with w.block(self.if_seen), rows.each_row() as i:
            largest, total = rows.cell(i, _LARGEST), rows.cell(i, _TOTAL)
            top = self._over_row(rows, i, "first_maximum_f32({}, {})", largest)
            shift = finite_top(w, top, "f32")
            shrink = w.declare("f32", f"exp_f32({largest} - {shift})")
            w.line(f"{largest} = {top};")
            w.line(f"{total} *= {shrink};")
            with logits.each_column() as j:
                power = w.declare("f32", f"exp_f32({logits.cell(i, j)} - {shift})")
                w.line(f"{total} += {power};")
                w.store(self.weights.array, self.weights.at(logits.column(j), logits.row(i)), power)
            for block in self.results.values():
                with block.each_column() as j:
                    w.line(f"{block.cell(i, j)} *= {shrink};")

    def _share(self, rows: Block, i: Index, value: str) -> None:
        """Shows this item's part of a row's statistic to the others that have the row."""
        self.w.store(self.stage, rows.row(i) * self.tile.across + rows.across, value)

    def _over_row(self, rows: Block, i: Index, form: str, start: str) -> str:
        w, found = self.w, self.w.declare("f32", start)
        with w.loop(Var(self.tile.across)) as item:
            w.line(
                f"{found} = {form.format(found, w.value(x.load(self.stage, rows.row(i) * self.tile.across + item)))};"
            )
        return found

    def _store(self, store: Store, rows: Block | None) -> None:
        w, block, depth = self.w, self.results[store], self.g.depth_of(store)
        with block.each_row() as i, block.each_column() as j:
            own, column = self.first + block.row(i), block.column(j)
            with w.block(guard(w, (own, self.own.size), (column, depth.size))):
                value = block.cell(i, j) + (f" / {rows.cell(i, _TOTAL)}" if rows else "")
                w.store(store.region, store.index.substitute(self.place | {self.own: own, depth: column}), value)

    def _store_statistic(self, store: Store, rows: Block) -> None:
        w = self.w
        with (
            rows.each_row() as i,
            w.block(guard(w, (rows.across, 1), (own := self.first + rows.row(i), self.own.size))),
        ):
            value = rows.cell(i, _LARGEST if store.value.op == "largest" else _TOTAL)
            w.store(store.region, store.index.substitute(self.place | {self.own: own}), value)


def _square(target: Target, matrices: int, length: int) -> Tile:
    """The largest that leaves no unit idle."""
    is_large = target.group_size >= _SQUARES[0].items and target.local_bytes >= _LARGE_BYTES
    fitting = _SQUARES if is_large else _SQUARES[-1:]
    full = (
        tile
        for tile in fitting
        if tile.rows < 2 * length and matrices * ceil_div(length, tile.rows) >= 0.9 * target.units
    )
    return next(full, fitting[-1])


def _covering(tile: Tile, depth: int) -> Tile:
    """The same items, with as many columns as a result's depth needs."""
    return tile._replace(width=1 << (ceil_div(depth, tile.across) - 1).bit_length())
