"""Whether compiling a step will be paid back. The figures are rough ones for a CPU; only their order matters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from tfl.engine.program import cost
from tfl.engine.program.ir import Instr, Program, bodies
from tfl.engine.program.registry import Kind, names_of

_NO_PASS = names_of(Kind.SOURCE, Kind.VIEW, Kind.DOT)  # These make no pass over memory of their own.
_UNKNOWN_ITERATIONS = 100  # Of a while loop.
_USES_OF_A_FORM = 4  # About how many different places in kernels have one primitive on the same shapes.


class Costs(NamedTuple):
    """In seconds."""

    step: float
    instruction: float
    element: float
    flop: float  # Of a contraction.
    decision: float  # Of a `while` or a `cond`.
    start: float = 0  # To compile anything at all.
    compiled_instruction: float = 0
    repeated_instruction: float = 0  # For one whose kernel is there already, as those of a model's later layers are.


_NUMPY = Costs(2e-5, 2e-6, 1e-9, 0.8e-11, 1e-5)
OPENCL = Costs(7e-5, 0.3e-6, 1.5e-10, 0.6e-11, 3.5e-5, 0.9, 0.004, 1e-4)
CPU = Costs(2e-5, 0.01e-6, 1.5e-10, 0.6e-11, 1e-8, 0.3, 0.004, 1e-4)
CACHED = CPU._replace(start=0.03, compiled_instruction=5e-5, repeated_instruction=5e-5)


def _distinct(program: Program) -> Counter[Instr]:
    """One instruction of each form, with how many there are like it."""
    first: dict[Hashable, Instr] = {}

    def form(instr: Instr) -> Hashable:
        types = [(tensor.dtype, tensor.shape) for tensor in instr.inputs + instr.outputs]
        return instr if bodies(instr) else (instr.prim, repr(instr.attrs) if instr.attrs else None, *types)

    return Counter([first.setdefault(form(instr), instr) for instr in program.instrs])


def _seconds(instrs: Counter[Instr], costs: Costs) -> float:
    return sum(count * _seconds_of(instr, costs) for instr, count in instrs.items() if instr.prim != "constant")


def _seconds_of(instr: Instr, costs: Costs) -> float:
    if inner := bodies(instr):
        is_open_ended = instr.prim == "while"
        repeats = (instr.attrs["limit"] or _UNKNOWN_ITERATIONS) if is_open_ended else cost.iterations(instr)
        repeats = min(repeats, _UNKNOWN_ITERATIONS) if is_open_ended else repeats
        deciding = 0.0 if instr.prim == "scan" else costs.decision
        return repeats * (deciding + max(_seconds(_distinct(body), costs) for body in inner))
    elements = 0 if instr.prim in _NO_PASS else sum(tensor.size for tensor in (*instr.inputs, instr.output)) / 2
    return costs.instruction + elements * costs.element + cost.contraction_flops(instr) * costs.flop


class Estimate:
    def __init__(self, program: Program) -> None:
        self.program, self.instrs = program, _distinct(program)
        self.on_numpy = _NUMPY.step + _seconds(self.instrs, _NUMPY)

    def compile_seconds(self, costs: Costs) -> float:
        count = len(self.program.instrs)
        new = min(count, _USES_OF_A_FORM * len(self.instrs))
        return costs.start + costs.compiled_instruction * new + costs.repeated_instruction * (count - new)

    def fits_unfused(self, memory_bytes: int) -> bool:
        """Whether numpy, which stores every result, can run the step."""
        all_results = sum(count * instr.output.nbytes for instr, count in self.instrs.items())
        return all_results <= memory_bytes or cost.peak_bytes(self.program)[0] <= memory_bytes  # That is far slower.

    def pays(self, steps: int, costs: Costs) -> bool:
        left = steps * self.on_numpy - self.compile_seconds(costs)
        return left > 0 and left > steps * (costs.step + _seconds(self.instrs, costs))
