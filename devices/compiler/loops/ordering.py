"""Orders statements or kernels by what they need."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

Needs = Sequence[Collection[int]]  # For each, the positions of those that must run before it.


def depth_first(roots: Sequence[int], needs: Needs) -> Iterator[int]:
    """The roots in their order, each after whatever it needs that has not yet come."""
    done: set[int] = set()
    pending = list(reversed(roots))
    while pending:
        if pending[-1] in done:
            pending.pop()
        elif missing := [other for other in needs[pending[-1]] if other not in done]:
            pending += sorted(missing, reverse=True)
        else:
            done.add(pending[-1])
            yield pending.pop()
