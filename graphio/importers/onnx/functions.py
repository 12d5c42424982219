"""The nodes inside graphs and functions: the order to visit them in, and a function's body for one call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from tfl.graphio.importers.onnx.protos import Damaged, type_proto
from tfl.graphio.importers.onnx.values import Value


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        for attribute in node.attribute:
            yield from (
                *([attribute.t] if attribute.HasField("t") else ()),
                *attribute.tensors,
                *attribute.g.initializer,
            )


def defined_in(graph: GraphProto) -> set[str]:
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(tensor.values.name for tensor in graph.sparse_initializer),
        *(name for node in graph.node for name in node.output),
    }


def used_by(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around it."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        inside = defined_in(graph)
        used = [*(name for inner in graph.node for name in used_by(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in inside]
    return names


def in_order(nodes: Sequence[NodeProto], ready: Container[str]) -> Iterator[NodeProto]:
    """Each node once what it uses is `ready`. Files should list them so, but not every tool does."""
    waiting: dict[str, list[NodeProto]] = {}
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        if missing := next((name for name in used_by(node) if name not in ready), None):
            waiting.setdefault(missing, []).append(node)
        else:
            yield node
            pending += [user for name in node.output for user in waiting.pop(name, ())]
    for name, users in waiting.items():
        raise Damaged(f"a node of the type {users[0].op_type} needs {name}, which nothing computes before it")


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto:
    """How ONNX itself spells the op in simpler ones."""
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [type_proto(x.dtype, x.shape).SerializeToString() if x else b"" for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(max(versions), node.SerializeToString(), types)  # type: ignore[attr-defined]
    else:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))  # type: ignore[attr-defined]
    body: FunctionProto = FunctionProto.FromString(data)
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body


def bound_nodes(function: FunctionProto, call: NodeProto) -> list[NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    body = GraphProto(node=function.node)
    _bind(body, {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)})
    return list(body.node)


def _bind(graph: GraphProto, given: Mapping[str, AttributeProto]) -> None:
    for node in graph.node:
        for inner in subgraphs(node):
            _bind(inner, given)
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if (name := attribute.name) and attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
