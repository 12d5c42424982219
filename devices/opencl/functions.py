"""Elementwise primitives in OpenCL C, for scalars and vectors.

Values live in registers of 32 or 64 bits. float16 is computed as float, and small integers as int, and both are
rounded or wrapped after every operation. A boolean is an int: 0 or 1 in a scalar, and 0 or -1 in a vector's lane.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfl.devices.opencl.expr import Expr, value_of
from tfl.engine.program.dtypes import BOOL, FLOAT16, INT32, DType
from tfl.engine.program.reference import THREEFRY_PARITY, THREEFRY_ROTATIONS

_STORAGE = {
    "f2": "half",
    "f4": "float",
    "f8": "double",
    "b1": "uchar",
    **{
        f"{kind}{size}": prefix + name
        for kind, prefix in (("i", ""), ("u", "u"))
        for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long"))
    },
}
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
_BUILTINS = {"abs": "fabs", "round": "rint"}
_OWN = ("exp", "sigmoid", "tanh", "erf")  # In float32; library.cl has them.


def storage_type(dtype: DType) -> str:
    return _STORAGE[f"{dtype.kind}{dtype.itemsize}"]


def register_type(dtype: DType, lanes: int = 1) -> str:
    narrow = "float" if dtype.kind == "f" else "int"
    return widen(storage_type(dtype) if dtype.itemsize >= 4 else narrow, lanes)


def widen(c_type: str, lanes: int) -> str:
    return c_type if lanes == 1 else f"{c_type}{lanes}"


def convert(text: str, c_type: str, lanes: int) -> str:
    return f"({c_type})({text})" if lanes == 1 else f"convert_{c_type}{lanes}({text})"


def literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        suffix = ("u" if dtype.kind == "u" and dtype.itemsize >= 4 else "") + ("L" if dtype.itemsize == 8 else "")
        return f"({int(value) + 1}{suffix} - 1)" if value < 0 else f"{int(value)}{suffix}"  # The lowest has no literal.
    text = (
        "NAN"
        if math.isnan(value)
        else "INFINITY"
        if math.isinf(value)
        else repr(abs(float(value))) + "f" * (dtype.itemsize < 8)
    )
    text = text if math.isfinite(value) or dtype.itemsize < 8 else f"(double){text}"
    return f"(-{text})" if math.copysign(1, value) < 0 else f"({text})" if text[0] == "(" else text


def splat(text: str, dtype: DType, lanes: int) -> str:
    return text if lanes == 1 else f"({register_type(dtype, lanes)})({'-' if dtype == BOOL else ''}{text})"


def choose(condition: str, if_true: str, if_false: str, dtype: DType, lanes: int) -> str:
    mask = convert(condition, "long", lanes) if lanes > 1 and dtype.itemsize == 8 else condition
    return f"{mask} ? {if_true} : {if_false}"


def narrowed(text: str, dtype: DType, lanes: int) -> str:
    """Rounds or wraps a register's value to what `dtype` holds."""
    if dtype == FLOAT16:
        return f"to_half_{widen('float', lanes)}({text})"
    return (
        convert(convert(text, storage_type(dtype), lanes), "int", lanes)
        if dtype.kind in "iu" and dtype.itemsize < 4
        else text
    )


def apply(op: str, expr: Expr, args: Sequence[str], lanes: int) -> str:
    """`op` of `args`, which stand for the arguments of `expr` and all have `lanes` lanes."""
    dtype = expr.args[-1].dtype
    if op == "select":
        return choose(args[0], args[1], args[2], dtype, lanes)
    if op == "cast":
        return _cast(args[0], dtype, expr.dtype, lanes)
    if op in ("maximum", "minimum"):
        ordinary = (
            len(args) == len(expr.args) and expr.args[1].op == "constant" and not math.isnan(value_of(expr.args[1]))
        )
        return _extreme(op, args[0], args[1], dtype.kind == "f" and not ordinary, dtype)
    if op == "not":
        return f"{args[0]} == 0"
    if expr.dtype == BOOL:
        comparison = f"{args[0]} {_OPERATORS[op]} {args[1]}"
        return convert(comparison, "int", lanes) if dtype.itemsize == 8 else comparison
    text = _float_function(op, args, dtype, lanes) if dtype.kind == "f" else _integer_function(op, expr, args, lanes)
    return narrowed(text, dtype, lanes)


def _extreme(op: str, a: str, b: str, b_may_be_nan: bool, dtype: DType) -> str:
    """Not fmax and fmin, which drop NaN."""
    if dtype == BOOL:
        return f"{a} {'|' if op == 'maximum' else '&'} {b}"
    beaten = f"{a} {'<' if op == 'maximum' else '>'} {b}"
    return f"(({beaten}) | ({b} != {b})) ? {b} : {a}" if b_may_be_nan else f"{beaten} ? {b} : {a}"


def _float_function(op: str, args: Sequence[str], dtype: DType, lanes: int) -> str:
    c_type = register_type(dtype, lanes)
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    if op in ("floormod", "sign") or (op in _OWN and dtype.itemsize < 8):
        return f"{op}_{c_type}({', '.join(args)})"
    written_out = {
        "negative": "-{0}",
        "floordiv": "floor({0} / {1})",
        "rsqrt": "1 / sqrt({0})",
        "sigmoid": "1 / (1 + exp(-{0}))",
    }
    return written_out[op].format(*args) if op in written_out else f"{_BUILTINS.get(op, op)}({', '.join(args)})"


def _integer_function(op: str, expr: Expr, args: Sequence[str], lanes: int) -> str:
    c_type = register_type(expr.dtype, lanes)
    if op in ("add", "subtract", "multiply", "negative", "left_shift"):  # Unsigned, since signed overflow is undefined.
        unsigned = "u" + c_type.removeprefix("u")
        *first, last = (f"as_{unsigned}({arg})" if c_type != unsigned else arg for arg in args)
        return f"as_{c_type}({''.join(first)} {_OPERATORS.get(op, '-')} {last})"
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    if (
        op in ("floordiv", "floormod")
        and expr.dtype.kind == "u"
        and expr.args[1].op == "constant"
        and value_of(expr.args[1])
    ):
        return f"{args[0]} {'/' if op == 'floordiv' else '%'} {args[1]}"
    return f"{op}_{c_type}({', '.join(args)})"


def _cast(text: str, source: DType, target: DType, lanes: int) -> str:
    if target == BOOL:
        return convert(f"{text} != 0", "int", lanes)
    if source == BOOL:
        text = f"({text} & 1)"
    if source.kind == "f" and target.kind != "f":
        whole = register_type(target if target.itemsize >= 4 else INT32)
        text = f"saturate_{whole}_{register_type(source, lanes)}({text})"
    elif source.itemsize == 8 and source.kind == "f" and target == FLOAT16:
        return f"to_half_{widen('double', lanes)}({text})"  # Through float it would round twice.
    else:
        text = convert(text, register_type(target), lanes)
    return narrowed(text, target, lanes)


_CALL = re.compile(r"\b(\w+?)_(float|double|u?int|u?long)(\d*)\(")
_SECTION = re.compile(r"^// (\w+) for (.+)\n((?:.+\n)+)", re.MULTILINE)


def prelude(sources: Iterable[str]) -> str:
    """The types and functions that kernels use: each template of library.cl, in each type that calls it."""
    templates = {
        (name, c_type): text
        for name, c_types, text in _SECTION.findall(Path(__file__).with_name("library.cl").read_text("utf-8"))
        for c_type in c_types.split(", ")
    }
    definitions: dict[tuple[str, str, str], str] = {}

    def define_calls(source: str) -> None:
        for call in dict.fromkeys(_CALL.findall(source)):
            name, c_type, lanes = call
            template = templates.get(("saturate" if name.startswith("saturate_") else name, c_type))
            if template and call not in definitions:
                text = _instance(template, name, c_type, lanes)
                define_calls(text.partition("{")[2])
                definitions[call] = text

    whole = "\n".join(sources)
    define_calls(whole)
    unaligned = [
        f"typedef {c_type}{lanes} __attribute__((aligned(sizeof({c_type})))) loose_{c_type}{lanes};\n"
        for c_type, lanes in sorted(set(re.findall(r"\bloose_([a-z]+)(\d+)", whole)))
    ]
    doubles = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" if "double" in whole else ""
    return doubles + "".join(unaligned) + "".join(definitions.values())


def _instance(template: str, name: str, c_type: str, lanes: str) -> str:
    target = name.partition("_")[2]
    bits = 64 if target.endswith("long") else 32
    rounds = [
        f"x0 += x1; x1 = ((x1 << {THREEFRY_ROTATIONS[i % 8]}) | (x1 >> {32 - THREEFRY_ROTATIONS[i % 8]})) ^ x0;"
        + (f" x0 += k{(i // 4 + 1) % 3}; x1 += k{(i // 4 + 2) % 3} + {i // 4 + 1}u;" if i % 4 == 3 else "")
        for i in range(20)
    ]
    fields = {
        "$TARGET": target,
        "$LIMIT": f"0x1p{bits - (not target.startswith('u'))}f",
        "$LOWEST": "0" if target.startswith("u") else f"{target.upper()}_MIN",
        "$HIGHEST": f"{target.upper()}_MAX",
        "$MASK": "long" if bits == 64 else "int",
        "$ROUNDS": "\n  ".join(rounds),
        "$PARITY": hex(THREEFRY_PARITY),
        "$UNSIGNED": "u" + c_type.removeprefix("u") + lanes,
        "$T": c_type + lanes,
        "$N": lanes,
    }
    return re.sub(r"\$[A-Z]+", lambda field: fields[field[0]], template)
