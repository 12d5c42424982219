"""A compiled step: kernels and a plan of memory. It is plain data, so that it can be cached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tfl.devices.opencl.expr import Region
from tfl.devices.opencl.memory import Arena, Slot
from tfl.devices.opencl.target import Kernel, Task
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array


class Output(NamedTuple):
    position: int
    shape: Shape
    region: Region
    stays: bool


@dataclass
class Compiled:
    source: str  # The distinct kernels as one program, since each program has a fixed cost.
    names: dict[str, str]  # Of the kernels, by their source.
    kernels: list[Kernel]
    setup: list[Task]  # To be run again only when a steady input changes.
    tasks: list[Task]
    launches: int
    inputs: list[tuple[int, Region]]
    steady_inputs: list[int]
    constants: list[Region]
    outputs: list[Output]
    constant_outputs: list[Array | None]  # These, such as the status of a step without checks, need no kernel.
    slots: dict[Region, Slot]
    arena: Arena  # For the regions that have no slot.
    peak_bytes: int
