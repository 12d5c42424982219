"""The CPU schedule of a few rows times a weight in a storage format, as in a language model's step.

Each weight is used too seldom to repay packing it. So it is decoded in registers, as memory is read straight through.
"""

from __future__ import annotations

import itertools

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved, with_accumulator
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.decoding import Terms, terms_of
from tfl.devices.compiler.loops.expr import Expr, Region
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
        self.chains = ceil_div(_CHAINS, len(self.cells))  # For each cell.
        terms = self._terms(self._weights(c.columns[0].index, Var(c.k // GROUP).index * GROUP, GROUP))
        self.span = self._shared_span(terms) if c.k >= GROUP else 0
        self.needs_sums = bool(self.span and terms[0].least)

    def __str__(self) -> str:
        return f"{self.c}, decoded in registers"

    def write(self, w: Writer, item: Index) -> None:
        c, (groups, rest) = self.c, divmod(extent(self.c.inner), GROUP)
        sums = w.local_array(c.dtype, c.m * LANES)
        self.span_sums = self._sum_spans(w) if self.needs_sums else None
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

    def _weights(self, columns: Index, first: Index, count: int) -> list[Expr]:
        places = [spread(first + i, self.c.inner) | {self.c.columns[0]: columns} for i in range(count)]
        return [x.substitute([self.c.b], place)[0] for place in places]

    def _terms(self, weights: list[Expr]) -> list[Terms]:
        """Codes that are left in place differ in their units, so each place in a word needs a chain of its own."""
        return [terms_of(weight, in_place=self.chains == _CHAINS) for weight in weights]

    def _shared_span(self, terms: list[Terms]) -> int:
        """How many of a group's weights in a row differ only in their codes. 0 if the product's groups are not the
        format's, as for a slice of a weight."""
        for span in (GROUP, GROUP // 2):
            firsts = (
                terms[i - i % span]._replace(code=t.code, unit=terms[i % _CHAINS].unit) for i, t in enumerate(terms)
            )
            if list(firsts) == terms and terms[0].unit == 1:
                return span
        return 0

    def _activation(self, row: Index, place: Index) -> Expr:
        return x.substitute([self.c.a], spread(place, self.c.inner) | spread(row, self.c.rows))[0]

    def _sum_spans(self, w: Writer) -> Region:
        """The sum of each span's activations, which its `least` is multiplied by."""
        c, span = self.c, self.span
        sums = w.local_array(c.dtype, c.m * c.k // span)
        with w.loop(Var(c.k // span)) as place, w.loop(Var(c.m)) as row:
            parts = [w.value(self._activation(row, place * span + i)) for i in range(span)]
            while len(parts) > 1:
                parts = [f"({a} + {b})" for a, b in zip(parts[::2], parts[1::2], strict=True)]
            w.store(sums, place * c.m + row, parts[0])
        return sums

    def _add_group(self, w: Writer, totals: list[str], columns: Index, first: Index, count: int) -> None:
        if not count:
            return
        weights = {column: self._weights(columns + column, first, count) for column in range(0, LANES, self.lanes)}
        for word in x.loads_in(weights[0]):
            w.prefetch(word, _AHEAD)
        if count < GROUP or not self.span:
            self._add_span(w, totals, {at: [Terms(one, 1, None, None) for one in weights[at]] for at in weights}, first)
            return
        for start in range(0, GROUP, self.span):
            terms = {column: self._terms(own[start:][: self.span]) for column, own in weights.items()}
            self._add_span(w, totals, terms, first + start)

    def _add_span(self, w: Writer, totals: list[str], weights: dict[int, list[Terms]], first: Index) -> None:
        """The weights share a scale, which is applied once, to their sum."""
        c, fma = self.c, f"fma_{f.register_type(self.c.dtype, self.lanes)}"
        chains = [[self._zero(w) for _ in weights[0][: self.chains]] for _ in self.cells]
        for i in range(len(weights[0])):
            for (row, column), own in zip(self.cells, chains, strict=True):
                a, b = self._activation(number(row), first + i), weights[column][i].code
                chain = own[i % len(own)]
                w.line(f"{chain} = {fma}({w.value(a, self.lanes)}, {w.value(b, self.lanes)}, {chain});")
        for (row, column), (joined, *others), total in zip(self.cells, chains, totals, strict=True):
            _, _, scale, least = weights[column][0]
            for chain, term in zip(others, weights[column][1:], strict=False):
                joined = f"{fma}({chain}, {w.value(x.scalar(term.unit, c.dtype), self.lanes)}, {joined})"
            w.line(f"{total} = {fma}({joined}, {w.value(scale or x.scalar(1, c.dtype), self.lanes)}, {total});")
            if least:
                assert self.span_sums
                activations = w.value(x.load(self.span_sums, first // self.span * c.m + row), self.lanes)
                w.line(f"{total} = {fma}(-{activations}, {w.value(least, self.lanes)}, {total});")
