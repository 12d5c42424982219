"""Writes the reductions of a kernel: in order, or along vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Index, Var, extent
from tfl.devices.compiler.target import Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import BOOL, reduction_identity
from tfl.engine.program.open_sizes import (
    divides,
    is_open,
    same,
)
from tfl.graphio.data.tensors.floats import is_float

_UNROLLED_TERMS = 9
_LONG_ROW = 1024
_BLOCK = 1024  # Terms of a sum of open length that one total takes, since its rounding errors grow with their number.


def reductions_in(exprs: Sequence[Expr]) -> list[Expr]:
    return [expr for expr in x.walk(exprs) if expr.op == "reduce"]


def contiguity(exprs: Sequence[Expr], var: Var) -> int:
    """How well `var` suits a vector's lanes: contiguous loads count for it, and scattered ones against."""
    strides = [load.index.stride(var) for load in x.loads_in(exprs) if load.index]
    return sum(1 if same(stride, 1) else -1 for stride in strides if not same(stride, 0))


def widest(size: int, most: int) -> int:
    """The widest vector, up to `most` lanes, that fits in `size` elements. An open size is taken to be long."""
    return most if is_open(size) else min(most, 1 << (size.bit_length() - 1))


def most_lanes(exprs: Sequence[Expr], var: Var, target: Target) -> int:
    """How many values of `var` fit in a register."""
    parts = exprs if target.splits_vectors else [*exprs, *(part for part in x.walk(exprs) if var in part.vars)]
    return min(target.lanes(part.dtype) for part in parts)


def doubled(lanes: int, var: Var, target: Target) -> int:
    """Twice the hardware's width gives two chains of additions, which hides their latency, and whole cache lines."""
    return 2 * lanes if target.splits_vectors and lanes < 16 and divides(2 * lanes, var.size) else lanes


def batches(w: Writer, exprs: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Groups of reductions that can share a loop, each after those that it uses."""
    while waiting := [expr for expr in reductions_in(exprs) if expr not in w.known]:
        free = [expr for expr in waiting if all(inner in w.known for inner in reductions_in(expr.args))]
        yield [expr for expr in free if expr.data[1] == free[0].data[1]]


def _identity(reduction: Expr) -> Expr:
    return x.scalar(reduction_identity(reduction.data[0], reduction.dtype), reduction.dtype)


def combined(reduction: Expr, a: str, b: str, lanes: int) -> str:
    return f.apply(reduction.data[0], reduction, [a, b], lanes)


def start(w: Writer, reduction: Expr, lanes: int) -> str:
    return w.declare(f.register_type(reduction.dtype, lanes), w.value(_identity(reduction), lanes), "total")


def accumulate(
    w: Writer, batch: Sequence[Expr], totals: Sequence[str], terms: Sequence[Expr], lanes: Sequence[int]
) -> None:
    for reduction, total, term, count in zip(batch, totals, terms, lanes, strict=True):
        w.line(f"{total} = {combined(reduction, total, w.value(term, count), count)};")


def write_reductions(w: Writer, exprs: Sequence[Expr], vectorize: bool = False) -> None:
    """With `vectorize`, the lanes may run along the reduction, which is then finished across them."""
    for batch in batches(w, exprs):
        terms, over = [reduction.args[0] for reduction in batch], batch[0].data[1]
        lanes = widest(over[-1].size, most_lanes(terms, over[-1], w.target))
        if vectorize and lanes > 1 and contiguity(terms, over[-1]) >= 0:
            totals = _along_vectors_if_long(w, batch, doubled(lanes, over[-1], w.target))
        else:
            totals = _in_order(w, batch)
        w.known.update(zip(batch, totals, strict=True))


@contextlib.contextmanager
def terms_along(
    w: Writer, batch: Sequence[Expr], totals: list[str], lanes: Sequence[int], var: Var, unroll: int = 1
) -> Iterator[Index]:
    """A loop over `var`. Inside it, `totals` may be those of a block, which then join the whole."""
    if not is_open(var.size) or not any(r.data[0] == "add" and is_float(r.dtype) for r in batch):
        with w.loop(var, unroll=unroll) as position:
            yield position
        return
    wholes = list(totals)
    with w.loop(Var(ceil_div(var.size, _BLOCK))) as block:
        totals[:] = [start(w, reduction, count) for reduction, count in zip(batch, lanes, strict=True)]
        parts, stop = list(totals), w.at_most((block + 1) * _BLOCK, var.size)
        with w.loop(var, w.index(block * _BLOCK), w.index(stop), unroll=unroll) as position:
            yield position
        for reduction, whole, part, count in zip(batch, wholes, parts, lanes, strict=True):
            w.line(f"{whole} = {combined(reduction, whole, part, count)};")
    totals[:] = wholes


def _in_order(w: Writer, batch: Sequence[Expr]) -> list[str]:
    terms, over = [reduction.args[0] for reduction in batch], batch[0].data[1]
    lanes = [w.lanes_of(reduction) for reduction in batch]
    totals = [start(w, reduction, count) for reduction, count in zip(batch, lanes, strict=True)]
    w.hoist(terms, frozenset(over))
    is_short = not is_open(extent(over)) and extent(over) <= _UNROLLED_TERMS
    with contextlib.ExitStack() as loops:
        for var in over:
            loops.enter_context(terms_along(w, batch, totals, lanes, var, var.size if is_short else 1))
        accumulate(w, batch, totals, terms, lanes)
    return totals


def _along_vectors_if_long(w: Writer, batch: Sequence[Expr], lanes: int) -> list[str]:
    has_a_vector = w.at_least(batch[0].data[1][-1].size, lanes)
    if has_a_vector is True:
        return _along_vectors(w, batch, lanes)
    results = [start(w, reduction, 1) for reduction in batch]
    for is_long in w.either(has_a_vector):
        for result, total in zip(
            results, _along_vectors(w, batch, lanes) if is_long else _in_order(w, batch), strict=True
        ):
            w.line(f"{result} = {total};")
    return results


def _along_vectors(w: Writer, batch: Sequence[Expr], lanes: int) -> list[str]:
    terms, (*outer, inner) = [reduction.args[0] for reduction in batch], batch[0].data[1]
    if len(batch) == 1 and not is_open(inner.size) and inner.size >= _LONG_ROW and inner.size % (2 * lanes) == 0:
        return [_in_chains(w, batch[0], lanes)]
    totals, widths = [start(w, reduction, lanes) for reduction in batch], [lanes] * len(batch)
    w.hoist(terms, frozenset([*outer, inner]))
    with contextlib.ExitStack() as loops:
        for var in outer:
            loops.enter_context(terms_along(w, batch, totals, widths, var))
        vector = loops.enter_context(terms_along(w, batch, totals, widths, Var(ceil_div(inner.size, lanes))))
        lane = loops.enter_context(w.vectors(lanes))
        # The last vector moves back to fit, and the lanes that it repeats are left out.
        position = w.at_most(vector * lanes, inner.size - lanes) + lane
        terms = x.substitute(terms, {inner: position})
        if not divides(lanes, inner.size):
            fresh = x.within(position - vector * lanes, lanes)
            terms = [
                x.make("select", r.dtype, (fresh, term, _identity(r))) for r, term in zip(batch, terms, strict=True)
            ]
        accumulate(w, batch, totals, terms, widths)
    return [across_lanes(w, reduction, total, lanes) for reduction, total in zip(batch, totals, strict=True)]


def _in_chains(w: Writer, whole: Expr, lanes: int) -> str:
    """A long row as several reductions side by side, which hides the latency of each."""
    op, (*outer, inner) = whole.data
    if w.target.vector_bytes >= 64 and inner.size % (4 * lanes) == 0:
        # With AVX-512, neighbouring vectors are faster. With AVX2, two streams for the memory to fetch ahead are.
        block, lane = over = [Var(inner.size // (4 * lanes)), Var(lanes)]
        positions = [(block.index * 4 + chain) * lanes + lane.index for chain in range(4)]
    else:
        (half,) = over = [Var(inner.size // 2)]
        positions = [half.index + start for start in (0, half.size)]
    parts = [
        x.make("reduce", whole.dtype, x.substitute(whole.args, {inner: at}), (op, (*outer, *over))) for at in positions
    ]
    total, *others = _along_vectors(w, parts, lanes)
    for other in others:
        total = w.declare(f.register_type(whole.dtype), combined(whole, total, other, 1))
    return total


def across_lanes(w: Writer, reduction: Expr, total: str, lanes: int) -> str:
    while lanes > 1:
        whole, lanes = f.register_type(reduction.dtype, lanes), lanes // 2
        low, high = f"low_{whole}({total})", f"high_{whole}({total})"
        total = w.declare(f.register_type(reduction.dtype, lanes), combined(reduction, low, high, lanes))
    return w.declare("i32", f"{total} & 1") if reduction.dtype == BOOL else total
