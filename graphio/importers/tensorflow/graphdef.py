"""From a GraphDef file to the data of a graph file."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from tfl.graphio.diagnostics import TflError, counted, listed
from tfl.graphio.importers.formats import Imported
from tfl.graphio.importers.tensorflow import roles
from tfl.graphio.importers.tensorflow.nodes import Nodes, Port, damaged
from tfl.graphio.importers.tensorflow.parser import read_graph
from tfl.graphio.importers.tensorflow.rules import RULES
from tfl.graphio.importers.tensorflow.scope import MISTAKES, Model, Scope
from tfl.graphio.importers.tensorflow.switch_merge import lift_control_flow


def import_model(path: Path, roots: tuple[Path, ...], trainable: bool) -> Imported:
    """A GraphDef names no other file, so `roots` is not used."""
    try:
        return _imported(path, trainable)
    except TflError as error:
        if error.first.code != "damaged":
            raise
        help = "check that the file is whole, and was written from as_graph_def()"
        raise TflError(f"{path} is damaged, or is no GraphDef: {error}", help=help, code="damaged") from None


def _imported(path: Path, trainable: bool) -> Imported:
    nodes = roles.drop_bookkeeping(read_graph(path))
    try:
        lift_control_flow(nodes)
        initializers = roles.initializers(nodes)
        outputs = roles.outputs(nodes, initializers)
        is_frozen = trainable and not initializers
        model = Model(RULES, initializers, set(map(nodes.__getitem__, roles.weights(nodes) if is_frozen else ())))
    except MISTAKES:
        raise damaged("a node lacks the inputs or attributes of its op") from None
    definitions = Scope(model, nodes).definitions(list(map(Port, outputs)))
    if model.refused:
        raise _refusal(path, model.refused)
    blocks = _library_blocks([definitions, *model.blocks.values()]) | model.blocks
    data = {**({"blocks": blocks} if blocks else {}), "nodes": definitions}
    return Imported(data | {"outputs": _with_all_results(outputs, nodes)}, model.tensors)


def _with_all_results(names: list[str], nodes: Nodes) -> list[str]:
    counts = {name: len(nodes[name].inputs) if nodes[name].op == "IdentityN" else 1 for name in names}
    return [f"{name}:{item}" if item else name for name in names for item in range(counts[name] or 1)]


def _refusal(path: Path, refused: dict[str, list[str]]) -> TflError:
    error = TflError(
        f"{path} uses {counted(len(refused), 'op')} that tfl cannot import: {listed(sorted(refused), most=1000)}",
        help="cut those nodes out with TensorFlow; docs/graphdef.md lists what is read",
        code="unsupported",
    )
    error.first.notes = tuple(f"{op}: {listed(names, most=3)}" for op, names in sorted(refused.items()))
    return error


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
