"""`optimize --precision int8` for ONNX: a product with a weight becomes a `MatMulInteger`, which runtimes run quicker.

Each row of the activations is rounded to bytes by a scale of its own, so no example changes another's answer. Each
column of the weight has one too. All the ops are ONNX's own.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx import TensorProto

from tfl.engine.optimizer.onnx.model import Body, Model, Node
from tfl.engine.program.dtypes import Array
from tfl.engine.program.storage_formats import GROUP, MOST_SPOILED

FIRST_OPSET = 11  # It has `Round`.
_FIRST_WITH_AXES_INPUTS = 18
# Without VNNI, x86 adds pairs of products in 16 bits, which larger weights could overflow in silence.
_WEIGHT_REACH = 64
_REACH, _ZERO = 127, 128  # Of the activations, which are unsigned.


def is_plain_product(node: Node, weight: str) -> bool:
    is_plain = node.op == "Gemm" and (node.get("alpha", 1), node.get("beta", 1), node.get("transA", 0)) == (1, 1, 0)
    return (is_plain or node.op == "MatMul") and node.input(1) == weight and node.inputs.count(weight) == 1


def column_scales(matrix: Array) -> Array:
    largest = np.abs(matrix).max(axis=0)
    return np.asarray(np.maximum(largest / _WEIGHT_REACH, np.finfo(np.float32).tiny), np.float32)


def fits_column_scales(matrix: Array) -> bool:
    """It does not if a column has stretches of weights so much smaller than its largest that most would become 0."""
    is_lost = (matrix != 0) & (np.abs(matrix) < column_scales(matrix) / 2)
    lost = np.add.reduceat(is_lost, np.arange(0, len(matrix), GROUP), dtype=np.int32)
    return bool(np.mean(lost > GROUP // 2) <= MOST_SPOILED)


class ByteProducts:
    def __init__(self, m: Model) -> None:
        self.m = m
        self._rounded: dict[tuple[str, Body], tuple[str, str]] = {}

    def codes_of(self, weight: str, is_turned: bool, scales: Array) -> list[Node]:
        """For a weight that is stored in another form. A runtime computes these nodes once, as it loads the model."""
        nodes: list[Node] = []
        node = functools.partial(self._node, nodes, self.m.top, weight)
        steps = node("Div", node("Transpose", weight, perm=[1, 0]) if is_turned else weight, self._constant(scales))
        limits = self._constant(-_WEIGHT_REACH), self._constant(_WEIGHT_REACH)
        node("Cast", node("Clip", node("Round", steps), *limits), to=TensorProto.INT8)
        return nodes

    def replace(self, product: Node, codes: str, scales: Array) -> None:
        nodes: list[Node] = []
        node = functools.partial(self._node, nodes, product.body, product.output)
        rows, largest = self._rounded_rows(product.inputs[0], product.body)
        sums = node("Cast", node("MatMulInteger", rows, codes, self._zero), to=TensorProto.FLOAT)
        factors = [node("Mul", sums, self._constant(scales / _REACH)), largest]
        if bias := product.input(2):
            self.m.become(product, "Add", [node("Mul", *factors), bias])
        else:
            self.m.become(product, "Mul", factors)
        place = product.body.nodes.index(product)
        product.body.nodes[place:place] = nodes

    def _rounded_rows(self, x: str, body: Body) -> tuple[str, str]:
        """The bytes, and the size of each row's largest element. Products of the same activations share them."""
        if (x, body) in self._rounded:
            return self._rounded[x, body]
        nodes: list[Node] = []
        node = functools.partial(self._node, nodes, body, x)

        def along_rows(op: str, operand: str) -> str:
            if self.m.opset < _FIRST_WITH_AXES_INPUTS:
                return node(op, operand, axes=[-1])
            return node(op, operand, self._constant([-1], np.int64))

        # A maximum may pass over NaN, which a mean does not. The last term keeps a row of zeros from giving 0 / 0.
        not_finite = node("Mul", along_rows("ReduceMean", x), self._constant(0))
        largest = node("Sum", along_rows("ReduceMax", node("Abs", x)), not_finite, self._constant(1e-30))
        rows = node("QuantizeLinear", node("Div", x, largest), self._constant(1 / _REACH), self._zero)
        self._rounded[x, body], maker = (rows, largest), self.m.producers.get(x)
        place = body.nodes.index(maker) + 1 if maker and maker in body.nodes else 0
        body.nodes[place:place] = nodes
        return self._rounded[x, body]

    @functools.cached_property
    def _zero(self) -> str:
        return self._constant(_ZERO, np.uint8)

    def _constant(self, value: Any, dtype: Any = np.float32) -> str:
        return self.m.add_constant("rounding/constant", value, dtype)

    def _node(self, nodes: list[Node], body: Body, stem: str, op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(self.m.add_node(body, op, inputs, self.m.fresh(f"{stem}/{op}"), **attributes))
        return nodes[-1].output
