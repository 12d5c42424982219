"""Finds the part of a Program that holds a large vocabulary's logits, if it treats each row of them by itself.

The part begins at the product that makes them. It ends where results are narrow again, as the losses and the hidden
states' gradient are, or are sums over the rows, as the weights' gradient is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfl.engine.program.dims import Shape
from tfl.engine.program.ir import Instr, Program, Tensor, ancestors, behind, users_in
from tfl.engine.program.open_sizes import is_open, same, text_of, typical
from tfl.engine.program.primitives import with_size

LEAST_CLASSES = 4096


class Cut(NamedTuple):
    """A slice of the rows, as in `logits[:, :-1]`."""

    whole: Rows
    shape: Shape  # Of the rows that it is taken from.
    axis: int
    start: int
    length: int

    def padding_to_whole(self, rank: int) -> list[tuple[int, int]]:
        ends = (self.start, self.shape[self.axis] - self.start - self.length)
        return [ends if axis == self.axis else (0, 0) for axis in range(rank)]


class Rows:
    """The rows that a tensor's leading axes stand for: those of the logits, or a cut of those."""

    def __init__(self, count: int, cut: Cut | None = None) -> None:
        self.count, self.cut = count, cut

    def axes_in(self, shape: Shape) -> int:
        """How many leading axes hold them, or 0 if no number does."""
        return next((i for i in range(1, len(shape) + 1) if same(math.prod(shape[:i]), self.count)), 0)

    def tail_of(self, x: Tensor) -> Shape:
        return x.shape[self.axes_in(x.shape) :]


class Group(NamedTuple):
    rows: Rows  # Of the logits.
    instrs: list[Instr]
    rows_of: Mapping[Tensor, Rows]  # For each result, the rows that it has, or that it is a sum over.
    sums: set[Tensor]
    results: list[Tensor]  # Those that the rest of the program uses.
    later: set[Tensor]  # All that depends on the logits, in the group and after it.


def possible_logits(program: Program) -> list[Instr]:
    """The products of rows and a weight that are about as wide as something of which each row's largest is taken."""
    widths = {instr.inputs[0].shape[-1] for instr in program.instrs if _finds_largest(instr)}
    products = (instr for instr in program.instrs if widths and instr.prim == "dot" and instr.output.rank > 1)
    return [
        instr
        for instr in products
        if not is_open(classes := instr.output.shape[-1])
        and any(width <= classes < 2 * width for width in widths)
        and any(_leads(instr, i, instr.output.rank - 1) for i in range(2))
    ]


def _finds_largest(instr: Instr) -> bool:
    """Among many classes, as a softmax and an argmax both do. That tells logits from a wide hidden layer."""
    if instr.prim != "reduce" or instr.attrs["kind"] != "maximum":
        return False
    classes = instr.inputs[0].shape[-1]
    return instr.attrs["axes"] == (instr.inputs[0].rank - 1,) and not is_open(classes) and classes >= LEAST_CLASSES


def rows_and_weight(product: Instr) -> tuple[Tensor, ...]:
    return product.inputs if _leads(product, 0, 1) else product.inputs[::-1]


def _leads(dot: Instr, position: int, count: int) -> bool:
    """Whether the result's first `count` axes are that operand's first, and the other operand has none of them."""
    *operands, result = dot.attrs["labels"]
    return operands[position][:count] == result[:count] and set(result[:count]).isdisjoint(operands[1 - position])


def group_from(product: Instr, program: Program) -> Group | None:
    logits = product.output
    rows = Rows(math.prod(logits.shape[:-1]))
    if not rows.axes_in(logits.shape):
        return None
    rows_of, sums, later, wide = {logits: rows}, set[Tensor](), {logits}, {logits}
    cuts: dict[object, Rows] = {}
    ends: list[Tensor] = []
    for instr in program.instrs:
        if not (operands := [x for x in instr.inputs if x in later]):
            continue
        later.update(instr.outputs)
        own, result = rows_of.get(operands[0]), instr.output
        if own and all(rows_of.get(x) is own and x not in sums for x in operands):
            if _sums_rows(instr, operands, own):
                rows_of[result] = own
                sums.add(result)
            elif found := _rows_after(instr, operands, own, cuts):
                rows_of[result] = found
        if not wide.isdisjoint(operands):
            if result not in rows_of:
                return None
            ends.append(result)
            width = 0 if result in sums else typical(math.prod(rows_of[result].tail_of(result)))
            if width > 2 * logits.shape[-1]:
                return None
            if 2 * width > logits.shape[-1]:
                wide.add(result)
    instrs = [instr for instr in ancestors(ends, since=product.serial) if instr.output in later]
    if not wide.isdisjoint(program.outputs) or not any(map(_finds_largest, instrs)):
        return None
    products = (instr for instr in instrs if instr.prim == "dot" and instr.output not in sums)
    if len({behind(rows_and_weight(instr)[1], "transpose", "reshape", "cast") for instr in products}) > 1:
        return None  # It is attention, for which devices have better kernels.
    if len({instr.origin and instr.origin.device for instr in instrs}) > 1:
        return None
    users, inside = users_in(program), set(instrs)
    made = [instr.output for instr in instrs]
    results = [x for x in made if x in program.outputs or not inside.issuperset(users[x])]
    return Group(rows, instrs, rows_of, sums, results, later)


def _long_row_axes(x: Tensor, rows: Rows) -> set[int]:
    return {axis for axis in range(rows.axes_in(x.shape)) if not same(x.shape[axis], 1)}


def _sums_rows(instr: Instr, operands: Sequence[Tensor], rows: Rows) -> bool:
    if instr.prim == "reduce":
        return instr.attrs["kind"] == "add" and _long_row_axes(operands[0], rows) <= set(instr.attrs["axes"])
    if instr.prim != "dot":
        return False
    (left, right, result), count = instr.attrs["labels"], rows.axes_in(operands[0].shape)
    return left[:count] == right[:count] and set(left[:count]).isdisjoint(result)


def _rows_after(instr: Instr, operands: Sequence[Tensor], rows: Rows, cuts: dict[object, Rows]) -> Rows | None:
    """Those of its result, if each of them comes from one row of the operands."""
    x, result, attrs = operands[0], instr.output, instr.attrs
    count, own = rows.axes_in(x.shape), rows.axes_in(result.shape)
    if instr.prim.is_elementwise or instr.prim == "broadcast":
        leading = (((1,) * (result.rank - other.rank) + other.shape)[:own] for other in operands)
        return rows if own and all(same(shape, result.shape[:own]) for shape in leading) else None
    if instr.prim == "reshape":
        return rows if own else None
    if instr.prim == "reduce":
        return rows if min(attrs["axes"]) >= count else None
    if instr.prim == "dot":
        return rows if len(operands) == 1 and _leads(instr, instr.inputs.index(x), count) else None
    if instr.prim == "pad" and rows.cut and _undoes(instr, rows.cut):
        return rows.cut.whole
    if instr.prim in ("slice", "pad") and same(x.shape[:count], result.shape[:count]):
        return rows if instr.prim == "pad" or attrs["axis"] >= count else None
    if instr.prim == "slice" and attrs["step"] == 1:
        cut = Cut(rows, x.shape[:count], attrs["axis"], attrs["start"], result.shape[attrs["axis"]])
        key = (rows, *map(text_of, (*cut.shape, cut.axis, cut.start, cut.length)))
        found = cuts.setdefault(key, Rows(math.prod(result.shape[:count]), cut))
        return found if typical(found.count) > 1 else None
    return None


def _undoes(pad: Instr, cut: Cut) -> bool:
    """Whether it puts the rows back where they were cut from, as the gradient of a slice does."""
    x, result, count = pad.inputs[0], pad.output, len(cut.shape)
    before = tuple(first for first, _ in cut.padding_to_whole(result.rank))
    return (
        same(x.shape[:count], with_size(cut.shape, cut.axis, cut.length))
        and same(result.shape, (*cut.shape, *x.shape[count:]))
        and same(pad.attrs["before"], before)
    )
