"""Runs a Program one numpy call at a time."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.devices.host.cores import host_memory_bytes, processor_name, usable_cores
from tfl.devices.numpy.blas import is_worth_sharing, one_blas_thread, shared_matmul
from tfl.devices.numpy.threads import BLOCK, in_blocks
from tfl.engine.graph.nodes import error_at
from tfl.engine.program import cost
from tfl.engine.program.convolution import expand_convolution
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, INT32, Array
from tfl.engine.program.ir import Instr, Origin, Program, Tensor, all_instrs, ancestors, bodies, kernel_for, rewritten
from tfl.engine.program.primitives import dot_kernel
from tfl.engine.program.registry import Kernel, Kind
from tfl.engine.runtime.device import Device, Executable, Lifetimes, Rates, Stored, Timing, viewed

_SLOW_INTEGER_FLOPS = 100_000
_UNTHREADED_ELEMENTS = 1024  # No BLAS library starts threads for smaller matrices, and finding it takes milliseconds.


class NumpyDevice(Device):
    description = f"numpy {np.__version__}"

    def __init__(self, name: str = "numpy") -> None:
        self.name = name
        self.rates = Rates(gflops=35 * usable_cores(), gb_per_s=10, instruction_us=2, segment_us=20)
        self.memory_bytes = self.largest_tensor_bytes = host_memory_bytes()

    @property
    def hardware(self) -> str:
        return f"{processor_name()}, {self.description}"

    def supports(self, instr: Instr) -> bool:
        return True

    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable:
        return Interpreter(program, self.name)


class Interpreter(Executable):
    """Resolves each instruction to a function and to slots once; a run is then a plain loop."""

    def __init__(self, program: Program, device: str) -> None:
        if any(instr.prim.is_convolution for instr in program.instrs):
            program = rewritten(program, expand_convolution)
        self.device = device
        self.peak_bytes = cost.peak_bytes(program)[0]
        slots: dict[Tensor, int] = {tensor: i for i, tensor in enumerate(program.inputs)}
        self.blank: list[Any] = []
        last_use = {tensor: instr for instr in program.instrs for tensor in instr.inputs}
        kept = set(program.outputs)
        self.steps: list[tuple[Instr, Kernel, list[int], int | slice, list[int]]] = []
        for instr in program.instrs:
            first = len(program.inputs) + len(self.blank)
            slots.update(zip(instr.outputs, range(first, first + len(instr.outputs)), strict=True))
            self.blank += [output.value for output in instr.outputs]
            if instr.prim != "constant":
                target = slice(first, first + len(instr.outputs)) if instr.prim.gives_list else first
                dead = [slots[tensor] for tensor in instr.inputs if last_use[tensor] is instr and tensor not in kept]
                self.steps.append(
                    (instr, self._kernel(instr), [slots[tensor] for tensor in instr.inputs], target, dead)
                )
        self.outputs = [slots[tensor] for tensor in program.outputs]
        self.kernels = len(self.steps)
        self.uses_blas = any(map(_is_large_linear_algebra, all_instrs(program)))

    def _kernel(self, instr: Instr) -> Kernel:
        if bodies(instr):
            return kernel_for(instr, bodies=[Interpreter(body, self.device).call for body in bodies(instr)])
        if instr.prim == "dot" and instr.output.dtype == INT32 and cost.contraction_flops(instr) > _SLOW_INTEGER_FLOPS:
            return dot_kernel(instr, _integer_matmul)
        if instr.prim == "dot" and is_worth_sharing(
            cost.contraction_flops(instr) // 2, sum(x.size for x in instr.inputs)
        ):
            return dot_kernel(instr, shared_matmul)
        if instr.prim == "threefry" and instr.output.size > BLOCK:
            return functools.partial(in_blocks, kernel_for(instr), instr.output.dtype, instr.output.shape)
        return kernel_for(instr)

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        with np.errstate(all="ignore"), one_blas_thread() if self.uses_blas else contextlib.nullcontext():
            return [np.asarray(value) for value in self.call([viewed(value) for value in inputs], timings)]

    def call(self, inputs: Sequence[Array], timings: list[Timing] | None = None) -> list[Array]:
        values = [*inputs, *self.blank]
        for instr, kernel, arguments, target, dead in self.steps:
            start = 0.0 if timings is None else time.perf_counter()
            try:
                values[target] = kernel(*[values[slot] for slot in arguments])
            except MemoryError:
                message = f"there is not enough memory for {instr.origin.name if instr.origin else 'the step'}"
                raise error_at(instr.origin, message, "use a smaller shape or batch", "memory") from None
            for slot in dead:
                values[slot] = None
            if timings is not None:
                end, origin = time.perf_counter(), _origin_of(instr)
                nodes = (origin.name,) if origin else ()
                timings.append(Timing(instr.prim, self.device, nodes, start, end, cost.instr_flops(instr)))
        return [values[slot] for slot in self.outputs]


def _integer_matmul(a: Array, b: Array) -> Array:
    """numpy has BLAS only for floats, which are exact for the small integers of a quantized model."""
    largest = math.prod(max(-int(x.min()), int(x.max())) for x in (a, b)) * a.shape[-1]
    if largest >= 2**31:
        return np.asarray(np.matmul(a, b))
    dtype = FLOAT32 if largest <= 2**24 else FLOAT64
    return np.asarray(np.matmul(a.astype(dtype), b.astype(dtype)), INT32)


def _origin_of(instr: Instr) -> Origin | None:
    """What gathers the checks of several nodes belongs to none, and is counted for the last of them."""
    return instr.origin or next((x.origin for x in reversed(ancestors(instr.outputs)) if x.origin), None)


def _is_large_linear_algebra(instr: Instr) -> bool:
    may_call_blas = instr.prim.kind in (Kind.DOT, Kind.DECOMPOSITION)
    return may_call_blas and any(x.size >= _UNTHREADED_ELEMENTS for x in (*instr.inputs, *instr.outputs))
