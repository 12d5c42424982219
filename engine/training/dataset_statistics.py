"""Sets the `learnt` variables from the training examples."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfl.engine.graph.nodes import Graph, Node, Ref, error_at, needed_by
from tfl.engine.inference.batch_roles import BatchRoles
from tfl.engine.inference.batches import map_batches
from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.pools import Pools, on_host
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session

_BYTES_A_BATCH = 2**22  # For a pass on the host: few calls of numpy, on arrays that still fit the cache.


def learnt_nodes(graph: Graph) -> dict[str, Node]:
    """By their variables. Of calls that share one, the first in the file teaches it."""
    nodes = sorted((node for node in graph.nodes if node.op.name == "learnt"), key=lambda node: node.order)
    return {node.args["ref"].name: node for node in reversed(nodes)}


def learn_variables(session: Session, data: Dataset) -> None:
    """Sets each `learnt` variable that has no value yet. The host computes them, so no device changes their bits."""
    graph = session.graph
    waiting = {name: node for name, node in learnt_nodes(graph).items() if name not in session.state.variables}
    while waiting:
        needs = {name: {other.name for other in needed_by(node.inputs[1:])} for name, node in waiting.items()}
        ready = {name: node for name, node in waiting.items() if needs[name].isdisjoint(waiting.keys() - {name})}
        if not ready:
            node = next(iter(waiting.values()))
            raise error_at(
                node, f"{node.owner} is learnt from what is learnt from it", "give each its own scope", "cycle"
            )
        session.state.variables |= _learn(session, ready, data)
        waiting = {name: node for name, node in waiting.items() if name not in ready}


def _learn(session: Session, nodes: Mapping[str, Node], data: Dataset) -> dict[str, Array]:
    for node in nodes.values():
        if node.body or not isinstance(node.args["value"], Ref):
            help = "compute it with sum_batches or concat_batches, outside any loop or cond"
            raise error_at(node, f"{node.owner} cannot be learnt from the data", help, "scope")
    results = [node.args["value"] for node in nodes.values()]
    pools = Pools(results, BatchRoles(session.graph, results, data.sample))
    pools.require_joinable()
    needed = needed_by(pools.refs)
    host = on_host(session, {node.name for node in needed if node.is_variable})
    part = data.only({Ref(node) for node in needed})
    size = data.fixed_batch_size or max(1, _BYTES_A_BATCH // max(part.example_bytes, 1))
    for batch, values in map_batches(host, pools.refs, part.each_once(size), Mode()):
        pools.add(batch, values)
    dtypes = [declared_dtype(node.args["ref"]) for node in nodes.values()]
    return {
        name: np.array(value, dtype) for name, value, dtype in zip(nodes, pools.finish(session), dtypes, strict=True)
    }
