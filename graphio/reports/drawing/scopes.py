"""What is drawn: nodes, and the tree of scopes that their names put them in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class DrawnNode(NamedTuple):
    name: str
    scope: tuple[str, ...]
    label: str
    op: str
    kind: str  # input, variable, constant, output or op
    type: str
    shape: Sequence[int] | None  # With -1 for a size that is not fixed.
    inputs: Sequence[str]
    after: Sequence[str]
    device: str | None
    flops: int | None
    bytes: int | None
    place: str
    line: str

    @property
    def subtitle(self) -> str:
        return self.type if self.label == self.op or self.kind in ("input", "variable") else f"{self.op}  {self.type}"


@dataclass(eq=False)
class Scope:
    path: tuple[str, ...]
    children: dict[str, Scope] = field(default_factory=dict)
    nodes: list[DrawnNode] = field(default_factory=list)

    def walk(self) -> Iterator[Scope]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def scope_tree(nodes: Sequence[DrawnNode]) -> Scope:
    root = Scope(())
    for node in nodes:
        scope = root
        for part in node.scope:
            scope = scope.children.setdefault(part, Scope((*scope.path, part)))
        scope.nodes.append(node)
    return root
