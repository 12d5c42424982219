"""The `unsupported` nodes of an imported graph. They stop only the steps that need them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tfl.engine.graph.nodes import Graph, Node, Ref, needed_by
from tfl.engine.program.dtypes import Array, dtype_name
from tfl.graphio.diagnostics import Diagnostic, TflError, counted, listed, notify

_HELP = "fetch an earlier tensor, or feed or --set these; docs/importing.md and docs/graphdef.md list what is covered"


def is_gap(node: Node) -> bool:
    return node.op.name == "unsupported"


def _described(graph: Graph, gaps: Sequence[Node]) -> Diagnostic:
    """One list of them all. A gap that has no text is a node that could not be read because of a gap before it."""
    places: dict[str, list[str]] = defaultdict(list)
    for node in gaps:
        for what in filter(None, node.args["what"].split("; ")):
            places[what].append(node.name)
    places = places or {"an op on a tensor whose type it cannot tell": [node.name for node in gaps]}
    entries = [
        what if len(names) == 1 else f"{what} ({counted(len(names), 'time')})" for what, names in sorted(places.items())
    ]
    notes = tuple(f"{what}: {listed(dict.fromkeys(names), most=3)}" for what, names in sorted(places.items()))
    message = f"{graph.document.source.path} uses what tfl does not support: {'; '.join(entries)}"
    return Diagnostic(message, None, _HELP, "unsupported", gaps[0].name, notes)


def _fills(ref: Ref, value: Array) -> bool:
    return not is_gap(ref.node) or ref.node.args.get("fed_as") in (None, dtype_name(value.dtype))


def require_supported(graph: Graph, fetches: Iterable[Ref], feeds: Mapping[Ref, Array] = {}) -> None:
    if not any(map(is_gap, graph.nodes)):
        return
    fed = {ref for ref, value in feeds.items() if _fills(ref, value)}
    if gaps := list(filter(is_gap, needed_by(fetches, fed))):
        raise TflError.of([_described(graph, gaps)])


def warn_of_gaps(graph: Graph) -> None:
    """For the commands that run nothing."""
    if gaps := list(filter(is_gap, graph.nodes)):
        diagnostic = _described(graph, gaps)
        diagnostic.severity, diagnostic.help = "warning", None
        notify(diagnostic)
