"""Quantised tensors, and products of them. These compute in integers, exactly as ONNX defines them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.graphio.importers.onnx.ops.networks import is_vector, product
from tfl.graphio.importers.onnx.ops.windows import Window, check_groups, filter_sizes
from tfl.graphio.importers.onnx.protos import dtype_name
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Value,
    as_type,
    call,
    per_channel,
)


def _is_single(x: Value) -> bool:
    return x.shape in ((), (1,))


def _spread(parameter: Value, dtype: str, x: Value, axis: int, block_size: int = 0) -> str:
    """A scale or zero point, ready to broadcast: one for the tensor, or for each slice or block along `axis`."""
    text = as_type(parameter, dtype)
    if block_size:
        return f"gather({text}, range({x.size(axis)}) // {block_size}, axis={axis})"
    if _is_single(parameter):
        return call("reshape", text, []) if parameter.shape else text
    return per_channel(text, x.rank - 1 - axis % x.rank) if is_vector(parameter) else text


def _saturated(text: str, zero: str | None, dtype: str) -> str:
    limits = np.iinfo(dtype)
    return f"cast(clip_by_value(round({text}){f' + {zero}' if zero else ''}, {limits.min}, {limits.max}), {dtype})"


@rule("QuantizeLinear")
def _quantize_linear(
    n: Node, x: Value, scale: Value, zero: Value | None = None, *,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> str:  # fmt: skip
    dtype = zero.dtype if zero else dtype_name(output_dtype) if output_dtype else "uint8"
    real = dtype_name(precision) if precision else scale.dtype if scale.is_float else "float64"
    ratio = f"{as_type(x, real)} / {_spread(scale, real, x, axis, block_size)}"
    ratio, real = (f"cast({ratio}, float32)", "float32") if real.endswith("float16") else (ratio, real)
    return _saturated(ratio, _spread(zero, real, x, axis, block_size) if zero else None, dtype)


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> str:
    wide = as_type(x, "int32")
    return f"({wide} - {_spread(zero, 'int32', x, axis, block_size)})" if zero else wide


@rule("DequantizeLinear")
def _dequantize_linear(
    n: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> str:
    text = f"cast({_centred(x, zero, axis, block_size)}, float32) * {_spread(scale, 'float32', x, axis, block_size)}"
    dtype = dtype_name(output_dtype) if output_dtype else scale.dtype
    return text if dtype == "float32" else call("cast", text, dtype)


@rule("DynamicQuantizeLinear")
def _dynamic_quantize_linear(n: Node, x: Value) -> list[str]:
    low = n.let("low", f"minimum(reduce_min({x}), 0)")
    span = n.let("span", f"maximum(reduce_max({x}), 0) - {low}")
    scale = n.let("scale", f"where({span} == 0, 1, {span} / 255)")
    zero = n.let("zero", _saturated(f"-{low} / {scale}", None, "uint8"))
    return [_saturated(f"{x} / {scale}", f"cast({zero}, float32)", "uint8"), scale, zero]


@rule("MatMulInteger")
def _mat_mul_integer(n: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> str:
    return product(_centred(a, a_zero, -2), _centred(b, b_zero, -1), is_vector(a), is_vector(b))


def _rescaled(total: str, scales: Sequence[str], scale: Value, zero: Value) -> str:
    factor = f"{' * '.join(scales)} / {as_type(scale, 'float32')}"
    return _saturated(f"cast({total}, float32) * ({factor})", as_type(zero, "float32"), zero.dtype)


@rule("QLinearMatMul")
def _qlinear_mat_mul(
    n: Node, a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> str:
    scales = [_spread(a_scale, "float32", a, -2), _spread(b_scale, "float32", b, -1)]
    return _rescaled(_mat_mul_integer(n, a, b, a_zero, b_zero), scales, scale, zero)


@rule("ConvInteger")
def _conv_integer(
    n: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, group: int, auto_pad: str,
    kernel_shape: Any = None, strides: Any = None, dilations: Any = None, pads: Any = None,
) -> str:  # fmt: skip
    check_groups(x, w, group)
    window = Window(x, filter_sizes(w, kernel_shape), strides, dilations, pads, auto_pad)
    return window.apply(f"conv{window.rank}d", _centred(x, x_zero, 1), window.filters(_centred(w, w_zero, 0)))


@rule("QLinearConv")
def _qlinear_conv(
    n: Node, x: Value, x_scale: Value, x_zero: Value, w: Value, w_scale: Value, w_zero: Value,
    scale: Value, zero: Value, bias: Value | None = None, *, group: int, auto_pad: str,
    kernel_shape: Any = None, strides: Any = None, dilations: Any = None, pads: Any = None,
) -> str:  # fmt: skip
    total = _conv_integer(
        n, x, w, x_zero, w_zero,
        group=group, auto_pad=auto_pad, kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads,
    )  # fmt: skip
    total += f" + {per_channel(bias, w.rank - 2)}" if bias else ""
    return _rescaled(total, [x_scale.text, per_channel(w_scale, w.rank - 2)], scale, zero)
