"""The Graph and its nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from tfl.engine.ops.registry import Op
from tfl.engine.ops.step import Variable
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Origin
from tfl.graphio.diagnostics import Diagnostic, Location, TflError, did_you_mean
from tfl.graphio.syntax.document import Document


class Pending(Enum):
    UNKNOWN = "unknown"  # The result of a node whose checks wait for a feed.


UNKNOWN = Pending.UNKNOWN


class CallSite(NamedTuple):
    block: str
    location: Location
    parent: CallSite | None


class Ref(NamedTuple):
    """A node's result, or one of several."""

    node: Node
    item: int | None = None

    @property
    def name(self) -> str:
        return self.node.name if self.item is None else f"{self.node.name}:{self.item}"

    @property
    def checked(self) -> Any:
        """The result as checking found it, with symbolic sizes."""
        result = self.node.result if self.item is None else self.node.result[self.item]
        return result.start if isinstance(result, Variable) else result


@dataclass(frozen=True)
class Dimension:
    name: str


@dataclass(eq=False)
class Body:
    """A block, expanded once for a `scan`, `while_loop` or `cond` to run."""

    is_loop: bool
    parent: Body | None
    parameters: list[Any] = field(default_factory=list)  # Each a Ref or a list of them.
    result: Any = None
    updates: list[Node] = field(default_factory=list)
    is_dead: bool = False  # A branch that constants or fixed sizes rule out, or a body inside one.

    @property
    def is_in_branch(self) -> bool:
        return not self.is_loop or (self.parent is not None and self.parent.is_in_branch)

    def is_within(self, other: Body | None) -> bool:
        return other is None or self is other or (self.parent is not None and self.parent.is_within(other))


# An argument is a literal, a Ref, a Dimension, a Body, or a list or slice of those.
Value = Any


class Node(Origin):
    __slots__ = ("after", "args", "body", "calls", "collections", "follows", "inputs", "op", "order", "owner", "result")

    def __init__(self, name: str, op: Op, args: dict[str, Value], location: Location | None = None) -> None:
        super().__init__(name, name, location)
        self.op = op
        self.args = args
        self.inputs: list[Ref] = refs_in(list(args.values()))
        self.after: tuple[Ref, ...] = ()
        self.follows: tuple[Node, ...] = ()  # Like `after`, but only for nodes that run anyway.
        self.collections: tuple[str, ...] = ()
        self.owner = name  # The named node in whose expression it stands.
        self.order: tuple[int, ...] = ()  # Its place in the file.
        self.calls: CallSite | None = None
        self.body: Body | None = None
        self.result: Any = UNKNOWN  # What checking found: a Tensor, a Variable, a list, or None.

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.name}>"

    @property
    def is_variable(self) -> bool:
        return self.op.name == "variable"

    @property
    def user_location(self) -> Location | None:
        """Its place in the user's files: for a node of a block that ships with tfl, the call."""
        return diagnostic_at(Diagnostic("", self.location), self.calls).location

    def needs(self) -> Iterable[Ref]:
        """What must run for this node to run. A variable's initial value is computed apart from any step."""
        if self.op.name == "variable":
            return ()
        if self.op.type_of:
            return (*refs_in([value for key, value in self.args.items() if key != self.op.type_of]), *self.after)
        return (*self.inputs, *self.after)


def placed_with(origin: Origin) -> Origin:
    """The variable that a node writes, or else the node itself."""
    target = origin.args.get("ref") if isinstance(origin, Node) and origin.op.name.startswith("assign") else None
    return origin.beside or (target.node if isinstance(target, Ref) else origin)


def asked_device(origin: Origin | None) -> str | None:
    return (origin.device or placed_with(origin).device) if origin else None


def is_automatic(name: str) -> bool:
    """Whether it is a name that tfl gives, to a result inside an expression or to a block's `return`."""
    return bool(re.search(r"(/\w+_\d+|\.return)$", name))


def refs_in(value: Value) -> list[Ref]:
    if isinstance(value, Ref):
        return [value]
    if isinstance(value, slice):
        return refs_in([value.start, value.stop, value.step])
    if isinstance(value, Body):
        return refs_in(value.result)
    found = []
    for item in value if isinstance(value, list) else ():
        if isinstance(item, Ref):
            found.append(item)
        elif not isinstance(item, (float, int)):
            found += refs_in(item)
    return found


def in_order(roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes that `roots` reach, each after all that it points to."""
    ordered: list[Node] = []
    entered: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for following in stack[-1][1]:
            if following not in entered:
                entered.add(following)
                stack.append((following, iter(edges(following))))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                ordered.append(finished)
    return ordered


def needed_by(roots: Iterable[Ref], fed: Container[Ref] = ()) -> list[Node]:
    """The nodes that run when `roots` are fetched."""
    return in_order(unfed(roots, fed), lambda node: unfed(node.needs(), fed))


def unfed(refs: Iterable[Ref], fed: Container[Ref]) -> list[Node]:
    return [ref.node for ref in refs if ref not in fed]


def diagnostic_at(diagnostic: Diagnostic, calls: CallSite | None) -> Diagnostic:
    """Adds the chain of block calls. A fault inside a block that ships with tfl is shown at the user's call."""
    while calls and diagnostic.location and diagnostic.location.source.shipped:
        diagnostic.notes = (f"inside the built-in block {calls.block}",)
        diagnostic.location, calls = calls.location, calls.parent
    while calls:
        diagnostic.notes += (f"in the block {calls.block}, called at {calls.location.with_column}",)
        calls = calls.parent
    return diagnostic


def error_at(origin: Origin | None, message: str, help: str | None = None, code: str = "error") -> TflError:
    if not isinstance(origin, Node):
        return TflError(message, help=help, code=code)
    return TflError.of([diagnostic_at(Diagnostic(message, origin.location, help, code, origin.owner), origin.calls)])


class Loader(Protocol):
    """Reads the files that a node names."""

    def __call__(self, node: Node, file: str, key: str | None) -> Array: ...

    def setting(self, node: Node, file: str, keys: Sequence[str], optional: bool) -> Array | None: ...


@dataclass(eq=False)
class Graph:
    document: Document
    load: Loader
    nodes: list[Node] = field(default_factory=list)  # Each after its inputs.
    names: dict[str, Ref] = field(default_factory=dict)
    variables: dict[str, Node] = field(default_factory=dict)
    dimensions: dict[str, Node] = field(default_factory=dict)  # With the first placeholder that names each.
    top_level: dict[str, Location] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # Top-level nodes that no other node uses.
    structural: set[Node] = field(default_factory=set)  # Their values decided what was built.
    settings: list[dict[str, Value]] = field(default_factory=list)  # The optimizer's, for each training phase.
    makes_up_classes: bool = False  # On made-up inputs, made-up classes stand in for those that training would find.
    has_strings: bool = True  # False for C, where `class_name` gives the number, and the header has the names.

    def find(self, name: str) -> Ref | None:
        if name in self.names:
            return self.names[name]
        base, _, suffix = name.rpartition(":")
        ref = self.names.get(base) if suffix.isdecimal() and len(suffix) < 10 else None
        if ref is None or ref.item is not None or not isinstance(ref.node.result, list):
            return ref if ref and int(suffix) == 0 else None
        if int(suffix) >= len(ref.node.result):
            return None
        item = ref.node.args["items"][int(suffix)] if ref.node.op.name == "list" else None
        return item if isinstance(item, Ref) else Ref(ref.node, int(suffix))

    def require(self, name: str, purpose: str, location: Location | None = None) -> Ref:
        """The tensor called `name`, which `purpose`, such as "--fetch", names."""
        ref = self.find(name)
        if ref is None:
            help = did_you_mean(
                name, (key for key, ref in self.names.items() if key == ref.node.label or "/" not in key)
            )
            raise TflError(f"{purpose} names {name}, and there is no such node", location, help, "unknown-name", name)
        if ref.node.body is not None:
            help = "use the result of the loop or cond"
            raise TflError(f"{purpose} names {name}, which exists only inside a loop or cond", location, help, "scope")
        return ref

    @property
    def outputs(self) -> list[str]:
        listed = self.document.outputs
        if listed is None:
            return self.unused
        is_null = self.top_level.keys() - self.names.keys()
        return list(dict.fromkeys(output.name for output in listed if output.name not in is_null))

    def placeholders(self, roots: Iterable[Ref], fed: Container[Ref] = ()) -> list[Node]:
        """The placeholders without a default that `roots` need, in file order."""
        found = [
            node for node in needed_by(roots, fed) if node.op.name == "placeholder" and node.args.get("default") is None
        ]
        return sorted(found, key=lambda node: node.order)

    def collection(self, name: str) -> list[Node]:
        if name in ("variables", "trainable_variables"):
            nodes = [node for node in self.variables.values() if name == "variables" or _is_trainable(node)]
        else:
            nodes = [node for node in self.nodes if name in node.collections]
        return sorted(nodes, key=lambda node: node.order)


def _is_trainable(node: Node) -> bool:
    return node.result.trainable if isinstance(node.result, Variable) else node.args.get("trainable") is not False
