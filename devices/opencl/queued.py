"""Runs a compiled step as a queue of launches, with their arguments set beforehand. It works on every driver."""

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
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.memory import Slot
from tfl.devices.compiler.target import Command, Kernel
from tfl.devices.opencl.driver import Buffer, DeviceArray, Driver, DriverError, cl, require_own_process
from tfl.engine.runtime.device import Stored, Timing, to_host

_MOST_QUEUED = 16384  # Launches between waits, so that a long loop neither fills memory nor ignores Ctrl-C.


class GroupTooLarge(Exception):
    """A kernel needs so many registers that the device cannot run as many of its work-items together as it asks."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"a kernel can have only {limit} work-items in a group")
        self.limit = limit


class QueuedStep(CompiledStep):
    faults = (DriverError,)

    def __init__(self, compiled: Compiled, driver: Driver, device: str) -> None:
        super().__init__(compiled, device)
        self.driver = driver
        program = driver.build(compiled.source()) if compiled.kernels else None
        self.handles = {kernel: cl._cl.Kernel(program, compiled.names[kernel.source]) for kernel in compiled.kernels}
        limits = {kernel: driver.largest_group(handle) for kernel, handle in self.handles.items()}
        if exceeded := [limit for kernel, limit in limits.items() if kernel.group_size > limit]:
            raise GroupTooLarge(min(exceeded))
        self.users: dict[Region, list[tuple[Any, int]]] = defaultdict(list)
        for kernel, handle in self.handles.items():
            for position, region in enumerate(kernel.regions):
                self.users[region.buffer].append((handle, position))
        self.buffers: dict[Region, Buffer] = {}
        self.staging: dict[Region, Buffer] = {}
        self.spare: dict[Region, list[Buffer]] = defaultdict(list)  # For the outputs that stay on the device.
        self.copies: list[Any] = []  # Their events, which must outlive them.
        self.queued = 0  # In this run.
        self.events: list[tuple[Kernel, Any]] = []  # Of the launches, while they are timed.
        self.regions_of: dict[Slot, list[Region]] = defaultdict(list)
        for region, slot in compiled.slots.items():
            self.regions_of[slot].append(region)
        for region in compiled.constants:
            assert region.data is not None
            self._bind(region, driver.allocate(region.nbytes))
            driver.write(self.buffers[region], region.data).wait()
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
        try:
            self._allocate(those_of_open_size=True)
        except DriverError as error:
            raise self.failure(error) from None

    def _allocate(self, those_of_open_size: bool) -> None:
        for slot, regions in self.regions_of.items():
            if slot.first.is_open == those_of_open_size:
                buffer = self._holding(self.buffers.get(slot.first), nbytes := slot.bytes_at(self.sizes))
                for region in regions:
                    self._bind(region, buffer)
                if frame := slot.first.frame:
                    self.driver.write(
                        buffer, np.full(nbytes // slot.first.dtype.itemsize, frame.fill, slot.first.dtype)
                    ).wait()
        for _, _, region, stays in self.compiled.outputs:
            if not stays and region.is_open == those_of_open_size:
                self._bind(region, self._holding(self.buffers.get(region), self.sized(region.nbytes)))

    def _holding(self, buffer: Buffer | None, nbytes: int) -> Buffer:
        """`buffer`, or a new one if that is too small."""
        return buffer if buffer is not None and buffer.size >= nbytes else self.driver.allocate(nbytes)

    def _bind(self, region: Region, buffer: Buffer) -> None:
        if self.buffers.get(region) is not buffer:
            self.buffers[region] = buffer
            for handle, position in self.users[region]:
                handle.set_arg(position, buffer)

    def bind(self, inputs: Sequence[Stored], results: list[Any]) -> None:
        driver = self.driver
        require_own_process()
        for position, region in self.compiled.inputs:
            value = inputs[position]
            value = driver.sent_ahead.get(id(value), value)
            if isinstance(value, DeviceArray) and value.driver is driver:
                self._bind(region, value.buffer)
                continue
            self.staging[region] = self._holding(self.staging.get(region), self.sized(region.nbytes))
            self._bind(region, self.staging[region])
            self.copies.append(driver.write(self.staging[region], to_host(value)))
        for position, shape, region, stays in self.compiled.outputs:
            if stays:
                results[position] = DeviceArray(driver, region.dtype, shape, region.nbytes, self.spare[region])
                self._bind(region, results[position].buffer)

    def perform(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Control):
                self.drive(command)
            elif self.timings is None:
                self._launch(command)
            else:
                self.events.append((command, self._launch(command)))

    def _launch(self, kernel: Kernel) -> Any:
        handle, queue = self.handles[kernel], self.driver.queue
        for position, counter in enumerate(kernel.counters, len(kernel.regions)):
            handle._set_arg_buf(position, struct.pack("q", self.counters[counter]))
        self.queued += 1
        if self.queued % _MOST_QUEUED == 0:
            queue.finish()
        return cl.enqueue_nd_range_kernel(
            queue, handle, (self.sized(kernel.groups) * kernel.group_size,), (kernel.group_size,)
        )

    def finish(self, results: list[Any]) -> None:
        for position, _, region, stays in self.compiled.outputs:
            if not stays:
                results[position] = np.empty(self.shapes[position], region.dtype)
                self.copies.append(self.driver.read(self.buffers[region], results[position], wait=False))
        self.driver.queue.finish()
        self.copies.clear()

    def read_flag(self, region: Region, offset: int) -> bool:
        flag = np.empty((), bool)
        self.driver.read(self.buffers[region], flag, offset)
        return bool(flag)
