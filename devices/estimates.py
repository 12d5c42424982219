"""Whether compiling for OpenCL will be paid back. The figures are rough ones for a CPU; only their order matters."""

from __future__ import annotations

from typing import NamedTuple

from tfl.engine.program import cost
from tfl.engine.program.ir import Program, bodies

_NO_PASS = (*cost.VIEWS, "dot")  # These make no pass over memory of their own.
_UNKNOWN_ITERATIONS = 100  # Of a while loop.


class _Rates(NamedTuple):
    step: float  # Seconds for each step, instruction, element, and FLOP of a contraction.
    instruction: float
    element: float
    flop: float


_NUMPY = _Rates(2e-5, 2e-6, 1e-9, 0.8e-11)
_OPENCL = _Rates(7e-5, 0.3e-6, 1.5e-10, 0.6e-11)
_START_SECONDS = 0.9
_COMPILE_SECONDS_PER_INSTRUCTION = 0.004


def _seconds(program: Program, rates: _Rates) -> float:
    total = 0.0
    for instr in program.instrs:
        if inner := bodies(instr):
            repeats = (
                cost.iterations(instr)
                if instr.prim != "while"
                else min(instr.attrs["limit"] or 2**31, _UNKNOWN_ITERATIONS)
            )
            waits = rates.step / 2 if instr.prim != "scan" else 0.0
            total += repeats * (waits + max(_seconds(body, rates) for body in inner))
        elif instr.prim != "constant":
            elements = 0 if instr.prim in _NO_PASS else sum(tensor.size for tensor in (*instr.inputs, instr.output)) / 2
            total += rates.instruction + elements * rates.element + cost.contraction_flops(instr) * rates.flop
    return total


def opencl_pays(program: Program, steps: int) -> bool:
    on_numpy = steps * (_NUMPY.step + _seconds(program, _NUMPY))
    compiling = _START_SECONDS + _COMPILE_SECONDS_PER_INSTRUCTION * len(program.instrs)
    return on_numpy > compiling and on_numpy > compiling + steps * (_OPENCL.step + _seconds(program, _OPENCL))
