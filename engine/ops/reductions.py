"""Ops along axes: reductions, running sums and sorting."""

from __future__ import annotations

import math

from tfl.engine.ops.arguments import Direction, Ints, Size
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import only_shape_matters
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import DETAIL, fail_if
from tfl.engine.program.dims import at_least, is_negative
from tfl.engine.program.dtypes import (
    BOOLEANS,
    FLOATS,
    INT32,
    INT64,
    NUMBERS,
    NUMBERS_OR_BOOLEANS,
    DType,
    Family,
    highest,
    index_type,
)
from tfl.engine.program.elementwise import (
    absolute,
    cast,
    elementwise,
    equal,
    exp,
    is_finite,
    log,
    not_equal,
    select,
    sqrt,
    stop_gradient,
    typed,
)
from tfl.engine.program.errors import normalize_axes, normalize_axis, require
from tfl.engine.program.ir import Tensor, constant
from tfl.graphio.data.tensors.floats import is_float

FAMILY = "Reductions"


def _reduction(name: str, kind: str, family: Family, doc: str) -> None:
    @op(name=name, adapts=True, doc=doc)
    def function(input_tensor: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
        return p.reduce(typed(input_tensor, family), kind, normalize_axes(axis, input_tensor), keepdims)


_reduction("reduce_sum", "add", NUMBERS, "The sum along `axis`, or of everything.")


@op
def reduce_mean(input_tensor: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The mean. That of integers is an integer, rounded towards zero."""
    x, axes = typed(input_tensor, NUMBERS), normalize_axes(axis, input_tensor)
    if is_float(x.dtype):
        return p.mean(x, axes, keepdims)
    total, count = (
        p.total(cast(x, INT64) if x.dtype.itemsize < 8 else x, axes, keepdims),
        math.prod(x.shape[i] for i in axes),
    )
    return cast(elementwise("sign", total) * (absolute(total) // at_least(count, 1)), x.dtype, x.weak)


_reduction("reduce_prod", "multiply", NUMBERS, "The product.")
_reduction("reduce_max", "maximum", NUMBERS, "The largest element. NaN is passed on.")
_reduction("reduce_min", "minimum", NUMBERS, "The smallest element. NaN is passed on.")
_reduction("reduce_all", "minimum", BOOLEANS, "Whether all elements are true.")
_reduction("reduce_any", "maximum", BOOLEANS, "Whether any element is true.")


@p.in_float32
def variance(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    def gradient(g: Tensor, out: Tensor, x: Tensor) -> list[Tensor]:
        # The deviations sum to zero, so nothing flows through the mean, which saves a reduction.
        count = max(math.prod(x.shape[i] for i in axes), 1)
        scale = p.reshape(g, p.kept_shape(x.shape, axes)) * (2 / constant(count, x.dtype))
        return [scale * (x - p.mean(x, axes, keepdims=True))]

    deviation = x - p.mean(x, axes, keepdims=True)
    return p.composite("variance", p.mean(deviation * deviation, axes, keepdims), [x], gradient, axes=axes)


@op
def reduce_variance(input_tensor: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The mean squared deviation from the mean."""
    return variance(typed(input_tensor, FLOATS), normalize_axes(axis, input_tensor), keepdims)


@op
@p.in_float32
def reduce_std(input_tensor: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The square root of the variance."""
    return root(reduce_variance(input_tensor, axis, keepdims), 2)


def root(total: Tensor, order: float) -> Tensor:
    """The root of a sum of powers, as a norm is. At 0, where it has a corner, its gradient is 0."""

    def gradient(g: Tensor, out: Tensor, total: Tensor) -> list[Tensor]:
        is_zero = equal(total, 0)
        return [select(is_zero, 0, g / (order * select(is_zero, 1, out) ** (order - 1)))]

    return p.composite("root", sqrt(total) if order == 2 else total ** (1 / order), [total], gradient, order=order)


@op
@p.in_float32
def reduce_logsumexp(input_tensor: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """`log(reduce_sum(exp(x)))`, without overflow."""
    x, axes = typed(input_tensor, FLOATS), normalize_axes(axis, input_tensor)
    top = stop_gradient(p.reduce(x, "maximum", axes, keepdims=True))
    top = select(is_finite(top), top, 0)
    logged = log(p.total(exp(x - top), axes, keepdims))
    return logged + p.reshape(top, logged.shape)


def _first_extreme(x: Tensor, kind: str, axis: int | None, dtype: DType) -> Tensor:
    axis = normalize_axis(-1 if axis is None else axis, typed(x, NUMBERS_OR_BOOLEANS))
    require(x.shape[axis] != 0, "cannot choose from an empty axis", x)
    require(dtype.kind in "iu", "needs an integer output_type")
    winners = equal(x, p.reduce(x, kind, [axis], keepdims=True))
    winners = winners | not_equal(x, x) if is_float(x.dtype) else winners
    first = p.reduce(select(winners, p.positions(x.shape, axis), x.shape[axis]), "minimum", [axis])
    return as_index_type(first, x.shape[axis], dtype)


def as_index_type(indices: Tensor, count: int, dtype: DType) -> Tensor:
    """Indices below `count` in the type that was asked for. The step fails on one that the type cannot hold."""
    if is_negative(int(highest(dtype)) + 1 - count):
        fail_if(indices > highest(dtype), f"the index {DETAIL} does not fit in {dtype}", indices)
    return cast(indices, dtype)


@op
def argmax(input: Tensor, axis: int | None = -1, output_type: DType = INT32) -> Tensor:
    """The index of the first largest element, or of the first NaN."""
    return _first_extreme(input, "maximum", axis, output_type)


@op
def argmin(input: Tensor, axis: int | None = -1, output_type: DType = INT32) -> Tensor:
    """The index of the first smallest element, or of the first NaN."""
    return _first_extreme(input, "minimum", axis, output_type)


@op
def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum. An `exclusive` one leaves out each element itself."""
    axis = normalize_axis(axis, typed(x, NUMBERS))
    x = p.flip(x, axis) if reverse else x
    x = p.slice_axis(p.pad_axis(x, axis, 1, 0), axis, 0, x.shape[axis]) if exclusive else x
    return p.flip(p.cumsum(x, axis), axis) if reverse else p.cumsum(x, axis)


@op
def cumprod(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running product."""
    axis = normalize_axis(axis, typed(x, NUMBERS))
    if only_shape_matters(x.shape[axis]):
        return x
    x = p.cumprod(p.flip(x, axis) if reverse else x, axis, exclusive)
    return p.flip(x, axis) if reverse else x


def take_along_last(x: Tensor, indices: Tensor) -> Tensor:
    rows = p.reshape(p.iota(math.prod(x.shape[:-1]), index_type(x.size)), (*x.shape[:-1], 1))
    return p.take(p.reshape(x, (x.size,)), rows * x.shape[-1] + cast(indices, rows.dtype))


def _sorted(values: Tensor, axis: int, direction: str) -> tuple[Tensor, Tensor]:
    """The values with `axis` last, and their order."""
    x = p.move_axis(values, normalize_axis(axis, typed(values, NUMBERS)), -1)
    require(index_type(x.shape[-1]) == INT32, "can sort fewer than 2 ** 31 elements along an axis", values)
    return x, p.argsort(x, direction == "DESCENDING")


@op
def sort(values: Tensor, axis: int = -1, direction: Direction = "ASCENDING") -> Tensor:
    """The values in order. NaN counts as the largest."""
    return p.move_axis(take_along_last(*_sorted(values, axis, direction)), -1, axis)


@op
def argsort(values: Tensor, axis: int = -1, direction: Direction = "ASCENDING", stable: bool = False) -> Tensor:
    """The indices that would sort the values. Equal values always keep their order."""
    return p.move_axis(_sorted(values, axis, direction)[1], -1, axis)


@op
def top_k(input: Tensor, k: Size = 1, sorted: bool = True) -> list[Tensor]:
    """The `k` largest values along the last axis, largest first, and their indices."""
    x, order = _sorted(input, -1, "DESCENDING")
    require(not is_negative(x.shape[-1] - k), f"needs at least {k} elements along the last axis", input)
    indices = p.slice_axis(order, x.rank - 1, 0, k)
    return [take_along_last(x, indices), indices]
