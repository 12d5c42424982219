"""A GraphDef as plain data, on which the importer's passes work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfl.graphio.diagnostics import TflError

ARGUMENT = "_Arg"  # The op of a function's parameters.
LOOPS = ("While", "StatelessWhile")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
REFERENCE_WRITES = ("Assign", "AssignAdd", "AssignSub")  # Their result is the variable itself.


class Port(NamedTuple):
    """One of a node's results."""

    node: str
    item: int = 0


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: list[Port] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def sources(self) -> list[str]:
        return [*(port.node for port in self.inputs), *self.controls]

    @property
    def functions(self) -> list[Function]:
        return [value for value in self.attrs.values() if isinstance(value, Function)]


Nodes = dict[str, Node]


@dataclass(eq=False)
class Function:
    """The body of a loop or a branch."""

    nodes: Nodes
    arguments: list[str]
    results: list[Port]
    effects: list[str]  # Nodes that must run although no result needs them.

    @property
    def roots(self) -> list[str]:
        return [*(port.node for port in self.results), *self.effects]

    @property
    def unchanged(self) -> list[int]:
        """The positions of the arguments that a loop's body gives back as they came."""
        pairs = zip(self.arguments, self.results, strict=True)
        return [i for i, (argument, port) in enumerate(pairs) if origin(self.nodes, port).node == argument]


class Unsupported(Exception):
    """Something that tfl cannot express. Its text qualifies the op's name, as in "with dynamic_size"."""


def damaged(reason: str) -> TflError:
    return TflError(reason, code="damaged")


def reached(roots: Iterable[str], edges: Callable[[str], Iterable[str]]) -> list[str]:
    """The names that `roots` lead to, each after those that it points to, unless they form a cycle."""
    ordered: list[str] = []
    entered: set[str] = set()
    stack = [("", iter(roots))]
    while stack:
        following = next((name for name in stack[-1][1] if name not in entered), None)
        if following is None:
            ordered.append(stack.pop()[0])
        else:
            entered.add(following)
            stack.append((following, iter(edges(following))))
    return ordered[:-1]


def needed(nodes: Nodes, roots: Iterable[str]) -> list[str]:
    return reached(roots, lambda name: nodes[name].sources)


def consumers(nodes: Nodes) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {name: [] for name in nodes}
    for node in nodes.values():
        for source in node.sources:
            users[source].append(node.name)
    return users


def downstream(nodes: Nodes, is_start: Callable[[Node], bool]) -> set[str]:
    """The nodes that pass the test, and all that depend on them."""
    return set(reached([name for name, node in nodes.items() if is_start(node)], consumers(nodes).__getitem__))


def with_bodies(node: Node) -> Iterator[Node]:
    yield node
    for function in node.functions:
        for inner in function.nodes.values():
            yield from with_bodies(inner)


def unused_name(name: str, nodes: Nodes) -> str:
    while name in nodes:
        name += "_"
    return name


def origin(nodes: Nodes, port: Port, through: tuple[str, ...] = ()) -> Port:
    """Where a value comes from, behind the nodes that only pass it on."""
    for _ in nodes:  # A damaged file may hold a cycle.
        node = nodes[port.node]
        if node.op not in ("Identity", "IdentityN", *through) or port.item >= len(node.inputs):
            break
        port = node.inputs[port.item]
    return port
