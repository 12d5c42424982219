"""Activations and normalisations."""

from __future__ import annotations

import math

import numpy as np

from tfl.engine.ops.arguments import Ints, Raw, Size
from tfl.engine.ops.reductions import variance
from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.dtypes import FLOAT32, FLOATS, NUMBERS
from tfl.engine.program.elementwise import (
    absolute,
    cast,
    elementwise,
    equal,
    exp,
    log,
    maximum,
    minimum,
    rsqrt,
    same_type,
    select,
    sqrt,
    typed,
)
from tfl.engine.program.errors import normalize_axes, normalize_axis, require, require_equal, require_rank
from tfl.engine.program.ir import Operand, Tensor, behind
from tfl.engine.program.open_sizes import same
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_half

FAMILY = "Networks"
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@op
def relu(features: Tensor) -> Tensor:
    """`maximum(features, 0)`. NaN is passed on."""
    return p.composite("relu", maximum(features, 0), [features], lambda g, out, x: [select(out > 0, g, 0)])


@op
def relu6(features: Tensor) -> Tensor:
    """`relu`, capped at 6."""
    capped = minimum(maximum(features, 0), 6)
    return p.composite("relu6", capped, [features], lambda g, out, x: [select((out > 0) & (out < 6), g, 0)])


@op
def leaky_relu(features: Tensor, alpha: Operand = 0.2) -> Tensor:
    """`features` where it is positive, and `alpha` times it elsewhere."""
    x = typed(features, FLOATS)
    return select(x > 0, x, x * alpha)


@op
def elu(features: Tensor) -> Tensor:
    """`features` where it is positive, and `exp(features) - 1` elsewhere."""
    x = typed(features, FLOATS)
    return p.composite(
        "elu", select(x < 0, elementwise("expm1", x), x), [x], lambda g, out, x: [select(out < 0, g * (out + 1), g)]
    )


@op
@p.in_float32
def gelu(features: Tensor, approximate: bool = False) -> Tensor:
    """`features` times the normal distribution function, or its approximation by `tanh`."""
    x = typed(features, FLOATS)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        return p.composite(
            "approximate_gelu", x * sigmoid(x * (_GELU_SCALE * (1 + _GELU_CUBIC * (x * x)))), [x], _gelu_gradient
        )
    return 0.5 * x * (1 + elementwise("erf", x * math.sqrt(0.5)))


def _gelu_gradient(g: Tensor, out: Tensor, x: Tensor) -> list[Tensor]:
    """Works the sigmoid out again, in terms that are not merged with the forward pass's, so that it is not stored."""
    curve = x * (x * (_GELU_SCALE * _GELU_CUBIC))
    gate = sigmoid(x * (_GELU_SCALE + curve))
    return [g * (gate + x * gate * (1 - gate) * (_GELU_SCALE + 3 * curve))]


@op
def silu(features: Tensor, beta: Operand = 1.0) -> Tensor:
    """`features * sigmoid(beta * features)`."""
    x = typed(features, FLOATS)
    return x * sigmoid(x * beta)


@op
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return elementwise("sigmoid", x)


@op
def softplus(features: Tensor) -> Tensor:
    """`log(1 + exp(features))`, without overflow."""
    x = typed(features, FLOATS)
    return p.composite(
        "softplus", maximum(x, 0) + elementwise("log1p", exp(-absolute(x))), [x], lambda g, out, x: [g * sigmoid(x)]
    )


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - p.reduce(x, "maximum", [axis], keepdims=True)


@p.in_float32
def probabilities(x: Tensor, axis: int) -> Tensor:
    powers = exp(_shifted(x, axis))
    result = powers * (1 / p.total(powers, [axis], keepdims=True))
    return p.composite(
        "softmax", result, [x], lambda g, out, x: [(g - p.total(g * out, [axis], keepdims=True)) * out], axis=axis
    )


@p.in_float32
def log_probabilities(x: Tensor, axis: int, exact_near_0: bool = False) -> Tensor:
    shifted = _shifted(x, axis)
    if exact_near_0:  # The largest term is 1, which would swallow the small ones.
        is_top = equal(shifted, 0)
        tops, rest = (
            p.total(terms, [axis], True) for terms in (cast(is_top, x.dtype), select(is_top, 0, exp(shifted)))
        )
        result = shifted - elementwise("log1p", tops - 1 + rest)
    else:
        result = shifted - log(p.total(exp(shifted), [axis], keepdims=True))
    return p.composite(
        "log_softmax", result, [x], lambda g, out, x: [g - p.total(g, [axis], keepdims=True) * exp(out)], axis=axis
    )


@op
def softmax(logits: Tensor, axis: int | None = -1) -> Tensor:
    """`exp(logits)`, scaled to sum to 1 along `axis`."""
    return probabilities(typed(logits, FLOATS), normalize_axis(-1 if axis is None else axis, logits))


@op
def log_softmax(logits: Tensor, axis: int | None = -1) -> Tensor:
    """`log(softmax(logits))`, without underflow."""
    return log_probabilities(typed(logits, FLOATS), normalize_axis(-1 if axis is None else axis, logits), True)


@op
def bias_add(value: Tensor, bias: Tensor) -> Tensor:
    """Adds `bias` along the last axis."""
    require_rank(bias, 1, "the bias")
    require(value.rank > 0, "needs a value with at least one axis", value)
    require_equal(value.shape[-1], bias.shape[0], "the last axis and the bias", value, bias)
    return typed(value, NUMBERS) + bias


@op
@p.in_float32
def l2_normalize(x: Tensor, axis: Ints | None = None, epsilon: Operand = 1e-12) -> Tensor:
    """Scales to length 1 along `axis`, or as a whole."""
    x, axes = typed(x, FLOATS), normalize_axes(axis, x)
    return x * rsqrt(maximum(p.total(x * x, axes, keepdims=True), epsilon))


@op
@p.in_float32
def local_response_normalization(
    input: Tensor, depth_radius: Size = 5, bias: Operand = 1, alpha: Operand = 1, beta: Operand = 0.5
) -> Tensor:
    """Divides by `(bias + alpha * s) ** beta`, where `s` sums the squares of the channels within `depth_radius`."""
    require_rank(input, 4, "the input")
    x = typed(input, FLOATS)
    nearby = p.windows(p.pad_axis(x * x, 3, depth_radius, depth_radius), 3, x.shape[3], 2 * depth_radius + 1, 1)
    base = bias + alpha * p.total(nearby, [4])
    known = constant_value(beta) if isinstance(beta, Tensor) else np.asarray(beta)
    if known is None or known.size != 1 or known.item() not in (0.5, 0.75):
        return x * base**-beta
    return x * rsqrt(base if known.item() == 0.5 else base * sqrt(base))  # The usual powers, ten times as quickly.


@op
@p.in_float32
def batch_normalization(
    x: Tensor, mean: Tensor, variance: Tensor, offset: Tensor | None, scale: Tensor | None, variance_epsilon: Tensor
) -> Tensor:
    """`(x - mean) / sqrt(variance + variance_epsilon) * scale + offset`. With `float16` for `x`, the others may be
    `float32`."""
    x, mean, variance, epsilon = same_type(x, mean, variance, variance_epsilon, family=FLOATS)
    factor = rsqrt(variance + epsilon)
    if scale and same(scale.shape, factor.shape):  # One factor a channel.
        result = (x - mean) * (factor * scale)
    else:
        result = (x - mean) * factor * scale if scale else (x - mean) * factor
    result = result + offset if offset else result
    if scale and offset and _is_of_rows(mean, "mean", x) and _is_of_rows(variance, "variance", x):
        return p.composite("layer_norm", result, same_type(x, scale, offset, epsilon))
    return result


def _is_of_rows(statistic: Tensor, name: str, x: Tensor) -> bool:
    """Whether it is the composite `name` of each row of `x` along the last axis, with that axis kept."""
    made_by = behind(statistic, "identity").producer
    if made_by is None or made_by.prim != "composite" or statistic.rank != x.rank:
        return False
    composite = made_by.attrs
    is_along_last = composite["name"] == name and composite["settings"]["axes"] == (x.rank - 1,)
    return is_along_last and behind(made_by.inputs[1], "identity") is behind(x, "identity")


@op
def moments(
    x: Tensor, axes: Ints | None, shift: Raw = None, keepdims: bool = False, *, widen: bool = False
) -> list[Tensor]:
    """`mean, variance` along `axes`. With `widen`, those of `float16` are `float32`, since a variance soon outgrows
    `float16`. As in TensorFlow, `shift` is not used."""
    require(not isinstance(shift, bool), "takes keepdims by name", help="write keepdims=...")
    x, axes = typed(x, FLOATS), normalize_axes(axes, x)
    x = cast(x, FLOAT32) if widen and is_half(x.dtype) else x
    return [p.composite("mean", p.mean(x, axes, keepdims), [x], axes=axes), variance(x, axes, keepdims)]
