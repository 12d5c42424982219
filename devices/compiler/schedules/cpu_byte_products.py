"""The CPU schedule of records of bytes times a quantized weight. loops/byte_products.py describes the records.

A register tile sums one group in integers, and then adds that, scaled, to sums in float32. A *strip* is the weight's
columns that a tile covers. With many rows, a work-item first unpacks its strips. With few, they stream from memory.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved, with_accumulator
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.byte_products import BIAS, RECORD, SCALE, START, TOTAL, WORDS
from tfl.devices.compiler.loops.decoding import ByteGroup, group_as_bytes
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import ZERO, Index, Var, extent, joint, number, spread, unflatten
from tfl.devices.compiler.schedules.contraction import Contraction
from tfl.devices.compiler.target import CACHE_LINE, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32, INT32
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.storage_formats import FORMATS, GROUP, LANES

_AHEAD = 512  # Words. A processor's own prefetching stops at the end of each page.
_LEAST_TERMS = 2**16  # Worth handing to another core.
_ITEMS_PER_CORE = 4


def _register_tile(c: Contraction, target: Target) -> tuple[int, int]:
    """Rows, and panels of the weight, by a count of cycles."""
    panels, per_panel = ceil_div(c.n, LANES), LANES // target.lanes(INT32)

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile[0], tile[1] * per_panel
        step = max(height * width / 2, 4.4) + height * 0.3 + width * 0.3
        return ceil_div(c.m, height) * ceil_div(panels, tile[1]) * step

    most = target.registers // 2  # Each cell has a sum in integers and one in float32. A few of the latter may spill.
    tiles = itertools.product(range(1, min(c.m, 8) + 1), range(1, 4 + 1))
    return min((tile for tile in tiles if tile[0] * tile[1] * per_panel <= most), key=cycles)


def _field(record: Expr, word: int) -> Expr:
    assert record.index
    return x.load(record.data, record.index + word)


def _float_field(record: Expr, word: int) -> Expr:
    return x.make("from_bits", FLOAT32, [_field(record, word)])


class ByteProductSchedule:
    def __init__(self, c: Contraction, target: Target) -> None:
        self.c, self.lanes, self.format = c, target.lanes(INT32), c.b.data
        self.kind = "nibbles" if self.format == "int4" else "bytes"  # In the names of the library's functions.
        self.m, self.groups, self.panels = extent(c.rows), extent(c.inner), ceil_div(c.n, LANES)
        self.height, panels = _register_tile(c, target)
        self.columns, self.all_strips = panels * LANES, ceil_div(self.panels, panels)
        self.panel_words = ceil_div(self.groups * GROUP, FORMATS[self.format].block) * FORMATS[self.format].rows * LANES
        sample = group_as_bytes(c.b.args[0], self.format, ZERO)
        self.scales, self.group_rows = len(sample.scales), WORDS + len(sample.floats)
        self.strip_size = self.groups * self.group_rows * self.columns  # Unpacked: each group's words, then its floats.
        self.tiles, self.strips = self._block(target)
        self.unpacks = self.tiles > 2
        self.grid = [ceil_div(ceil_div(self.m, self.height), self.tiles), ceil_div(self.all_strips, self.strips)]
        self.items, self.flops = self.grid[0] * self.grid[1], c.nest.flops * GROUP

    def _block(self, target: Target) -> tuple[int, int]:
        """The tiles and strips of a work-item, which fit in the second cache and give the cores equal shares."""
        c, all_tiles = self.c, ceil_div(self.c.m, self.height)
        most_tiles = max(3, target.cache_bytes // 2 // (4 * RECORD * self.groups * self.height))
        most_strips = max(1, target.cache_bytes // 8 // (4 * self.strip_size)) if all_tiles > 2 else self.all_strips
        cores = min(target.units, ceil_div(c.m * c.n * c.k * GROUP, _LEAST_TERMS))
        if all_tiles <= 2 or (is_open(self.m) and self.all_strips >= _ITEMS_PER_CORE * cores):  # The rows may be few.
            strips = min(most_strips, ceil_div(self.all_strips, _ITEMS_PER_CORE * cores))
            return most_tiles if is_open(self.m) and all_tiles > 2 else all_tiles, strips

        def cost(block: tuple[int, int]) -> float:
            """In products of one tile and one strip. Cores never run quite evenly, so one waits for part of an item."""
            tiles, strips = block
            items = ceil_div(all_tiles, tiles) * ceil_div(self.all_strips, strips)
            broken_rows = 1 / c.k if strips < self.all_strips else 0
            return (ceil_div(items, cores) + 0.1) * (tiles * (strips + 0.1 + broken_rows) + strips)

        more = sorted({*range(8), *(cores * i - 1 for i in (1, 2, 4, 8))})
        down = {ceil_div(all_tiles, ceil_div(all_tiles, most_tiles) + i) for i in more}
        across = {ceil_div(self.all_strips, ceil_div(self.all_strips, most_strips) + i) for i in more}
        return min(itertools.product(sorted(down), sorted(across)), key=cost)

    def __str__(self) -> str:
        tile = f"{self.height}x{self.columns // self.lanes}"
        return f"{self.c}, in groups of bytes, tile {tile}, block {self.tiles}x{self.strips}"

    def write(self, w: Writer, item: Index) -> None:
        if is_open(self.m):  # However few the rows are, a thread then meets the same strips in every run.
            across, down = unflatten(item, self.grid[::-1])
        else:
            down, across = unflatten(item, self.grid)
        _Item(self, w, down, across).write()


class _Item:
    """Writes the code of one work-item."""

    def __init__(self, schedule: ByteProductSchedule, w: Writer, down: Index, across: Index) -> None:
        self.s, self.c, self.w = schedule, schedule.c, w
        self.first_tile, self.first_strip = down * schedule.tiles, across * schedule.strips
        self.offsets = range(0, schedule.columns, schedule.lanes)  # Of a strip's vectors.
        self.row_size = schedule.columns * (schedule.strips if schedule.unpacks else 1)
        self.sums = w.local_array(FLOAT32, schedule.height * self.row_size)
        self.unpacked = w.local_array(INT32, schedule.strips * schedule.strip_size) if schedule.unpacks else None
        self.first_word = x.substitute(self.c.b.args, dict.fromkeys(self.c.columns, ZERO))[0]

    def write(self) -> None:
        s, w = self.s, self.w
        if s.unpacks:
            with self._strips() as strip:
                self._unpack(strip)
        with w.loop_within(s.tiles, self.first_tile, ceil_div(s.m, s.height)) as tile:
            first_row = (self.first_tile + tile) * s.height
            records = [self._records(w.at_most(first_row + i, s.m - 1)) for i in range(s.height)]
            with self._strips() as strip:
                self._multiply(records, tile, strip)
                if not s.unpacks:
                    self._finish(first_row, self.first_strip + strip)
            if s.unpacks:
                self._finish(first_row, self.first_strip)

    def _strips(self) -> contextlib.AbstractContextManager[Index]:
        return self.w.loop_within(self.s.strips, self.first_strip, self.s.all_strips)

    def _records(self, row: Index) -> Expr:
        """The first word of a row's record, at the inner loops' position."""
        return self.w.anchored(x.substitute([self.c.a], spread(row, self.c.rows))[0], self.c.inner)

    def _first_words(self, strip: Index, lane: Index) -> list[Expr]:
        """For each of the strip's vectors. Past the last panel, that one is repeated."""
        s, w, word = self.s, self.w, self.first_word
        assert word.index
        first = (self.first_strip + strip) * (s.columns // LANES)
        panels = [w.at_most(first + i, s.panels - 1) for i in range(s.columns // LANES)]
        starts = [w.offset_pointer(word.data, word.index + panel * s.panel_words) for panel in panels]
        return [x.load(starts[offset // LANES], lane + offset % LANES) for offset in self.offsets]

    def _stored_group(self, first_word: Expr, group: Index) -> ByteGroup:
        found = group_as_bytes(first_word, self.s.format, group)
        return found._replace(words=[x.make(f"weight_{self.s.kind}", INT32, [word]) for word in found.words])

    def _unpacked_place(self, strip: Index, group: Index, row: int) -> Index:
        return strip * self.s.strip_size + (group * self.s.group_rows + row) * self.s.columns

    def _unpack(self, strip: Index) -> None:
        s, w = self.s, self.w
        assert self.unpacked
        with w.vectors(s.lanes) as lane:
            firsts = self._first_words(strip, lane)
            with w.loop(Var(s.groups)) as group:
                for offset, first in zip(self.offsets, firsts, strict=True):
                    found = self._stored_group(first, group)
                    floats = [f"to_i32x{s.lanes}(bits_f32x{s.lanes}({w.value(one)}))" for one in found.floats]
                    values = [*map(w.value, found.words), *floats]
                    for row, value in enumerate(values):
                        w.store(self.unpacked, self._unpacked_place(strip, group, row) + lane + offset, value)

    @contextlib.contextmanager
    def _each_group(self, tile: Index, strip: Index, lane: Index) -> Iterator[list[ByteGroup]]:
        """Gives the weights for each of the strip's vectors."""
        s, w, group = self.s, self.w, joint(self.c.inner)
        firsts = [] if self.unpacked else self._first_words(strip, lane)
        ahead = self._next_weights(tile, strip) if self.unpacked else []
        with contextlib.ExitStack() as loops:
            for var in self.c.inner:
                loops.enter_context(w.loop(var))
            if self.unpacked is None:
                groups = [self._stored_group(first, group) for first in firsts]
                for word in x.loads_in(word for own in groups[:: LANES // s.lanes] for word in own.words):
                    w.prefetch(word, _AHEAD)
                yield groups
                return
            for load in ahead:
                w.prefetch(load, 0, is_far=True)
            places = [self._unpacked_place(strip, group, row) + lane for row in range(s.group_rows)]
            loads = [[x.load(self.unpacked, place + offset) for place in places] for offset in self.offsets]
            floats = [[x.make("from_bits", FLOAT32, [word]) for word in own[WORDS:]] for own in loads]
            yield [
                ByteGroup(own[:WORDS], rest[: s.scales], rest[s.scales :])
                for own, rest in zip(loads, floats, strict=True)
            ]

    def _next_weights(self, tile: Index, strip: Index) -> list[Expr]:
        """What to ask for in each group, so that the next work-item's strips come from memory as these are used."""
        s, word = self.s, self.first_word
        assert word.index
        if s.grid[1] == 1:
            return []
        strip_words, line = s.columns // LANES * s.panel_words, CACHE_LINE // 4
        each = ceil_div(strip_words, s.groups * min(s.tiles, ceil_div(self.c.m, s.height)) * line) * line
        place = (self.first_strip + s.strips) * strip_words + ((tile * s.strips + strip) * s.groups) * each
        start = self.w.offset_pointer(word.data, word.index + place)
        return [x.load(start, joint(self.c.inner) * each + offset) for offset in range(0, each, line)]

    def _multiply(self, records: list[Expr], tile: Index, strip: Index) -> None:
        s, w = self.s, self.w
        floats = f.register_type(FLOAT32, s.lanes)
        with w.vectors(s.lanes) as lane:
            start = (strip * s.columns if s.unpacks else ZERO) + lane
            places = {
                (i, j): start + i * self.row_size + offset
                for i in range(s.height)
                for j, offset in enumerate(self.offsets)
            }
            sums = {cell: w.declare(floats, w.value(x.scalar(0, FLOAT32), s.lanes), "sum") for cell in places}
            with self._each_group(tile, strip, lane) as groups:
                for part in range(s.scales):
                    self._add_part(sums, records, groups, part)
                for (i, j), name in sums.items():
                    for middle in groups[j].middle:
                        total = w.value(_float_field(records[i], TOTAL), s.lanes)
                        w.line(f"{name} = fma_{floats}({total}, {w.value(middle)}, {name});")
            for cell, place in places.items():
                w.store(self.sums, place, sums[cell])

    def _add_part(
        self, sums: dict[tuple[int, int], str], records: list[Expr], groups: list[ByteGroup], part: int
    ) -> None:
        """Adds the products of the words that share a scale."""
        s, w, count = self.s, self.w, WORDS // self.s.scales
        integers, floats = f.register_type(INT32, s.lanes), f.register_type(FLOAT32, s.lanes)
        suffix = f"{s.kind}_{integers}"
        starts = [w.value(_field(record, TOTAL if part else START), s.lanes) for record in records]
        totals = {(i, j): w.declare(integers, f"begin_{suffix}({starts[i]})", "total") for i, j in sums}
        for word, ((i, j), total) in itertools.product(range(part * count, (part + 1) * count), totals.items()):
            weights, activations = w.value(groups[j].words[word]), w.value(_field(records[i], word), s.lanes)
            w.line(f"{total} = add_{suffix}({weights}, {activations}, {total});")
        for (i, j), total in totals.items():
            scale, bias = (w.value(_float_field(records[i], word), s.lanes) for word in (SCALE, BIAS))
            term = f"fma_{floats}(({floats})end_{suffix}({total}, {starts[i]}), {scale}, {bias})"
            w.line(f"{sums[i, j]} = fma_{floats}({term}, {w.value(groups[j].scales[part])}, {sums[i, j]});")

    def _finish(self, first_row: Index, first_strip: Index) -> None:
        s, w, c = self.s, self.w, self.c
        first, per_row = first_strip * (s.columns // s.lanes), self.row_size // s.lanes
        whole, rest = divmod(c.n, s.lanes)
        with w.loop_within(s.height, first_row, s.m) as row:
            stores = moved(c.nest.stores, spread(first_row + row, c.rows))
            w.hoist([store.value for store in stores], frozenset(c.columns))

            def store(vector: Index, lane: Index) -> None:
                total = x.load(self.sums, row * self.row_size + vector * s.lanes + lane)
                w.store_all(
                    with_accumulator(moved(stores, spread((first + vector) * s.lanes + lane, c.columns)), total)
                )

            with w.loop_within(per_row, first, whole) as vector, w.vectors(s.lanes) as lane:
                store(vector, lane)
            if rest:
                left = w.index(number(whole) - first)
                with w.block(f"if ({left} >= 0 && {left} < {per_row})"), w.loop(Var(rest)) as lane:
                    store(w.let(per_row, left), lane)
