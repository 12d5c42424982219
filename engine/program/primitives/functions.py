"""The elementwise primitives, which `elementwise.py` emits. At ties and edges, gradients follow TensorFlow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfl.engine.program.dtypes import (
    ANYTHING,
    BOOL,
    BOOLEANS,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INTEGERS,
    NUMBERS,
    NUMBERS_OR_STRINGS,
    Array,
    DType,
    Family,
)
from tfl.engine.program.elementwise import broadcasts_to, elementwise, equal, exp, log, rsqrt, select
from tfl.engine.program.ir import Gradients, Instr, Tensor
from tfl.engine.program.primitives.reductions import sum_to
from tfl.engine.program.registry import Kernel, Kind, Primitive, any_types
from tfl.graphio.data.tensors.floats import is_bfloat16, is_float, kind_of, without_bfloat16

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


def _cast(x: Array, dtype: DType) -> Array:
    """A cast. Floats saturate at the ends of a 32- or 64-bit integer's range, and NaN becomes 0."""
    if is_bfloat16(dtype):  # Always through float32, as in kernels.
        return x.astype(np.float32).astype(dtype)
    x = without_bfloat16(np.asarray(x))  # numpy gives a scalar for a result of rank 0.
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


def _pow_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    positive = x > 0
    # The guard on y keeps the higher derivatives of x ** 2 finite at 0.
    return g * y * x ** select(equal(y, 0), 1, y - 1), g * out * select(positive, log(select(positive, x, 1)), 0)


def unless_idle(g: Tensor, factor: Tensor, is_regular: Tensor) -> Tensor:
    """`factor`, but 1 at a pole that no gradient reaches, so that 0 stays 0 there."""
    return select(equal(g, 0) & ~is_regular, 1, factor)


def _rsqrt_gradient(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    out = unless_idle(g, out, x > 0)
    return [g * -0.5 * out * out * out]


def _either(condition: Tensor, g: Tensor) -> Gradients:
    return select(condition, g, 0), select(condition, 0, g)


def _atan2_gradient(g: Tensor, out: Tensor, y: Tensor, x: Tensor) -> Gradients:
    scaled = g / (x * x + y * y)
    return scaled * x, -scaled * y


def _flat(*_: Tensor) -> Gradients:
    return []


_elementwise = functools.partial(Primitive, kind=Kind.ELEMENTWISE, shapes_fit=broadcasts_to, compiles=True)


def _function(
    name: str, accepts: Family, kernel: Kernel, gradient: Callable[..., Gradients] | None = None, **traits: Any
) -> None:
    """Declares a function of operands of one type. Unless generated kernels have it too, pass `compiles=False`."""

    def specialize(instr: Instr) -> Kernel:
        if any(is_bfloat16(x.dtype) for x in instr.inputs):
            return lambda *values: np.asarray(kernel(*(_cast(x, FLOAT32) for x in values))).astype(instr.output.dtype)
        return kernel

    def types_fit(out: DType, x: DType, *others: DType) -> bool:
        return set(others) <= {x} and kind_of(x) in accepts.kinds and out == (BOOL if traits.get("compares") else x)

    _elementwise(name, accepts=accepts, specialize=specialize, gradient=gradient, types_fit=types_fit, **traits)


_function("add", NUMBERS_OR_STRINGS, np.add, lambda g, out, x, y: [g, g], commutes=True)
_function("subtract", NUMBERS, np.subtract, lambda g, out, x, y: [g, -sum_to(g, y.shape)])
_function("multiply", NUMBERS, np.multiply, lambda g, out, x, y: [g * y, g * x], commutes=True)
_function("divide", FLOATS, np.divide, lambda g, out, x, y: [g / y, -g * (out / y)])
_function("floordiv", NUMBERS, _floordiv, _flat)
_function("floormod", NUMBERS, np.mod, lambda g, out, x, y: [g, -g * (x // y)])
_function("pow", NUMBERS, _pow, _pow_gradient)
_function("negative", NUMBERS, np.negative, lambda g, out, x: [-g])
_function("abs", NUMBERS, np.abs, lambda g, out, x: [g * elementwise("sign", x)])
_function("sign", NUMBERS, np.sign, _flat)
_function("maximum", NUMBERS, np.maximum, lambda g, out, x, y: _either(x >= y, g))
_function("minimum", NUMBERS, np.minimum, lambda g, out, x, y: _either(x <= y, g))
_function("floor", FLOATS, np.floor, _flat)
_function("ceil", FLOATS, np.ceil, _flat)
_function("round", FLOATS, np.rint, _flat)
_function("sqrt", FLOATS, np.sqrt, lambda g, out, x: [g * 0.5 / unless_idle(g, out, out > 0)])
_function("rsqrt", FLOATS, lambda x: 1 / np.sqrt(x), _rsqrt_gradient)
_function("exp", FLOATS, np.exp, lambda g, out, x: [g * out])
_function("expm1", FLOATS, np.expm1, lambda g, out, x: [g * exp(x)])
_function("log", FLOATS, np.log, lambda g, out, x: [g / x])
_function("log1p", FLOATS, np.log1p, lambda g, out, x: [g / (1 + x)])
_function("erf", FLOATS, _erf, lambda g, out, x: [g * (2 / math.sqrt(math.pi)) * exp(-x * x)])
_function("sigmoid", FLOATS, _sigmoid, lambda g, out, x: [g * out * (1 - out)])
_function("sin", FLOATS, np.sin, lambda g, out, x: [g * elementwise("cos", x)])
_function("cos", FLOATS, np.cos, lambda g, out, x: [-g * elementwise("sin", x)])
_function("tan", FLOATS, np.tan, lambda g, out, x: [g * (1 + out * out)])
_function("asin", FLOATS, np.asin, lambda g, out, x: [g * rsqrt(1 - x * x)])
_function("acos", FLOATS, np.acos, lambda g, out, x: [-g * rsqrt(1 - x * x)])
_function("atan", FLOATS, np.atan, lambda g, out, x: [g / (1 + x * x)])
_function("atan2", FLOATS, np.atan2, _atan2_gradient)
_function("sinh", FLOATS, np.sinh, lambda g, out, x: [g * elementwise("cosh", x)])
_function("cosh", FLOATS, np.cosh, lambda g, out, x: [g * elementwise("sinh", x)])
_function("tanh", FLOATS, np.tanh, lambda g, out, x: [g * (1 - out * out)])
_function("equal", ANYTHING, np.equal, compares=True, commutes=True)
_function("not_equal", ANYTHING, np.not_equal, compares=True, commutes=True)
_function("less", NUMBERS, np.less, compares=True)
_function("less_equal", NUMBERS, np.less_equal, compares=True)
_function("and", BOOLEANS, np.logical_and, commutes=True)
_function("or", BOOLEANS, np.logical_or, commutes=True)
_function("not", BOOLEANS, np.logical_not)
_function("bitwise_and", INTEGERS, np.bitwise_and)
_function("bitwise_or", INTEGERS, np.bitwise_or)
_function("bitwise_xor", INTEGERS, np.bitwise_xor)
_function("left_shift", INTEGERS, np.left_shift)  # Both shift by less than the type's width.
_function("right_shift", INTEGERS, np.right_shift)
_function("threefry", INTEGERS, _threefry)
_elementwise(
    "select",
    specialize=lambda instr: _select,
    gradient=lambda g, out, condition, x, y: [None, *_either(condition, g)],
    types_fit=lambda out, *operands: operands == (BOOL, out, out),
)
_elementwise("cast", reference=lambda out, x: _cast(x, out.dtype), gradient=lambda g, out, x: [g], types_fit=any_types)
Primitive("bitcast", reference=lambda out, x: x.view(out.dtype), types_fit=any_types, folds=False)
