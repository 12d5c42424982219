"""Ops that report or change a shape."""

from __future__ import annotations

import math

import numpy as np

from tfl.engine.ops.arguments import (
    Amounts,
    Ints,
    Lengths,
    PadMode,
    Raw,
    Size,
    Sizes,
    Static,
    stack_tensors,
    to_int,
    to_size,
)
from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import differ, format_shape, is_negative, is_symbolic, shapes_differ
from tfl.engine.program.dtypes import INT64, STRING, DType, misfit
from tfl.engine.program.elementwise import broadcast_pair, same_type, select
from tfl.engine.program.errors import OpError, normalize_axes, normalize_axis, require
from tfl.engine.program.ir import Tensor, constant

FAMILY = "Shapes"


def _sizes(value: object, out_type: DType | None) -> Tensor:
    array = np.array(value)
    require(out_type is None or out_type.kind in "iu", "needs an integer out_type")
    if out_type and array.dtype != object and (wrong := misfit(array, out_type)) is not None:
        raise OpError(f"gives {wrong}, which {out_type} cannot hold", code="type")
    return constant(array, out_type or INT64, weak=out_type is None)


@op(adapts=True, type_of="input")
def shape(input: Tensor, out_type: DType | None = None) -> Tensor:
    """The size of each axis. Like a literal, it takes the type of what it meets."""
    return _sizes(input.shape, out_type)


@op(adapts=True, type_of="input")
def size(input: Tensor, out_type: DType | None = None) -> Tensor:
    """The number of elements."""
    return _sizes(input.size, out_type)


@op(adapts=True, type_of="input")
def rank(input: Tensor) -> Tensor:
    """The number of axes."""
    return _sizes(input.rank, None)


def _fill_in(sizes: Ints, remaining: int | None) -> list[int]:
    return [remaining if size == -1 and remaining is not None else size for size in sizes]


@op(adapts=True)
def reshape(tensor: Tensor, shape: Lengths, *, copy_zeros: bool = False) -> Tensor:
    """The same elements in another shape. One size may be -1, and is worked out. With `copy_zeros`, a 0 stands for
    the size that the axis has."""
    if copy_zeros:
        shape = [tensor.shape[i] if size == 0 and i < tensor.rank else size for i, size in enumerate(shape)]
    given = [size for size in shape if size != -1]
    require(
        len(shape) - len(given) <= 1 and not any(map(is_negative, given)), "takes one -1 and no other negative size"
    )
    message = f"cannot fit {tensor.size} elements into {format_shape(shape)}"
    if len(given) < len(shape):
        # With no elements, TensorFlow matches the axes that are not empty.
        have, taken = (math.prod(size for size in sizes if size != 0) for sizes in (tensor.shape, given))
        shape = _fill_in(shape, have // taken if 0 in given else tensor.size // taken)
    require(not differ(math.prod(shape), tensor.size), message, tensor)
    if is_symbolic(tensor.size) and len(given) == len(shape):
        ratio = [_ratio(tensor.size, math.prod(shape)), _ratio(math.prod(shape), tensor.size)]
        require(ratio == [1, 1] or ratio == [None, None], message, tensor)
    return p.reshape(tensor, shape)


def _ratio(a: int, b: int) -> int | None:
    """`a / b` if it is the same whole number whatever is fed."""
    quotient = a // b if b != 0 and is_symbolic(a) and is_symbolic(b) else None
    return None if is_symbolic(quotient) else quotient


@op
def flatten(x: Tensor) -> Tensor:
    """Keeps the first axis and joins the others."""
    require(x.rank > 0, "needs at least one axis", x)
    return p.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


@op(adapts=True)
def transpose(a: Tensor, perm: Ints | None = None) -> Tensor:
    """Puts the axes in the order `perm`, or reverses them."""
    order = list(reversed(range(a.rank))) if perm is None else [normalize_axis(axis, a) for axis in perm]
    require(sorted(order) == list(range(a.rank)), f"needs each axis once in perm, not {list(perm or ())}", a)
    return p.transpose(a, order)


@op(adapts=True)
def expand_dims(input: Tensor, axis: int) -> Tensor:
    """Inserts an axis of size 1."""
    axis = normalize_axis(axis, input, input.rank + 1)
    return p.reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


@op(adapts=True)
def squeeze(input: Tensor, axis: Ints | None = None) -> Tensor:
    """Removes the given axes of size 1, or all of them."""
    # `< 2` has no answer for a size that is not fed yet, which rightly puts off the check.
    axes = normalize_axes(axis, input) if axis else [i for i, size in enumerate(input.shape) if 0 < size < 2]
    require(not any(differ(input.shape[i], 1) for i in axes), "can only remove axes of size 1", input)
    return p.reshape(input, [size for i, size in enumerate(input.shape) if i not in axes])


@op(adapts=True)
def broadcast_to(input: Tensor, shape: Sizes) -> Tensor:
    """Repeats `input` to fill `shape`."""
    together = broadcast_pair(tuple(shape), input.shape)
    require(
        together is not None and not shapes_differ(together, tuple(shape)), f"cannot reach {format_shape(shape)}", input
    )
    return p.broadcast(input, shape)


@op(adapts=True)
def broadcast_dynamic_shape(shape_x: Sizes, shape_y: Sizes) -> Tensor:
    """The shape that two shapes broadcast to."""
    together = broadcast_pair(tuple(shape_x), tuple(shape_y))
    require(together is not None, f"cannot broadcast {format_shape(shape_x)} and {format_shape(shape_y)} together")
    return _sizes(together, None)


@op(adapts=True)
def concat(values: list[Tensor], axis: int) -> Tensor:
    """Joins a list of tensors along an axis."""
    require(bool(values), "needs at least one tensor")
    first, *others = values = same_type(*values)
    axis = normalize_axis(axis, first)
    for other in others:
        fits = other.rank == first.rank and not shapes_differ(*(p.with_size(x.shape, axis) for x in (first, other)))
        require(fits, f"needs shapes that differ only along axis {axis}", first, other)
    return p.concat(values, axis)


@op(adapts=True)
def stack(values: list[Tensor], axis: int = 0) -> Tensor:
    """Joins a list of tensors along a new axis."""
    require(bool(values), "needs at least one tensor")
    return stack_tensors(values, normalize_axis(axis, values[0], values[0].rank + 1))


@op(adapts=True)
def unstack(value: Tensor, num: Size | None = None, axis: int = 0) -> list[Tensor]:
    """The list of slices along an axis."""
    axis = normalize_axis(axis, value)
    require(num is None or not differ(num, value.shape[axis]), f"cannot give {num} slices along axis {axis}", value)
    count = value.shape[axis] if num is None else num
    return [p.reshape(part, p.with_size(value.shape, axis)) for part in _split(value, count, 1, axis)]


def _split(value: Tensor, count: int, size: int, axis: int) -> list[Tensor]:
    require(count <= 100_000, "gives at most 100,000 results", value)
    return p.split(value, [size] * count, axis) if count else []


@op(adapts=True)
def split(value: Tensor, num_or_size_splits: Amounts, axis: int = 0) -> list[Tensor]:
    """Cuts into a number of equal parts, or into parts of the listed sizes, one of which may be -1."""
    axis = normalize_axis(axis, value)
    length = value.shape[axis]
    if not isinstance(num_or_size_splits, list):
        count = to_size(num_or_size_splits, "num_or_size_splits")
        require(count > 0 and not differ(length % count, 0), f"cannot cut axis {axis} into {count} equal parts", value)
        return _split(value, count, length // count, axis)
    sizes = [to_int(size, "num_or_size_splits") for size in num_or_size_splits]
    parts = _fill_in(sizes, length - sum(sizes) - 1 if sizes.count(-1) == 1 else None)
    fits = bool(parts) and not any(map(is_negative, parts)) and not differ(sum(parts), length)
    require(fits, f"cannot cut axis {axis} into parts of {format_shape(sizes)}", value)
    return p.split(value, parts, axis)


def padding_pairs(paddings: Static, x: Tensor) -> list[tuple[int, int]]:
    pairs = isinstance(paddings, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in paddings)
    require(pairs and len(paddings) == x.rank, "needs a [before, after] pair for each axis", x)
    return [(to_size(before, "padding"), to_size(after, "padding")) for before, after in paddings]


@op
def pad(tensor: Tensor, paddings: Amounts, mode: PadMode = "CONSTANT", constant_values: Tensor | None = None) -> Tensor:
    """Adds [before, after] elements to each axis: a `CONSTANT` (0 by default), a mirror image without or with
    the edge (`REFLECT`, `SYMMETRIC`), copies of the `EDGE`, or the other end (`WRAP`)."""
    pairs = padding_pairs(paddings, tensor)
    if mode != "CONSTANT":
        for axis, (before, after) in enumerate(pairs):
            if mode in ("EDGE", "WRAP"):
                tensor = _continued(tensor, axis, before, after, mode == "WRAP")
            else:
                tensor = _mirrored(tensor, axis, before, after, int(mode == "REFLECT"))
        return tensor
    if constant_values is None:
        return p.pad(tensor, pairs, "" if tensor.dtype == STRING else 0)
    require(constant_values.rank == 0, "needs a scalar for constant_values", constant_values)
    tensor, fill = same_type(tensor, constant_values)
    inside = p.pad(p.full(tensor.shape, True, np.dtype(bool)), pairs, False)
    return select(inside, p.pad(tensor, pairs, "" if tensor.dtype == STRING else 0), fill)


def _continued(x: Tensor, axis: int, before: int, after: int, wraps: bool) -> Tensor:
    if before == after == 0:
        return x
    length = x.shape[axis]
    require(length != 0, f"has nothing to continue along axis {axis}", x)
    positions = p.iota(before + length + after) - before  # `take` clamps them.
    return p.move_axis(p.take(p.move_axis(x, axis, 0), positions % length if wraps else positions), 0, axis)


def _mirrored(x: Tensor, axis: int, before: int, after: int, skip: int) -> Tensor:
    if before == after == 0:
        return x
    length = x.shape[axis]
    require(
        not any(is_negative(length - skip - n) for n in (before, after)), f"cannot mirror so much of axis {axis}", x
    )
    start, end = (
        p.slice_axis(x, axis, before - 1 + skip, before, -1),
        p.slice_axis(x, axis, length - 1 - skip, after, -1),
    )
    return p.concat([start, x, end], axis)


@op(adapts=True)
def tile(input: Tensor, multiples: Sizes) -> Tensor:
    """Repeats the whole tensor along each axis."""
    require(len(multiples) == input.rank, "needs one multiple for each axis", input)
    for axis, (times, length) in enumerate(zip(multiples, input.shape, strict=True)):
        if times != 1:
            shape = input.shape
            repeated = p.broadcast(expand_dims(input, axis), p.with_size(shape, axis, times, length))
            input = p.reshape(repeated, p.with_size(shape, axis, times * length))
    return input


@op(adapts=True)
def reverse(tensor: Tensor, axis: Ints) -> Tensor:
    """Reverses the given axes."""
    for i in normalize_axes(axis, tensor):
        tensor = p.flip(tensor, i)
    return tensor


@op(adapts=True)
def identity(input: Tensor) -> Tensor:
    """The same value: a node to hang `after`, `device` or `collections` on."""
    return input


@op(name="list", internal=True, adapts=True)
def list_node(items: Raw) -> Raw:
    """A node that is a list of other nodes."""
    return items
