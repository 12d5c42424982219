"""Elementwise arithmetic."""

from __future__ import annotations

import functools
import operator

import numpy as np

from tfl.engine.ops.registry import op
from tfl.engine.program import elementwise as e
from tfl.engine.program.checks import fail_if
from tfl.engine.program.dims import shapes_differ
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS, STRING, DType
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Tensor
from tfl.engine.program.primitives import composite
from tfl.engine.program.primitives.functions import unless_idle
from tfl.engine.program.static_values import constant_value, is_sizes
from tfl.graphio.data.tensors.floats import is_float, is_half

FAMILY = "Arithmetic"


def binary_op(name: str, doc: str, also: str = "") -> None:
    @op(name=name, also=also, adapts=True, doc=doc)
    def function(x: Tensor, y: Tensor) -> Tensor:
        return e.elementwise(name, x, y)


def _unary(name: str, doc: str, keeps_integers: bool = False) -> None:
    @op(name=name, adapts=True, doc=doc)
    def function(x: Tensor) -> Tensor:
        return x if keeps_integers and x.dtype.kind in "iu" else e.elementwise(name, x)


binary_op("add", "`x + y`. Strings are joined.")
binary_op("subtract", "`x - y`.", "sub")
binary_op("multiply", "`x * y`.", "mul")


@op(adapts=True, also="div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    """`x / y`. Integers give `float32`."""
    x, y = e.same_type(x, y, family=NUMBERS)
    return x / y if is_float(x.dtype) or x.weak else e.cast(x, FLOAT32) / e.cast(y, FLOAT32)


def _fail_on_integers(operand: Tensor, bad: Tensor, message: str) -> None:
    known = constant_value(bad) if operand.dtype.kind in "iu" else None
    if operand.dtype.kind in "iu" and (known is None or known.any()):
        fail_if(bad, message)


@op(adapts=True)
def floordiv(x: Tensor, y: Tensor) -> Tensor:
    """`x // y`, rounded down."""
    x, y = e.same_type(x, y, family=NUMBERS)
    _fail_on_integers(y, e.equal(y, 0), "integer division by zero")
    return x // y


@op(adapts=True, also="mod")
def floormod(x: Tensor, y: Tensor) -> Tensor:
    """`x % y`, with the sign of `y`."""
    x, y = e.same_type(x, y, family=NUMBERS)
    _fail_on_integers(y, e.equal(y, 0), "integer division by zero")
    return x % y


@op(adapts=True)
def truncatediv(x: Tensor, y: Tensor) -> Tensor:
    """`x / y`, rounded towards zero."""
    x, y = e.same_type(x, y, family=NUMBERS)
    if is_float(x.dtype):
        return e.elementwise("sign", x / y) * e.elementwise("floor", e.absolute(x / y))
    if x.dtype.kind == "u" or (is_sizes(x) and is_sizes(y)):
        return floordiv(x, y)
    return floordiv(x, y) + e.cast(e.not_equal(x < 0, y < 0) & e.not_equal(x % y, 0), x.dtype, x.weak)


@op(adapts=True)
def truncatemod(x: Tensor, y: Tensor) -> Tensor:
    """The remainder, with the sign of `x`."""
    x, y = e.same_type(x, y, family=NUMBERS)
    if not is_float(x.dtype):
        return x - y * truncatediv(x, y)
    return e.select(x < 0, -(-x % e.absolute(y)), x % e.absolute(y))


@op(adapts=True)
def pow_(x: Tensor, y: Tensor) -> Tensor:
    """`x ** y`."""
    x, y = e.same_type(x, y, family=NUMBERS)
    if x.weak and (exponent := constant_value(y)) is not None and (exponent < 0).any():
        x = e.cast(x, FLOAT64, weak=True)  # 10 ** -3 is a fraction.
    elif x.weak and exponent is not None and (base := constant_value(x)) is not None and not is_float(x.dtype):
        too_large = exponent * np.log2(np.maximum(np.abs(base.astype(FLOAT64)), 1)) >= 63
        x = e.cast(x, FLOAT64, weak=True) if too_large.any() else x  # And 10 ** 20 would wrap around.
    _fail_on_integers(x, y < 0, "an integer cannot be raised to a negative power")
    return x**y


_unary("negative", "`-x`.")
_unary("abs", "The absolute value.")
_unary("sign", "-1, 0 or 1.")


@op(adapts=True)
def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return x * x


_unary("sqrt", "The square root.")
_unary("rsqrt", "`1 / sqrt(x)`.")


@op(adapts=True)
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`."""
    x = e.typed(x, FLOATS)
    return composite("reciprocal", 1 / x, [x], _reciprocal_gradient)


def _reciprocal_gradient(g: Tensor, out: Tensor, x: Tensor) -> list[Tensor]:
    out = unless_idle(g, out, e.is_finite(out))
    return [-g * out * out]


_unary("exp", "e to the power `x`.")
_unary("expm1", "`exp(x) - 1`, exact near 0.")
_unary("log", "The natural logarithm.")
_unary("log1p", "`log(1 + x)`, exact near 0.")
_unary("sin", "The sine.")
_unary("cos", "The cosine.")
_unary("tan", "The tangent.")
_unary("asin", "The inverse sine.")
_unary("acos", "The inverse cosine.")
_unary("atan", "The inverse tangent.")


@op(adapts=True)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point (x, y)."""
    return e.elementwise("atan2", y, x)


_unary("sinh", "The hyperbolic sine.")
_unary("cosh", "The hyperbolic cosine.")
_unary("tanh", "The hyperbolic tangent.")


@op(adapts=True)
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    x = e.typed(x, FLOATS)
    size = e.absolute(x)
    # x * x / (1 + sqrt(1 + x * x)), in terms that do not overflow.
    excess = size / (1 / size + e.sqrt(1 + 1 / (size * size)))
    result = e.elementwise("sign", x) * e.elementwise("log1p", size + excess)
    return composite("asinh", result, [x], lambda g, out, x: [g / e.elementwise("cosh", out)])


@op(adapts=True)
def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    x = e.typed(x, FLOATS)
    result = e.elementwise("log1p", x - 1 + e.sqrt(x - 1) * e.sqrt(x + 1))
    return composite("acosh", result, [x], lambda g, out, x: [g / e.elementwise("sinh", out)])


@op(adapts=True)
def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return (e.elementwise("log1p", x) - e.elementwise("log1p", -x)) * 0.5


_unary("erf", "The Gauss error function.")
_unary("floor", "Rounds down.", keeps_integers=True)
_unary("ceil", "Rounds up.", keeps_integers=True)
_unary("round", "Rounds to the nearest integer, and halves to the even one.", keeps_integers=True)
binary_op("maximum", "The larger of `x` and `y`. NaN is passed on.")
binary_op("minimum", "The smaller of `x` and `y`. NaN is passed on.")


@op(adapts=True)
def clip_by_value(t: Tensor, clip_value_min: Tensor, clip_value_max: Tensor) -> Tensor:
    """`t`, held between two bounds."""
    t, low, high = e.same_type(t, clip_value_min, clip_value_max)
    return e.maximum(e.minimum(t, high), low)


@op(adapts=True)
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    """`(x - y) ** 2`."""
    return square(x - y)


@op(adapts=True)
def add_n(inputs: list[Tensor]) -> Tensor:
    """The sum of a list of tensors of one shape."""
    require(bool(inputs), "needs at least one tensor")
    for x in inputs:
        require(not shapes_differ(inputs[0].shape, x.shape), "needs tensors of one shape", inputs[0], x)
    return functools.reduce(operator.add, e.same_type(*inputs, family=NUMBERS))


@op
def cast(x: Tensor, dtype: DType) -> Tensor:
    """Converts to another type. Floats become integers by dropping the fraction; NaN becomes 0."""
    if (x.dtype == STRING) != (dtype == STRING):
        raise OpError("does not convert strings", x, help="use as_string or string_to_number", code="type")
    return e.cast(x, dtype)


@op(adapts=True)
def widen(x: Tensor) -> Tensor:
    """A 16-bit float as `float32`, and any other type as it is. It is for values that outgrow 16 bits."""
    return e.cast(x, FLOAT32) if is_half(x.dtype) else x


@op(type_of="like")
def cast_like(x: Tensor, like: Tensor) -> Tensor:
    """Converts `x` to the type of `like`, whose value is not used."""
    return cast(x, e.settle(like).dtype)
