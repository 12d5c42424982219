"""What expanding a call needs of the Expander, which in turn needs calls expanded."""

from __future__ import annotations

from collections import Counter
from typing import Protocol

from tfl.engine.graph.builder import GraphBuilder
from tfl.engine.graph.definition_order import Evaluation, Fiber, Scheduler
from tfl.engine.graph.nodes import Graph, Value
from tfl.engine.graph.scopes import Place
from tfl.graphio.diagnostics import Location
from tfl.graphio.syntax.definitions import Definition
from tfl.graphio.syntax.expressions import Expression


class Evaluator(Protocol):
    builder: GraphBuilder
    graph: Graph
    scheduler: Scheduler
    used: set[str]
    pending_tags: Counter[str]
    scopes: set[str]
    reused_scopes: list[tuple[str, Location, Place]]
    block_sizes: dict[int, int]

    def define(self, definitions: list[Definition], place: Place, returned_as: str | None = None) -> list[Fiber]: ...

    def evaluate(
        self, expression: Expression, place: Place, name: str | None = None, reading: str = ""
    ) -> Evaluation[Value]: ...

    def evaluate_all(
        self, expressions: list[Expression], place: Place, reading: str = ""
    ) -> Evaluation[list[Value]]: ...
