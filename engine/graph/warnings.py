"""What is legal in a graph but probably not meant."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tfl.engine.graph.nodes import Graph, Node, Ref, Value, diagnostic_at, needed_by, placed_with, refs_in
from tfl.engine.graph.objective import Objective, build_objective
from tfl.engine.graph.stability import stable_form
from tfl.engine.program.dims import dimension_name, format_shape
from tfl.engine.program.ir import Tensor
from tfl.graphio.diagnostics import Diagnostic, warning

# What comes out of these is still probabilities.
_PASSING_ON = (
    *("identity", "cast", "cast_like", "widen", "dropout", "clip_by_value", "check_numerics"),
    *("reshape", "flatten", "squeeze", "expand_dims", "transpose", "index", "slice"),
)


def find_warnings(graph: Graph) -> list[Diagnostic]:
    found = [*_unused_nodes(graph), *_idle_assertions(graph), *_shadowed_dimensions(graph)]
    found += (
        training_warnings(graph, build_objective(graph)) if graph.document.train else _probabilities_as_logits(graph)
    )
    # An exporter spells out each mask as a broadcast, and nobody typed its numbers.
    checks = (_unstable,) if graph.document.source.imported else (_repeated_dimensions, _unstable, _decimal_comma)
    found += [diagnostic for node in graph.nodes for check in checks for diagnostic in check(node)]
    unique = {(diagnostic.location, diagnostic.code): diagnostic for diagnostic in reversed(found)}
    return sorted(unique.values(), key=lambda diagnostic: diagnostic.location.line if diagnostic.location else 0)


def warning_at(node: Node, message: str, help: str, code: str) -> Diagnostic:
    return diagnostic_at(warning(message, node.location, help, code, node.owner), node.calls)


def roots(graph: Graph) -> list[Ref]:
    """All that the file asks for: its outputs, and whatever `train` names."""
    names = list(graph.outputs)
    if train := graph.document.train:
        references = (*(phase.loss for phase in train.phases), *train.metrics, *train.summaries)
        names += [*(reference.name for reference in references), *train.data, *train.validation]
    found = [ref for name in names if (ref := graph.find(name))]
    return (
        found
        + [Ref(node) for node in graph.collection("updates")]
        + list(refs_in([list(s.values()) for s in graph.settings]))
    )


def _unused_nodes(graph: Graph) -> Iterator[Diagnostic]:
    wanted = {ref.node for ref in roots(graph)}
    if graph.document.task and (next_logits := graph.find("next_logits")):  # The generator fetches it.
        wanted.add(next_logits.node)
    scopes = {node.name.partition(".")[0] for node in wanted}
    for name in () if graph.document.source.imported else graph.unused:  # Such as a SavedModel's other signatures.
        node = graph.names[name].node
        is_check = node.op.name == "assert_that" or (node.op.name == "setting" and "among" in node.args)
        if node not in wanted and name not in scopes and not is_check and not name.startswith("_"):
            help = "add it to outputs or remove it; a name that begins with _ is left alone"
            yield warning(f"{name} is never used", graph.top_level[name], help, "unused-node", name)


def _idle_assertions(graph: Graph) -> Iterator[Diagnostic]:
    assertions = [node for node in graph.nodes if node.op.name == "assert_that"]
    running = set(needed_by(roots(graph))) if assertions else set()
    for node in assertions:
        if node not in running:
            help = f"add it to outputs, or give the node that it guards after=[{node.owner.rpartition('.')[2]}]"
            yield warning_at(node, f"the assertion {node.owner} never runs", help, "idle-assertion")


def training_warnings(graph: Graph, objective: Objective) -> list[Diagnostic]:
    return [*_idle_updates(objective), *_hidden_by_loss(graph, objective), *_probabilities_as_logits(graph)]


def _probabilities_as_logits(graph: Graph) -> Iterator[Diagnostic]:
    for node in (node for node in graph.nodes if node.op.name.endswith("_with_logits")):
        value = node.args.get("logits")
        while isinstance(value, Ref) and value.node.op.name in _PASSING_ON and value.node.inputs:
            value = value.node.inputs[0]
        if isinstance(value, Ref) and (squash := value.node.op.name) in ("softmax", "sigmoid"):
            message = f"{node.op.name} takes logits, and is given the result of a {squash}"
            help = f"give it the input of the {squash}, since the loss applies its own and would hardly learn"
            yield warning_at(node, message, help, "not-logits")


def _idle_updates(objective: Objective) -> Iterator[Diagnostic]:
    """A call that shares its variables with one that does run, as on validation data, is meant to be idle."""
    running = set(needed_by(objective.all_fetches)) if objective.idle else set()
    written = {placed_with(node) for node in running if node.op.name.startswith("assign")}
    for node in objective.idle:
        if node not in running and placed_with(node) not in written:
            scope = node.owner.rpartition(".")[0]
            message = f"the update {node.owner} never runs in training, since no loss needs the call {scope}"
            help = f"name it in an update at the top level: run_it: group({node.owner}, collections=[updates])"
            yield warning_at(node, message, help, "idle-update")


def _hidden_by_loss(graph: Graph, objective: Objective) -> Iterator[Diagnostic]:
    section, losses = objective.section, [phase.loss for phase in objective.phases]
    for name, location in (*section.metrics, *(phase.loss for phase in section.phases)):
        if name == "loss" and losses != [graph.find(name)]:
            message = "the node loss is not reported, since training reports what it minimizes under that name"
            yield warning(message, location, "rename the node", "hidden-metric", name)
            return


def _shadowed_dimensions(graph: Graph) -> Iterator[Diagnostic]:
    for name, placeholder in graph.dimensions.items():
        if name in graph.top_level and name in graph.names and graph.names[name].node.op.name == "literal":
            message = f"in this shape {name} names a dimension, and not the node {name}"
            yield warning_at(placeholder, message, f"for the node's value, write {name} * 1", "shadowed-dimension")


def _decimal_comma(node: Node) -> Iterator[Diagnostic]:
    if node.op.name == "literal" and isinstance(node.args["value"], list) and (at := node.location):
        text = at.source.line(at.line)[at.column - 1 : at.column - 1 + min(at.width, 40)]
        if re.fullmatch(r"[-+]?[0-9.]+(,[0-9.]+)+", text):
            help = "write a number with a decimal point and no separators, and a list in brackets"
            yield warning_at(node, f"{text} is a list, and not one number", help, "decimal-comma")


def _unstable(node: Node) -> Iterator[Diagnostic]:
    def producer(value: Value, *ops: str) -> Node | None:
        return value.node if isinstance(value, Ref) and value.node.op.name in ops else None

    def is_one(value: Value) -> bool:
        literal = producer(value, "literal")
        return type(number := literal.args["value"] if literal else value) in (int, float) and number == 1

    if form := stable_form(node, producer, is_one):
        help = f"write {form.stable}, as optimize --fast-math does"
        yield warning_at(node, f"{form.unstable} can overflow or lose its digits", help, "unstable")


def _repeated_dimensions(node: Node) -> Iterator[Diagnostic]:
    if node.op.family not in ("Arithmetic", "Logic") or not isinstance(node.result, Tensor) or node.result.rank < 2:
        return
    shapes = [ref.checked.shape for ref in node.inputs if isinstance(ref.checked, Tensor)]
    if node.location and node.location.source.shipped and len(set(map(len, shapes))) == 1:
        return  # A built-in block compares each position with each other on purpose.
    for size in set(node.result.shape):
        if dimension_name(size) and node.result.shape.count(size) > max([1, *(shape.count(size) for shape in shapes)]):
            given = " with ".join(format_shape(shape) for shape in shapes if shape)
            message = f"broadcasting {given} repeats {size}, and gives {format_shape(node.result.shape)}"
            yield warning_at(node, message, "give both one shape, with reshape or squeeze", "repeated-dimension")
