"""One HTML file that explores a graph offline.

Graphviz lays out each scope once, with its inner scopes folded. The page unfolds one by stretching that layout.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from tfl.graphio.diagnostics import counted
from tfl.graphio.reports.drawing.graphviz import COLOURS, run_dot
from tfl.graphio.reports.drawing.picture import Picture, weight_text
from tfl.graphio.reports.drawing.repeats import REPEATED, with_repeats_folded
from tfl.graphio.reports.drawing.scopes import DrawnNode, Scope, scope_tree

_POINTS = 72  # In an inch, Graphviz's unit.
_CHARACTER = 6.8
_LONGEST_LABEL = 48
_ROW = 14  # The height of a line below the title. page.html has the same.
_MOST_WEIGHTS = 6  # In one box. The panel lists them all.
Box = dict[str, Any]


def _cut(text: str) -> str:
    """A name's end says the most."""
    return text if len(text) <= _LONGEST_LABEL else "…" + text[1 - _LONGEST_LABEL :]


def _box(title: str, subtitle: str, weights: Sequence[tuple[int, str]] = (), **what: Any) -> Box:
    title, subtitle, weights = _cut(title), _cut(subtitle), [(number, _cut(text)) for number, text in weights]
    lines = [subtitle] * bool(subtitle) + [text for _, text in weights]
    width = 20 + max(len(title) * _CHARACTER * 1.1, max(map(len, lines), default=0) * _CHARACTER)
    return {
        "title": title,
        "subtitle": subtitle,
        "weights": weights,
        "w": round(width),
        "h": 24 + _ROW * len(lines),
        **what,
    }


def _summary(inside: Sequence[DrawnNode]) -> str:
    """What a folded scope does: its costliest ops, or else those that it has most of."""
    flops, counts = Counter[str](), Counter(node.op for node in inside)
    for node in inside:
        flops[node.op] += node.flops or 0
    main = sorted(counts, key=lambda op: (-flops[op], -counts[op]))[0]
    return f"{counted(len(inside), 'node')}, {counts[main]} {main}"


def _contents(
    scope: Scope, numbers: dict[Scope, int], nodes: Sequence[DrawnNode], index: dict[str, int]
) -> tuple[list[Box], list[Box]]:
    """A scope's boxes (its nodes, its inner scopes, and a stub for each outside input), and the edges between them."""
    boxes = []
    for node in scope.nodes:
        weights = [(index[name], weight_text(nodes[index[name]])) for name in node.weights[:_MOST_WEIGHTS]]
        boxes.append(_box(node.label, node.subtitle, weights, node=index[node.name]))
    box_of = {node.name: i for i, node in enumerate(scope.nodes)}
    for name, child in scope.children.items():
        inside = [node for part in child.walk() for node in part.nodes]
        box_of |= dict.fromkeys((node.name for node in inside), len(boxes))
        boxes.append(_box(f"+ {name}", _summary(inside), scope=numbers[child], repeats=REPEATED in name))
    edges: dict[tuple[int, int], Box] = {}
    for name, target in list(box_of.items()):
        node = nodes[index[name]]
        for source in (*node.inputs, *node.after):
            if source not in box_of:
                box_of[source] = len(boxes)
                boxes.append(
                    _box(
                        nodes[index[source]].label if "/" in source else source.removesuffix(".return"),
                        "",
                        stub=index[source],
                    )
                )
            if box_of[source] != target:
                edge = edges.setdefault(
                    (box_of[source], target), {"from": box_of[source], "to": target, "dashed": True}
                )
                edge["dashed"] &= source not in node.inputs
                if source in node.inputs and nodes[index[source]].kind == "op" and "stub" not in boxes[edge["from"]]:
                    edge.setdefault("shape", _cut(nodes[index[source]].shape_text))
    return boxes, list(edges.values())


def _layout_request(boxes: list[Box], edges: list[Box]) -> str:
    sizes = [f"{i} [width={box['w'] / _POINTS:.3f}, height={box['h'] / _POINTS:.3f}];" for i, box in enumerate(boxes)]
    links = [f"{edge['from']} -> {edge['to']};" for edge in edges]
    style = 'ranksep=0.42; nodesep=0.45; splines=polyline; node [shape=box, fixedsize=true, label=""];'
    return f"digraph {{ {style} {' '.join(sizes + links)} }}\n"


def _apply_layout(layout: str, boxes: list[Box], edges: list[Box]) -> None:
    """Reads Graphviz's plain format, in which y grows upwards."""
    by_ends = {(edge["from"], edge["to"]): edge for edge in edges}
    (_, _, _, height), *rows = (line.split() for line in layout.strip().splitlines())

    def point(x: str, y: str) -> list[float]:
        return [round(float(x) * _POINTS, 1), round((float(height) - float(y)) * _POINTS, 1)]

    for kind, *fields in rows:
        if kind == "node":
            boxes[int(fields[0])].update(zip("xy", point(*fields[1:3]), strict=True))
        else:  # Every third point of a spline lies on it. The page joins the ends to the boxes itself.
            numbers = fields[3 : 3 + 2 * int(fields[2])]
            by_ends[int(fields[0]), int(fields[1])]["via"] = [
                point(*numbers[i : i + 2]) for i in range(6, len(numbers) - 2, 6)
            ]


def page_text(title: str, picture: Picture) -> str:
    nodes = [*picture.nodes, *picture.weights]
    scopes, index = (
        list(scope_tree(with_repeats_folded(picture.nodes)).walk()),
        {node.name: i for i, node in enumerate(nodes)},
    )
    numbers = {scope: i for i, scope in enumerate(scopes)}
    contents = [_contents(scope, numbers, nodes, index) for scope in scopes]
    layouts = run_dot("".join(_layout_request(*content) for content in contents), "plain").split("stop\n")
    for layout, content in zip(layouts, contents, strict=False):
        _apply_layout(layout, *content)
    data = {
        "colours": COLOURS,
        "nodes": [node._asdict() for node in nodes],
        "scopes": [
            {"name": ".".join(s.path), "boxes": boxes, "edges": edges}
            for s, (boxes, edges) in zip(scopes, contents, strict=True)
        ],
    }
    start, middle, end = Path(__file__).with_name("page.html").read_text("utf-8").split("@@")
    # With every < escaped, no name can end the script element.
    return start + escape(title) + middle + json.dumps(data).replace("<", "\\u003c") + end
