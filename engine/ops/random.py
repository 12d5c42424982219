"""Random ops. A value is a hash of the seed, the node's name, the step, the loop iteration and the element's
position, so devices agree, and neither optimizing nor resuming changes a draw."""

from __future__ import annotations

import hashlib
import math

from tfl.engine.ops.arguments import Sizes, Word
from tfl.engine.ops.data_dependent_sizes import unknown
from tfl.engine.ops.reductions import argmax
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import fail_if
from tfl.engine.program.dims import Shape, format_shape, is_negative, shapes_differ
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, UINT32, UINT64, DType
from tfl.engine.program.elementwise import (
    adapt,
    broadcast_pair,
    cast,
    elementwise,
    log,
    select,
    settle,
    sqrt,
    typed,
)
from tfl.engine.program.errors import require
from tfl.engine.program.ir import Operand, Tensor, constant
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import float_limits, is_float, is_half

FAMILY = "Random"
# The standard deviation of a unit normal that is cut off at two deviations.
_TRUNCATED_DEVIATION = 0.87962566103423978


def _words(pair: Tensor) -> list[Tensor]:
    return [p.reshape(word, ()) for word in p.split(pair, [1, 1], 0)]


def _bits(shape: Shape, seed: Word, stream: int = 0) -> Tensor:
    """32 random bits an element. An op that needs more asks for several streams."""
    step = current_step()
    require(seed is None or type(seed) in (int, str), "needs an integer or a name in quotes for seed")
    if step.types_only and step.inquiry.asks_from is None:  # Not even a size will depend on them.
        return unknown([step.seed], UINT32, shape)
    name = step.node.name if seed is None else seed if isinstance(seed, str) else f"seed={seed}"
    digest = hashlib.sha256(f"{stream} {name}".encode()).digest()
    words = [int.from_bytes(digest[i : i + 4], "little") for i in range(0, 16, 4)]
    key = [elementwise("threefry", *_words(step.seed), *words[i : i + 2]) for i in (0, 2)]
    for iteration in step.iterations:
        key = [elementwise("threefry", *key, cast(iteration, UINT32), half) for half in (0, 1)]
    if is_negative(2**32 - math.prod(shape)):  # Positions have 32 bits, so each stretch of them has a key of its own.
        key[0] = key[0] + cast(p.reshape(p.iota(math.prod(shape), UINT64), shape) // 2**32, UINT32)
    return elementwise("threefry", *key, _element_positions(shape), cast(step.number, UINT32))


def _element_positions(shape: Shape) -> Tensor:
    """Each element's place in the tensor that the whole batch would give."""
    step = current_step()
    if not step.batch_axes:
        return p.reshape(p.iota(math.prod(shape), UINT32), shape)
    first, total = _words(step.share)
    position = constant(0, UINT32)
    for axis, size in enumerate(shape):
        multiple = step.batch_axes.get(axis)
        position = position * (total * multiple if multiple else size) + p.positions(shape, axis, UINT32)
        position = position + first * multiple if multiple else position
    return position


def _wide_bits(shape: Shape, seed: Word, stream: int = 0) -> Tensor:
    return cast(_bits(shape, seed, stream), UINT64) * 2**32 + cast(_bits(shape, seed, stream + 1), UINT64)


def _uniform(shape: Shape, dtype: DType, seed: Word, stream: int = 0, centred: bool = False) -> Tensor:
    """Uniform in [0, 1), or in (0, 1) if `centred`."""
    require(is_float(dtype), "needs a floating-point dtype")
    bits = _wide_bits(shape, seed, stream) if dtype == FLOAT64 else _bits(shape, seed, stream)
    precision = float_limits(dtype).nmant
    whole = cast(bits // 2 ** (8 * bits.dtype.itemsize - precision), dtype)
    return (whole + 0.5 if centred else whole) * 2.0**-precision


def _normal(shape: Shape, dtype: DType, seed: Word) -> Tensor:
    """By the Box-Muller transform."""
    wide = FLOAT32 if is_half(dtype) else dtype
    radius = sqrt(-2 * log(_uniform(shape, wide, seed, centred=True)))
    return cast(radius * elementwise("cos", 2 * math.pi * _uniform(shape, wide, seed, stream=2)), dtype)


def _truncated(shape: Shape, dtype: DType, seed: Word) -> Tensor:
    """By inverting the distribution function with Newton's method, which from 0 converges on all of the range."""
    wide = FLOAT32 if is_half(dtype) else dtype
    target = (2 * _uniform(shape, wide, seed, centred=True) - 1) * math.erf(math.sqrt(2))
    x = target * (math.sqrt(math.pi) / 2) * (1 + 0.6 * target * target)
    for _ in range(5 if wide == FLOAT64 else 3):
        x = x + (target - elementwise("erf", x)) * (math.sqrt(math.pi) / 2) * elementwise("exp", x * x)
    return cast(elementwise("minimum", elementwise("maximum", x * math.sqrt(2), -2), 2), dtype)


def _parameter(value: Operand, shape: Sizes, dtype: DType) -> Tensor:
    tensor = adapt(value, dtype) if isinstance(value, Tensor) else constant(value, dtype)
    together = broadcast_pair(tuple(shape), tensor.shape)
    fits = together is not None and not shapes_differ(together, tuple(shape))
    require(fits, f"needs parameters that broadcast to {format_shape(shape)}", tensor)
    return tensor


@op
def random_uniform(
    shape: Sizes, minval: Operand = 0, maxval: Tensor | None = None, dtype: DType = FLOAT32, seed: Word = None
) -> Tensor:
    """Uniform in [minval, maxval). `maxval` defaults to 1 for floats, and is needed for integers."""
    require(is_float(dtype) or (dtype.kind in "iu" and maxval is not None), "needs floats, or integers and a maxval")
    low, high = _parameter(minval, shape, dtype), _parameter(maxval or 1, shape, dtype)
    if is_float(dtype):
        return low + _uniform(tuple(shape), dtype, seed) * (high - low)
    fail_if(high <= low, "random_uniform needs minval below maxval")
    return cast(cast(low, UINT64) + _wide_bits(tuple(shape), seed) % (cast(high, UINT64) - cast(low, UINT64)), dtype)


@op
def random_normal(
    shape: Sizes, mean: Operand = 0.0, stddev: Operand = 1.0, dtype: DType = FLOAT32, seed: Word = None
) -> Tensor:
    """Normally distributed values."""
    return _normal(tuple(shape), dtype, seed) * _parameter(stddev, shape, dtype) + _parameter(mean, shape, dtype)


@op
def truncated_normal(
    shape: Sizes, mean: Operand = 0.0, stddev: Operand = 1.0, dtype: DType = FLOAT32, seed: Word = None
) -> Tensor:
    """Normally distributed values that lie within two deviations of the mean."""
    return _truncated(tuple(shape), dtype, seed) * _parameter(stddev, shape, dtype) + _parameter(mean, shape, dtype)


def _fans(shape: Sizes) -> tuple[int, int]:
    """The inputs and outputs of each unit, for weights laid out as [..., in, out]."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]


def _scale(variance: float, fan: int, dtype: DType) -> Tensor:
    return sqrt(variance / elementwise("maximum", constant(fan, FLOAT32 if is_half(dtype) else dtype), 1))


@op
def glorot_uniform(shape: Sizes, dtype: DType = FLOAT32, seed: Word = None) -> Tensor:
    """Initial weights, uniform within ±sqrt(6 / (fan_in + fan_out))."""
    return (2 * _uniform(tuple(shape), dtype, seed) - 1) * cast(_scale(6, sum(_fans(shape)), dtype), dtype)


@op
def he_normal(shape: Sizes, dtype: DType = FLOAT32, seed: Word = None) -> Tensor:
    """Initial weights, a truncated normal with deviation sqrt(2 / fan_in)."""
    values = _truncated(tuple(shape), dtype, seed)
    return values * cast(_scale(2, _fans(shape)[0], dtype) / _TRUNCATED_DEVIATION, dtype)


@op
def categorical(logits: Tensor, *, dtype: DType = INT32, seed: Word = None) -> Tensor:
    """One draw along the last axis, with probabilities softmax(logits)."""
    logits = settle(typed(logits, FLOATS))
    logits = cast(logits, FLOAT32) if is_half(logits.dtype) else logits
    return argmax(logits - log(-log(_uniform(logits.shape, logits.dtype, seed, centred=True))), -1, dtype)


@op
def dropout(x: Tensor, rate: Tensor, noise_shape: Sizes | None = None, seed: Word = None) -> Tensor:
    """In training, zeroes each element with probability `rate` and scales up the rest. Otherwise, `x`."""
    step, x = current_step(), settle(typed(x, FLOATS))
    require(rate.rank == 0, "needs a scalar rate", rate)
    rate = adapt(rate, x.dtype)
    known = constant_value(rate)
    require(known is None or 0 <= known.item() < 1, f"needs a rate in [0, 1), not {known}")
    if step.training is False or step.frozen(step.node.name):
        return x
    if known is None:
        fail_if(~((rate >= 0) & (rate < 1)), "dropout needs a rate in [0, 1)")
    noise = _uniform(x.shape if noise_shape is None else tuple(noise_shape), FLOAT32, seed)
    return select(_parameter(noise, x.shape, FLOAT32) >= cast(rate, FLOAT32), x / (1 - rate), 0)
