"""The OpenCL device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.kernel_device import KernelDevice, cpu_rates
from tfl.devices.compiler.support import supports
from tfl.devices.compiler.target import Target
from tfl.devices.opencl.driver import Driver, DriverError, describe_target, is_gpu, kind_of, require_own_process
from tfl.devices.opencl.plugin_kernel import PluggedKernel
from tfl.devices.opencl.probe import description_of
from tfl.devices.opencl.queued import GroupTooLarge, QueuedStep
from tfl.engine.program.calls import callee_of
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Instr, Program
from tfl.engine.runtime.device import Executable, Lifetimes, Rates, Resident
from tfl.engine.runtime.execution.memory_limits import lack_of_memory
from tfl.graphio.diagnostics import TflError


def _rates(device: Any, target: Target) -> Rates:
    if is_gpu(device):  # About half of what 64 multiply-adds a cycle in each unit would give.
        gflops = target.units * 64 * max(device.max_clock_frequency, 500) / 1e3
        return Rates(gflops, gflops / 10, instruction_us=1, segment_us=60, in_host_memory=False)
    return cpu_rates(target)


class OpenCLDevice(KernelDevice):
    calls_apart = True

    def __init__(self, name: str, device: Any, require_usable: Callable[[], None]) -> None:
        """`require_usable` may wait for the driver's test, so it is called as late as is safe: before a launch."""
        self.require_usable = require_usable
        self.driver = Driver(device)
        super().__init__(name, describe_target(device), self.driver.identity)
        self.memory_bytes, self.largest_tensor_bytes = device.global_mem_size, device.max_mem_alloc_size
        self.rates = _rates(device, self.target)
        self.hardware_kind = "gpu" if is_gpu(device) else kind_of(device)

    @property
    def hardware(self) -> str:
        is_forced = self.target.is_gpu != is_gpu(self.driver.device)
        schedule = f", with the {'GPU' if self.target.is_gpu else 'CPU'} schedule" if is_forced else ""
        return description_of(self.driver.device) + schedule

    def supports(self, instr: Instr) -> bool:
        return supports(instr, self.target.has_double)

    def resident(self, array: Array) -> Resident:
        return self.driver.upload(array)

    def send_ahead(self, array: Array) -> None:
        if self.target.is_gpu and array.size and array.dtype.kind != "T":
            with contextlib.suppress(DriverError):  # The step then copies it, and reports what is wrong.
                self.driver.send_ahead(array)

    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable:
        if program.instrs and (callee := callee_of(program.instrs[-1])):
            self.require_usable()
            return PluggedKernel(program, callee, self.driver, self.name)
        usual = self.target
        try:
            while True:
                try:
                    return super().compile(program, lifetimes)
                except GroupTooLarge as error:
                    self.target = self.target._replace(group_size=1 << (error.limit.bit_length() - 1))
        finally:
            self.target = usual

    def load(self, compiled: Compiled) -> CompiledStep:
        require_own_process()
        try:
            step = QueuedStep(compiled, self.driver, self.name)
        except DriverError as error:
            self.require_usable()
            if explained := lack_of_memory(error, self.name):
                raise explained from None
            message = f"{self.name} could not compile this step: {str(error)[:2000]}"
            raise TflError(message, help="--device numpy needs no driver", code="device") from None
        self.require_usable()
        return step
