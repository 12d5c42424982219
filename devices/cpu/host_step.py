"""The memory of a compiled step whose kernels run in this process."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Var
from tfl.devices.compiler.loops.nests import read_by
from tfl.devices.compiler.memory import spaced
from tfl.devices.cpu.host_memory import Blocks, HostArray, MisalignedArray, address_of, aligned_bytes
from tfl.devices.cpu.prepared_weights import (
    allocate_prepared,
    find_prepared,
    kernels_needed,
    recipes_of,
    share_prepared,
)
from tfl.devices.cpu.workspaces import LEAST_SHARED_BYTES, Workspaces, shared_workspaces
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.device import Stored, to_host

_WORTH_ALIGNING = 4096  # Elements of a result.


class _Borrowed(NamedTuple):
    """What lies in a workspace, which a step borrows for each run."""

    offsets: dict[int, int]  # By word.
    nbytes: int


def _address(value: Stored, in_use: list[object]) -> int:
    if isinstance(value, HostArray):
        return value.address
    array = to_host(value)
    in_use.append(array := array if array.flags.c_contiguous and array.flags.aligned else array.copy())
    return address_of(array)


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
        # The addresses of weights that are the same objects as in the last run need not be looked up again.
        steady = {position: region for position, region in compiled.inputs if position in compiled.unchanging}
        changing = {position: region for position, region in compiled.inputs if position not in steady}
        self.steady_positions, self.changing_positions = list(steady), list(changing)
        self.steady_values: list[Stored | None] = [None] * len(steady)
        read = set(read_by([*compiled.commands, *compiled.commit]))
        self.are_for_setup = [region not in read for region in steady.values()]
        self.steady_words, self.changing_words = (
            np.array([layout.word_of[region] for region in regions], np.intp)
            for regions in (steady.values(), [*changing.values(), *(output.region for output in self.fetched)])
        )
        self.prepared: dict[Region, Array] = {}
        self.setup_parts = [[command] for command in compiled.setup]
        is_large = layout.fixed_bytes - layout.arena_start >= LEAST_SHARED_BYTES
        first, end = layout.prepared_bytes, layout.arena_start if is_large else layout.fixed_bytes
        self.memory = aligned_bytes(end - first)
        start = address_of(self.memory)
        arena = {layout.word_of[region]: at - end for region, at in layout.fixed.items() if is_large and at >= end}
        self.borrowed_arena = _Borrowed(arena, layout.fixed_bytes - end)
        self.workspaces: Workspaces | None = None
        self._borrow(self.borrowed_arena)
        own = {r: at - first for r, at in layout.fixed.items() if at >= first and layout.word_of[r] not in arena}
        for region, offset in own.items():
            self.words[layout.word_of[region]] = start + offset
            if region.data is not None:
                self.memory[offset:][: region.nbytes].view(region.dtype)[:] = region.data.reshape(-1)
            elif region.frame:
                self.memory[offset:][: region.nbytes].view(region.dtype).fill(region.frame.fill)
        self.open_memory = aligned_bytes(0)  # It grows to the largest that any run has needed.

    def resize(self, sizes: Mapping[str, int]) -> None:
        super().resize(sizes)
        for name, size in sizes.items():
            self.set_counter(name, size)
        lengths = {slot: slot.bytes_at(sizes) for slot in self.layout.open_slots}
        passing = [slot for slot in lengths if not slot.first.frame]  # A frame's border lasts from run to run.
        offsets, end = dict(self.borrowed_arena.offsets), self.borrowed_arena.nbytes
        if sum(map(lengths.__getitem__, passing)) >= LEAST_SHARED_BYTES:
            for slot in passing:
                offsets |= dict.fromkeys(self.layout.open_slots[slot], end)
                end += spaced(lengths.pop(slot))
        self._borrow(_Borrowed(offsets, end))
        *starts, end = itertools.accumulate(map(spaced, lengths.values()), initial=0)
        if end > len(self.open_memory):
            self.open_memory = aligned_bytes(end + end // 2)  # Pages that are never touched cost nothing.
        address = address_of(self.open_memory)
        for (slot, length), start in zip(lengths.items(), starts, strict=True):
            self.words[self.layout.open_slots[slot]] = address + start
            if frame := slot.first.frame:
                self.open_memory[start : start + length].view(slot.first.dtype).fill(frame.fill)

    def _borrow(self, borrowed: _Borrowed) -> None:
        self.borrowed_bytes, self.borrowed_words = borrowed.nbytes, np.array(list(borrowed.offsets), np.intp)
        self.borrowed_offsets = np.array(list(borrowed.offsets.values()), np.int64)

    def bind(self, inputs: Sequence[Stored], results: list[Any]) -> None:
        count = len(self.block_offsets)
        in_use: list[object] = []
        self.in_use = in_use
        if self.borrowed_bytes:
            self.workspaces = self.workspaces or shared_workspaces()
            in_use.append(workspace := self.workspaces.lend(self.borrowed_bytes))
            self.words[self.borrowed_words] = self.borrowed_offsets + workspace.address
        if not all(map(operator.is_, map(inputs.__getitem__, self.steady_positions), self.steady_values)):
            steady = [inputs[position] for position in self.steady_positions]
            self.words[self.steady_words] = [
                0 if is_for_setup and isinstance(value, MisalignedArray) else _address(value, in_use)
                for value, is_for_setup in zip(steady, self.are_for_setup, strict=True)
            ]
            self.steady_values = [value if isinstance(value, HostArray) else None for value in steady]
        addresses = [_address(inputs[position], in_use) for position in self.changing_positions]
        for position, _, region, _ in self.fetched:
            size = math.prod(shape := self.shapes[position])
            results[position] = array = (
                aligned_bytes(size * region.dtype.itemsize).view(region.dtype).reshape(shape)
                if size > _WORTH_ALIGNING
                else np.empty(shape, region.dtype)
            )
            addresses.append(address_of(array))
        self.words[self.changing_words] = addresses
        if count:
            block, offsets = self.blocks.take(), self.compiled.arena.offsets
            self.words[:count] = self.block_offsets + block.address
            for position, shape, region, _ in self.kept:
                results[position] = HostArray(region.dtype, shape, block, offsets[region])

    def set_up(self, inputs: Sequence[Stored]) -> None:
        """Runs only the kernels whose results no other step holds, and keeps only what the step itself reads."""
        compiled = self.compiled
        given = {region: inputs[position] for position, region in compiled.inputs}
        passing = set(self.layout.prepared).difference(read_by([*compiled.commands, *compiled.commit]))
        recipes = recipes_of(compiled.setup, given, [r for r in self.layout.prepared if r not in passing])
        self.prepared = found = find_prepared(recipes)
        new = allocate_prepared([region for region in recipes if region not in found])
        self.prepared, memories = found | new, found | new
        for region, memory in memories.items():
            self.words[self.layout.word_of[region]] = address_of(memory)
        parts = [self.setup_parts[i] for i in kernels_needed(compiled.setup, found, passing)]
        last_user = {region: kernel for (kernel,) in parts for region in (*kernel.writes, *kernel.reads)}
        for part in parts:
            (kernel,) = part
            temporary = allocate_prepared([r for r in kernel.writes if r in passing and r not in memories])
            for region, memory in temporary.items():
                memories[region], self.words[self.layout.word_of[region]] = memory, address_of(memory)
            copies = {r: x.aligned() for r in kernel.reads if isinstance(x := given.get(r), MisalignedArray)}
            for region, copy in copies.items():
                self.words[self.layout.word_of[region]] = copy.address
            self.perform(part)
            for region in (*kernel.writes, *kernel.reads):
                if isinstance(weight := given.get(region), HostArray):
                    weight.page_out()
                elif region in passing and last_user[region] is kernel:
                    del memories[region]
        share_prepared({recipes[region]: memory for region, memory in new.items()})

    def finish(self, results: list[Any]) -> None:
        if not self.overwrites:
            self.in_use = []

    def own(self, value: Stored, is_shared: bool) -> Stored:
        return HostArray.writable(value, is_shared)

    def commit(self, inputs: Sequence[Stored], results: list[Stored]) -> None:
        for output, position in self.overwrites.items():
            old = inputs[position]
            assert isinstance(old, HostArray)
            results[output] = old.renewed()
        self.perform(self.compiled.commit)
        self.in_use = []

    def read_flag(self, region: Region, offset: int) -> bool:
        return bool(ctypes.c_uint8.from_address(int(self.words[self.layout.word_of[region]]) + offset).value)

    def set_counter(self, counter: Var | str, value: int) -> None:
        if counter in self.layout.word_of:
            self.words[self.layout.word_of[counter]] = value
