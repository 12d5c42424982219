"""A product's nest seen as a stack of matrix products, which is how both schedules tile it."""

from __future__ import annotations

from dataclasses import replace

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.decoding import decodes_in_vectors
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Var, extent, is_long, sizes_text
from tfl.devices.compiler.loops.nests import Nest, Product
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import (
    divides,
    is_open,
    typical,
)


def stride_of(load: Expr, var: Var) -> int:
    """How far apart its elements lie along `var`, or typically do. It is 1 only if they surely touch."""
    load = load.args[0] if load.op == "pair" else load
    stride = (load.index and load.index.stride(var)) or 0
    return max(2, abs(typical(stride))) if is_open(stride) else abs(stride)


class Contraction:
    """out[batch, rows, columns] = the sum over `inner` of a[batch, rows, inner] * b[batch, inner, columns]."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest = nest.merged()
        assert nest.product
        self.a, self.b, self.inner = nest.product.a, nest.product.b, list(nest.product.inner)
        self.dtype, self.is_paired = self.a.dtype, self.a.op == "pair"
        self.is_decoded = (self.b.args[0] if self.is_paired else self.b).op != "load"
        self.batch = [axis for axis in nest.axes if axis in self.a.vars and axis in self.b.vars]
        self.rows = [axis for axis in nest.axes if axis not in self.b.vars]
        self.columns = [axis for axis in nest.axes if axis in self.b.vars and axis not in self.a.vars]
        # For choosing a schedule. Code must use the axes' own sizes, which may be open.
        self.m, self.n, self.k = (max(1, typical(extent(axes))) for axes in (self.rows, self.columns, self.inner))
        self.matrices = max(1, typical(extent(self.batch)))

    @property
    def is_decoded_transposed(self) -> bool:
        """Whether `b` is a weight in a storage format whose lanes run along the inner axis, and not the columns."""
        return self.is_decoded and len(self.inner) == 1 and not decodes_in_vectors(self.b, self.columns[-1])

    def __str__(self) -> str:
        groups = (self.batch, self.rows, self.inner, self.columns)
        return " x ".join(sizes_text(axes) for axes in groups if axes) + ", in pairs of bfloat16" * self.is_paired

    def in_pairs(self) -> Contraction:
        """The same sum in half as many steps, each of which takes a term from both halves of one inner axis.

        Unlike neighbouring terms, those lie side by side in two vectors however the operands are laid out.
        """
        even = [axis for axis in self.inner if divides(2, axis.size)]
        axis = even[0] if even else max(self.inner, key=lambda axis: typical(axis.size))
        half = Var(ceil_div(axis.size, 2))
        later = half.index + (axis.size - half.size)
        firsts, seconds = (x.substitute([self.a, self.b], {axis: place}) for place in (half.index, later))
        if not even:  # The halves overlap, and the second one's copy of the middle term becomes 0.
            is_new, zero = x.within(later - half.size, half.size), x.scalar(0, self.dtype)
            seconds = [x.make("select", self.dtype, (is_new, term, zero)) for term in seconds]
        inner = [half if var is axis else var for var in self.inner]
        a, b = map(x.pair, firsts, seconds)
        return Contraction(replace(self.nest, product=Product(a, b, [v for v in inner if is_long(v.size)] or [half])))
