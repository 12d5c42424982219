"""What all ways of running a compiled step share: the set-up, and loops and branches where Python drives them."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Var
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.target import Command, Kernel
from tfl.engine.program.sizes import value_of as size_of
from tfl.engine.runtime.device import Executable, Footprint, Stored, Timing
from tfl.engine.runtime.execution.memory_limits import lack_of_memory
from tfl.graphio.diagnostics import TflError


class CompiledStep(Executable):
    faults: tuple[type[Exception], ...] = ()  # What the device raises when it fails.

    def __init__(self, compiled: Compiled, device: str) -> None:
        self.compiled, self.device = compiled, device
        self.kernels, self.peak_bytes = compiled.launches, compiled.peak_bytes
        self.overwrites = compiled.overwrites
        self.constants: list[Stored] = []  # The last inputs, which the caller does not give.
        self.sizes: Mapping[str, int] = {}
        self.shapes = {output.position: output.shape for output in compiled.outputs}
        self.timings: list[Timing] | None = None
        self._set_up_with: list[Stored] | None = None

    @abstractmethod
    def bind(self, inputs: Sequence[Stored], results: list[Any]) -> None:
        """Points the kernels at the inputs, and at new outputs, which it puts in `results`."""

    @abstractmethod
    def perform(self, commands: Sequence[Command]) -> None: ...

    @abstractmethod
    def finish(self, results: list[Any]) -> None:
        """Waits until the results are there."""

    @abstractmethod
    def read_flag(self, region: Region, offset: int) -> bool: ...

    @abstractmethod
    def set_counter(self, counter: Var, value: int) -> None:
        """Tells the kernels which iteration it is of a loop that Python drives."""

    def set_up(self, inputs: Sequence[Stored]) -> None:
        """Computes what depends only on the steady inputs."""
        self.perform(self.compiled.setup)

    def resize(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.shapes = {output.position: tuple(map(self.sized, output.shape)) for output in self.compiled.outputs}

    def footprint(self, sizes: Mapping[str, int]) -> Footprint:
        return self.compiled.footprint(sizes)

    @property
    def launches(self) -> int:
        return self._count([*self.compiled.commands, *self.compiled.commit])

    def _count(self, commands: Sequence[Command]) -> int:
        """Only running can tell how often a `while` goes round, so it counts once."""
        loops = [command for command in commands if isinstance(command, Control)]
        turns = [self.sized(loop.limit or 0) if loop.kind == "scan" else 1 for loop in loops]
        inner = [count * max(map(self._count, loop.bodies)) for loop, count in zip(loops, turns, strict=True)]
        return len(commands) - len(loops) + sum(inner)

    def sized(self, size: int) -> int:
        return size_of(size, self.sizes)

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        compiled, self.timings = self.compiled, timings
        inputs = [*inputs, *self.constants] if self.constants else inputs
        results: list[Any] = list(compiled.constant_outputs)
        try:
            self.bind(inputs, results)
            if compiled.setup:
                steady = list(map(inputs.__getitem__, compiled.steady_inputs))
                if self._set_up_with is None or not all(map(operator.is_, steady, self._set_up_with)):
                    self._set_up_with = None
                    self.set_up(inputs)
                    self._set_up_with = steady
            self.perform(compiled.commands)
            self.finish(results)
        except (MemoryError, OSError) as error:
            raise self.failure(error) from None
        except self.faults as error:
            raise self.failure(error) from None
        return results

    def failure(self, error: Exception) -> TflError:
        other = TflError(f"{self.device} failed: {error}", help="try a smaller batch, or --device numpy", code="device")
        return lack_of_memory(error, self.device) or other

    def note_time(self, kernel: Kernel, start: float, end: float) -> None:
        assert self.timings is not None
        name, flops = self.compiled.names[kernel.source], self.sized(kernel.flops)
        self.timings.append(
            Timing(name, self.device, kernel.nodes, start, end, flops, kernel.schedule, kernel.tuning_key)
        )

    def drive(self, control: Control[Kernel]) -> None:
        self.set_counter(control.counter, count := 0)
        if control.kind == "cond":
            self.perform(control.bodies[0 if self._holds(control, 0) else 1])
            return
        limit = None if control.limit is None else self.sized(control.limit)
        while count != limit and self._holds(control, count & control.counter_bits):
            self.perform(control.bodies[0])
            count += 1
            self.set_counter(control.counter, count & control.counter_bits)

    def _holds(self, control: Control[Kernel], counter: int) -> bool:
        return control.flag is None or self.read_flag(control.flag.buffer, counter)
