"""Products with one side of only a few elements, as LoRA's are. They do little arithmetic for the memory they touch.

short_dot  A `dot` of few terms, which gets no memory: whatever uses an element sums it.
stored     Its operand, in memory of its own and in the order of its own axes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfl.devices.compiler.target import Target
from tfl.engine.program import primitives as p
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.ir import Instr, Program, Tensor, copy_instr, emit, rewritten, users_in
from tfl.engine.program.open_sizes import is_open, same, typical

_MOST_TERMS = 16
_LEAST_WIDTH = 4  # In vectors.


def with_thin_products(program: Program, target: Target) -> Program:
    lanes = target.lanes(FLOAT32)
    products = [instr for instr in program.instrs if instr.prim == "dot" and instr.output.dtype == FLOAT32]
    short = [instr for instr in products if _is_short(instr)]
    users = users_in(program) if short else {}
    added = {instr for instr in short if instr.output not in program.outputs and _joins_a_product(instr.output, users)}
    narrow = {instr for instr in products if instr not in added and _is_better_transposed(instr, lanes)}

    def rewrite(instr: Instr, operands: list[Tensor]) -> Sequence[Tensor]:
        if instr in added:
            return [_short_dot(instr, operands)]
        if instr in narrow:
            left, right, result = instr.attrs["labels"]
            return [p.transpose(p.dot(operands[0], operands[1], left, right, result[::-1]), [1, 0])]
        return copy_instr(instr, operands)

    return rewritten(program, rewrite) if added or narrow else program


def _is_short(dot: Instr) -> bool:
    left, _, result = dot.attrs["labels"]
    inner = [size for label, size in zip(left, dot.inputs[0].shape, strict=True) if label not in result]
    return bool(result) and len(inner) == 1 and not is_open(inner[0]) and 1 < inner[0] <= _MOST_TERMS


def _joins_a_product(x: Tensor, users: Mapping[Tensor, list[Instr]]) -> bool:
    """Whether it is only a term of a sum that has a long product too, whose kernel can then add it as it stores."""

    def is_term(term: Tensor) -> bool:
        return len(own := users[term]) == 1 and own[0].prim == "add" and same(own[0].output.shape, term.shape)

    while is_term(x):
        x = users[x][0].output
    terms = [x]
    for term in terms:  # It grows meanwhile.
        terms += filter(is_term, term.producer.inputs) if term.producer and term.prim == "add" else ()
    return any(term.producer and term.prim == "dot" and not _is_short(term.producer) for term in terms)


def _short_dot(dot: Instr, operands: Sequence[Tensor]) -> Tensor:
    """The operand that has the result's last axis must have that last too, so that it is read in vectors."""
    *labels, result = dot.attrs["labels"]
    orders = [sorted(range(len(own)), key=lambda axis: own[axis] == result[-1]) for own in labels]
    moved = [p.transpose(x, order) for x, order in zip(operands, orders, strict=True)]
    moved = [emit("stored", [x], x.dtype, x.shape) if x.prim == "transpose" else x for x in moved]
    labels = [tuple(own[axis] for axis in order) for own, order in zip(labels, orders, strict=True)]
    return emit("short_dot", moved, FLOAT32, dot.output.shape, labels=(*labels, result))


def _is_better_transposed(dot: Instr, lanes: int) -> bool:
    """Whether its rows are narrower than a vector, while its columns could be read in vectors from an operand."""
    *labels, result = dot.attrs["labels"]
    if len(result) != 2 or is_open(dot.output.size):
        return False
    rows, columns = dot.output.shape
    is_narrow = 1 < columns < lanes and rows >= _LEAST_WIDTH * lanes
    wide = [x for x, own in zip(dot.inputs, labels, strict=True) if own[-1] == result[0] and result[1] not in own]
    return is_narrow and any(x.prim != "transpose" and typical(x.size) >= _LEAST_WIDTH * lanes * rows for x in wide)
