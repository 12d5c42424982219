"""The CPU schedule that rounds activations to records of bytes, some rows at a time through the nearest cache."""

from __future__ import annotations

from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.index import Index, Var, extent, sizes_text, spread
from tfl.devices.compiler.loops.nests import Nest, Store
from tfl.devices.compiler.schedules.cpu_maps import lanes_for, work_of
from tfl.devices.compiler.schedules.reduction_loops import widest
from tfl.devices.compiler.target import Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.open_sizes import typical
from tfl.engine.program.storage_formats import GROUP

_CHUNK = 2048  # Activations that are computed before they are rounded.
_ITEMS_PER_CORE = 4
_LEAST_WORK = 10_000


class RoundingSchedule:
    def __init__(self, nest: Nest, target: Target) -> None:
        *self.rows, self.last = nest.axes
        (self.store,), self.target = nest.stores, target
        wanted = widest(max(1, work_of(nest) // _LEAST_WORK), target.units * _ITEMS_PER_CORE)
        rows = max(1, typical(extent(self.rows)))
        self.items = min(wanted, rows)
        self.height = max(1, min(_CHUNK // self.last.size, ceil_div(rows, self.items)))

    def __str__(self) -> str:
        return f"{sizes_text([*self.rows, self.last])}, rounded to bytes"

    def write(self, w: Writer, item: Index) -> None:
        rows, size, most = extent(self.rows), self.last.size, self.target.lanes(FLOAT32)
        values = w.local_array(
            FLOAT32, self.height * size + most * GROUP
        )  # The last groups are read as a whole vector.
        first, end = (w.let(rows + 1, f"{w.index((item + i) * rows)} / {self.items}") for i in (0, 1))
        with w.loop(Var(rows), w.index(first), w.index(end), step=self.height) as top:
            count = w.at_most(w.let(rows + 1, w.index(end - top)), self.height)
            with w.loop(Var(self.height), stop=w.index(count)) as row:
                value = x.substitute(self.store.value.args, spread(w.let(rows, w.index(top + row)), self.rows))[0]
                stores = [Store(values, row * size + self.last.index, value)]
                w.hoist([value], self.last.vars)
                lanes = lanes_for(stores, self.last, self.target)
                with w.loop(Var(size // lanes), unroll=2) as vector, w.vectors(lanes) as lane:
                    w.store_all(moved(stores, {self.last: vector * lanes + lane}))
            w.written.add(self.store.region)
            records = w.index(self.store.index.substitute(spread(top, self.rows)))
            for_nibbles, in_halves = map(int, self.store.value.data)
            w.line(
                f"round_groups_f32x{most}({w.pointer(self.store.region)} + {records}, {w.pointer(values)}, "
                f"{w.index(count * (size // GROUP))}, {for_nibbles}, {in_halves});"
            )
