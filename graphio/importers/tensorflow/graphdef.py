"""From a GraphDef file or a SavedModel to the data of a graph file."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import read_bytes
from tfl.graphio.importers.formats import Imported
from tfl.graphio.importers.tensorflow import roles
from tfl.graphio.importers.tensorflow.nodes import Nodes, Port, damaged
from tfl.graphio.importers.tensorflow.parser import nodes_of, parse_graph
from tfl.graphio.importers.tensorflow.rules import RULES
from tfl.graphio.importers.tensorflow.saved_model import is_saved_model, read_saved_model
from tfl.graphio.importers.tensorflow.scope import MISTAKES, Model, Scope
from tfl.graphio.importers.tensorflow.switch_merge import lift_control_flow


def import_model(path: Path, roots: tuple[Path, ...], trainable: bool) -> Imported:
    data = read_bytes(path)
    try:
        return _imported(data, path, roots, trainable)
    except TflError as error:
        if error.first.code != "damaged":
            raise
        if is_saved_model(data):
            what, help = "SavedModel", "get or export it again, with its variables folder"
        else:
            what, help = "GraphDef", "check that the file is whole, and was written from as_graph_def()"
        raise TflError(f"{path} is damaged, or is no {what}: {error}", help=help, code="damaged") from None


def _imported(data: bytes, path: Path, roots: tuple[Path, ...], trainable: bool) -> Imported:
    try:
        if is_saved_model(data):
            nodes, outputs = read_saved_model(data, path, roots)
            lift_control_flow(nodes)
            initializers = {}
        else:
            lift_control_flow(nodes := roles.drop_bookkeeping(nodes_of(parse_graph(data, path))))
            initializers = roles.initializers(nodes)
            outputs = roles.outputs(nodes, initializers)
        is_frozen = trainable and not initializers and not any("_saved" in node.attrs for node in nodes.values())
        model = Model(RULES, initializers, set(map(nodes.__getitem__, roles.weights(nodes) if is_frozen else ())))
    except MISTAKES:
        raise damaged("a node lacks the inputs or attributes of its op") from None
    definitions = Scope(model, nodes).definitions(list(map(Port, outputs)))
    blocks = _library_blocks([definitions, *model.blocks.values()]) | model.blocks
    # The nodes come last, so that more can be appended to the file.
    graph = {
        "outputs": _with_all_results(outputs, nodes),
        **({"blocks": blocks} if blocks else {}),
        "nodes": definitions,
    }
    return Imported(graph, model.tensors)


def _with_all_results(names: list[str], nodes: Nodes) -> list[str]:
    counts = {name: len(nodes[name].inputs) if nodes[name].op == "IdentityN" else 1 for name in names}
    return [f"{name}:{item}" if item else name for name in names for item in range(counts[name] or 1)]


def _library_blocks(users: list[dict[str, Any]]) -> dict[str, Any]:
    """The blocks of blocks.yaml that `users` call, and those that they call in turn."""
    library = yaml.safe_load(Path(__file__).with_name("blocks.yaml").read_text("utf-8"))
    signatures = {signature.partition("(")[0]: signature for signature in library}
    called: set[str] = set()
    for definitions in users:
        words = {word for text in definitions.values() for word in re.findall(r"\b(\w+)\(", str(text))}
        users += [library[signatures[word]] for word in words & signatures.keys() - called]
        called |= words
    return {signature: library[signature] for name, signature in signatures.items() if name in called}
