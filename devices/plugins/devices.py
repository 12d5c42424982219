"""A plugin's device, and the adapter that lets the engine use it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.devices.numpy.device import Interpreter
from tfl.engine.graph.nodes import error_at
from tfl.engine.ops.plugged import TensorType
from tfl.engine.program import cost
from tfl.engine.program.calls import callee_of
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.program.ir import Instr, Program, Tensor, bodies, copy_instr
from tfl.engine.runtime import device as engine
from tfl.engine.runtime.device import Executable, Lifetimes, Rates, Resident, Stored, Timing, to_host
from tfl.graphio.diagnostics import TflError


class Instruction(NamedTuple):
    """A primitive, or a plugin's op, with one result."""

    name: str
    operands: Sequence[TensorType]
    result: TensorType
    attributes: Mapping[str, Any]
    reference: Callable[..., Array]  # What it means, as a function of numpy arrays.


class Device:
    """What a plugin subclasses. A buffer is whatever the device keeps a tensor in; it is never changed."""

    description = ""
    memory_bytes = 2**33
    gflops = 10.0

    def __init__(self, index: int) -> None:
        self.index = index

    def upload(self, array: Array) -> Any:
        return array

    def download(self, buffer: Any) -> Array:
        return np.asarray(buffer)

    def compile(self, instruction: Instruction) -> Callable[..., Any] | None:
        """A function from the operands' buffers to the result's. With None, numpy runs the instruction."""
        return None


KINDS: dict[str, type[Device]] = {}
REGISTERED: list[object] = []  # Every op, kernel and device that plugins have added.


class _Buffer(Resident):
    def __init__(self, device: Device, buffer: Any, dtype: DType, shape: Shape) -> None:
        self.device, self.buffer, self.dtype, self.shape = device, buffer, dtype, shape

    def to_host(self) -> Array:
        return np.asarray(self.device.download(self.buffer), self.dtype).reshape(self.shape)


class PluggedDevice(engine.Device):
    hardware_kind = "plugin"

    def __init__(self, kind: str, index: int) -> None:
        self.name = f"{kind}:{index}"
        try:
            self.device = KINDS[kind](index)
        except Exception as error:
            raise TflError(f"{self.name} cannot be opened: {error}", code="device") from error
        self.memory_bytes = self.largest_tensor_bytes = self.device.memory_bytes
        self.rates = Rates(self.device.gflops, self.device.gflops / 10, 2, 20, in_host_memory=False)

    @property
    def hardware(self) -> str:
        return self.device.description or self.name

    def kernel(self, instr: Instr) -> Callable[..., Any] | None:
        callee = callee_of(instr)
        if callee and self.kind in callee.kernels:
            return lambda *buffers: callee.kernels[self.kind](*buffers)[0]
        if len(instr.outputs) > 1 or bodies(instr) or instr.prim == "split" or (callee and callee.is_collective):
            return None
        types = [TensorType(tensor.dtype, tensor.shape) for tensor in (*instr.inputs, instr.output)]
        name, attributes = (callee.name, {}) if callee else (instr.prim, instr.attrs)
        try:
            return self.device.compile(Instruction(name, types[:-1], types[-1], attributes, _reference(instr)))
        except Exception as error:
            raise _failure(self.name, instr, error) from error

    def supports(self, instr: Instr) -> bool:
        return instr.prim.is_source or self.kernel(instr) is not None

    def keep(self, array: Array) -> Stored:
        return _Buffer(self.device, self.device.upload(array), array.dtype, array.shape)

    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable:
        return _PluggedStep(self, program, lifetimes)


def _reference(instr: Instr) -> Callable[..., Array]:
    operands = [tensor.like() for tensor in instr.inputs]
    interpreter = Interpreter(Program(operands, copy_instr(instr, operands)), "numpy")
    return lambda *arrays: to_host(interpreter.run(arrays)[0])


def _failure(device: str, instr: Instr, error: Exception) -> TflError:
    message = f"{device} failed in {instr.origin.name if instr.origin else instr.prim}: {type(error).__name__}: {error}"
    return error if isinstance(error, TflError) else error_at(instr.origin, message, code="plugin")


class _PluggedStep(Executable):
    def __init__(self, owner: PluggedDevice, program: Program, lifetimes: Lifetimes) -> None:
        self.name, self.device, self.program, self.resident = owner.name, owner.device, program, lifetimes.resident
        self.constants = {i.output: self.device.upload(_reference(i)()) for i in program.instrs if i.prim.is_source}
        self.steps = [(i, kernel) for i in program.instrs if not i.prim.is_source and (kernel := owner.kernel(i))]
        kept = set(program.outputs)
        self.last_use = {tensor: instr for instr in program.instrs for tensor in instr.inputs if tensor not in kept}
        self.kernels, self.peak_bytes = len(self.steps), cost.peak_bytes(program)[0]

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        device = self.device
        buffers: dict[Tensor, Any] = self.constants | {
            tensor: value.buffer if type(value) is _Buffer and value.device is device else device.upload(to_host(value))
            for tensor, value in zip(self.program.inputs, inputs, strict=True)
        }
        for instr, kernel in self.steps:
            start = time.perf_counter()
            try:
                buffers[instr.output] = kernel(*[buffers[tensor] for tensor in instr.inputs])
            except Exception as error:
                raise _failure(self.name, instr, error) from error
            for tensor in instr.inputs:
                if self.last_use.get(tensor) is instr:
                    buffers.pop(tensor, None)
            if timings is not None:
                nodes = (instr.origin.name,) if instr.origin else ()
                timings.append(
                    Timing(instr.prim, self.name, nodes, start, time.perf_counter(), cost.instr_flops(instr))
                )
        results = [_Buffer(device, buffers[tensor], tensor.dtype, tensor.shape) for tensor in self.program.outputs]
        return [result if i in self.resident else result.to_host() for i, result in enumerate(results)]
