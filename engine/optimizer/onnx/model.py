"""An ONNX model in a form that is easy to rewrite. Every tensor has a name of its own, in all its subgraphs too."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tfl.engine.optimizer.onnx.facts import Facts
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.importers.onnx.functions import all_nodes, defined_in, subgraphs
from tfl.graphio.importers.onnx.ops.random import RANDOM_OPS
from tfl.graphio.importers.onnx.protos import FIRST_WITH_DEFAULTS
from tfl.graphio.importers.onnx.translator import op_name, opsets_of


@dataclass(eq=False)
class Body:
    """The model's graph, or that of a loop or a branch."""

    proto: GraphProto
    outputs: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    proto: NodeProto  # Its name, op and attributes.
    body: Body
    inputs: list[str]
    outputs: list[str]
    bodies: dict[str, Body] = field(default_factory=dict)
    is_gone: bool = False
    is_unsupported: bool = False  # It may have an attribute whose meaning tfl does not know, so no rule may match it.

    @property
    def op(self) -> str:
        return "unsupported " * self.is_unsupported + op_name(self.proto)

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, index: int) -> str:
        """Empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def get(self, attribute: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(given) for given in self.proto.attribute if given.name == attribute)
        return next(found, default)

    def set(self, **attributes: Any) -> None:
        """None removes one."""
        kept = [given for given in self.proto.attribute if given.name not in attributes]
        new = [helper.make_attribute(key, value) for key, value in attributes.items() if value is not None]
        del self.proto.attribute[:]
        self.proto.attribute.extend(kept + new)


def _random_ops(model: ModelProto) -> set[str]:
    """With the model's functions that draw, however deep in their calls, loops and branches."""
    bodies = [
        (op_name(NodeProto(domain=function.domain, op_type=function.name)), {*map(op_name, all_nodes(function.node))})
        for function in model.functions
    ]
    ops = set(RANDOM_OPS)
    while callers := {name for name, used in bodies if used & ops} - ops:
        ops |= callers
    return ops


class Model:
    def __init__(self, proto: ModelProto, facts: Facts) -> None:
        self.proto, self.facts, self.opset = proto, facts, opsets_of(proto).get("", 0)
        self.constants: dict[str, TensorProto] = {}
        self.producers: dict[str, Node] = {}
        self.users: dict[str, list[Node | Body]] = defaultdict(list)  # A body uses its outputs.
        self.random_ops = _random_ops(proto)
        self.changes = 0
        self.has_new_nodes = False  # A branch has been taken out of its If, and there are no facts about it yet.
        self._arrays: dict[str, Array] = {}
        inner = (graph for node in all_nodes(proto.graph.node) for graph in subgraphs(node))
        self._uses_of_names = Counter(name for graph in (proto.graph, *inner) for name in defined_in(graph))
        self.top = self._read(proto.graph, None)

    def _read(self, graph: GraphProto, outer: MutableMapping[str, str] | None) -> Body:
        own = {name for name in defined_in(graph) if name and self._uses_of_names[name] > 1}
        own -= {tensor.values.name for tensor in graph.sparse_initializer}
        names = ChainMap({name: self.fresh(name) for name in sorted(own) if outer is not None}, outer or {})
        body, given = Body(graph), {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.name not in given:
                self.constants[names.get(tensor.name, tensor.name)] = tensor
        for value in (*graph.input, *graph.value_info, *graph.initializer):
            value.name = names.get(value.name, value.name)
        for proto in graph.node:
            inputs, outputs = ([names.get(name, name) for name in side] for side in (proto.input, proto.output))
            body.nodes.append(node := self._linked(Node(proto, body, inputs, outputs)))
            node.is_unsupported = not any(subgraphs(proto)) and any(map(self.facts.is_unsupported, outputs))
            node.bodies = {given.name: self._read(given.g, names) for given in proto.attribute if given.HasField("g")}
        body.outputs = [names.get(value.name, value.name) for value in graph.output]
        for name in body.outputs:
            self.users[name].append(body)
        return body

    def _linked(self, node: Node) -> Node:
        self.producers.update(dict.fromkeys(filter(None, node.outputs), node))
        for name in filter(None, node.inputs):
            self.users[name].append(node)
        return node

    def fresh(self, stem: str) -> str:
        name = next(name for n in itertools.count(1) if (name := f"{stem}_{n}") not in self._uses_of_names)
        self._uses_of_names[name] = 1
        return name

    def nodes(self, body: Body | None = None) -> Iterator[Node]:
        """Each after its inputs. A rule may change or remove them meanwhile."""
        for node in list((body or self.top).nodes):
            for inner in () if node.is_gone else list(node.bodies.values()):
                yield from self.nodes(inner)
            if not node.is_gone:
                yield node

    # What is known.

    def constant(self, name: str) -> Array | None:
        if name in self.constants and name not in self._arrays:
            with parsing(f"the weight {name} of {self.facts.path}"):
                self._arrays[name] = numpy_helper.to_array(self.constants[name])
        return self._arrays[name] if name in self.constants else None

    def shape(self, name: str) -> Shape | None:
        return tuple(self.constants[name].dims) if name in self.constants else self.facts.shape(name)

    def dtype(self, name: str) -> DType | None:
        if name in self.constants:
            return np.dtype(helper.tensor_dtype_to_np_dtype(self.constants[name].data_type))
        return self.facts.dtype(name)

    def numbers(self, node: Node, index: int, attribute: str) -> list[int] | None:
        """A list that older opsets give as an attribute, and newer ones as an input. Empty if it is left out."""
        if not node.input(index):
            return list(node.get(attribute, ()))
        return None if (given := self.constant(node.inputs[index])) is None else list(given.ravel().tolist())

    def source(self, user: Node, index: int, *ops: str, alone: bool = False) -> Node | None:
        """The node that makes an input, if it is one of `ops` beside its user. With `alone`, nothing else uses it."""
        node = self.producers.get(user.input(index))
        if node is None or node.op not in ops or node.body is not user.body or node.output != user.inputs[index]:
            return None
        return None if alone and sum(len(self.users[name]) for name in node.outputs) > 1 else node

    def is_output(self, name: str) -> bool:
        return any(isinstance(user, Body) for user in self.users[name])

    # Changes.

    def add_constant(self, stem: str, value: Any, dtype: Any = np.int64) -> str:
        name = self.fresh(stem)
        self.constants[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def set_numbers(self, node: Node, index: int, attribute: str, numbers: Sequence[int]) -> None:
        if node.input(index):
            inputs = [*node.inputs]
            inputs[index] = self.add_constant(f"{node.output}/{attribute}", numbers)
            self.rewire(node, inputs)
        else:
            node.set(**{attribute: list(numbers)})

    def add_node(self, body: Body, op: str, inputs: Sequence[str], output: str, **attributes: Any) -> Node:
        """The caller gives it its place in the body."""
        return self._linked(Node(helper.make_node(op, [], [], output, **attributes), body, [*inputs], [output]))

    def rewire(self, node: Node, inputs: Sequence[str]) -> None:
        for name in filter(None, node.inputs):
            self.users[name].remove(node)
        node.inputs = list(inputs)
        for name in filter(None, inputs):
            self.users[name].append(node)
        self.changes += 1

    def become(self, node: Node, op: str, inputs: Sequence[str], **attributes: Any) -> None:
        """Gives a node another definition with the same value."""
        node.proto.op_type, node.proto.domain = op, ""
        del node.proto.attribute[:]
        node.set(**attributes)
        self.rewire(node, inputs)

    def remove(self, node: Node) -> None:
        self.rewire(node, [])
        node.is_gone = True
        for name in node.outputs:
            if self.producers.get(name) is node:
                del self.producers[name]
        for body in node.bodies.values():
            for name in body.outputs:
                self.users[name].remove(body)
            for inner in body.nodes:
                if not inner.is_gone:
                    self.remove(inner)

    def absorb(self, node: Node, user: Node) -> None:
        """`node` has been changed to give what its only user gave."""
        self.remove(user)
        del self.producers[node.output]
        node.outputs[0], self.producers[user.output] = user.output, node

    def forward(self, old: str, new: str) -> None:
        """Makes the nodes that use `old` use `new`. An output keeps its name."""
        for user in dict.fromkeys(self.users[old]):
            if isinstance(user, Node):
                user.inputs = [new if name == old else name for name in user.inputs]
        self.users[new] += [user for user in self.users[old] if isinstance(user, Node)]
        self.users[old] = [user for user in self.users[old] if isinstance(user, Body)]

    def replace(self, node: Node, other: str) -> None:
        """Lets `other`, which has the same value, stand in for the node's first output. Its others must be unused."""
        name, maker = node.output, self.producers.get(other)
        if not self.is_output(name):
            self.forward(name, other)
            self.remove(node)
        # A draw depends on its name.
        elif maker and maker.body is node.body and not self.is_output(other) and maker.op not in self.random_ops:
            self.remove(node)
            self.forward(other, name)
            maker.outputs[maker.outputs.index(other)], self.producers[name] = name, self.producers.pop(other)
        elif (node.op, node.inputs) != ("Identity", [other]) and not node.bodies:
            del node.outputs[1:]
            self.become(node, "Identity", [other])

    def _write(self, body: Body, graph: GraphProto, homes: dict[Body, list[str]]) -> None:
        nodes = [node for node in body.nodes if not node.is_gone]
        graph.name, graph.doc_string = body.proto.name, body.proto.doc_string
        for part in ("input", "output", "sparse_initializer", "metadata_props", "quantization_annotation"):
            getattr(graph, part).extend(getattr(body.proto, part))
        for value, name in zip(graph.output, body.outputs, strict=True):
            value.name = name
        made, given = {name for node in nodes for name in node.outputs}, {value.name for value in graph.input}
        inner = made - {*body.outputs}
        graph.value_info.extend(value for value in body.proto.value_info if value.name in inner)
        graph.initializer.extend(tensor for tensor in body.proto.initializer if tensor.name in given)
        for name in homes[body]:
            graph.initializer.add().CopyFrom(self.constants[name])
            graph.initializer[-1].name = name
        for node in nodes:
            graph.node.append(node.proto)
            written = graph.node[-1]
            written.input[:], written.output[:] = node.inputs, node.outputs
            for attribute in (attribute for attribute in written.attribute if attribute.name in node.bodies):
                attribute.g.Clear()
                self._write(node.bodies[attribute.name], attribute.g, homes)

    def written(self) -> ModelProto:
        """A constant goes to the one graph that uses it, or else to the outermost."""
        homes: dict[Body, list[str]] = defaultdict(list)
        for name in self.constants:
            if bodies := {user.body if isinstance(user, Node) else user for user in self.users[name]}:
                homes[bodies.pop() if len(bodies) == 1 else self.top].append(name)
        others = {field.name: value for field, value in self.proto.ListFields() if field.name != "graph"}
        model = ModelProto(**others)
        model.ir_version = max(model.ir_version, FIRST_WITH_DEFAULTS)
        self._write(self.top, model.graph, homes)
        return model
