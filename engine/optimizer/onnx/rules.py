"""Tables of rewrites by op, and the loop that applies them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from tfl.engine.optimizer.onnx.model import Model, Node

Rule = Callable[[Model, Node], None]  # It leaves alone a node that it cannot improve.


class Rules:
    def __init__(self) -> None:
        self._by_op: dict[str, list[Rule]] = defaultdict(list)

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in ops:
                self._by_op[op].append(rule)
            return rule

        return register

    def apply(self, m: Model) -> None:
        """At most one rule changes each node."""
        for node in m.nodes():
            before = m.changes
            for rule in self._by_op[node.op] if any(m.users[name] for name in node.outputs) else ():
                if m.changes == before:
                    rule(m, node)
