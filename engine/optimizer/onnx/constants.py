"""Computes what constants and fixed shapes decide, and takes the branch that they choose."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto, numpy_helper

from tfl.engine.optimizer.onnx.model import Model, Node
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import Array

# A result may be so much larger than what it is made from. Masks and grids of anchors are, and a runtime would
# otherwise compute them at every start.
_MOST_GROWTH_BYTES = 2**24
_LEAST_WEIGHT = 4096  # Elements. A constant this large that is stored narrow was meant to be.
_LISTED = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def fold(m: Model) -> None:
    for node in m.nodes():
        if node.op == "Constant":
            _lift_constant(m, node)
        elif node.op == "If":
            _choose_branch(m, node)
        elif not _is_kept(m, node) and not node.bodies:
            values = [_value(m, node, name) if m.users[name] else None for name in node.outputs]
            used = {name: value for name, value in zip(node.outputs, values, strict=True) if m.users[name]}
            if used and all(value is not None for value in used.values()):
                _become_constants(m, node, {name: _tensor(value) for name, value in used.items() if value is not None})


def _is_kept(m: Model, node: Node) -> bool:
    """Runtimes fuse a DequantizeLinear with its users, into products of integers."""
    return node.op == "DequantizeLinear" or node.op in m.random_ops


def _tensor(value: Array) -> TensorProto:
    return numpy_helper.from_array(value.astype(object) if value.dtype.kind == "T" else value)


def _become_constants(m: Model, node: Node, tensors: dict[str, TensorProto]) -> None:
    """A subgraph's output must come from a node."""
    if node.body is m.top or not any(map(m.is_output, tensors)):
        m.remove(node)
        m.constants |= tensors


def _lift_constant(m: Model, node: Node) -> None:
    for key in (attribute.name for attribute in node.proto.attribute[:1]):
        if key == "value" or key in _LISTED:
            tensor = node.get(key) if key == "value" else _tensor(np.array(node.get(key), _LISTED[key]))
            _become_constants(m, node, {node.output: tensor})


def _value(m: Model, node: Node, name: str) -> Array | None:
    shape, dtype, inputs = m.shape(name), m.dtype(name), list(filter(None, node.inputs))
    if shape is None or dtype is None or any(map(is_symbolic, shape)):
        return None
    makers = [m.producers.get(given) for given in inputs]
    is_of_constants = bool(inputs) and all(given in m.constants for given in inputs)
    if not is_of_constants and (math.prod(shape) >= _LEAST_WEIGHT or any(x and _is_kept(m, x) for x in makers)):
        return None
    sources = [value for given in inputs if (value := m.constant(given)) is not None]
    growth = math.prod(shape) * dtype.itemsize - sum(value.nbytes for value in sources)
    is_stored_narrow = node.op == "Cast" and dtype.kind == "f" and growth > 0 and math.prod(shape) >= _LEAST_WEIGHT
    if growth > _MOST_GROWTH_BYTES or (is_stored_narrow and sources[0].dtype.kind != "b"):
        return None
    if not is_of_constants:  # Arithmetic on shapes.
        value = m.facts.value(name)
        return None if value is None or value.dtype == object else value
    # An index out of range, or a division by zero, must fail as it did.
    has_checks = node.op.startswith(("Gather", "Scatter")) or (node.op in ("Div", "Mod") and dtype.kind in "iu")
    value = None if has_checks and not _is_plainly_sound(m, node) else m.facts.value(name)
    return m.facts.computed(name) if value is None else value if value.dtype != object else None


def _is_plainly_sound(m: Model, node: Node) -> bool:
    data, second = (m.constant(name) for name in node.inputs[:2])
    assert data is not None and second is not None
    if node.op in ("Div", "Mod"):
        return bool(second.all())
    length = data.shape[node.get("axis", 0)] if node.op == "Gather" else 0
    return bool(((second >= -length) & (second < length)).all())


def _choose_branch(m: Model, node: Node) -> None:
    if (condition := m.constant(node.inputs[0])) is None:
        return
    body = node.bodies.pop("then_branch" if condition.all() else "else_branch")
    m.remove(node)
    for inner in body.nodes:
        inner.body = node.body
    for name in body.outputs:
        m.users[name].remove(body)
    copies = [
        m.add_node(node.body, "Identity", [own], name)
        for own, name in zip(body.outputs, node.outputs, strict=True)
        if name
    ]
    at = node.body.nodes.index(node)
    node.body.nodes[at:at] = body.nodes + copies
    m.has_new_nodes = True
