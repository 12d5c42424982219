"""Where an expression stands while it is expanded: its block call, its node, and what the calls around it carry."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from tfl.engine.graph.definition_order import Fiber
from tfl.engine.graph.nodes import Body, CallSite, Ref, Value
from tfl.graphio.diagnostics import SourceFile
from tfl.graphio.syntax.definitions import Block
from tfl.graphio.syntax.document import Document, parse_document
from tfl.graphio.syntax.expressions import Name


class Failure(Enum):
    FAILED = "failed"  # The value of whatever had an error, so that one mistake is reported once.


FAILED = Failure.FAILED


class Naming(NamedTuple):
    """A node's or scope's full name, and the name that its variables go under, which `scope=` can change."""

    name: str
    shared: str

    def child(self, part: str, separator: str = ".") -> Naming:
        name, shared = self
        return Naming(f"{name}{separator}{part}" if name else part, f"{shared}{separator}{part}" if shared else part)


class Binding(NamedTuple):
    fiber: Fiber
    item: int | None = None  # Which of the names in `q, r: ...` it is.


@dataclass(eq=False)
class Frame:
    """One call of a block, or the top level of a file."""

    document: Document
    scope: Naming
    parameters: Mapping[str, Value] = field(default_factory=dict)
    calls: CallSite | None = None
    blocks: tuple[Block, ...] = ()  # Those being called, outermost first.
    bindings: dict[str, Binding] = field(default_factory=dict)


@dataclass(eq=False)
class Owner:
    """The named node whose expression is being expanded. It hands out the names inside it."""

    path: Naming
    order: tuple[int, ...]
    scope_taken: bool = False
    counts: dict[str, int] = field(default_factory=dict)

    def next(self, what: str) -> str:
        count = self.counts[what] = self.counts.get(what, 0) + 1
        return f"{what}_{count}"

    def next_order(self) -> tuple[int, ...]:
        count = self.counts[""] = self.counts.get("", 0) + 1
        return (*self.order, count)


class Place(NamedTuple):
    frame: Frame
    owner: Owner
    after: tuple[Ref, ...] = ()
    device: str | None = None
    body: Body | None = None
    locals: Mapping[str, Value] = {}  # A comprehension's variables.
    copies: int = 1  # About how often the loops and calls around it will expand this expression.
    alike: Mapping[str, int] = {}  # The functions that its block, or its branch of a conditional, calls several times.

    def repeated(self, count: int) -> Place:
        return self._replace(copies=self.copies * count) if count > 1 else self


@dataclass(frozen=True)
class Word:
    """A bare word passed to a block. It is read where the block uses it: as a node, a type, a padding, ...."""

    name: Name
    place: Place


def has_failed(value: Value) -> bool:
    kind = type(value)
    if kind is slice:
        return has_failed([value.start, value.stop, value.step])
    if kind is Body:
        return has_failed(value.result)
    return value is FAILED or (kind is list and any(map(has_failed, value)))


@functools.cache
def shipped_blocks() -> Document:
    return parse_document(SourceFile("<built-in>", Path(__file__).with_name("blocks.yaml").read_text("utf-8"), True))
