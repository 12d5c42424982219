"""The `cpu` device."""

from __future__ import annotations

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.kernel_device import KernelDevice, cpu_rates
from tfl.devices.compiler.support import supports
from tfl.devices.cpu.host_memory import HostArray
from tfl.devices.cpu.native_step import NativeStep
from tfl.devices.cpu.threads import threads_of
from tfl.devices.cpu.toolchain import Toolchain
from tfl.devices.cpu.vector_units import best_unit, c_target, quick_precisions
from tfl.devices.host.cores import host_memory_bytes, processor_name, second_cache_bytes
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Instr
from tfl.engine.runtime.device import Resident


class CpuDevice(KernelDevice):
    def __init__(self, name: str, toolchain: Toolchain, threads: int, precision: str = "float32") -> None:
        self.toolchain, unit = toolchain, best_unit(toolchain)
        self.precisions = ("float32", *quick_precisions(toolchain))
        self.precision = precision if precision in self.precisions else "float32"
        target = c_target(unit, threads, self.precision)
        super().__init__(
            name, target._replace(cache_bytes=second_cache_bytes() or target.cache_bytes), toolchain.identity
        )
        self.description = f"C kernels ({toolchain.description}, vectors: {', '.join([unit, *self.precisions[1:]])})"
        self.memory_bytes = self.largest_tensor_bytes = host_memory_bytes()
        self.rates = cpu_rates(self.target)

    @property
    def hardware(self) -> str:
        return f"{processor_name()}, {self.description}"

    def supports(self, instr: Instr) -> bool:
        return supports(instr, runs_plugins=False)

    def resident(self, array: Array) -> Resident:
        return HostArray.of(array)

    def load(self, compiled: Compiled) -> CompiledStep:
        return NativeStep(compiled, self.name, self.toolchain, threads_of(self.toolchain, self.target.units))
