"""The DOT language, and Graphviz's `dot` program."""

from __future__ import annotations

import re
import shutil
import subprocess

from tfl.graphio.diagnostics import TflError
from tfl.graphio.reports.drawing.picture import Picture, weight_text
from tfl.graphio.reports.drawing.scopes import Scope, scope_tree

COLOURS = {"input": "#dbeafe", "variable": "#fef3c7", "constant": "#f3f4f6", "output": "#dcfce7", "op": "#ffffff"}
_SECONDS = 120


def run_dot(text: str, format: str) -> str:
    program = shutil.which("dot")
    if program is None:
        help = (
            "install Graphviz (apt install graphviz, brew install graphviz, "
            "or conda install graphviz), or write a .dot file"
        )
        raise TflError(
            "drawing needs Graphviz's program dot, which is not on the PATH", help=help, code="missing-program"
        )
    try:
        done = subprocess.run([program, f"-T{format}"], input=text.encode(), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise TflError(
            f"Graphviz could not lay this graph out in {_SECONDS} s",
            help="draw a part of it, with --fetch",
            code="limit",
        ) from None
    if done.returncode:
        raise TflError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()[:300]}", code="missing-program")
    return done.stdout.decode()


def _quoted(*lines: str) -> str:
    """A label in which nothing is an escape, an entity or markup."""
    escaped = [
        re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", line[:200])
        .replace("\\", "\\\\")
        .replace('"', '\\"')
        .replace("&", "&amp;")
        for line in lines
    ]
    return '"' + "\\n".join(escaped) + '"'


def dot_text(picture: Picture) -> str:
    ids = {node.name: f"n{i}" for i, node in enumerate(picture.nodes)}
    by_name = {node.name: node for node in (*picture.weights, *picture.nodes)}
    lines = [
        "digraph tfl {",
        '  graph [fontname="Helvetica", fontsize=11, style=rounded, '
        'color="#9ca3af", labeljust=l, ranksep=0.25, newrank=true];',
        '  node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", color="#6b7280"];',
        '  edge [color="#6b7280", arrowsize=0.6, fontname="Helvetica", fontsize=9, fontcolor="#4b5563"];',
    ]

    def write(scope: Scope, indent: str) -> None:
        for node in scope.nodes:
            label = _quoted(
                node.label, *filter(None, [node.subtitle]), *(weight_text(by_name[x]) for x in node.weights)
            )
            lines.append(
                f"{indent}{ids[node.name]} [label={label}, tooltip={_quoted(node.name)}, "
                f'fillcolor="{COLOURS[node.kind]}"];'
            )
        for name, child in scope.children.items():
            lines.append(f"{indent}subgraph cluster_{len(lines)} {{ label={_quoted(name)};")
            write(child, indent + "  ")
            lines.append(f"{indent}}}")

    write(scope_tree(picture.nodes), "  ")
    for node in picture.nodes:
        for source in map(by_name.__getitem__, node.inputs):
            shape = f" [label={_quoted(f' {source.shape_text}')}]" if source.kind == "op" else ""
            lines.append(f"  {ids[source.name]} -> {ids[node.name]}{shape};")
        lines += [f"  {ids[name]} -> {ids[node.name]} [style=dashed];" for name in node.after]
    return "\n".join([*lines, "}\n"])
