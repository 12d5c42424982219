"""Finds which rows of a group's logits matter. A loss often masks the others, as it does padding or a prompt."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Literal

from tfl.engine.program import primitives as p
from tfl.engine.program.elementwise import not_equal
from tfl.engine.program.ir import Instr, Program, Tensor, behind, users_in
from tfl.engine.program.open_sizes import same
from tfl.engine.program.row_groups import Group, Rows

Mask = Tensor | Literal[True]  # A boolean for each row of the logits, or all of them.
# They make a finite number of the 0 that stands in a skipped row, so that a mask's 0 can then cancel it.
_HARMLESS = ("reshape", "cast", "negative", "add", "subtract", "multiply", "select", "equal", "not_equal", "less")
_KEEP_ZERO = ("reshape", "broadcast", "cast", "negative", "dot", "slice")


def rows_that_matter(group: Group, program: Program) -> Mask:
    """In any other row, each result is 0, or is multiplied by 0 or passed over wherever it is used."""
    masks = _Masks(group, program)
    needed = [
        _both([masks.nonzero(x), True if x in group.sums else masks.used(x, group.rows_of[x])]) for x in group.results
    ]
    return _either([_both([mask, _among(group.rows_of[x])]) for x, mask in zip(group.results, needed, strict=True)])


def among_all(values: Tensor, rows: Rows, fill: float) -> Tensor:
    """A vector with one element for each of `rows`, as one with an element for each row of the logits."""
    while cut := rows.cut:
        shaped = p.reshape(values, p.with_size(cut.shape, cut.axis, cut.length))
        values, rows = p.reshape(p.pad(shaped, cut.padding_to_whole(shaped.rank), fill), [cut.whole.count]), cut.whole
    return values


def _among(rows: Rows) -> Mask:
    return among_all(p.iota(rows.count) >= 0, rows, False) if rows.cut else True


def _both(masks: Sequence[Mask]) -> Mask:
    tensors = [mask for mask in masks if mask is not True]
    return functools.reduce(operator.and_, tensors) if tensors else True


def _either(masks: Sequence[Mask]) -> Mask:
    tensors = [mask for mask in masks if mask is not True]
    return functools.reduce(operator.or_, tensors) if masks and len(tensors) == len(masks) else True


def _is_zero(x: Tensor) -> bool:
    source = behind(x, "broadcast", "reshape")
    return source.prim == "constant" and source.value is not None and not source.value.any()


class _Masks:
    def __init__(self, group: Group, program: Program) -> None:
        self.group, self.outputs, self.users = group, set(program.outputs), users_in(program)
        self.inside = set(group.instrs)
        self._nonzero: dict[Tensor, Mask] = {}
        for instr in group.instrs:
            self._nonzero[instr.output] = self._nonzero_after(instr)

    def nonzero(self, x: Tensor) -> Mask:
        """The rows in which it may be other than 0, or which may add something to it."""
        return self._nonzero.get(x, True)

    def _nonzero_after(self, instr: Instr) -> Mask:
        operands, rows = [self.nonzero(x) for x in instr.inputs], self.group.rows_of[instr.output]
        if instr.prim == "multiply":
            return _both([*operands, *(self._where(x, instr.output, rows) for x in instr.inputs)])
        if instr.prim in _KEEP_ZERO or (instr.prim == "reduce" and instr.attrs["kind"] == "add"):
            return _both(operands)
        if instr.prim == "pad" and instr.attrs["value"] == 0:
            return _both([operands[0], _among(self.group.rows_of[instr.inputs[0]])])
        if instr.prim == "divide":
            return operands[0]
        if instr.prim in ("add", "subtract", "select"):
            terms = zip(instr.inputs[-2:], operands[-2:], strict=True)
            return _either([mask for x, mask in terms if not _is_zero(x)])
        return True

    def used(self, x: Tensor, rows: Rows, depth: int = 8) -> Mask:
        """The rows of it that make a difference to what follows the group."""
        if x in self.outputs or not depth:
            return True
        return _either([self._used_by(user, x, rows, depth) for user in self.users[x] if user not in self.inside])

    def _used_by(self, user: Instr, x: Tensor, rows: Rows, depth: int) -> Mask:
        result = user.output
        if user.prim not in _HARMLESS or not same(result.size, x.size) or not rows.axes_in(result.shape):
            return True
        own: Mask = True
        if user.prim == "multiply":
            own = _both([self._where(other, result, rows) for other in user.inputs])
        elif user.prim == "select" and user.inputs[1] is not user.inputs[2]:
            own = self._where(user.inputs[0], result, rows, is_true=x is user.inputs[1])
        return _both([own, self.used(result, rows, depth - 1)])

    def _where(self, factor: Tensor, result: Tensor, rows: Rows, is_true: bool = True) -> Mask:
        """Where an operand of `result` is true or not 0, if it is known before the logits and is one value a row."""
        count, shape = rows.axes_in(result.shape), (1,) * (result.rank - factor.rank) + factor.shape
        if factor in self.group.later or same(factor.size, 1) or not all(same(size, 1) for size in shape[count:]):
            return True
        flags = factor if factor.dtype.kind == "b" else not_equal(factor, 0)
        flags = p.broadcast(p.reshape(flags if is_true else ~flags, shape[:count]), result.shape[:count])
        return among_all(p.reshape(flags, [rows.count]), rows, False)
