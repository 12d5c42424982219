"""What schedules need to know about a device, and what they give back."""

from __future__ import annotations

from typing import NamedTuple

from tfl.devices.opencl.expr import Region
from tfl.devices.opencl.index import Var
from tfl.engine.program.dtypes import DType


class Target(NamedTuple):
    is_gpu: bool
    units: int  # Cores, or a GPU's compute units.
    vector_bytes: int
    registers: int  # Vector registers.
    local_bytes: int
    group_size: int  # The work-group that the GPU schedule uses: a power of two.
    has_double: bool

    def lanes(self, dtype: DType) -> int:
        return 1 if self.is_gpu else max(1, min(16, self.vector_bytes // max(dtype.itemsize, 4)))


class Kernel(NamedTuple):
    """One launch. `source` calls itself KERNEL, so that equal kernels have equal text."""

    kind: str
    source: str
    regions: list[Region]
    counters: list[Var]  # Of the loops around it, passed after the buffers.
    groups: int
    group_size: int
    nodes: tuple[str, ...]
    flops: int
