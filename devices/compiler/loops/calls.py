"""Nests as functions of the memory that they touch.

A model's layers do the same work on other tensors. So each distinct nest is built, fused and scheduled once, as a
*function* whose parameters are regions, and a step is a list of *calls*.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Loaded, Region
from tfl.devices.compiler.loops.index import Atom, Digit, Index, Var, extent
from tfl.devices.compiler.loops.nests import Control, Nest, Store


class Function:
    """Its parameters are the regions of the nest from which it was first made."""

    def __init__(self, nest: Nest) -> None:
        self.nest, self.extent = nest, extent(nest.axes)
        self.parameters = {region: i for i, region in enumerate(dict.fromkeys([*nest.writes, *nest.reads]))}
        self.reads = [self.parameters[region] for region in nest.reads]
        self.writes = [self.parameters[region] for region in nest.writes]
        self.derived = Functions()  # What passes have made of it.


class Call:
    """A function on some regions, which all differ. `nodes` are the names of the nodes that it computes."""

    __slots__ = ("function", "nodes", "reads", "regions", "stays_late", "writes")

    def __init__(self, function: Function, regions: Sequence[Region], nodes: dict[str, None]) -> None:
        self.function, self.regions, self.nodes = function, regions, nodes
        self.reads = [regions[i] for i in function.reads]
        self.writes = [regions[i] for i in function.writes]
        self.stays_late = False  # It computes something again, so it must not join the kernel that made its operands.

    def argument(self, parameter: Region) -> Region:
        return self.regions[self.function.parameters[parameter]]

    def parameter(self, argument: Region) -> Region | None:
        pairs = zip(self.function.parameters, self.regions, strict=True)
        return next((parameter for parameter, region in pairs if region is argument), None)

    def inlined(self) -> Nest:
        """The nest on this call's own regions, with axes of its own. It is slow, so a pass calls it once a function."""
        nest = self.function.nest
        regions = dict(zip(self.function.parameters, self.regions, strict=True))
        return _Renaming(regions, {axis: Var(axis.size) for axis in nest.axes}).nest(nest)


Statement = Call | Control[Call]


class Functions:
    """Remembers the function that was built for each key."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Function, list[int]] | None] = {}

    def call(
        self, key: Hashable, regions: Sequence[Region], nodes: dict[str, None], build: Callable[[], Nest | None]
    ) -> Call | None:
        """`build` gives a nest on some of `regions`, or None. The key must say all that decides that nest, apart from
        which regions those are."""
        if key not in self._known:
            nest = build()
            self._known[key] = (new := Function(nest), list(map(regions.index, new.parameters))) if nest else None
        found = self._known[key]
        return found and Call(found[0], [regions[i] for i in found[1]], nodes)


def changed(call: Call, how: Hashable, change: Callable[[Nest], Nest]) -> Call:
    """A call of what `change` makes of its nest. `how` must say all that decides the change."""
    result = call.function.derived.call(how, call.regions, call.nodes, lambda: change(call.inlined()))
    assert result
    return result


class _Renaming:
    """Copies a nest part by part. Unlike substituting, it simplifies nothing."""

    def __init__(self, regions: Mapping[Region, Region], axes: Mapping[Var, Var]) -> None:
        self.regions, self.axes = regions, axes
        self.done: dict[Expr, Expr] = {}

    def nest(self, nest: Nest) -> Nest:
        product, sweep, attention = nest.product, nest.sweep, nest.attention
        return replace(
            nest,
            axes=list(map(self.var, nest.axes)),
            stores=[Store(self.regions[s.region], self.index(s.index), self.expr(s.value)) for s in nest.stores],
            product=product and product._replace(a=self.expr(product.a), b=self.expr(product.b)),
            sweep=sweep
            and sweep._replace(
                along=self.var(sweep.along), target=sweep.target and self.var(sweep.target), row=self.index(sweep.row)
            ),
            attention=attention
            and attention._replace(
                rows=list(map(self.var, attention.rows)),
                logits=self.expr(attention.logits),
                largest=attention.largest and self.expr(attention.largest),
            ),
        )

    def var(self, var: Var) -> Var:
        return self.axes.get(var, var)

    def atom(self, atom: Atom) -> Atom:
        if isinstance(atom, Digit):
            return Digit(self.index(atom.of), atom.divisor, atom.modulus)
        if isinstance(atom, Loaded):
            return Loaded(self.expr(atom.expr), atom.size)
        assert isinstance(atom, Var)
        return self.var(atom)

    def index(self, index: Index) -> Index:
        return Index({self.atom(atom): scale for atom, scale in index.terms.items()}, index.constant)

    def expr(self, expr: Expr) -> Expr:
        if expr not in self.done:
            data = self.regions[expr.data] if expr.op == "load" else expr.data
            args, index = list(map(self.expr, expr.args)), expr.index and self.index(expr.index)
            self.done[expr] = x.make(expr.op, expr.dtype, args, data, index)
        return self.done[expr]
