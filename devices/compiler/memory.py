"""Decides which regions share memory: whole buffers on any device, or the bytes of an arena in this process."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.nests import Control, Touches
from tfl.devices.compiler.target import CACHE_LINE
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import (
    typical,
)
from tfl.engine.program.sizes import value_of as size_of

GAP_LINES = 5  # After each region, so that neighbours of a round size do not share cache sets.


@dataclass(eq=False)
class Slot:
    """A buffer that regions with separate lifetimes take turns in."""

    nbytes: int  # If the regions' sizes are open, what they typically need.
    first: Region
    open_bytes: dict[int, None] = field(default_factory=dict)

    def bytes_at(self, sizes: Mapping[str, int]) -> int:
        return max((size_of(nbytes, sizes) for nbytes in self.open_bytes), default=self.nbytes)


class Arena(NamedTuple):
    """The first `block_bytes` are a new block in each run, and end up holding the outputs that stay on the device.
    Until those are written it holds other regions, so that keeping the old variables whole costs no memory."""

    offsets: dict[Region, int]
    block_bytes: int
    nbytes: int


class _Event(NamedTuple):
    region: Region
    begins: bool


def spaced(nbytes: int) -> int:
    return (ceil_div(nbytes, CACHE_LINE) + GAP_LINES) * CACHE_LINE


def plan_memory(
    setup: Sequence[Touches], commands: Sequence[Touches], outputs: Collection[Region], kept: Sequence[Region] | None
) -> tuple[dict[Region, Slot], Arena]:
    """Places each region that is written, apart from the outputs. Given the outputs to be `kept`, it uses an arena.

    What `setup` writes has a slot for good, and a frame shares one only with its like, since its border must last.
    A region of open size has a slot too, since slots are quick to lay out again.
    """
    slots = {region: Slot(region.nbytes, region) for command in setup for region in command.writes}
    events = list(_events(commands, set(slots)))
    inner = [event for event in events if event.region not in outputs]
    if kept is None:
        return slots | _share_slots(inner), Arena({}, 0, 0)
    in_arena = {*kept, *(region for region, _ in inner if not region.frame and not region.is_open)}
    arena = _fill_arena([event for event in events if event.region in in_arena], kept)
    return slots | _share_slots([event for event in inner if event.region not in in_arena]), arena


def _events(commands: Sequence[Touches], placed: set[Region]) -> Iterator[_Event]:
    """When each region is first written, and when it has been used for the last time."""
    last_use = {region.buffer: command for command in commands for region in (*command.writes, *command.reads)}
    ending: dict[Touches, list[Region]] = defaultdict(list)
    for command in commands:
        for region in (region.buffer for region in command.writes):
            if region not in placed:
                placed.add(region)
                ending[last_use[region]].append(region)
                yield _Event(region, True)
        for body in command.bodies if isinstance(command, Control) else ():
            yield from _events(body, placed)
        yield from (_Event(region, False) for region in ending.pop(command, ()))


def _share_slots(events: Sequence[_Event]) -> dict[Region, Slot]:
    slots: dict[Region, Slot] = {}
    free: dict[Hashable, list[Slot]] = defaultdict(list)  # By frame, most recently freed last.
    for region, begins in events:
        spare, size = free[region.frame, region.is_open], typical(region.nbytes)
        if not begins:
            spare.append(slots[region])
        elif fitting := [slot for slot in reversed(spare[-64:]) if size / 2 <= slot.nbytes <= 8 * size]:
            # The closest fit wastes least, and of equal ones the last freed is likeliest to be in cache.
            slots[region] = slot = min(fitting, key=lambda slot: (slot.nbytes < size, abs(slot.nbytes - size)))
            spare.remove(slot)
            slot.nbytes = max(slot.nbytes, size)
        else:
            slots[region] = Slot(size, region)
        if region.is_open:
            slots[region].open_bytes[region.nbytes] = None
    return slots


def _fill_arena(events: Sequence[_Event], kept: Sequence[Region]) -> Arena:
    """Gives each region the first gap that fits. The outputs lie in the block with the last written first."""
    times = {event: time for time, event in enumerate(events)}
    outputs = sorted(kept, key=lambda region: -times.get(_Event(region, True), 0))
    earliness = [-times.get(_Event(region, True), 0) for region in outputs]
    starts = list(itertools.accumulate((spaced(region.nbytes) for region in outputs), initial=0))
    offsets, block_bytes = dict(zip(outputs, starts, strict=False)), starts[-1]
    gaps = [(0, block_bytes), (block_bytes, 2**62)]
    top, is_output = block_bytes, set(kept)
    for region, begins in (event for event in events if event.region not in is_output):
        size = spaced(region.nbytes)
        if begins:
            unwritten = starts[bisect.bisect_left(earliness, -times[_Event(region, False)])]
            i, (start, end) = next(
                (i, gap)
                for i, gap in enumerate(gaps)
                if gap[0] + size <= (gap[1] if gap[0] >= block_bytes else min(gap[1], unwritten))
            )
            gaps[i : i + 1] = [(start + size, end)] if start + size < end else []
            offsets[region], top = start, max(top, start + size)
        else:
            _give_back(gaps, offsets[region], offsets[region] + size, block_bytes)
    return Arena(offsets, block_bytes, top)


def _give_back(gaps: list[tuple[int, int]], start: int, end: int, seam: int) -> None:
    first = last = bisect.bisect(gaps, (start, end))
    if first and gaps[first - 1][1] == start != seam:
        first -= 1
        start = gaps[first][0]
    if gaps[last][0] == end != seam:
        end = gaps[last][1]
        last += 1
    gaps[first:last] = [(start, end)]
