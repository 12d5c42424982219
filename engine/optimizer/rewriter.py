"""A graph that is being rewritten, and the rules about what a pass may touch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Body, Dimension, Graph, Node, Ref, Value, is_automatic, refs_in
from tfl.engine.graph.tracer import Tracer, dependencies
from tfl.engine.ops.registry import OPS
from tfl.engine.program.dtypes import Array, dtype_name
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value

WRITES = ("assign", "assign_add", "assign_sub", "minimize")


def depends_on_name(node: Node) -> bool:
    """Its name keys a draw or a checkpoint's entry, or decides whether it is frozen or runs as an update."""
    return (
        node.op.family == "Random"
        or node.op.name in ("variable", "placeholder", "minimize", "training")
        or bool(node.collections)
    )


def is_pure(node: Node) -> bool:
    """Its value is a function of its arguments, and it does nothing else."""
    return node.op.family not in ("Random", "State", "Control", "Checks", "Data sets") and node.op.name not in (
        "placeholder",
        "minimize",
        "list",
    )


def tensor_of(value: Value) -> Tensor | None:
    return value.checked if isinstance(value, Ref) and isinstance(value.checked, Tensor) else None


def mapped(value: Value, change: Callable[[Ref], Value]) -> Value:
    """An argument with `change` applied to each reference in it. A body is changed in place."""
    if isinstance(value, Ref):
        return change(value)
    if isinstance(value, list):
        return [mapped(item, change) for item in value] if any(refs_in(value)) else value
    if isinstance(value, slice):
        return slice(*(mapped(bound, change) for bound in (value.start, value.stop, value.step)))
    if isinstance(value, Body):
        value.result = mapped(value.result, change)
    return value


def set_args(node: Node, args: dict[str, Value]) -> None:
    node.args, node.inputs = args, list(refs_in(list(args.values())))


def _dimensions(value: Value) -> list[str]:
    if isinstance(value, slice):
        return _dimensions([value.start, value.stop, value.step])
    if isinstance(value, list):
        return [name for item in value if not isinstance(item, int | float) for name in _dimensions(item)]
    return [value.name] if isinstance(value, Dimension) else []


class Rewriter:
    def __init__(self, graph: Graph, kept: dict[str, Ref], fed: Iterable[Ref], fast_math: bool = False) -> None:
        self.graph = graph
        self.kept = kept  # Names that must go on meaning what they mean.
        self.kept_nodes = {ref.node for ref in kept.values()}
        self.fast_math = fast_math
        self.nodes = list(graph.nodes)
        self.names = {*graph.names, *(node.name for node in self.nodes)}
        self.tracer = Tracer(graph)
        self.tracer.values = {node: node.result for node in self.nodes}
        self.forwarded: dict[Ref, Ref] = {}
        self.changes = 0
        self.spared: list[Node] = []  # Not needed, but left because pruning was not asked for.
        self.has_effects = any(node.op.name in WRITES or node.op.family == "Checks" for node in self.nodes)
        self.uses: dict[Node, int] = {}
        self._made: list[Node] = []
        self._fed = list(fed)
        self.pin()
        written = [node.args.get("ref") for node in self.nodes if node.op.name in WRITES]
        self.written = set(graph.variables.values()) if None in written else {ref.node for ref in refs_in(written)}

    def pin(self) -> None:
        """Finds what must stay a tensor of its own: gradients are taken with respect to it, or it is fed."""
        targets = [node.args["xs"] for node in self.nodes if node.op.name == "gradients"]
        self.pinned = {ref.node for ref in (*refs_in(targets), *self._fed)}

    def roots(self) -> list[Node]:
        settings = refs_in([list(values.values()) for values in self.graph.settings])
        return [ref.node for ref in (*self.kept.values(), *settings)]

    def edges(self, node: Node) -> list[Node]:
        """What must stay if `node` does: its inputs, and the placeholders that declare its dimensions."""
        declaring = [self.graph.dimensions[name] for name in _dimensions(list(node.args.values()))]
        return dependencies(node) + [other for other in declaring if other is not node]

    def sweep(self) -> Iterator[Node]:
        """Each node after its inputs, with earlier replacements applied to its arguments."""
        self.uses = dict.fromkeys(self.nodes, 0)
        for node in (*self.roots(), *(ref.node for user in self.nodes for ref in (*user.inputs, *user.after))):
            self.uses[node] = self.uses.get(node, 0) + 1
        swept: list[Node] = []
        for node in self.nodes:
            if self.forwarded and any(ref in self.forwarded for ref in (*node.inputs, *node.after)):
                set_args(node, {key: mapped(value, self._current) for key, value in node.args.items()})
                node.after = tuple(dict.fromkeys(map(self._current, node.after)))
            yield node
            swept += self._made
            self._made = []
            if node in self.kept_nodes or not self._is_forwarded(node):
                swept.append(node)
        self.graph.settings = [
            {key: mapped(v, self._current) for key, v in values.items()} for values in self.graph.settings
        ]
        self.spared = [self._current(Ref(node)).node if node not in self.kept_nodes else node for node in self.spared]
        self.nodes, self.forwarded = swept, {}

    def _is_forwarded(self, node: Node) -> bool:
        return Ref(node) in self.forwarded

    def _current(self, ref: Ref) -> Ref:
        return self.forwarded.get(ref, ref)

    def may_change(self, node: Node) -> bool:
        return node not in self.pinned and not node.after and not node.collections and not node.device

    def producer(self, value: Value, *ops: str, alone: bool = False) -> Node | None:
        """The node behind an argument, if it is one of `ops` and a rule may look through it.

        What it reads must not be a variable that is written, or reading it later could see another value.
        """
        node = value.node if isinstance(value, Ref) and value.item is None else None
        if (
            node is None
            or node.op.name not in ops
            or not self.may_change(node)
            or (alone and self.uses.get(node, 1) > 1)
        ):
            return None
        return None if any(ref.node in self.written for ref in node.inputs) else node

    def constant(self, value: Value) -> Array | None:
        """An argument's value, if it is written out."""
        if not isinstance(value, Ref):
            is_data = value is not None and not any(refs_in(value)) and not _dimensions(value)
            return array if is_data and (array := np.asarray(value)).dtype.kind in "fiub" else None
        node = self.producer(value, "literal", "constant", "load")
        return constant_value(node.result) if node and not node.inputs and isinstance(node.result, Tensor) else None

    def fresh_name(self, stem: str, op: str) -> str:
        name = next(name for count in itertools.count(1) if (name := f"{stem}/{op}_{count}") not in self.names)
        self.names.add(name)
        return name

    def make(self, beside: Node, op: str, **args: Any) -> Ref:
        """A new node, which goes just before the one being swept."""
        node = Node(self.fresh_name(beside.owner, op), OPS[op], args, beside.location)
        node.owner, node.order, node.body, node.calls = beside.owner, beside.order, beside.body, beside.calls
        node.result = self.tracer.trace(node)
        self._made.append(node)
        return Ref(node)

    def become(self, node: Node, op: str, **args: Any) -> None:
        """Gives a node another definition with the same value."""
        node.op = OPS[op]
        set_args(node, args)
        node.result = self.tracer.trace(node)
        self.changes += 1

    def become_constant(self, node: Node, value: Array, weak: bool = False) -> None:
        node.device = None
        if weak:
            self.become(node, "literal", value=value.tolist())
        else:
            self.become(node, "constant", value=value, dtype=dtype_name(value.dtype))

    def replace(self, node: Node, other: Value) -> bool:
        """Lets `other`, which has the same value, stand in for `node`. The better of their names survives."""
        ours, theirs = tensor_of(Ref(node)), tensor_of(other)
        if not ours or not theirs or (ours.dtype, ours.shape, ours.weak) != (theirs.dtype, theirs.shape, theirs.weak):
            return False
        if other.node in self.written or (other.item is not None and not is_automatic(node.name)):
            return self._alias(node, other)
        survivor = other.node
        if self._rank(node) > self._rank(survivor) and self._may_rename(survivor, node) and other.item is None:
            survivor.name = survivor.owner = survivor.label = node.name
            survivor.order = node.order
            if node in self.kept_nodes:
                self.kept_nodes ^= {node, survivor}
                self.kept[node.name] = other
        elif node in self.kept_nodes:
            self.changes += self.uses.get(node, 0) > 1 and node.op.name == "identity"
            self.forwarded[Ref(node)] = other
            return self._alias(node, other)
        self.forwarded[Ref(node)] = other
        self.changes += 1
        return True

    def _alias(self, node: Node, other: Ref) -> bool:
        if node.op.name == "identity" and node.args["input"] == other:
            return False
        self.become(node, "identity", input=other)
        return True

    def _rank(self, node: Node) -> int:
        return (
            3
            if node in self.kept_nodes
            else 2
            if node.name in self.graph.top_level
            else int(not is_automatic(node.name))
        )

    def _may_rename(self, survivor: Node, node: Node) -> bool:
        has_scope = any(isinstance(value, Body) for value in survivor.args.values()) and not is_automatic(survivor.name)
        return (
            survivor.body is node.body
            and not depends_on_name(survivor)
            and survivor not in self.pinned
            and not has_scope
        )
