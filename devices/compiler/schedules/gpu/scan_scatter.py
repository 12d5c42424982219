"""Running sums and scatters. The order of their additions depends only on shapes, so every run gives the same bits."""

from __future__ import annotations

from collections.abc import Callable

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Index, Var, extent, spread, unflatten
from tfl.devices.compiler.loops.nests import Nest, Store, Sweep
from tfl.devices.compiler.schedules.gpu.groups import (
    BARRIER,
    VOTES_IN_WORD,
    WARP,
    Votes,
    chosen,
    clamped,
    guard,
    writer_for,
)
from tfl.devices.compiler.schedules.reduction_loops import widest
from tfl.devices.compiler.schedules.scan_scatter import columns_of, write_sweep
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import reduction_identity
from tfl.engine.program.open_sizes import typical

_SHORT = 64  # A sweep of fewer steps than this is left to one item for each column.
_EACH = 4  # Neighbouring terms that an item adds up by itself, between the barriers of a running sum.
_GROUPS_IN_UNIT = 8


def schedule_sweep(nest: Nest, target: Target) -> Kernel:
    assert nest.sweep
    w, sweep, count = writer_for([nest], target), nest.sweep, extent(columns_of(nest))
    steps = typical(sweep.along.size + (sweep.target.size if sweep.target and not sweep.is_sparse else 0))
    is_shared = steps >= _SHORT and typical(count) < target.units * target.group_size and target.group_size >= WARP
    if is_shared:
        groups, size = _scatter(w, nest, sweep, sweep.target) if sweep.target else _running_sums(w, nest, sweep.along)
    else:
        size = min(2 * WARP, target.group_size)
        groups = ceil_div(count, size)
        column = w.work_item(groups) * size + w.member(size)
        with w.block(guard(w, (column, count))):
            write_sweep(w, nest, w.let(count, w.index(column)))
    return w.finish("scatter" if sweep.target else "cumsum", groups, size)


def _running_sums(w: Writer, nest: Nest, along: Var) -> tuple[int, int]:
    """A work-group has one column, and goes along it a span at a time. Gives the number of groups and their size."""
    columns, size = columns_of(nest), max(WARP, widest(along.size // _EACH, w.target.group_size))
    (store,) = moved(nest.stores, spread(w.work_item(extent(columns)), columns))
    dtype, member = store.value.dtype, w.member(size)
    c_type, me, zero = f.register_type(dtype), w.index(member), w.value(x.scalar(0, dtype))
    sums, before = w.pointer(w.local_array(f.register_dtype(dtype), size)), w.declare(c_type, zero, "total")

    def added(a: str, b: str) -> str:
        return f.apply("add", x.make("add", dtype, [store.value] * 2), [a, b], 1)

    with w.loop(Var(ceil_div(along.size, size * _EACH))) as span:
        places = [(span * size + member) * _EACH + i for i in range(_EACH)]
        own: list[str] = []
        for place in places:
            (term,) = x.substitute([store.value], {along: clamped(w, place, along.size)})
            value = w.value(chosen(x.within(place, along.size), term, 0))
            own.append(w.declare(c_type, added(own[-1], value)) if own else value)
        w.line(f"{sums}[{me}] = {own[-1]};")
        with w.block(f"for (int reach = 1; reach < {size}; reach *= 2)"):  # Each round doubles what an entry covers.
            w.line(BARRIER)
            earlier = w.declare(c_type, f"{me} >= reach ? {sums}[{me} - reach] : {zero}")
            w.line(BARRIER)
            w.line(f"{sums}[{me}] = {added(earlier, f'{sums}[{me}]')};")
        w.line(BARRIER)
        offset = w.declare(c_type, added(before, w.declare(c_type, f"{me} ? {sums}[{me} - 1] : {zero}")))
        w.line(f"{before} = {added(before, f'{sums}[{size - 1}]')};")
        w.line(BARRIER)
        for place, total in zip(places, own, strict=True):
            with w.block(guard(w, (place, along.size))):
                w.store(store.region, store.index.substitute({along: place}), w.declare(c_type, added(offset, total)))
    return extent(columns), size


def _scatter(w: Writer, nest: Nest, sweep: Sweep, rows: Var) -> tuple[int, int]:
    """A work-group owns some columns of every n-th row. Its items look at an update each, and then all apply those
    that are the group's, in their order. Gives the number of groups and their size."""
    target, columns, along = w.target, columns_of(nest), sweep.along
    count = extent(columns)
    size = min(target.group_size, max(2 * WARP, widest(typical(count), target.group_size)))
    strips = ceil_div(count, size)
    wanted = ceil_div(_GROUPS_IN_UNIT * target.units, typical(strips))
    owners = min(wanted, typical(along.size if sweep.is_sparse else rows.size)) | 1  # Rows often go in even steps.
    owner, strip = unflatten(w.work_item(owners * strips), [owners, strips])
    member = w.member(size)
    votes, is_active = Votes(w, size), guard(w, (strip * size + member, count))
    (store,) = moved(nest.stores, spread(clamped(w, strip * size + member, count), columns))
    identity = x.scalar(reduction_identity(sweep.kind, store.value.dtype), store.value.dtype)

    def apply_to_own_rows(new_value: Callable[[Expr], Expr]) -> None:
        index = store.index.substitute({rows: sweep.row})
        update = Store(store.region, index, new_value(x.load(store.region, index)))
        with w.loop(Var(ceil_div(along.size, size))) as turn:
            which = turn * size + member
            row = sweep.row.substitute({along: clamped(w, which, along.size)})
            votes.cast(
                member, f"{w.index(which)} < {w.size(along.size)} && {w.index(row % owners)} == {w.index(owner)}"
            )
            with w.block(is_active), w.loop(votes.words) as word, w.block(f"if ({votes.word(word)})"):
                _apply_votes(w, votes, word, update, along, turn * size)

    if sweep.is_sparse:
        apply_to_own_rows(lambda old: identity)
    else:
        with w.block(is_active), w.loop(rows, w.index(owner), step=owners):
            w.store_all([Store(store.region, store.index, identity)])
    apply_to_own_rows(lambda old: x.make(sweep.kind, identity.dtype, (old, store.value)))
    return owners * strips, size


def _apply_votes(w: Writer, votes: Votes, word: Index, update: Store, along: Var, first: Index) -> None:
    with w.loop(Var(VOTES_IN_WORD)) as byte, w.block(f"if ({votes.of(voter := word * VOTES_IN_WORD + byte)})"):
        w.store_all(moved([update], {along: w.let(along.size, w.index(first + voter))}))
