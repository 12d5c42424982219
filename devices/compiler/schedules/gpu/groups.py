"""What the GPU schedules share: their writer, and the ways in which a work-group's items agree."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Loaded
from tfl.devices.compiler.loops.index import Index, Var, extent
from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules.reduction_loops import reductions_in
from tfl.devices.compiler.target import Target
from tfl.engine.program.dtypes import INT32, INT64, UINT64

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
WARP = 32  # Work-items that run in step. A GPU with 64 loses little by this guess.
VOTES_IN_WORD = 8
_NARROW = 2**30  # Half of what an int holds, since a block's last items count past the end.


def writer_for(nests: Sequence[Nest], target: Target) -> Writer:
    """64-bit arithmetic is slow on a GPU, so indices are ints where they fit."""
    return Writer(target, wide_indices=not all(map(_is_narrow, nests)))


def _is_narrow(nest: Nest) -> bool:
    loops = [nest.axes, *(reduction.data[1] for reduction in reductions_in(nest.exprs))]
    loops += [nest.product.inner] if nest.product else [[nest.sweep.along]] if nest.sweep else []
    return all(extent(axes) < _NARROW for axes in loops) and all(index.stays_below(_NARROW) for index in nest.indices)


def clamped(w: Writer, index: Index, size: int) -> Index:
    """Positions past the end repeat the last one. So a load needs no branch, which would hold up those after it."""
    if index.lies_within(size):
        return index
    return Index({Loaded(x.position(index, INT32 if w.index_type == "i32" else INT64), size): 1})


def chosen(condition: Expr, value: Expr, otherwise: float) -> Expr:
    if condition.op == "constant":
        return x.branch(condition, value, x.scalar(otherwise, value.dtype))
    return x.make("select", value.dtype, (condition, value, x.scalar(otherwise, value.dtype)))


def guard(w: Writer, *bounds: tuple[Index, int]) -> str | None:
    """The header of a block that runs only if each index is below its size."""
    tests = [f"{w.index(index)} < {w.size(size)}" for index, size in bounds if not index.lies_within(size)]
    return f"if ({' && '.join(tests)})" if tests else None


class Votes:
    """A yes or no from each item of a work-group, which all can read eight at a time."""

    def __init__(self, w: Writer, size: int) -> None:
        self.w, self.words = w, Var(size // VOTES_IN_WORD)
        self.array = w.pointer(w.local_array(UINT64, self.words.size))

    def cast(self, member: Index, vote: str) -> None:
        self.w.line(BARRIER)
        self.w.line(f"{self.of(member)} = {vote};")
        self.w.line(BARRIER)

    def of(self, member: Index) -> str:
        return f"((local u8 *){self.array})[{self.w.index(member)}]"

    def word(self, position: Index) -> str:
        return f"{self.array}[{self.w.index(position)}]"

    def any(self) -> str:
        found = self.w.declare("u64", "0", "votes")
        with self.w.loop(self.words) as position:
            self.w.line(f"{found} |= {self.word(position)};")
        return found
