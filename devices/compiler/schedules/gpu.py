"""The GPU schedule: neighbouring items touch neighbouring memory, reductions are trees, and contractions go
through tiles in local memory with a block of registers for each item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved, with_accumulator
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.index import Index, Var, extent, spread, unflatten
from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules.contraction import Contraction, stride_of
from tfl.devices.compiler.schedules.reduction_loops import (
    contiguity,
    reductions_in,
    widest,
    write_reductions,
    write_team_reductions,
)
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import (
    typical,
)

_CHOICES = 8
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


def _writer(nest: Nest, target: Target) -> Writer:
    """64-bit arithmetic is slow on a GPU, so indices are ints where they fit."""
    loops = [nest.axes, nest.product.inner if nest.product else [], *(r.data[1] for r in reductions_in(nest.exprs))]
    fits = all(extent(axes) < 2**30 for axes in loops) and all(index.stays_below(2**30) for index in nest.indices)
    return Writer(target, wide_indices=not fits)


class MapChoice(NamedTuple):
    group_size: int
    as_team: bool  # A whole work-group computes each element.


def map_choices(nest: Nest, target: Target) -> list[MapChoice]:
    nest = nest.merged()
    sizes = [size for size in (target.group_size, target.group_size // 2, target.group_size // 4) if size]
    alone = [MapChoice(size, False) for size in sizes]
    reductions = reductions_in(nest.exprs)
    if not reductions or (terms := typical(extent(reductions[0].data[1]))) < 32:
        return alone
    # Each reduction has an array in local memory.
    most = min(widest(terms, target.group_size), widest(max(1, target.local_bytes // (8 * len(reductions))), 1024))
    teams = [MapChoice(size, True) for size in dict.fromkeys(min(size, most) for size in sizes)]
    along_memory = contiguity(reductions[0].args, reductions[0].data[1][-1]) > 0
    return teams + alone if along_memory or typical(extent(nest.axes)) < target.units * 32 else alone + teams


def schedule_map(nest: Nest, target: Target, choice: MapChoice) -> Kernel:
    nest = nest.merged()
    w, count, size = _writer(nest, target), extent(nest.axes), choice.group_size
    kind = "reduce" if reductions_in(nest.exprs) else "map"
    if choice.as_team:
        stores, member = (
            moved(nest.stores, spread(w.let(count, "get_group_id(0)"), nest.axes)),
            w.let(size, "get_local_id(0)"),
        )
        write_team_reductions(w, [store.value for store in stores], member, size)
        with w.block(f"if ({w.index(member)} == 0)"):
            w.store_all(stores)
        return w.finish(kind, count, size, nest.nodes)
    w.line(f"if (get_global_id(0) >= {w.size(count)}) return;")
    stores = moved(nest.stores, spread(w.let(count, "get_global_id(0)"), nest.axes))
    write_reductions(w, [store.value for store in stores])
    w.store_all(stores)
    return w.finish(kind, ceil_div(count, size), size, nest.nodes)


class TileChoice(NamedTuple):
    down: int  # Items in a work-group.
    across: int
    height: int  # Results for each item.
    width: int
    depth: int


def tile_choices(c: Contraction, target: Target) -> list[TileChoice]:
    """Best first, by a model in which a step costs its multiply-adds and its loads from local memory."""
    size = target.group_size

    def cost(t: TileChoice) -> float:
        groups = c.matrices * ceil_div(c.m, t.down * t.height) * ceil_div(c.n, t.across * t.width)
        fetched = (t.down * t.height + t.across * t.width) / size
        step = t.height * t.width + 2 * (t.height + t.width) + 16 * fetched + 8 / t.depth
        return ceil_div(groups, target.units) * ceil_div(c.k, t.depth) * t.depth * step

    choices = [
        TileChoice(size // across, across, height, width, depth)
        for across in (1, 2, 4, 8, 16, 32, 64)
        for height in (1, 2, 4, 8)
        for width in (1, 2, 4, 8)
        for depth in (8, 16)
        if across <= size and height * width <= 32
        if (size // across * height + across * width + 2) * depth * c.dtype.itemsize <= target.local_bytes
    ]
    return sorted(choices, key=cost)[:_CHOICES]


def schedule_contraction(c: Contraction, target: Target, t: TileChoice) -> Kernel:
    w, c_type = _writer(c.nest, target), f.register_type(c.dtype)
    rows, columns, size = t.down * t.height, t.across * t.width, t.down * t.across
    m, n, inner = extent(c.rows), extent(c.columns), extent(c.inner)
    grid = [extent(c.batch), ceil_div(m, rows), ceil_div(n, columns)]
    groups = grid[0] * grid[1] * grid[2]
    batch, top, left = unflatten(w.let(groups, "get_group_id(0)"), grid)
    member = w.let(size, "get_local_id(0)")
    down, across = unflatten(member, [t.down, t.across])
    a, b = x.substitute([c.a, c.b], spread(batch, c.batch))
    # One spare element in each line keeps items that walk down a tile off the same memory bank.
    tile_a, tile_b = (w.local_array(c.dtype, t.depth * (length + 1)) for length in (rows, columns))
    w.line(f"{c_type} totals[{t.height * t.width}] = {{0}};")

    def fetch(tile: Region, operand: Expr, axes: Sequence[Var], first: Index, length: int, start: Index) -> None:
        with w.loop(Var(t.depth * length), w.index(member), step=size) as slot:
            along_inner = stride_of(operand, c.inner[-1]) == 1
            i, k = unflatten(slot, [length, t.depth]) if along_inner else unflatten(slot, [t.depth, length])[::-1]
            place = spread(w.at_most(first + i, extent(axes) - 1), axes) | spread(start + k, c.inner)
            value = x.branch(x.within(start + k, inner), x.substitute([operand], place)[0], x.scalar(0, c.dtype))
            w.store(tile, k * (length + 1) + i, w.value(value))

    with w.loop(Var(ceil_div(inner, t.depth))) as block:
        fetch(tile_a, a, c.rows, top * rows, rows, block * t.depth)
        fetch(tile_b, b, c.columns, left * columns, columns, block * t.depth)
        w.line(_BARRIER)
        with w.loop(Var(t.depth)) as k:
            for i in range(t.height):
                for j in range(t.width):
                    factors = (
                        x.load(tile_a, k * (rows + 1) + down + i * t.down),
                        x.load(tile_b, k * (columns + 1) + across + j * t.across),
                    )
                    w.line(f"totals[{i * t.width + j}] += {w.value(factors[0])} * {w.value(factors[1])};")
        w.line(_BARRIER)
    with w.loop(Var(t.height), unroll=t.height) as down_step, w.loop(Var(t.width), unroll=t.width) as across_step:
        row, column = top * rows + down + down_step * t.down, left * columns + across + across_step * t.across
        with w.block(f"if ({w.index(row)} < {w.size(m)} && {w.index(column)} < {w.size(n)})"):
            cell = down_step * t.width + across_step
            total = x.make("accumulator", c.dtype, index=cell)
            w.known[total] = f"totals[{w.index(cell)}]"
            place = spread(batch, c.batch) | spread(row, c.rows) | spread(column, c.columns)
            w.store_all(with_accumulator(moved(c.nest.stores, place), total))
    return w.finish("contraction", groups, size, c.nest.nodes, c.nest.flops, f"{c}, {t}")
