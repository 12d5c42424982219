"""The primitives that make elements, or move or mark them without looking at their values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfl.engine.program.dims import Shape, is_symbolic
from tfl.engine.program.dtypes import INT64, Array, DType, highest, index_type
from tfl.engine.program.elementwise import broadcasts_to, cast, in_float32
from tfl.engine.program.ir import Gradients, Instr, Tensor, constant, emit, emit_like
from tfl.engine.program.open_sizes import is_open, same
from tfl.engine.program.registry import Kind, Primitive, keeps_shape

_compiled = functools.partial(Primitive, compiles=True)
_WINDOWS = {"axis": int, "stride": int, "dilation": int}

_compiled(
    "constant",
    Kind.SOURCE,
    None,  # It may be marked as `adjustable`.
    reference=lambda out, **_: out.value,
    shapes_fit=lambda out, **_: np.shape(out.value) == out.shape,
)
# Every element holds an open size's value.
_compiled("size", Kind.SOURCE, {"size": int}, reference=lambda out, size: np.full(out.shape, size, out.dtype))


def iota(count: int, dtype: DType | None = None) -> Tensor:
    return emit("iota", (), dtype or index_type(count), (count,))


def _iota(out: Tensor) -> Array:
    fits = out.dtype.kind in "iu" and out.size <= highest(out.dtype)
    return np.arange(out.size, dtype=out.dtype) if fits else np.arange(out.size).astype(out.dtype)


_compiled("iota", Kind.SOURCE, reference=_iota)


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


def or_zeros(gradients: Gradients, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [gradient or zeros_like(tensor) for gradient, tensor in zip(gradients, tensors, strict=True)]


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if same(tuple(shape), x.shape) else emit_like("reshape", x, shape)


_compiled(
    "reshape",
    Kind.VIEW,
    reference=lambda out, x: x.reshape(out.shape),
    gradient=lambda g, out, x: [reshape(g, x.shape)],
    shapes_fit=lambda out, x: x.size == out.size,
)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.rank)):
        return x
    return emit_like("transpose", x, [x.shape[axis] for axis in order], order=tuple(order))


_compiled(
    "transpose",
    Kind.VIEW,
    {"order": tuple[int, ...]},
    reference=lambda out, x, order: x.transpose(order),
    gradient=lambda g, out, x, order: [transpose(g, inverse_order(order))],
    shapes_fit=lambda out, x, order: out.shape == tuple(x.shape[axis] for axis in order),
)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return transpose(x, order)


def matrix_transpose(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if same(tuple(shape), x.shape) else emit_like("broadcast", x, shape)


_compiled(
    "broadcast",
    Kind.VIEW,
    reference=lambda out, x: np.broadcast_to(x, out.shape),
    gradient=lambda g, out, x: [g],
    shapes_fit=lambda out, x: broadcasts_to(out, x, out),
)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def slice_axis(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    """`count` elements from `start`, `step` apart. The step may be negative."""
    if same(count, x.shape[axis]) and step == 1:
        return x
    return emit_like("slice", x, with_size(x.shape, axis, count), axis=axis, start=start, step=step)


def _along(axis: int, start: int, count: int, step: int = 1) -> tuple[Any, ...]:
    stop = start + count * step
    span = slice(start, stop if stop >= 0 else None, step) if count else slice(0)
    return (*[slice(None)] * axis, span)


def _slice_gradient(g: Tensor, out: Tensor, x: Tensor, axis: int, start: int, step: int) -> Gradients:
    count = g.shape[axis]
    if count == 0:
        return [None]
    if step < 0:
        g, start, step = flip(g, axis), start + (count - 1) * step, -step
    span = (count - 1) * step + 1
    if step > 1:
        g = overlap_add(reshape(g, with_size(g.shape, axis, count, 1)), axis, span, step)
    return [pad_axis(g, axis, start, x.shape[axis] - start - span)]


def _slice_fits(out: Tensor, x: Tensor, axis: int, start: int, step: int) -> bool:
    count = out.shape[axis]
    ends = [start, start + (count - 1) * step] if count else []
    return all(0 <= end < x.shape[axis] for end in ends) and out.shape == with_size(x.shape, axis, count)


_compiled(
    "slice",
    Kind.VIEW,
    {"axis": int, "start": int, "step": int},
    reference=lambda out, x, axis, start, step: x[_along(axis, start, out.shape[axis], step)],
    gradient=_slice_gradient,
    shapes_fit=_slice_fits,
)


def flip(x: Tensor, axis: int) -> Tensor:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Tensor, padding: Sequence[tuple[int, int]], value: Any = 0) -> Tensor:
    if all(same(tuple(pair), (0, 0)) for pair in padding):
        return x
    shape = [before + size + after for size, (before, after) in zip(x.shape, padding, strict=True)]
    return emit_like("pad", x, shape, before=tuple(before for before, _ in padding), value=value)


def _pad(out: Tensor, x: Array, before: tuple[int, ...], value: Any) -> Array:
    result = np.full(out.shape, value, x.dtype)
    result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
    return result


def _pad_gradient(g: Tensor, out: Tensor, x: Tensor, before: tuple[int, ...], value: float) -> Gradients:
    for axis, start in enumerate(before):
        g = slice_axis(g, axis, start, x.shape[axis])
    return [g]


def _pad_fits(out: Tensor, x: Tensor, before: tuple[int, ...], value: Any) -> bool:
    return all(0 <= start <= padded - size for start, size, padded in zip(before, x.shape, out.shape, strict=True))


_compiled(
    "pad",
    Kind.COPY,
    {"before": tuple[int, ...], "value": Any},
    reference=_pad,
    gradient=_pad_gradient,
    shapes_fit=_pad_fits,
)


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
    return emit_like(
        "concat", parts[0], with_size(shape, axis, sum(p.shape[axis] for p in parts)), *parts[1:], axis=axis
    )


def split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Slices that cover `x`. As one primitive, their gradient is one concatenation."""
    parts = [Tensor(x.dtype, with_size(x.shape, axis, size), x.weak) for size in sizes]
    Instr("split", (x,), parts, {"axis": axis})
    return parts


def starts_of(parts: Sequence[Tensor], axis: int) -> list[int]:
    """Where each part begins in their concatenation."""
    return list(itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0))


def _are_parts(whole: Tensor, *parts: Tensor, axis: int) -> bool:
    rest = {with_size(tensor.shape, axis) for tensor in (*parts, whole)}
    return len(rest) == 1 and sum(part.shape[axis] for part in parts) == whole.shape[axis]


_compiled(
    "concat",
    Kind.COPY,
    {"axis": int},
    reference=lambda out, *parts, axis: np.concatenate(parts, axis),
    gradient=lambda g, out, *parts, axis: split(g, [part.shape[axis] for part in parts], axis),
    shapes_fit=_are_parts,
)
_compiled(
    "split",
    Kind.VIEW,
    {"axis": int},
    reference=lambda parts, x, axis: np.split(x, starts_of(parts, axis)[1:], axis),
    gradient=lambda gs, parts, x, axis: [concat(or_zeros(gs, parts), axis)],
    shapes_fit=lambda parts, x, axis: _are_parts(x, *parts, axis=axis),
    gives_list=True,
)


def windows(x: Tensor, axis: int, count: int, size: int, stride: int, dilation: int = 1) -> Tensor:
    """Replaces an axis by two, so that [i, j] is element `i * stride + j * dilation`."""
    return emit_like("windows", x, with_size(x.shape, axis, count, size), axis=axis, stride=stride, dilation=dilation)


@in_float32
def overlap_add(x: Tensor, axis: int, length: int, stride: int, dilation: int = 1) -> Tensor:
    """The transpose of `windows`: sums two axes back into one of `length`."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 2 :])
    return emit_like("overlap_add", x, shape, axis=axis, stride=stride, dilation=dilation)


def _windows(out: Tensor, x: Array, axis: int, stride: int, dilation: int) -> Array:
    strides = with_size(x.strides, axis, x.strides[axis] * stride, x.strides[axis] * dilation)
    return np.lib.stride_tricks.as_strided(x, out.shape, strides, writeable=False)


def _overlap_add(out: Tensor, x: Array, axis: int, stride: int, dilation: int) -> Array:
    result = np.zeros(out.shape, x.dtype)
    for tap in range(x.shape[axis + 1]):
        result[_along(axis, tap * dilation, x.shape[axis], stride)] += np.moveaxis(x, axis + 1, 0)[tap]
    return result


def _are_windows(windows: Tensor, whole: Tensor, axis: int, stride: int, dilation: int) -> bool:
    count, size = windows.shape[axis : axis + 2]
    is_inside = 0 in (count, size) or (count - 1) * stride + (size - 1) * dilation < whole.shape[axis]
    return is_inside and windows.shape == with_size(whole.shape, axis, count, size)


_compiled(
    "windows",
    Kind.VIEW,
    _WINDOWS,
    reference=_windows,
    gradient=lambda g, out, x, axis, **steps: [overlap_add(g, axis, x.shape[axis], **steps)],
    shapes_fit=_are_windows,
)
_compiled(
    "overlap_add",
    Kind.ALONG_AXES,
    _WINDOWS,
    reference=_overlap_add,
    gradient=lambda g, out, x, axis, **steps: [windows(g, axis, x.shape[axis], x.shape[axis + 1], **steps)],
    shapes_fit=lambda out, x, **attributes: _are_windows(x, out, **attributes),
)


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
    return emit_like("composite", result, result.shape, *inputs, name=name, settings=settings, rule=rule)


def standing_for(value: Tensor, original: Tensor) -> Tensor:
    """`value`, whose gradient goes to `original`."""
    return composite("stand_in", value, [original], lambda gradient, *_: [gradient])


def _composite_gradient(g: Tensor, out: Tensor, result: Tensor, *inputs: Tensor, rule: Any, **_: Any) -> Gradients:
    return [None, *rule(g, out, *inputs)] if rule else [g]


# These give their first operand unchanged, and matter only to differentiation and the exporter.
_marker = functools.partial(
    Primitive,
    kind=Kind.MARKER,
    reference=lambda out, x, *_, **__: x,
    shapes_fit=keeps_shape,
    types_fit=lambda out, x, *_: out == x,
)
_marker("identity", gradient=lambda g, out, x: [g])
_marker("stop_gradient", gradient=lambda *_: [])
_marker(
    "composite", attributes={"name": str, "settings": Mapping, "rule": Callable | None}, gradient=_composite_gradient
)
