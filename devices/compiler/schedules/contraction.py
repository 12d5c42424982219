"""A product's nest seen as a stack of matrix products, which is how both schedules tile it."""

from __future__ import annotations

from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Var, extent, sizes_text
from tfl.devices.compiler.loops.nests import Nest
from tfl.engine.program.open_sizes import (
    is_open,
    typical,
)


def stride_of(load: Expr, var: Var) -> int:
    """How far apart its elements lie along `var`, or typically do. It is 1 only if they surely touch."""
    stride = (load.index and load.index.stride(var)) or 0
    return max(2, abs(typical(stride))) if is_open(stride) else abs(stride)


class Contraction:
    """out[batch, rows, columns] = the sum over `inner` of a[batch, rows, inner] * b[batch, inner, columns]."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest = nest.merged()
        assert nest.product
        self.a, self.b, inner = nest.product
        self.inner = list(inner)
        self.dtype, self.is_decoded = self.a.dtype, self.b.op != "load"
        self.batch = [axis for axis in nest.axes if axis in self.a.vars and axis in self.b.vars]
        self.rows = [axis for axis in nest.axes if axis not in self.b.vars]
        self.columns = [axis for axis in nest.axes if axis in self.b.vars and axis not in self.a.vars]
        # For choosing a schedule. Code must use the axes' own sizes, which may be open.
        self.m, self.n, self.k = (max(1, typical(extent(axes))) for axes in (self.rows, self.columns, self.inner))
        self.matrices = max(1, typical(extent(self.batch)))

    def __str__(self) -> str:
        groups = (self.batch, self.rows, self.inner, self.columns)
        return " x ".join(sizes_text(axes) for axes in groups if axes)
