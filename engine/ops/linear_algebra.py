"""Products, decompositions and norms."""

from __future__ import annotations

import math
import re

from tfl.engine.ops.arguments import Ints, Word
from tfl.engine.ops.reductions import root
from tfl.engine.ops.registry import op
from tfl.engine.program import decompositions as d
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import fail_if
from tfl.engine.program.dims import at_least, differ
from tfl.engine.program.dtypes import FLOATS, INT32, NUMBERS
from tfl.engine.program.elementwise import (
    absolute,
    broadcast_pair,
    equal,
    is_finite,
    same_type,
    select,
    settle_together,
    typed,
)
from tfl.engine.program.errors import OpError, normalize_axes, normalize_axis, require, require_equal
from tfl.engine.program.ir import Tensor
from tfl.engine.program.storage_formats import QUANTIZED_TO, Encoding
from tfl.graphio.data.tensors.floats import is_float, is_half

FAMILY = "Linear algebra"
_EQUATION = re.compile(r"([a-zA-Z]*(\.\.\.)?[a-zA-Z]*(,|->|$))*")
Labelled = tuple[Tensor, list[int]]


def _contract(a: Labelled, b: Labelled, labels: list[int]) -> Tensor:
    """Any product of two operands. Axes of size 1 that broadcast are dropped, not repeated."""
    sizes = [dict(zip(names, x.shape, strict=True)) for x, names in (a, b)]
    operands = []
    for (x, names), other in zip((a, b), reversed(sizes), strict=True):
        kept = [i for i, name in enumerate(names) if x.shape[i] != 1 or other.get(name, 1) == 1]
        operands.append((p.reshape(x, [x.shape[i] for i in kept]), [names[i] for i in kept]))
    (x, left), (y, right) = operands
    (x, left), (y, right) = _summed((x, left), right + labels), _summed((y, right), left + labels)
    return p.dot(x, y, left, right, labels)


def _summed(operand: Labelled, wanted: list[int]) -> Labelled:
    x, names = operand
    return p.total(x, [i for i, name in enumerate(names) if name not in wanted]), [n for n in names if n in wanted]


def _numbers(*tensors: Tensor) -> list[Tensor]:
    """Integer literals stay at 64 bits, so that their product gets the type that it needs."""
    numbers = same_type(*tensors, family=NUMBERS)
    return settle_together(numbers) if is_float(numbers[0].dtype) else numbers


@op
def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    """`a @ b`. Leading axes are a batch, and broadcast."""
    x, y = _numbers(a, b)
    require(min(a.rank, b.rank) >= 2, "needs matrices", a, b, help="make a vector a column with v[:, None]")
    rows, inner, columns = range(3)
    left = [*range(2 - a.rank, 0), *((inner, rows) if transpose_a or adjoint_a else (rows, inner))]
    right = [*range(2 - b.rank, 0), *((columns, inner) if transpose_b or adjoint_b else (inner, columns))]
    require_equal(a.shape[left.index(inner)], b.shape[right.index(inner)], "the inner sizes", a, b)
    require(broadcast_pair(a.shape[:-2], b.shape[:-2]) is not None, "cannot broadcast the batch axes", a, b)
    return _contract((x, left), (y, right), [*range(2 - max(a.rank, b.rank), 0), rows, columns])


def _labels(term: str, rank: int) -> list[int]:
    """Letters are their codes. The axes under `...` count back from -1, so that they line up from the right."""
    before, dots, after = term.partition("...")
    return [*map(ord, before), *(range(len(before + after) - rank, 0) if dots else ()), *map(ord, after)]


def _diagonal(x: Tensor, names: list[int]) -> Labelled:
    """Takes the diagonal wherever a label is repeated."""
    for name in set(names):
        while names.count(name) > 1:
            first, second = [i for i, other in enumerate(names) if other == name][:2]
            on_diagonal = equal(p.positions(x.shape, first), p.positions(x.shape, second))
            x, names = p.total(select(on_diagonal, x, 0), [second]), names[:second] + names[second + 1 :]
    return x, names


@op
def einsum(equation: str, *inputs: Tensor) -> Tensor:
    """A sum of products in Einstein's notation, such as `einsum('bij,bjk->bik', a, b)`."""
    equation = "".join(equation.split())
    require(bool(_EQUATION.fullmatch(equation)) and equation.count("->") <= 1, f"cannot read the equation {equation}")
    sources, arrow, target = equation.partition("->")
    terms = sources.split(",")
    require(len(terms) == len(inputs) and "," not in target, f"has {len(terms)} terms and {len(inputs)} tensors")
    sizes: dict[int, Tensor] = {}
    extents: dict[int, int] = {}
    operands = []
    for term, x in zip(terms, _numbers(*inputs), strict=True):
        names = _labels(term, x.rank)
        require(len(names) == x.rank, f"cannot match the term {term}", x)
        for name, size in zip(names, x.shape, strict=True):
            if name > 0 or size != 1:
                what = f"the sizes of {chr(name) if name > 0 else '...'}"
                require_equal(extents.setdefault(name, size), size, what, sizes.setdefault(name, x), x)
        operands.append(_diagonal(x, names))
    present = {name for _, names in operands for name in names}
    if not arrow:
        target = "..." + "".join(
            sorted(letter for letter in sources if letter.isalpha() and sources.count(letter) == 1)
        )
    result = _labels(target, len(target.replace("...", "")) + sum(name < 0 for name in present))
    sound = len(set(result)) == len(result) and present >= set(result) >= {name for name in present if name < 0}
    require(sound, f"cannot give {target} from {sources}")
    x, names = operands[0]
    for i, operand in enumerate(operands[1:], 2):
        later = result + [name for _, others in operands[i:] for name in others]
        kept = [name for name in dict.fromkeys(later) if name in names or name in operand[1]]
        x, names = _contract((x, names), operand, kept), kept
    x, names = _summed((x, names), result)
    return p.transpose(x, [names.index(name) for name in result])


def _matrices(x: Tensor, square: bool = True) -> Tensor:
    require(x.rank >= 2 and not (square and differ(*x.shape[-2:])), f"needs {'square ' * square}matrices", x)
    return typed(x, FLOATS)


def _decomposable(x: Tensor, square: bool = True) -> Tensor:
    if is_half(x.dtype):
        raise OpError("needs float32 or float64", x, code="type")
    return _matrices(x, square)


def _checked_solution(solution: Tensor, matrix: Tensor, right: Tensor | None = None) -> Tensor:
    """A matrix that already holds NaN passes it on. One that makes NaN out of finite values is singular."""
    finite = [p.reduce(is_finite(x), "minimum", [-2, -1], keepdims=True) for x in (matrix, right or matrix)]
    fail_if(~equal(solution, solution) & finite[0] & finite[1], "the matrix is singular, so it has no inverse")
    return solution


@op(also="inv")
def matrix_inverse(input: Tensor, adjoint: bool = False) -> Tensor:
    """The inverse of each matrix."""
    matrix = _matrices(input)
    return _checked_solution(d.inverse(p.matrix_transpose(matrix) if adjoint else matrix), matrix)


@op
def det(input: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return d.det(_matrices(input))


@op
def solve(matrix: Tensor, rhs: Tensor, adjoint: bool = False) -> Tensor:
    """The `x` for which `matrix @ x` is `rhs`."""
    a, b = same_type(matrix, rhs, family=FLOATS)
    a, b = _matrices(a), _matrices(b, square=False)
    batch = broadcast_pair(a.shape[:-2], b.shape[:-2])
    require(
        batch is not None and not differ(a.shape[-1], b.shape[-2]), "needs rhs to have the matrix's rows", matrix, rhs
    )
    a, b = (p.broadcast(x, (*(batch or ()), *x.shape[-2:])) for x in (a, b))
    return _checked_solution(d.solve(p.matrix_transpose(a) if adjoint else a, b), a, b)


@op
def cholesky(input: Tensor) -> Tensor:
    """The lower triangle `l` for which `l @ transpose(l)` is the matrix. NaN unless it is positive definite."""
    return d.cholesky(_matrices(input))


def _shorter_side(x: Tensor) -> int:
    rows, columns = x.shape[-2:]
    return rows if rows == columns else rows + columns - at_least(rows, columns)


@op
def qr(input: Tensor, full_matrices: bool = False) -> list[Tensor]:
    """`q, r`: orthonormal columns and an upper triangle, whose product is the matrix."""
    x = _decomposable(input, square=False)
    return d.qr(x, x.shape[-2] if full_matrices else _shorter_side(x))


@op
def svd(tensor: Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Tensor | list[Tensor]:
    """`s, u, v`: the singular values, largest first, and the left and right vectors. Only `s` without `compute_uv`."""
    results = d.svd(_decomposable(tensor, square=False), _shorter_side(tensor), full_matrices and compute_uv)
    return results if compute_uv else results[0]


@op
def eigh(tensor: Tensor) -> list[Tensor]:
    """`e, v`: the eigenvalues of a symmetric matrix, smallest first, and its eigenvectors as columns."""
    return d.eigh(_decomposable(tensor))


@op
def trace(x: Tensor) -> Tensor:
    """The sum of each matrix's diagonal."""
    require(typed(x, NUMBERS).rank >= 2, "needs matrices", x)
    return p.total(select(equal(p.below_diagonal(x.shape), 0), x, 0), [-2, -1])


@op
def norm(tensor: Tensor, ord: Word = "euclidean", axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """A vector norm along one axis or of everything, or a matrix norm along two. `ord` is `euclidean`, `fro`,
    `inf` or a positive number."""
    x, axes = typed(tensor, FLOATS), normalize_axes(axis, tensor)
    order = {"euclidean": None, "fro": None, "inf": math.inf}.get(ord.lower(), -1) if isinstance(ord, str) else ord
    is_matrix = axis is not None and len(axes) == 2
    valid = order in (None, 1, 2, math.inf) or (not is_matrix and type(order) in (int, float) and order > 0)
    require(valid and (axis is None or len(axes) in (1, 2)), f"has no norm of order {ord} along {len(axes)} axes")
    if order is None or (order == 2 and not is_matrix):
        result = _vector_norm(x, axes, 2)
    elif axis is None or not is_matrix:
        result = p.reduce(absolute(x), "maximum", axes) if order == math.inf else _vector_norm(x, axes, order)
    else:
        pair = [normalize_axis(i, x) for i in axis]
        x = p.transpose(x, [i for i in range(x.rank) if i not in pair] + pair)
        lines = _singular_values(x) if order == 2 else p.total(absolute(x), [-2 if order == 1 else -1])
        result = p.reduce(lines, "maximum", [-1])
    return p.reshape(result, p.kept_shape(tensor.shape, axes)) if keepdims else result


@p.in_float32
def _singular_values(x: Tensor) -> Tensor:
    return d.svd(x, _shorter_side(x), False)[0]


@p.in_float32
def _vector_norm(x: Tensor, axes: Ints, order: float) -> Tensor:
    return root(p.total(x * x if order == 2 else absolute(x) ** order, axes), order)


@op
def dequantize(
    words: Tensor, format: str, shape: Ints, split: int = 1, inner_first: bool = False, channels_last: bool = False
) -> Tensor:
    """A `float32` weight of `shape` from the words that `tfl optimize --quantize` stored it in. The axes before `split`
    are those that its product sums over if `inner_first`, and otherwise the others. With `channels_last`, the second
    axis was stored after the later ones."""
    require(format in QUANTIZED_TO, f"knows the formats {', '.join(QUANTIZED_TO)}")
    require(0 < split < len(shape) and min(shape) > 0, "needs a split inside a shape that is not empty")
    require(not channels_last or (split == 1 and not inner_first), "needs the outputs first to take channels_last")
    encoding = Encoding(format, tuple(shape), split, inner_first, channels_last)
    fits = (words.dtype, words.shape) == (INT32, encoding.stored_shape)
    require(fits, f"needs int32 words of the shape {list(encoding.stored_shape)}", words)
    return encoding.decoded(words)
