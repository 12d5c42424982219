"""Matrix decompositions and their derivatives. They work on stacks of matrices.

None of them fails: `solve` and `cholesky` give NaN for a matrix that they cannot handle, and the ops check.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfl.engine.program import primitives as p
from tfl.engine.program.control import branch
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array
from tfl.engine.program.elementwise import cast, equal, literal, select
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import Gradients, Instr, Tensor
from tfl.engine.program.registry import Kernel, Kind, Primitive

_mm, _t = p.matmul, p.matrix_transpose


def _emit(prim: str, inputs: Sequence[Tensor], *shapes: Shape) -> list[Tensor]:
    x = inputs[0]
    return list(Instr(prim, inputs, [Tensor(x.dtype, x.shape[:-2] + shape, x.weak) for shape in shapes], {}).outputs)


@p.in_float32
def solve(matrix: Tensor, right: Tensor) -> Tensor:
    return _emit("solve", (matrix, right), right.shape[-2:])[0]


@p.in_float32
def det(matrix: Tensor) -> Tensor:
    return _emit("det", (matrix,), ())[0]


@p.in_float32
def cholesky(matrix: Tensor) -> Tensor:
    return _emit("cholesky", (matrix,), matrix.shape[-2:])[0]


def qr(matrix: Tensor, inner: int) -> list[Tensor]:
    """Q has `inner` columns."""
    return _emit("qr", (matrix,), (matrix.shape[-2], inner), (inner, matrix.shape[-1]))


def svd(matrix: Tensor, count: int, full: bool) -> list[Tensor]:
    """`count` singular values, U and V."""
    rows, columns = matrix.shape[-2:]
    return _emit("svd", (matrix,), (count,), (rows, rows if full else count), (columns, columns if full else count))


def eigh(matrix: Tensor) -> list[Tensor]:
    return _emit("eigh", (matrix,), matrix.shape[-1:], matrix.shape[-2:])


def _eye(like: Tensor) -> Tensor:
    return cast(equal(p.below_diagonal(like.shape), 0), like.dtype)


def inverse(matrix: Tensor) -> Tensor:
    return solve(matrix, p.broadcast(_eye(matrix), matrix.shape))


def _as_row(vector: Tensor) -> Tensor:
    return p.reshape(vector, (*vector.shape[:-1], 1, vector.shape[-1]))


def _lower_with_half_diagonal(x: Tensor) -> Tensor:
    return select(p.below_diagonal(x.shape) >= 0, x * (1 - 0.5 * _eye(x)), 0)


def _safe_reciprocal(x: Tensor) -> Tensor:
    """0 at 0, as on the diagonal of a matrix of differences, and with finite derivatives there."""
    return select(equal(x, 0), 0, x / (x * x + select(equal(x, 0), cast(literal(1), x.dtype), 1e-20)))


def _solve_gradient(g: Tensor, out: Tensor, matrix: Tensor, right: Tensor) -> Gradients:
    at_right = solve(_t(matrix), g)
    return -_mm(at_right, _t(out)), at_right


def _det_gradient(g: Tensor, out: Tensor, matrix: Tensor) -> Gradients:
    """By the inverse, which is quick. Only where there is none, by singular values."""
    g, out = (p.reshape(x, (*x.shape, 1, 1)) for x in (g, out))
    is_singular = equal(out, 0)
    usual = out * _t(inverse(select(is_singular, _eye(matrix), matrix)))

    def cofactors(any_is_singular: bool) -> list[Tensor]:
        if not any_is_singular:
            return [usual]
        return [select(is_singular, _cofactors(select(is_singular, matrix, _eye(matrix))), usual)]

    return [g * branch(p.reduce(is_singular, "maximum", range(out.rank)), cofactors)[0]]


def _cofactors(matrix: Tensor) -> Tensor:
    values, u, v = svd(matrix, matrix.shape[-1], False)
    sign = p.reshape(det(u) * det(v), (*matrix.shape[:-2], 1, 1))
    return sign * _mm(u * _as_row(p.product_of_others(values, (values.rank - 1,))), _t(v))


def _cholesky_gradient(g: Tensor, lower: Tensor, matrix: Tensor) -> Gradients:
    inverted = inverse(lower)
    result = _mm(_mm(_t(inverted), _lower_with_half_diagonal(_mm(_t(lower), g))), inverted)
    return [(result + _t(result)) * 0.5]


def _qr_gradient(gs: Gradients, outs: Sequence[Tensor], matrix: Tensor) -> Gradients:
    (q, r), (rows, columns) = outs, matrix.shape[-2:]
    gq, gr = p.or_zeros(gs, outs)
    if q.shape[-1] > columns:
        raise OpError("cannot go through qr with full_matrices", code="argument")
    if rows >= columns:
        return [_tall_qr(q, r, gq, gr)]
    axis, sizes = matrix.rank - 1, [rows, columns - rows]
    (square, _), (g_square, g_rest), (_, rest) = (p.split(x, sizes, axis) for x in (r, gr, matrix))
    return [p.concat([_tall_qr(q, square, gq + _mm(rest, _t(g_rest)), g_square), _mm(q, g_rest)], axis)]


def _tall_qr(q: Tensor, r: Tensor, gq: Tensor, gr: Tensor) -> Tensor:
    lower = _lower_with_half_diagonal(_mm(r, _t(gr)) - _mm(_t(gq), q))
    return _t(solve(r, _t(gq + _mm(q, lower + _t(lower)))))


def _eigh_gradient(gs: Gradients, outs: Sequence[Tensor], matrix: Tensor) -> Gradients:
    values, vectors = outs
    middle = _eye(matrix) * _as_row(gs[0] or p.zeros_like(values))
    if gs[1]:
        middle = middle + _safe_reciprocal(_as_row(values) - _t(_as_row(values))) * _mm(_t(vectors), gs[1])
    result = _mm(_mm(vectors, middle), _t(vectors))
    return [_lower_with_half_diagonal(result + _t(result))]  # Only the lower triangle was read.


def _svd_gradient(gs: Gradients, outs: Sequence[Tensor], matrix: Tensor) -> Gradients:
    values, row = outs[0], _as_row(outs[0])
    count = values.shape[-1]
    if any(g and out.shape[-1] != count for g, out in zip(gs[1:], outs[1:], strict=True)):
        raise OpError("cannot go through the vectors of svd with full_matrices", code="argument")
    u, v = (p.slice_axis(x, x.rank - 1, 0, count) for x in outs[1:])
    result = _mm(u * _as_row(gs[0] or p.zeros_like(values)), _t(v))
    gaps = _safe_reciprocal(row * row - _t(row * row))

    def through(g: Tensor, own: Tensor, other: Tensor) -> Tensor:
        along = _mm(_t(own), g)
        across = (g - _mm(own, along)) * _safe_reciprocal(row)
        return _mm(_mm(own, gaps * (along - _t(along)) * row) + across, _t(other))

    result = result + through(gs[1], u, v) if gs[1] else result
    return [result + _t(through(gs[2], v, u)) if gs[2] else result]


def _svd(outs: Sequence[Tensor], matrix: Array) -> list[Array]:
    u, s, vh = np.linalg.svd(_finite(matrix), full_matrices=outs[1].shape[-1] != outs[2].shape[-1])
    return [s, u, vh.swapaxes(-1, -2)]


def _qr(outs: Sequence[Tensor], matrix: Array) -> Any:
    return np.linalg.qr(matrix, "complete" if outs[0].shape[-1] > matrix.shape[-1] else "reduced")


def _finite(matrix: Array) -> Array:
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError
    return matrix


def _declare(name: str, lapack: Kernel, gradient: Callable[..., Gradients], gives_list: bool = False) -> None:
    def reference(out: Any, *operands: Array) -> Any:
        """NaN for each matrix that LAPACK cannot handle."""
        with contextlib.suppress(np.linalg.LinAlgError):
            return lapack(out, *operands)
        results = [np.full(like.shape, np.nan, like.dtype) for like in (out if gives_list else [out])]
        for index in np.ndindex(operands[0].shape[:-2]):
            with contextlib.suppress(np.linalg.LinAlgError):
                parts = lapack(out, *(x[index] for x in operands))
                for result, part in zip(results, parts if gives_list else [parts], strict=True):
                    result[index] = part
        return results if gives_list else results[0]

    # Only the numpy device holds LAPACK to one thread, so folding would give bits that depend on the machine.
    Primitive(name, Kind.DECOMPOSITION, reference=reference, gradient=gradient, folds=False, gives_list=gives_list)


_declare("solve", lambda out, matrix, right: np.linalg.solve(matrix, right), _solve_gradient)
_declare("det", lambda out, matrix: np.linalg.det(matrix), _det_gradient)
_declare("cholesky", lambda out, matrix: np.linalg.cholesky(matrix), _cholesky_gradient)
_declare("qr", _qr, _qr_gradient, gives_list=True)
_declare("svd", _svd, _svd_gradient, gives_list=True)
_declare("eigh", lambda outs, matrix: np.linalg.eigh(_finite(matrix)), _eigh_gradient, gives_list=True)
