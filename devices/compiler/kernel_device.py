"""What the devices that run generated kernels have in common."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.executable import CompiledStep
from tfl.devices.compiler.schedules.tuner import Tuning
from tfl.devices.compiler.step_cache import StepCache, lift_constants
from tfl.devices.compiler.target import Target
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program
from tfl.engine.runtime.device import Device, Executable, Lifetimes, Rates, Resident, Stored, Timing
from tfl.engine.runtime.execution.memory_limits import require_room

_USABLE_SHARE = 0.7  # Of the memory. The rest is for gaps between tensors, for data, and for other programs.


def cpu_rates(target: Target) -> Rates:
    """Fusion spares most instructions their trip to memory, so that seems much faster than it is."""
    return Rates(target.units * target.vector_bytes * 2, target.units * 50, 0.1, 40, takes_all_cores=True)


class KernelDevice(Device):
    takes_open_sizes = fuses = True

    def __init__(self, name: str, target: Target, identity: str) -> None:
        """`identity` names the hardware and whatever builds the kernels."""
        self.name, self.target, self.tuning = name, target, Tuning(identity)
        # The constants that any step uses, by where they lie on the host. Their arrays keep those places taken.
        self._constants: weakref.WeakValueDictionary[Hashable, Resident] = weakref.WeakValueDictionary()
        self._arrays: weakref.WeakKeyDictionary[Resident, Array] = weakref.WeakKeyDictionary()

    @abstractmethod
    def resident(self, array: Array) -> Resident:
        """An array of numbers on the device. One that is read-only need not be copied."""

    def keep(self, array: Array) -> Stored:
        """A model's weights are read-only, and all the states that hold them share one copy."""
        if array.dtype.kind == "T":
            return array
        return self.resident(array) if array.flags.writeable or not all(array.strides) else self._constant(array)

    def _constant(self, array: Array) -> Resident:
        place = (array.ctypes.data, array.dtype, array.shape, array.strides)
        if (constant := self._constants.get(place)) is None:
            (read_only := array.view()).flags.writeable = False
            constant = self._constants[place] = self.resident(read_only)
            self._arrays[constant] = array
        return constant

    @abstractmethod
    def load(self, compiled: Compiled) -> CompiledStep:
        """Builds the kernels."""

    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable:
        program, lifetimes, constants = lift_constants(program, lifetimes)
        compiled = self.compiled(program, lifetimes)
        require_room(program, compiled.footprint({}), self)
        step = self.load(compiled)
        step.constants = [self._constant(value) for value in constants]
        return step

    def compiled(self, program: Program, lifetimes: Lifetimes) -> Compiled:
        def afresh() -> Compiled:
            from tfl.devices.compiler.pipeline import compile_step

            choose, most_bytes = self.tuning.chooser(), int(_USABLE_SHARE * self.memory_bytes)
            return compile_step(program, lifetimes, self.target, choose, bool(self.tuning.trial), most_bytes)

        return afresh() if self.tuning.trial else self._cache(program, lifetimes).found_or(afresh)

    def has_compiled(self, program: Program, lifetimes: Lifetimes, sizes: Mapping[str, int]) -> bool:
        return self._cache(*lift_constants(program, lifetimes)[:2]).find(sizes) is not None

    def _cache(self, program: Program, lifetimes: Lifetimes) -> StepCache:
        return StepCache(program, lifetimes, (self.target, self.tuning.winners, self.memory_bytes))

    def tune(self, time_kernels: Callable[[], Sequence[Timing]]) -> int:
        return self.tuning.search(time_kernels)
