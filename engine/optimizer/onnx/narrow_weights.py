"""`optimize --quantize` for ONNX: stores each large weight in fewer bits, behind the few nodes that widen it again.

Those are plain ops of any opset, which a runtime computes once as it loads the model.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx import TensorProto

from tfl.engine.optimizer.onnx.byte_products import (
    FIRST_OPSET,
    ByteProducts,
    column_scales,
    fits_column_scales,
    is_plain_product,
)
from tfl.engine.optimizer.onnx.model import Model, Node
from tfl.engine.program.dtypes import Array, dtype_called
from tfl.engine.program.storage_formats import (
    FORMATS,
    GROUP,
    MOST_SPOILED,
    as_half,
    is_discrete,
    quantized,
    spoiled_share,
)
from tfl.engine.program.weight_uses import LEAST_QUANTIZED
from tfl.graphio.diagnostics import TflError

# The inputs that hold weights.
_WEIGHTS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Gather": (0,),
}
_FIRST_WITH_BFLOAT16 = 13
_FIRST_WITH_SLICE_INPUTS = 10


def quantize(m: Model, format: str, in_bytes: bool = False) -> int:
    """Gives how many weights it has narrowed. With `in_bytes`, their products round the activations too."""
    if format == "bfloat16" and m.opset < _FIRST_WITH_BFLOAT16:
        message = f"bfloat16 needs opset {_FIRST_WITH_BFLOAT16}, and the model has {m.opset}"
        raise TflError(message, help="use --quantize float16", code="quantize")
    if in_bytes and m.opset < FIRST_OPSET:
        message = f"the precision int8 needs opset {FIRST_OPSET}, and the model has {m.opset}"
        raise TflError(message, help="use --quantize without --precision", code="quantize")
    widening: list[Node] = []
    count, products = 0, ByteProducts(m)
    for name, tensor in list(m.constants.items()):
        users = [user for user in m.users[name] if isinstance(user, Node)]
        uses = [user for user in users if any(user.input(i) == name for i in _WEIGHTS.get(user.op, ()))]
        weight = m.constant(name) if uses and tensor.data_type == TensorProto.FLOAT else None
        if weight is not None and weight.size >= LEAST_QUANTIZED and weight.ndim > 1 and not m.is_output(name):
            # A table that is both a model's first layer and its last loses far more than the others.
            is_tied = len({user.op == "Gather" for user in uses}) > 1
            own = "int8" if is_tied and format == "int4" else format
            # Weights share a scale with those that are summed with them.
            is_turned = weight.ndim == 2 and _sums_its_rows(uses[0], name)
            turned = weight.T if is_turned else weight
            if is_discrete(weight, own) or spoiled_share(turned.reshape(1, -1), own) > MOST_SPOILED:
                continue
            is_alike = all(is_plain_product(user, name) and _sums_its_rows(user, name) == is_turned for user in users)
            if in_bytes and weight.ndim == 2 and is_alike and fits_column_scales(turned.T):
                widening += _for_byte_products(products, name, turned, is_turned, own)
            else:
                widening += _stored(m, name, turned, is_turned, own)
            del m.constants[name]
            count += 1
    m.top.nodes[:0] = widening
    return count


def _sums_its_rows(user: Node, name: str) -> bool:
    return user.input(1) == name and user.op in ("MatMul", "Gemm") and not user.get("transB")


def _for_byte_products(products: ByteProducts, name: str, turned: Array, is_turned: bool, format: str) -> list[Node]:
    """Rewrites the weight's users, and gives the nodes that they need first."""
    m, scales, nodes = products.m, column_scales(turned.T), list[Node]()
    users = [user for user in m.users[name] if isinstance(user, Node)]
    if format == "int8":
        codes = m.add_constant(f"{name}/codes", np.rint(turned.T / scales), np.int8)
    else:
        nodes = _stored(m, name, turned, is_turned, format) + products.codes_of(name, not is_turned, scales)
        codes = nodes[-1].output
    for user in users:
        products.replace(user, codes, scales)
    return nodes


def _stored(m: Model, name: str, turned: Array, is_turned: bool, format: str) -> list[Node]:
    """The nodes that give `name` from its narrow form. `turned` is the weight, transposed if it `is_turned`."""
    weight = turned.T if is_turned else turned
    nodes: list[Node] = []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(m.add_node(m.top, op, inputs, m.fresh(f"{name}/{op}"), **attributes))
        return nodes[-1].output

    def widened(stem: str, array: Array) -> str:
        return node("Cast", m.add_constant(f"{name}/{stem}", array, array.dtype), to=TensorProto.FLOAT)

    constant = functools.partial(m.add_constant, f"{name}/constant")
    if not FORMATS[format].is_scaled:
        widened(format, as_half(weight, format))
    else:
        codes, scales = (part[0] for part in quantized(turned.reshape(1, -1), format))
        if FORMATS[format].bits == 4:  # A byte holds a weight of each half of its group, counted from -8.
            low, high = np.split((codes + 8).astype(np.uint8), 2, 1)
            both, sixteen = widened("codes", high * 16 + low), constant(16, np.float32)
            upper = node("Floor", node("Div", both, sixteen))
            halves = node("Concat", node("Sub", both, node("Mul", upper, sixteen)), upper, axis=1)
            values = node("Sub", halves, constant(8, np.float32))
        else:
            values = widened("codes", codes)
        is_exact = m.opset >= _FIRST_WITH_BFLOAT16  # The scales are numbers of that type.
        values = node(
            "Mul",
            values,
            widened("scales", scales.astype(dtype_called("bfloat16"))) if is_exact else constant(scales, np.float32),
        )
        if weight.size % GROUP:
            flat = node("Reshape", values, constant([-1]))
            if m.opset >= _FIRST_WITH_SLICE_INPUTS:
                values = node("Slice", flat, constant([0]), constant([weight.size]))
            else:
                values = node("Slice", flat, starts=[0], ends=[weight.size])
        values = node("Reshape", values, constant(turned.shape))
        if is_turned:
            node("Transpose", values, perm=[1, 0])
    del m.producers[nodes[-1].output]
    nodes[-1].outputs[0], m.producers[name] = name, nodes[-1]
    return nodes
