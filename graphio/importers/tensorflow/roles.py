"""What a GraphDef leaves unsaid: initial values, outputs, and which constants are weights."""

from __future__ import annotations

import math
import re

from tfl.graphio.importers.tensorflow.nodes import (
    LOOPS,
    REFERENCE_WRITES,
    VARIABLES,
    Node,
    Nodes,
    Port,
    consumers,
    downstream,
    needed,
    origin,
    reached,
    with_bodies,
)

_SAVERS = ("Save", "SaveV2", "SaveSlices", "Restore", "RestoreV2", "RestoreSlice", "ShardedFilename")
_SUMMARIES = tuple(f"{kind}Summary" for kind in ("Scalar", "Histogram", "Image", "Audio", "Tensor", "Merge"))
_BOOKKEEPING = (*_SAVERS, *_SUMMARIES, "MergeV2Checkpoints", "AudioSummaryV2", "TensorSummaryV2")
_SOURCES = ("Const", "Placeholder", *VARIABLES)
_INITIALIZED = ("IsVariableInitialized", "VarIsInitializedOp")
# A variable's standing read, and the results of loops, branches and calls.
_OWN_NAMES = re.compile(r"/(read|Read/ReadVariableOp|(Exit|Merge)(_\d+)?|(exit|output)/_\d+)$")


def is_update(node: Node) -> bool:
    return node.op.startswith(("Apply", "ResourceApply"))


def is_write(node: Node) -> bool:
    return is_update(node) or node.op.startswith("Assign")


def has_effect(node: Node) -> bool:
    """Whether it, or something in its bodies, writes a variable or can stop the step."""
    return any(is_write(inner) or inner.op in ("Assert", "CheckNumerics") for inner in with_bodies(node))


def is_scaffolding(node: Node, is_consumed: bool) -> bool:
    """A constant or a group that serves other nodes, or a copy that freezing has left."""
    is_copy = node.op == "Identity" and re.search(r"/(ReadVariableOp(_\d+)?|_\d+)$", node.name)
    return bool(is_copy) or (is_consumed and node.op in ("Const", "NoOp"))


def drop_bookkeeping(nodes: Nodes) -> Nodes:
    """Drops what saves, restores and logs, which tfl does by itself, and the file names and tags that those use."""
    dropped = downstream(nodes, lambda node: node.op in _BOOKKEEPING)
    users = consumers(nodes)
    for name in reversed(needed(nodes, dropped)):
        is_text = nodes[name].attrs.get("dtype", nodes[name].attrs.get("T", "string")) == "string"
        if is_text and dropped.issuperset(users[name]):
            dropped.add(name)
    # Importing a graph into TensorFlow leaves these behind where it has loops.
    dropped |= {name for name in nodes if "unused_control_flow_input" in name and not users[name]}
    return {name: node for name, node in nodes.items() if name not in dropped}


def initializers(nodes: Nodes) -> dict[str, Node]:
    """For each variable that has one, the first assignment whose value needs neither the variable nor a feed."""
    found: dict[str, Node] = {}
    fed = downstream(nodes, lambda node: node.op == "Placeholder")
    assignments = [node for node in nodes.values() if node.op in ("Assign", "AssignVariableOp") and node.inputs[1:]]
    for node in sorted(assignments, key=lambda node: node.name != f"{node.inputs[0].node}/Assign"):
        variable, value = (port.node for port in node.inputs[:2])
        is_open = nodes[variable].op in VARIABLES and variable not in found
        if is_open and value not in fed and variable not in needed(nodes, [value]):
            found[variable] = node
    return found


def outputs(nodes: Nodes, initial: dict[str, Node]) -> list[str]:
    """The results that nothing uses. Initializers, optimizers and their gradients run only when they are fetched."""
    trains, starts = any(map(is_update, nodes.values())), set(initial.values())

    def is_aside(node: Node) -> bool:
        is_gradient = trains and bool(re.search(r"(^|/)gradients(_\d+)?/", node.name))
        return node in starts or is_update(node) or is_gradient or node.op in _INITIALIZED

    aside, users = downstream(nodes, is_aside), consumers(nodes)
    effective = downstream(nodes, has_effect)
    initial_values = set(needed(nodes, [node.inputs[1].node for node in starts]))

    def is_leftover(node: Node) -> bool:
        """TensorFlow makes nodes for its own use, and leaves them in the graph if it then has none."""
        if node.op == "NoOp":
            return node.name not in effective
        if node.op in _SOURCES or node.name in initial_values or node.attrs.get("T") == "resource":
            return True
        return (trains and node.op in ("Shape", "ReadVariableOp")) or bool(_OWN_NAMES.search(node.name))

    ends = [name for name in nodes if name not in aside and aside.issuperset(users[name])]
    return [name for name in ends if not is_leftover(nodes[name])] or ends or [n for n in nodes if not users[n]]


def weights(nodes: Nodes) -> set[str]:
    """The float constants that training may change: not scalars, and not the statistics of a batch norm."""
    statistics = [port for node in nodes.values() if node.op.startswith("FusedBatchNorm") for port in node.inputs[3:]]
    statistics += [port for node in nodes.values() if node.op == "Rsqrt" for port in node.inputs]
    passing = ("Identity", "Cast", "Reshape", "Add", "AddV2")

    def behind(name: str) -> list[str]:
        return [port.node for port in nodes[name].inputs] if nodes[name].op in passing else []

    fixed = set(reached([port.node for port in statistics], behind))
    return {
        name
        for name, node in nodes.items()
        if node.op == "Const" and name not in fixed and (value := node.attrs.get("value"))
        if value.dtype.startswith("float") and value.shape and math.prod(value.shape)
    }


def variable_behind(nodes: Nodes, port: Port) -> Port:
    """The variable, or the parameter of a function, to which a handle or a reference leads."""
    return origin(nodes, port, (*REFERENCE_WRITES, *LOOPS))
