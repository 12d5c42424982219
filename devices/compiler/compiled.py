"""A compiled step: kernels and a plan of memory. It is plain data, so that it can be cached."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tfl.devices.compiler.emit.dialects import dialect_of
from tfl.devices.compiler.emit.library import prelude
from tfl.devices.compiler.layout import Layout
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.memory import Arena, Slot
from tfl.devices.compiler.target import Command, Kernel, Target
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array
from tfl.engine.program.sizes import value_of
from tfl.engine.runtime.device import Footprint


class Output(NamedTuple):
    position: int
    shape: Shape
    region: Region
    stays: bool


@dataclass
class Compiled:
    target: Target
    names: dict[str, str]  # Of the kernels, by their source.
    kernels: list[Kernel]
    setup: list[Command]  # To be run again only when a steady input changes.
    commands: list[Command]
    commit: list[Command]  # The rest of the step, if that writes over some of its inputs.
    launches: int
    inputs: list[tuple[int, Region]]
    unchanging: frozenset[int]  # The inputs that are steady.
    steady_inputs: list[int]  # Those of them that the set-up reads.
    constants: list[Region]
    outputs: list[Output]
    overwrites: dict[int, int]  # The further outputs that take the memory of an input, and that input, by position.
    constant_outputs: list[Array | None]  # These, such as the status of a step without checks, need no kernel.
    slots: dict[Region, Slot]
    arena: Arena  # For the regions that have no slot.
    layout: Layout | None  # If kernels run in this process.
    peak_bytes: int

    @property
    def distinct_kernels(self) -> list[Kernel]:
        """In the order of `names`."""
        return list({kernel.source: kernel for kernel in self.kernels}.values())

    def footprint(self, sizes: Mapping[str, int]) -> Footprint:
        """Without `sizes`, it leaves out what is of open size."""
        given = [*(region for _, region in self.inputs), *(output.region for output in self.outputs), *self.constants]
        apart = [region for region in dict.fromkeys(given) if region not in self.arena.offsets]
        buffers = [value_of(region.nbytes, sizes) for region in apart if sizes or not region.is_open]
        buffers += [slot.bytes_at(sizes) for slot in set(self.slots.values()) if sizes or not slot.first.is_open]
        in_arena = [region.nbytes for region in self.arena.offsets]
        return Footprint(self.arena.nbytes + sum(buffers), max([*buffers, *in_arena], default=0))

    def source(self) -> str:
        """The distinct kernels as one text."""
        kernels = "\n".join(source.replace("KERNEL", name) for source, name in self.names.items())
        return prelude([kernels], dialect_of(self.target)) + kernels + "\n"
