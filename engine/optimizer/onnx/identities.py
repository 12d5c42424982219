"""Nodes that give back their input, and pairs of elementwise ops that one can stand for."""

from __future__ import annotations

import numpy as np
from onnx import helper, numpy_helper

from tfl.engine.optimizer.onnx.model import Model, Node
from tfl.engine.optimizer.onnx.rules import Rules

IDENTITIES, FAST_MATH = Rules(), Rules()
_COPIES = ("Expand", "Tile", "Slice", "Gather", "Split", "Reshape", "Squeeze", "Unsqueeze", "Transpose")
_INITIAL_STATES = (5, 6)  # Among the inputs of a recurrent op.
_UNITS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}


def keeps_shape(m: Model, node: Node, index: int = 0) -> bool:
    return (shape := m.shape(node.output)) is not None and shape == m.shape(node.inputs[index])


@IDENTITIES.on("Identity")
def _identity(m: Model, node: Node) -> None:
    m.replace(node, node.inputs[0])


@IDENTITIES.on("Concat", "Sum", "Max", "Min", "Mean", "Split")
def _of_one(m: Model, node: Node) -> None:
    if len(node.outputs if node.op == "Split" else node.inputs) == 1:
        m.replace(node, node.inputs[0])


@IDENTITIES.on("Dropout")
def _dropout(m: Model, node: Node) -> None:
    training = m.constant(node.input(2)) if node.input(2) else np.array(False)
    if training is not None and not training.any() and not any(m.users[name] for name in node.outputs[1:]):
        m.replace(node, node.inputs[0])


@IDENTITIES.on("Reshape", "Flatten", "Squeeze", "Expand", "Tile")
def _same_shape(m: Model, node: Node) -> None:
    if keeps_shape(m, node):
        m.replace(node, node.inputs[0])


@IDENTITIES.on("Slice")
def _whole_slice(m: Model, node: Node) -> None:
    starts, ends, steps = (m.numbers(node, i, name) for i, name in ((1, "starts"), (2, "ends"), (4, "steps")))
    is_open_ended = starts is not None and ends is not None and not any(starts) and min(ends, default=0) >= 2**62
    if steps is not None and set(steps) <= {1} and (is_open_ended or keeps_shape(m, node)):
        m.replace(node, node.inputs[0])


@IDENTITIES.on("Pad")
def _no_padding(m: Model, node: Node) -> None:
    if (pads := m.numbers(node, 1, "pads")) is not None and not any(pads):
        m.replace(node, node.inputs[0])


@IDENTITIES.on(*_UNITS)
def _unit(m: Model, node: Node) -> None:
    for side in (1,) if node.op in ("Sub", "Div", "Pow") else (1, 0):
        unit = m.constant(node.inputs[side])
        if unit is not None and (unit == _UNITS[node.op]).all() and (not unit.ndim or keeps_shape(m, node, 1 - side)):
            m.replace(node, node.inputs[1 - side])
            return


@IDENTITIES.on("Where")
def _where(m: Model, node: Node) -> None:
    if negation := m.source(node, 0, "Not"):
        m.rewire(node, [negation.inputs[0], node.inputs[2], node.inputs[1]])
    elif (condition := m.constant(node.inputs[0])) is not None and condition.all() == condition.any():
        side = 1 if condition.all() else 2
        if keeps_shape(m, node, side):
            m.replace(node, node.inputs[side])


@IDENTITIES.on("Relu", "Abs", "Ceil", "Floor", "Round", "Sign")
def _twice(m: Model, node: Node) -> None:
    if m.source(node, 0, node.op):
        m.replace(node, node.inputs[0])


@IDENTITIES.on("Not", "Neg")
def _undone(m: Model, node: Node) -> None:
    if first := m.source(node, 0, node.op):
        m.replace(node, first.inputs[0])


@FAST_MATH.on("Log")
def _log_softmax(m: Model, node: Node) -> None:
    """It is finite where the softmax underflows to 0."""
    if softmax := m.source(node, 0, "Softmax", alone=True):
        m.become(node, "LogSoftmax", softmax.inputs, axis=softmax.get("axis"))


@IDENTITIES.on("CastLike")
def _cast_like(m: Model, node: Node) -> None:
    if (dtype := m.dtype(node.inputs[1])) is not None and dtype.kind in "fiub":
        m.become(node, "Cast", node.inputs[:1], to=helper.np_dtype_to_tensor_dtype(dtype))


@IDENTITIES.on("Cast")
def _cast(m: Model, node: Node) -> None:
    given = m.dtype(node.inputs[0])
    if given is None or given.kind not in "fiub":
        return
    if node.get("to") == helper.np_dtype_to_tensor_dtype(given):
        m.replace(node, node.inputs[0])
    elif (first := m.source(node, 0, "Cast")) and (original := m.dtype(first.inputs[0])) is not None:
        is_exact = original.kind == "b" or (original.kind == given.kind and original.itemsize <= given.itemsize)
        if is_exact and (result := m.dtype(node.output)) is not None and result.kind in "fiub":
            m.rewire(node, first.inputs)


def _is_zeros(m: Model, name: str) -> bool:
    while (node := m.producers.get(name)) and node.op in _COPIES:
        name = node.inputs[0]
    if node and node.op == "ConstantOfShape":
        return node.get("value") is None or not numpy_helper.to_array(node.get("value")).any()
    return (value := m.constant(name)) is not None and not value.any()


@IDENTITIES.on("RNN", "GRU", "LSTM")
def _zero_state(m: Model, node: Node) -> None:
    """Exporters spell out the default, at the size of the batch."""
    inputs = [
        "" if i in _INITIAL_STATES and name and _is_zeros(m, name) else name for i, name in enumerate(node.inputs)
    ]
    if inputs != node.inputs:
        m.rewire(node, inputs)
