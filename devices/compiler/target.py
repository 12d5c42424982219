"""What schedules need to know about a device, and what they give back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Var
from tfl.devices.compiler.loops.nests import Control
from tfl.engine.program.dtypes import DType

CACHE_LINE = 64


class Target(NamedTuple):
    is_gpu: bool
    units: int  # Cores, or a GPU's compute units.
    vector_bytes: int
    registers: int  # Vector registers.
    local_bytes: int
    group_size: int  # The work-group that the GPU schedule uses: a power of two.
    has_double: bool
    language: Literal["opencl", "c"] = "opencl"
    cache_bytes: int = 2**19  # Of a core's second cache. OpenCL does not report it, and few processors have less.
    has_barriers_in_branches: bool = True  # OpenCL allows them if a whole group goes one way. PoCL miscompiles them.
    precision: str = "float32"  # What products may round their operands to, where that makes them quicker.

    @property
    def runs_in_process(self) -> bool:
        """Whether kernels run on this process's threads and see its memory, so that starting one costs little."""
        return self.language == "c"

    @property
    def splits_vectors(self) -> bool:
        """Whether a vector wider than a register runs well as several. gcc goes through memory instead."""
        return self.language == "opencl"

    def lanes(self, dtype: DType) -> int:
        return 1 if self.is_gpu else max(1, min(16, self.vector_bytes // max(dtype.itemsize, 4)))


@dataclass(eq=False)
class Kernel:
    """`source` is a function that does one of `groups` pieces of work. It is called KERNEL, so that equal kernels
    have equal text."""

    kind: str
    source: str
    regions: list[Region]  # Its arguments, which the counters follow.
    writes: list[Region]
    counters: list[Var | str]  # Of the loops around it, and the names of the open dimensions that it needs.
    groups: int
    group_size: int
    scratch_bytes: int
    nodes: tuple[str, ...]
    flops: int
    schedule: str = ""  # For people who read a profile.
    tuning_key: str | None = None  # Set if there are other schedules to try.
    waits: bool = True  # For all the kernels before it to end.

    @property
    def reads(self) -> list[Region]:
        return [region for region in self.regions if region not in self.writes]


Command = Kernel | Control[Kernel]
Choose = Callable[[str], int]  # Which of a nest's schedules to use, by its key. 0 is the rules' own choice.
