"""The parts of a tiled product. A work-group copies a *panel* of each operand into local memory, and each of its
items multiplies them into a block of registers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.index import Index, Var, extent, spread, unflatten
from tfl.devices.compiler.schedules.gpu.groups import chosen, clamped, guard
from tfl.devices.compiler.schedules.gpu.tiles import RUN, Tile, pitch_of
from tfl.devices.compiler.schedules.reduction_loops import contiguity
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import DType
from tfl.engine.program.open_sizes import divides


class Operand(NamedTuple):
    value: Expr
    outer: Sequence[Var]  # The result's rows, or its columns.
    inner: Sequence[Var]  # What is summed over.


class Panel(NamedTuple):
    """[depth, length] in local memory."""

    array: Region
    offset: Index
    length: int
    depth: int

    def at(self, term: Index, position: Index) -> Index:
        return self.offset + term * pitch_of(self.length) + position

    def followed_by(self, length: int) -> Panel:
        return self._replace(offset=self.offset + self.depth * pitch_of(self.length), length=length)


class Piece(NamedTuple):
    """One item's part of one load."""

    value: Expr
    place: Index  # In the panel's array.
    slot: Index  # Which of the panel's pieces it is. A small panel has fewer than the work-group has items.


class Copier:
    """Shares the copying of a panel among the items. Each has a fixed number of pieces, whose loads issue together."""

    def __init__(self, w: Writer, operand: Operand, panel: Panel, first: Index, member: Index, items: int) -> None:
        self.w, self.operand, self.panel, self.first, self.member, self.items = w, operand, panel, first, member, items
        self.along_inner = contiguity([operand.value], operand.inner[-1]) > 0
        axes, span = (operand.inner, panel.depth) if self.along_inner else (operand.outer, panel.length)
        in_runs = axes and span >= RUN and divides(RUN, axes[-1].size) and contiguity([operand.value], axes[-1]) > 0
        # Every item should get a piece. If some stood aside, a compiler could move the load into their branch.
        self.run = min(RUN, max(1, panel.length * panel.depth // items)) if in_runs else 1
        self.count = panel.length * panel.depth // self.run

    @contextlib.contextmanager
    def pieces(self, start: Index) -> Iterator[list[Piece]]:
        """Of the panel whose first term is `start`."""
        with self.w.vectors(self.run) as lane:
            slots = [self.member + turn * self.items for turn in range(ceil_div(self.count, self.items))]
            yield [self._piece(slot, start, lane) for slot in slots]

    def _piece(self, slot: Index, start: Index, lane: Index) -> Piece:
        (value, outer, inner), panel, run = self.operand, self.panel, self.run
        if self.along_inner:
            position, term = unflatten(slot % self.count, [panel.length, panel.depth // run])
            own = clamped(self.w, self.first + position, extent(outer))
            summed = clamped(self.w, start // run + term, extent(inner) // run) * run + lane
            term, place = term * run, panel.at(term * run + lane, position)
        else:
            term, position = unflatten(slot % self.count, [panel.depth, panel.length // run])
            own = clamped(self.w, self.first // run + position, extent(outer) // run) * run + lane
            summed = clamped(self.w, start + term, extent(inner))
            place = panel.at(term, position * run + lane)
        (value,) = x.substitute([value], spread(own, outer) | spread(summed, inner))
        return Piece(chosen(x.within(start + term, extent(inner)), value, 0), place, slot)

    def put(self, pieces: Sequence[Piece]) -> None:
        w = self.w
        values = [w.value(piece.value, self.run) for piece in pieces]
        for piece, value in zip(pieces, values, strict=True):
            with w.block(guard(w, (piece.slot, self.count))):
                w.store(self.panel.array, piece.place, value)

    def copy(self, start: Index) -> None:
        with self.pieces(start) as pieces:
            self.put(pieces)


class Block:
    """An item's results. Its rows, and its columns, come in runs, so that it reads them from a panel as vectors."""

    def __init__(self, w: Writer, tile: Tile, member: Index, dtype: DType) -> None:
        self.w, self.tile, self.dtype, self.name = w, tile, dtype, w.name("totals")
        self.down, self.across = unflatten(member, [tile.down, tile.across])
        w.line(f"{f.register_type(dtype)} {self.name}[{tile.height * tile.width}] = {{0}};")

    def row(self, i: Index) -> Index:
        return _in_runs(i, self.down, self.tile.down, self.tile.height)

    def column(self, j: Index) -> Index:
        return _in_runs(j, self.across, self.tile.across, self.tile.width)

    def cell(self, i: Index, j: Index) -> str:
        return f"{self.name}[{self.w.index(i * self.tile.width + j)}]"

    def multiply(self, a: Panel, b: Panel) -> None:
        w, tile = self.w, self.tile
        with w.loop(Var(b.depth), unroll=b.depth) as term:
            lefts = self._read(a, term, self.down, tile.down, tile.height)
            rights = self._read(b, term, self.across, tile.across, tile.width)
            for i, left in enumerate(lefts):
                for j, right in enumerate(rights):
                    w.line(f"{self.name}[{i * tile.width + j}] += {left} * {right};")

    def _read(self, panel: Panel, term: Index, item: Index, items: int, count: int) -> list[str]:
        w, run = self.w, min(RUN, count)
        with w.vectors(run) as lane:
            places = [panel.at(term, (item + part * items) * run + lane) for part in range(count // run)]
            vectors = [w.value(x.load(panel.array, place)) for place in places]
        return [w.dialect.lane(vector, i) for vector in vectors for i in range(run)] if run > 1 else vectors

    @contextlib.contextmanager
    def each_row(self) -> Iterator[Index]:
        """Unrolled, as all loops over a block are, or it could not stay in registers."""
        with self.w.loop(Var(self.tile.height), unroll=self.tile.height) as i:
            yield i

    @contextlib.contextmanager
    def each_column(self, step: int = 1) -> Iterator[Index]:
        with self.w.loop(Var(self.tile.width // step), unroll=self.tile.width // step) as j:
            yield j * step


def _in_runs(i: Index, item: Index, items: int, count: int) -> Index:
    run = min(RUN, count)
    return (i // run * items + item) * run + i % run
