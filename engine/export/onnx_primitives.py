"""What the exporter's rewrites share. They add two primitives: `onnx`, which is one ONNX node, and `sizes`, a
vector of int64 sizes of which some are symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfl.engine.program.dead_results import prune_loops
from tfl.engine.program.dims import Shape, is_symbolic
from tfl.engine.program.dtypes import INT64, DType
from tfl.engine.program.ir import (
    Instr,
    Program,
    Tensor,
    bodies,
    constant,
    copy_instr,
    emit,
    rewritten,
    rewritten_throughout,
    with_bodies,
)
from tfl.engine.program.primitives import reshape
from tfl.engine.program.simplify import Simplifier

# Gives what stands for an instruction's one result, or None to keep the instruction.
Rule = Callable[[Instr, list[Tensor]], Tensor | None]


def onnx(op: str, inputs: Sequence[Tensor], dtype: DType, shape: Shape, **attributes: Any) -> Tensor:
    return emit("onnx", inputs, dtype, shape, op=op, attributes=attributes)


def sizes(values: Sequence[int]) -> Tensor:
    if any(map(is_symbolic, values)):
        return emit("sizes", (), INT64, (len(values),), values=tuple(values))
    return constant(np.array(values, INT64))


def scalar(size: int) -> Tensor:
    return reshape(sizes([size]), ()) if is_symbolic(size) else constant(size, INT64)


def applied(program: Program, rule: Rule) -> Program:
    """Applies a rule inside loops and branches too."""
    return rewritten_throughout(program, lambda instr, xs: [y] if (y := rule(instr, xs)) else copy_instr(instr, xs))


class _SymbolicSimplifier(Simplifier):
    def rewrite(self, instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if bodies(instr):
            return with_bodies(instr, inputs, list(map(simplified, bodies(instr))))
        return super().rewrite(instr, inputs)

    def make(self, prim: str, inputs: Sequence[Tensor], like: Tensor, **attrs: Any) -> Tensor:
        if any(map(is_symbolic, like.shape)) and all(x.prim == "constant" for x in inputs):  # It cannot be folded.
            return self._shared(prim, inputs, [like], attrs)[0]
        return super().make(prim, inputs, like, **attrs)


def simplified(program: Program) -> Program:
    return prune_loops(rewritten(program, _SymbolicSimplifier().rewrite))
