"""Constant and shape folding."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Node, Ref, Value, is_automatic
from tfl.engine.optimizer.rewriter import Rewriter, is_pure, mapped, set_args, tensor_of
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value
from tfl.engine.runtime.device import Devices
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError

_SMALL = (
    16  # A result of this many elements may replace any expression. A larger one must be no larger than its sources.
)
_MOST_ELEMENTS = 2**26  # Of any tensor on the way.
_WRITTEN_OUT = ("literal", "constant", "load")
TENSOR_KINDS = ("Tensor", "Operand", "Tensors", "list[Tensor]", "Raw", "Variable", "Body")


def fold(r: Rewriter, host: Devices) -> None:
    fixed: dict[Node, int] = {}  # The nodes that constants decide, with how many elements were written to make them.
    shapes: set[Node] = set()  # Those that constants and shapes decide, some of which may be symbolic.
    for node in r.nodes:
        if is_pure(node) and node not in r.pinned and not node.after and not node.collections:
            inputs = [ref.node for ref in node.needs()]
            if all(other in shapes for other in inputs):
                shapes.add(node)
                if all(other in fixed for other in inputs) and _is_concrete(node):
                    # A source that is used twice must not count twice, or a chain of doublings would seem large.
                    sources = [fixed[other] for other in dict.fromkeys(inputs) if not other.inputs]
                    derived = [fixed[other] for other in inputs if other.inputs]
                    fixed[node] = _written_elements(node) + sum(sources) + max(derived, default=0)
    # From the results back, so that only the last node of a constant expression is computed.
    wanted, chosen = set(r.roots()), []
    for node in reversed(r.nodes):
        if node in wanted and node in shapes and _is_worth_folding(node, fixed):
            chosen.append(node)
        elif node in wanted or node not in shapes:
            wanted.update(ref.node for ref in node.inputs)
    values = _evaluate(r, [node for node in chosen if node in fixed], host)
    values |= {
        node: constant_value(node.result)
        for node in chosen
        if node not in fixed or (node in values and node.result.weak)
    }
    for node in r.sweep():
        if (value := values.get(node)) is not None:
            r.become_constant(node, value, node.result.weak)
        elif node.inputs:
            _inline_literals(r, node)


def _is_concrete(node: Node) -> bool:
    tensors = [node.result] if not isinstance(node.result, list) else node.result
    if node.op.type_of:
        tensors = [*tensors, *(ref.checked for ref in node.inputs)]
        if node.op.name == "cast_like":
            return all(isinstance(tensor, Tensor) for tensor in tensors)
    return all(isinstance(t, Tensor) and not is_symbolic(t.size) and t.size <= _MOST_ELEMENTS for t in tensors)


def _written_elements(node: Node) -> int:
    def count(value: Value) -> int:
        return sum(map(count, value)) if isinstance(value, list) else int(isinstance(value, int | float | str))

    if node.op.name == "load" or isinstance(node.args.get("value"), np.ndarray):
        return int(node.result.size)
    return sum(count(value) for key, value in node.args.items() if node.op.parameter(key).kind in TENSOR_KINDS)


def _is_worth_folding(node: Node, fixed: dict[Node, int]) -> bool:
    result = tensor_of(Ref(node))
    if (
        result is None
        or is_symbolic(result.size)
        or result.size == 0
        or (node.op.name in _WRITTEN_OUT and not node.inputs)
    ):
        return False
    if node.op.name in ("zeros", "ones", "fill"):  # As short as a constant can be written.
        return False
    if node not in fixed:
        return result.size <= _SMALL and constant_value(result) is not None
    return result.size <= max(fixed[node], _SMALL if node.inputs else 0)


def _evaluate(r: Rewriter, nodes: Sequence[Node], host: Devices) -> dict[Node, Array | None]:
    """The nodes' values. One that fails is left out, so that it still fails when the graph runs."""
    with contextlib.suppress(TflError):
        results = Session(r.graph, host).evaluate([Ref(node) for node in nodes], {}) if nodes else []
        return dict(zip(nodes, results, strict=True))
    half = len(nodes) // 2
    return _evaluate(r, nodes[:half], host) | _evaluate(r, nodes[half:], host) if half else {}


def _inline_literals(r: Rewriter, node: Node) -> None:
    """Writes small nameless constants into the arguments that use them, wherever that means the same."""

    def inlined(ref: Ref, kind: str) -> Any:
        value = (
            r.constant(ref)
            if is_automatic(ref.node.name) or not ref.node.location or ref.node.location.source.shipped
            else None
        )
        if value is None or not 0 < value.size <= _SMALL or ref.node.name in r.graph.top_level:
            return ref
        is_literal = ref.checked.weak or value.dtype.kind == "b"
        fits = kind not in TENSOR_KINDS or (is_literal and (value.ndim == 0 or kind in ("Tensor", "Operand")))
        return value.tolist() if fits else ref

    if node.op.name not in ("list", "gradients"):
        kinds, before = {key: node.op.parameter(key).kind for key in node.args}, len(node.inputs)
        changed = {
            key: mapped(node.args[key], partial(inlined, kind=kind)) for key, kind in kinds.items() if kind != "Body"
        }
        set_args(node, node.args | changed)
        r.changes += len(node.inputs) < before
