"""A graph without its names, in an order that only its structure decides, so that two can be lined up."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Body, Dimension, Graph, Node, Ref, Value, in_order
from tfl.engine.graph.warnings import roots
from tfl.engine.program.dims import format_shape, value_at
from tfl.engine.program.dtypes import Array, dtype_name
from tfl.engine.program.elementwise import settle
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value
from tfl.engine.runtime.feeds import declared_shape

_SIZE_STEP = 10_007  # Between the values that stand for dimensions. No two formulas in use then come out equal.


@dataclass(eq=False)
class Part:
    """A node that computes or holds something."""

    node: Node
    op: str
    settings: str  # Its arguments, with `_` for each tensor.
    inputs: list[tuple[Part, int | None]]  # With which of their results.
    value: Array | None  # A constant's.
    type: object  # Of its results, in a form that no renaming changes.
    content: str = ""  # A digest of its value.
    history: str = ""  # A digest of it and of all that it is computed from.

    @property
    def name(self) -> str:
        return self.node.owner.removesuffix(".return")

    @property
    def type_text(self) -> str:
        return ", ".join(f"{dtype_name(settle(x).dtype)} {format_shape(x.shape)}" for x in _tensors(self.node)) or "?"


def _tensors(node: Node) -> list[Tensor]:
    result = Ref(node).checked
    return [x for x in (result if isinstance(result, list) else [result]) if isinstance(x, Tensor)]


def _behind(value: Value) -> Value:
    """What a node that only gives something another name stands for."""
    while isinstance(value, Ref) and not value.node.after and value.node.op.name in ("identity", "literal", "list"):
        inner = next(iter(value.node.args.values()))
        if isinstance(inner, Ref) or (isinstance(inner, list) and value.node.op.name == "list"):
            value = inner if value.item is None or isinstance(inner, Ref) else inner[value.item]
        else:
            return value if isinstance(inner, list) and not value.node.inputs else inner
    return value


def _digest(*pieces: Any) -> str:
    return hashlib.sha256(repr(pieces).encode(errors="backslashreplace")).hexdigest()


class Outline:
    def __init__(self, graph: Graph, first_outputs: list[str]) -> None:
        """`first_outputs` come first in this order, so that two graphs which list theirs differently still line up."""
        self.graph, self._dimensions = graph, dict[str, int]()
        self._parts: dict[Node, Part] = {}
        ends = dict.fromkeys([*(graph.require(name, "outputs") for name in first_outputs), *roots(graph)])
        unused = [node for node in graph.nodes if node.op.name == "placeholder"]
        starts: list[Ref] = []
        self._spelled([*ends], starts)
        nodes = in_order(
            [*(ref.node for ref in starts), *unused], lambda node: [ref.node for ref in self._read(node)[1]]
        )
        for node in (node for node in nodes if node.op.name == "placeholder"):
            for size in declared_shape(Ref(node)) or ():
                self._number(getattr(size, "name", None))
        self.parts = list(map(self._part, nodes))
        self.outputs = {name: self._sources(graph.require(name, "outputs")) for name in graph.outputs}

    def _number(self, dimension: str | None) -> int:
        return self._dimensions.setdefault(dimension, _SIZE_STEP * (len(self._dimensions) + 1)) if dimension else 0

    def _sources(self, value: Value) -> list[tuple[Part, int | None]]:
        refs: list[Ref] = []
        self._spelled(value, refs)
        return [(self._parts[ref.node], ref.item) for ref in refs]

    def _spelled(self, value: Value, refs: list[Ref]) -> str:
        """Adds the tensors in an argument to `refs`."""
        value = _behind(value.result if isinstance(value, Body) else value)
        if isinstance(value, Ref):
            refs.append(value)
            return "_"
        if isinstance(value, slice):
            bounds = (value.start, value.stop, value.step)
            return ":".join("" if bound is None else self._spelled(bound, refs) for bound in bounds).removesuffix(":")
        if isinstance(value, list):
            return f"[{', '.join(self._spelled(item, refs) for item in value)}]"
        if isinstance(value, Dimension):
            return f"dimension {self._dimensions.get(value.name, 0) // _SIZE_STEP}"
        return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    def _read(self, node: Node) -> tuple[str, list[Ref]]:
        """What only says a node's own type is left to its type, and a seed is mostly a name."""
        refs: list[Ref] = []
        is_data = node.op.name in ("load", "literal") or (node.op.name == "constant" and not node.inputs)
        skipped = {"seed", *(("dtype", "shape") if node.op.name == "placeholder" else ())}
        given = {} if is_data and not node.inputs else node.args
        texts = [
            f"{key}={self._spelled(value, refs)}"
            for key, value in sorted(given.items(), key=lambda item: item[0])
            if key not in skipped and not _is_default(node, key, value)
        ]
        self._spelled(list(node.after), refs)
        return ", ".join(texts), refs

    def _part(self, node: Node) -> Part:
        settings, refs = self._read(node)
        is_data = node.op.name in ("load", "literal", "constant") and not refs and isinstance(node.result, Tensor)
        types = [(settle(x).dtype, [value_at(size, self._dimensions) for size in x.shape]) for x in _tensors(node)]
        inputs = [(self._parts[ref.node], ref.item) for ref in refs]
        value = constant_value(node.result) if is_data else None
        part = self._parts[node] = Part(node, "constant" if is_data else node.op.name, settings, inputs, value, types)
        if value is not None:
            data = repr(value.tolist()).encode() if value.dtype.kind == "T" else np.ascontiguousarray(value).tobytes()
            part.content = _digest(types, hashlib.sha256(data).digest())
        own = types if part.op == "placeholder" else None
        part.history = _digest(part.op, settings, part.content, own, [(x.history, i) for x, i in inputs])
        return part


def _is_default(node: Node, key: str, value: Value) -> bool:
    default = node.op.parameter(key).default
    return type(default) is type(value) and default == value
