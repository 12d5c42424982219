"""Products: in tiles, or for a few rows as plain sums."""

from __future__ import annotations

import functools
from dataclasses import replace

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved, with_accumulator
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import ZERO, Index, Var, extent, spread, unflatten
from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules.contraction import Contraction
from tfl.devices.compiler.schedules.gpu.groups import BARRIER, guard, writer_for
from tfl.devices.compiler.schedules.gpu.maps import Team, schedule_map
from tfl.devices.compiler.schedules.gpu.panels import Block, Copier, Operand, Panel, Piece
from tfl.devices.compiler.schedules.gpu.tiles import RUN, Tile
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import divides, same

_FEW_ROWS = 4  # Up to here, each element of `b` is used too seldom to repay its trip through local memory.
_FIELDS = 8  # The most weights that one word of a storage format holds.


def has_few_rows(c: Contraction) -> bool:
    return c.m <= _FEW_ROWS


def as_sums(c: Contraction) -> Nest:
    """Each term of a decoded weight's sum takes whole words, so that no two items load the same one."""
    term, over = x.make("multiply", c.dtype, (c.a, c.b)), c.inner
    if c.is_decoded and divides(_FIELDS, extent(over)):
        over = [Var(extent(c.inner) // _FIELDS)]
        fields = [x.substitute([term], spread(over[0].index * _FIELDS + i, c.inner))[0] for i in range(_FIELDS)]
        term = functools.reduce(lambda a, b: x.make("add", c.dtype, (a, b)), fields)
    return replace(c.nest, stores=with_accumulator(c.nest.stores, x.reduction("add", term, over)), product=None)


def schedule_few_rows(c: Contraction, sums: Nest, target: Target, team: Team) -> Kernel:
    schedule = f"{c}, {team.members} items for each result"
    return replace(schedule_map(sums, target, team), kind="contraction", flops=c.nest.flops, schedule=schedule)


def schedule_tiles(c: Contraction, target: Target, tile: Tile) -> Kernel:
    """The next panels are on their way from global memory while these are multiplied. They go into a second pair of
    panels, so that one barrier a block is enough."""
    w = writer_for([c.nest], target)
    grid = [extent(c.batch), ceil_div(extent(c.rows), tile.rows), ceil_div(extent(c.columns), tile.columns)]
    groups = grid[0] * grid[1] * grid[2]
    batch, down, across = unflatten(w.work_item(groups), grid)
    member, top, left = w.member(tile.items), down * tile.rows, across * tile.columns
    a, b = x.substitute([c.a, c.b], spread(batch, c.batch))
    step = Var(ceil_div(extent(c.inner), tile.depth))
    array = w.local_array(c.dtype, tile.staged * (1 if same(step.size, 1) else 2))
    of_a = Panel(array, step.index % 2 * tile.staged, tile.rows, tile.depth)
    of_b = of_a.followed_by(tile.columns)
    copiers = [
        Copier(w, Operand(a, c.rows, c.inner), of_a, top, member, tile.items),
        Copier(w, Operand(b, c.columns, c.inner), of_b, left, member, tile.items),
    ]
    block, start = Block(w, tile, member, c.dtype), step.index * tile.depth
    held = [_first_loads(w, copier, step, start) for copier in copiers]
    if not same(step.size, 1):  # Unrolled, it would hold several blocks in registers and wait for them in turn.
        w.line(w.dialect.unroll(1))
    with w.loop(step):
        for copier, registers in zip(copiers, held, strict=True):
            with w.block(None), copier.pieces(start) as pieces:
                w.known.update(zip(_loads(pieces), registers, strict=True))
                copier.put(pieces)
        w.line(BARRIER)
        if not same(step.size, 1):
            with w.block(f"if ({w.index(step.index + 1)} < {w.size(step.size)})"):
                for copier, registers in zip(copiers, held, strict=True):
                    _next_loads(w, copier, step, start, registers)
        block.multiply(of_a, of_b)
    _store(w, c, block, spread(batch, c.batch), top, left)
    return w.finish("contraction", groups, tile.items, c.nest.flops, f"{c}, {tile}")


def _loads(pieces: list[Piece]) -> list[Expr]:
    """Only these run ahead. Any arithmetic on them would wait for them to arrive."""
    return x.loads_in(piece.value for piece in pieces)


def _first_loads(w: Writer, copier: Copier, step: Var, start: Index) -> list[str]:
    with copier.pieces(start) as pieces:
        loads = x.substitute(_loads(pieces), {step: ZERO})
        return [w.declare(f.register_type(load.dtype, w.lanes_of(load)), w.value(load), "held") for load in loads]


def _next_loads(w: Writer, copier: Copier, step: Var, start: Index, registers: list[str]) -> None:
    with copier.pieces(start) as pieces:
        for register, load in zip(registers, x.substitute(_loads(pieces), {step: step.index + 1}), strict=True):
            w.line(f"{register} = {w.value(load)};")


def _store(w: Writer, c: Contraction, block: Block, batch: dict[Var, Index], top: Index, left: Index) -> None:
    run = RUN if block.tile.width >= RUN and divides(RUN, c.columns[-1].size) else 1
    with block.each_row() as i, block.each_column(run) as j, w.vectors(run) as lane:
        row, column = top + block.row(i), left + block.column(j)
        with w.block(guard(w, (row, extent(c.rows)), (column, extent(c.columns)))):
            cells, c_type = [block.cell(i, j + k) for k in range(run)], f.register_type(c.dtype, run)
            total = x.make("accumulator", c.dtype, index=j + lane)
            w.known[total] = w.declare(c_type, w.dialect.vector(c_type, cells))
            row = w.let(extent(c.rows), w.index(row))
            column = w.let(extent(c.columns) // run, w.index(column // run)) * run + lane
            place = batch | spread(row, c.rows) | spread(column, c.columns)
            w.store_all(with_accumulator(moved(c.nest.stores, place), total))
