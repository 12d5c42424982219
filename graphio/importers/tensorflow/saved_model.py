"""A SavedModel as the nodes of one graph: its signatures, with the variables that its checkpoint holds."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import message, text_format
from tensorboard.compat.proto import meta_graph_pb2, trackable_object_graph_pb2, variable_pb2

from tfl.graphio.diagnostics import TflError, announce, listed
from tfl.graphio.importers.tensorflow.bundle import Bundle, fields_of
from tfl.graphio.importers.tensorflow.nodes import (
    VARIABLES,
    Function,
    Node,
    Nodes,
    Port,
    Unsupported,
    damaged,
    downstream,
    needed,
    origin,
    unused_name,
    with_bodies,
)
from tfl.graphio.importers.tensorflow.parser import Constant, nodes_of
from tfl.graphio.importers.tensorflow.roles import has_effect, is_write, variable_behind
from tfl.graphio.text import decode_text

_META_GRAPHS = 2  # The field of a SavedModel, of which tensorboard has no definition.
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_DEFAULT = "serving_default"
_CALL_SCOPES = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/")


class _Signature(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


def is_saved_model(data: bytes) -> bool:
    return data.startswith(b"\x08\x01\x12") or data.lstrip().startswith((b"saved_model_schema_version", b"meta_graphs"))


def read_saved_model(data: bytes, path: Path, roots: Sequence[Path]) -> tuple[Nodes, list[str]]:
    """The nodes, and the outputs of the main signature. The names of another signature begin with its own."""
    meta = _meta_graph(data, path)
    nodes = nodes_of(meta.graph_def)
    keys, signatures = _checkpoint_keys(nodes), _signatures(meta, nodes)
    if not signatures:
        help = "write it with Keras's model.export(FOLDER), or give tf.saved_model.save its signatures"
        raise TflError(f"{path} has no signature, so nothing says what it computes", help=help, code="format")
    main = next(iter(signatures))
    if main != _DEFAULT and len(signatures) > 1:
        announce(
            f"{path} has no {_DEFAULT} signature, so {main} is used", f"the others are {listed([*signatures][1:])}"
        )
    nodes, signatures = _without_plumbing(nodes, signatures)
    variables = [node for node in nodes.values() if node.op in VARIABLES and node.name in keys]
    if variables:
        _restore(variables, keys, meta, Bundle("variables/variables", path.parent, roots))
    return _renamed(nodes, signatures)


def _meta_graph(data: bytes, path: Path) -> Any:
    """The one for serving."""
    try:
        if data.startswith(b"\x08"):
            graphs = [meta_graph_pb2.MetaGraphDef.FromString(part) for part in fields_of(data)[_META_GRAPHS]]
        else:
            parts = re.findall(r"^meta_graphs \{$(.*?)^\}", decode_text(data, str(path)), re.DOTALL | re.MULTILINE)
            graphs = [text_format.Parse(part, meta_graph_pb2.MetaGraphDef(), True, True) for part in parts]
    except (message.DecodeError, text_format.ParseError, RecursionError, TypeError):
        raise damaged("it cannot be parsed") from None
    if not (graphs := [graph for graph in graphs if graph.graph_def.node]):
        raise damaged("it holds no nodes")
    return next((graph for graph in graphs if list(graph.meta_info_def.tags) == ["serve"]), graphs[0])


def _signatures(meta: Any, nodes: Nodes) -> dict[str, _Signature]:
    """The main one first. Keras writes one function under two names, and then one is kept."""

    def ports(tensors: Mapping[str, Any]) -> dict[str, Port]:
        found = {}
        for key, tensor in sorted(tensors.items()):
            name, _, item = tensor.name.partition(":")
            if not name:
                raise TflError(f"the signature's {key} is a sparse or ragged tensor", code="unsupported")
            if name not in nodes:
                raise damaged(f"a signature names {name}, and it has no such node")
            found[re.sub(r"[\s,]", "_", key)] = Port(name, int(item or 0))
        return found

    distinct: dict[str, tuple[str, _Signature]] = {}
    for name in sorted(meta.signature_def, key=lambda name: (name != _DEFAULT, name)):
        if not name.startswith("__") and (proto := meta.signature_def[name]).outputs:
            signature = _Signature(ports(proto.inputs), ports(proto.outputs))
            given = {port.node: key for key, port in signature.inputs.items()}
            distinct.setdefault(_digest(nodes, [*signature.outputs.values()], given), (name, signature))
    return dict(distinct.values())


def _digest(nodes: Nodes, results: Sequence[Port], given: Mapping[str, str]) -> str:
    """Equal for two parts of a graph that compute the same from what is `given`."""

    def plain(value: Any) -> Any:
        if isinstance(value, Function):
            return _digest(value.nodes, value.results, {name: str(i) for i, name in enumerate(value.arguments)})
        return value.proto.SerializeToString() if isinstance(value, Constant) else value

    def of(port: Port) -> tuple[str | None, int]:
        source = origin(nodes, port)
        return digests.get(source.node), source.item

    digests: dict[str, str] = {}
    for node in map(nodes.__getitem__, needed(nodes, [port.node for port in results])):
        name = given.get(node.name, node.name if node.op in VARIABLES else "")
        parts = (
            name,
            node.op,
            list(map(of, node.inputs)),
            [(key, plain(node.attrs[key])) for key in sorted(node.attrs)],
        )
        digests[node.name] = hashlib.sha256(repr(parts).encode()).hexdigest()
    return repr(list(map(of, results)))


def _checkpoint_keys(nodes: Nodes) -> dict[str, str]:
    """Each variable's key in the checkpoint, which only the nodes that restore it say."""
    keys = {}
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp"):
            source = origin(nodes, node.inputs[1])
            if (restore := nodes[source.node]).op == "RestoreV2":
                names = nodes[origin(nodes, restore.inputs[1]).node].attrs["value"].proto.string_val
                keys[variable_behind(nodes, node.inputs[0]).node] = names[source.item].decode()
    return keys


def _without_plumbing(nodes: Nodes, signatures: dict[str, _Signature]) -> tuple[Nodes, dict[str, _Signature]]:
    """What the signatures need, without the copies that calls leave. A read goes too, unless a variable is written."""
    for signature in signatures.values():
        for port in signature.inputs.values():
            if (node := nodes[port.node]).op != "Placeholder":
                attrs = {"dtype": node.attrs.get("dtype", node.attrs.get("T")), "shape": node.attrs.get("shape")}
                nodes[port.node] = (
                    node if node.op.startswith("Placeholder") else Node(node.name, "Placeholder", attrs=attrs)
                )

    def kept(signatures: dict[str, _Signature]) -> Nodes:
        ends = [port.node for signature in signatures.values() for side in signature for port in side.values()]
        return {name: nodes[name] for name in needed(nodes, ends)}

    nodes = kept(signatures)
    if any(node.op in ("Switch", "Enter") for node in nodes.values()):  # Their copies say what belongs to a branch.
        return nodes, signatures
    effective = downstream(nodes, has_effect)
    writes = any(is_write(inner) for node in nodes.values() for inner in with_bodies(node))
    copies = ("Identity", "IdentityN", *(() if writes else ("ReadVariableOp",)))

    def source(port: Port) -> Port:
        node = nodes[port.node]  # Its own inputs have been moved already.
        return node.inputs[port.item] if node.op in copies and not node.controls else port

    for node in nodes.values():
        node.inputs, node.controls = (
            list(map(source, node.inputs)),
            [name for name in node.controls if name in effective],
        )
    signatures = {
        name: _Signature(inputs, {key: source(port) for key, port in outputs.items()})
        for name, (inputs, outputs) in signatures.items()
    }
    return kept(signatures), signatures


def _restore(variables: Sequence[Node], keys: Mapping[str, str], meta: Any, bundle: Bundle) -> None:
    try:
        trainable = set(_trainable_keys(meta, bundle))
    except message.DecodeError:
        raise damaged("its list of variables cannot be parsed") from None
    for node in variables:
        try:
            node.attrs = node.attrs | {
                "_saved": bundle.tensor(keys[node.name]),
                "_trainable": keys[node.name] in trainable,
            }
        except Unsupported as reason:
            node.op = f"{node.op} {reason}"


def _trainable_keys(meta: Any, bundle: Bundle) -> Iterator[str]:
    """TensorFlow 2 numbers its objects alike in the model and the checkpoint. TensorFlow 1 has a collection."""
    if _OBJECT_GRAPH in bundle:
        saved = trackable_object_graph_pb2.TrackableObjectGraph.FromString(bundle.text(_OBJECT_GRAPH))
        for own, stored in zip(meta.object_graph_def.nodes, saved.nodes, strict=False):
            yield from (attribute.checkpoint_key for attribute in stored.attributes if own.variable.trainable)
    for entry in meta.collection_def["trainable_variables"].bytes_list.value:
        yield variable_pb2.VariableDef.FromString(entry).variable_name.rpartition(":")[0]


def _renamed(nodes: Nodes, signatures: dict[str, _Signature]) -> tuple[Nodes, list[str]]:
    """Inputs and outputs take their names in the signature, and the others lose the names of the calls around them."""
    result: Nodes = {}
    names: dict[str, str] = {}
    outputs: list[list[Node]] = []

    def add(node: Node, wish: str) -> Node:
        node.name = unused_name(wish, result)
        result[node.name] = node
        return node

    for number, (title, signature) in enumerate(signatures.items()):
        prefix = f"{title}/" if number else ""
        for key, port in signature.inputs.items():
            if port.node not in names:
                names[port.node] = add(nodes[port.node], prefix + key).name
                if (shape := nodes[port.node].attrs.get("shape")) and shape[0] is None:
                    nodes[port.node].attrs["_batch"] = True
        outputs.append([add(Node("", "Identity", [port]), prefix + key) for key, port in signature.outputs.items()])
    for name, node in nodes.items():
        if name not in names:
            shared = node.attrs.get("debug_name", "").rstrip("/") if node.op == "VarHandleOp" else ""
            wish = shared if re.fullmatch(r"[^\s,]+", shared) and shared not in result else _CALL_SCOPES.sub("", name)
            names[name] = add(node, wish).name
    for node in result.values():
        node.inputs = [Port(names[port.node], port.item) for port in node.inputs]
        node.controls = [names[name] for name in node.controls]
    return result, [node.name for node in outputs[0]]
