"""Ops that pick elements out of a tensor, or put them into one."""

from __future__ import annotations

import math
from typing import Any

from tfl.engine.ops.arguments import Lengths, Raw, Sizes, to_int, to_length, to_tensor
from tfl.engine.ops.data_dependent_sizes import each
from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import DETAIL, check_range, fail_if
from tfl.engine.program.dims import (
    at_least,
    at_most,
    ceil_div,
    format_shape,
    is_negative,
    is_symbolic,
    never_negative,
    shapes_differ,
)
from tfl.engine.program.dtypes import INT32, INT64, INTEGERS, NUMBERS, NUMBERS_OR_BOOLEANS, Array
from tfl.engine.program.elementwise import broadcast_shape, cast, select, settle, typed
from tfl.engine.program.errors import OpError, normalize_axis, require, require_family
from tfl.engine.program.ir import Known, Tensor, constant
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.static_values import constant_value

FAMILY = "Shapes"
_PAST_ANY_AXIS = 2**56


def as_indices(x: Tensor) -> Tensor:
    if x.weak and x.size == 0:  # The literal [].
        return cast(x, INT32)
    require_family(x, INTEGERS)
    return settle(x) if x.dtype in (INT32, INT64) else cast(x, INT64)


def _checked(indices: Tensor, count: int) -> Tensor:
    known = constant_value(indices)
    if known is None or is_symbolic(count) or known.size == 0 or known.min() < 0 or known.max() >= count:
        check_range(indices, count)
    return indices


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    taken, count = p.take(p.move_axis(x, axis, 0), indices), indices.rank
    return p.transpose(taken, [*range(count, count + axis), *range(count), *range(count + axis, taken.rank)])


@op(internal=True, adapts=True)
def index(x: Raw, *keys: Raw) -> Tensor | list[Tensor]:
    """numpy's basic indexing."""
    if isinstance(x, list) and len(keys) == 1 and any(isinstance(item, Tensor) for item in x):
        if isinstance(keys[0], slice):
            return x[slice(*_bounds(keys[0]))]
        if not isinstance(keys[0], Tensor) or keys[0].known == Known.ALWAYS:
            return to_tensor(x[_position(to_int(keys[0], "an index"), len(x), "a list")])
    x = to_tensor(x)
    if len(keys) == 1 and type(keys[0]) is int and (sizes := _fixed_integers(x)) is not None:  # As in `shape(x)[-1]`.
        return constant(sizes[_position(keys[0], len(sizes), "an axis")], x.dtype, x.weak)
    taken = sum(key is not None and key is not ... for key in keys)
    require(taken <= x.rank, f"was given {taken} indices", x)
    require(sum(key is ... for key in keys) <= 1, "takes ... only once")
    axis, skipped = 0, x.rank - taken
    for key in keys:
        if key is None:
            x = p.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        elif isinstance(key, slice):
            x = _slice_range(x, axis, *_bounds(key))
        elif key is not ...:
            x = _pick(x, axis, to_tensor(key, "an index"))
            continue
        axis += skipped if key is ... else 1
    return x  # type: ignore[no-any-return]


def _fixed_integers(x: Tensor) -> Array | None:
    is_list = x.known == Known.ALWAYS and x.value is not None and x.rank == 1 and x.value.dtype.kind in "iu"
    return x.value if is_list else None


def _bounds(key: slice) -> list[Any]:
    ends = each(lambda bound: None if bound is None else to_length(bound, "a slice's bound"), (key.start, key.stop))
    step = None if key.step is None else to_int(key.step, "a slice's bound")
    require(step != 0, "cannot take a step of 0")
    return [*ends, step]


def _position(index: int, length: int, what: str) -> int:
    position = index + length if is_negative(index) else index
    require(
        not is_negative(position) and not is_negative(length - 1 - position),
        f"{index} is out of range for {what} of {length}",
    )
    return position


def _pick(x: Tensor, axis: int, key: Tensor) -> Tensor:
    if key.rank or key.dtype.kind not in "iu":
        raise OpError("needs integers, slices, None or ...", key, help="pick many elements with gather", code="type")
    length, known = x.shape[axis], constant_value(key)
    if known is not None:
        position = _position(known.item(), length, "an axis")
        return p.reshape(p.slice_axis(x, axis, position, 1), p.with_size(x.shape, axis))
    key = p.counting_to(as_indices(key), length)
    fail_if((key < -length) | (key >= length), f"index {DETAIL} is out of range for an axis of {length}", key)
    return take_along(x, select(key < 0, key + length, key), axis)


def _slice_range(x: Tensor, axis: int, start: int | None, stop: int | None, step: int | None) -> Tensor:
    length, step = x.shape[axis], 1 if step is None else step
    if not any(is_symbolic(size) or is_open(size) for size in (length, start, stop)):
        span = range(length)[start:stop:step]
        return p.slice_axis(x, axis, span.start if span else 0, len(span), step if len(span) > 1 else 1)
    # Each bound is clamped only on the side that changes the count, which keeps the formulas short.
    if step > 0:
        first = 0 if start is None else at_least(_from_start(start, length), 0)
        last = length if stop is None else at_most(_from_start(stop, length), length)
    else:
        first = length - 1 if start is None else at_most(_from_start(start, length), length - 1)
        last = -1 if stop is None else at_least(_from_start(stop, length), -1)
    return p.slice_axis(
        x, axis, first, ceil_div(at_least(last - first if step > 0 else first - last, 0), abs(step)), step
    )


def _from_start(bound: int, length: int) -> int:
    """A slice's bound, which counts from the end if it is negative."""
    if is_symbolic(bound):
        return bound if never_negative(bound) else bound + length * at_most(at_least(-bound, 0), 1)
    if abs(bound) >= _PAST_ANY_AXIS:
        return length if bound > 0 else -1
    return bound + length if bound < 0 else bound


@op(adapts=True)
def slice_(input_: Tensor, begin: Tensor, size: Lengths) -> Tensor:
    """The block of `size` that starts at `begin`. A size of -1 runs to the end. `begin` may vary by step."""
    begin = as_indices(begin)
    require(
        begin.shape == (input_.rank,) and len(size) == input_.rank, "needs a begin and a size for each axis", input_
    )
    x, starts = input_, [p.reshape(start, ()) for start in p.split(begin, [1] * len(size), 0)] if size else []
    for axis, (start, count) in enumerate(zip(starts, size, strict=True)):
        length = x.shape[axis]
        require(
            count == -1 or not (is_negative(count) or is_negative(length - count)),
            f"cannot take {count} from axis {axis}",
            input_,
        )
        if start.known == Known.ALWAYS or count == -1:
            first = to_length(start, "begin")
            count = length - first if count == -1 else count
            fits = not any(map(is_negative, (first, count, length - first - count)))
            require(fits, f"cannot take {count} from {first} along axis {axis}", input_)
            x = p.slice_axis(x, axis, first, count)
        else:
            start = p.counting_to(start, length)
            fail_if(
                (start < 0) | (start > length - count),
                f"a slice of {count} from {DETAIL} does not fit in {length}",
                start,
            )
            x = x if count == length else take_along(x, start + p.iota(count, start.dtype), axis)
    return x


def flat_rows(x: Tensor, indices: Tensor, coordinates: list[Tensor], batch_dims: int) -> Tensor:
    """Row numbers in `x` with its indexed axes joined, where the first `batch_dims` axes go with those of `indices`."""
    fits = batch_dims <= min(indices.rank, x.rank) and not shapes_differ(
        x.shape[:batch_dims], indices.shape[:batch_dims]
    )
    require(batch_dims >= 0 and fits, f"needs the first {batch_dims} axes to agree", x, indices)
    shape = broadcast_shape(coordinates) if coordinates else indices.shape[:-1]
    count = math.prod(size for size in x.shape[: batch_dims + len(coordinates)] if size != 0)
    rows = p.broadcast(p.counting_to(constant(0, indices.dtype), count), shape)
    for axis in range(batch_dims):
        rows = rows * x.shape[axis] + p.positions(shape, axis, rows.dtype)
    for coordinate, length in zip(coordinates, x.shape[batch_dims:], strict=False):
        rows = rows * length + cast(_checked(coordinate, length), rows.dtype)
    return rows


def joined(x: Tensor, count: int) -> Tensor:
    return p.reshape(x, (math.prod(x.shape[:count]), *x.shape[count:]))


def _coordinates(indices: Tensor) -> list[Tensor]:
    require(indices.rank > 0, "needs indices with at least one axis", indices)
    parts = p.split(indices, [1] * indices.shape[-1], indices.rank - 1) if indices.shape[-1] else []
    return [p.reshape(part, indices.shape[:-1]) for part in parts]


@op(adapts=True)
def gather(
    params: Tensor, indices: Tensor, validate_indices: Raw = None, axis: int | None = None, batch_dims: int = 0
) -> Tensor:
    """The slices of `params` at `indices` along `axis`. Indices are always validated."""
    require(
        validate_indices is None or isinstance(validate_indices, bool), "takes its axis by name", help="write axis=..."
    )
    indices = as_indices(indices)
    batch_dims += indices.rank if batch_dims < 0 else 0
    axis = normalize_axis(batch_dims if axis is None else axis, params)
    require(batch_dims <= axis, "needs an axis that is not a batch axis")
    if batch_dims == 0:
        return take_along(params, _checked(indices, params.shape[axis]), axis)
    x = p.move_axis(params, axis, batch_dims)
    taken = p.take(joined(x, batch_dims + 1), flat_rows(x, indices, [indices], batch_dims))
    end = indices.rank + axis - batch_dims
    return p.transpose(
        taken,
        [*range(batch_dims), *range(indices.rank, end), *range(batch_dims, indices.rank), *range(end, taken.rank)],
    )


@op
def gather_nd(params: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices of `params` at the coordinates that the last axis of `indices` holds."""
    indices = as_indices(indices)
    coordinates = _coordinates(indices)
    depth = batch_dims + len(coordinates)
    require(depth <= params.rank and batch_dims < indices.rank, "was given more coordinates than axes", params, indices)
    return p.take(joined(params, depth), flat_rows(params, indices, coordinates, batch_dims))


def rows_to_update(target: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    indices = as_indices(indices)
    coordinates = _coordinates(indices)
    expected = (*indices.shape[:-1], *target.shape[len(coordinates) :])
    fits = len(coordinates) <= target.rank and not shapes_differ(updates.shape, expected)
    require(fits, f"needs updates of shape {format_shape(expected)}", indices, updates)
    return flat_rows(target, indices, coordinates, 0)


@op
def scatter_nd(indices: Tensor, updates: Tensor, shape: Sizes) -> Tensor:
    """Zeros of `shape`, with `updates` added at `indices`."""
    updates = settle(typed(updates, NUMBERS))
    rows = rows_to_update(Tensor(updates.dtype, tuple(shape)), indices, updates)
    return p.reshape(p.scatter_add(updates, rows, math.prod(shape[: indices.shape[-1]])), shape)


@op
def band_part(input: Tensor, num_lower: int, num_upper: int) -> Tensor:
    """Keeps so many diagonals below and above the main one, and zeroes the rest. -1 keeps them all."""
    require(typed(input, NUMBERS_OR_BOOLEANS).rank >= 2, "needs a matrix", input)
    below = p.counting_to(p.below_diagonal(input.shape), at_least(num_lower, num_upper))
    inside = (below <= num_lower if not is_negative(num_lower) else constant(True)) & (
        -below <= num_upper if not is_negative(num_upper) else constant(True)
    )
    return select(inside, input, 0)
