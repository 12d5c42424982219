"""Runs a compiled step as a queue of launches, with their arguments set beforehand. It works on every driver."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.target import Command, Kernel
from tfl.devices.opencl.driver import Buffer, DeviceArray, Driver, DriverError, cl, require_own_process
from tfl.engine.runtime.device import Stored, to_host

_MOST_QUEUED = 16384  # Launches between waits, so that a long loop neither fills memory nor ignores Ctrl-C.


class QueuedStep(CompiledStep):
    faults = (DriverError,)

    def __init__(self, compiled: Compiled, driver: Driver, device: str) -> None:
        super().__init__(compiled, device)
        self.driver = driver
        program = driver.build(compiled.source()) if compiled.kernels else None
        self.handles = {kernel: cl._cl.Kernel(program, compiled.names[kernel.source]) for kernel in compiled.kernels}
        self.users: dict[Region, list[tuple[Any, int]]] = defaultdict(list)
        for kernel, handle in self.handles.items():
            for position, region in enumerate(kernel.regions):
                self.users[region.buffer].append((handle, position))
        self.buffers: dict[Region, Buffer] = {}
        self.staging: dict[Region, Buffer] = {}
        self.copies: list[Any] = []  # Their events, which must outlive them.
        self.queued = 0
        self._allocate()

    def _allocate(self) -> None:
        compiled, driver = self.compiled, self.driver
        buffers = {slot: driver.allocate(slot.nbytes) for slot in dict.fromkeys(compiled.slots.values())}
        for region, slot in compiled.slots.items():
            self._bind(region, buffers[slot])
        for region in compiled.constants + [output.region for output in compiled.outputs if not output.stays]:
            self._bind(region, driver.allocate(region.nbytes))
        for region in compiled.constants + [slot.first for slot in buffers if slot.first.frame]:
            driver.write(self.buffers[region], region.initial()).wait()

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
            if isinstance(value, DeviceArray) and value.driver is driver:
                self._bind(region, value.buffer)
                continue
            if region not in self.staging:
                self.staging[region] = driver.allocate(region.nbytes)
            self._bind(region, self.staging[region])
            self.copies.append(driver.write(self.staging[region], to_host(value)))
        for position, shape, region, stays in self.compiled.outputs:
            if stays:
                results[position] = DeviceArray(driver, region.dtype, shape, region.nbytes)
                self._bind(region, results[position].buffer)

    def perform(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Control):
                self.drive(command)
            elif self.timings is None:
                self._launch(command)
            else:
                self.driver.queue.finish()
                self.timed(command, lambda kernel=command: self._launch(kernel).wait())  # type: ignore[misc]

    def _launch(self, kernel: Kernel) -> Any:
        handle, queue = self.handles[kernel], self.driver.queue
        for position, counter in enumerate(kernel.counters, len(kernel.regions)):
            handle._set_arg_buf(position, struct.pack("q", self.counters[counter]))
        self.queued += 1
        if self.queued % _MOST_QUEUED == 0:
            queue.finish()
        return cl.enqueue_nd_range_kernel(queue, handle, (kernel.groups * kernel.group_size,), (kernel.group_size,))

    def finish(self, results: list[Any]) -> None:
        for position, shape, region, stays in self.compiled.outputs:
            if not stays:
                results[position] = np.empty(shape, region.dtype)
                self.copies.append(self.driver.read(self.buffers[region], results[position], wait=False))
        self.driver.queue.finish()
        self.copies.clear()

    def read_flag(self, region: Region, offset: int) -> bool:
        flag = np.empty((), bool)
        self.driver.read(self.buffers[region], flag, offset)
        return bool(flag)
