"""What is drawn: nodes, and the tree of scopes that their names put them in."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

TIMES = "\u00d7"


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
    owner: str  # The named node in whose expression it stands.
    is_steady: bool  # Constants, variables and shapes decide it.
    ms: float | None = None  # From a profile.
    weights: Sequence[str] = ()  # The variables and constants that are drawn inside it.

    @property
    def subtitle(self) -> str:
        """The shape of any other node is on the edges that leave it."""
        op = "" if self.label == self.op or self.kind in ("input", "variable") else self.op
        return f"{op}  {self.type}".strip() if self.kind != "op" else op

    @property
    def shape_text(self) -> str:
        """Short enough for an edge: without the usual type, and with the start of each long name."""
        text = re.sub(r"[A-Za-z]\w{7,}", lambda name: name[0][:5].rstrip("_"), self.type.partition("[")[2][:-1])
        dtype = "" if self.type.startswith("float32") else self.type.partition(" [")[0]
        return f"{dtype} {text.replace(', ', TIMES)}".strip()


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
