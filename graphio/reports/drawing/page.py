"""One HTML file that explores a graph offline.

Graphviz lays out each scope once, with its inner scopes folded. The page unfolds one by stretching that layout.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from tfl.graphio.reports.drawing.graphviz import COLOURS, run_dot
from tfl.graphio.reports.drawing.scopes import DrawnNode, Scope, scope_tree

_POINTS = 72  # In an inch, Graphviz's unit.
_CHARACTER = 6.8
_LONGEST_LABEL = 36
Box = dict[str, Any]


def _box(title: str, subtitle: str, **what: Any) -> Box:
    title, subtitle = (
        text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…" for text in (title, subtitle)
    )
    width = 20 + max(len(title) * _CHARACTER * 1.1, len(subtitle) * _CHARACTER * 0.92)
    return {"title": title, "subtitle": subtitle, "w": round(width), "h": 38 if subtitle else 20, **what}


def _contents(
    scope: Scope, numbers: dict[Scope, int], nodes: Sequence[DrawnNode], index: dict[str, int]
) -> tuple[list[Box], list[Box]]:
    """A scope's boxes (its nodes, its inner scopes, and a stub for each outside input), and the edges between them."""
    boxes = [_box(node.label, node.subtitle, node=index[node.name]) for node in scope.nodes]
    box_of = {node.name: i for i, node in enumerate(scope.nodes)}
    for name, child in scope.children.items():
        inside = [node for part in child.walk() for node in part.nodes]
        result = next((node for node in inside if node.name == ".".join(child.path)), inside[-1])
        box_of |= dict.fromkeys((node.name for node in inside), len(boxes))
        boxes.append(_box(f"+ {name}", f"{len(inside)} nodes  {result.type}", scope=numbers[child]))
    edges: dict[tuple[int, int], bool] = {}
    for name, target in list(box_of.items()):
        node = nodes[index[name]]
        for source in (*node.inputs, *node.after):
            if source not in box_of and nodes[index[source]].kind == "variable":
                continue  # A model's weights, shared from elsewhere, would fill rows with stubs.
            if source not in box_of:
                box_of[source] = len(boxes)
                boxes.append(_box(source.removesuffix(".return"), "", stub=index[source]))
            if box_of[source] != target:
                edges[box_of[source], target] = edges.get((box_of[source], target), True) and source not in node.inputs
    return boxes, [{"from": source, "to": target, "dashed": dashed} for (source, target), dashed in edges.items()]


def _layout_request(boxes: list[Box], edges: list[Box]) -> str:
    sizes = [f"{i} [width={box['w'] / _POINTS:.3f}, height={box['h'] / _POINTS:.3f}];" for i, box in enumerate(boxes)]
    links = [f"{edge['from']} -> {edge['to']};" for edge in edges]
    style = 'ranksep=0.35; splines=polyline; node [shape=box, fixedsize=true, label=""];'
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


def page_text(title: str, nodes: Sequence[DrawnNode]) -> str:
    scopes, index = list(scope_tree(nodes).walk()), {node.name: i for i, node in enumerate(nodes)}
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
