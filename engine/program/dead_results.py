"""Drops the results of loops and branches that nothing uses, and with them the work and memory behind them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from tfl.engine.program.ir import Instr, Program, Tensor, bodies, copy_instr, rewritten


def prune_loops(program: Program) -> Program:
    if not any(map(bodies, program.instrs)):
        return program
    live = set(program.outputs)
    plans: dict[Instr, tuple[list[Program], list[bool], list[bool]]] = {}
    for instr in reversed(program.instrs):
        needed = [output in live for output in instr.outputs]
        if any(needed) and bodies(instr):
            plans[instr] = _plan(instr, needed)
            live.update(compress(instr.inputs, plans[instr][1]))
        elif any(needed):
            live.update(instr.inputs)

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if instr not in plans:
            return copy_instr(instr, inputs)
        new_bodies, keep_inputs, keep_outputs = plans[instr]
        attrs = {**instr.attrs, "bodies": new_bodies}
        carried, sliced = instr.carried, instr.sliced
        counts = {"carried": sum(keep_inputs[:carried]), "sliced": sum(keep_inputs[carried : carried + sliced])}
        attrs |= {key: count for key, count in counts.items() if key in attrs}
        outputs = [output.like() for output in instr.outputs]
        Instr(instr.prim, list(compress(inputs, keep_inputs)), list(compress(outputs, keep_outputs)), attrs)
        return outputs

    return rewritten(program, rewrite)


def _plan(instr: Instr, needed: list[bool]) -> tuple[list[Program], list[bool], list[bool]]:
    """The pruned bodies, and which operands and results stay."""
    carried = instr.carried
    if instr.prim == "while":
        needed[0] = True
    while True:  # A carried value is needed if anything needed reads it, in any later iteration.
        pruned = [prune_loops(Program(body.inputs, list(compress(body.outputs, needed)))) for body in bodies(instr)]
        used = [any(flags) for flags in zip(*(body.used_inputs() for body in pruned), strict=True)]
        used[:carried] = [reads or needs for reads, needs in zip(used[:carried], needed, strict=False)]
        if used[:carried] == needed[:carried]:
            break
        needed[:carried] = used[:carried]
    narrowed = [Program(list(compress(body.inputs, used)), body.outputs) for body in pruned]
    return narrowed, [True, *used] if instr.prim == "cond" else used, needed
