"""The memory of a compiled step whose kernels run in this process."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.cpu.host_memory import Blocks, HostArray, address_of, aligned_bytes
from tfl.engine.runtime.device import Stored, to_host

_WORTH_ALIGNING = 4096  # Elements of a result.


class HostStep(CompiledStep):
    def __init__(self, compiled: Compiled, device: str) -> None:
        super().__init__(compiled, device)
        assert compiled.layout
        self.layout = layout = compiled.layout
        self.kept = [output for output in compiled.outputs if output.stays]
        self.fetched = [output for output in compiled.outputs if not output.stays]
        self.words = np.zeros(layout.word_count, np.int64)
        self.block_offsets, self.blocks = np.array(layout.in_block, np.int64), Blocks(compiled.arena.block_bytes)
        self.scratch = aligned_bytes(compiled.target.units * layout.scratch_bytes)
        self.in_use: list[object] = []  # What the kernels of this run point into.
        self.memory = aligned_bytes(layout.fixed_bytes)
        start = address_of(self.memory)
        for region, offset in layout.fixed.items():
            self.words[layout.word_of[region]] = start + offset
            if region.frame or region.data is not None:
                values = self.memory[offset:][: region.nbytes].view(region.dtype)
                values[:] = region.fill if region.data is None else region.data.reshape(-1)

    def bind(self, inputs: Sequence[Stored], results: list[Any]) -> None:
        addresses, count = [], len(self.block_offsets)
        self.in_use = in_use = []
        for position, _ in self.compiled.inputs:
            value = inputs[position]
            if type(value) is HostArray:
                addresses.append(value.address)
            else:
                array = to_host(value)
                in_use.append(array := array if array.flags.c_contiguous and array.flags.aligned else array.copy())
                addresses.append(address_of(array))
        for position, shape, region, _ in self.fetched:
            results[position] = array = (
                aligned_bytes(region.nbytes).view(region.dtype).reshape(shape)
                if region.size > _WORTH_ALIGNING
                else np.empty(shape, region.dtype)
            )
            addresses.append(address_of(array))
        self.words[count : count + len(addresses)] = addresses
        if count:
            block, offsets = self.blocks.take(), self.compiled.arena.offsets
            self.words[:count] = self.block_offsets + block.address
            for position, shape, region, _ in self.kept:
                results[position] = HostArray(region.dtype, shape, block, offsets[region])

    def finish(self, results: list[Any]) -> None:
        self.in_use = []

    def read_flag(self, region: Region, offset: int) -> bool:
        return bool(ctypes.c_uint8.from_address(int(self.words[self.layout.word_of[region]]) + offset).value)

    def show_counters(self) -> None:
        """Lets kernels see the counters of the loops that Python drives."""
        for counter, value in self.counters.items():
            self.words[self.layout.word_of[counter]] = value
