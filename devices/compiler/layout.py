"""Where kernels that run in this process find their memory, and which of them must wait for those before.

Every address, loop counter and open dimension that a kernel takes is one entry of an array, the words.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Var
from tfl.devices.compiler.loops.nests import Control, all_statements
from tfl.devices.compiler.memory import Arena, Slot, spaced
from tfl.devices.compiler.target import Command, Kernel
from tfl.engine.program.dims import ceil_div

_MOST_COMPARED = 256  # Spans that kernels without a wait between them may read, since each is compared with each.
_PAGE = 4096


class Layout(NamedTuple):
    word_of: dict[
        Region | Var | str, int
    ]  # A loop has two words: its counter, and after it the count of its iterations.
    word_count: int
    in_block: list[int]  # The first words are these offsets into the block, which is new in each run.
    fixed: dict[Region, int]  # Offsets into one allocation, which is large enough to get huge pages.
    fixed_bytes: int
    prepared: list[Region]  # Only the set-up writes these. They come first in `fixed`, so that they can be left out.
    prepared_bytes: int
    arena_start: int  # From here to the end of `fixed`, nothing lasts from one run to the next.
    open_slots: dict[Slot, list[int]]  # With the words of their regions. They are laid out for each size.
    scratch_bytes: int  # For each thread.


class _Span(NamedTuple):
    """Bytes that a kernel touches: in the arena, or in a memory of their own."""

    memory: object
    start: int
    end: int


def lay_out(
    setup: Sequence[Command],
    commands: Sequence[Command],
    given: Sequence[Region],
    constants: Collection[Region],
    slots: Mapping[Region, Slot],
    arena: Arena,
) -> Layout:
    """The words of the regions that are `given` for each run follow those of the block."""
    in_block = {region: offset for region, offset in arena.offsets.items() if offset < arena.block_bytes}
    changed = {region.buffer for command in all_statements([commands]) for region in command.writes}
    early = dict.fromkeys(region for command in setup for region in command.writes)
    prepared = [region for region in early if region.buffer not in changed and not region.is_open]
    commands = [*setup, *commands]
    homes: dict[Region, Slot | Region] = {region: slots[region] for region in prepared}
    homes |= {region: slot for region, slot in slots.items() if not region.is_open}
    homes |= {region: region for region in constants}
    distinct = dict.fromkeys(homes.values())
    *starts, end = itertools.accumulate((spaced(home.nbytes) for home in distinct), initial=0)
    start_of = dict(zip(distinct, starts, strict=True))
    fixed = {region: start_of[home] for region, home in homes.items()}
    fixed |= {region: end + at - arena.block_bytes for region, at in arena.offsets.items() if region not in in_block}

    moving = [region for region in slots if region.is_open]
    dimensions = [
        c for k in all_statements([commands]) if isinstance(k, Kernel) for c in k.counters if isinstance(c, str)
    ]
    named: list[Region | Var | str] = [*in_block, *given, *fixed, *moving, *dict.fromkeys(dimensions)]
    word_of = {thing: i for i, thing in enumerate(named)}
    open_slots: dict[Slot, list[int]] = {}
    for region in moving:
        open_slots.setdefault(slots[region], []).append(word_of[region])
    count, scratch_bytes = len(word_of), 0
    for command in all_statements([commands]):
        if isinstance(command, Control):
            word_of[command.counter], count = count, count + 2
        else:
            scratch_bytes = max(scratch_bytes, ceil_div(command.scratch_bytes, _PAGE) * _PAGE)
    return Layout(
        word_of,
        count,
        list(in_block.values()),
        fixed,
        end + arena.nbytes - arena.block_bytes,
        prepared,
        sum(spaced(region.nbytes) for region in prepared),
        end,
        open_slots,
        scratch_bytes,
    )


def mark_waits(commands: Sequence[Command], slots: Mapping[Region, Slot], arena: Arena) -> None:
    """Clears `waits` on each kernel that may run beside the ones just before it."""

    def span(region: Region) -> _Span:
        offset = arena.offsets.get(region.buffer)
        if offset is None:
            return _Span(slots.get(region.buffer, region.buffer), 0, 1)
        return _Span(None, offset, offset + region.buffer.nbytes)

    read: list[_Span] = []
    written: list[_Span] = []
    for command in commands:
        if isinstance(command, Control):
            for body in command.bodies:
                mark_waits(body, slots, arena)
            read, written = [], []
            continue
        assert isinstance(command, Kernel)
        reads, writes = list(map(span, command.reads)), list(map(span, command.writes))
        conflicts = _overlap(written, reads + writes) or _overlap(read, writes)
        command.waits = not written or conflicts or len(read) > _MOST_COMPARED
        read, written = (reads, writes) if command.waits else (read + reads, written + writes)


def _overlap(some: Sequence[_Span], others: Sequence[_Span]) -> bool:
    return any(a.memory is b.memory and a.start < b.end and b.start < a.end for a in some for b in others)
