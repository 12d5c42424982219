"""Walks a model's graphs and functions, applies each node's rule, and leaves a gap for what is refused."""

from __future__ import annotations

import contextlib
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
from onnx import FunctionProto, GraphProto, NodeProto

from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.onnx import functions
from tfl.graphio.importers.onnx.collector import Writer
from tfl.graphio.importers.onnx.inference import infer_outputs
from tfl.graphio.importers.onnx.ops import RULES
from tfl.graphio.importers.onnx.protos import Damaged, TensorReader
from tfl.graphio.importers.onnx.rules import Node, Result, Rule
from tfl.graphio.importers.onnx.unsupported_nodes import Gaps
from tfl.graphio.importers.onnx.values import Unsupported, Value
from tfl.graphio.limits import MAX_NESTING, MAX_NODES

REFUSED = Value("refused")  # What a refused node inside another gives. Its users are checked only by name.
_SHAPE_ONLY = ("Shape", "Size")
# How a rule fails on attributes or shapes that make no sense, where ONNX's own checks let them through.
_NONSENSE = (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError, RuntimeError)


class Scope(NamedTuple):
    values: MutableMapping[str, Value | None]  # None is a function's input that the call left out.
    opsets: Mapping[str, int]
    prefix: str | None = None  # For the names of its nodes. The model's own graph has none.
    ranks: Mapping[str, int] = {}  # As the file declares them.
    inside: str = ""  # The standard op whose body this is.
    depth: int = 0


def opsets_of(proto: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def op_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else str(node.op_type)


def declared_ranks(graph: GraphProto) -> dict[str, int]:
    """Declared sizes are often stale, and so are never used."""
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    return {name: len(tensor.shape.dim) for name, tensor in types.items() if tensor.shape.dim}


class Translator:
    def __init__(self, model: onnx.ModelProto, reader: TensorReader, writer: Writer) -> None:
        self.reader, self.writer = reader, writer
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.gaps = Gaps(model.graph, writer)
        self.refused: Counter[str] = Counter()  # In the node of the model's own graph that is being translated.
        self._visited = 0

    def add_initializers(
        self, graph: GraphProto, scope: Scope, trainable: Collection[str] = (), fed: Collection[str] = ()
    ) -> dict[str, Value]:
        """Those that may be `fed` get no name of their own. It gives them, as the defaults of their inputs."""
        defaults = {}
        sources: list[tuple[str, Any, Any]] = [(t.name, self.reader.dense, t) for t in graph.initializer]
        for name, read, tensor in sources + [(t.values.name, self.reader.sparse, t) for t in graph.sparse_initializer]:
            try:
                array = read(tensor)
            except Unsupported as reason:
                self.refused[f"a constant {reason}"] += 1
                is_own = scope.prefix is None
                scope.values[name] = self.gaps.source(name, f"a constant {reason}") if is_own else REFUSED
                continue
            # Scalars are settings, and huge numbers are masks.
            trains = name in trainable and is_float(array.dtype) and array.ndim > 0 and (abs(array) < 6e4).all()
            if name in fed and not trains:
                defaults[name] = self.writer.literal(f"{name}/default", array)
            else:
                own = (scope.prefix or "") + name
                scope.values[name] = self.writer.constant(own, array, scope.prefix is None, trains)
        return defaults

    def add_nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        self._visited += len(nodes)
        if scope.depth > MAX_NESTING or self._visited > MAX_NODES:
            message = f"the model's functions expand past the limit of {MAX_NESTING} levels or {MAX_NODES:,} nodes"
            raise TflError(message, code="limit")
        for node in functions.in_order(nodes, scope.values):
            is_own = scope.prefix is None
            outputs = self._outputs_or_gaps(node, scope) if is_own else self._outputs_or_refusal(node, scope)
            scope.values.update((name, x) for name, x in zip(node.output, outputs, strict=True) if name)

    def _outputs_or_refusal(self, node: NodeProto, scope: Scope) -> list[Value]:
        try:
            outputs = self._outputs(node, scope)
        except Unsupported as reason:
            self._refuse(node, scope, str(reason))
            outputs = []
        except (Damaged, *_NONSENSE) as error:
            label = node.name or "".join(map(str, node.output[:1]))
            raise Damaged(f"its {node.op_type} node {label} is not valid: {error}") from error
        return [outputs[i] if i < len(outputs) else REFUSED for i in range(len(node.output))]

    def _outputs_or_gaps(self, node: NodeProto, scope: Scope) -> list[Value]:
        """A node of the model's own graph. If anything in it is refused, all of it is a gap."""
        self.refused = Counter()
        used = [x for name in functions.used_by(node) if (x := scope.values[name])]
        is_blind = any(x.is_guess for x in used)
        try:
            outputs = self._outputs_or_refusal(node, scope)
        except Damaged:
            if not is_blind:
                raise
            outputs = [REFUSED] * len(node.output)
        if not any(name and x is REFUSED for name, x in zip(node.output, outputs, strict=True)):
            return [replace(x, is_guess=True) for x in outputs] if is_blind else outputs
        if is_blind:  # Only an op that is unknown is sure to be the node's own fault.
            self.refused = Counter()
            self._check_names([node], scope, set())
        types = self._inferred_types(node, scope)
        return self.gaps.in_place_of(node, list(self.refused.elements()), used, types)

    def _inferred_types(self, node: NodeProto, scope: Scope) -> list[Value]:
        """What ONNX itself can say of the outputs, if anything."""
        inputs = [scope.values[name] if name else None for name in node.input]
        schema = self._schema(node, scope)
        with contextlib.suppress(Unsupported, Damaged, *_NONSENSE):
            if schema and not any(x and x.is_guess for x in inputs):
                return infer_outputs(schema, _as_given(node, inputs), inputs, {}, scope.opsets)
        return []

    def _refuse(self, node: NodeProto, scope: Scope, reason: str) -> None:
        inside = f"inside {scope.inside}" if scope.inside else ""
        self.refused[" ".join(filter(None, [op_name(node), reason, inside]))] += 1

    def _schema(self, node: NodeProto, scope: Scope) -> onnx.defs.OpSchema | None:
        domain = _domain(node.domain)
        try:
            return onnx.defs.get_schema(node.op_type, scope.opsets.get(domain, 1), domain)
        except onnx.defs.SchemaError:
            return None

    def _is_known(self, node: NodeProto, scope: Scope) -> bool:
        schema = self._schema(node, scope)
        is_local = (node.domain, node.op_type, node.overload) in self.functions
        return is_local or op_name(node) in RULES or bool(schema and functions.has_body(schema))

    def _check_names(self, nodes: Iterable[NodeProto], scope: Scope, seen: set[int]) -> None:
        for node in functions.all_nodes(nodes):
            if not self._is_known(node, scope):
                self._refuse(node, scope, "")
            elif (local := self.functions.get((node.domain, node.op_type, node.overload))) and id(local) not in seen:
                seen.add(id(local))
                self._check_names(local.node, scope._replace(opsets={**scope.opsets, **opsets_of(local)}), seen)

    def _outputs(self, node: NodeProto, scope: Scope) -> list[Value]:
        used = [scope.values[name] for name in functions.used_by(node)]
        if any(x is REFUSED for x in used) or not self._is_known(node, scope):
            self._check_names([node], scope, set())
            return []
        inputs = [scope.values[name] if name else None for name in node.input]
        name = (scope.prefix or "") + next(filter(None, node.output), node.op_type)
        if local := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._defined(node, self._call(local, node, inputs, name, scope), [], False, scope)
        schema, rule = self._schema(node, scope), RULES.get(op_name(node))
        attributes = self._attributes(node, schema, rule)
        if rule and rule.typed:
            inferred = []
        elif schema is None:
            raise Unsupported(f"in opset {scope.opsets.get(_domain(node.domain))}")
        elif any(x and x.items is not None for x in inputs):
            raise Unsupported("on a sequence")
        else:
            inferred = infer_outputs(schema, _as_given(node, inputs), inputs, attributes, scope.opsets)
        if rule:
            results = self._apply(rule, node, inputs, attributes, name, schema.since_version if schema else 1, scope)
        else:
            assert schema
            body = functions.standard_body(schema, _as_given(node, inputs), inputs)
            results = [*self._call(body, node, inputs, name, scope._replace(inside=scope.inside or op_name(node)))]
        varies = node.op_type not in _SHAPE_ONLY and any(x and x.varies for x in used)
        return self._defined(node, results, inferred, varies, scope)

    def _attributes(self, node: NodeProto, schema: onnx.defs.OpSchema | None, rule: Rule | None) -> dict[str, Any]:
        """Those that the rule takes."""
        if rule is None:
            return {}
        described = schema.attributes.items() if schema else ()
        defaults = {key: self.reader.attribute(a.default_value) for key, a in described if a.default_value.name}
        given = {attribute.name: self.reader.attribute(attribute) for attribute in node.attribute}
        for key in sorted(given.keys() - set(rule.attributes)):
            if key not in defaults or given[key] != defaults[key]:
                raise Unsupported(f"with the attribute {key}")
        return {key: value for key, value in (defaults | given).items() if key in rule.attributes}

    def _apply(
        self,
        rule: Rule,
        node: NodeProto,
        inputs: list[Value | None],
        attributes: dict[str, Any],
        name: str,
        version: int,
        scope: Scope,
    ) -> list[Result]:
        def translate(graph: GraphProto, arguments: Sequence[Value]) -> list[Value]:
            values: ChainMap[str, Value | None] = ChainMap({}, scope.values)
            inner = Scope(
                values, scope.opsets, scope.prefix or "", declared_ranks(graph), scope.inside, scope.depth + 1
            )
            self.add_initializers(graph, inner)
            values.update(zip((value.name for value in graph.input), arguments, strict=False))
            self.add_nodes(graph.node, inner)
            return [values[value.name] or REFUSED for value in graph.output]

        def accepts(graph: GraphProto, arguments: Sequence[Value]) -> bool:
            refused, self.refused = self.refused, Counter()
            with self.writer.block("trial"):
                translate(graph, arguments)
            self.refused, found = refused, self.refused
            return not found

        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        before = self.refused.total()
        try:
            context = Node(name, version, node.output, self.writer, translate, accepts)
            results = rule.function(context, *inputs, **attributes)
        except Unsupported:
            if self.refused.total() == before:
                raise
        if self.refused.total() > before:  # Something in a subgraph, which is listed already.
            return [REFUSED] * len(node.output)
        return [results] if isinstance(results, str | Value) else list(results)

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: list[Value | None], name: str, scope: Scope
    ) -> list[Value]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        inner = Scope(values, {**scope.opsets, **opsets_of(function)}, f"{name}/", {}, scope.inside, scope.depth + 1)
        self.add_nodes(functions.bound_nodes(function, node), inner)
        wanted = zip(function.output, node.output, strict=False)
        return [(values[own] or REFUSED) if outer else REFUSED for own, outer in wanted]

    def _defined(
        self, node: NodeProto, results: Sequence[Result], inferred: Sequence[Value], varies: bool, scope: Scope
    ) -> list[Value]:
        """Gives each result the name of its output."""
        if any(node.output[len(results) :]):
            raise Unsupported(f"with {len(node.output)} outputs")
        outputs = []
        for i, (name, result) in enumerate(zip(node.output, results, strict=False)):
            value = result if isinstance(result, Value) else replace(inferred[i], text=result)
            if name and value is not REFUSED and value.items is None:
                if not value.dtype:
                    raise Unsupported("with a result whose type is not known")
                text = self.writer.define((scope.prefix or "") + name, value.text, reserved=scope.prefix is None)
                shape = (None,) * scope.ranks[name] if value.shape is None and name in scope.ranks else value.shape
                value = replace(value, text=text, shape=shape, varies=varies or value.varies)
            outputs.append(value)
        return outputs


def _as_given(node: NodeProto, inputs: Sequence[Value | None]) -> NodeProto:
    """The node, without the inputs that its function's caller left out."""
    names = [name if x else "" for name, x in zip(node.input, inputs, strict=True)]
    return NodeProto(
        op_type=node.op_type, domain=_domain(node.domain), input=names, output=node.output, attribute=node.attribute
    )
