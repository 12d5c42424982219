"""Parses a GraphDef, binary or text, and expands its function calls."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import message, text_format
from numpy.typing import NDArray
from tensorboard.compat.proto import graph_pb2, types_pb2

from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.tensorflow.nodes import (
    ARGUMENT,
    Function,
    Node,
    Nodes,
    Port,
    Unsupported,
    damaged,
    needed,
    unused_name,
)
from tfl.graphio.limits import MAX_NESTING, MAX_NODES, MAX_RANK
from tfl.graphio.text import decode_text

# Each type that tfl has, and the field in which a tensor lists its elements.
ELEMENT_FIELDS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int_val"),
    **{name: f"{name}_val" for name in ("int64", "uint32", "uint64", "bool", "string")},
    "float16": "half_val",
    "float32": "float_val",
    "float64": "double_val",
}
_FLOAT_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_STATISTICS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3")
# Inside a function, a result is named and not numbered. These are the ops that have several names.
_RESULT_NAMES = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _STATISTICS),
    **dict.fromkeys(("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"), ("loss", "backprop")),
    "BroadcastGradientArgs": ("r0", "r1"),
    "Merge": ("output", "value_index"),
    "Switch": ("output_false", "output_true"),
    "TensorArrayV3": ("handle", "flow"),
    "TopKV2": ("values", "indices"),
    **dict.fromkeys(("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2"), ("y", "idx", "count")),
    "NonMaxSuppressionV4": ("selected_indices", "valid_outputs"),
}
_LAST_WITH_AMBIGUOUS_SHAPES = 21  # Until this version, a placeholder's empty shape meant any shape.


class Constant(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    proto: Any

    def elements(self) -> NDArray[Any]:
        """Flat. There is only one if all are equal and the file says so."""
        if self.dtype not in ELEMENT_FIELDS:
            raise Unsupported(f"of type {self.dtype}")
        size, listed = math.prod(self.shape), list(getattr(self.proto, ELEMENT_FIELDS[self.dtype]))
        if self.dtype == "string":
            try:
                values: NDArray[Any] = np.array([item.decode() for item in listed or [b""]], "T")
            except UnicodeDecodeError:
                raise Unsupported("of bytes that are not UTF-8") from None
        elif self.proto.tensor_content:
            return np.frombuffer(self.proto.tensor_content, self.dtype).reshape(size)
        elif self.dtype == "float16":  # Listed as their bits.
            values = np.array(listed or [0]).astype(np.uint16).view(np.float16)
        else:
            values = np.array(listed or [0], self.dtype)
        if len(listed) > size:
            raise ValueError("it has more elements than its shape holds")
        # The last element stands for all that are left out.
        return values[:size] if len(values) in (1, size) else values[np.minimum(np.arange(size), len(values) - 1)]


def nodes_of(graph: Any) -> Nodes:
    nodes = _Reader(graph.library.function).nodes(graph.node, {}, {}, ())
    for node in nodes.values():
        if node.op == "Placeholder" and graph.versions.producer <= _LAST_WITH_AMBIGUOUS_SHAPES:
            node.attrs["shape"] = node.attrs.get("shape") or None
    return nodes


def parse_graph(data: bytes, path: Path) -> Any:
    graph = graph_pb2.GraphDef()
    is_text = path.suffix.lower() == ".pbtxt"
    if data.startswith(b"version https://git-lfs"):
        raise TflError(f"{path} is only a Git LFS pointer", help="fetch the model with git lfs pull", code="format")
    # write_graph writes text whatever the file is called, so the other form is tried too.
    reasons = []
    for as_text in (is_text, not is_text):
        graph.Clear()
        try:
            if as_text:
                text_format.Parse(decode_text(data, str(path)), graph)
            else:
                graph.ParseFromString(data)
        except (text_format.ParseError, message.DecodeError, RecursionError, TflError, ValueError) as error:
            reasons.append(re.sub(r"^Error parsing message with type '.*?':? ?", "", str(error))[:200])
            continue
        if graph.node:
            return graph
        reasons.append("it holds no nodes")
    raise damaged(reasons[0] or "it cannot be parsed")


def dtype_name(number: int) -> str:
    name = types_pb2.DataType.Name(number) if number in types_pb2.DataType.values() else f"number {number}"
    name = name.removeprefix("DT_").removesuffix("_REF").lower()
    return _FLOAT_NAMES.get(name, name)


def _shape(proto: Any) -> list[int | None] | None:
    return None if proto.unknown_rank else [None if dim.size < 0 else dim.size for dim in proto.dim]


def _constant(proto: Any) -> Constant:
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise damaged(f"a constant has the shape {list(shape)}")
    return Constant(dtype_name(proto.dtype), shape, proto)


_DECODERS = {"s": lambda text: text.decode(errors="replace"), "type": dtype_name, "shape": _shape, "tensor": _constant}


class _Reader:
    def __init__(self, library: Iterable[Any]) -> None:
        self.library = {function.signature.name: function for function in library}
        self.count = 0

    def nodes(self, protos: Iterable[Any], nodes: Nodes, attrs: Mapping[str, Any], calling: tuple[str, ...]) -> Nodes:
        """Adds nodes to `nodes`. Those of a function may take `attrs` from its call."""
        protos = list(protos)
        self.count += len(protos)
        if self.count > MAX_NODES:
            raise TflError(f"the graph expands to more than the limit of {MAX_NODES:,} nodes", code="limit")
        for proto in protos:
            if proto.name in nodes or not re.fullmatch(r"[^\s,^][^\s,]*", proto.name):
                raise damaged(f"a node is called {proto.name!r}, which is taken or is no name")
            own = {key: self._attribute(value, attrs, calling) for key, value in proto.attr.items() if key[:1] != "_"}
            nodes[proto.name] = Node(proto.name, proto.op, attrs=own)
        for proto in protos:
            node = nodes[proto.name]
            node.inputs = [self._port(text, nodes) for text in proto.input if not text.startswith("^")]
            node.controls = [self._port(text[1:], nodes).node for text in proto.input if text.startswith("^")]
        for node in list(nodes.values()):
            if node.op in self.library:
                _inline(nodes, node, self._function(node.op, node.attrs, calling))
            elif node.op in _CALLS and node.functions:
                _inline(nodes, node, node.functions[0])
        return nodes

    def _port(self, text: str, nodes: Nodes) -> Port:
        if text in nodes:
            return Port(text)
        match = re.fullmatch(r"(.+?)(?::(\w+))??:(\d{1,6})", text)
        if not match or match[1] not in nodes:
            raise damaged(f"it uses {text}, and has no such node")
        op = nodes[match[1]].op
        called = self.library[op].signature.output_arg if op in self.library else ()
        names = _RESULT_NAMES.get(op) or [result.name for result in called]
        return Port(match[1], int(match[3]) + (names.index(match[2]) if match[2] in names else 0))

    def _attribute(self, proto: Any, outer: Mapping[str, Any], calling: tuple[str, ...]) -> Any:
        kind = proto.WhichOneof("value")
        if kind == "placeholder":
            return outer.get(proto.placeholder)
        if kind == "func":
            attrs = {key: self._attribute(value, outer, calling) for key, value in proto.func.attr.items()}
            return self._function(proto.func.name, attrs, calling)
        if kind == "list":
            fields = proto.list.ListFields()
            return [_decoded(field.name, item) for field, items in fields for item in items]
        return kind and _decoded(kind, getattr(proto, kind))

    def _function(self, name: str, attrs: Mapping[str, Any], calling: tuple[str, ...]) -> Function:
        if name not in self.library:
            raise damaged(f"it calls the function {name}, and its library has none of that name")
        if name in calling or len(calling) >= MAX_NESTING:
            raise TflError(f"the function {name} calls itself, or is nested too deeply", code="unsupported")
        proto = self.library[name]
        arguments = [argument.name for argument in proto.signature.input_arg]
        nodes = self.nodes(proto.node_def, {name: Node(name, ARGUMENT) for name in arguments}, attrs, (*calling, name))
        results = [self._port(proto.ret.get(result.name, ""), nodes) for result in proto.signature.output_arg]
        effects = [self._port(text, nodes).node for text in sorted(proto.control_ret.values())]
        function = Function(nodes, arguments, results, effects)
        kept = {*arguments, *needed(nodes, function.roots)}
        function.nodes = {name: node for name, node in nodes.items() if name in kept}
        return function


def _decoded(kind: str, value: Any) -> Any:
    return _DECODERS[kind](value) if kind in _DECODERS else value


def _inline(nodes: Nodes, call: Node, function: Function) -> None:
    """Puts a function's nodes under the call's name, and leaves the call to hand on their results."""
    if len(call.inputs) != len(function.arguments):
        raise damaged(f"{call.name} passes {len(call.inputs)} arguments to a function of {len(function.arguments)}")
    names = {name: unused_name(f"{call.name}/{name}", nodes) for name in function.nodes}
    passed = dict(zip(function.arguments, call.inputs, strict=True))

    def moved(port: Port) -> Port:
        return passed.get(port.node) or Port(names[port.node], port.item)

    for name, node in function.nodes.items():
        if name not in passed:
            controls = [*(moved(Port(control)).node for control in node.controls), *call.controls]
            # A branch or loop of the old kind holds the nodes that depend on it, so sources must depend on the call's.
            controls += [] if node.sources else [port.node for port in call.inputs[:1]]
            nodes[names[name]] = Node(names[name], node.op, list(map(moved, node.inputs)), controls, node.attrs)
    call.op, call.inputs, call.attrs = "IdentityN", list(map(moved, function.results)), {}
    call.controls += [moved(Port(effect)).node for effect in function.effects]
