"""What each primitive means, in numpy. Constant folding and the numpy device both run these."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfl.engine.program import attributes as a
from tfl.engine.program.dtypes import FLOAT64, INT32, STRING, Array, DType, highest, reduction_identity
from tfl.engine.program.ir import Instr
from tfl.engine.program.traits import Kind, names_of
from tfl.graphio.data.tensors.floats import is_bfloat16, is_float, without_bfloat16

Kernel = Callable[..., Any]

# erf(x) is tanh(x * P(x * x)) on [-4, 4], where this least-squares fit of P is exact to float32's last bits.
# By 4.5 it has reached 1.
_ERF_TERMS = (
    1.12837927,
    0.102769054,
    -1.91825093e-4,
    -6.19791713e-4,
    8.76408579e-5,
    -5.66921519e-6,
    1.41905599e-7,
)
THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
THREEFRY_PARITY = 0x1BD11BDA


def _erf(x: Array) -> Array:
    if x.dtype == FLOAT64:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), FLOAT64)
    clipped = np.clip(x.astype(np.float32), -4.5, 4.5)
    square = clipped * clipped
    polynomial = np.full_like(square, _ERF_TERMS[-1])
    for coefficient in _ERF_TERMS[-2::-1]:
        polynomial = polynomial * square + coefficient
    return np.asarray(np.tanh(clipped * polynomial), x.dtype)


def _sigmoid(x: Array) -> Array:
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    return np.asarray(1 / (1 + np.exp(-wide)), x.dtype)


def _threefry(key0: Array, key1: Array, counter0: Array, counter1: Array) -> Array:
    """The first word of Threefry-2x32 with 20 rounds (Salmon and others, 2011)."""
    keys = (key0, key1, key0 ^ key1 ^ THREEFRY_PARITY)
    x0, x1 = (np.array(x) for x in np.broadcast_arrays(counter0 + key0, counter1 + key1))
    wrapped = np.empty_like(x1)
    for index in range(20):
        rotation = THREEFRY_ROTATIONS[index % 8]
        x0 += x1
        np.right_shift(x1, 32 - rotation, out=wrapped)
        x1 <<= rotation
        x1 |= wrapped
        x1 ^= x0
        if index % 4 == 3:
            injection = index // 4 + 1
            x0 += keys[injection % 3]
            x1 += keys[(injection + 1) % 3] + injection
    return x0


def _pow(x: Array, y: Array) -> Array:
    # A negative integer exponent is reported by the op's own check.
    return np.asarray(np.power(x, np.maximum(y, 0) if y.dtype.kind == "i" else y))


def _floordiv(x: Array, y: Array) -> Any:
    return np.floor(x / y) if is_float(x.dtype) else np.floor_divide(x, y)


def convert(x: Array, dtype: DType) -> Array:
    """A cast. Floats saturate at the ends of a 32- or 64-bit integer's range, and NaN becomes 0."""
    if is_bfloat16(dtype):  # Always through float32, as in kernels.
        return x.astype(np.float32).astype(dtype)
    x = without_bfloat16(x)
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    wide = dtype if dtype.itemsize >= 4 else INT32
    limits, x = np.iinfo(wide), x.astype(FLOAT64)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(wide)
    ends = np.array([limits.min, limits.max], wide)
    return np.where(x >= limits.max, ends[1], np.where(x <= limits.min, ends[0], inside)).astype(dtype)


def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    if condition.size < 4096 or if_false.ndim or not is_float(if_true.dtype) or if_false != 0 or np.signbit(if_false):
        return np.where(condition, if_true, if_false)
    # numpy branches on each element, which is slow on a mask such as relu's. Multiplying the bits does not.
    bits = np.asarray(if_true).view(f"u{if_true.itemsize}")
    return np.asarray(bits * condition).view(if_true.dtype)


_FUNCTIONS: dict[str, Kernel] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "negative", "abs", "sign")},
    **{name: getattr(np, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("equal", "not_equal", "less", "less_equal")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")},
    "floordiv": _floordiv,
    "floormod": np.mod,
    "pow": _pow,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "threefry": _threefry,
    "select": _select,
    **dict.fromkeys(names_of(Kind.MARKER), lambda x, *_: x),
}


def _along(axis: int, start: int, count: int, step: int = 1) -> tuple[Any, ...]:
    stop = start + count * step
    span = slice(start, stop if stop >= 0 else None, step) if count else slice(0)
    return (*[slice(None)] * axis, span)


def _slice(instr: Instr, x: Array) -> Array:
    at = instr.typed(a.Slice)
    return np.asarray(x[_along(at["axis"], at["start"], instr.output.shape[at["axis"]], at["step"])])


def _iota(instr: Instr) -> Array:
    size, dtype = instr.output.size, instr.output.dtype
    return (
        np.arange(size, dtype=dtype) if dtype.kind in "iu" and size <= highest(dtype) else np.arange(size).astype(dtype)
    )


def _pad(instr: Instr, x: Array) -> Array:
    result = np.full(instr.output.shape, instr.typed(a.Pad)["value"], x.dtype)
    starts = instr.typed(a.Pad)["before"]
    result[tuple(slice(start, start + size) for start, size in zip(starts, x.shape, strict=True))] = x
    return result


def _split(instr: Instr, x: Array) -> list[Array]:
    axis = instr.typed(a.Along)["axis"]
    return np.split(x, list(itertools.accumulate(part.shape[axis] for part in instr.outputs[:-1])), axis)


def _rows(indices: Array, count: int) -> Array:
    return np.asarray(np.clip(indices.astype(np.int64), 0, count - 1))


def _take(instr: Instr, x: Array, indices: Array) -> Any:
    return np.take(x, _rows(indices, len(x)), axis=0) if len(x) else np.zeros(instr.output.shape, x.dtype)


def _scatter(instr: Instr, updates: Array, indices: Array) -> Array:
    kind = instr.typed(a.Scatter)["kind"]
    result = np.full(instr.output.shape, reduction_identity(kind, updates.dtype), updates.dtype)
    if result.size:
        getattr(np, kind).at(result, _rows(indices, len(result)), updates)
    return result


def _windows(instr: Instr, x: Array) -> Array:
    at = instr.typed(a.Windows)
    axis, step = at["axis"], x.strides[at["axis"]]
    strides = (*x.strides[:axis], step * at["stride"], step * at["dilation"], *x.strides[axis + 1 :])
    return np.lib.stride_tricks.as_strided(x, instr.output.shape, strides, writeable=False)


def _overlap_add(instr: Instr, x: Array) -> Array:
    at = instr.typed(a.Windows)
    axis, stride, dilation = at["axis"], at["stride"], at["dilation"]
    result = np.zeros(instr.output.shape, x.dtype)
    for tap in range(x.shape[axis + 1]):
        result[_along(axis, tap * dilation, x.shape[axis], stride)] += np.moveaxis(x, axis + 1, 0)[tap]
    return result


def _reduce(instr: Instr, x: Array) -> Any:
    kind, axes = instr.typed(a.Reduce)["kind"], instr.typed(a.Reduce)["axes"]
    function = getattr(np, kind)
    terms = math.prod(x.shape[axis] for axis in axes)
    if 1 < terms <= 9 and x.size > 4096:  # A pool's few taps: whole-array passes beat numpy's short inner loops.
        taps = np.moveaxis(x, axes, range(len(axes)))
        return functools.reduce(function, (taps[tap] for tap in np.ndindex(taps.shape[: len(axes)])))
    # numpy sums pairwise only along memory. Across it, long float32 sums would drift.
    drifts = kind == "add" and is_float(x.dtype) and terms > 4096 and terms != x.size
    initial = x.dtype.type(reduction_identity(kind, x.dtype))
    return function.reduce(x, axes, FLOAT64 if drifts else x.dtype, initial=initial).astype(x.dtype)


def _argsort(instr: Instr, x: Array) -> Array:
    if not instr.typed(a.Sort)["descending"]:
        return np.argsort(x, kind="stable").astype(INT32)
    return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1], INT32)


def dot_kernel(instr: Instr, matmul: Kernel = np.matmul) -> Kernel:
    """Lays both operands out as stacks of matrices, for BLAS."""
    left, right, result = instr.typed(a.Dot)["labels"]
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


# Each takes its instruction, then the inputs' values.
_WITH_ATTRIBUTES: dict[str, Kernel] = {
    "constant": lambda instr: instr.output.value,
    "iota": _iota,
    "size": lambda instr: np.full(instr.output.shape, instr.attrs["size"], instr.output.dtype),
    "cast": lambda instr, x: convert(x, instr.output.dtype),
    "reshape": lambda instr, x: x.reshape(instr.output.shape),
    "transpose": lambda instr, x: x.transpose(instr.attrs["order"]),
    "broadcast": lambda instr, x: np.broadcast_to(x, instr.output.shape),
    "slice": _slice,
    "pad": _pad,
    "concat": lambda instr, *parts: np.concatenate(parts, instr.attrs["axis"]),
    "split": _split,
    "take": _take,
    "scatter": _scatter,
    "windows": _windows,
    "overlap_add": _overlap_add,
    "reduce": _reduce,
    "cumsum": lambda instr, x: np.cumsum(x, instr.attrs["axis"], x.dtype),
    "argsort": _argsort,
}
REFERENCE = frozenset({*_FUNCTIONS, *_WITH_ATTRIBUTES, "dot"})


def kernel_for(instr: Instr) -> Kernel:
    """A function of the inputs' values. It gives one array, or a list for `split`."""
    if instr.prim == "dot":
        return dot_kernel(instr)
    kernel = _FUNCTIONS.get(instr.prim) or functools.partial(_WITH_ATTRIBUTES[instr.prim], instr)
    if instr.prim.accepts and any(is_bfloat16(x.dtype) for x in instr.inputs):
        return lambda *values: np.asarray(kernel(*map(without_bfloat16, values))).astype(instr.output.dtype)
    if instr.output.dtype.kind == "T" and instr.prim != "split":  # numpy would hand back a bare str.
        return lambda *values: np.asarray(kernel(*values), STRING)
    return kernel
