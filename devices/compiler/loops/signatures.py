"""Recognises nests that differ only in which memory they touch, as a model's repeated layers do."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tfl.devices.compiler.loops.expr import Expr, Loaded, Region
from tfl.devices.compiler.loops.index import Atom, Digit, Index, Var
from tfl.devices.compiler.loops.nests import Nest


class Signature:
    """Two nests with equal `key` get the same kernels, with each of one's `parts` in place of the other's."""

    def __init__(self, nest: Nest) -> None:
        self.parts: dict[Region | Var, int] = {}
        self._exprs: dict[Expr, int] = {}
        self._listing: list[Hashable] = []
        product, sweep, attention = nest.product, nest.sweep, nest.attention
        self.key = (
            tuple(map(self._part, nest.axes)),
            product and (tuple(map(self._part, product.inner)), self._expr(product.a), self._expr(product.b)),
            product and product.may_round,
            sweep and (self._part(sweep.along), sweep.target and self._part(sweep.target), self._index(sweep.row)),
            sweep and (sweep.kind, sweep.is_sparse),
            attention and tuple(map(self._part, [attention.key, *attention.rows])),
            attention and (self._expr(attention.logits), attention.largest and self._expr(attention.largest)),
            tuple(
                (self._part(store.region), self._index(store.index), self._expr(store.value)) for store in nest.stores
            ),
            tuple(self._listing),
        )

    def _part(self, part: Region | Var) -> Hashable:
        return self.parts.setdefault(part, len(self.parts)), part.size if isinstance(part, Var) else part.dtype

    def _atom(self, atom: Atom) -> Hashable:
        if isinstance(atom, Digit):
            return self._index(atom.of), atom.divisor, atom.modulus
        if isinstance(atom, Loaded):
            return "loaded", self._expr(atom.expr), atom.size
        assert isinstance(atom, Var)
        return self._part(atom)

    def _index(self, index: Index) -> Hashable:
        return index.constant, *((self._atom(atom), scale) for atom, scale in index.terms.items())

    def _expr(self, expr: Expr) -> int:
        if expr not in self._exprs:
            data: Any = self._part(expr.data) if expr.op == "load" else expr.data
            data = (data[0], *map(self._part, data[1])) if expr.op == "reduce" else data
            entry = (
                expr.op,
                expr.dtype,
                tuple(map(self._expr, expr.args)),
                data,
                expr.index and self._index(expr.index),
            )
            self._exprs[expr] = len(self._listing)
            self._listing.append(entry)
        return self._exprs[expr]
