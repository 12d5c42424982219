"""The passes that remove whole nodes: those that nothing needs, and those that another node already computes."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tfl.engine.graph.nodes import Dimension, Node, Ref, Value, in_order, is_automatic
from tfl.engine.ops.arguments import WORDS
from tfl.engine.ops.registry import REQUIRED
from tfl.engine.optimizer.rewriter import Rewriter, is_pure, tensor_of

_COMMUTATIVE = (
    "add",
    "multiply",
    "equal",
    "not_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "squared_difference",
)
# With a tie, the gradient of these goes to the first operand.
_COMMUTATIVE_IN_VALUE = ("maximum", "minimum")
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}


def prune(r: Rewriter) -> None:
    live = set(in_order([*r.roots(), *r.spared], r.edges))
    r.changes += sum(node not in live for node in r.nodes)
    r.nodes = [node for node in r.nodes if node in live]


def _key(value: Value) -> Hashable:
    """Numbers go by their text, since Python equates 0.0 with -0.0, and 1 with 1.0 and true."""
    if isinstance(value, Ref | Dimension):
        return value
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, repr(value.tolist()) if value.dtype.kind == "T" else value.tobytes()
    if isinstance(value, slice):
        return "slice", _key([value.start, value.stop, value.step])
    return tuple(map(_key, value)) if isinstance(value, list) else repr(value)


def _signature(r: Rewriter, node: Node, differentiated: bool) -> Hashable:
    op, result = node.op, tensor_of(Ref(node))
    if result and (value := r.constant(Ref(node))) is not None:
        return _key(value), result.weak, node.body
    args = {
        key: _key(value.lower() if isinstance(value, str) and op.parameter(key).kind in WORDS else value)
        for key, value in node.args.items()
        if op.parameter(key).default is REQUIRED or _key(value) != _key(op.parameter(key).default)
    }
    joins_text = op.name == "add" and (result is None or result.dtype.kind == "T")
    context = (
        frozenset(node.after),
        node.device,
        node.body,
        node.location and node.location.source if op.name == "load" else None,
    )
    if (op.name in _COMMUTATIVE and not joins_text) or (op.name in _COMMUTATIVE_IN_VALUE and not differentiated):
        return op.name, frozenset(args.values()), context
    if op.name in _MIRRORED:
        return _MIRRORED[op.name], frozenset({"x": args["y"], "y": args["x"]}.items()), context
    return op.name, frozenset(args.items()), context


def merge_common(r: Rewriter) -> None:
    first: dict[Hashable, Node] = {}
    differentiated = r.graph.document.train is not None or any(node.op.family == "Calculus" for node in r.nodes)
    # Sharing a `zeros([10])` between variables would save nothing in any step, and read worse.
    initial = {ref.node for node in r.nodes if node.is_variable for ref in node.inputs}
    for node in r.sweep():
        if node in initial and is_automatic(node.name):
            continue
        if is_pure(node) and node not in r.pinned and not node.collections and node.op.name != "identity":
            twin = first.setdefault(_signature(r, node, differentiated), node)
            if twin is not node and not isinstance(node.result, list):
                r.replace(node, Ref(twin))
            elif twin is not node and node not in r.kept_nodes:
                r.forwarded |= {Ref(node, item): Ref(twin, item) for item in (None, *range(len(node.result)))}
                r.changes += 1
