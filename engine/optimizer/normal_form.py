"""Makes a graph ready for the passes: finds what must be kept, and spells out what only its blocks implied."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from tfl.engine.graph.nodes import Body, Graph, Node, Ref, error_at, in_order, is_automatic, needed_by
from tfl.engine.graph.objective import build_objective
from tfl.engine.inference.decoding.decoder import COLLECTIONS as DECODER_TAGS
from tfl.engine.ops.registry import OPS
from tfl.engine.optimizer.algebra import first
from tfl.engine.optimizer.rewriter import WRITES, Rewriter, depends_on_name, mapped, set_args, tensor_of
from tfl.engine.program.dtypes import Array, dtype_name
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value


def training_names(graph: Graph) -> tuple[list[str], list[str]]:
    """The nodes that `train` reads, and those that it feeds."""
    if (train := graph.document.train) is None:
        return [], []
    read = [reference.name for reference in (*(phase.loss for phase in train.phases), *train.metrics, *train.summaries)]
    return read, [*train.data, *train.validation]


def due_updates(graph: Graph) -> list[Node]:
    phases = build_objective(graph).phases if graph.document.train else []
    return [runner.node.inputs[0].node for phase in phases for runner in phase.also]


def normalized(graph: Graph, prunes: bool, fast_math: bool, frozen: Mapping[str, Array] | None) -> Rewriter:
    """With `frozen` values, the variables become those constants and training goes."""
    if frozen is not None:
        graph.document.train, graph.settings = None, []
    (read, fed), updates = training_names(graph), due_updates(graph)
    if generates := bool(graph.collection("caches")):  # The generator fetches and feeds what these tags name.
        fed = [*fed, "history", *(node.name for tag in DECODER_TAGS for node in graph.collection(tag))]
        fed += ["next_logits"] if graph.find("next_logits") else []
    for node in graph.nodes:  # `collection` has been expanded, so the only other tag that acts is that of an update.
        own = tuple(tag for tag in node.collections if generates and tag in DECODER_TAGS)
        node.collections = ("updates",) if node in updates else own
        for body in (value for value in node.args.values() if isinstance(value, Body)):
            body.updates = [update for update in body.updates if update in updates]
    names = [*graph.outputs, *read, *fed]
    kept = {name: graph.require(name, "outputs") for name in names} | {
        node.name: Ref(node) for node in updates if not node.body
    }
    r = Rewriter(graph, kept, [graph.require(name, "data") for name in fed], fast_math)
    with r.tracer.active():
        _hoist_initial_values(r)
        _write_out_sizes(r)
        _write_out_settings(r)
        running = set(needed_by([*kept.values(), *map(Ref, updates)]))
        for node in r.nodes:
            node.after, node.follows = (
                tuple(dict.fromkeys([*node.after, *(Ref(n) for n in node.follows if n in running)])),
                (),
            )
        if frozen is not None:
            _freeze(r, frozen, running)
        for node in r.sweep():
            if (
                node.op.name == "identity"
                and is_automatic(node.name)
                and node.label == node.name
                and r.may_change(node)
            ):
                r.replace(node, first(node))  # A `return` line's.
        named = [] if prunes else [node for node in r.nodes if node.body is None and not is_automatic(node.name)]
        r.spared = [node for node in named if frozen is None or node.op.name not in WRITES]
        r.nodes = in_order([*r.roots(), *r.spared], r.edges)
    r.pin()  # A gradient that nothing needs pins nothing.
    r.changes = 0
    return r


def _write_out_sizes(r: Rewriter) -> None:
    """In a placeholder's shape, `side * 1` must not become `side`, which would name an open dimension."""
    for node in r.nodes:
        if node.op.name == "placeholder" and (tensor := tensor_of(Ref(node))) and (given := node.args.get("shape")):
            pairs = zip(given if isinstance(given, list) else [given] * tensor.rank, tensor.shape, strict=True)
            sizes = [size if isinstance(one, Ref) and type(size) is int else one for one, size in pairs]
            if isinstance(given, list) or given not in sizes:
                set_args(node, node.args | {"shape": sizes})


def _write_out_settings(r: Rewriter) -> None:
    """They decided what was built, so the new graph must not read them again."""
    for node in (node for node in r.nodes if node.op.name == "setting"):
        if isinstance(node.result, Tensor) and (value := constant_value(node.result)) is not None:
            r.become_constant(node, value, node.result.weak)
        else:
            r.become(node, "identity", input=node.args["default"])


def _hoist_initial_values(r: Rewriter) -> None:
    """A variable made in a loop's body is written at the top level, and so must be its initial value."""
    copies: dict[Node, Node] = {}

    def outside(ref: Ref) -> Ref:
        return Ref(copies.get(ref.node, ref.node), ref.item)

    for variable in r.graph.variables.values():
        for node in in_order(
            [variable], lambda node: [ref.node for ref in node.inputs if ref.node.body and ref.node not in copies]
        ):
            twin = node if node is variable else copy.copy(node)
            set_args(
                twin,
                {
                    key: mapped(copy.copy(value) if isinstance(value, Body) else value, outside)
                    for key, value in node.args.items()
                },
            )
            if twin is not variable:
                if node.op.name == "body_input":
                    like, sliced = twin.args["like"], twin.args["sliced"]
                    twin.op = OPS["index" if sliced else "identity"]
                    set_args(twin, {"x": like, "keys": [0]} if sliced else {"input": like})
                twin.name = node.name if depends_on_name(node) else r.fresh_name(variable.name, twin.op.name)
                twin.body, twin.after, copies[node], r.tracer.values[twin] = None, (), twin, twin.result
    r.nodes = in_order(r.nodes, r.edges)


def _freeze(r: Rewriter, values: Mapping[str, Array], running: set[Node]) -> None:
    r.written.clear()
    for node in (node for node in r.nodes if node.op.name == "learnt"):
        r.become(node, "identity", input=node.args["ref"])
    r.nodes = [node for node in r.nodes if node.op.name not in WRITES or node in running]
    for node in r.sweep():
        if node.op.name in WRITES:
            raise error_at(
                node,
                f"cannot freeze a graph whose outputs need {node.name}, which writes a variable",
                "take it out of outputs",
                "freeze",
            )
        if node.is_variable and node.name in values:
            r.become_constant(node, values[node.name])
        elif node.op.name == "training":
            r.become(node, "literal", value=False)
        elif node.op.name == "dropout":
            result = tensor_of(Ref(node))
            r.become(node, "cast", x=first(node), dtype=dtype_name(result.dtype)) if result else r.become(
                node, "identity", input=first(node)
            )
