"""The OpenCL device."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any

from tfl.devices.opencl.compiled import Compiled
from tfl.devices.opencl.driver import Driver, DriverError, describe_target, is_gpu
from tfl.devices.opencl.executable import CompiledStep
from tfl.devices.opencl.host_memory import HostArray
from tfl.devices.opencl.plugged import PluggedKernel
from tfl.devices.opencl.queued import QueuedStep
from tfl.devices.opencl.step_cache import cached, lift_constants
from tfl.devices.opencl.support import supports
from tfl.devices.opencl.target import Target
from tfl.devices.opencl.ticketed import TicketedStep
from tfl.devices.opencl.tuning import Tuning
from tfl.engine.program.calls import callee_of
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Instr, Program
from tfl.engine.runtime.device import Device, Executable, Lifetimes, Rates, Stored, Timing
from tfl.graphio.diagnostics import TflError

_LARGE_BYTES = 32 * 2**20


def _rates(device: Any, target: Target) -> Rates:
    if is_gpu(device):  # About half of what 64 multiply-adds a cycle in each unit would give.
        gflops = target.units * 64 * max(device.max_clock_frequency, 500) / 1e3
        return Rates(gflops, gflops / 10, instruction_us=1, segment_us=60, in_host_memory=False)
    # Fusion spares most instructions their trip to memory.
    return Rates(target.units * target.vector_bytes * 2, target.units * 50, 0.1, 40, takes_all_cores=True)


class OpenCLDevice(Device):
    calls_apart = True

    def __init__(self, name: str, device: Any, require_usable: Callable[[], None]) -> None:
        """`require_usable` may wait for the driver's test, so it is called as late as is safe: before a launch."""
        self.name = name
        self.require_usable = require_usable
        self.driver = Driver(device)
        self.target = describe_target(device)
        self.tuning = Tuning(self.driver.identity)
        self.memory_bytes = device.global_mem_size
        self.largest_tensor_bytes = device.max_mem_alloc_size
        self.rates = _rates(device, self.target)

    def supports(self, instr: Instr) -> bool:
        return supports(instr, self.target.has_double)

    def keep(self, array: Array) -> Stored:
        if array.dtype.kind == "T":
            return array
        return HostArray.of(array) if self.target.is_ticketed else self.driver.upload(array)

    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable:
        if program.instrs and (callee := callee_of(program.instrs[-1])):
            self.require_usable()
            return PluggedKernel(program, callee, self.driver, self.name)
        program, constants = lift_constants(program)
        count = len(program.inputs)
        lifetimes = lifetimes._replace(steady=[*lifetimes.steady, *range(count - len(constants), count)])
        compiled = self._compiled(program, lifetimes)
        step: CompiledStep
        try:
            if self.target.is_ticketed:
                step = TicketedStep(compiled, self.driver, self.name, self.target.units)
            else:
                step = QueuedStep(compiled, self.driver, self.name)
        except DriverError as error:
            self.require_usable()
            cause = "\n".join([str(error), *getattr(error, "__notes__", [])])
            message = f"{self.name} could not compile this step: {cause[:2000]}"
            raise TflError(message, help="--device numpy needs no driver", code="device") from None
        self.require_usable()
        step.constants = [self.keep(value) for value in constants]
        return step

    def _compiled(self, program: Program, lifetimes: Lifetimes) -> Compiled:
        def afresh() -> Compiled:
            from tfl.devices.opencl.compiling import compile_step

            compiled = compile_step(program, lifetimes, self.target, self.tuning.chooser())
            if compiled.peak_bytes > _LARGE_BYTES:
                gc.collect()  # Compiling leaves many cycles, whose memory the step can use.
            return compiled

        return afresh() if self.tuning.trial else cached(program, lifetimes, (self.target, self.tuning.winners), afresh)

    def tune(self, time_kernels: Callable[[], Sequence[Timing]]) -> int:
        return self.tuning.search(time_kernels)
