"""A product's nest seen as a stack of matrix products, which is how both schedules tile it."""

from __future__ import annotations

from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Var, extent
from tfl.devices.compiler.loops.nests import Nest


def stride_of(load: Expr, var: Var) -> int:
    return abs((load.index and load.index.stride(var)) or 0)


class Contraction:
    """out[batch, rows, columns] = the sum over `inner` of a[batch, rows, inner] * b[batch, inner, columns]."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest = nest.merged()
        assert nest.product
        self.a, self.b, inner = nest.product
        self.inner = list(inner)
        self.dtype = self.a.dtype
        self.batch = [axis for axis in nest.axes if axis in self.a.vars and axis in self.b.vars]
        self.rows = [axis for axis in nest.axes if axis not in self.b.vars]
        self.columns = [axis for axis in nest.axes if axis in self.b.vars and axis not in self.a.vars]
        self.m, self.n, self.k = extent(self.rows), extent(self.columns), extent(self.inner)

    def __str__(self) -> str:
        groups = (self.batch, self.rows, self.inner, self.columns)
        return " x ".join("*".join(str(axis.size) for axis in axes) for axes in groups if axes)
