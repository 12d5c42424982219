"""The passes over matrix products and convolutions. Both assume that values are finite."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from tfl.engine.graph.nodes import Node, Ref, Value
from tfl.engine.optimizer.rewriter import Rewriter, tensor_of
from tfl.engine.program.chains import LONGEST_CHAIN, cheaper_product
from tfl.engine.program.channel_scales import swallows
from tfl.engine.program.dims import is_symbolic, resolve
from tfl.engine.program.dtypes import Array, dtype_name

_WEIGHTS = {"matmul": "b", "conv1d": "filters", "conv2d": "filters", "conv3d": "filters", "depthwise_conv2d": "filter"}
_STATISTICS = {"mean": 0, "variance": 1, "offset": 0, "scale": 1, "variance_epsilon": 0}


def _per_channel(r: Rewriter, value: Value, channels: int) -> Array | None:
    array = r.constant(value)
    if array is None and (filled := r.producer(value, "zeros", "ones")) and not filled.inputs:
        array = np.full(filled.result.shape, float(filled.op.name == "ones"))
    return None if array is None or array.shape not in ((), (1,), (channels,)) else array.astype(np.float64)


def fold_batch_norm(r: Rewriter) -> None:
    """Moves a normalisation with constant statistics into the weights and bias of the layer before it."""
    for node in r.sweep():
        if (
            node.op.name != "batch_normalization"
            or not r.may_change(node)
            or not (result := tensor_of(Ref(node)))
            or not result.rank
        ):
            continue
        channels, biased = result.shape[-1], r.producer(node.args["x"], "add", "bias_add", alone=True)
        operands = list(biased.args.values()) if biased else [node.args["x"], 0]
        source, bias = operands if r.producer(operands[0], *_WEIGHTS) else operands[::-1]
        layer = r.producer(source, *_WEIGHTS, alone=True)
        given = [bias, *(usual if node.args[key] is None else node.args[key] for key, usual in _STATISTICS.items())]
        values = [array for value in given if (array := _per_channel(r, value, channels)) is not None]
        weights = r.constant(layer.args[_WEIGHTS[layer.op.name]]) if layer else None
        if (
            not layer
            or weights is None
            or len(values) < len(given)
            or layer.result.shape != result.shape
            or _is_rearranged(layer)
        ):
            continue
        bias, mean, variance, offset, scale, epsilon = values
        with np.errstate(all="ignore"):
            factor = np.broadcast_to(scale / np.sqrt(variance + epsilon), (channels,))
            weights = weights * factor.reshape(weights.shape[-2:] if layer.op.name == "depthwise_conv2d" else -1)
            shift = (bias - mean) * factor
            folded = [array.astype(result.dtype) for array in (weights, shift + offset)]
        if not swallows(shift, offset) and all(np.isfinite(array).all() for array in folded):
            new_weights, new_bias = (
                r.make(node, "constant", value=array, dtype=dtype_name(result.dtype)) for array in folded
            )
            r.become(
                node,
                "add",
                x=r.make(node, layer.op.name, **{**layer.args, _WEIGHTS[layer.op.name]: new_weights}),
                y=new_bias,
            )


def _is_rearranged(layer: Node) -> bool:
    """Whether the channels are not the last axis of both the weights and the result."""
    return any(layer.args.get(key) for key in ("transpose_b", "adjoint_b")) or str(
        layer.args.get("data_format")
    ).upper().startswith("NC")


def order_matmuls(r: Rewriter, sizes: Mapping[str, int]) -> None:
    """A named dimension is costed at `sizes`."""

    def shape_of(value: Value) -> tuple[int, ...]:
        """Empty unless it is a matrix of known size."""
        tensor = tensor_of(value)
        shape = resolve(tensor.shape, sizes) if tensor and tensor.rank == 2 and not tensor.weak else ()
        return () if any(map(is_symbolic, shape)) else shape

    def is_plain(node: Node) -> bool:
        return node.op.name == "matmul" and len(node.args) == 2 and all(map(shape_of, node.args.values()))

    def chain(node: Node, room: int) -> tuple[list[Value], int]:
        """The factors of a product, at most about `room` of them, and what it costs as it is written."""
        factors: list[Value] = []
        cost = math.prod(shape_of(node.args["a"])) * shape_of(node.args["b"])[1]
        for operand in (node.args["a"], node.args["b"]):
            inner, left = r.producer(operand, "matmul", alone=True), room - len(factors)
            more, extra = chain(inner, left - 1) if inner and is_plain(inner) and left > 2 else ([operand], 0)
            factors, cost = factors + more, cost + extra
        return factors, cost

    def multiply(beside: Node, a: Value, b: Value) -> Value:
        return r.make(beside, "matmul", a=a, b=b)

    inner_products = {ref.node for node in r.nodes if is_plain(node) for ref in node.inputs}
    for node in r.sweep():
        if is_plain(node) and r.may_change(node) and (node not in inner_products or r.uses[node] > 1):
            factors, cost = chain(node, LONGEST_CHAIN)
            lengths = [*(shape_of(factor)[0] for factor in factors), shape_of(factors[-1])[1]]
            if product := cheaper_product(factors, lengths, cost, partial(multiply, node)):
                r.become(node, "matmul", **product.node.args)
