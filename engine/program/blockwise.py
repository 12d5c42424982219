"""Computes large results that depend only on their elements' positions, as random weights do, a block at a time.

Whole, each step of the formula would be an array as large as the result, and far from any cache.
"""

from __future__ import annotations

from tfl.engine.program import primitives as p
from tfl.engine.program.control import scan, slice_of
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.elementwise import cast
from tfl.engine.program.ir import Instr, Program, Tensor, ancestors, emit, next_serial, on_behalf_of

_BLOCK = 2**19  # Elements.


def in_blocks(program: Program) -> Program:
    return Program(program.inputs, [_in_blocks(output) for output in program.outputs])


def _in_blocks(result: Tensor) -> Tensor:
    if result.size < 2 * _BLOCK or result.dtype.kind == "T":
        return result
    formula = [instr for instr in ancestors([result]) if instr.output.size != 1]
    made = {instr.output for instr in formula}
    if result not in made or not all(_goes_by_position(instr, result.size, made) for instr in formula):
        return result
    count, since = ceil_div(result.size, _BLOCK), next_serial()
    block = slice_of(p.iota(count))
    parts: dict[Tensor, Tensor] = {}
    for instr in formula:
        with on_behalf_of(instr.origin):
            operands, dtype = [parts.get(x) or p.reshape(x, ()) for x in instr.inputs], instr.output.dtype
            if instr.prim == "iota":
                parts[instr.output] = p.iota(_BLOCK, dtype) + cast(block.parameter, dtype) * _BLOCK
            elif instr.prim == "reshape":
                parts[instr.output] = operands[0]
            else:
                parts[instr.output] = emit(instr.prim, operands, dtype, (_BLOCK,), **instr.attrs)
    with on_behalf_of(formula[-1].origin):
        _, (blocks,) = scan([], [block], [parts[result]], count, since)
        return p.reshape(p.slice_axis(p.reshape(blocks, [count * _BLOCK]), 0, 0, result.size), result.shape)


def _goes_by_position(instr: Instr, size: int, made: set[Tensor]) -> bool:
    is_simple = instr.prim.is_elementwise or instr.prim in ("iota", "reshape")
    return is_simple and instr.output.size == size and all(x in made or x.size == 1 for x in instr.inputs)
