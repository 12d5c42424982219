"""Elementwise primitives as text, for scalars and vectors. It is the same in every dialect.

Values live in registers of 32 or 64 bits. 16-bit floats are computed as f32, and small integers as i32, and both are
rounded or wrapped after every operation. A boolean is an i32: 0 or 1 in a scalar, and 0 or -1 in a vector's lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tfl.devices.compiler.loops.expr import Expr, value_of
from tfl.engine.program.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from tfl.engine.program.sizes import Formula, terms_of
from tfl.graphio.data.tensors.floats import is_float, is_half

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "and": "&",
    "or": "|",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
}
_HALF_NAMES = {"float16": "half", "bfloat16": "bfloat"}  # In the library's functions.
_MAY_OVERFLOW = ("add", "subtract", "multiply", "negative", "left_shift")


def storage_type(dtype: DType, lanes: int = 1) -> str:
    """Booleans and 16-bit floats lie in memory as unsigned integers."""
    kind = "u" if dtype == BOOL or is_half(dtype) else dtype.kind
    return widen(f"{kind}{8 * dtype.itemsize}", lanes)


def register_dtype(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else FLOAT32 if is_float(dtype) else INT32


def register_type(dtype: DType, lanes: int = 1) -> str:
    return storage_type(register_dtype(dtype), lanes)


def widen(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}x{lanes}"


def convert(text: str, scalar: str, lanes: int) -> str:
    return f"({scalar})({text})" if lanes == 1 else f"to_{scalar}x{lanes}({text})"


def _resized(text: str, narrow: DType, scalar: str, lanes: int) -> str:
    """Between a narrow integer and an i32. gcc converts lane by lane unless each step only halves or doubles."""
    return convert(convert(text, "i16", lanes) if narrow.itemsize == 1 and lanes > 1 else text, scalar, lanes)


def from_storage(text: str, dtype: DType, lanes: int) -> str:
    if is_half(dtype):
        return f"from_{_HALF_NAMES[dtype.name]}_{widen('f32', lanes)}({text})"
    text = _resized(text, dtype, "i32", lanes) if dtype.itemsize < 4 else text
    return f"{text} != 0" if dtype == BOOL else text


def to_storage(text: str, dtype: DType, lanes: int) -> str:
    if is_half(dtype):
        return f"{_HALF_NAMES[dtype.name]}_bits_{widen('f32', lanes)}({text})"
    text = f"{text} & 1" if dtype == BOOL else text
    return _resized(text, dtype, storage_type(dtype), lanes) if dtype.itemsize < 4 else text


def literal(value: float, dtype: DType) -> str:
    if is_float(dtype):
        return _float_literal(value, dtype)
    digits = f"{int(value) + 1 if value < 0 else int(value)}{'u' if register_dtype(dtype).kind == 'u' else ''}"
    digits = f"({storage_type(dtype)}){digits}L" if dtype.itemsize == 8 else digits
    return f"({digits} - 1)" if value < 0 else digits  # The lowest number has no literal of its own.


def _float_literal(value: float, dtype: DType) -> str:
    if math.isfinite(value):
        size = repr(abs(float(value))) + ("" if dtype == FLOAT64 else "f")
    else:
        size = ("(f64)" if dtype == FLOAT64 else "") + ("NAN" if math.isnan(value) else "INFINITY")
    return f"(-{size})" if math.copysign(1, value) < 0 else size


def splat(text: str, dtype: DType, lanes: int) -> str:
    return text if lanes == 1 else f"splat_{register_type(dtype, lanes)}({'-' if dtype == BOOL else ''}{text})"


def _choose(mask: str, if_true: str, if_false: str, dtype: DType, lanes: int) -> str:
    """A vector's `mask` must have lanes as wide as the values'."""
    if lanes == 1:
        return f"({mask}) ? {if_true} : {if_false}"
    return f"select_{register_type(dtype, lanes)}({mask}, {if_true}, {if_false})"


def narrowed(text: str, dtype: DType, lanes: int) -> str:
    """Rounds or wraps a register's value to what `dtype` holds."""
    if is_half(dtype):
        return f"as_{_HALF_NAMES[dtype.name]}_{widen('f32', lanes)}({text})"
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return from_storage(to_storage(text, dtype, lanes), dtype, lanes)
    return text


def apply(op: str, expr: Expr, args: Sequence[str], lanes: int) -> str:
    """`op` of `args`, which stand for the arguments of `expr` and all have `lanes` lanes."""
    dtype = expr.args[-1].dtype
    if op == "select":
        mask = convert(args[0], "i64", lanes) if lanes > 1 and dtype.itemsize == 8 else args[0]
        return _choose(mask, args[1], args[2], dtype, lanes)
    if op == "cast":
        return _cast(args[0], dtype, expr.dtype, lanes)
    if op == "from_bits":
        bits = convert(args[0], f"u{8 * expr.dtype.itemsize}", lanes)
        return (
            from_storage(bits, expr.dtype, lanes) if is_half(expr.dtype) else f"from_bits_{widen('f32', lanes)}({bits})"
        )
    if op in ("maximum", "minimum"):
        is_number = expr.op == op and expr.args[1].op == "constant" and not math.isnan(value_of(expr.args[1]))
        return _extreme(op, args[0], args[1], is_float(dtype) and not is_number, dtype, lanes)
    if op == "not":
        return f"{args[0]} == 0"
    if expr.dtype == BOOL:
        comparison = f"{args[0]} {_OPERATORS[op]} {args[1]}"
        return convert(comparison, "i32", lanes) if dtype.itemsize == 8 else comparison
    text = _float_function(op, args, dtype, lanes) if is_float(dtype) else _integer_function(op, expr, args, lanes)
    return narrowed(text, dtype, lanes)


def _extreme(op: str, a: str, b: str, b_may_be_nan: bool, dtype: DType, lanes: int) -> str:
    """Not fmax and fmin, which drop NaN."""
    if dtype == BOOL:
        return f"{a} {'|' if op == 'maximum' else '&'} {b}"
    if is_float(dtype) and lanes > 1:
        function = (
            f"{op}_{register_type(dtype, lanes)}" if b_may_be_nan else f"first_{op}_{register_type(dtype, lanes)}"
        )
        return f"{function}({a}, {b})"
    beaten = f"{a} {'<' if op == 'maximum' else '>'} {b}"
    return _choose(f"({beaten}) | ({b} != {b})" if b_may_be_nan else beaten, b, a, dtype, lanes)


def _float_function(op: str, args: Sequence[str], dtype: DType, lanes: int) -> str:
    c_type = register_type(dtype, lanes)
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    if op == "negative":
        return f"-{args[0]}"
    if op == "floordiv":  # As in TensorFlow, the quotient is rounded to its type first.
        return f"floor_{c_type}({narrowed(f'{args[0]} / {args[1]}', dtype, lanes)})"
    return f"{op}_{c_type}({', '.join(args)})"


def _integer_function(op: str, expr: Expr, args: Sequence[str], lanes: int) -> str:
    scalar = register_type(expr.dtype)
    if op in _MAY_OVERFLOW:  # Unsigned, since signed overflow is undefined.
        unsigned = [convert(arg, "u" + scalar[1:], lanes) for arg in args]
        text = f"-{unsigned[0]}" if op == "negative" else f" {_OPERATORS[op]} ".join(unsigned)
        return convert(text, scalar, lanes)
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    divisor = expr.args[-1]
    if op in ("floordiv", "floormod") and expr.dtype.kind == "u" and divisor.op == "constant" and value_of(divisor):
        return f"{args[0]} {'/' if op == 'floordiv' else '%'} {args[1]}"
    return f"{op}_{widen(scalar, lanes)}({', '.join(args)})"


def _cast(text: str, source: DType, target: DType, lanes: int) -> str:
    if target == BOOL:
        return convert(f"{text} != {splat('0', register_dtype(source), lanes)}", "i32", lanes)
    if source == BOOL:
        text = f"({text} & 1)"
    if source == FLOAT64 and target == FLOAT16:
        return f"as_half_{widen('f64', lanes)}({text})"
    if is_float(source) and not is_float(target):
        text = f"saturate_{register_type(target)}_{register_type(source, lanes)}({text})"
    else:
        text = convert(text, register_type(target), lanes)
    return narrowed(text, target, lanes)


def size_formula(size: int, variable_of: Callable[[str], str]) -> str:
    """An open size, given the i64 variable that holds each dimension."""

    def factor_text(factor: str) -> str:
        if not isinstance(factor, Formula):
            return variable_of(factor)
        dividend, divisor = (size_formula(part, variable_of) for part in factor.operands)
        return f"floordiv_i64({dividend}, {divisor})"

    products = [
        " * ".join([*map(factor_text, factors), *([] if factors and scale == 1 else [str(scale)])])
        for factors, scale in terms_of(size).items()
    ]
    return " + ".join(products)
