"""Copies a step's feeds to the device, and its results back. Small ones travel together, since a copy of a few
bytes takes as long as several launches."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfl.devices.compiler.compiled import Output
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.opencl.driver import Buffer, Driver
from tfl.engine.program.dims import Shape, ceil_div
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.device import Stored, to_host

_SMALL_BYTES = 2**19


class _Parcel:
    """One buffer with a part for each small region, and its twin in memory that the device copies from quickly."""

    def __init__(self, driver: Driver, regions: Sequence[Region]) -> None:
        small = [region for region in regions if not region.is_open and 0 < region.nbytes <= _SMALL_BYTES]
        lengths = (ceil_div(region.nbytes, driver.alignment) * driver.alignment for region in small)
        *starts, end = itertools.accumulate(lengths, initial=0)
        self.parts: dict[Region, Buffer] = {}
        self.views: dict[Region, Array] = {}
        if small:
            self.buffer, self.memory = driver.allocate(end), driver.pinned_bytes(end)
        for region, start in zip(small, starts, strict=True):
            self.parts[region] = self.buffer.get_sub_region(start, region.nbytes)
            self.views[region] = self.memory[start : start + region.nbytes].view(region.dtype)


class Uploads:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._parcel: _Parcel | None = None  # For the inputs that came from the host in the first run.
        self._own: dict[Region, Buffer] = {}
        self._copies: list[Any] = []  # Their events. Dropping one would wait for it.

    def send(self, values: Mapping[Region, Stored]) -> dict[Region, Buffer]:
        """Queues the copies, and gives the buffers that they go to."""
        driver, buffers, is_packed = self.driver, {}, False
        parcel = self._parcel = self._parcel or _Parcel(driver, list(values))
        for region, value in values.items():
            if there := driver.sent_ahead.get(id(value)):
                buffers[region] = there.buffer
            elif region in parcel.parts:
                parcel.views[region][:], buffers[region], is_packed = to_host(value).ravel(), parcel.parts[region], True
            else:
                array = to_host(value)
                buffers[region] = self._own[region] = driver.holding(self._own.get(region), array.nbytes)
                self._copies.append(driver.write(buffers[region], array))
        if is_packed:
            self._copies.append(driver.write(parcel.buffer, parcel.memory))
        return buffers

    def forget_copies(self) -> None:
        self._copies.clear()


class Downloads:
    def __init__(self, driver: Driver, outputs: Sequence[Output]) -> None:
        self.driver, self.outputs = driver, outputs
        self._parcel = _Parcel(driver, [output.region for output in outputs])
        self._own: dict[Region, Buffer] = {}

    def buffer_for(self, output: Output, nbytes: int) -> Buffer:
        if output.region in self._parcel.parts:
            return self._parcel.parts[output.region]
        self._own[output.region] = self.driver.holding(self._own.get(output.region), nbytes)
        return self._own[output.region]

    def receive(self, shapes: Mapping[int, Shape], results: list[Any]) -> None:
        """Waits for the step, and puts its outputs into `results`."""
        driver, parcel = self.driver, self._parcel
        copies = [driver.read(parcel.buffer, parcel.memory, wait=False)] if parcel.parts else []
        for position, _, region, _ in self.outputs:
            if region in self._own:
                results[position] = np.empty(shapes[position], region.dtype)
                copies.append(driver.read(self._own[region], results[position], wait=False))
        driver.queue.finish()
        for position, shape, region, _ in self.outputs:
            if region in parcel.views:
                results[position] = parcel.views[region].reshape(shape).copy()
