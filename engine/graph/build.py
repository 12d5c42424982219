"""From a Document to a checked Graph."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator

from tfl.engine.graph.builder import GiveUp
from tfl.engine.graph.definition_order import Evaluation, Fiber
from tfl.engine.graph.expansion import Expander
from tfl.engine.graph.nodes import Body, Graph, Node, Value, in_order
from tfl.engine.graph.objective import is_pooled
from tfl.engine.graph.scopes import Naming, Owner, Place, has_failed
from tfl.engine.program.ir import Tensor
from tfl.graphio.diagnostics import Diagnostic, TflError, did_you_mean
from tfl.graphio.limits import allow_deep_expressions
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.fields import Reference
from tfl.graphio.syntax.train_section import Phase


def build_graph(document: Document) -> Graph:
    """Expands and checks a document. Raises one TflError that holds every independent error."""
    graph, errors = expand(document)
    if errors:
        raise TflError.of(errors)
    return graph


def expand(document: Document) -> tuple[Graph, list[Diagnostic]]:
    """The graph as far as it could be built, and the errors in file order."""
    allow_deep_expressions()
    ex = Expander(document)
    graph, top = ex.graph, Place(ex.top, Owner(ex.top.scope, ()))
    graph.top_level = {name: definition.location for definition in document.definitions for name in definition.names}
    with contextlib.suppress(GiveUp), ex.builder.tracer.active():
        unique = {definition.names: definition for definition in document.definitions}
        fibers: list[Fiber] = []
        with _reporting(ex):
            fibers = ex.define(list(unique.values()), top)
        phases = document.train.phases if document.train else []
        settings = [
            Fiber("train", p.optimizer.location or fibers[0].location, _settings(ex, p, top, i))
            for i, p in enumerate(phases)
        ]
        ex.scheduler.start(fibers + settings)
        ex.scheduler.run()
        graph.settings = [fiber.value for fiber in settings]
        graph.unused = [name for name in graph.top_level if name not in ex.used and name in graph.names]
        _report_cycles(ex)
        _check_reuse(ex)
        _check_references(ex)
        _order_updates(graph)
    return graph, sorted(ex.builder.errors, key=_file_order)


def _file_order(error: Diagnostic) -> tuple[str, int, int]:
    return (error.location.source.path, error.location.line, error.location.column) if error.location else ("", 0, 0)


@contextlib.contextmanager
def _reporting(ex: Expander) -> Iterator[None]:
    try:
        yield
    except TflError as error:
        ex.builder.report(error)


def _settings(ex: Expander, phase: Phase, top: Place, index: int) -> Evaluation[dict[str, Value]]:
    values = {}
    for key, expression in phase.settings.items():
        name = f"train/{index}/{key}"
        values[key] = yield from ex.evaluate(expression, top._replace(owner=Owner(Naming(name, name), (sys.maxsize,))))
    return values


def _report_cycles(ex: Expander) -> None:
    for ring in ex.scheduler.cycles():
        names = [name for name, _ in itertools.groupby(fiber.name for fiber in ring)]
        shown = names if len(names) <= 30 else [*names[:20], f"({len(names) - 25} more)", *names[-5:]]
        help = "a node cannot use its own result: keep state in a variable, or loop with scan or while_loop"
        message = f"these nodes form a cycle: {' -> '.join([*shown, names[0]])}"
        ex.builder.report(TflError(message, ring[0].location, help, "cycle", names[0]))


def _check_reuse(ex: Expander) -> None:
    for scope, location, place in ex.reused_scopes:
        if scope not in ex.scopes and not ex.builder.errors:
            help = did_you_mean(scope, ex.scopes) or "name another call's scope, or drop reuse=true"
            ex.builder.report(
                TflError(f"no other call creates the scope {scope} to reuse", location, help, "scope"), place
            )


def _check_references(ex: Expander) -> None:
    """Checks the names under `outputs` and `train`."""

    def check(reference: Reference, purpose: str, scalar: bool = False) -> None:
        binding = ex.bindings.get(reference.name) or ex.bindings.get(reference.name.partition(".")[0].partition(":")[0])
        if binding and (not binding.fiber.done or has_failed(binding.fiber.value)):
            return
        with _reporting(ex):
            if "," in reference.name and not binding:
                help = f"write a list in brackets: [{reference.name}]"
                raise TflError(f"there is no node called {reference.name}", reference.location, help, "unknown-name")
            result = ex.graph.require(reference.name, purpose, reference.location).checked
            if scalar and (result is None or isinstance(result, list) or (isinstance(result, Tensor) and result.rank)):
                message = (
                    f"{purpose} must be a scalar, and {reference.name} is "
                    f"{result if isinstance(result, Tensor) else 'not one tensor'}"
                )
                raise TflError(message, reference.location, "average it with reduce_mean", "shape", reference.name)

    document = ex.graph.document
    for output in document.outputs or ():
        is_null = (binding := ex.bindings.get(output.name)) and binding.fiber.done and binding.fiber.value is None
        if not (is_null and output.location and output.name in ex.graph.top_level):
            check(output, "outputs")
    if train := document.train:
        for phase in train.phases:
            check(phase.loss, "the loss", scalar=True)
        for metric in train.metrics:
            found = ex.graph.find(metric.name)
            check(metric, "a metric", scalar=not (found and is_pooled(found)))
        for summary in train.summaries:
            check(summary, "summaries")
        for purpose, sources in (("data", train.data), ("validation", train.validation)):
            for name, source in sources.items():
                check(Reference(name, source.location), purpose)


def _order_updates(graph: Graph) -> None:
    """Makes the updates of calls that share a variable run in file order."""
    by_variable: dict[tuple[Node, Body | None], list[Node]] = defaultdict(list)
    for node in graph.collection("updates"):
        if node.op.name in ("assign", "assign_add", "assign_sub") and node.calls:
            by_variable[node.args["ref"].node, node.body].append(node)
    for updates in by_variable.values():
        for index, update in enumerate(updates):
            earlier = tuple(other for other in updates[:index] if other.calls is not update.calls)
            for node in _expression_of(update):
                node.follows += earlier


def _expression_of(root: Node) -> list[Node]:
    return in_order([root], lambda node: [ref.node for ref in node.inputs if ref.node.owner == root.owner])
