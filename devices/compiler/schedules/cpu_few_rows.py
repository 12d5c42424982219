"""The CPU schedule of a few rows times a weight in a storage format, as in a language model's step.

Each weight is used too seldom to repay packing it. So it is decoded in registers, as memory is read straight through.
"""

from __future__ import annotations

import itertools

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved, with_accumulator
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Index, Var, extent, number, spread
from tfl.devices.compiler.schedules.contraction import Contraction
from tfl.devices.compiler.schedules.cpu_maps import share
from tfl.devices.compiler.target import Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.storage_formats import GROUP, LANES

_CHAINS = 4  # Sums that must run side by side to hide the latency of a multiply-add.
_ITEMS_PER_CORE = 4
_LEAST_WEIGHTS = 2**14  # Worth handing to another core.
_AHEAD = 512  # Words. A processor's own prefetching stops at the end of each page.


def has_few_rows(c: Contraction, target: Target) -> bool:
    """Whether a total and a group's sum for each row fit in half of the registers."""
    vectors = LANES // target.lanes(c.dtype)
    is_plain = not c.batch and len(c.columns) == 1 and not any(is_open(axis.size) for axis in c.nest.axes)
    return c.is_decoded and not c.is_decoded_transposed and is_plain and 4 * c.m * vectors <= target.registers


class FewRowsSchedule:
    def __init__(self, c: Contraction, target: Target) -> None:
        self.c, self.lanes = c, target.lanes(c.dtype)
        self.panels = ceil_div(c.n, LANES)
        self.items = max(1, min(self.panels, _ITEMS_PER_CORE * target.units, c.n * c.k // _LEAST_WEIGHTS))
        self.cells = list(itertools.product(range(c.m), range(0, LANES, self.lanes)))

    def __str__(self) -> str:
        return f"{self.c}, decoded in registers"

    def write(self, w: Writer, item: Index) -> None:
        c, (groups, rest) = self.c, divmod(extent(self.c.inner), GROUP)
        sums = w.local_array(c.dtype, c.m * LANES)
        with share(w, self.panels, item, self.items) as panel:
            with w.vectors(self.lanes) as lane:
                totals = [self._zero(w) for _ in self.cells]
                with w.loop(Var(groups)) as group:
                    self._add_group(w, totals, panel * LANES + lane, group * GROUP, GROUP)
                self._add_group(w, totals, panel * LANES + lane, number(groups * GROUP), rest)
                for (row, column), total in zip(self.cells, totals, strict=True):
                    w.store(sums, lane + (row * LANES + column), total)
            self._finish(w, panel, sums)

    def _finish(self, w: Writer, panel: Index, sums: Region) -> None:
        c = self.c
        with w.loop(Var(c.m)) as row:
            for is_whole in w.either(c.n % LANES == 0 or f"{w.index(panel)} < {self.panels - 1}"):
                count, lanes = (LANES // self.lanes, self.lanes) if is_whole else (c.n % LANES, 1)
                with w.loop(Var(count)) as vector, w.vectors(lanes) as lane:
                    column = vector * lanes + lane
                    stores = moved(c.nest.stores, spread(row, c.rows) | {c.columns[0]: panel * LANES + column})
                    w.store_all(with_accumulator(stores, x.load(sums, row * LANES + column)))

    def _zero(self, w: Writer) -> str:
        dtype = self.c.dtype
        return w.declare(f.register_type(dtype, self.lanes), w.value(x.scalar(0, dtype), self.lanes), "total")

    def _add_group(self, w: Writer, totals: list[str], columns: Index, first: Index, count: int) -> None:
        """A scale that the whole group shares is applied once, to the group's sum."""
        c, fma = self.c, f"fma_{f.register_type(self.c.dtype, self.lanes)}"
        if not count:
            return
        places = [spread(first + i, c.inner) for i in range(count)]
        weights = {
            column: [x.substitute([c.b], place | {c.columns[0]: columns + column})[0] for place in places]
            for column in range(0, LANES, self.lanes)
        }
        for word in x.loads_in(weights[0]):
            w.prefetch(word, _AHEAD)
        is_scaled = c.b.op == "multiply" and len({weight.args[1] for weight in weights[0]}) == 1
        chains = [[self._zero(w) for _ in range(ceil_div(_CHAINS, len(self.cells)))] for _ in self.cells]
        for i, place in enumerate(places):
            for (row, column), own in zip(self.cells, chains, strict=True):
                a = w.value(x.substitute([c.a], place | spread(number(row), c.rows))[0], self.lanes)
                b = w.value(weights[column][i].args[0] if is_scaled else weights[column][i], self.lanes)
                w.line(f"{own[i % len(own)]} = {fma}({a}, {b}, {own[i % len(own)]});")
        for (_, column), own, total in zip(self.cells, chains, totals, strict=True):
            scale = w.value(weights[column][0].args[1] if is_scaled else x.scalar(1, c.dtype), self.lanes)
            w.line(f"{total} = {fma}({' + '.join(own)}, {scale}, {total});")
