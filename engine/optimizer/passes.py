"""Runs the passes to a fixed point, and reports what they did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tfl.engine.graph.nodes import Graph, Node, in_order, is_automatic, refs_in
from tfl.engine.graph.objective import updates_for
from tfl.engine.optimizer.algebra import EXACT, FAST_MATH, apply_rules
from tfl.engine.optimizer.constants import TENSOR_KINDS, fold
from tfl.engine.optimizer.normal_form import normalized
from tfl.engine.optimizer.products import fold_batch_norm, order_matmuls
from tfl.engine.optimizer.redundancy import merge_common, prune
from tfl.engine.optimizer.rewriter import Rewriter
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.device import Devices
from tfl.graphio.diagnostics import Location

_MOST_ROUNDS = 50


class Setting(NamedTuple):
    host: Devices
    sizes: Mapping[str, int]


class Pass(NamedTuple):
    run: Callable[[Rewriter, Setting], None]
    does: str


PASSES = {
    "prune": Pass(lambda r, setting: prune(r), "removes what neither the outputs nor train need"),
    "simplify": Pass(
        lambda r, setting: apply_rules(r, EXACT), "applies identities, and cancels transposes, reshapes and casts"
    ),
    "fold": Pass(lambda r, setting: fold(r, setting.host), "computes what constants and fixed shapes decide"),
    "cse": Pass(lambda r, setting: merge_common(r), "merges nodes that compute the same"),
    "batch-norm": Pass(lambda r, setting: fold_batch_norm(r), "folds constant batch norm into the layer before it"),
    "matmul-order": Pass(lambda r, setting: order_matmuls(r, setting.sizes), "orders chains of products by cost"),
    "fast-math": Pass(lambda r, setting: apply_rules(r, FAST_MATH), "uses stabler forms, and assumes finite values"),
}


class Optimized(NamedTuple):
    rewriter: Rewriter
    outputs: list[str]
    changes: dict[str, int]
    removed: dict[str, Location]  # The nodes that the file names, and that are gone or merged.


def optimize(
    graph: Graph, passes: Sequence[str], setting: Setting, frozen: Mapping[str, Array] | None = None
) -> Optimized:
    """Rewrites `graph` in place."""
    outputs, named = graph.outputs, _named_by_file(graph)
    originals = {name: node.op.name for name, node in named.items()}
    r, changes = normalized(graph, "prune" in passes, "fast-math" in passes, frozen), Counter(dict.fromkeys(passes, 0))
    changes.update({"prune": len(set(named.values()) - set(r.nodes))} if "prune" in passes else {})
    sizes = _only_sizes(r, named)
    with r.tracer.active():
        for _ in range(_MOST_ROUNDS):
            before = r.changes
            for name in passes:
                start = r.changes
                PASSES[name].run(r, setting)
                changes[name] += r.changes - start
                if r.changes > start and name != "prune":  # Dead users would make nodes look shared to the next pass.
                    start = r.changes
                    prune(r)
                    changes.update({"prune": r.changes - start} if "prune" in passes else {})
            if r.changes == before:
                break
    _keep_updates_due(r)
    left = {node.name: node.op.name for node in r.nodes}
    gone = [
        name
        for name in named
        if name not in sizes and (name not in left or left[name] == "identity" != originals[name])
    ]
    locations = {name: at for name in gone if (at := graph.top_level.get(name) or named[name].location)}
    return Optimized(r, outputs, dict(changes), locations)


def _named_by_file(graph: Graph) -> dict[str, Node]:
    """Apart from a block's node that its call merely passes on under the call's own name."""
    passed_on = {
        node.inputs[0].node for node in graph.nodes if node.op.name == "identity" and node.inputs and node.calls
    }
    return {
        node.name: node
        for node in graph.nodes
        if node.op.name != "list" and not is_automatic(node.name) and node not in passed_on
        if node.name in graph.top_level or (node.location and not node.location.source.shipped and not node.body)
    }


def _only_sizes(r: Rewriter, named: Mapping[str, Node]) -> set[str]:
    """The nodes that only give a size or a count, as `layers: 4` does. Writing those out is no finding."""

    def operands(node: Node) -> list[Node]:
        values = [value for key, value in node.args.items() if node.op.parameter(key).kind in TENSOR_KINDS]
        return [ref.node for ref in (*refs_in(values), *node.after)]

    sizes = {*r.nodes, *r.graph.structural} - set(in_order(r.roots(), operands))
    return {name for name, node in named.items() if node in sizes}


def _keep_updates_due(r: Rewriter) -> None:
    """An update in a block runs if the loss needs a node under its prefix. If none is left, it moves to the top."""
    train = r.graph.document.train
    updates = [node for node in r.nodes if "updates" in node.collections and not node.body]
    for node in r.nodes:
        node.owner = node.name if not is_automatic(node.name) else ""
    due = {node for phase in (train.phases if train else ()) for node in updates_for(r.kept[phase.loss.name], updates)}
    for node in updates:
        if node not in due:
            node.name = r.fresh_name(node.name.replace(".", "_"), "update").replace("/", "_")
