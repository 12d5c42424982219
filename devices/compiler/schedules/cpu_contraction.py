"""The CPU schedule of contractions: a register tile inside cache blocks, with the fused stores after it.

Tiles and vectors at an edge move back to fit rather than being masked, so there is one version of each loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved, with_accumulator
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.in_place import overwrites_its_input
from tfl.devices.compiler.loops.index import ZERO, Index, Var, extent, is_long, joint, number, spread, unflatten
from tfl.devices.compiler.loops.nests import Store
from tfl.devices.compiler.schedules.contraction import Contraction, stride_of
from tfl.devices.compiler.schedules.cpu_tiles import Tiling, count_vectors
from tfl.devices.compiler.schedules.reduction_loops import widest
from tfl.devices.compiler.target import CACHE_LINE
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import (
    divides,
    is_open,
    same,
    surely_at_most,
)
from tfl.engine.program.storage_formats import GROUP
from tfl.graphio.data.tensors.floats import is_float

_AHEAD = 512  # Words of a stored weight.


class ContractionSchedule:
    def __init__(self, c: Contraction, tiling: Tiling) -> None:
        self.c, self.t, self.nest = c, tiling, c.nest
        self.m, self.vectors = extent(c.rows), count_vectors(c, tiling.lanes)
        self.all_tiles, self.all_panels = ceil_div(self.m, tiling.height), ceil_div(self.vectors, tiling.width)
        self.grid = [extent(c.batch), ceil_div(self.all_tiles, tiling.tiles), ceil_div(self.all_panels, tiling.panels)]
        if is_open(self.m) and tiling.row_parts > 1:
            self.grid[1] = ceil_div(self.all_tiles, tiling.tiles * tiling.row_parts) * tiling.row_parts
        self.items = self.grid[0] * self.grid[1] * self.grid[2]
        # A pass covers the last inner axes whole, part of the one before them, and one step of each other.
        self.cut = next(i for i in range(len(c.inner)) if surely_at_most(extent(c.inner[i + 1 :]), tiling.depth))
        length, longest = c.inner[self.cut].size, max(1, tiling.depth // extent(c.inner[self.cut + 1 :]))
        part = longest if is_open(length) else ceil_div(length, ceil_div(length, longest))
        if c.is_decoded_transposed and not same(part, length):  # Each pass begins with a whole vector of words.
            part = ceil_div(part, tiling.lanes) * tiling.lanes
        self.decodes_groups = c.is_decoded and not c.is_decoded_transposed and len(c.inner) == 1
        self.decodes_groups = self.decodes_groups and not is_open(length) and length % GROUP == 0
        if self.decodes_groups:
            part = ceil_div(part, GROUP) * GROUP
        self.along = [Var(part), *c.inner[self.cut + 1 :]]
        self.parts = ceil_div(length, self.along[0].size)
        self.passes = extent(c.inner[: self.cut]) * self.parts
        self.block_size = extent(self.along) * tiling.panels * tiling.width * tiling.lanes  # Of `b`, in one pass.
        self.packing_items = self.grid[0] * self.grid[2] * self.passes
        self.shared_b = Region(c.dtype, self.packing_items * self.block_size) if tiling.share_b else None

    @property
    def parts_a_tail(self) -> bool:
        """Whether some block may begin with a vector that moves back, and so overlaps the block before."""
        size, lanes, block = self.c.columns[-1].size, self.t.lanes, self.t.panels * self.t.width
        if divides(lanes, size) or is_open(self.vectors):
            return not divides(lanes, size)
        per_row = ceil_div(size, lanes)
        return any(first % per_row == per_row - 1 for first in range(block, self.vectors, block))

    def __str__(self) -> str:
        t = self.t
        packed = ", a packed" * t.pack_a + ", b packed" * t.pack_b + " apart" * t.share_b
        return f"{self.c}, tile {t.height}x{t.width}, block {t.tiles}x{t.panels}x{extent(self.along)}{packed}"

    def write(self, w: Writer, item: Index) -> None:
        if is_open(self.m):  # However few the rows are, a thread then meets the same columns of `b` in every run.
            batch, across, down = unflatten(item, [self.grid[0], self.grid[2], self.grid[1]])
        else:
            batch, down, across = unflatten(item, self.grid)
        _Item(self, w, batch, down, across).write()

    def write_packing(self, w: Writer, item: Index) -> None:
        batch, across, current = unflatten(item, [self.grid[0], self.grid[2], self.passes])
        writer = _Item(self, w, batch, ZERO, across)
        writer.start_pass(current)
        writer.pack_b()


class _Item:
    """Writes the code of one work-item."""

    def __init__(self, schedule: ContractionSchedule, w: Writer, batch: Index, down: Index, across: Index) -> None:
        self.s, self.c, self.t, self.w = schedule, schedule.c, schedule.t, w
        self.batch, self.down, self.across = spread(batch, self.c.batch), down, across
        self.depth, self.panel_size = extent(schedule.along), self.t.width * self.t.lanes
        self.row_size = self.t.panels * self.panel_size
        self.first_block = (batch * schedule.grid[2] + across) * schedule.passes
        self.packed_b, self.packed_start = schedule.shared_b, ZERO
        self.a, self.b, self.stop = self.c.a, self.c.b, str(schedule.along[0].size)
        self.packed_a: Region | None = None
        # From one step's packed rows of `a` to the next. An odd number of lines spreads a tile over a cache's sets.
        line = CACHE_LINE // self.c.dtype.itemsize
        self.a_pitch = (ceil_div(self.t.height * self.t.lanes, line) | 1) * line
        self.is_narrow, self.tile, self.first_row = False, ZERO, ZERO

    def write(self) -> None:
        w, s, t, dtype = self.w, self.s, self.t, self.c.dtype
        self.sums = w.local_array(dtype, t.height * self.row_size * (t.tiles if is_long(s.passes) else 1))
        if t.pack_a or self.c.is_paired:
            self.packed_a = w.local_array(dtype, self.depth * (self.a_pitch if t.pack_a else t.height))
        if t.pack_b and not t.share_b:
            self.packed_b = w.local_array(dtype, s.block_size)
        top, count = self._own_tiles()
        with w.block(f"if ({count} > 0)" if is_open(s.m) else None), w.loop(Var(s.passes)) as current:
            self.start_pass(current)
            if t.pack_b and not t.share_b:
                self.pack_b()
            with (
                w.loop(Var(t.tiles), stop=count) if count else self._block_loop(t.tiles, self.down, s.all_tiles) as tile
            ):
                unmoved = (top + tile) * t.height
                first = unmoved if is_open(s.m) else w.at_most(unmoved, s.m - t.height)
                sums = tile * (t.height * self.row_size) if is_long(s.passes) else ZERO
                self.tile, self.first_row = tile, first
                self._multiply_panels(self._rows(tile, first), sums, current)
                with w.when_equal(current, s.passes - 1):
                    self._finish(first, unmoved - first, sums)

    def _own_tiles(self) -> tuple[Index, str | None]:
        """The first, and for an open number of rows how many. Those are shared out evenly, however many they are."""
        w, s = self.w, self.s
        if not is_open(s.m):
            return self.down * self.t.tiles, None
        down, tiles, blocks = w.index(self.down), w.size(s.all_tiles), w.size(s.grid[1])
        top = w.let(s.all_tiles, f"({down}) * {tiles} / {blocks}")
        return top, w.declare(f"const {w.index_type}", f"(({down}) + 1) * {tiles} / {blocks} - {w.index(top)}", "count")

    def _multiply_panels(self, rows: list[Expr], sums: Index, current: Index) -> None:
        w, t = self.w, self.t
        whole, rest = (self.s.all_panels, 0) if is_open(self.s.vectors) else divmod(self.s.vectors, t.width)
        with self._block_loop(t.panels, self.across, whole) as panel:
            self._multiply(rows, panel, t.width, sums + panel * self.panel_size, current)
        if rest:  # The last panel is narrower.
            with w.when_equal(self.across, whole // t.panels):
                last = number(whole % t.panels)
                self._multiply(rows, last, rest, sums + last * self.panel_size, current)

    def start_pass(self, current: Index) -> None:
        c, s, part = self.c, self.s, self.s.along[0]
        start, length = current % s.parts * part.size, c.inner[s.cut].size
        values = self.batch | spread(current // s.parts, c.inner[: s.cut]) | {c.inner[s.cut]: start + part.index}
        self.a, self.b = x.substitute([c.a, c.b], values)
        if s.shared_b:
            self.packed_start = (self.first_block + current) * s.block_size
        if not divides(part.size, length):
            self.stop = self.w.index(self.w.at_most(number(length) - start, part.size))

    def _block_loop(
        self, count: int, block: Index, total: int, start: str = "0"
    ) -> contextlib.AbstractContextManager[Index]:
        """Over the `count` things of one block, the last of which may be short."""
        return self.w.loop_within(count, block * count, total, start)

    @contextlib.contextmanager
    def _inner_loops(self, unroll: int = 1) -> Iterator[None]:
        along = self.s.along
        with contextlib.ExitStack() as loops:
            for var in along:
                times = 1 if var is not along[-1] else var.size if var.size <= 5 and unroll > 1 else unroll
                loops.enter_context(self.w.loop(var, stop=self.stop if var is along[0] else None, unroll=times))
            yield

    def _columns(self, vector: Index, lane: Index) -> Mapping[Var, Index]:
        """Where the block's `vector` lies among the columns."""
        *outer, last = self.c.columns
        lanes, per_row = self.t.lanes, ceil_div(last.size, self.t.lanes)
        vector = self.across * (self.t.panels * self.t.width) + vector
        vector = vector if divides(self.t.width, self.s.vectors) else self.w.at_most(vector, self.s.vectors - 1)
        within_row = vector % per_row if outer else vector
        if self.is_narrow:
            column = self.w.at_most(lane, last.size - 1)
        elif divides(lanes, last.size):
            column = within_row * lanes + lane
        else:
            column = self.w.at_most(within_row * lanes, last.size - lanes) + lane
        return spread(vector // per_row, outer) | {last: column}

    def _widths(self) -> Iterator[bool]:
        """Gives whether a row of columns is narrower than a vector, in a branch for each case that there may be."""
        for is_wide in self.w.either(self.w.at_least(self.c.columns[-1].size, self.t.lanes)):
            self.is_narrow = not is_wide
            yield self.is_narrow
        self.is_narrow = False

    def _lanes(self) -> contextlib.AbstractContextManager[Index]:
        return self.w.loop(Var(self.t.lanes)) if self.is_narrow else self.w.vectors(self.t.lanes)

    def _packed_index(self, panel: Index, vector: Index, step: Index) -> Index:
        return self.packed_start + (panel * self.depth + step) * self.panel_size + vector * self.t.lanes

    def pack_b(self) -> None:
        for _ in self._widths():
            self._pack_b()

    def _pack_b(self) -> None:
        w, t, along = self.w, self.t, self.s.along
        assert self.packed_b
        if self.c.is_decoded_transposed and t.lanes > 1:
            self._decode_b_transposed()
            return
        if self.c.is_decoded and len(self.c.columns) == 1:
            self._decode_b()
            return
        across_memory = stride_of(self.c.b, self.c.columns[-1]) != 1
        if (
            across_memory
            and stride_of(self.c.b, self.c.inner[-1]) == 1
            and not self.is_narrow
            and self._can_transpose()
        ):
            self._pack_b_transposed()
            return
        with contextlib.ExitStack() as loops:
            # Read in the order of memory.
            loops.enter_context(contextlib.nullcontext() if across_memory else self._inner_loops())
            panel = loops.enter_context(self._block_loop(t.panels, self.across, self.s.all_panels))
            vector, lane = (
                loops.enter_context(w.loop(Var(t.width), unroll=1 if across_memory or self.is_narrow else t.width)),
                loops.enter_context(self._lanes()),
            )
            (value,) = x.substitute([self.b], self._columns(panel * t.width + vector, lane))
            loops.enter_context(self._inner_loops() if across_memory else contextlib.nullcontext())
            w.store_all([Store(self.packed_b, self._packed_index(panel, vector, joint(along)) + lane, value)])

    def _decode_b(self) -> None:
        """A last vector that moves back no longer lies in one panel of words, so it gets a slower branch."""
        w, t, (column,) = self.w, self.t, self.c.columns
        assert self.packed_b
        with self._block_loop(t.panels, self.across, self.s.all_panels) as panel, w.loop(Var(t.width)) as vector:
            place = w.at_most((self.across * t.panels + panel) * t.width + vector, self.s.vectors - 1)
            for is_whole in w.either(column.size % t.lanes == 0 or f"{w.index(place)} < {self.s.vectors - 1}"):
                lanes = w.vectors(t.lanes) if is_whole else w.loop(Var(t.lanes))
                with lanes as lane:
                    first = place * t.lanes if is_whole else number(column.size - t.lanes)
                    (value,) = x.substitute([self.b], {column: first + lane})
                    store = Store(self.packed_b, self._packed_index(panel, vector, joint(self.s.along)) + lane, value)
                    if is_whole and self.s.decodes_groups:
                        self._store_groups(store)
                    else:
                        with self._inner_loops(unroll=8 if is_whole else 1):
                            w.store_all([store])

    def _store_groups(self, store: Store) -> None:
        """Each group is written out, so that its scale is decoded once and its shifts are constants."""
        w, (inner,) = self.w, self.s.along
        with w.loop(Var(inner.size // GROUP), stop=f"{self.stop} / {GROUP}") as group:
            stores = [moved([store], {inner: group * GROUP + i}) for i in range(GROUP)]
            for word in x.loads_in(own.value for (own,) in stores):
                w.prefetch(word, _AHEAD)
            for own in stores:
                w.store_all(own)

    def _decode_b_transposed(self) -> None:
        """Decodes squares along the inner axis, and turns them in registers. What is left of that axis goes singly."""
        w, t, (inner,) = self.w, self.t, self.s.along
        assert self.packed_b
        with (
            self._block_loop(t.panels, self.across, self.s.all_panels) as panel,
            w.loop(Var(t.width)) as vector,
        ):
            column = Var(t.lanes)
            (value,) = x.substitute([self.b], self._columns(panel * t.width + vector, column.index))
            if inner.size >= t.lanes:
                with w.loop(Var(inner.size // t.lanes), stop=f"{self.stop} / {t.lanes}") as square:
                    self._store_turned(value, column, panel, vector, square * t.lanes)
            if not divides(t.lanes, self.c.inner[0].size):
                with w.loop(inner, f"{self.stop} / {t.lanes} * {t.lanes}", self.stop) as step, w.loop(column) as lane:
                    w.store_all([Store(self.packed_b, self._packed_index(panel, vector, step) + lane, value)])

    def _store_turned(self, value: Expr, column: Var, panel: Index, vector: Index, start: Index) -> None:
        """Packs the square of `b` that begins at `start` on the last inner axis."""
        w, lanes, last = self.w, self.t.lanes, self.s.along[-1]
        assert self.packed_b
        with w.vectors(lanes) as lane:
            rows = [w.value(x.substitute([value], {column: number(i), last: start + lane})[0]) for i in range(lanes)]
            for i, row in enumerate(w.transposed(rows, self.c.dtype)):
                position = joint(self.s.along).substitute({last: start + i})
                w.store(self.packed_b, self._packed_index(panel, vector, position) + lane, row)

    def _can_transpose(self) -> bool:
        last, lanes = self.s.along[-1], self.t.lanes
        if is_open(self.c.inner[-1].size):
            return False
        shortest = self.c.inner[-1].size % last.size or last.size
        return lanes > 1 and shortest >= lanes and stride_of(self.b, last) == 1

    def _pack_b_transposed(self) -> None:
        """Loads square blocks along the inner axis, and turns them in registers."""
        w, t, outer = self.w, self.t, self.s.along[:-1]
        with contextlib.ExitStack() as loops:
            panel = loops.enter_context(self._block_loop(t.panels, self.across, self.s.all_panels))
            vector = loops.enter_context(w.loop(Var(t.width)))
            column = Var(t.lanes)
            (value,) = x.substitute([self.b], self._columns(panel * t.width + vector, column.index))
            for var in outer:
                loops.enter_context(w.loop(var, stop=self.stop if var is outer[0] else None))
            self._store_turned(value, column, panel, vector, loops.enter_context(self._vectors_along_last(t.lanes)))

    def _rows(self, tile: Index, first: Index) -> list[Expr]:
        """The tile's elements of `a`, at the inner loops' position."""
        w, t, c = self.w, self.t, self.c
        if self.packed_a is None or not t.pack_a:
            # An open number of rows may be less than a tile's, so there the last row is repeated instead.
            rows = [w.at_most(first + i, self.s.m - 1) for i in range(t.height)]
            sources = [self._anchored(x.substitute([self.a], spread(row, c.rows))[0]) for row in rows]
            return self._paired_rows(sources) if c.is_paired else sources
        span = t.height * t.lanes
        vectors, position = (
            (self.down * (t.tiles // t.lanes) + tile // t.lanes) * t.height,
            joint(self.s.along) * self.a_pitch,
        )
        start = (
            w.at_most(vectors, c.m // t.lanes - t.height) * t.lanes
            if c.m % t.lanes == 0
            else w.at_most(vectors * t.lanes, c.m - span)
        )
        with w.when_equal(tile % t.lanes, 0), w.vectors(t.lanes) as lane:
            sources = [
                self._anchored(x.substitute([self.a], spread(start + i + lane, c.rows))[0])
                for i in range(0, span, t.lanes)
            ]
            with self._inner_loops():
                for i, value in enumerate([w.value(source) for source in sources]):
                    w.store(self.packed_a, position + i * t.lanes + lane, value)
        own = w.offset_pointer(self.packed_a, first - start)
        return [x.load(own, position + i) for i in range(t.height)]

    def _paired_rows(self, sources: list[Expr]) -> list[Expr]:
        """Rounds the tile's rows of `a` into the nearest cache, in vectors along the inner axis."""
        w, (*outer, last) = self.w, self.s.along
        assert self.packed_a
        lanes = widest(self.c.inner[-1].size % last.size or last.size, self.t.lanes)
        places = [joint(self.s.along) + i * self.depth for i in range(len(sources))]
        with contextlib.ExitStack() as loops:
            for var in outer:
                loops.enter_context(w.loop(var, stop=self.stop if var is outer[0] else None))
            start = loops.enter_context(self._vectors_along_last(lanes))
            stores = [Store(self.packed_a, place, source) for place, source in zip(places, sources, strict=True)]
            for store in moved(stores, {last: start + loops.enter_context(w.vectors(lanes))}):
                w.store_all([store])
        return [x.load(self.packed_a, place) for place in places]

    @contextlib.contextmanager
    def _vectors_along_last(self, lanes: int) -> Iterator[Index]:
        """Gives where each begins on the last inner axis. The last one moves back to fit."""
        w, (*outer, last) = self.w, self.s.along
        length = str(last.size) if outer else self.stop
        with w.loop(Var(last.size), stop=length, step=lanes) as position:
            step = w.index(position)
            yield w.let(last.size, f"{step} < {length} - {lanes} ? {step} : {length} - {lanes}")

    def _anchored(self, expr: Expr) -> Expr:
        return self.w.anchored(expr, self.s.along)

    def _multiply(self, rows: list[Expr], panel: Index, width: int, sums: Index, current: Index) -> None:
        w, t = self.w, self.t
        c_type = f.register_type(self.c.dtype, t.lanes)
        multiply_add = f"{'dot2' if self.c.is_paired else 'fma' if is_float(self.c.dtype) else 'dot4'}_{c_type}"
        with w.vectors(t.lanes) as lane:
            if self.packed_b:
                step = joint(self.s.along)
                columns = [
                    x.load(self.packed_b, self._packed_index(panel, number(j), step) + lane) for j in range(width)
                ]
            else:
                columns = [x.substitute([self.b], self._columns(panel * t.width + j, lane))[0] for j in range(width)]
            columns = [self._anchored(column) for column in columns]
            places = {
                (i, j): sums + i * self.row_size + j * t.lanes + lane for i in range(t.height) for j in range(width)
            }
            totals = {cell: w.declare(c_type, w.value(x.scalar(0, self.c.dtype), t.lanes), "total") for cell in places}
            if is_long(self.s.passes):
                with w.block(f"if ({w.index(current)} > 0)"):
                    for cell, place in places.items():
                        w.line(f"{totals[cell]} = {w.value(x.load(self.sums, place))};")
            if t.results_are_far:
                with w.when_equal(current, self.s.passes - 1):
                    self._prefetch_results(panel, width, lane)
            ahead = self._next_block(panel) if t.b_is_far else []
            with self._inner_loops(unroll=4 if self.depth >= 64 else 2):
                for load in ahead:
                    w.prefetch(load, 0, is_far=True)
                # The shorter side stays in registers while the other passes through one.
                for i, j in sorted(places, key=lambda cell: cell if width <= t.height else cell[::-1]):
                    a, b = w.value(rows[i], t.lanes), w.value(columns[j])
                    w.line(f"{totals[i, j]} = {multiply_add}({a}, {b}, {totals[i, j]});")
            for cell, place in places.items():
                w.store(self.sums, place, totals[cell])

    def _next_block(self, panel: Index) -> list[Expr]:
        """What to ask for in each step, so that the next block of weights comes from memory as this one is used."""
        t, step = self.t, joint(self.s.along)
        if self.packed_b:
            region, start = self.packed_b, self.packed_start
        else:
            first = x.substitute([self.b], {**self._columns(ZERO, ZERO), **dict.fromkeys(self.s.along, ZERO)})[0]
            assert first.index
            region, start = first.data, first.index
        each = ceil_div(self.panel_size, t.tiles)
        place = start + self.s.block_size + ((self.tile * t.panels + panel) * self.depth + step) * each
        line = CACHE_LINE // self.c.dtype.itemsize
        return [self._anchored(x.load(region, place + offset)) for offset in range(0, each, line)]

    def _prefetch_results(self, panel: Index, width: int, lane: Index) -> None:
        """What the stores will write and read, while the sums are still being made."""
        w, t, c = self.w, self.t, self.c
        touched = [*(x.load(s.region, s.index) for s in c.nest.stores), *x.loads_in(s.value for s in c.nest.stores)]
        large = [e for e in touched if e.index and e.index.is_contiguous(c.columns[-1]) and e.vars >= set(c.rows)]
        large = [load for load in large if x.loads_in([load]) == [load]]  # Past the last row, an index has no value.
        with w.loop(Var(t.height)) as row:
            place = self.batch | spread(self.first_row + row, c.rows)
            for j in range(0, width, max(1, CACHE_LINE // c.dtype.itemsize // t.lanes)):
                for load in x.substitute(large, place | dict(self._columns(panel * t.width + j, lane))):
                    w.prefetch(load, 0)

    def _finish(self, first: Index, repeated_rows: Index, sums: Index) -> None:
        """Leaves out what a tile or a vector repeats by moving back, where another thread may be storing it."""
        w, t, m = self.w, self.t, self.s.m
        start = 0 if is_open(m) or m % t.height == 0 else w.index(repeated_rows)
        stop = w.index(w.at_most(number(m) - first, t.height)) if is_open(m) else None
        with w.loop(Var(t.height), start, stop) as row:
            stores = moved(self.c.nest.stores, self.batch | spread(first + row, self.c.rows))
            w.hoist([store.value for store in stores], frozenset(self.c.columns))
            for _ in self._widths():
                self._finish_row(stores, sums + row * self.row_size)

    def _finish_row(self, stores: list[Store], sums: Index) -> None:
        w, t, size, block = self.w, self.t, self.c.columns[-1].size, self.t.panels * self.t.width

        def store(vector: Index, lane: Index) -> None:
            total = x.load(self.sums, sums + vector * t.lanes + lane)
            w.store_all(with_accumulator(moved(stores, self._columns(vector, lane)), total))

        start, per_row = "0", ceil_div(size, t.lanes)
        repeated = per_row * t.lanes - size
        if not divides(t.lanes, size) and overwrites_its_input(self.c.nest):  # No update may be applied twice.
            with self._block_loop(block, self.across, self.s.vectors) as vector:
                for is_tail in w.either(f"{w.index((self.across * block + vector) % per_row)} == {per_row - 1}"):
                    with w.loop(Var(t.lanes), repeated) if is_tail else w.vectors(t.lanes) as lane:
                        store(vector, lane)
            return
        if self.s.parts_a_tail and not self.is_narrow:
            start = f"({w.index(self.across * block % per_row)} == {w.size(per_row - 1)})"
            with w.block(f"if {start}"), w.loop(Var(t.lanes), repeated) as lane:
                store(ZERO, lane)
        lanes = w.loop(Var(t.lanes), stop=size) if self.is_narrow else w.vectors(t.lanes)
        with self._block_loop(block, self.across, self.s.vectors, start) as vector, lanes as lane:
            store(vector, lane)
