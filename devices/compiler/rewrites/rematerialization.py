"""Has a large backward pass compute elementwise results again, where it keeps their operands anyway.

A gated layer then keeps its two products, and not also their sigmoid, the gate and the gated result. That is no slower,
since a few operations take less time than a trip to memory and back.

    again  Its operand, read long after it was made. What is computed from it is not moved up to there.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

from tfl.devices.compiler.loops.storage import operation_cost, tensors_on_grid
from tfl.engine.program.ir import Instr, Program, Tensor, copy_instr, emit, rewritten
from tfl.engine.program.open_sizes import typical

_LEAST_BYTES = 2**27  # Of all that waits for the backward pass. Less may lie in a cache.
_MOST_COST = 20  # Two math functions and some arithmetic.
_READERS = ("dot", "reduce")  # Others, such as a convolution's padding, would make a further copy.


def with_rematerialization(program: Program) -> Program:
    weights = {instr.output for instr in program.instrs if instr.prim in ("constant", "decode")}
    unstored = tensors_on_grid(program) | weights
    late, waiting = _after_the_peak(program, unstored)
    if sum(typical(x.nbytes) for x in waiting) < _LEAST_BYTES:
        return program
    others = (instr for instr in late if not (instr.prim.is_elementwise or _is_view(instr) or instr.prim in _READERS))
    kept = {_viewed(x) for x in (*program.outputs, *(x for instr in others for x in instr.inputs))}
    redone: set[Tensor] = set()  # Those that wait no longer, and the steps on the way to them.
    for x in (instr.output for instr in program.instrs if instr.output in waiting and instr.output not in kept):
        redone |= _steps_to(x, waiting, redone, unstored)
    return _with_copies(program, set(late), redone) if redone else program


def _is_view(instr: Instr) -> bool:
    return instr.prim.is_view and len(instr.outputs) == 1


def _viewed(x: Tensor) -> Tensor:
    while x.producer and _is_view(x.producer):
        x = x.producer.inputs[0]
    return x


def _after_the_peak(program: Program, unstored: Collection[Tensor]) -> tuple[list[Instr], set[Tensor]]:
    """The instructions after the place where most is alive, and the earlier results that they use."""
    born = {x: time for time, instr in enumerate(program.instrs) for x in instr.outputs if x not in unstored}
    last = {own: time for time, instr in enumerate(program.instrs) for x in instr.inputs if (own := _viewed(x)) in born}
    changes = [0] * (len(program.instrs) + 1)
    for x, end in last.items():
        changes[born[x]] += (nbytes := typical(x.nbytes))
        changes[end] -= nbytes
    alive = list(itertools.accumulate(changes))
    peak = alive.index(max(alive))
    return program.instrs[peak + 1 :], {x for x, end in last.items() if born[x] <= peak < end}


def _steps_to(x: Tensor, waiting: set[Tensor], redone: set[Tensor], unstored: set[Tensor]) -> set[Tensor]:
    """The elementwise results that lead to `x` from what waits anyway, with `x`. Empty if there is no cheap way."""
    steps, cost, has_source = [x], 0, False
    for step in steps:  # It grows meanwhile.
        instr = step.producer
        if not instr or not instr.prim.is_elementwise or step in unstored or instr.prim == "threefry":
            return set()
        if (cost := cost + operation_cost(instr)) > _MOST_COST:
            return set()
        for operand in map(_viewed, instr.inputs):
            if operand in waiting and operand not in redone:
                has_source |= 4 * typical(operand.size) > typical(x.size)
            elif (operand in redone or 4 * typical(operand.size) > typical(x.size)) and operand not in steps:
                steps.append(operand)
    return set(steps) if has_source else set()


def _with_copies(program: Program, late: set[Instr], redone: set[Tensor]) -> Program:
    new: dict[Tensor, Tensor] = {}

    def again(x: Tensor) -> Tensor:
        if x.producer and _viewed(x) in redone:
            return copy_instr(x.producer, list(map(again, x.producer.inputs)))[0]
        return new[x] if not x.rank else emit("again", [new[x]], x.dtype, x.shape)

    once = functools.cache(again)  # A product needs its operand in memory. Each other user computes its own.

    def rewrite(instr: Instr, operands: list[Tensor]) -> Sequence[Tensor]:
        new.update(zip(instr.inputs, operands, strict=True))
        if instr in late and not _is_view(instr):
            copy = once if instr.prim == "dot" else again
            operands = [copy(x) if _viewed(x) in redone else new[x] for x in instr.inputs]
        return copy_instr(instr, operands)

    return rewritten(program, rewrite)
