"""Saves memory by running kernels again, instead of keeping their results from the forward pass to the backward.

It works on scheduled kernels, which it only points at other regions. So nothing more is compiled, and no bit changes.
A step that would not fit is cut into stretches, and keeps only what passes between them (Chen and others, 2016).
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.target import Command, Kernel
from tfl.engine.program.open_sizes import current_assumptions, is_open, typical
from tfl.engine.program.sizes import value_of

_STRETCHES = (2, 4, 8, 16, 32, 64)  # The numbers of them that are tried.
# How many times as large as its operands a result may be, to be made again although the step fits. One that is larger
# still, such as a random mask, comes from arithmetic and not from them.
_EXPANSION = (1.25, 8)
_LEAST_EXPANDED = 2**18  # Bytes of such a result.


class _Redo(NamedTuple):
    before: int  # The first command that reads the second results.
    kernels: list[int]


class _Lives:
    """When the regions that the commands write are made and used. Times are positions among the commands."""

    def __init__(self, commands: Sequence[Command], outputs: Collection[Region], inputs: Collection[Region]) -> None:
        self.commands, self.outputs, self.inputs = commands, outputs, inputs
        self.writers: dict[Region, list[int]] = defaultdict(list)
        self.uses: dict[Region, list[int]] = defaultdict(list)
        for time, command in enumerate(commands):
            for region in command.reads:
                self.uses[region.buffer].append(time)
            for region in command.writes:
                self.writers[region.buffer].append(time)
        self.spans = {
            region: (times[0], len(commands) if region in outputs else max([*times, *self.uses[region]]))
            for region, times in self.writers.items()
            if region not in inputs
        }
        in_use = self.bytes_over_time(self.spans)
        self.peak_bytes = max(in_use)
        self.peak = in_use.index(self.peak_bytes)

    def bytes_over_time(self, spans: Mapping[Region, tuple[int, int]]) -> list[int]:
        changes = [0] * (len(self.commands) + 2)
        for region, (first, last) in spans.items():
            changes[first] += (nbytes := _at_hand(region.nbytes))
            changes[last + 1] -= nbytes
        return list(itertools.accumulate(changes))

    def fits(self, room: int) -> bool:
        """With open sizes, the answer becomes a condition of the step, so that larger feeds get another."""
        sizes = Counter(region.nbytes for region, (first, last) in self.spans.items() if first <= self.peak <= last)
        return bool(sum(nbytes * count for nbytes, count in sizes.items()) <= room)

    def last_early_use(self, region: Region) -> int:
        earlier = bisect.bisect(self.uses[region], self.peak)
        return self.uses[region][earlier - 1] if earlier else self.spans[region][0]

    def can_redo(self, region: Region) -> bool:
        if region not in self.spans or region in self.outputs or len(self.writers[region]) > 1:
            return False
        maker = self.commands[self.spans[region][0]]
        return isinstance(maker, Kernel) and all(other.buffer not in self.inputs for other in maker.writes)

    @functools.cached_property
    def waiting(self) -> list[Region]:
        """The results that lie unused through the peak and could be made again, in the order of their making."""
        across = (region for region, (first, last) in self.spans.items() if first < self.peak < last)
        return [region for region in across if self.can_redo(region) and self.last_early_use(region) < self.peak]

    def redo(self, dropped: Collection[Region], kernels: Collection[int]) -> list[_Redo]:
        """As late as can be: when a result is needed, or a variable that the kernels read is about to be updated."""
        needs = [self.uses[region][bisect.bisect(self.uses[region], self.peak)] for region in dropped]
        reads = ((i, region.buffer) for i in kernels for region in self.commands[i].reads)
        updates = [time for i, region in reads for time in self.writers.get(region, ()) if time > i]
        before = min([*needs, *updates], default=0)
        return [_Redo(before, sorted(kernels))] if before > self.peak else []


def _at_hand(nbytes: int) -> int:
    assumptions = current_assumptions() if is_open(nbytes) else None
    return value_of(nbytes, assumptions.values) if assumptions else nbytes


def with_recomputation(
    commands: list[Command],
    commit: list[Command],
    outputs: Collection[Region],
    inputs: Collection[Region],
    room: int | None,
) -> tuple[list[Command], list[Command]]:
    """`room` is how many bytes the results may take together, if there is a limit."""

    def after(redos: Sequence[_Redo]) -> _Lives:
        return _Lives(_redone(lives.commands, redos), outputs, inputs)

    lives = _Lives([*commands, *commit], outputs, inputs)
    if redos := _expansions(lives):
        lives = after(redos)
    if room is not None and not lives.fits(room):
        redos = min((_in_stretches(lives, count) for count in _STRETCHES), key=lambda some: after(some).peak_bytes)
        if not current_assumptions():  # With open sizes, one step that redoes all serves every larger feed.
            enough = bisect.bisect(range(len(redos)), False, key=lambda count: after(redos[:count]).fits(room))
            redos = redos[:enough]
        lives = min(lives, after(redos), key=lambda some: some.peak_bytes)
    updates = (times[0] for region, times in lives.writers.items() if region in inputs)
    cut = min(updates, default=len(lives.commands))
    return list(lives.commands[:cut]), list(lives.commands[cut:])


def _expansions(lives: _Lives) -> list[_Redo]:
    """For results that only spread their operands out, as Winograd's transformed images do. Making one again takes
    no longer than writing it to memory and fetching it back."""
    redos = []
    for region in lives.waiting:
        kernel = lives.commands[time := lives.spans[region][0]]
        nbytes, operands = typical(region.nbytes), sum(typical(other.nbytes) for other in kernel.reads)
        expands = max(_LEAST_EXPANDED, _EXPANSION[0] * operands) <= nbytes <= _EXPANSION[1] * operands
        if expands and kernel.kind == "map" and len(kernel.writes) == 1:
            redos += lives.redo([region], [time])
    return redos


def _in_stretches(lives: _Lives, count: int) -> list[_Redo]:
    """The earliest comes first."""
    waiting = set(lives.waiting)
    redos = []
    for start, end in itertools.pairwise(_cuts(lives, count)):
        made = (region for command in lives.commands[start:end] for region in command.writes)
        inner = {region for region in made if lives.can_redo(region) and lives.last_early_use(region) < end}
        dropped = [region for region in inner if region in waiting]
        kernels, pending = set[int](), list(dropped)
        while pending:
            if (time := lives.spans[pending.pop()][0]) not in kernels:
                kernels.add(time)
                pending += inner.intersection(lives.commands[time].reads)
        redos += lives.redo(dropped, kernels)
    return redos


def _cuts(lives: _Lives, count: int) -> list[int]:
    """Up to the peak, about evenly spaced in the bytes that wait. Each is where little passes, as between layers."""
    held = lives.bytes_over_time({region: (lives.spans[region][0] + 1, lives.peak) for region in lives.waiting})
    early = {region: first for region, (first, _) in lives.spans.items() if first < lives.peak}
    passing = lives.bytes_over_time({r: (first + 1, lives.last_early_use(r)) for r, first in early.items()})
    share, cuts = held[lives.peak] / count, [0]
    while share:
        low, high = (bisect.bisect(held, held[cuts[-1]] + part * share, hi=lives.peak) for part in (0.5, 1.5))
        if low >= lives.peak:
            break
        cuts.append(min(range(low, high + 1), key=passing.__getitem__))
    return cuts


def _redone(commands: Sequence[Command], redos: Sequence[_Redo]) -> list[Command]:
    due: dict[int, list[int]] = defaultdict(list)
    for redo in redos:
        due[redo.before] += redo.kernels
    rewrites = Counter(region.buffer for command in commands for region in command.writes)
    renamed: dict[Region, Region] = {}
    result = []
    for time, command in enumerate(commands):
        for kernel in (commands[i] for i in sorted(set(due.get(time, ())))):
            second = {region: replace(region) for region in kernel.writes}
            result.append(_pointed_at(kernel, renamed | second))
            # A loop's state is written again where it lies, so that stays the one to use.
            renamed |= {region: new for region, new in second.items() if rewrites[region] == 1}
        result.append(_pointed_at(command, renamed))
    return result


def _pointed_at(command: Command, renamed: Mapping[Region, Region]) -> Command:
    def moved(regions: Sequence[Region]) -> list[Region]:
        return [renamed.get(region, region) for region in regions]

    if isinstance(command, Control):
        bodies = [[_pointed_at(inner, renamed) for inner in body] for body in command.bodies]
        return replace(command, bodies=bodies, flag=command.flag and renamed.get(command.flag, command.flag))
    if renamed.keys().isdisjoint(command.regions):
        return command
    return replace(command, regions=moved(command.regions), writes=moved(command.writes))
