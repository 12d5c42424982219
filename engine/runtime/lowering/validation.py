"""Everything that can be found wrong with a graph without running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tfl.engine.graph.build import expand
from tfl.engine.graph.nodes import Graph, error_at, needed_by
from tfl.engine.graph.objective import build_objective
from tfl.engine.graph.unsupported_nodes import require_supported
from tfl.engine.graph.warnings import find_warnings, roots
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value
from tfl.engine.runtime.lowering.step_program import check_writes
from tfl.graphio.diagnostics import Diagnostic, TflError
from tfl.graphio.syntax.document import Document

_WRITERS = ("assign", "assign_add", "assign_sub", "minimize")


@contextlib.contextmanager
def collecting(diagnostics: list[Diagnostic]) -> Iterator[None]:
    try:
        yield
    except TflError as error:
        diagnostics += [found for found in error.diagnostics if found not in diagnostics]


def _failing_assertions(graph: Graph) -> list[Diagnostic]:
    """Those that are needed, and that constants alone make false."""
    found = []
    for node in needed_by(roots(graph)):
        holds = node.result if node.op.name == "assert_that" and node.body is None else None
        if isinstance(holds, Tensor) and (value := constant_value(holds)) is not None and not value:
            message = node.args.get("message", "the assertion does not hold")
            found.append(error_at(node, f"{node.name}: {message}", code="assertion").first)
    return found


def validate(document: Document) -> tuple[Graph | None, list[Diagnostic]]:
    """The graph if it has no errors, and all its errors and warnings."""
    graph, errors = expand(document)
    if not errors:
        with collecting(errors):
            require_supported(graph, roots(graph))
        errors += _failing_assertions(graph)
    if sum(node.op.name in _WRITERS for node in graph.nodes) > 1:
        with collecting(errors):
            check_writes(graph, [ref for name in graph.outputs if (ref := graph.find(name))])
    if document.train and not errors:
        with collecting(errors):
            objective = build_objective(graph)
            for index in range(len(objective.phases)):
                check_writes(graph, objective.fetches(index))
    return (None, errors) if errors else (graph, find_warnings(graph))
