"""Adds nodes to a graph that is being expanded: names them, checks them, and collects the errors."""

from __future__ import annotations

from typing import Any

from tfl.engine.graph.loaded_arrays import LoadedArrays
from tfl.engine.graph.nodes import UNKNOWN, Body, Graph, Node, Ref, Value, diagnostic_at, needed_by, refs_in
from tfl.engine.graph.scopes import FAILED, Naming, Place, has_failed
from tfl.engine.graph.tracer import Tracer
from tfl.engine.ops.arguments import CONVERTERS
from tfl.engine.ops.registry import OPS
from tfl.engine.ops.step import Variable
from tfl.engine.program.dims import NotKnownYet, format_shape, is_symbolic, shapes_differ
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.program.errors import OpError
from tfl.graphio.diagnostics import Diagnostic, Location, TflError
from tfl.graphio.limits import MAX_NODES
from tfl.graphio.syntax.document import Document

MOST_ERRORS = 100
_FORECAST_MARGIN = 2  # The copies of a place need not all be as large as the first.


class GiveUp(Exception):
    """There is no point in expanding further."""


class GraphBuilder:
    def __init__(self, document: Document) -> None:
        self.graph = Graph(document, LoadedArrays(document))
        self.tracer = Tracer(self.graph)
        self.errors: list[Diagnostic] = document.errors[:MOST_ERRORS]
        self.reserved: set[str] = set()  # Names that definitions will take, which automatic names must avoid.
        self._reported: set[object] = set()
        self._size = self._turns = 0

    def report(self, error: TflError, place: Place | None = None) -> Value:
        for diagnostic in error.diagnostics:
            if place and diagnostic.node is None:
                diagnostic.node = place.owner.path.name
                diagnostic_at(diagnostic, place.frame.calls)
            # A mistake in a block is one mistake, however often the block is called.
            if (diagnostic.location, diagnostic.code) not in self._reported:
                self._reported.add((diagnostic.location, diagnostic.code))
                self.errors.append(diagnostic)
        if len(self.errors) >= MOST_ERRORS or error.first.code == "limit":
            raise GiveUp
        return FAILED

    def expect(self, count: int, location: Location, place: Place) -> None:
        """Refuses at once if `count` more nodes, here or at each copy of this place, would pass the limit."""
        if self._size + count > MAX_NODES or count * place.copies > _FORECAST_MARGIN * MAX_NODES:
            raise _too_many_nodes(location)

    def take_turn(self, location: Location) -> None:
        """Counts a block call or a comprehension's item, which takes time even if it makes no node."""
        self._turns += 1
        if self._turns > MAX_NODES:
            raise _too_many_nodes(location)

    def automatic_name(self, place: Place, op: str) -> Naming:
        while True:
            naming = place.owner.path.child(place.owner.next(op), "/")
            if naming.name not in self.reserved and naming.name not in self.graph.names:
                return naming

    def add(self, op: str, args: dict[str, Value], location: Location, place: Place, name: str | None = None) -> Value:
        """A new node's result: a Ref, or a list of them."""
        if has_failed(list(args.values())):
            return FAILED
        self.expect(1, location, place)
        self._size += 1
        node = Node(name or self.automatic_name(place, op).name, OPS[op], args, location)
        if name is None and location.width and not location.source.shipped:
            start = location.column - 1
            text = location.source.line(location.line)[start : start + min(location.width, 41)]
            node.label = text if len(text) <= 40 else text[:37] + "..."
        node.owner, node.order, node.calls = name or place.owner.path.name, place.owner.next_order(), place.frame.calls
        node.device = place.device
        if not node.is_variable:
            node.after, node.body = place.after, place.body
            self._check_reach(node)
        node.result = self.tracer.trace(node)
        if node.result is UNKNOWN and node.op.name == "load":  # Or a rewritten graph could not take its files along.
            help = "to choose the data while running, use a placeholder and --feed NAME=@FILE"
            raise TflError("what load reads must be known while the graph is built", node.location, help, "not-static")
        self.graph.nodes.append(node)
        self.graph.names.setdefault(node.name, Ref(node))
        return self.results(Ref(node))

    @staticmethod
    def results(ref: Ref) -> Value:
        if ref.item is None and ref.node.op.name == "list":  # Also while its checks wait for a feed.
            return ref.node.args["items"]
        result = ref.node.result if ref.item is None else None
        return [Ref(ref.node, i) for i in range(len(result))] if isinstance(result, list) else ref

    @staticmethod
    def _check_reach(node: Node) -> None:
        if not any(ref.node.body for ref in (*node.inputs, *node.after)):
            return
        for ref in refs_in([value for value in node.args.values() if not isinstance(value, Body)] + list(node.after)):
            if ref.node.body and not (node.body and node.body.is_within(ref.node.body)):
                message = f"{ref.node.label} exists only inside its loop or cond"
                raise TflError(message, node.location, "return it from the block, as part of the state", "scope")

    def add_variable(self, args: dict[str, Value], location: Location, place: Place, naming: Naming) -> Value:
        """A new variable, or the one that an earlier call with the same scope made."""
        first = self.graph.variables.get(naming.shared)
        ref = self.add("variable", args, location, place, naming.shared)
        if ref is FAILED:
            return ref
        if first is None:
            self.graph.variables[naming.shared] = ref.node
        else:
            self.graph.nodes.pop()
            self.tracer.step.variables[first.name] = first.result
            _check_shareable(first, ref.node)
            first.order, ref = min(first.order, ref.node.order), Ref(first)
        self.graph.names.setdefault(naming.name, ref)
        return ref

    def static(self, value: Value, kind: str, what: str, location: Location) -> Any:
        """A value that decides what is built, such as the count of a `repeat`."""
        help = "it may depend on literals and fixed sizes; to choose while running, use where or cond"
        unknown = TflError(f"{what} must be known while the graph is built", location, help, "not-static")
        try:
            result = CONVERTERS[kind](self.tracer.resolve(value), what)
        except NotKnownYet:
            raise unknown from None
        except OpError as error:
            raise (unknown if error.help else TflError(error.sentence("this"), location, code=error.code)) from None
        if is_symbolic(result):
            raise unknown
        self.graph.structural.update(needed_by(refs_in(value)))
        return result


def _too_many_nodes(location: Location) -> TflError:
    help = "loop with scan or while_loop, whose block is expanded only once"
    return TflError(f"the graph expands to more than the limit of {MAX_NODES:,} nodes", location, help, "limit")


def _check_shareable(first: Node, second: Node) -> None:
    if UNKNOWN in (first.result, second.result):
        return
    assert isinstance(first.result, Variable)
    a, b = first.result.start, second.result.start
    if a.dtype != b.dtype or shapes_differ(a.shape, b.shape):
        kinds = [f"{dtype_name(x.dtype)} {format_shape(x.shape)}" for x in (a, b)]
        message = f"the shared variable {first.name} is {kinds[0]} in one call and {kinds[1]} in another"
        raise TflError(message, second.location, "give the calls the same sizes, or scopes of their own", "shape")
