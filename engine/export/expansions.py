"""Rewrites the primitives that ONNX lacks, or lacks in some types, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tfl.engine.export.onnx_primitives import onnx, scalar
from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import expand_convolution
from tfl.engine.program.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, STRING, UINT64, reduction_identity
from tfl.engine.program.elementwise import absolute, cast, elementwise, equal, exp, log, select
from tfl.engine.program.ir import Instr, Tensor, constant, emit
from tfl.engine.program.registry import Kind, names_of
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float

_IN_ANY_TYPE = {"and", "or", "not", "cast"}
_COMPUTING = {*names_of(Kind.ELEMENTWISE, Kind.ALONG_AXES, Kind.DOT), "pad", "onnx", "pool"} - _IN_ANY_TYPE
# Their results on uint64 have other bits than on int64.
_SIGNED = ("less", "less_equal", "maximum", "minimum", "floordiv", "floormod", "abs", "sign", "argsort", "right_shift")


def without_windows(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    """Also settles what has no elements, on which runtimes disagree."""
    out = instr.output
    if instr.prim not in ("constant", "broadcast") and len(instr.outputs) == 1 and out.size == 0:
        return p.broadcast(constant(0, out.dtype), out.shape)
    if instr.prim in ("reduce", "dot", "take", "scatter", "pad", "det") and inputs[0].size == 0:
        fill = reduction_identity(instr.attrs["kind"], out.dtype) if "kind" in instr.attrs else instr.prim == "det"
        return p.full(out.shape, instr.attrs.get("value", fill), out.dtype)
    if instr.prim.is_convolution:
        is_whole = is_float(out.dtype) and instr.prim != "conv_filter_grad" and inputs[0].size != 0
        return None if is_whole else expand_convolution(instr, inputs)[0]
    if instr.prim == "overlap_add":
        x, axis = inputs[0], instr.attrs["axis"]
        moved = p.move_axis(p.move_axis(x, axis, 0), axis + 1, 1)
        return p.move_axis(p.scatter_add(moved, window_places(instr, x), out.shape[axis]), 0, axis)
    return None


def window_places(instr: Instr, windows: Tensor) -> Tensor:
    shape = windows.shape[instr.attrs["axis"] :][:2]
    places = [p.positions(shape, axis, INT64) for axis in (0, 1)]
    stride, dilation = (scalar(instr.attrs[key]) for key in ("stride", "dilation"))
    return places[0] * stride + places[1] * dilation


def widened(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    """Computes bfloat16 in float32, rounding each result as tfl does. Computes with booleans and the rarer integers in
    int32 or int64, which wrap to the same bits."""
    if instr.prim not in _COMPUTING or instr.output.dtype == STRING:
        return None
    at = int(instr.prim == "select")
    dtype, out, kind = inputs[at].dtype, instr.output, instr.attrs.get("kind")
    if dtype in (FLOAT16, FLOAT32, FLOAT64, INT32, INT64) or (dtype == UINT64 and (kind or instr.prim) in _SIGNED):
        return None
    wide = FLOAT32 if is_float(dtype) else INT32 if dtype.itemsize < 4 else INT64
    operands = inputs[:at] + [cast(x, wide) if x.dtype == dtype else x for x in inputs[at:]]
    attrs = instr.attrs
    if instr.prim == "pad":
        attrs = {**attrs, "value": np.array(attrs["value"], dtype).astype(wide).item()}
    keeps_type = instr.prim == "argsort" or instr.prim.compares
    result = emit(instr.prim, operands, out.dtype if keeps_type else wide, out.shape, **attrs)
    if kind in ("maximum", "minimum") and not is_float(dtype):  # Of no elements, it must give the narrow type's end.
        result = elementwise(kind, result, int(reduction_identity(kind, dtype)))
    return cast(result, out.dtype)


def _node(op: str, *operands: Tensor, **attributes: int | str) -> Tensor:
    return onnx(op, operands, operands[0].dtype, elementwise("equal", operands[0], operands[-1]).shape, **attributes)


def _signs_differ(remainder: Tensor, y: Tensor) -> Tensor:
    return ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))


def _floordiv(x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return elementwise("floor", x / y)
    quotient = _node("Div", x, y)
    return quotient if x.dtype == UINT64 else quotient - cast(_signs_differ(x - quotient * y, y), x.dtype)


def _floormod(x: Tensor, y: Tensor) -> Tensor:
    if not is_float(x.dtype):
        return _node("Mod", x, y)
    remainder = _node("Mod", x, y, fmod=1)
    return select(_signs_differ(remainder, y), remainder + y, remainder)


def _log1p(x: Tensor) -> Tensor:
    """Scaling by `x / (u - 1)` undoes the rounding of `u`."""
    u = 1 + x
    return select(equal(u, 1) | equal(u, np.inf), x, log(u) * (x / (u - 1)))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    def has_sign_bit(value: Tensor) -> Tensor:
        return (value < 0) | (1 / value < 0)

    rise, run = absolute(y), absolute(x)
    angle = elementwise("atan", select(equal(rise, run), cast(rise > 0, x.dtype), rise / run))
    angle = select(has_sign_bit(x), math.pi - angle, angle)
    return select(has_sign_bit(y), -angle, angle)


def _shifted(x: Tensor, by: Tensor, direction: str) -> Tensor:
    """BitShift takes only unsigned integers."""
    return cast(_node("BitShift", cast(x, UINT64), cast(by, UINT64), direction=direction), x.dtype)


def _right_shift(x: Tensor, by: Tensor) -> Tensor:
    """A negative number is inverted before and after, which shifts ones in."""
    if x.dtype == UINT64:
        return _shifted(x, by, "RIGHT")
    signs = -cast(x < 0, x.dtype)
    return elementwise("bitwise_xor", _shifted(elementwise("bitwise_xor", x, signs), by, "RIGHT"), signs)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "floordiv": _floordiv,
    "floormod": _floormod,
    "left_shift": lambda x, by: _shifted(x, by, "LEFT"),
    "right_shift": _right_shift,
    "log1p": _log1p,
    "atan2": _atan2,
    "expm1": lambda x: select(absolute(x) < 1, elementwise("tanh", x * 0.5) * (exp(x) + 1), exp(x) - 1),
    "rsqrt": lambda x: _node("Reciprocal", elementwise("sqrt", x)),
    "not_equal": lambda a, b: ~equal(a, b),
}


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, since runtimes compute Pow in floats, which neither wrap around nor hold 64 bits."""
    known, result = constant_value(exponent), constant(1, base.dtype)
    bits = 8 * base.dtype.itemsize if known is None or known.min() < 0 else int(known.max()).bit_length()
    for bit in range(max(bits, 1)):
        is_clear = equal(elementwise("bitwise_and", exponent, cast(constant(1 << bit, UINT64), base.dtype)), 0)
        result, base = result * select(is_clear, 1, base), base * base
    return result


def expanded(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    if instr.prim in _FUNCTIONS:
        return _FUNCTIONS[instr.prim](*inputs)
    if instr.prim == "pow" and not is_float(instr.output.dtype):
        return _integer_power(*inputs)
    if instr.prim == "reduce" and instr.attrs["kind"] in ("maximum", "minimum") and is_float(instr.output.dtype):
        # ONNX does not say what a NaN does to these.
        x, axes = inputs[0], instr.attrs["axes"]
        nans = p.total(select(onnx("IsNaN", [x], BOOL, x.shape), x, 0), axes)
        return p.reduce(x, instr.attrs["kind"], axes) + nans
    if instr.prim == "reduce" and instr.attrs["kind"] == "multiply" and not is_float(instr.output.dtype):
        # Runtimes compute ReduceProd in floats too, so scatter every factor into one row.
        x, axes = inputs[0], instr.attrs["axes"]
        factors = p.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
        return p.reshape(
            p.scatter(factors, p.full(factors.shape[: len(axes)], 0, INT64), 1, "multiply"), instr.output.shape
        )
    if instr.prim == "argsort" and is_float(inputs[0].dtype):
        return _order_with_nan_largest(inputs[0], instr.attrs["descending"])
    return None


def _order_with_nan_largest(x: Tensor, descending: bool) -> Tensor:
    """Sorts by value, and then by whether it is NaN. Both sorts are stable."""

    def picked(values: Tensor, order: Tensor) -> Tensor:
        return onnx("GatherElements", [values, order], values.dtype, values.shape, axis=-1)

    is_nan = ~equal(x, x)
    order = p.argsort(select(is_nan, 0, x), descending)
    return picked(order, p.argsort(picked(cast(is_nan, INT32), order), descending))
