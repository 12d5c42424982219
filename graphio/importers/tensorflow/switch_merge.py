"""Turns TensorFlow 1's control flow, made of Switch and Merge, into While and If nodes that hold functions.

TensorFlow 2 writes this form too, when it freezes a model. What does not have the shape that `tf.cond` and
`tf.while_loop` give it is left alone, and is then refused as unsupported.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tfl.graphio.importers.tensorflow.nodes import (
    ARGUMENT,
    Function,
    Node,
    Nodes,
    Port,
    consumers,
    needed,
    origin,
    reached,
    unused_name,
)

_CONTROL_FLOW = ("Enter", "Exit", "Merge", "NextIteration", "Switch")
Context = tuple[tuple[Port, int], ...]  # The predicates that decide whether a node runs, each with its value.


def lift_control_flow(nodes: Nodes) -> None:
    for node in nodes.values():
        node.op = node.op.removeprefix("Ref") if node.op.removeprefix("Ref") in _CONTROL_FLOW else node.op
    while _lift_innermost_loops(nodes):
        pass
    _lift_branches(nodes)
    for node in nodes.values():
        for function in node.functions:
            lift_control_flow(function.nodes)


def _extracted(
    nodes: Nodes,
    results: Sequence[Port],
    effects: Iterable[str],
    inside: set[str],
    position: Callable[[Port], int],
    count: int,
) -> Function:
    """The function that computes `results` with the nodes `inside`. Any other port is the argument at `position`."""
    effects = [name for name in effects if name in inside]
    roots = [port.node for port in results if port.node in inside] + effects
    kept = reached(roots, lambda name: [source for source in nodes[name].sources if source in inside])
    arguments = [unused_name(f"argument_{i}", nodes) for i in range(count)]

    def moved(port: Port) -> Port:
        return port if port.node in inside else Port(arguments[position(port)])

    own = {name: Node(name, ARGUMENT) for name in arguments}
    for node in map(nodes.__getitem__, kept):
        controls = [control for control in node.controls if control in inside]
        own[node.name] = Node(node.name, node.op, list(map(moved, node.inputs)), controls, node.attrs)
    return Function(own, arguments, list(map(moved, results)), effects)


def _remove(nodes: Nodes, names: Iterable[str]) -> None:
    """Removes those of `names` that no other node needs."""
    going = set(names)
    for name in going.difference(needed(nodes, [name for name in nodes if name not in going])):
        del nodes[name]


def _lift_innermost_loops(nodes: Nodes) -> bool:
    frames: dict[str, list[Node]] = defaultdict(list)
    for node in nodes.values():
        if node.op == "Enter" and len(node.inputs) == 1:
            frames[str(node.attrs.get("frame_name"))].append(node)
    users = consumers(nodes)
    for frame, enters in frames.items():
        names = reached([enter.name for enter in enters], lambda name: () if nodes[name].op == "Exit" else users[name])
        members = list(map(nodes.__getitem__, names))
        if sum(node.op == "Enter" for node in members) == len(enters) and _lift_loop(nodes, frame, enters, members):
            return True
    return False


def _lift_loop(nodes: Nodes, frame: str, enters: list[Node], members: list[Node]) -> bool:
    conditions = [node for node in members if node.op == "LoopCond"]
    if len(conditions) != 1:
        return False
    position = {enter.name: i for i, enter in enumerate(enters)}
    following = {i: Port(enter.name) for i, enter in enumerate(enters) if enter.attrs.get("is_constant")}
    effects: list[str] = []
    for merge in (node for node in members if node.op == "Merge"):
        by_op = {nodes[port.node].op: nodes[port.node] for port in merge.inputs}
        if by_op.keys() == {"Enter", "NextIteration"} and by_op["Enter"].name in position:
            position[merge.name] = i = position[by_op["Enter"].name]
            following[i] = by_op["NextIteration"].inputs[0]
            effects += by_op["NextIteration"].controls
    for switch in (node for node in members if node.op == "Switch"):
        if switch.inputs[1].node == conditions[0].name and switch.inputs[0].node in position:
            position[switch.name] = position[switch.inputs[0].node]
    exits = [node for node in members if node.op == "Exit"]
    inside = {node.name for node in members if node.op not in ("Exit", "LoopCond", "NextIteration")} - position.keys()
    ports = [port for node in members if node.name not in position for port in node.inputs]
    if len(following) < len(enters) or any(node.inputs[0].node not in position for node in exits):
        return False
    if any(
        port.node not in inside and port.node not in position and nodes[port.node].op != "LoopCond" for port in ports
    ):
        return False

    def extracted(results: Sequence[Port], effects: list[str]) -> Function:
        return _extracted(nodes, results, effects, inside, lambda port: position[port.node], len(enters))

    functions = {
        "cond": extracted(conditions[0].inputs, conditions[0].controls),
        "body": extracted([following[i] for i in range(len(enters))], effects),
    }
    name = unused_name(conditions[0].name.rpartition("/")[0] or frame, nodes)
    controls = [control for enter in enters for control in enter.controls]
    nodes[name] = Node(name, "While", [enter.inputs[0] for enter in enters], controls, functions)
    for node in exits:
        node.op, node.inputs, node.controls = "Identity", [Port(name, position[node.inputs[0].node])], []
    going = [node.name for node in members if node not in exits]
    _remove(nodes, going)
    for enter in enters:  # Those that something still needs are reported, and not lifted again.
        enter.op = "Enter of a loop whose inside is used outside it"
    return True


def _contexts(nodes: Nodes) -> dict[Port, Context]:
    """Each node's context under its port 0, except that a Switch has one for each of its two ports."""
    contexts: dict[Port, Context] = {}
    for node in map(nodes.__getitem__, needed(nodes, nodes)):
        found = [_context_of(contexts, port) for port in node.inputs]
        found += [
            _context_of(contexts, Port(name))[: -1 if nodes[name].op == "Switch" else None] for name in node.controls
        ]
        context = max(found, key=len, default=())
        if node.op == "Switch" and len(node.inputs) == 2:
            predicate = origin(nodes, node.inputs[1])
            contexts |= {Port(node.name, side): (*context, (predicate, side)) for side in (0, 1)}
        else:
            contexts[Port(node.name)] = context[:-1] if node.op == "Merge" else context
    return contexts


def _context_of(contexts: dict[Port, Context], port: Port) -> Context:
    return contexts.get(port, contexts.get(Port(port.node), ()))


def _lift_branches(nodes: Nodes) -> None:
    """Lifts the outermost conditionals."""
    if not any(node.op == "Merge" for node in nodes.values()):
        return
    contexts = _contexts(nodes)
    switches = {name for name, node in nodes.items() if node.op == "Switch" and len(contexts[Port(name)]) == 1}
    inside = {name for name in nodes if contexts[Port(name)]} - switches
    # The merges of one conditional are told from those of another with the same predicate by the nodes they share.
    groups: list[tuple[Port, set[str], dict[str, list[Port]]]] = []
    for merge in [node for node in nodes.values() if node.op == "Merge" and node.name not in inside]:
        sides = sorted((_context_of(contexts, port), port) for port in merge.inputs)
        predicate = sides[0][0][0][0] if sides and sides[0][0] else Port("")
        if [context for context, _ in sides] != [((predicate, 0),), ((predicate, 1),)]:
            continue
        members = inside.intersection(reached(merge.sources, lambda name: nodes[name].sources * (name in inside)))
        merges = {merge.name: [port for _, port in sides]}
        for group in [group for group in groups if not members.isdisjoint(group[1])]:
            groups.remove(group)
            members, merges = members | group[1], group[2] | merges
        groups.append((predicate, members, merges))
    for predicate, members, merges in groups:
        _lift_branch(nodes, predicate, members, merges, switches)
    lifted = {predicate for predicate, _, _ in groups}
    _remove(nodes, [name for name in inside | switches if contexts[Port(name)][0][0] in lifted])


def _lift_branch(
    nodes: Nodes, predicate: Port, inside: set[str], merges: dict[str, list[Port]], switches: set[str]
) -> None:
    def outside(port: Port) -> Port:
        return nodes[port.node].inputs[0] if port.node in switches else port

    members = [node for name, node in nodes.items() if name in inside or name in merges]
    entering = [port for node in members for port in node.inputs if port.node not in inside]
    passed = list(dict.fromkeys(map(outside, entering)))
    controls = [name for node in members for name in node.controls if name not in inside and name not in switches]
    controls += [name for port in entering if port.node in switches for name in nodes[port.node].controls]
    functions = {
        key: _extracted(
            nodes,
            [sides[side] for sides in merges.values()],
            (),
            inside,
            lambda p: passed.index(outside(p)),
            len(passed),
        )
        for side, key in enumerate(("else_branch", "then_branch"))
    }
    name = unused_name(next(iter(merges)).rpartition("/")[0] or "cond", nodes)
    nodes[name] = Node(name, "If", [predicate, *passed], list(dict.fromkeys(controls)), functions)
    for item, merge in enumerate(merges):
        nodes[merge] = Node(merge, "IdentityN", [Port(name, item)])
