"""Writes a placer's choices into the graph: a device on each node, and a `send` and `recv` on each crossing."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tfl.engine.graph.nodes import Graph, Node, Ref, is_automatic
from tfl.engine.ops.registry import OPS
from tfl.engine.ops.step import Variable
from tfl.engine.optimizer.rewriter import Rewriter, mapped, set_args
from tfl.engine.placement.placer import Choice, Placer
from tfl.engine.program.ir import Origin, Tensor

_VALUE_KINDS = ("Tensor", "Operand", "Tensors", "list[Tensor]", "Raw")
# The parameters that name a node itself, and do not use its value.
_NOT_VALUES = (("gradients", "xs"), ("minimize", "variables"), ("group", "inputs"), ("list", "items"))


class Crossing(NamedTuple):
    tensor: str
    source: str
    destination: str
    nbytes: int


def choices_by_node(graph: Graph, placer: Placer) -> dict[Node, Choice]:
    """For every node. One that does no work in the step goes with its first user, or else with its first input."""
    leaders = {node: placer.leader(node) for node in graph.nodes}
    choices: dict[Origin | None, Choice] = dict(placer.choices)
    for leader, demand in placer.demands.items():
        choices.setdefault(leader, Choice(demand.sites[0], demand.reason))

    def follow(node: Node, other: Node, reason: str) -> None:
        if leaders[node] not in choices and leaders.get(other) in choices:
            choices[leaders[node]] = Choice(choices[leaders[other]].site, reason.format(other.label))

    for node in (node for node in graph.nodes if node.op.name == "identity" and node.inputs):
        follow(node, node.inputs[0].node, "it is another name for {}")
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for ref in node.inputs:
            users[ref.node].append(node)
    for node in reversed(graph.nodes):
        for user in (user for user in users[node] if not user.is_variable or node.op.name != "placeholder"):
            follow(node, user, "{} uses it first")
    busiest = statistics.mode([choice.site for choice in placer.choices.values()] or placer.listed)
    for node in graph.nodes:
        for ref in node.inputs:
            follow(node, ref.node, "it goes with its input {}")
        choices.setdefault(leaders[node], Choice(busiest, "it does no work in this step"))
    return {
        node: choices[leader]
        if leader is node or not leader
        else choices[leader]._replace(reason=f"it stays with {leader.name}")
        for node, leader in leaders.items()
    }


def set_devices(choices: dict[Node, Choice], placer: Placer) -> None:
    for node, choice in choices.items():
        is_return = node.op.name == "identity" and is_automatic(node.name) and node.label == node.name
        node.device = None if is_return else str(placer.topology.sites[choice.site].name)


class Wiring:
    """Adds the pairs to a graph whose nodes have their devices, for the edges of the steps that were placed."""

    def __init__(self, r: Rewriter, placer: Placer) -> None:
        self.r, self.placer = r, placer
        self.crossings: dict[tuple[Ref, str], Crossing] = {}
        self._received: dict[tuple[Ref, str], Ref] = {}
        self._values: dict[Node, Any] = {}
        steps = [workload.step.lowered for workload, _ in placer.placed]
        for lowered in steps:
            self._values |= {**lowered.tracer.values, **{ref.node: tensor for ref, tensor in lowered.feeds.items()}}
        for node in list(r.nodes):
            node.device = node.device or next((ref.node.device for ref in node.inputs), None)
            if any(node in lowered.tracer.running for lowered in steps) and not node.is_variable:
                self._wire(node)

    def _wire(self, node: Node) -> None:
        if node.op.name == "recv" and node.inputs and (sender := node.inputs[0].node).op.name == "send":
            self._note(sender.inputs[0] if sender.inputs else Ref(sender), node)
        elif node.op.name != "body_input":
            keys = [key for key in node.args if node.op.parameter(key).kind in _VALUE_KINDS and key != node.op.type_of]
            keys = [key for key in keys if (node.op.name, key) not in _NOT_VALUES]
            set_args(node, node.args | {key: mapped(node.args[key], partial(self._local, node)) for key in keys})

    def _note(self, ref: Ref, user: Node) -> bool:
        value = self._values.get(ref.node)
        value = value[ref.item] if isinstance(value, list) and ref.item is not None else value
        value = value.start if isinstance(value, Variable) else value
        source, destination = ref.node.device, user.device
        if not isinstance(value, Tensor) or ref.node.body or not source or not destination or source == destination:
            return False
        self.crossings[ref, destination] = Crossing(ref.name, source, destination, value.nbytes)
        return True

    def _local(self, user: Node, ref: Ref) -> Ref:
        # Which value a written variable has depends on who reads it, so no other node can read it for `user`.
        if not self._note(ref, user) or ref.node in self.r.written:
            return ref
        key = (ref, user.device or "")
        if key not in self._received:
            sent = self._node("send", ref, ref.node.device, {"tensor": ref})
            self._received[key] = self._node("recv", ref, user.device, {"sent": sent})
        return self._received[key]

    def _node(self, op: str, about: Ref, device: str | None, args: dict[str, Any]) -> Ref:
        stem, count = re.sub(r"\W", "_", about.name), 1
        while (name := f"{stem}_{op}_{count}") in self.r.names:
            count += 1
        self.r.names.add(name)
        node = Node(name, OPS[op], args, about.node.location)
        node.device, node.order, node.result = device, (*about.node.order, len(self.r.nodes)), about.checked
        self.r.nodes.append(node)
        return Ref(node)


def gradient_crossings(placer: Placer) -> Iterator[Crossing]:
    """What passes between devices on the way back, which the graph has no edges for."""
    for workload, answer in placer.placed:
        names = [str(placer.topology.sites[answer.chosen[task.group]].name) for task in workload.tasks]
        first: dict[Origin | None, int] = {}
        sizes: dict[tuple[str, str, str], int] = defaultdict(int)
        for i, task in enumerate(workload.tasks):
            if task.origin and task.instrs and first.setdefault(task.origin, i) != i:
                for tensor in task.gives:
                    for destination in {names[user] for user in workload.users.get(tensor, ())} - {names[i]}:
                        sizes[f"{task.origin.name}/gradient", names[i], destination] += tensor.nbytes
        yield from (Crossing(*way, nbytes) for way, nbytes in sorted(sizes.items()))
