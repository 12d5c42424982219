"""A graph as people want to see it: in a summary, or in a drawing."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfl.engine.graph.nodes import UNKNOWN, Graph, Node, Ref, is_automatic, needed_by, refs_in
from tfl.engine.graph.warnings import roots
from tfl.engine.ops.step import Variable
from tfl.engine.program.dims import format_shape, is_symbolic
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.program.elementwise import settle
from tfl.engine.program.ir import Known, Tensor
from tfl.engine.program.sizes import Formula
from tfl.engine.runtime.feeds import declared_dtype, declared_shape
from tfl.engine.tools.node_costs import Costs, measure, totals
from tfl.engine.tools.synthetic_inputs import dimension_sizes
from tfl.graphio.limits import MAX_NESTING
from tfl.graphio.reports.drawing.scopes import DrawnNode

_KINDS = {
    "placeholder": "input",
    "variable": "variable",
    "literal": "constant",
    "constant": "constant",
    "load": "constant",
    "dequantize": "constant",
}


def _tensor(name: str, ref: Ref) -> dict[str, Any]:
    shape, result = declared_shape(ref), ref.checked
    dtype = settle(result).dtype if isinstance(result, Tensor) else declared_dtype(ref)
    sizes = None if shape is None else [format_shape([size])[1:-1] if is_symbolic(size) else size for size in shape]
    return {"name": name, "dtype": None if dtype is None else dtype_name(dtype), "shape": sizes}


def summarize(graph: Graph, dims: Mapping[str, int]) -> dict[str, Any]:
    variables = []
    for node in graph.collection("variables"):
        size = node.result.start.size if isinstance(node.result, Variable) else None
        count = None if is_symbolic(size) else size
        variables.append(
            _tensor(node.name, Ref(node)) | {"count": count, "trainable": getattr(node.result, "trainable", True)}
        )
    outputs = [(name, graph.require(name, "outputs")) for name in graph.outputs]
    items = [
        (f"{name}:{i}", graph.find(f"{name}:{i}"))
        for name, ref in outputs
        if isinstance(ref.checked, list)
        for i in range(len(ref.checked))
    ]
    placeholders = sorted((node for node in graph.nodes if node.op.name == "placeholder"), key=lambda node: node.order)
    return {
        "name": graph.document.name,
        "description": graph.document.description,
        "inputs": [_tensor(node.name, Ref(node)) for node in placeholders],
        "outputs": [_tensor(name, ref) for name, ref in outputs + items if ref and not isinstance(ref.checked, list)],
        "variables": variables,
        "trainable_parameters": sum(variable["count"] or 0 for variable in variables if variable["trainable"]),
        "dimensions": dimension_sizes(graph, dims),
        **totals(graph, dims),
    }


def _plain(size: Any) -> Any:
    """Of sizes that were broadcast together, the first stands for all."""
    name = getattr(size, "name", None)
    return _plain(name.operands[0]) if isinstance(name, Formula) and name.function == "broadcast" else size


def _type_text(result: Any) -> str:
    result = result.start if isinstance(result, Variable) else result
    if isinstance(result, Tensor):
        return f"{dtype_name(settle(result).dtype)} {format_shape(map(_plain, result.shape))}"
    return f"{len(result)} results" if isinstance(result, list) else "?" if result is UNKNOWN else "null"


def _is_detail(node: Node) -> bool:
    """Arithmetic on sizes and literals that no one named, which would only clutter a drawing."""
    unnamed = is_automatic(node.name) or bool(
        node.calls and node.location and node.location.source.shipped and "." in node.name
    )
    return unnamed and isinstance(node.result, Tensor) and node.result.known == Known.ALWAYS and node.result.weak


def _only_computes(node: Node) -> bool:
    return node.op.family not in ("Random", "State", "Control", "Checks") and node.op.name not in (
        "placeholder",
        "body_input",
    )


def _home(name: str) -> str:
    return name.rpartition(".")[0]


def drawn_roots(graph: Graph) -> list[Ref]:
    """The outputs and what is trained, but not the optimizer's settings."""
    settings = set(refs_in([list(values.values()) for values in graph.settings]))
    return [ref for ref in roots(graph) if ref not in settings and not ref.node.body]


def drawn_nodes(graph: Graph, wanted: Sequence[Ref], dims: Mapping[str, int] | None = None) -> list[DrawnNode]:
    """The nodes that `wanted` need. With `dims`, their costs too."""
    needed = needed_by(wanted)
    nodes = [node for node in needed if not _is_detail(node)]
    costs: Costs | None = None if dims is None else measure(graph, wanted, dims)
    shown, outputs = set(nodes), {ref.node for name in graph.outputs if (ref := graph.find(name))}
    scopes = {node.owner[: dot.start()] for node in nodes for dot in re.finditer(r"\.(?!return$)", node.owner)}

    steady: set[Node] = set()
    for node in needed:
        is_fixed = isinstance(node.result, Tensor) and node.result.known == Known.ALWAYS
        is_derived = _only_computes(node) and node.inputs and all(ref.node in steady for ref in node.needs())
        steady |= {node} if is_fixed or is_derived or node.is_variable else set()

    # A variable that `scope=` put where nothing is computed is drawn beside its first user.
    busy = {_home(node.owner) for node in nodes if not node.is_variable}
    users = sorted(nodes, key=lambda node: node.body is not None)
    first_user = {ref.node: node for node in reversed(users) for ref in node.needs()}

    def drawn(node: Node) -> DrawnNode:
        owner = (first_user.get(node, node) if node.is_variable and _home(node.name) not in busy else node).owner
        owner, at, shape = owner.removesuffix(".return"), node.user_location, declared_shape(Ref(node))
        scope = owner if owner in scopes else owner.rpartition(".")[0]
        inputs = [ref.node for ref in node.needs() if ref not in node.after]
        return DrawnNode(
            name=node.name,
            scope=tuple(scope.split(".", MAX_NESTING)) if scope else (),
            label=node.op.name if is_automatic(node.name) else node.name.rpartition(".")[2],
            op=node.op.name,
            kind="output" if node in outputs else _KINDS.get(node.op.name, "op"),
            type=_type_text(node.result),
            shape=None if shape is None else [-1 if is_symbolic(size) else size for size in shape],
            inputs=list(dict.fromkeys(other.name for other in inputs if other in shown)),
            after=list(dict.fromkeys(ref.node.name for ref in node.after if ref.node in shown)),
            device=node.device,
            flops=costs and costs.flops[node],
            bytes=costs and costs.bytes.get(node, 0),
            place=str(at or ""),
            line=at.source.line(at.line).strip()[:400] if at and not at.source.imported else "",
            owner=node.owner,
            is_steady=node in steady,
        )

    return [drawn(node) for node in nodes]
