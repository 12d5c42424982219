"""The primitives that sum, multiply out or order elements along axes, and those that look rows up and scatter them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tfl.engine.program.dims import Shape, at_least, broadcast_size, is_symbolic
from tfl.engine.program.dtypes import FLOAT64, INT32, Array, DType, reduction_identity
from tfl.engine.program.elementwise import cast, equal, in_float32, maximum, select
from tfl.engine.program.ir import Gradients, Instr, Tensor, emit, emit_like
from tfl.engine.program.primitives.movement import (
    broadcast,
    flip,
    inverse_order,
    pad_axis,
    reshape,
    slice_axis,
    transpose,
)
from tfl.engine.program.registry import Kernel, Kind, Primitive, any_types, keeps_shape
from tfl.graphio.data.tensors.floats import is_float

Labels = tuple[int, ...]
_Combining = Literal["add", "multiply", "maximum", "minimum"]


@in_float32
def reduce(x: Tensor, kind: str, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    """Combines along `axes` by `add`, `multiply`, `maximum` or `minimum`."""
    if not axes:
        return x
    axes = tuple(sorted(axis % x.rank for axis in axes))
    result = emit_like("reduce", x, [size for i, size in enumerate(x.shape) if i not in axes], kind=kind, axes=axes)
    return reshape(result, kept_shape(x.shape, axes)) if keepdims else result


def _reduce(out: Tensor, x: Array, kind: str, axes: tuple[int, ...]) -> Any:
    function = getattr(np, kind)
    terms = math.prod(x.shape[axis] for axis in axes)
    if 1 < terms <= 9 and x.size > 4096:  # A pool's few taps: whole-array passes beat numpy's short inner loops.
        taps = np.moveaxis(x, axes, range(len(axes)))
        return functools.reduce(function, (taps[tap] for tap in np.ndindex(taps.shape[: len(axes)])))
    # numpy sums pairwise only along memory. Across it, long float32 sums would drift.
    drifts = kind == "add" and is_float(x.dtype) and terms > 4096 and terms != x.size
    initial = x.dtype.type(reduction_identity(kind, x.dtype))
    return function.reduce(x, axes, FLOAT64 if drifts else x.dtype, initial=initial).astype(x.dtype)


def _reduce_gradient(g: Tensor, out: Tensor, x: Tensor, kind: str, axes: tuple[int, ...]) -> Gradients:
    kept = kept_shape(x.shape, axes)
    if kind == "add":
        return [broadcast(reshape(g, kept), x.shape)]
    if kind == "multiply":
        return [reshape(g, kept) * product_of_others(x, axes)]
    winners = cast(equal(x, reshape(out, kept)), x.dtype)
    return [winners * (reshape(g, kept) / total(winners, axes, keepdims=True))]


Primitive(
    "reduce",
    Kind.ALONG_AXES,
    {"kind": _Combining, "axes": tuple[int, ...]},
    reference=_reduce,
    gradient=_reduce_gradient,
    shapes_fit=lambda out, x, kind, axes: out.shape == tuple(size for i, size in enumerate(x.shape) if i not in axes),
    compiles=True,
)


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def total(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    return reduce(x, "add", range(x.rank) if axes is None else axes, keepdims)


@in_float32
def mean(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    return total(x, axes, keepdims) / math.prod(x.shape[axis] for axis in axes)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """The transpose of `broadcast`."""
    padded = (1,) * (x.rank - len(shape)) + shape
    for axis, size in enumerate(padded):
        if is_symbolic(size) and size != x.shape[axis]:  # It may be fed as 1, so the axis holds one copy or many.
            copies = x.shape[axis] // at_least(size, 1)
            x = total(reshape(x, (*x.shape[:axis], copies, size, *x.shape[axis + 1 :])), [axis])
    return reshape(total(x, [axis for axis in range(x.rank) if padded[axis] == 1 != x.shape[axis]]), shape)


def cumprod(x: Tensor, axis: int, exclusive: bool) -> Tensor:
    """The running product, in passes that each double how far it reaches."""
    length = x.shape[axis]

    def shifted(values: Tensor, by: int) -> Tensor:
        return slice_axis(pad_axis(values, axis, by, 0, 1), axis, 0, length)

    x = shifted(x, int(exclusive))
    for level in range(max(length - 1, 0).bit_length()):
        x = x * shifted(x, 2**level)
    return x


def product_of_others(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each element, the product of the others, by running products from both ends. No division, so zeros
    are no special case, at any order."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = transpose(x, order)
    count = math.prod(x.shape[axis] for axis in axes)
    rows = reshape(moved, (math.prod(moved.shape[: -len(axes)]), count))
    others = cumprod(rows, 1, True) * flip(cumprod(flip(rows, 1), 1, True), 1)
    return transpose(reshape(others, moved.shape), inverse_order(order))


@in_float32
def cumsum(x: Tensor, axis: int) -> Tensor:
    return emit_like("cumsum", x, x.shape, axis=axis)


Primitive(
    "cumsum",
    Kind.ALONG_AXES,
    {"axis": int},
    reference=lambda out, x, axis: np.cumsum(x, axis, x.dtype),
    gradient=lambda g, out, x, axis: [flip(cumsum(flip(g, axis), axis), axis)],
    shapes_fit=keeps_shape,
    compiles=True,
)


def argsort(x: Tensor, descending: bool) -> Tensor:
    """A stable order along the last axis, with NaN as the largest value."""
    return emit("argsort", (x,), INT32, x.shape, descending=descending)


def _argsort(out: Tensor, x: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, kind="stable").astype(INT32)
    return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1], INT32)


Primitive(
    "argsort", Kind.ALONG_AXES, {"descending": bool}, reference=_argsort, shapes_fit=keeps_shape, types_fit=any_types
)


def take(x: Tensor, indices: Tensor) -> Tensor:
    """The rows of `x` at `indices`, which are clamped into range."""
    return emit_like("take", x, indices.shape + x.shape[1:], indices)


@in_float32
def scatter(updates: Tensor, indices: Tensor, rows: int, kind: str) -> Tensor:
    """Each row is the reduction, by `kind`, of the updates whose index names it."""
    return emit_like("scatter", updates, (rows, *updates.shape[indices.rank :]), indices, kind=kind)


def scatter_add(updates: Tensor, indices: Tensor, rows: int) -> Tensor:
    """The transpose of `take`."""
    return scatter(updates, indices, rows, "add")


def _rows(indices: Array, count: int) -> Array:
    return np.asarray(np.clip(indices.astype(np.int64), 0, count - 1))


def _take(out: Tensor, x: Array, indices: Array) -> Array:
    if not len(x):
        return np.zeros(out.shape, x.dtype)
    rows = _rows(indices, len(x))
    return np.take(x, rows, 0) if x.flags.aligned else np.array(x[rows])  # `take` would first align all of a table.


def _scatter(out: Tensor, updates: Array, indices: Array, kind: str) -> Array:
    result = np.full(out.shape, reduction_identity(kind, updates.dtype), updates.dtype)
    if result.size:
        getattr(np, kind).at(result, _rows(indices, len(result)), updates)
    return result


def _scatter_gradient(g: Tensor, out: Tensor, updates: Tensor, indices: Tensor, kind: str) -> Gradients:
    def over_row(values: Tensor, kind: str = "add") -> Tensor:
        return take(scatter(values, indices, out.shape[0], kind), indices)

    g = take(g, indices)
    if kind == "multiply":
        is_zero = equal(updates, 0)
        safe, zeros = select(is_zero, 1, updates), cast(is_zero, g.dtype)
        return [select(equal(over_row(zeros), zeros), g * over_row(safe, kind) / safe, 0)]
    if kind == "add":
        return [g]
    wins = equal(updates, take(out, indices))
    return [select(wins, g / maximum(over_row(cast(wins, g.dtype)), 1), 0)]


def _is_indexed(out: DType, values: DType, indices: DType) -> bool:
    return values == out and indices.kind in "iu"


Primitive(
    "take",
    Kind.COPY,
    reference=_take,
    gradient=lambda g, out, x, indices: [scatter_add(g, indices, x.shape[0])],
    shapes_fit=lambda out, x, indices: out.shape == indices.shape + x.shape[1:],
    types_fit=_is_indexed,
    compiles=True,
)
Primitive(
    "scatter",
    Kind.ALONG_AXES,
    {"kind": _Combining},
    reference=_scatter,
    gradient=_scatter_gradient,
    shapes_fit=lambda out, updates, indices, kind: updates.shape == indices.shape + out.shape[1:],
    types_fit=_is_indexed,
    compiles=True,
)


@in_float32
def dot(a: Tensor, b: Tensor, a_labels: Sequence[int], b_labels: Sequence[int], labels: Sequence[int]) -> Tensor:
    """An einsum of two operands, in which each label stands in at least two of the three lists, once in each."""
    sizes: dict[int, Any] = {}
    for label, size in zip((*a_labels, *b_labels), a.shape + b.shape, strict=True):
        sizes[label] = broadcast_size(sizes.get(label, 1), size)  # An open size may be a 1 that is then dropped.
    # Numbered as they first appear, so that equal contractions have equal attributes.
    number = {label: i for i, label in enumerate(dict.fromkeys((*a_labels, *b_labels)))}
    canonical = tuple(tuple(number[label] for label in group) for group in (a_labels, b_labels, labels))
    return emit_like("dot", a, [sizes[label] for label in labels], b, labels=canonical)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of matrices whose leading axes agree."""
    batch = range(3, a.rank + 1)
    return dot(a, b, (*batch, 0, 1), (*batch, 1, 2), (*batch, 0, 2))


def dot_kernel(instr: Instr, matmul: Kernel = np.matmul) -> Kernel:
    """Lays both operands out as stacks of matrices, for BLAS."""
    left, right, result = instr.attrs["labels"]
    if (left, right, result) == ((0, 1), (1, 2), (0, 2)):
        return matmul
    sizes = dict(zip(left + right, instr.inputs[0].shape + instr.inputs[1].shape, strict=True))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label not in result]

    def as_matrices(labels: tuple[int, ...], first: list[int], second: list[int]) -> Callable[[Array], Array]:
        # Keep the axis that is contiguous in memory last: BLAS takes a transposed matrix as it is.
        swapped = bool(labels) and labels[-1] in first
        groups = (batch, second, first) if swapped else (batch, first, second)
        order = [labels.index(label) for group in groups for label in group]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return lambda x: x.transpose(order).reshape(shape).swapaxes(1, 2 if swapped else 1)

    of_a, of_b, made = as_matrices(left, rows, inner), as_matrices(right, inner, columns), batch + rows + columns
    shape, order = [sizes[label] for label in made], [made.index(label) for label in result]
    return lambda x, y: matmul(of_a(x), of_b(y)).reshape(shape).transpose(order)


def _dot_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> Gradients:
    left, right, result = labels
    return dot(g, b, result, right, left), dot(a, g, left, result, right)


def _dot_flops(out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> int:
    return 2 * math.prod(dict(zip(labels[0] + labels[1], a.shape + b.shape, strict=True)).values())


def _dot_fits(out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> bool:
    every, sizes = sum(labels, ()), a.shape + b.shape + out.shape
    is_paired = len(every) == len(sizes) and all(every.count(label) > 1 for label in every)
    return is_paired and len(set(zip(every, sizes, strict=True))) == len(set(every))


Primitive(
    "dot",
    Kind.DOT,
    {"labels": tuple[Labels, ...]},  # Of the two operands' axes, and of the result's.
    specialize=dot_kernel,
    gradient=_dot_gradient,
    flops=_dot_flops,
    shapes_fit=_dot_fits,
    compiles=True,
)
