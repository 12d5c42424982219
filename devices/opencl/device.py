"""The OpenCL device."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any

from tfl.devices.opencl.compiled import Compiled
from tfl.devices.opencl.driver import Driver, DriverError, describe_target
from tfl.devices.opencl.executable import CompiledStep
from tfl.devices.opencl.host_memory import HostArray
from tfl.devices.opencl.inlining import VIEWS
from tfl.devices.opencl.queued import QueuedStep
from tfl.devices.opencl.step_cache import cached, lift_constants
from tfl.devices.opencl.ticketed import TicketedStep
from tfl.devices.opencl.tuning import Tuning
from tfl.engine.program.convolution import CONVOLUTIONS
from tfl.engine.program.dtypes import FLOAT64, Array
from tfl.engine.program.elementwise import ELEMENTWISE
from tfl.engine.program.ir import Instr, Program
from tfl.engine.runtime.device import Device, Executable, Lifetimes, Stored, Timing
from tfl.graphio.diagnostics import TflError

_PRIMITIVES = frozenset({
    *ELEMENTWISE, *VIEWS, *CONVOLUTIONS, "constant", "iota", "pad", "concat", "take", "scatter_add", "overlap_add",
    "reduce", "cumsum", "dot", "scan", "while", "cond",
})  # fmt: skip
_LARGE_BYTES = 32 * 2**20


class OpenCLDevice(Device):
    def __init__(self, name: str, device: Any, require_usable: Callable[[], None]) -> None:
        """`require_usable` may wait for the driver's test, so it is called as late as is safe: before a launch."""
        self.name = name
        self.require_usable = require_usable
        self.driver = Driver(device)
        self.target = describe_target(device)
        self.tuning = Tuning(self.driver.identity)
        self.memory_bytes = device.global_mem_size
        self.largest_tensor_bytes = device.max_mem_alloc_size

    def supports(self, instr: Instr) -> bool:
        types = {tensor.dtype for tensor in (*instr.inputs, *instr.outputs)}
        lacking = any(dtype.kind == "T" or (dtype == FLOAT64 and not self.target.has_double) for dtype in types)
        return instr.prim in _PRIMITIVES and not lacking

    def keep(self, array: Array) -> Stored:
        if array.dtype.kind == "T":
            return array
        return HostArray.of(array) if self.target.is_ticketed else self.driver.upload(array)

    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable:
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
            message = f"{self.name} could not compile this step: {str(error)[:2000]}"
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
