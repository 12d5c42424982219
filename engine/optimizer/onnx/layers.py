"""Folds batch norms, scales, biases, padding and transposes into the convolution, pool or product beside them."""

from __future__ import annotations

import numpy as np

from tfl.engine.optimizer.onnx.model import Model, Node
from tfl.engine.optimizer.onnx.rules import Rules
from tfl.engine.program.dtypes import Array

LAYERS = Rules()
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm")
_FIRST_WITH_OPTIONAL_BIAS = 11  # Of Gemm.


def _output_axis(layer: Node) -> int:
    """The axis of its weights that counts its output channels."""
    return int(layer.op == "ConvTranspose" or (layer.op == "Gemm" and not layer.get("transB", 0)))


def _fold_affine(m: Model, layer: Node, user: Node, scale: Array | None, shift: Array) -> None:
    """Makes the layer give `scale` times its channels, plus `shift`."""
    weights, axis = m.constant(layer.inputs[1]), _output_axis(layer)
    bias = m.constant(layer.inputs[2]) if layer.input(2) else np.zeros(1)
    if weights is None or bias is None or weights.dtype.kind != "f" or layer.get("beta", 1) != 1:
        return
    groups = layer.get("group", 1) if layer.op == "ConvTranspose" else 1
    count, inputs = weights.shape[axis] * groups, [*layer.inputs[:2]]
    if bias.size not in (1, count) or bias.shape[:-1] not in ((), (1,)) or shift.size not in (1, count):
        return
    with np.errstate(all="ignore"):
        bias = np.broadcast_to(bias.ravel() * (1.0 if scale is None else scale) + shift, count).astype(weights.dtype)
        if scale is not None:
            factors = np.broadcast_to(scale, count).reshape(groups, *[1] * axis, -1, *[1] * (weights.ndim - 1 - axis))
            weights = (
                (weights.reshape(groups, -1, *weights.shape[1:]) * factors).reshape(weights.shape).astype(weights.dtype)
            )
    if np.isfinite(bias).all() and np.isfinite(weights).all():
        if scale is not None:
            inputs[1] = m.add_constant(inputs[1], weights, weights.dtype)
        m.rewire(layer, [*inputs, m.add_constant(layer.input(2) or f"{user.output}/bias", bias, bias.dtype)])
        m.absorb(layer, user)


@LAYERS.on("BatchNormalization")
def _batch_norm(m: Model, node: Node) -> None:
    layer = m.source(node, 0, *_WEIGHTED, alone=True)
    given = [value.astype(np.float64) for name in node.inputs[1:] if (value := m.constant(name)) is not None]
    if layer and len(given) == 4 and not any(node.outputs[1:]) and not node.get("training_mode") and given[0].ndim == 1:
        scale, offset, mean, variance = given
        with np.errstate(all="ignore"):
            scale = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
        _fold_affine(m, layer, node, scale, offset - mean * scale)


@LAYERS.on("Add", "Sub", "Mul", "Div")
def _per_channel(m: Model, node: Node) -> None:
    for side in (0, 1) if node.op in ("Add", "Mul") else (0,):
        layer, given = m.source(node, side, *_WEIGHTED, alone=True), m.constant(node.inputs[1 - side])
        if not layer or given is None or (weights := m.constant(layer.inputs[1])) is None or given.ndim > weights.ndim:
            continue
        shape, values = (1,) * (weights.ndim - given.ndim) + given.shape, given.ravel().astype(np.float64)
        if shape[1] == given.size and (shape[1] == 1 or (m.shape(layer.output) or (0, 0))[1] == shape[1]):
            if node.op in ("Add", "Sub"):
                _fold_affine(m, layer, node, None, values if node.op == "Add" else -values)
            elif values.all() and len(m.users[layer.inputs[1]]) == 1:  # Shared weights would be stored twice.
                _fold_affine(m, layer, node, values if node.op == "Mul" else 1 / values, np.zeros(1))
            return


def _is_matrix(m: Model, name: str) -> bool:
    return len(m.shape(name) or ()) == 2 and m.dtype(name) in (np.float32, np.float64, np.float16)


@LAYERS.on("Add")
def _gemm(m: Model, node: Node) -> None:
    for side in (0, 1):
        product, bias = m.source(node, side, "MatMul", alone=True), m.shape(node.inputs[1 - side])
        if product and bias is not None and all(_is_matrix(m, name) for name in product.inputs):
            columns = (m.shape(product.output) or ())[-1:]
            if bias in ((), (1,), columns, (1, *columns)) and not _is_quantized(m, product):
                m.become(node, "Gemm", [*product.inputs, node.inputs[1 - side]])
                return


def _is_quantized(m: Model, node: Node) -> bool:
    """A runtime looks for such a product just as it is."""
    return any(m.source(node, i, "DequantizeLinear") for i in (0, 1))


@LAYERS.on("Gemm", "MatMul")
def _transposed_operand(m: Model, node: Node) -> None:
    is_possible = m.opset >= _FIRST_WITH_OPTIONAL_BIAS and all(_is_matrix(m, name) for name in node.inputs[:2])
    for side, key in enumerate(("transA", "transB")) if node.op == "Gemm" or is_possible else ():
        if (first := m.source(node, side, "Transpose")) and first.get("perm", [1, 0]) == [1, 0]:
            node.proto.op_type = "Gemm"
            node.set(**{key: 1 - node.get(key, 0)})
            m.rewire(node, [first.inputs[0] if i == side else name for i, name in enumerate(node.inputs)])


@LAYERS.on("Conv", "AveragePool", "MaxPool")
def _padding(m: Model, node: Node) -> None:
    pad = m.source(node, 0, "Pad")
    if not pad or pad.get("mode", b"constant") != b"constant" or pad.input(3) or any(node.outputs[1:]):
        return
    amounts, fill = (
        m.numbers(pad, 1, "pads"),
        m.constant(pad.inputs[2]) if pad.input(2) else np.array(pad.get("value", 0)),
    )
    if (
        not amounts
        or fill is None
        or node.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
        or node.get("ceil_mode")
    ):
        return
    ends = np.reshape(amounts, (2, -1))
    if ends.min() < 0 or ends[:, :2].any():
        return
    own = node.get("pads", [0] * ends[:, 2:].size)
    total = (ends[:, 2:].ravel() + own).tolist()
    if node.op == "MaxPool":  # Its own padding never wins, and neither does 0 after a Relu.
        is_same = bool((fill == -np.inf).all() or (not fill.any() and m.source(pad, 0, "Relu")))
    else:
        is_same = not fill.any() and (node.op == "Conv" or node.get("count_include_pad") or not any(own))
    fits = node.op == "Conv" or (
        all(np.less(total, node.get("kernel_shape") * 2)) and set(node.get("dilations", ())) <= {1}
    )
    if is_same and fits:
        node.set(pads=total, auto_pad=None, **({"count_include_pad": 1} if node.op == "AveragePool" else {}))
        m.rewire(node, [pad.inputs[0], *node.inputs[1:]])
