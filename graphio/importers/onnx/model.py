"""Turns an ONNX model into the data of a graph file."""

from __future__ import annotations

import contextlib
import json
import keyword
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from tfl.graphio.diagnostics import TflError, announce, listed
from tfl.graphio.extras import install_command
from tfl.graphio.importers.formats import Imported
from tfl.graphio.importers.onnx.collector import Writer
from tfl.graphio.importers.onnx.functions import all_nodes, all_tensors, defined_in
from tfl.graphio.importers.onnx.ops import RULES
from tfl.graphio.importers.onnx.ops.random import RANDOM_OPS
from tfl.graphio.importers.onnx.protos import FIRST_WITH_DEFAULTS, Damaged, TensorReader, read_model, read_type
from tfl.graphio.importers.onnx.translator import Scope, Translator, declared_ranks, op_name, opsets_of
from tfl.graphio.importers.onnx.values import Unsupported, Value, call
from tfl.graphio.syntax.classes import ONNX_KEYS
from tfl.graphio.syntax.expressions import KEYWORD_VALUES

OLDEST_OPSET = 7
# Float inputs that are statistics or settings, and no weights.
_UNTRAINED = {
    "BatchNormalization": (3, 4),
    "RotaryEmbedding": (1, 2),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Clip", "OneHot", "Pow"), (1, 2)),
}


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        message = f"{path} is not an ONNX model, or is damaged: {error}"
        raise TflError(message, help="get or export it again", code="damaged") from error


def import_model(path: Path, roots: tuple[Path, ...], trainable: bool) -> Imported:
    with _naming_damage(path):
        imported = _translate(model := read_model(path), path, roots, trainable, keeps_all=False)
    _announce_random_ops(path, model)
    return imported


def read_whole_model(path: Path, roots: tuple[Path, ...]) -> onnx.ModelProto:
    """With the weights that lie in other files."""
    with _naming_damage(path):
        model, reader = read_model(path), TensorReader(path.parent, roots)
        for tensor in all_tensors(model):
            reader.take_in(tensor)
    return model


def translated(model: onnx.ModelProto, path: Path, keeps_all: bool) -> Imported:
    """A model that is in memory, with all its weights. With `keeps_all`, even the nodes that no output needs."""
    with _naming_damage(path):
        return _translate(model, path, (), False, keeps_all)


def _translate(
    model: onnx.ModelProto, path: Path, roots: tuple[Path, ...], trainable: bool, keeps_all: bool
) -> Imported:
    graph, outputs = model.graph, [value.name for value in model.graph.output]
    _check_names(graph)
    writer, scope = Writer(defined_in(graph)), Scope({}, opsets_of(model), ranks=declared_ranks(graph))
    _check_opset(model, path)
    translator = Translator(model, TensorReader(path.parent, roots), writer)
    trained = defined_in(graph) - _untrained(graph) if trainable else set()
    defaults = translator.add_initializers(graph, scope, trained, _inputs_with_defaults(model))
    inputs = [value for value in graph.input if value.name not in scope.values]
    for value in inputs:
        try:
            if keeps_all and value.type.HasField("optional_type"):  # That it is fed is no fact about the model.
                raise Unsupported("of the type optional")
            scope.values[value.name] = _placeholder(value, defaults.get(value.name), writer)
        except Unsupported as reason:
            users = sorted({op_name(node) for node in all_nodes(graph.node) if value.name in node.input})
            what = f"an input {reason}" + (f" to {listed(users)}" if users else "")
            scope.values[value.name] = translator.gaps.source(value.name, what)
    translator.add_nodes(graph.node, scope)
    for name in outputs:
        if (x := scope.values[name]) and x.items is not None:
            translator.gaps.source(name, "an output of the type sequence", x.items)
    data, tensors = writer.finish(defined_in(graph) if keeps_all else (value.name for value in inputs), outputs)
    return Imported(_sections(model) | data, tensors)


def _sections(model: onnx.ModelProto) -> dict[str, Any]:
    """Those that tfl's own export keeps among the metadata."""
    texts, sections = {entry.key: entry.value for entry in model.metadata_props}, dict[str, Any]()
    for section, key in ONNX_KEYS.items():
        try:
            sections |= {section: json.loads(texts[key])} if texts.get(key) else {}
        except (ValueError, RecursionError):
            raise Damaged(f"its {key} is not JSON") from None
    return sections


def _check_names(graph: onnx.GraphProto) -> None:
    given = {*(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    made = Counter([*given, *(name for node in graph.node for name in node.output if name)])
    if not all(name and isinstance(name, str) for name in (*made, *(t.values.name for t in graph.sparse_initializer))):
        raise Damaged("a name in it is empty, or is not text")
    for name in (name for name, count in made.items() if count > 1):
        raise Damaged(f"two tensors are called {name}")
    for name in {value.name for value in graph.output} - (defined_in(graph) - {""}):
        raise Damaged(f"nothing computes its output {name}")


def _check_opset(model: onnx.ModelProto, path: Path) -> None:
    """A file may state an older opset if none of its ops has changed since."""
    version, newest = opsets_of(model).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if version > newest:
        message = f"{path} has opset {version}, and the installed onnx package knows those up to {newest}"
        raise TflError(message, help=f"upgrade it: {install_command(f'onnx>{onnx.__version__}')}", code="version")
    ops = {op_name(node) for node in all_nodes(model.graph.node)} if version < OLDEST_OPSET else ()
    if any(
        onnx.defs.has(op, OLDEST_OPSET) and onnx.defs.get_schema(op, OLDEST_OPSET).since_version > version for op in ops
    ):
        message = f"{path} has opset {version}, and tfl reads opsets from {OLDEST_OPSET}"
        raise TflError(message, help="export it again, or upgrade it with onnx.version_converter", code="version")


def _untrained(graph: onnx.GraphProto) -> set[str]:
    return {
        name
        for node in all_nodes(graph.node)
        for i, name in enumerate(node.input)
        if i in _UNTRAINED.get(node.op_type, ()) or (op_name(node) in RULES and i in RULES[op_name(node)].sizing)
    }


def _inputs_with_defaults(model: onnx.ModelProto) -> set[str]:
    """An exporter that lists even matrices of weights as inputs lists everything, and its sizes are meant as fixed."""
    graph, given = model.graph, {value.name for value in model.graph.input}
    listed = [
        tensor for tensor in graph.initializer if tensor.name in given and model.ir_version >= FIRST_WITH_DEFAULTS
    ]
    if len(listed) < len(graph.initializer) or all(len(tensor.dims) < 2 for tensor in listed):
        return {tensor.name for tensor in listed}
    return {tensor.name for tensor in listed if tensor.data_type != onnx.TensorProto.INT64} - _untrained(graph)


def _dimension(name: object) -> str | None:
    """A name such as `batch size` becomes an identifier. A formula, or a word for `unknown`, is no name."""
    word = re.sub(r"[ .:/]+", "_", name) if isinstance(name, str) else ""
    is_name = word.isascii() and word.isidentifier() and not keyword.iskeyword(word) and word not in KEYWORD_VALUES
    return word if is_name else None


def _placeholder(value: onnx.ValueInfoProto, default: Value | None, writer: Writer) -> Value:
    """An input of the type optional becomes one that must be fed."""
    declared = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    dtype, shape = read_type(declared)
    named = zip(shape or (), declared.tensor_type.shape.dim, strict=True)
    sizes = [_dimension(axis.dim_param) if size is None else size for size, axis in named]
    text = call("placeholder", dtype, *([] if shape is None else [sizes]), default=default)
    return Value(writer.define(value.name, text, reserved=True), dtype, shape)


def _announce_random_ops(path: Path, model: onnx.ModelProto) -> None:
    nodes = all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    if drawn := [node.output[0] for node in nodes if op_name(node) in RANDOM_OPS and node.output]:
        message = f"{path} draws random numbers with tfl's generator, so they are not another runtime's"
        announce(message, f"choose the draws with --seed, or feed them: {listed(drawn, most=4)}")
