"""The primitives that move, reduce and contract. Callers have checked the arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from tfl.engine.program.attributes import Sliding
from tfl.engine.program.dims import Shape, broadcast_size, is_symbolic
from tfl.engine.program.dtypes import FLOAT32, INT32, INT64, DType, index_type
from tfl.engine.program.elementwise import cast
from tfl.engine.program.ir import Instr, Tensor, constant, emit
from tfl.engine.program.open_sizes import is_open, same
from tfl.graphio.data.tensors.floats import is_half

_P = ParamSpec("_P")


def in_float32(function: Callable[Concatenate[Tensor, _P], Tensor]) -> Callable[Concatenate[Tensor, _P], Tensor]:
    """Makes `function` compute 16-bit floats in float32, so that sums do not round at every term."""

    @functools.wraps(function)
    def widened(x: Tensor, /, *args: _P.args, **keywords: _P.kwargs) -> Tensor:
        if not is_half(x.dtype):
            return function(x, *args, **keywords)
        wide: Any = [cast(a, FLOAT32) if isinstance(a, Tensor) and a.dtype == x.dtype else a for a in (x, *args)]
        return cast(function(*wide, **keywords), x.dtype)

    return widened


def _like(prim: str, x: Tensor, shape: Sequence[int], *others: Tensor, **attrs: Any) -> Tensor:
    return emit(prim, (x, *others), x.dtype, tuple(shape), x.weak, **attrs)


def iota(count: int, dtype: DType | None = None) -> Tensor:
    return emit("iota", (), dtype or index_type(count), (count,))


def counting_to(indices: Tensor, count: int) -> Tensor:
    """Integers in a signed type in which arithmetic on positions up to `count` does not wrap around."""
    return indices if indices.dtype in (INT64, index_type(count)) else cast(indices, INT64)


def positions(shape: Shape, axis: int, dtype: DType | None = None) -> Tensor:
    """Each element's index along `axis`, ready to broadcast to `shape`."""
    return reshape(iota(shape[axis], dtype), [size if i == axis % len(shape) else 1 for i, size in enumerate(shape)])


def below_diagonal(shape: Shape) -> Tensor:
    """How far below the diagonal each element of a matrix lies."""
    dtype = max(map(index_type, shape[-2:]))
    return positions(shape[-2:], 0, dtype) - positions(shape[-2:], 1, dtype)


def full(shape: Shape, value: float, dtype: DType) -> Tensor:
    return broadcast(constant("" if dtype.kind == "T" else value, dtype), shape)


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if same(tuple(shape), x.shape) else _like("reshape", x, shape)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.rank)):
        return x
    return _like("transpose", x, [x.shape[axis] for axis in order], order=tuple(order))


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return transpose(x, order)


def matrix_transpose(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if same(tuple(shape), x.shape) else _like("broadcast", x, shape)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def slice_axis(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    """`count` elements from `start`, `step` apart. The step may be negative."""
    if same(count, x.shape[axis]) and step == 1:
        return x
    return _like("slice", x, with_size(x.shape, axis, count), axis=axis, start=start, step=step)


def flip(x: Tensor, axis: int) -> Tensor:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Tensor, padding: Sequence[tuple[int, int]], value: Any = 0) -> Tensor:
    if all(same(tuple(pair), (0, 0)) for pair in padding):
        return x
    shape = [before + size + after for size, (before, after) in zip(x.shape, padding, strict=True)]
    return _like("pad", x, shape, before=tuple(before for before, _ in padding), value=value)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: Any = 0) -> Tensor:
    return pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.rank)], value)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    # Where one part has a symbolic size and another a number, the number says more.
    shape = tuple(
        min(sizes, key=lambda size: is_symbolic(size) or is_open(size))
        for sizes in zip(*(part.shape for part in parts), strict=True)
    )
    return _like("concat", parts[0], with_size(shape, axis, sum(p.shape[axis] for p in parts)), *parts[1:], axis=axis)


def split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Slices that cover `x`. As one primitive, their gradient is one concatenation."""
    parts = [Tensor(x.dtype, with_size(x.shape, axis, size), x.weak) for size in sizes]
    Instr("split", (x,), parts, {"axis": axis})
    return parts


def take(x: Tensor, indices: Tensor) -> Tensor:
    """The rows of `x` at `indices`, which are clamped into range."""
    return _like("take", x, indices.shape + x.shape[1:], indices)


@in_float32
def scatter(updates: Tensor, indices: Tensor, rows: int, kind: str) -> Tensor:
    """Each row is the reduction, by `kind`, of the updates whose index names it."""
    return _like("scatter", updates, (rows, *updates.shape[indices.rank :]), indices, kind=kind)


def scatter_add(updates: Tensor, indices: Tensor, rows: int) -> Tensor:
    """The transpose of `take`."""
    return scatter(updates, indices, rows, "add")


def windows(x: Tensor, axis: int, count: int, size: int, stride: int, dilation: int = 1) -> Tensor:
    """Replaces an axis by two, so that [i, j] is element `i * stride + j * dilation`."""
    return _like("windows", x, with_size(x.shape, axis, count, size), axis=axis, stride=stride, dilation=dilation)


@in_float32
def overlap_add(x: Tensor, axis: int, length: int, stride: int, dilation: int = 1) -> Tensor:
    """The transpose of `windows`: sums two axes back into one of `length`."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 2 :])
    return _like("overlap_add", x, shape, axis=axis, stride=stride, dilation=dilation)


@in_float32
def reduce(x: Tensor, kind: str, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    """Combines along `axes` by `add`, `multiply`, `maximum` or `minimum`."""
    if not axes:
        return x
    axes = tuple(sorted(axis % x.rank for axis in axes))
    result = _like("reduce", x, [size for i, size in enumerate(x.shape) if i not in axes], kind=kind, axes=axes)
    return reshape(result, kept_shape(x.shape, axes)) if keepdims else result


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
    return reshape(total(x, [axis for axis in range(x.rank) if padded[axis] == 1 != x.shape[axis]]), shape)


def product_of_others(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each element, the product of the others, by running products from both ends. No division, so zeros
    are no special case, at any order."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = transpose(x, order)
    count = math.prod(x.shape[axis] for axis in axes)
    rows = reshape(moved, (math.prod(moved.shape[: -len(axes)]), count))

    def shifted(values: Tensor, by: int) -> Tensor:
        return slice_axis(pad_axis(values, 1, by, 0, 1), 1, 0, count)

    def product_before(values: Tensor) -> Tensor:
        values = shifted(values, 1)
        for level in range(max(count - 1, 0).bit_length()):
            values = values * shifted(values, 2**level)
        return values

    others = product_before(rows) * flip(product_before(flip(rows, 1)), 1)
    return transpose(reshape(others, moved.shape), inverse_order(order))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@in_float32
def cumsum(x: Tensor, axis: int) -> Tensor:
    return _like("cumsum", x, x.shape, axis=axis)


def argsort(x: Tensor, descending: bool) -> Tensor:
    """A stable order along the last axis, with NaN as the largest value."""
    return emit("argsort", (x,), INT32, x.shape, descending=descending)


@in_float32
def dot(a: Tensor, b: Tensor, a_labels: Sequence[int], b_labels: Sequence[int], labels: Sequence[int]) -> Tensor:
    """An einsum of two operands, in which each label stands in at least two of the three lists, once in each."""
    sizes: dict[int, Any] = {}
    for label, size in zip((*a_labels, *b_labels), a.shape + b.shape, strict=True):
        sizes[label] = broadcast_size(sizes.get(label, 1), size)  # An open size may be a 1 that is then dropped.
    # Numbered as they first appear, so that equal contractions have equal attributes.
    number = {label: i for i, label in enumerate(dict.fromkeys((*a_labels, *b_labels)))}
    canonical = tuple(tuple(number[label] for label in group) for group in (a_labels, b_labels, labels))
    return _like("dot", a, [sizes[label] for label in labels], b, labels=canonical)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of matrices whose leading axes agree."""
    batch = range(3, a.rank + 1)
    return dot(a, b, (*batch, 0, 1), (*batch, 1, 2), (*batch, 0, 2))


@in_float32
def convolution(a: Tensor, b: Tensor, prim: str, shape: Shape, sliding: Sliding) -> Tensor:
    """`conv` of images and filters, `conv_input_grad` of a gradient and filters, or `conv_filter_grad` of images
    and a gradient. Each is linear in both operands, and the three are one another's derivatives."""
    return _like(prim, a, shape, b, sliding=sliding)


def composite(
    name: str,
    result: Tensor,
    inputs: Sequence[Tensor],
    rule: Callable[..., Sequence[Tensor | None]] | None = None,
    **settings: Any,
) -> Tensor:
    """`result`, marked as the function `name` of `inputs` and `settings`, for a stage that has that function whole.

    `rule(gradient, result, *inputs)` takes the place of the gradient that its own steps would give. It may be applied
    to a copy of the program, so it must use no tensors but those passed to it.
    """
    return _like("composite", result, result.shape, *inputs, name=name, settings=settings, rule=rule)


def standing_for(value: Tensor, original: Tensor) -> Tensor:
    """`value`, whose gradient goes to `original`."""
    return composite("stand_in", value, [original], lambda gradient, *_: [gradient])
