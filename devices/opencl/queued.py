"""Runs a compiled step as a queue of launches, with their arguments set beforehand, and one wait at the end."""

from __future__ import annotations

import struct
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.memory import Slot
from tfl.devices.compiler.target import Command, Kernel
from tfl.devices.opencl.driver import Buffer, DeviceArray, Driver, DriverError, cl, require_own_process
from tfl.devices.opencl.transfers import Downloads, Uploads
from tfl.engine.runtime.device import Stored, Timing

_MOST_QUEUED = 16384  # Launches between waits, so that a long loop neither fills memory nor ignores Ctrl-C.
_as_argument = struct.Struct("q").pack


class GroupTooLarge(Exception):
    """A kernel needs so many registers that the device cannot run as many of its work-items together as it asks."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"a kernel can have only {limit} work-items in a group")
        self.limit = limit


class _Handles:
    """The driver's handle for each launch. It keeps its arguments, so only those that change are set again."""

    def __init__(self, compiled: Compiled, program: Any) -> None:
        self.of = {kernel: cl.Kernel(program, compiled.names[kernel.source]) for kernel in compiled.kernels}
        self._users: dict[object, list[tuple[Any, int]]] = defaultdict(list)
        self._given: dict[object, object] = {}
        for kernel, handle in self.of.items():
            for position, argument in enumerate([*(region.buffer for region in kernel.regions), *kernel.counters]):
                self._users[argument].append((handle, position))
            handle.set_arg(len(kernel.regions) + len(kernel.counters), cl.LocalMemory(kernel.scratch_bytes))

    def set(self, argument: object, value: Buffer | bytes) -> None:
        """`argument` is a region, a loop's counter or the name of an open dimension."""
        if self._given.get(argument) is not value:
            self._given[argument] = value
            for handle, position in self._users[argument]:
                handle.set_arg(position, value)


class QueuedStep(CompiledStep):
    faults = (DriverError,)

    def __init__(self, compiled: Compiled, driver: Driver, device: str) -> None:
        super().__init__(compiled, device)
        self.driver = driver
        self.kept = [output for output in compiled.outputs if output.stays]
        program = driver.build(compiled.source()) if compiled.kernels else None
        # Variables go back and forth between two buffers. With handles for each direction, no argument changes.
        self.turns = [_Handles(compiled, program) for _ in range(2 if self.kept else 1)]
        self.handles = self.turns[0]
        limits = {kernel: driver.largest_group(handle) for kernel, handle in self.handles.of.items()}
        if exceeded := [limit for kernel, limit in limits.items() if kernel.group_size > limit]:
            raise GroupTooLarge(min(exceeded))
        self.uploads = Uploads(driver)
        self.downloads = Downloads(driver, [output for output in compiled.outputs if not output.stays])
        self.buffers: dict[Region, Buffer] = {}
        self.spare: list[list[Buffer]] = [[] for _ in self.kept]
        self.new_variables: list[Buffer] = []  # What this run writes the outputs to that stay on the device.
        self.work_sizes: dict[Kernel, tuple[tuple[int], tuple[int]]] = {}
        self.queued = 0  # In this run.
        self.events: list[tuple[Kernel, Any]] = []  # Of the launches, while they are timed.
        self.regions_of: dict[Slot, list[Region]] = defaultdict(list)
        for region, slot in compiled.slots.items():
            self.regions_of[slot].append(region)
        for region in compiled.constants:
            assert region.data is not None
            self._bind_for_good(region, driver.upload(region.data).buffer)
        self._allocate(those_of_open_size=False)

    @property
    def launches(self) -> int:
        return self.queued

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        self.queued = 0
        if timings is None:
            return super().run(inputs)
        self.events, began = [], time.perf_counter()
        with self.driver.timing():
            results = super().run(inputs, timings)
        # The driver's clock counts nanoseconds from a start of its own.
        origin = self.events[0][1].profile.queued if self.events else 0
        for kernel, event in self.events:
            start, end = (began + (tick - origin) / 1e9 for tick in (event.profile.start, event.profile.end))
            self.note_time(kernel, start, end)
        return results

    def resize(self, sizes: Mapping[str, int]) -> None:
        super().resize(sizes)
        self.work_sizes = {}
        try:
            for handles in self.turns:
                for name, size in sizes.items():
                    handles.set(name, _as_argument(size))
            self._allocate(those_of_open_size=True)
        except DriverError as error:
            raise self.failure(error) from None

    def _allocate(self, those_of_open_size: bool) -> None:
        driver = self.driver
        for slot, regions in self.regions_of.items():
            if slot.first.is_open == those_of_open_size:
                buffer = driver.holding(self.buffers.get(slot.first), nbytes := slot.bytes_at(self.sizes))
                for region in regions:
                    self._bind_for_good(region, buffer)
                if frame := slot.first.frame:
                    filled = np.full(nbytes // slot.first.dtype.itemsize, frame.fill, slot.first.dtype)
                    driver.write(buffer, filled, wait=True)
        for output in self.downloads.outputs:
            if output.region.is_open == those_of_open_size:
                self._bind_for_good(output.region, self.downloads.buffer_for(output, self.sized(output.region.nbytes)))

    def _bind_for_good(self, region: Region, buffer: Buffer) -> None:
        self.buffers[region] = buffer
        for handles in self.turns:
            handles.set(region, buffer)

    def bind(self, inputs: Sequence[Stored], results: list[Any]) -> None:
        require_own_process()
        self.turns.reverse()
        self.handles = handles = self.turns[0]
        driver, from_host = self.driver, {}
        for position, region in self.compiled.inputs:
            value = inputs[position]
            if type(value) is DeviceArray and value.driver is driver:
                self.buffers[region] = value.buffer
                handles.set(region, value.buffer)
            else:
                from_host[region] = value
        for region, buffer in self.uploads.send(from_host).items():
            self.buffers[region] = buffer
            handles.set(region, buffer)
        self.new_variables = [
            spare.pop() if spare else driver.allocate(output.region.nbytes)
            for output, spare in zip(self.kept, self.spare, strict=True)
        ]
        for output, buffer in zip(self.kept, self.new_variables, strict=True):
            self.buffers[output.region] = buffer
            handles.set(output.region, buffer)

    def perform(self, commands: Sequence[Command]) -> None:
        queue, handle_of, work_sizes = self.driver.queue, self.handles.of, self.work_sizes
        for command in commands:
            if not isinstance(command, Kernel):
                self.drive(command)
                continue
            if command not in work_sizes:
                work_sizes[command] = (self.sized(command.groups) * command.group_size,), (command.group_size,)
            event = cl.enqueue_nd_range_kernel(queue, handle_of[command], *work_sizes[command])
            if self.timings is not None:
                self.events.append((command, event))
            self.queued += 1
            if self.queued % _MOST_QUEUED == 0:
                queue.finish()

    def set_counter(self, counter: object, value: int) -> None:
        self.handles.set(counter, _as_argument(value))

    def finish(self, results: list[Any]) -> None:
        self.driver.queue.flush()  # So that the device works while the results get their objects.
        for output, buffer, spare in zip(self.kept, self.new_variables, self.spare, strict=True):
            results[output.position] = DeviceArray(self.driver, output.region.dtype, output.shape, buffer, spare)
        self.downloads.receive(self.shapes, results)
        self.uploads.forget_copies()

    def read_flag(self, region: Region, offset: int) -> bool:
        flag = np.empty((), bool)
        self.driver.read(self.buffers[region], flag, offset)
        return bool(flag)
