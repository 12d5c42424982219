"""Whether compiling a step will be paid back. The figures are rough ones for a CPU; only their order matters."""

from __future__ import annotations

from typing import NamedTuple

from tfl.engine.program import cost
from tfl.engine.program.ir import Program, bodies
from tfl.engine.program.registry import Kind, names_of

_NO_PASS = names_of(Kind.SOURCE, Kind.VIEW, Kind.DOT)  # These make no pass over memory of their own.
_UNKNOWN_ITERATIONS = 100  # Of a while loop.


class Costs(NamedTuple):
    """In seconds."""

    step: float
    instruction: float
    element: float
    flop: float  # Of a contraction.
    decision: float  # Of a `while` or a `cond`.
    start: float = 0  # To compile anything at all, and for each instruction.
    compiled_instruction: float = 0


_NUMPY = Costs(2e-5, 2e-6, 1e-9, 0.8e-11, 1e-5)
OPENCL = Costs(7e-5, 0.3e-6, 1.5e-10, 0.6e-11, 3.5e-5, 0.9, 0.004)
CPU = Costs(2e-5, 0.01e-6, 1.5e-10, 0.6e-11, 1e-8, 0.3, 0.004)
CACHED = CPU._replace(start=0.03, compiled_instruction=5e-5)


def _seconds(program: Program, costs: Costs) -> float:
    total = 0.0
    for instr in program.instrs:
        if inner := bodies(instr):
            is_open_ended = instr.prim == "while"
            repeats = (instr.attrs["limit"] or _UNKNOWN_ITERATIONS) if is_open_ended else cost.iterations(instr)
            repeats = min(repeats, _UNKNOWN_ITERATIONS) if is_open_ended else repeats
            deciding = 0.0 if instr.prim == "scan" else costs.decision
            total += repeats * (deciding + max(_seconds(body, costs) for body in inner))
        elif instr.prim != "constant":
            elements = 0 if instr.prim in _NO_PASS else sum(tensor.size for tensor in (*instr.inputs, instr.output)) / 2
            total += costs.instruction + elements * costs.element + cost.contraction_flops(instr) * costs.flop
    return total


class Estimate:
    def __init__(self, program: Program) -> None:
        self.program, self.on_numpy = program, _NUMPY.step + _seconds(program, _NUMPY)

    def compile_seconds(self, costs: Costs) -> float:
        return costs.start + costs.compiled_instruction * len(self.program.instrs)

    def fits_unfused(self, memory_bytes: int) -> bool:
        """Whether numpy, which stores every result, can run the step."""
        all_results = sum(instr.output.nbytes for instr in self.program.instrs)  # Far quicker to find than the peak.
        return all_results <= memory_bytes or cost.peak_bytes(self.program)[0] <= memory_bytes

    def pays(self, steps: int, costs: Costs) -> bool:
        left = steps * self.on_numpy - self.compile_seconds(costs)
        return left > 0 and left > steps * (costs.step + _seconds(self.program, costs))
