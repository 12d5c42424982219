"""Runs the OpenCL source of a plugin's op: one launch, with a work-item for each element of the result."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from tfl.devices.compiler.emit.dialects import OpenCL
from tfl.devices.compiler.emit.operations import storage_type
from tfl.devices.opencl.driver import DeviceArray, Driver, DriverError, cl
from tfl.engine.graph.nodes import error_at
from tfl.engine.program.calls import Callee
from tfl.engine.program.dtypes import FLOAT64
from tfl.engine.program.ir import Instr, Program, kernel_for
from tfl.engine.runtime.device import Executable, Stored, Timing, to_host


class PluggedKernel(Executable):
    kernels = 1

    def __init__(self, program: Program, callee: Callee, driver: Driver, device: str) -> None:
        *sources, self.instr = program.instrs
        self.program, self.name, self.driver, self.device = program, callee.name, driver, device
        self.peak_bytes = sum(tensor.nbytes for tensor in (*self.instr.inputs, self.instr.output))
        made = {i.output: i.output.value if i.prim == "constant" else kernel_for(i)() for i in sources}
        self.constants = {tensor: driver.upload(np.asarray(value)) for tensor, value in made.items()}
        try:
            self.kernel = cl.Kernel(driver.build(_source(self.instr, callee)), callee.name)
            if self.kernel.num_args != len(self.instr.inputs) + 1:
                raise ValueError("it must take a pointer for each operand, and one for the result")
        except (DriverError, ValueError) as error:
            message = f"{device} cannot use the plugin's kernel {callee.name}: {str(error)[:2000]}"
            raise error_at(self.instr.origin, message, code="plugin") from None

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        start, driver, like = time.perf_counter(), self.driver, self.instr.output
        operands = self.constants | {
            tensor: value if type(value) is DeviceArray and value.driver is driver else driver.upload(to_host(value))
            for tensor, value in zip(self.program.inputs, inputs, strict=True)
        }
        result = DeviceArray(driver, like.dtype, like.shape, driver.allocate(like.nbytes))
        for position, array in enumerate([*(operands[tensor] for tensor in self.instr.inputs), result]):
            self.kernel.set_arg(position, array.buffer)
        if like.size:
            cl.enqueue_nd_range_kernel(driver.queue, self.kernel, (like.size,), None)
        values = result.to_host()
        if timings is not None:
            nodes = (self.instr.origin.name,) if self.instr.origin else ()
            timings.append(Timing(self.name, self.device, nodes, start, time.perf_counter()))
        return [values]


def _source(instr: Instr, callee: Callee) -> str:
    """Only numbers and the names of the plugin's own parameters are added, so no text of a graph's reaches it."""

    def spelled(value: float) -> str:
        if not isinstance(value, float):
            return str(int(value))
        suffix = "" if instr.output.dtype == FLOAT64 else "f"
        return repr(value).upper().replace("INF", "INFINITY") if not np.isfinite(value) else f"{value!r}{suffix}"

    macros = {"T": OpenCL().native_type(storage_type(instr.output.dtype), 1)} | {
        name: f"({spelled(x)})" for name, x in callee.macros.items()
    }
    return "".join(f"#define {name} {text}\n" for name, text in macros.items()) + (callee.opencl or "")
