"""Which of a graph's nodes get a box. A weight is drawn inside the op that uses it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tfl.graphio.limits import MAX_NESTING
from tfl.graphio.reports.drawing.scopes import DrawnNode

# An op of an imported model may become several. These are what it is about, even where another costs more.
_MAIN_OPS = (
    "conv",
    "depthwise",
    "matmul",
    "einsum",
    "scan",
    "while_loop",
    "cond",
    "gather",
    "resize",
    "max_pool",
    "avg_pool",
)


class Picture(NamedTuple):
    nodes: list[DrawnNode]
    weights: list[DrawnNode]


def weight_text(weight: DrawnNode) -> str:
    word = re.split(r"[./:]", weight.name)[-1] if weight.label == weight.op else weight.label
    return f"{word} {weight.shape_text}".strip()


def picture_of(nodes: Sequence[DrawnNode], is_imported: bool) -> Picture:
    if not is_imported:
        return _with_weights_inside(nodes, _plain_weights(nodes))
    nodes = _whole_ops(nodes)
    picture = _with_weights_inside(nodes, lambda node: node.is_steady and node.kind != "output")
    weights = [node._replace(label=_weight_label(node.name)) for node in picture.weights]
    return Picture(_in_scopes_by_path(picture.nodes), weights)


def _weight_label(name: str) -> str:
    """Exporters number the weights that they have no name for."""
    word = re.split(r"[./:]", name)[-1]
    return word if re.fullmatch(r"[a-z_]{1,20}", word) else "weight"


def _plain_weights(nodes: Sequence[DrawnNode]) -> Callable[[DrawnNode], bool]:
    """Variables and loaded constants that something reads. One that is written out may be what a graph is about."""
    read = {name for node in nodes for name in node.inputs}
    waited_for = {name for node in nodes for name in node.after}
    return lambda node: node.op in ("variable", "load") and node.kind != "output" and node.name in read - waited_for


def _whole_ops(nodes: Sequence[DrawnNode]) -> list[DrawnNode]:
    """One node for each of the file's own. An importer names the steps of an op under its result."""
    names = {node.name for node in nodes}

    def home(node: DrawnNode) -> str:
        parent = node.owner.rpartition("/")[0]
        is_step = parent in names and node.kind not in ("variable", "input", "output") and node.op != "load"
        return parent if is_step else node.owner if node.owner in names else node.name

    homes, members = {node.name: home(node) for node in nodes}, defaultdict(list)
    homes = {name: homes[first] for name, first in homes.items()}
    homes = {name: first if homes[first] == first else name for name, first in homes.items()}
    for node in nodes:
        members[homes[node.name]].append(node)

    def outer(node: DrawnNode, sources: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(map(homes.__getitem__, sources)) if name != node.name]

    merged = []
    for node in (node for node in nodes if homes[node.name] == node.name):
        parts = members[node.name]
        main = max(
            reversed(parts), key=lambda part: (part.op.startswith(_MAIN_OPS), part.op != "add" and (part.flops or 0))
        )
        is_norm = {"moments", "batch_normalization"} <= {part.op for part in parts}
        merged.append(
            node._replace(
                op=node.op if node.is_steady else "normalize" if is_norm else main.op,
                inputs=outer(node, (name for part in parts for name in part.inputs)),
                after=outer(node, (name for part in parts for name in part.after)),
                flops=None if node.flops is None else sum(part.flops or 0 for part in parts),
                ms=sum(part.ms or 0 for part in parts) or None,
            )
        )
    return merged


def _with_weights_inside(nodes: Sequence[DrawnNode], is_hidden: Callable[[DrawnNode], bool]) -> Picture:
    """A hidden node passes on the weights that it is made from. Arithmetic on sizes has none, and just goes."""
    hidden: dict[str, list[str]] = {}
    for node in filter(is_hidden, nodes):
        is_data = node.kind in ("variable", "constant") and (node.op != "constant" or "float" in node.type)
        is_weight = node.op == "variable" or (is_data and bool(node.shape))
        hidden[node.name] = [node.name] if is_weight else [x for name in node.inputs for x in hidden.get(name, ())]
        hidden[node.name] = list(dict.fromkeys(hidden[node.name]))
    shown = [
        node._replace(
            inputs=[name for name in node.inputs if name not in hidden],
            after=[name for name in node.after if name not in hidden],
            weights=list(dict.fromkeys(weight for name in node.inputs for weight in hidden.get(name, ()))),
        )
        for node in nodes
        if node.name not in hidden
    ]
    inside = {name for node in shown for name in node.weights}
    return Picture(shown, [node for node in nodes if node.name in inside])


def _in_scopes_by_path(nodes: Sequence[DrawnNode]) -> list[DrawnNode]:
    """Exporters name a node by the path of its layer, as in `/layer1/conv1/Conv_output_0`. A layer of one node is that
    node, and one that holds a single other layer is joined with it."""

    def path_of(node: DrawnNode) -> tuple[str, ...]:
        outer, _, inner = (
            node.name.rpartition(".") if node.scope and "/" not in node.name.rpartition(".")[2] else ("", "", "")
        )
        is_in_loop = outer in names
        parts = [
            *(outer if is_in_loop else node.name).strip("/").split("/", MAX_NESTING),
            *([inner] if is_in_loop else ()),
        ]
        return (node.name,) if node.kind in ("input", "output") else tuple(parts)

    names = {node.name for node in nodes}
    paths = {node.name: path_of(node) for node in nodes}
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    sizes: dict[tuple[str, ...], int] = defaultdict(int)
    for path in paths.values():
        for depth in range(len(path)):
            children[path[:depth]].add(path[depth])
            sizes[path[:depth]] += 1
    inner = sum(node.kind not in ("input", "output") for node in nodes)

    def placed(node: DrawnNode) -> DrawnNode:
        *outer, last = path = paths[node.name]
        scope, joined = [], []
        for depth, part in enumerate(outer, 1):
            joined += [part] if sizes[path[:depth]] < inner else []  # The model's own name says nothing.
            if len(children[path[:depth]]) > 1 and joined:
                scope.append("/".join(joined))
                joined = []
        label = "/".join(joined) or (
            last if len(path) == 1 and "/" not in node.name else re.sub(r"_output_0$|:0$", "", last)
        )
        return node._replace(scope=tuple(scope), label=node.op if label.lower() == node.op else label)

    return list(map(placed, nodes))
