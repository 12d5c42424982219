"""Decides which regions share a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from tfl.devices.opencl.expr import Region
from tfl.devices.opencl.nests import Control, Touches


@dataclass(eq=False)
class Slot:
    """A buffer that regions with separate lifetimes take turns in."""

    nbytes: int
    first: Region


def plan_memory(setup: Sequence[Touches], steps: Sequence[Touches], external: Collection[Region]) -> dict[Region, Slot]:
    """A slot for each region that is written, apart from the `external` ones. What `setup` writes is kept for good."""
    planner = _Planner(set(external))
    planner.slots = {region: Slot(region.nbytes, region) for step in setup for region in step.writes}
    planner.plan(steps)
    return planner.slots


class _Planner:
    def __init__(self, external: set[Region]) -> None:
        self.external = external
        self.slots: dict[Region, Slot] = {}
        self.free: dict[Hashable, list[Slot]] = defaultdict(list)  # By frame, most recently freed last.

    def plan(self, steps: Sequence[Touches]) -> None:
        last_use = {region.buffer: step for step in steps for region in (*step.writes, *step.reads)}
        ending: dict[Touches, list[Region]] = defaultdict(list)
        for step in steps:
            for region in step.writes:
                if region.buffer not in self.slots and region.buffer not in self.external:
                    self.slots[region.buffer] = self._take(region.buffer)
                    ending[last_use[region.buffer]].append(region.buffer)
            for body in step.bodies if isinstance(step, Control) else ():
                self.plan(body)
            for region in ending.pop(step, ()):
                self.free[region.frame].append(self.slots[region])

    def _take(self, region: Region) -> Slot:
        # The closest fit wastes least, and of equal ones the last freed is likeliest to be in cache.
        fitting = [
            slot
            for slot in reversed(self.free[region.frame][-64:])
            if region.nbytes / 2 <= slot.nbytes <= 8 * region.nbytes
        ]
        if not fitting:
            return Slot(region.nbytes, region)
        slot = min(fitting, key=lambda slot: (slot.nbytes < region.nbytes, abs(slot.nbytes - region.nbytes)))
        self.free[region.frame].remove(slot)
        slot.nbytes = max(slot.nbytes, region.nbytes)
        return slot
