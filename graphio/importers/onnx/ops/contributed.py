"""Fused ops that onnxruntime's optimizer leaves in published models. ONNX has no schemas for these."""

from __future__ import annotations

from typing import Any

from tfl.graphio.importers.onnx.ops.networks import last_axes, standardized
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    as_type,
    call,
)


def _like(x: Value, text: str) -> Value:
    return Value(text, x.dtype, x.shape)


def _total(*terms: Value | None) -> str:
    return " + ".join(term.text for term in terms if term)


@rule("com.microsoft.Gelu", "com.microsoft.BiasGelu", typed=True)
def _gelu(n: Node, x: Value, bias: Value | None = None) -> Value:
    return _like(x, call("gelu", _total(x, bias)))


@rule("com.microsoft.FastGelu", typed=True)
def _fast_gelu(n: Node, x: Value, bias: Value | None = None) -> Value:
    return _like(x, call("gelu", _total(x, bias), approximate=True))


@rule("com.microsoft.QuickGelu", typed=True)
def _quick_gelu(n: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return _like(x, call("silu", x, float(alpha)))


def _root_mean_square(n: Node, x: Value, scale: Value, axis: int, epsilon: float) -> Value:
    wide = n.let("wide", as_type(x, "float32" if x.dtype.endswith("float16") else x.dtype))
    mean = call("reduce_mean", f"square({wide})", last_axes(x, axis), keepdims=True)
    return Value(f"cast({wide} * rsqrt({mean} + {float(epsilon)}), {scale.dtype}) * {scale}", scale.dtype, x.shape)


@rule("SimplifiedLayerNormalization", typed=True)
def _simplified_layer_normalization(
    n: Node, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return _root_mean_square(n, x, scale, axis, epsilon)


def _with_sum(n: Node, result: Value, total: Value) -> list[Value]:
    """The sum is the fourth output. The two before it are for training."""
    if n.wants(1) or n.wants(2):
        raise Unsupported("that gives its statistics")
    return [result, total, total, total]


@rule("com.microsoft.SkipLayerNormalization", typed=True)
def _skip_layer_normalization(
    n: Node, x: Value, skip: Value, scale: Value, offset: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _like(x, n.let("sum", _total(x, skip, bias)))
    return _with_sum(n, _like(x, standardized(n, total, [-1], scale, offset, float(epsilon))[0]), total)


@rule("com.microsoft.SkipSimplifiedLayerNormalization", typed=True)
def _skip_simplified_layer_normalization(
    n: Node, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _like(x, n.let("sum", _total(x, skip, bias)))
    return _with_sum(n, _root_mean_square(n, total, scale, -1, epsilon), total)
