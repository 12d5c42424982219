"""Joins loop nests that walk the same elements, so that values pass between them in registers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.calls import Call, Statement, changed
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.index import Index, Var, joint
from tfl.devices.compiler.loops.nests import Nest, Store
from tfl.engine.program.open_sizes import (
    divides,
    same,
    typical,
)
from tfl.graphio.data.tensors.floats import is_float

MOST_BUFFERS = 48  # Drivers need allow only 1,024 bytes of arguments.
_MOST_OPERATIONS = 256
_SMALL = 2048
_SIBLING_REACH = 6  # How far back a nest looks for another that reads the same data.
_LATE_REACH = 16


def fuse(statements: Sequence[Statement], outputs: Collection[Region]) -> list[Statement]:
    fused: list[Statement | None] = []  # With a gap where a product has moved from.
    writer: dict[Region, int] = {}
    was_read: set[int] = set()
    for statement in _small_first(statements):
        makers = sorted({writer[region] for region in statement.reads if region in writer}, reverse=True)
        latest, position = max(makers, default=-1), len(fused)
        if isinstance(statement, Call) and not statement.function.nest.product:
            earliest = max(0, len(fused) - _LATE_REACH) if statement.stays_late else 0
            for candidate in dict.fromkeys(
                [latest, *range(len(fused) - 1, max(latest, len(fused) - _SIBLING_REACH), -1)]
            ):
                host = fused[candidate] if candidate >= earliest else None
                if isinstance(host, Call) and (joined := _joined_call(host, statement, candidate == latest)):
                    fused[position := candidate] = joined
                    break
            else:  # A product that nothing else has needed yet can wait for the nest's other operands.
                for candidate in (maker for maker in makers[1:] if maker not in was_read):
                    host = fused[candidate]
                    if (
                        isinstance(host, Call)
                        and host.function.nest.product
                        and (joined := _joined_call(host, statement, True))
                    ):
                        fused[candidate], statement = None, joined
                        break
        if position == len(fused):
            fused.append(statement)
        was_read.update(maker for maker in makers if maker != position)
        writer |= dict.fromkeys(statement.writes, position)
    return _without_dead_stores(list(filter(None, fused)), outputs)


def _moved_up(
    statements: Sequence[Statement], may_move: Callable[[Call], bool]
) -> tuple[list[Statement], list[Statement]]:
    """The nests that may move and need nothing from those that stay, and the statements that stay."""
    late: set[Region] = set()
    first: list[Statement] = []
    rest: list[Statement] = []
    for statement in statements:
        if (
            isinstance(statement, Call)
            and not statement.function.nest.product
            and late.isdisjoint(statement.reads)
            and may_move(statement)
        ):
            first.append(statement)
        else:
            rest.append(statement)
            late.update(statement.writes)
    return first, rest


def _small_first(statements: Sequence[Statement]) -> list[Statement]:
    """Moves up what is small and needs only inputs, such as a learning rate, so that it holds back no fusion."""
    first, rest = _moved_up(statements, lambda call: typical(call.function.extent) <= _SMALL)
    return [*first, *rest]


def split_steady(
    statements: Sequence[Statement], steady: Collection[Region], outputs: Collection[Region]
) -> tuple[list[Statement], list[Statement]]:
    """The elementwise nests that need only constants and the `steady` inputs, and the other statements."""
    known = set(steady)
    varying = {
        region for statement in statements if not isinstance(statement, Call) for region in statement.writes
    }.union(outputs)

    def is_steady(call: Call) -> bool:
        if all(region in known or region.data is not None for region in call.reads) and varying.isdisjoint(call.writes):
            nest = call.function.nest
            known.update(call.writes if not (nest.sweep or _sums_floats(nest) or nest.has_open_sizes) else ())
        return known.issuperset(call.writes)

    return _moved_up(statements, is_steady)


def _without_dead_stores(statements: list[Statement], outputs: Collection[Region]) -> list[Statement]:
    live, kept = set(outputs), []
    for statement in reversed(statements):
        if isinstance(statement, Call) and not live.issuperset(statement.writes):
            statement = _with_stores(statement, tuple(region in live for region in statement.writes))
        if statement.writes:
            live.update(statement.reads)
            kept.append(statement)
    return kept[::-1]


def _with_stores(call: Call, stay: tuple[bool, ...]) -> Call:
    return changed(call, ("stores", stay), lambda nest: replace(nest, stores=list(compress(nest.stores, stay))))


def _sums_floats(nest: Nest) -> bool:
    return any(expr.op == "reduce" and is_float(expr.dtype) for expr in x.walk(nest.exprs))


def _reductions(nest: Nest) -> set[tuple[Var, ...]]:
    return {expr.data[1] for expr in x.walk(nest.exprs) if expr.op == "reduce"}


def _joined_call(host: Call, guest: Call, guest_uses_host: bool) -> Call | None:
    if not same(host.function.extent, guest.function.extent):
        return None
    regions = [*host.regions, *guest.regions]
    key = ("join", guest.function, guest_uses_host, *map(regions.index, guest.regions))
    joined = host.function.derived.call(
        key, regions, {}, lambda: _join(host.inlined(), guest.inlined(), guest_uses_host)
    )
    if joined:
        joined.nodes = host.nodes | guest.nodes
    return joined


def _join(host: Nest, guest: Nest, guest_uses_host: bool) -> Nest | None:
    if any(nest.has_own_order or _stores_squares(nest) for nest in (host, guest)):
        return None
    reductions = _reductions(guest)
    if (reductions and reductions != _reductions(host)) or len(
        {*host.reads, *host.writes, *guest.reads}
    ) >= MOST_BUFFERS:
        return None
    made = {store.region: store for store in host.stores}
    loads = x.loads_in(guest.exprs)
    if guest_uses_host:
        shared = next(load for load in loads if load.data in made)
        assert shared.index
        alignment = _align(host.axes, made[shared.data].index, guest.axes, shared.index)
    elif not host.product and (not guest.axes or not {load.data for load in loads}.isdisjoint(host.reads)):
        alignment = _align(host.axes, joint(host.axes), guest.axes, joint(guest.axes))
    else:
        return None
    if alignment is None:
        return None
    axes, values = alignment
    host, guest = host.substituted(axes, values), guest.substituted(axes, values)
    forwarded = {x.load(store.region, store.index): store.value for store in host.stores}
    exprs = x.transform(guest.exprs, forwarded.get, {})
    stores = [Store(store.region, store.index, expr) for store, expr in zip(guest.stores, exprs, strict=True)]
    joined = replace(host, stores=host.stores + stores)
    parts = x.walk(joined.exprs)
    if len(parts) > _MOST_OPERATIONS or any(part.op == "load" and part.data in made for part in parts):
        return None
    if any(map(_guards_reduction, parts)) or (
        axes and not all(store.index.is_contiguous(axes[-1]) for store in stores)
    ):
        return None
    return joined


def _stores_squares(nest: Nest) -> bool:
    """Whether it stores several elements of one tensor at each point."""
    return len(set(nest.writes)) < len(nest.writes)


def _guards_reduction(expr: Expr) -> bool:
    return expr.op == "branch" and any(part.op == "reduce" for part in x.walk(expr.args))


@dataclass
class _Unmatched:
    """The part of an axis that is still to be matched."""

    axis: Var
    stride: int
    size: int


def _align(host: list[Var], written: Index, guest: list[Var], read: Index) -> tuple[list[Var], dict[Var, Index]] | None:
    """Axes fine enough to serve both nests so that the two indices move together, and the old axes' values."""
    sides = [
        sorted(
            (_Unmatched(axis, index.stride(axis) or 0, axis.size) for axis in axes),
            key=lambda part: -typical(part.stride),
        )
        for index, axes in ((written, host), (read, guest))
    ]
    pieces: dict[Var, list[Var]] = {axis: [] for axis in (*host, *guest)}
    while sides[0] and sides[1]:
        a, b = sides[0][-1], sides[1][-1]
        piece = Var(a.size if divides(a.size, b.size) else b.size)
        if not same(a.stride, b.stride) or not divides(piece.size, a.size):
            return None
        for side, part in zip(sides, (a, b), strict=True):
            pieces[part.axis].insert(0, piece)
            part.stride, part.size = part.stride * piece.size, part.size // piece.size
            if same(part.size, 1):
                side.pop()
    return [piece for axis in host for piece in pieces[axis]], {axis: joint(parts) for axis, parts in pieces.items()}
