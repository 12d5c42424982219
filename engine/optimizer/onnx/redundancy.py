"""Removes what nothing needs, and merges what is computed or stored twice."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from tfl.engine.optimizer.onnx.model import Body, Model, Node
from tfl.graphio.importers.onnx.ops import RULES

_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Xor", "Equal")
_MOST_SIZES = 64  # In a list that is compared by its symbolic value.


def prune(m: Model) -> None:
    for node in reversed(list(m.nodes())):
        if not node.is_gone and not any(m.users[name] for name in node.outputs):
            m.remove(node)


def merge_common(m: Model) -> None:
    _merge_constants(m)
    _merge_nodes(m, m.top)


def _digest(m: Model, name: str) -> bytes:
    array = m.constant(name)
    assert array is not None
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).digest()


def _merge_constants(m: Model) -> None:
    """Only the bytes of those that are alike in all else are compared, and a large one's first few before those."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in m.constants.items():
        if any(isinstance(user, Node) for user in m.users[name]) and (array := m.constant(name)) is not None:
            start = b"" if array.dtype == object else array.ravel()[:_MOST_SIZES].tobytes()
            groups.setdefault((tensor.data_type, array.shape, start), []).append(name)
    for names in (names for names in groups.values() if len(names) > 1):
        first: dict[bytes, str] = {}
        for name in names:
            if (other := first.setdefault(_digest(m, name), name)) != name:
                m.forward(name, other)
                m.changes += 1


def _keys(m: Model, node: Node) -> list[Hashable]:
    """Nodes that share one give the same. An op that tfl does not know may draw random numbers."""
    if node.bodies or node.op not in RULES or node.op in m.random_ops or node.op == "Dropout":
        return []
    inputs = sorted(node.inputs) if node.op in _COMMUTATIVE else node.inputs
    attributes = sorted(attribute.SerializeToString() for attribute in node.proto.attribute)
    keys: list[Hashable] = [(node.op, tuple(inputs), tuple(attributes), tuple(map(bool, node.outputs)))]
    dtype, shape = m.dtype(node.output), m.shape(node.output)
    if len(node.outputs) == 1 and dtype is not None and dtype.kind == "i" and len(shape or ()) < 2:
        value = m.facts.value(node.output)
        if value is not None and value.size <= _MOST_SIZES:  # The same sizes, whichever tensor they are read from.
            keys.append((dtype, shape, tuple(value.flat)))
    return keys


def _merge_nodes(m: Model, body: Body) -> None:
    seen: dict[Hashable, Node] = {}
    for node in body.nodes:
        for inner in () if node.is_gone else node.bodies.values():
            _merge_nodes(m, inner)
        keys = [] if node.is_gone else _keys(m, node)
        if not (first := next((seen[key] for key in keys if key in seen and not seen[key].is_gone), None)):
            seen.update(dict.fromkeys(keys, node))
        elif len(node.outputs) == 1:
            m.replace(node, first.output)
        elif not any(map(m.is_output, node.outputs)):
            for old, new in zip(node.outputs, first.outputs, strict=True):
                m.forward(old, new)
            m.remove(node)
