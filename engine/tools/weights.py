"""A graph's weights: its variables, and the constants that an imported or frozen model has in their place."""

from __future__ import annotations

from collections.abc import Iterator

from tfl.engine.graph.nodes import Graph, Node, Ref, needed_by
from tfl.engine.graph.warnings import roots
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.ir import Tensor
from tfl.graphio.data.tensors.floats import is_float


def _constants(graph: Graph) -> Iterator[tuple[Node, Tensor]]:
    """Those that a step reads. An importer writes a small weight out, so a graph with stored weights counts those."""
    nodes = needed_by(roots(graph))
    has_stored = graph.document.source.imported or any(node.op.name == "load" for node in nodes)
    for node in nodes if has_stored else ():
        is_data = node.op.name == "load" or (node.op.name == "constant" and not node.inputs)
        if is_data and isinstance(node.result, Tensor) and node.result.rank and not is_symbolic(node.result.size):
            yield node, node.result


def constant_weights(graph: Graph) -> list[Node]:
    """Floats, and the bytes or words of quantized weights. Other integers are sizes and indices."""
    decoded = [node for node in graph.nodes if node.op.name == "dequantize" and isinstance(node.result, Tensor)]
    plain = [node for node, x in _constants(graph) if is_float(x.dtype) or x.dtype.name in ("int8", "uint8")]
    return plain + decoded


def element_count(node: Node) -> int | None:
    result = Ref(node).checked
    return result.size if isinstance(result, Tensor) and not is_symbolic(result.size) else None


def parameter_count(graph: Graph) -> int:
    return sum(element_count(node) or 0 for node in (*graph.variables.values(), *constant_weights(graph)))


def stored_bytes(graph: Graph) -> int:
    """Of all its variables and constants."""
    variables = [Ref(node).checked for node in graph.variables.values() if element_count(node)]
    return sum(x.nbytes for x in (*variables, *(x for _, x in _constants(graph))))
