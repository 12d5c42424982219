"""Gathers small nests into one launch. On a GPU each takes less time than launching it does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.fusion import MOST_BUFFERS
from tfl.devices.compiler.loops.index import extent
from tfl.devices.compiler.loops.nests import Nest, Statement
from tfl.devices.compiler.schedules.gpu.groups import WARP
from tfl.devices.compiler.schedules.reduction_loops import reductions_in
from tfl.engine.program.open_sizes import is_open

_SMALL = 2**16  # Elements, which a large GPU has in flight all at once.
_MOST_WAITING = 256  # Bounds the search, and the memory that waiting nests keep in use.


def batched(statements: Sequence[Statement]) -> Iterator[Statement | list[Nest]]:
    """Each small nest waits until something needs it. It is then run together with all others that are ready."""
    waiting: list[Nest] = []
    for statement in statements:
        is_small = _is_small(statement)
        while len(waiting) >= _MOST_WAITING or (not is_small and any(_must_follow(statement, n) for n in waiting)):
            yield from _take_ready(waiting)
        if is_small and isinstance(statement, Nest):
            waiting.append(statement)
        else:
            yield statement
    while waiting:
        yield from _take_ready(waiting)


def _is_small(statement: Statement) -> bool:
    if not isinstance(statement, Nest) or statement.product or statement.has_own_order:
        return False
    count, terms = extent(statement.axes), [extent(r.data[1]) for r in reductions_in(statement.exprs)]
    return not any(map(is_open, [count, *terms])) and count <= _SMALL and max(terms, default=0) < WARP


def _buffers(regions: Sequence[Region]) -> set[Region]:
    return {region.buffer for region in regions}


def _must_follow(later: Statement, earlier: Statement) -> bool:
    touched, written = _buffers([*later.reads, *later.writes]), _buffers(later.writes)
    return not touched.isdisjoint(_buffers(earlier.writes)) or not written.isdisjoint(_buffers(earlier.reads))


def _take_ready(waiting: list[Nest]) -> Iterator[Nest | list[Nest]]:
    ready = [nest for i, nest in enumerate(waiting) if not any(_must_follow(nest, other) for other in waiting[:i])]
    waiting[:] = [nest for nest in waiting if nest not in ready]
    batches: list[list[Nest]] = [[]]
    for nest in ready:
        if len({region for n in (*batches[-1], nest) for region in (*n.reads, *n.writes)}) > MOST_BUFFERS:
            batches.append([])
        batches[-1].append(nest)
    yield from (batch if len(batch) > 1 else batch[0] for batch in batches if batch)
