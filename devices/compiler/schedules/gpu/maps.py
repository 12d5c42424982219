"""Elementwise nests and reductions. One work-item computes each result, or a team of them does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Index, Var, extent, spread, unflatten
from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules import reduction_loops as reductions
from tfl.devices.compiler.schedules.gpu.groups import BARRIER, WARP, clamped, guard, writer_for
from tfl.devices.compiler.schedules.reduction_loops import contiguity, reductions_in, widest
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import divides, same, typical

_SECTOR = 8  # Neighbouring floats that memory gives at once.
_TOGETHER = 4  # Terms whose loads a member issues before it waits for the first.


class Team(NamedTuple):
    results: int  # In a work-group.
    members: int  # Work-items that share each result.
    along_terms: bool = False  # Neighbouring items take neighbouring terms, and not neighbouring results.


def teams_for(nest: Nest, target: Target) -> list[Team]:
    """Best first."""
    nest, most = nest.merged(), target.group_size
    count, found = typical(extent(nest.axes)), reductions_in(nest.exprs)
    sizes = _fullest_first([size for size in (most, most // 2, most // 4) if size], count, target)
    alone = [Team(size, 1) for size in sizes]
    if not found or (terms := typical(extent(found[0].data[1]))) < WARP:
        return alone
    # Each has an array of totals. Half of the local memory is for those, since a driver keeps some for itself.
    most = min(most, widest(max(1, target.local_bytes // 2 // (8 * len(found))), most))
    if contiguity(found[0].args, found[0].data[1][-1]) > 0 and not _reads_across(nest, found[0]):
        members = min(most, max(WARP, widest(terms // _TOGETHER, most)))
        counts = _fullest_first([n for n in (8, 4, 2, 1) if n * members <= most], count, target)
        return [*(Team(n, members, True) for n in counts), Team(1, min(most, widest(terms, most)), True), *alone]
    counts = _fullest_first([min(n, most, widest(count, most)) for n in (WARP, 2 * _SECTOR, _SECTOR)], count, target)
    teams = [Team(n, min(most // n, widest(terms // _TOGETHER, most))) for n in counts]
    return teams + alone if count < target.units * target.group_size else alone + teams


def _reads_across(nest: Nest, reduction: Expr) -> bool:
    """Whether an operand's neighbours in memory belong to different results, as those of a decoded weight do."""
    loads = [load.index for load in x.loads_in(reduction.args) if load.index]
    return bool(nest.axes) and any(nest.axes[-1] in i.vars and i.stride(reduction.data[1][-1]) is None for i in loads)


def _fullest_first(shares: Sequence[int], count: int, target: Target) -> list[int]:
    """Of the numbers of results in a work-group, the largest that leaves no unit idle comes first."""
    return sorted(set(shares), key=lambda share: (-min(target.units, ceil_div(count, share)), -share))


def schedule_map(nest: Nest, target: Target, team: Team) -> Kernel:
    nest = nest.merged()
    w, groups = writer_for([nest], target), ceil_div(extent(nest.axes), team.results)
    group, size = w.work_item(groups), team.results * team.members
    if team.members == 1:
        _write_alone(w, nest, group * size + w.member(size))
    else:
        _write_shared(w, nest, group, team)
    return w.finish("reduce" if reductions_in(nest.exprs) else "map", groups, size)


def _write_alone(w: Writer, nest: Nest, position: Index) -> None:
    count = extent(nest.axes)
    with w.block(guard(w, (position, count))):
        stores = moved(nest.stores, spread(w.let(count, w.index(position)), nest.axes))
        reductions.write_reductions(w, [store.value for store in stores])
        w.store_all(stores)


def _write_shared(w: Writer, nest: Nest, group: Index, team: Team) -> None:
    item, count = w.member(team.results * team.members), extent(nest.axes)
    if team.along_terms:
        seat, member = unflatten(item, [team.results, team.members])
    else:
        member, seat = unflatten(item, [team.members, team.results])
    position = group * team.results + seat
    stores = moved(nest.stores, spread(clamped(w, position, count), nest.axes))
    for batch in reductions.batches(w, [store.value for store in stores]):
        totals = _add_share(w, batch, member, team.members)
        w.known.update(zip(batch, _join_as_tree(w, batch, totals, item, member, team), strict=True))
    with w.block(guard(w, (member, 1), (position, count))):
        w.store_all(stores)


def _add_share(w: Writer, batch: Sequence[Expr], member: Index, members: int) -> list[str]:
    """The members take turns through the terms. All make equally many whole turns, so that the loop unrolls."""
    terms, over = [reduction.args[0] for reduction in batch], batch[0].data[1]
    totals, scalars = [reductions.start(w, reduction, 1) for reduction in batch], [1] * len(batch)
    turns = extent(over) // members
    if not same(turns, 0):
        with reductions.terms_along(w, batch, totals, scalars, Var(turns), _TOGETHER) as turn:
            reductions.accumulate(w, batch, totals, x.substitute(terms, spread(turn * members + member, over)), scalars)
    if not divides(members, extent(over)):
        last = member + turns * members
        with w.block(guard(w, (last, extent(over)))):
            place = spread(w.let(extent(over), w.index(last)), over)
            reductions.accumulate(w, batch, totals, x.substitute(terms, place), scalars)
    return totals


def _join_as_tree(
    w: Writer, batch: Sequence[Expr], totals: Sequence[str], item: Index, member: Index, team: Team
) -> list[str]:
    size, apart = team.results * team.members, 1 if team.along_terms else team.results
    arrays = [w.pointer(w.local_array(f.register_dtype(reduction.dtype), size)) for reduction in batch]
    mine, leaders = w.index(item), w.index(item - member * apart)
    for array, total in zip(arrays, totals, strict=True):
        w.line(f"{array}[{mine}] = {total};")
    rank = w.index(member)
    with w.block(f"for (int span = {team.members // 2}; span > 0; span /= 2)"):
        w.line(BARRIER)
        for reduction, array in zip(batch, arrays, strict=True):
            both = reductions.combined(reduction, f"{array}[{mine}]", f"{array}[{mine} + span * {apart}]", 1)
            w.line(f"if ({rank} < span) {array}[{mine}] = {both};")
    w.line(BARRIER)
    return [w.declare(f.register_type(r.dtype), f"{array}[{leaders}]") for r, array in zip(batch, arrays, strict=True)]
