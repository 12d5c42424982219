"""A compiled step: its kernels with their arguments set, and the host's part in loops and branches."""

from __future__ import annotations

import struct
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.devices.opencl.driver import Buffer, DeviceArray, Driver, DriverError, cl
from tfl.devices.opencl.expr import Region
from tfl.devices.opencl.functions import prelude
from tfl.devices.opencl.index import Var, number
from tfl.devices.opencl.lowering import lower, new_home
from tfl.devices.opencl.memory import plan_memory
from tfl.devices.opencl.nests import Control, Nest, Step, all_steps
from tfl.devices.opencl.scheduling import write_kernel
from tfl.devices.opencl.target import Kernel, Target
from tfl.engine.program.ir import Program
from tfl.engine.runtime.device import Executable, Stored, Timing, to_host
from tfl.graphio.diagnostics import TflError

_MOST_QUEUED = 4096  # Iterations between waits, so that a long loop neither fills memory nor ignores Ctrl-C.


class Launch(NamedTuple):
    handle: Any
    kernel: Kernel
    name: str
    size: tuple[int]
    group: tuple[int]


class Loop(NamedTuple):
    control: Control
    bodies: list[list[Launch | Loop]]


class CompiledStep(Executable):
    def __init__(self, program: Program, resident: Collection[int], driver: Driver, target: Target, name: str) -> None:
        self.program, self.driver, self.name = program, driver, name
        inputs, outputs = [new_home(t) for t in program.inputs], [new_home(t) for t in program.outputs]
        steps = lower(program, inputs, outputs)
        kernels = {step: write_kernel(step, target) for step in all_steps([steps]) if isinstance(step, Nest)}
        self.kernels = len(kernels)
        self.handles = _build(driver, kernels.values())

        self.buffers: dict[Region, Buffer] = {}
        self.users: dict[Region, list[tuple[Any, int]]] = defaultdict(list)
        self.actions = self._actions(steps, kernels)
        read = {region for step in all_steps([steps]) for region in step.reads}
        self.inputs = [(i, home.region) for i, home in enumerate(inputs) if home.region in read]
        self.outputs = [
            (tensor, home.region, i in resident)
            for i, (tensor, home) in enumerate(zip(program.outputs, outputs, strict=True))
        ]
        self.staging: dict[Region, Buffer] = {}
        self.counters: dict[Var, int] = {}
        self._allocate(steps, read, [home.region for home in inputs + outputs])

    def _actions(self, steps: Sequence[Step], kernels: dict[Nest, Kernel]) -> list[Launch | Loop]:
        actions: list[Launch | Loop] = []
        for step in steps:
            if isinstance(step, Control):
                actions.append(Loop(step, [self._actions(body, kernels) for body in step.bodies]))
                continue
            kernel = kernels[step]
            program, name = self.handles[kernel.source]
            handle = cl._cl.Kernel(program, name)
            for position, region in enumerate(kernel.regions):
                self.users[region.buffer].append((handle, position))
            actions.append(Launch(handle, kernel, name, (kernel.groups * kernel.group_size,), (kernel.group_size,)))
        return actions

    def _allocate(self, steps: Sequence[Step], read: set[Region], external: list[Region]) -> None:
        slots = plan_memory(steps, external)
        constants = [region for region in read if region.data is not None]
        buffers = {slot: self.driver.allocate(slot.nbytes) for slot in slots.values()}
        for region, slot in slots.items():
            self._bind(region, buffers[slot])
        for region in constants + [region for _, region, stays in self.outputs if not stays]:
            self._bind(region, self.driver.allocate(region.nbytes))
        for region in constants + [slot.first for slot in buffers if slot.first.frame]:
            data = np.full(region.size, region.fill, region.dtype) if region.data is None else region.data
            self.driver.write(self.buffers[region], data).wait()
        self.peak_bytes = sum(slot.nbytes for slot in buffers) + sum(region.nbytes for region in constants + external)

    def _bind(self, region: Region, buffer: Buffer) -> None:
        if self.buffers.get(region) is not buffer:
            self.buffers[region] = buffer
            for handle, position in self.users[region]:
                handle.set_arg(position, buffer)

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        try:
            return self._run(inputs, timings)
        except DriverError as error:
            raise TflError(
                f"{self.name} failed: {error}", help="try a smaller batch, or --device numpy", code="device"
            ) from None

    def _run(self, inputs: Sequence[Stored], timings: list[Timing] | None) -> list[Stored]:
        driver, pending = self.driver, []
        for position, region in self.inputs:
            value = inputs[position]
            if isinstance(value, DeviceArray) and value.driver is driver:
                self._bind(region, value.buffer)
                continue
            if region not in self.staging:
                self.staging[region] = driver.allocate(region.nbytes)
            self._bind(region, self.staging[region])
            pending.append(driver.write(self.staging[region], to_host(value)))
        results: list[Stored] = []
        for tensor, region, stays in self.outputs:
            if stays:
                results.append(array := DeviceArray(driver, tensor.dtype, tensor.shape, region.nbytes))
                self._bind(region, array.buffer)
            else:
                results.append(np.empty(tensor.shape, tensor.dtype))
        self._perform(self.actions, timings)
        for result, (_, region, _) in zip(results, self.outputs, strict=True):
            if isinstance(result, np.ndarray):
                pending.append(driver.read(self.buffers[region], result, wait=False))
        driver.queue.finish()
        return results

    def _perform(self, actions: Sequence[Launch | Loop], timings: list[Timing] | None) -> None:
        queue, enqueue = self.driver.queue, cl.enqueue_nd_range_kernel
        for action in actions:
            if isinstance(action, Loop):
                self._drive(action, timings)
                continue
            handle, kernel, name, size, group = action
            for position, counter in enumerate(kernel.counters, len(kernel.regions)):
                handle._set_arg_buf(position, struct.pack("i", self.counters[counter]))
            if timings is None:
                enqueue(queue, handle, size, group)
            else:
                queue.finish()
                start = time.perf_counter()
                enqueue(queue, handle, size, group).wait()
                timings.append(Timing(name, self.name, kernel.nodes, start, time.perf_counter(), kernel.flops))

    def _drive(self, loop: Loop, timings: list[Timing] | None) -> None:
        control = loop.control
        if control.kind == "cond":
            self._perform(loop.bodies[not self._flag(control)], timings)
            return
        count = self.counters[control.counter] = 0
        while count != control.limit and (control.flag is None or self._flag(control)):
            self._perform(loop.bodies[0], timings)
            count += 1
            self.counters[control.counter] = count % 2**30
            if count % _MOST_QUEUED == 0:
                self.driver.queue.finish()

    def _flag(self, control: Control) -> bool:
        assert control.flag
        offset = control.flag.offset.substitute({var: number(value) for var, value in self.counters.items()})
        flag = np.empty((), bool)
        self.driver.read(self.buffers[control.flag.region.buffer], flag, offset.constant)
        return bool(flag)


def _build(driver: Driver, kernels: Collection[Kernel]) -> dict[str, tuple[Any, str]]:
    """Compiles the distinct kernels as one program, since each program has a fixed cost."""
    kinds = {kernel.source: kernel.kind for kernel in kernels}
    names = {source: f"{kind}_{i}" for i, (source, kind) in enumerate(kinds.items())}
    text = prelude(names) + "\n".join(source.replace("KERNEL", name, 1) for source, name in names.items())
    program = driver.build(text) if names else None
    return {source: (program, name) for source, name in names.items()}
