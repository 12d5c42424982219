"""Cuts a dataflow graph, whose items each have a lane, into segments that a device can run without a pause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tfl.engine.program import cost
from tfl.engine.program.ir import Instr, bodies
from tfl.engine.program.open_sizes import typical

_WORTH_A_SEGMENT = 1e-4  # Seconds of work that repay handing over between devices.


class Item(NamedTuple):
    needs: Collection[int]  # Earlier items.
    work: float  # Rough seconds.
    is_view: bool = False


def rough_seconds(instr: Instr) -> float:
    """On any device. Only the order of magnitude matters."""
    is_product = typical(cost.contraction_flops(instr)) or bodies(instr)
    return typical(cost.instr_flops(instr)) * (2e-11 if is_product else 5e-10)


def cut(items: Sequence[Item], lanes: Sequence[Hashable], side_by_side: bool) -> list[list[int]]:
    """The items of each segment, with the segments in an order in which they can run.

    Items of one lane share a segment if equally many crossings lie behind them. For running `side_by_side`, work that
    no other lane waits for yet is set apart from work that one does.
    """
    users: list[list[int]] = [[] for _ in items]
    behind, work_behind = [0] * len(items), [item.work for item in items]
    for i, item in enumerate(items):
        for need in item.needs:
            users[need].append(i)
            behind[i] = max(behind[i], behind[need] + (lanes[need] != lanes[i]))
            if lanes[need] == lanes[i]:
                work_behind[i] = max(work_behind[i], work_behind[need] + item.work)
    ahead = [0] * len(items)
    stages: dict[tuple[int, Hashable], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for i in reversed(range(len(items))):
        is_slight = items[i].is_view or work_behind[i] < _WORTH_A_SEGMENT
        if is_slight and users[i] and all(lanes[user] == lanes[i] for user in users[i]):
            behind[i] = min(behind[user] for user in users[i])  # It joins its first user, and can be fused there.
        ahead[i] = max((ahead[user] + (lanes[user] != lanes[i]) for user in users[i]), default=0)
        stages[behind[i], lanes[i]][ahead[i] if side_by_side else 0].append(i)
    segments: list[tuple[int, int, list[int]]] = []
    for (level, _), parts in stages.items():
        for position, urgency in enumerate(sorted(parts, reverse=True)):
            if position == 0 or sum(items[i].work for i in parts[urgency]) >= _WORTH_A_SEGMENT:
                segments.append((level, -urgency, []))
            segments[-1][2].extend(parts[urgency])
    return [sorted(members) for _, _, members in sorted(segments)]
