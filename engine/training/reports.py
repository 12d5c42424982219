"""What a run leaves for people to look at: TensorBoard's events, and curves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.program.dims import is_symbolic
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.curves import draw_curves
from tfl.graphio.events import DrawnNode

RECORD_KEYS = ("step", "epoch", "validation")  # A metric with one of these names is logged as metrics/NAME.


def drawn_nodes(graph: Graph) -> Iterator[DrawnNode]:
    for node in graph.nodes:
        shape = declared_shape(Ref(node))
        inputs = [] if node.is_variable else [ref.node.name for ref in node.inputs]
        sizes = None if shape is None else [-1 if is_symbolic(size) else size for size in shape]
        yield DrawnNode(node.name, node.op.name, inputs, [ref.node.name for ref in node.after], sizes)


def curves_svg(records: Iterable[Mapping[str, Any]]) -> str:
    charts: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for line, values in (("training", record), ("validation", record.get("validation", {}))):
            for name, value in values.items():
                if name not in RECORD_KEYS:
                    charts[name][line].append((record["step"], float(value)))
    return draw_curves(charts)
