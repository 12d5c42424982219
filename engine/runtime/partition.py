"""Cuts a Program into segments, each of which one device compiles whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfl.engine.graph.nodes import error_at
from tfl.engine.program.cost import peak_bytes
from tfl.engine.program.dims import format_shape
from tfl.engine.program.ir import Instr, Program, Tensor, all_instrs, bodies
from tfl.engine.runtime.device import Device, Devices, Executable, Lifetimes, Stored, Timing
from tfl.graphio.diagnostics import TflError, byte_size

_SOURCES = ("constant", "iota")  # Made again in each segment that uses them.


class Segment(NamedTuple):
    device: Device
    program: Program
    executable: Executable


class Plan:
    """Compiled segments, in an order in which they can run."""

    def __init__(self, program: Program, devices: Devices, preferred: Device, lifetimes: Lifetimes) -> None:
        self.program = program
        self.device = preferred
        self.fallbacks: list[Instr] = []  # What the chosen device lacks.
        placement = {instr: self._place(instr, devices) for instr in program.instrs if instr.prim not in _SOURCES}
        self.segments = []
        fetched = {tensor for i, tensor in enumerate(program.outputs) if i not in lifetimes.resident}
        steady = {program.inputs[i] for i in lifetimes.steady}
        for device, part in _cut(program, placement, preferred, devices.host):
            _check_memory(part, device)
            stays = [i for i, tensor in enumerate(part.outputs) if tensor not in fetched]
            own = Lifetimes(stays, [i for i, tensor in enumerate(part.inputs) if tensor in steady])
            self.segments.append(Segment(device, part, device.compile(part, lifetimes if part is program else own)))

    def _place(self, instr: Instr, devices: Devices) -> Device:
        asked = instr.origin and instr.origin.device
        try:
            device = self.device if not asked or self.device.name.split(":")[0] == asked else devices.named(asked)
        except TflError as error:
            raise error_at(instr.origin, error.first.message, error.first.help, "device") from None
        lacking = [
            inner
            for inner in (instr, *(i for body in bodies(instr) for i in all_instrs(body)))
            if not device.supports(inner)
        ]
        self.fallbacks += lacking
        return devices.host if lacking else device

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        if self.segments[0].program is self.program:
            return self.segments[0].executable.run(inputs, timings)
        values = dict(zip(self.program.inputs, inputs, strict=True))
        for _, program, executable in self.segments:
            results = executable.run([values[tensor] for tensor in program.inputs], timings)
            values.update(zip(program.outputs, results, strict=True))
        return [values[tensor] for tensor in self.program.outputs]


def _cut(
    program: Program, placement: Mapping[Instr, Device], preferred: Device, host: Device
) -> list[tuple[Device, Program]]:
    """Puts each instruction in the earliest segment of its device that has its inputs, which keeps segments few."""
    sources = [tensor for tensor in program.outputs if tensor.prim in _SOURCES]
    if set(placement.values()) <= {preferred} and all(preferred.supports(t.producer) for t in sources if t.producer):
        return [(preferred, program)]
    devices: list[Device] = []
    inputs: list[dict[Tensor, None]] = []
    segment_of: dict[Tensor, int] = {}
    for instr, device in placement.items():
        earliest = max((segment_of.get(tensor, 0) for tensor in instr.inputs), default=0)
        index = next((i for i in range(earliest, len(devices)) if devices[i] is device), len(devices))
        if index == len(devices):
            devices.append(device)
            inputs.append({})
        inputs[index] |= {t: None for t in instr.inputs if t.prim not in _SOURCES and segment_of.get(t) != index}
        segment_of |= dict.fromkeys(instr.outputs, index)
    outputs: list[list[Tensor]] = [[] for _ in devices]
    for tensor in dict.fromkeys([*(tensor for needed in inputs for tensor in needed), *program.outputs]):
        if tensor in segment_of:
            outputs[segment_of[tensor]].append(tensor)
    parts = [
        (device, Program(list(needs), gives)) for device, needs, gives in zip(devices, inputs, outputs, strict=True)
    ]
    return [*parts, (host, Program([], sources))] if sources else parts


def _check_memory(program: Program, device: Device) -> None:
    peak, largest = peak_bytes(program)
    too_large = largest is not None and largest.output.nbytes > device.largest_tensor_bytes
    if largest and (too_large or peak > device.memory_bytes):
        name, shape = largest.origin.name if largest.origin else "a result", format_shape(largest.output.shape)
        need, have = (largest.output.nbytes, device.largest_tensor_bytes) if too_large else (peak, device.memory_bytes)
        message = (
            f"{name}, of shape {shape}, needs {byte_size(need)} of memory"
            f"{'' if too_large else ' with the rest of the step'}, and {device.name} allows {byte_size(have)}"
        )
        raise error_at(largest.origin, message, "use a smaller shape or batch", "memory")
