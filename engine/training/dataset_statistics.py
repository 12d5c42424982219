"""What is computed over a whole data set: metrics such as AUC, and the values of `learnt` variables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tfl.engine.graph.nodes import Graph, Node, Ref, error_at, needed_by
from tfl.engine.graph.objective import POOLING_OPS
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype
from tfl.engine.runtime.session import HostOnly, Session
from tfl.engine.training.data import Dataset, Position

_BYTES_A_BATCH = 2**22  # For a pass on the host: few calls of numpy, on arrays that still fit the cache.


class Pools:
    """Collects, batch by batch, the `sum_batches` and `concat_batches` nodes that some results need."""

    def __init__(self, results: Sequence[Ref]) -> None:
        self.results = list(results)
        self.refs = [Ref(node) for node in needed_by(results) if node.op.name in POOLING_OPS]
        for ref in self.refs:
            if any(node.op.name in POOLING_OPS for node in needed_by(ref.node.inputs)):
                help = "join the batches once with concat_batches, and compute the rest from that"
                raise error_at(ref.node, f"{ref.node.op.name} cannot use a result of the whole set", help, "format")
        self._parts: dict[Ref, list[Array]] = {ref: [] for ref in self.refs}

    def add(self, values: Sequence[Array]) -> None:
        for (ref, parts), value in zip(self._parts.items(), values, strict=True):
            if ref.node.op.name == "sum_batches" and parts:
                parts[0] += value
            else:
                parts.append(np.array(value))

    def finish(self, session: Session) -> list[Array]:
        """The results, which the host computes once from what was collected."""
        fed = {ref: np.concatenate(parts) if len(parts) > 1 else parts[0] for ref, parts in self._parts.items()}
        needed = needed_by(self.results, fed)
        for node in (node for node in needed if node.op.name == "placeholder" and node.args.get("default") is None):
            help = f"write concat_batches({node.name}) in its place"
            raise error_at(node, f"{self.results[0].name} is of the whole set, and uses one batch of {node.name}", help)
        host = _on_host(session, {node.name for node in needed if node.is_variable})
        return host.evaluate(self.results, fed, commit=False)


def _on_host(session: Session, variables: Collection[str]) -> Session:
    host = Session(session.graph, HostOnly(session.devices.host), session.seed)
    host.device_of = lambda origin: None
    host.step = session.step
    if known := [name for name in variables if name in session.variables]:
        values = session.values() if any(not isinstance(session.variables[n], np.ndarray) for n in known) else None
        host.variables = {name: (values or session.variables)[name] for name in known}
    return host


def learnt_nodes(graph: Graph) -> dict[str, Node]:
    """By their variables. Of calls that share one, the first in the file teaches it."""
    nodes = sorted((node for node in graph.nodes if node.op.name == "learnt"), key=lambda node: node.order)
    return {node.args["ref"].name: node for node in reversed(nodes)}


def learn_variables(session: Session, data: Dataset) -> None:
    """Sets each `learnt` variable that has no value yet. The host computes them, so no device changes their bits."""
    graph = session.graph
    waiting = {name: node for name, node in learnt_nodes(graph).items() if name not in session.variables}
    while waiting:
        needs = {name: {other.name for other in needed_by(node.inputs[1:])} for name, node in waiting.items()}
        ready = {name: node for name, node in waiting.items() if needs[name].isdisjoint(waiting.keys() - {name})}
        if not ready:
            node = next(iter(waiting.values()))
            raise error_at(
                node, f"{node.owner} is learnt from what is learnt from it", "give each its own scope", "cycle"
            )
        session.variables |= _learn(session, ready, data)
        waiting = {name: node for name, node in waiting.items() if name not in ready}


def _learn(session: Session, nodes: Mapping[str, Node], data: Dataset) -> dict[str, Array]:
    for node in nodes.values():
        if node.body or not isinstance(node.args["value"], Ref):
            help = "compute it with sum_batches or concat_batches, outside any loop or cond"
            raise error_at(node, f"{node.owner} cannot be learnt from the data", help, "scope")
    pools = Pools([node.args["value"] for node in nodes.values()])
    needed = needed_by(pools.refs)
    host = _on_host(session, {node.name for node in needed if node.is_variable})
    part = data.only({Ref(node) for node in needed})
    size = data.fixed_batch_size or max(1, _BYTES_A_BATCH // max(part.example_bytes, 1))
    for batch in part.epoch(size, Position(), None):
        pools.add(host.evaluate(pools.refs, batch.feeds, commit=False))
    dtypes = [declared_dtype(node.args["ref"]) for node in nodes.values()]
    return {
        name: np.array(value, dtype) for name, value, dtype in zip(nodes, pools.finish(session), dtypes, strict=True)
    }
