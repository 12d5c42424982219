"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.graphio.importers.onnx.protos import dtype_name
from tfl.graphio.importers.onnx.rules import Node, chosen, rule, templates
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    as_type,
    call,
)

_SAME_NAME = (
    *("Abs", "Sign", "Sqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p", "Floor", "Ceil", "Round", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "Softplus"),
)
templates({name: name.lower() + "({0})" for name in _SAME_NAME})
templates({
    "Add": "{0} + {1}",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "logical_xor({0}, {1})",
    "Not": "~{0}",
    "Where": "where({0}, {1}, {2})",
    "IsNaN": "is_nan({0})",
    "BitwiseAnd": "bitwise_and({0}, {1})",
    "BitwiseOr": "bitwise_or({0}, {1})",
    "BitwiseXor": "bitwise_xor({0}, {1})",
    "BitwiseNot": "invert({0})",
    "StringConcat": "{0} + {1}",
    "LeakyRelu": "leaky_relu({0}, {alpha})",
    "PRelu": "where({0} < 0, {0} * {1}, {0})",
    "ThresholdedRelu": "where({0} > {alpha}, {0}, 0)",
    "Elu": "where({0} < 0, {alpha} * elu({0}), {0})",
    "Selu": "{gamma} * where({0} < 0, {alpha} * elu({0}), {0})",
    "HardSigmoid": "clip_by_value({alpha} * {0} + {beta}, 0, 1)",
    "HardSwish": "{0} * clip_by_value({0} * (1 / 6) + 0.5, 0, 1)",
    "Softsign": "{0} / (1 + abs({0}))",
    "Swish": "silu({0}, {alpha})",
})  # fmt: skip


@rule("Sub")
def _sub(n: Node, x: Value, y: Value) -> str:
    """`x - log(sum(exp(x)))` is `log_softmax` written out, which as it stands loses probabilities near 1."""
    total = y.operand_of("Log")
    powers = total and total.operand_of("ReduceSum")
    if total and total.source and powers and powers.operand_of("Exp") is x:
        _, (_, *given), attributes = total.source
        axes = given[0].constant if given and given[0] else attributes.get("axes")
        if attributes["keepdims"] and axes and len(axes) == 1:
            return call("log_softmax", x, axes[0])
    return f"{x} - {y}"


@rule("Div")
def _div(n: Node, x: Value, y: Value) -> str:
    return f"{x} / {y}" if x.is_float else call("truncatediv", x, y)


@rule("Mod")
def _mod(n: Node, x: Value, y: Value, *, fmod: int) -> str:
    return call("truncatemod", x, y) if fmod else f"{x} % {y}"


@rule("Pow")
def _pow(n: Node, x: Value, y: Value) -> str:
    if y.is_float and not x.is_float:
        return f"cast({as_type(x, 'float64')} ** {as_type(y, 'float64')}, {x.dtype})"
    return f"{x} ** {as_type(y, x.dtype)}"


@rule("BitShift")
def _bit_shift(n: Node, x: Value, y: Value, *, direction: str) -> str:
    function = chosen("the direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"})
    bits = np.iinfo(x.dtype).bits
    shifted_out = call(function, call(function, x, bits - 1), 1)
    return f"where(({y} >= 0) & ({y} < {bits}), {function}({x}, {y}), {shifted_out})"


def _in_pairs(template: str, inputs: Sequence[Value]) -> str:
    terms = [x.text for x in inputs]
    while len(terms) > 1:  # As a tree, so that a long list stays within the limit on nesting.
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [template.format(*pair) if pair[1:] else pair[0] for pair in pairs]
    return terms[0]


rule("Sum")(lambda n, *inputs: _in_pairs("add({}, {})", inputs))
rule("Max")(lambda n, *inputs: _in_pairs("maximum({}, {})", inputs))
rule("Min")(lambda n, *inputs: _in_pairs("minimum({}, {})", inputs))
rule("Mean")(lambda n, *inputs: f"{_in_pairs('add({}, {})', inputs)} / {len(inputs)}")


@rule("Clip")
def _clip(n: Node, x: Value, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> str:
    """Not `clip_by_value`, which lets the lower bound win where the bounds cross."""
    low, high = (bound if bound is not None else older for bound, older in ((low, min), (high, max)))
    raised = x.text if low is None else call("maximum", x, low)
    return raised if high is None else call("minimum", raised, high)


@rule("IsInf")
def _is_inf(n: Node, x: Value, *, detect_negative: int, detect_positive: int) -> str:
    if detect_negative == detect_positive:
        return f"is_inf({x})" if detect_positive else f"zeros_like({x}, bool)"
    return f"is_inf({x}) & ({x} {'>' if detect_positive else '<'} 0)"


@rule("Gelu")
def _gelu(n: Node, x: Value, *, approximate: str) -> str:
    return call("gelu", x, approximate=chosen("approximate", approximate, {"none": False, "tanh": True}))


def _converted(x: Value, dtype: str) -> str:
    if dtype == "string" != x.dtype:
        raise Unsupported("to string")
    return call("string_to_number", x, dtype) if x.dtype == "string" != dtype else as_type(x, dtype)


@rule("Cast")
def _cast(n: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> str:
    """The other attributes concern only 8-bit floats."""
    return _converted(x, dtype_name(to))


@rule("CastLike")
def _cast_like(n: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "") -> str:
    if like.is_guess:
        raise Unsupported("to a type that is not known")
    return _converted(x, like.dtype)


@rule("BitCast")
def _bit_cast(n: Node, x: Value, *, to: int) -> str:
    return call("bitcast", x, dtype_name(to))


@rule("Dropout")
def _dropout(
    n: Node, x: Value, rate: Value | None = None, training: Value | None = None, *, ratio: float = 0.5, seed: int = 0
) -> list[str]:
    """It drops only when tfl itself trains."""
    if training and training.constant is not False and not (rate and rate.constant == 0):
        raise Unsupported("that may be in training mode")
    share = ratio if rate is None else rate.constant
    drops = isinstance(share, float) and 0 < share < 1 and not n.wants(1)
    mask = call("ones_like", x, "bool" if n.version >= 10 else None)
    return [call("dropout", x, round(share, 7)) if drops else x.text, mask]
