"""The primitive `transform`: a small constant matrix applied along two axes, as Winograd's convolution needs.

Its nest stores a whole square at each point, so that the square's elements share their partial sums.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Index, Var, is_long, number
from tfl.devices.compiler.loops.nests import Home, Nest, Store
from tfl.engine.program.ir import Instr, Tensor, emit

Matrix = tuple[tuple[float, ...], ...]
_Term = tuple[float, Expr]


def transformed(tensor: Tensor, matrix: Matrix, axes: tuple[int, int]) -> Tensor:
    shape = [len(matrix) if axis in axes else size for axis, size in enumerate(tensor.shape)]
    return emit("transform", [tensor], tensor.dtype, tuple(shape), matrix=matrix, axes=axes)


def transform_nest(instr: Instr, homes: Sequence[Home], value: Callable[[Tensor, tuple[Index, ...]], Expr]) -> Nest:
    (home,), matrix, (down, across) = homes, instr.attrs["matrix"], instr.attrs["axes"]
    axes = {axis: Var(size) for axis, size in enumerate(instr.output.shape) if axis not in (down, across)}

    def place(i: int, j: int) -> tuple[Index, ...]:
        at = {axis: var.index for axis, var in axes.items()} | {down: number(i), across: number(j)}
        return tuple(at[axis] for axis in sorted(at))

    side = range(len(matrix[0]))
    rows = [[_weighted(row, [value(instr.inputs[0], place(i, j)) for j in side]) for row in matrix] for i in side]
    stores = [
        Store(home.region, home.at(place(i, j)), _weighted(row, column))
        for j, column in enumerate(zip(*rows, strict=True))
        for i, row in enumerate(matrix)
    ]
    return Nest([axis for axis in axes.values() if is_long(axis.size)], stores)


def _weighted(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    """Points come in pairs, p and -p. So either two rows differ only in the sign of their odd columns, or two
    neighbouring columns differ only in their signs. Written to show that, rows share most of their work."""
    terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
    pairs = [slice(i, i + 2) for i in range(1, len(weights) - 1, 2)]
    if len(terms) > 1 and all(abs(weights[pair.start]) == abs(weights[pair.stop - 1]) for pair in pairs):
        groups = [slice(1), *pairs, slice(2 * len(pairs) + 1, None)]
    else:
        groups = [slice(0, None, 2), slice(1, None, 2)]
    parts = ([term for term in zip(weights[group], values[group], strict=True) if term[0]] for group in groups)
    weight, total = _sum([_sum(part) for part in parts if part])
    return total if weight == 1 else x.make("multiply", total.dtype, (x.scalar(weight, total.dtype), total))


def _sum(terms: Sequence[_Term]) -> _Term:
    """As a factor and an expression. The factor is 1 or -1 unless all the terms share it."""
    if len({abs(weight) for weight, _ in terms}) == 1:
        factor = terms[0][0]
    else:
        terms = sorted(terms, key=lambda term: abs(term[0]) != 1)
        factor = 1 if terms[0][0] > 0 else -1
    (first, start), *others = [(weight / factor, value) for weight, value in terms]
    start = start if first == 1 else x.make("multiply", start.dtype, (x.scalar(first, start.dtype), start))
    return factor, functools.reduce(_plus, others, start)


def _plus(total: Expr, term: _Term) -> Expr:
    weight, value = term
    if abs(weight) == 1:
        return x.make("add" if weight > 0 else "subtract", total.dtype, (total, value))
    return x.make("fma", total.dtype, (x.scalar(weight, total.dtype), value, total))
