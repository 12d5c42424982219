"""Ops that make tensors out of nothing."""

from __future__ import annotations

import json
import math
from typing import Any

from tfl.engine.ops.arguments import Dimensions, Size, Sizes, Static, to_size
from tfl.engine.ops.data_dependent_sizes import folded
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import current_step
from tfl.engine.program import dims
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import DETAIL, fail_if
from tfl.engine.program.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    NUMBERS,
    STRING,
    DType,
    highest,
    index_type,
    lowest,
)
from tfl.engine.program.elementwise import (
    adapt,
    cast,
    elementwise,
    equal,
    is_finite,
    literal,
    not_equal,
    same_type,
    select,
    settle,
    settled_type,
)
from tfl.engine.program.errors import OpError, normalize_axis, require, require_family
from tfl.engine.program.ir import Known, Operand, Tensor, constant
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float, kind_of
from tfl.graphio.diagnostics import listed

FAMILY = "Sources"


@op
def placeholder(dtype: DType = FLOAT32, shape: Dimensions | None = None, default: Tensor | None = None) -> Tensor:
    """A tensor that is fed. A dimension is a number, a name such as `batch`, or `null`. Without a shape it takes
    any. `default` stands in when it is not fed."""
    step = current_step()
    default = default and adapt(default, dtype)
    if shape is None:
        if default is None or step.training is None:
            raise dims.NotKnownYet
        return default
    declared = tuple(
        dims.anonymous(step.node.name, axis) if size is None else dims.symbol(size) if isinstance(size, str) else size
        for axis, size in enumerate(shape)
    )
    if len(declared) == 2 and dims.is_symbolic(declared[1]) and (width := step.widths.get(step.node.name)):
        step.sizes |= {name: width} if (name := dims.dimension_name(declared[1])) else {}
        declared = (declared[0], width)
    declared = dims.resolve(declared, step.sizes)
    if default is not None:
        fits = default.rank == 0 or not dims.shapes_differ(default.shape, declared)
        require(fits, f"needs a default of shape {dims.format_shape(declared)}", default)
        if step.training is not None:
            for name, size in zip(map(dims.dimension_name, declared), default.shape, strict=False):
                step.sizes |= {name: size} if name else {}
            if not default.rank and any(map(dims.is_symbolic, declared)):
                step.unshaped.append(step.node)
            return default if default.rank else p.broadcast(default, declared)
    result = Tensor(dtype, declared, known=Known.WHEN_FED)
    step.unfed[result] = step.node
    return result


@op(name="literal", internal=True, adapts=True)
def literal_node(value: Tensor) -> Tensor:
    """A node that is only a literal."""
    return value


@op(name="constant")
def constant_(value: Tensor, dtype: DType | None = None, shape: Sizes | None = None) -> Tensor:
    """A literal with a fixed type. With `shape`, its elements are laid out anew, or one is repeated."""
    if dtype is not None and BOOL in (dtype, value.dtype) and STRING not in (dtype, value.dtype):
        value = cast(value, dtype)
    value = settle(value) if dtype is None else adapt(value, dtype)
    if shape is None:
        return value
    if value.size == 1:
        return p.broadcast(p.reshape(value, ()), shape)
    require(not dims.differ(value.size, math.prod(shape)), f"cannot fill {dims.format_shape(shape)}", value)
    return p.reshape(value, shape)


@op
def load(file: str, key: str | None = None) -> Tensor:
    """A constant from a `.npy` file, or the entry `key` of a `.npz` or `.safetensors` file."""
    return constant(current_step().load(file, key))


@op(adapts=True)
def setting(
    file: str, key: Static, default: Tensor | None = None, optional: bool = False, among: Static = None
) -> Tensor:
    """The value of `key` in a JSON file, or `default` if it is missing or null. A list of keys leads into nested
    mappings and lists. A number is a literal. An `optional` file may be missing too. A value that is not `among` the
    listed ones is refused."""
    parts = key if isinstance(key, list) else [key]
    require(bool(parts) and all(isinstance(part, str) for part in parts), "needs a key in quotes, or a list of them")
    require(among is None or isinstance(among, list), "needs among to be a list")
    value, name = current_step().setting(file, parts, optional), ".".join(parts)
    if value is None:
        if default is None:
            raise OpError(f"finds no {name} in {file}", help="add it there, or give a default", code="data")
        return default
    if among is not None and any(item not in among for item in value.ravel().tolist()):
        known = listed((json.dumps(item) for item in among), "or")
        message = f"finds {name}: {json.dumps(value.tolist())[:80]} in {file}, which this graph does not compute"
        raise OpError(
            message, help=f"it computes {known}" if among else "it needs that to be unset", code="unsupported"
        )
    return constant(value) if value.dtype.kind == "T" else literal(value)


@op
def zeros(shape: Sizes, dtype: DType = FLOAT32) -> Tensor:
    """A tensor of zeros."""
    return p.full(tuple(shape), 0, dtype)


@op
def ones(shape: Sizes, dtype: DType = FLOAT32) -> Tensor:
    """A tensor of ones."""
    require(dtype != STRING, "cannot make strings")
    return p.full(tuple(shape), 1, dtype)


@op
def fill(dims: Sizes, value: Tensor) -> Tensor:
    """A tensor of shape `dims` whose every element is the scalar `value`."""
    require(value.rank == 0, "needs a scalar value", value)
    return p.broadcast(settle(value), dims)


@op(type_of="input")
def zeros_like(input: Tensor, dtype: DType | None = None) -> Tensor:
    """Zeros of the shape and type of `input`."""
    return zeros(input.shape, dtype or settle(input).dtype)


@op(type_of="input")
def ones_like(input: Tensor, dtype: DType | None = None) -> Tensor:
    """Ones of the shape and type of `input`."""
    return ones(input.shape, dtype or settle(input).dtype)


@op
def eye(
    num_rows: Size, num_columns: Size | None = None, batch_shape: Sizes | None = None, dtype: DType = FLOAT32
) -> Tensor:
    """An identity matrix, or a stack of them."""
    require(dtype != STRING, "cannot make strings")
    shape = (num_rows, num_rows if num_columns is None else num_columns)
    matrix = cast(equal(p.below_diagonal(shape), 0), dtype)
    return p.broadcast(matrix, (*(batch_shape or ()), *shape))


@op
def range_(start: Tensor, limit: Tensor | None = None, delta: Operand = 1, dtype: DType | None = None) -> Tensor:
    """Numbers from `start` up to but not including `limit`. With one argument, from 0."""
    first, last, stride = same_type(*((start, limit) if limit else (0, start)), delta, family=NUMBERS)
    for bound in (first, last, stride):
        require(bound.rank == 0, "needs scalars", bound)
    bounds: list[Any] = [None if (value := folded(x)) is None else value.tolist() for x in (first, last, stride)]
    low, high, step = bounds
    is_known = all(bound is not None for bound in bounds)
    count = _count(low, high, step) if is_known else _decided_count(first, last, stride)
    result = dtype or settled_type([first, last, stride])
    require(kind_of(result) in NUMBERS.kinds, "makes numbers only")
    if result.kind in "iu" and is_known and not dims.is_symbolic(high - low) and not dims.is_symbolic(low) and count:
        for end in (low, low + (count - 1) * step):
            require(lowest(result) - 1 < end < highest(result) + 1, f"reaches {end}, which {result} cannot hold")
    if result.kind in "iu" and not is_known and result != first.dtype:
        ends = p.concat([p.reshape(x, (1,)) for x in (first, first + literal(count - 1) * stride)], 0)
        wraps = not_equal(cast(cast(ends, result), INT64), cast(ends, INT64)) & (literal(count) > 0)
        fail_if(wraps, f"range reaches {DETAIL}, which {result} cannot hold", ends)
    wide = result if is_float(result) and is_float(first.dtype) else first.dtype
    return cast(cast(first, wide) + p.iota(count, wide) * cast(stride, wide), result)


def _count(low: Any, high: Any, step: Any) -> int:
    require(step != 0 and not any(isinstance(x, float) and not math.isfinite(x) for x in (low, high, step)),
            "needs finite bounds and a delta other than 0")  # fmt: skip
    if is_open(low) or is_open(high):  # Whole floats, such as a length that was cast, need not fix it.
        low, high, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (low, high, step))
    if dims.is_symbolic(high - low):
        return dims.ceil_div(high - low, step) if step > 0 else dims.ceil_div(low - high, -step)
    require((high - low) * step >= 0, f"cannot get from {low} to {high} in steps of {step}")
    require(abs(high - low) < 2**63 * abs(step), "makes more numbers than the limit of 2 ** 63")
    count: int = math.ceil((high - low) / step) if isinstance(step, float) else -((low - high) // step)
    return count


def _decided_count(first: Tensor, last: Tensor, stride: Tensor) -> int:
    wide = FLOAT64 if is_float(first.dtype) else INT64
    distance, step = cast(last, wide) - cast(first, wide), cast(stride, wide)
    is_unit = (known := constant_value(stride)) is not None and bool(known == 1)
    if wide == FLOAT64:
        fail_if(~(is_finite(distance) & is_finite(step)), "range needs finite bounds")
    fail_if(equal(step, 0), "range needs a delta other than 0")
    fail_if(elementwise("sign", distance) * step < 0, "range cannot get to its limit in steps of this sign")
    # Without the division, `range(n)` has the very size that `n` has elsewhere.
    count: int = to_size(cast(distance if is_unit and wide == INT64 else -(-distance // step), INT64), "its length")
    return count


@op
def linspace(start: Tensor, stop: Tensor, num: Size, axis: int = 0) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, both included."""
    if start.dtype.kind in "iu" and stop.dtype.kind in "iu" and not (start.weak and stop.weak):
        start, stop = (cast(x, FLOAT64) for x in same_type(start, stop))
    start, stop = map(settle, same_type(start, stop, family=FLOATS))
    step = (stop - start) / max(num - 1, 1)
    position = p.positions((num, *step.shape), 0)
    values = select(equal(position, max(num - 1, 1)), stop, start + cast(position, step.dtype) * step)
    return p.move_axis(values, 0, normalize_axis(axis, values))


@op
def one_hot(
    indices: Tensor,
    depth: Size,
    on_value: Tensor | None = None,
    off_value: Tensor | None = None,
    axis: int | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """`on_value` at each index along a new axis, and `off_value` elsewhere. An index out of range selects nothing."""
    require_family(indices, INTEGERS)
    given = [value for value in (on_value, off_value) if value]
    for value in given:
        require(value.rank == 0, "needs scalars for on_value and off_value", value)
    dtype = dtype or (settled_type(same_type(*given)) if given else FLOAT32)
    require(dtype != STRING or len(given) == 2, "needs both on_value and off_value for strings")
    on, off = (
        adapt(value, dtype) if value else constant(usual, dtype) for value, usual in ((on_value, 1), (off_value, 0))
    )
    axis = normalize_axis(-1 if axis is None else axis, indices, indices.rank + 1)
    column = p.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    column = cast(column, INT64) if column.dtype.itemsize < 4 or index_type(depth) == INT64 else column
    return select(equal(column, p.positions(p.with_size(column.shape, axis, depth), axis, column.dtype)), on, off)
