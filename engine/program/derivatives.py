"""The derivative of each primitive.

A rule takes the gradient at the result, the result, the inputs and the attributes, and gives the gradient at
each input. It may leave a gradient in the result's broadcast shape. Ties and edges follow TensorFlow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tfl.engine.program import decompositions
from tfl.engine.program import primitives as p
from tfl.engine.program.attributes import Labels, Sliding
from tfl.engine.program.elementwise import cast, elementwise, equal, exp, log, maximum, rsqrt, select
from tfl.engine.program.ir import Tensor

Gradients = Sequence[Tensor | None]


def _pow(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    positive = x > 0
    # The guard on y keeps the higher derivatives of x ** 2 finite at 0.
    return g * y * x ** select(equal(y, 0), 1, y - 1), g * out * select(positive, log(select(positive, x, 1)), 0)


def unless_idle(g: Tensor, factor: Tensor, is_regular: Tensor) -> Tensor:
    """`factor`, but 1 at a pole that no gradient reaches, so that 0 stays 0 there."""
    return select(equal(g, 0) & ~is_regular, 1, factor)


def _rsqrt(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    out = unless_idle(g, out, x > 0)
    return [g * -0.5 * out * out * out]


def _either(condition: Tensor, g: Tensor) -> Gradients:
    return select(condition, g, 0), select(condition, 0, g)


def _atan2(g: Tensor, out: Tensor, y: Tensor, x: Tensor) -> Gradients:
    scaled = g / (x * x + y * y)
    return scaled * x, -scaled * y


def _slice(g: Tensor, out: Tensor, x: Tensor, axis: int, start: int, step: int) -> Gradients:
    count = g.shape[axis]
    if count == 0:
        return [None]
    if step < 0:
        g, start, step = p.flip(g, axis), start + (count - 1) * step, -step
    span = (count - 1) * step + 1
    if step > 1:
        g = p.overlap_add(p.reshape(g, p.with_size(g.shape, axis, count, 1)), axis, span, step)
    return [p.pad_axis(g, axis, start, x.shape[axis] - start - span)]


def _pad(g: Tensor, out: Tensor, x: Tensor, before: tuple[int, ...], value: float) -> Gradients:
    for axis, start in enumerate(before):
        g = p.slice_axis(g, axis, start, x.shape[axis])
    return [g]


def _split(gs: Gradients, parts: Sequence[Tensor], x: Tensor, axis: int) -> Gradients:
    return [p.concat([g or p.zeros_like(part) for g, part in zip(gs, parts, strict=True)], axis)]


def _reduce(g: Tensor, out: Tensor, x: Tensor, kind: str, axes: tuple[int, ...]) -> Gradients:
    kept = p.kept_shape(x.shape, axes)
    if kind == "add":
        return [p.broadcast(p.reshape(g, kept), x.shape)]
    if kind == "multiply":
        return [p.reshape(g, kept) * p.product_of_others(x, axes)]
    winners = cast(equal(x, p.reshape(out, kept)), x.dtype)
    return [winners * (p.reshape(g, kept) / p.total(winners, axes, keepdims=True))]


def _scatter(g: Tensor, out: Tensor, updates: Tensor, indices: Tensor, kind: str) -> Gradients:
    def over_row(values: Tensor, kind: str = "add") -> Tensor:
        return p.take(p.scatter(values, indices, out.shape[0], kind), indices)

    g = p.take(g, indices)
    if kind == "multiply":
        is_zero = equal(updates, 0)
        safe, zeros = select(is_zero, 1, updates), cast(is_zero, g.dtype)
        return [select(equal(over_row(zeros), zeros), g * over_row(safe, kind) / safe, 0)]
    if kind == "add":
        return [g]
    wins = equal(updates, p.take(out, indices))
    return [select(wins, g / maximum(over_row(cast(wins, g.dtype)), 1), 0)]


def _dot(g: Tensor, out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> Gradients:
    left, right, result = labels
    return p.dot(g, b, result, right, left), p.dot(a, g, left, result, right)


def _windows(g: Tensor, out: Tensor, x: Tensor, axis: int, stride: int, dilation: int) -> Gradients:
    return [p.overlap_add(g, axis, x.shape[axis], stride, dilation)]


def _overlap_add(g: Tensor, out: Tensor, x: Tensor, axis: int, stride: int, dilation: int) -> Gradients:
    return [p.windows(g, axis, x.shape[axis], x.shape[axis + 1], stride, dilation)]


def _conv(g: Tensor, out: Tensor, x: Tensor, w: Tensor, sliding: Sliding) -> Gradients:
    return p.convolution(g, w, "conv_input_grad", x.shape, sliding), p.convolution(
        x, g, "conv_filter_grad", w.shape, sliding
    )


def _conv_input_grad(g: Tensor, out: Tensor, dy: Tensor, w: Tensor, sliding: Sliding) -> Gradients:
    return p.convolution(g, w, "conv", dy.shape, sliding), p.convolution(g, dy, "conv_filter_grad", w.shape, sliding)


def _conv_filter_grad(g: Tensor, out: Tensor, x: Tensor, dy: Tensor, sliding: Sliding) -> Gradients:
    return p.convolution(dy, g, "conv_input_grad", x.shape, sliding), p.convolution(x, g, "conv", dy.shape, sliding)


def _composite(g: Tensor, out: Tensor, result: Tensor, *inputs: Tensor, rule: Any, **_: Any) -> Gradients:
    return [None, *rule(g, out, *inputs)] if rule else [g]


DERIVATIVES: dict[str, Callable[..., Gradients]] = {
    **dict.fromkeys(("identity", "cast", "broadcast"), lambda g, out, x: [g]),
    **dict.fromkeys(("floor", "ceil", "round", "sign", "floordiv", "stop_gradient"), lambda *_: []),
    "add": lambda g, out, x, y: [g, g],
    "subtract": lambda g, out, x, y: [g, -p.sum_to(g, y.shape)],
    "multiply": lambda g, out, x, y: [g * y, g * x],
    "divide": lambda g, out, x, y: [g / y, -g * (out / y)],
    "floormod": lambda g, out, x, y: [g, -g * (x // y)],
    "pow": _pow,
    "negative": lambda g, out, x: [-g],
    "abs": lambda g, out, x: [g * elementwise("sign", x)],
    "sqrt": lambda g, out, x: [g * 0.5 / unless_idle(g, out, out > 0)],
    "rsqrt": _rsqrt,
    "exp": lambda g, out, x: [g * out],
    "expm1": lambda g, out, x: [g * exp(x)],
    "log": lambda g, out, x: [g / x],
    "log1p": lambda g, out, x: [g / (1 + x)],
    "sin": lambda g, out, x: [g * elementwise("cos", x)],
    "cos": lambda g, out, x: [-g * elementwise("sin", x)],
    "tan": lambda g, out, x: [g * (1 + out * out)],
    "asin": lambda g, out, x: [g * rsqrt(1 - x * x)],
    "acos": lambda g, out, x: [-g * rsqrt(1 - x * x)],
    "atan": lambda g, out, x: [g / (1 + x * x)],
    "atan2": _atan2,
    "sinh": lambda g, out, x: [g * elementwise("cosh", x)],
    "cosh": lambda g, out, x: [g * elementwise("sinh", x)],
    "tanh": lambda g, out, x: [g * (1 - out * out)],
    "erf": lambda g, out, x: [g * (2 / math.sqrt(math.pi)) * exp(-x * x)],
    "sigmoid": lambda g, out, x: [g * out * (1 - out)],
    "maximum": lambda g, out, x, y: _either(x >= y, g),
    "minimum": lambda g, out, x, y: _either(x <= y, g),
    "select": lambda g, out, condition, x, y: [None, *_either(condition, g)],
    "reshape": lambda g, out, x: [p.reshape(g, x.shape)],
    "transpose": lambda g, out, x, order: [p.transpose(g, p.inverse_order(order))],
    "slice": _slice,
    "pad": _pad,
    "concat": lambda g, out, *parts, axis: p.split(g, [part.shape[axis] for part in parts], axis),
    "split": _split,
    "take": lambda g, out, x, indices: [p.scatter_add(g, indices, x.shape[0])],
    "scatter": _scatter,
    "windows": _windows,
    "overlap_add": _overlap_add,
    "reduce": _reduce,
    "cumsum": lambda g, out, x, axis: [p.flip(p.cumsum(p.flip(g, axis), axis), axis)],
    "dot": _dot,
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_filter_grad": _conv_filter_grad,
    "composite": _composite,
    **decompositions.DERIVATIVES,
}
