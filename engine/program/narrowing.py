"""Computes only one position along an axis, where that is all that is used.

A classifier reads the first token of an encoder's result. So its last layer needs keys and values for every token, but
queries, and all that follows them, for that one alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tfl.engine.program.ir import Instr, Program, Tensor, copy_instr, rewritten
from tfl.engine.program.open_sizes import is_open, same
from tfl.engine.program.primitives import slice_axis, with_size


class _Position(NamedTuple):
    axis: int
    at: int


_Wants = list[_Position | None]  # For each operand. None stands for all of it.


def narrow_to_used_positions(program: Program) -> Program:
    # A slice's gradient is padded to the whole again. The backward pass is then wide, and row_chunks.py serves better.
    padded = [instr.output.shape for instr in program.instrs if instr.prim == "pad"]
    picks = {
        instr
        for instr in program.instrs
        if _is_one_position(instr) and not any(same(shape, instr.inputs[0].shape) for shape in padded)
    }
    if not picks:
        return program
    used: dict[Tensor, _Position | None] = dict.fromkeys(program.outputs)
    narrowed: dict[Instr, _Wants] = {}
    for instr in reversed(program.instrs):
        position = used.get(instr.outputs[0]) if len(instr.outputs) == 1 else None
        if position and (wants := _wants(instr, position)):
            narrowed[instr] = wants
        else:
            used |= dict.fromkeys(instr.outputs)
            is_pick = instr in picks
            wants = [_Position(instr.attrs["axis"], instr.attrs["start"])] if is_pick else [None] * len(instr.inputs)
        for x, want in zip(instr.inputs, wants, strict=True):
            used[x] = want if used.get(x, want) == want else None
    if not any(instr.prim == "dot" for instr in narrowed):  # Fusion already spares the rest.
        return program

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if instr not in narrowed:
            is_done = instr.prim == "slice" and instr.inputs[0].producer in narrowed
            return inputs if is_done else copy_instr(instr, inputs)
        parts = [
            new if want is None or old.producer in narrowed else slice_axis(new, want.axis, want.at, 1)
            for old, new, want in zip(instr.inputs, inputs, narrowed[instr], strict=True)
        ]
        position = used[instr.output]
        assert position is not None
        result = Tensor(instr.output.dtype, with_size(instr.output.shape, position.axis, 1))
        return Instr(instr.prim, parts, [result], instr.attrs).outputs

    return rewritten(program, rewrite)


def _is_one_position(instr: Instr) -> bool:
    if instr.prim != "slice" or is_open(instr.attrs["start"]):
        return False
    return same(instr.output.shape[instr.attrs["axis"]], 1) and not same(instr.inputs[0].shape[instr.attrs["axis"]], 1)


def _wants(instr: Instr, position: _Position) -> _Wants | None:
    """What one position of the result takes of each operand, or None if the instruction cannot be narrowed."""
    result, (axis, index) = instr.output, position
    axes: list[int | None]
    if instr.prim.is_elementwise or instr.prim == "broadcast":
        aligned = ((x, axis - result.rank + x.rank) for x in instr.inputs)
        axes = [own if own >= 0 and not same(x.shape[own], 1) else None for x, own in aligned]
    elif instr.prim == "dot":
        *operands, labels = instr.attrs["labels"]
        axes = [own.index(labels[axis]) if labels[axis] in own else None for own in operands]
    elif instr.prim == "reduce":
        axes = [[own for own in range(instr.inputs[0].rank) if own not in instr.attrs["axes"]][axis]]
    elif instr.prim == "transpose":
        axes = [instr.attrs["order"][axis]]
    elif instr.prim == "reshape":
        shape, before = instr.inputs[0].shape, math.prod(result.shape[:axis])
        kept = (
            i for i, size in enumerate(shape) if same(size, result.shape[axis]) and same(math.prod(shape[:i]), before)
        )
        if (found := next(kept, None)) is None:
            return None
        axes = [found]
    else:
        return None
    if any(
        own is not None and not same(x.shape[own], result.shape[axis])
        for x, own in zip(instr.inputs, axes, strict=True)
    ):
        return None  # An open size may turn out to be a 1 that is repeated.
    return [None if own is None else _Position(own, index) for own in axes]
