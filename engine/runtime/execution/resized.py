"""Runs a program with open sizes on a device that needs numbers. It is not traced again for that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfl.engine.program.ir import Program
from tfl.engine.program.open_programs import at_sizes
from tfl.engine.runtime.device import Device, Executable, Lifetimes, Stored, Timing

_MOST_KEPT = 4  # Enough for a job that alternates between a few shapes.


class Resized(Executable):
    def __init__(self, device: Device, program: Program, lifetimes: Lifetimes) -> None:
        self.device, self.program, self.lifetimes = device, program, lifetimes
        self.kernels, self.peak_bytes = len(program.instrs), 0  # Until there are sizes.
        self.compiled: dict[tuple[int, ...], Executable] = {}

    def resize(self, sizes: Mapping[str, int]) -> None:
        key = tuple(sizes.values())
        if key not in self.compiled:
            self.compiled[key] = self.device.compile(at_sizes(self.program, sizes), self.lifetimes)
        self.current = self.compiled[key]
        if len(self.compiled) > _MOST_KEPT:
            del self.compiled[next(iter(self.compiled))]
        self.kernels, self.peak_bytes = self.current.kernels, self.current.peak_bytes

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        return self.current.run(inputs, timings)
