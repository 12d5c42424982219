"""Writes the nodes of a graph, or of one of its functions, as tfl expressions."""

from __future__ import annotations

import ast
import keyword
import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tfl.graphio.importers.tensorflow.nodes import (
    ARGUMENT,
    LOOPS,
    Node,
    Nodes,
    Port,
    Unsupported,
    damaged,
    downstream,
    origin,
    reached,
)
from tfl.graphio.importers.tensorflow.parser import ELEMENT_FIELDS
from tfl.graphio.importers.tensorflow.roles import has_effect, is_scaffolding, variable_behind
from tfl.graphio.syntax.expressions import KEYWORD_VALUES

MOST_WRITTEN_OUT = 16  # A larger constant goes to the file of weights.
# Their one expression gives a list.
LISTS = (
    *("Split", "SplitV", "Unpack", "TopKV2", "DynamicPartition", "If", "StatelessIf", *LOOPS),
    *("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2"),
)
_TYPE_ATTRIBUTES = ("T", "dtype", "DstT", "element_dtype", "out_type", "out_idx", "output_type", "Tparams", "Tout")
MISTAKES = (ArithmeticError, AttributeError, LookupError, MemoryError, SyntaxError, TypeError, ValueError)


# One result, one for each of the node's outputs, or a node in the long form.
Translation = str | list[str] | dict[str, Any]
Rule = str | list[str] | Callable[["Op"], Translation]


@dataclass
class Model:
    """What the scopes of one file share."""

    rules: Mapping[str, Rule]
    initializers: dict[str, Node]
    trained: set[Node]
    blocks: dict[str, dict[str, Any]] = field(default_factory=dict)
    tensors: dict[str, NDArray[Any]] = field(default_factory=dict)


def spelled(value: Any) -> str:
    """A Python value as a literal."""
    if isinstance(value, list | tuple):
        return listing(map(spelled, value))
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if not isinstance(value, int | float | str):
        raise TypeError("an attribute is of the wrong kind")
    return repr(value)


def listing(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def reference(name: str) -> str:
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in KEYWORD_VALUES
    return name if is_plain else f"node({name!r})"


class Scope:
    def __init__(
        self, model: Model, nodes: Nodes, arguments: Mapping[str, str] = {}, known: Mapping[str, Any] = {}
    ) -> None:
        self.model, self.nodes = model, nodes
        self.arguments = arguments  # How each parameter of a function is written.
        self.known = known  # The values of those that are small constants.
        self.effective = downstream(nodes, has_effect)
        self.used: set[Port] = set()  # By the node being written.
        self.gaps: set[str] = set()  # The nodes that tfl lacks.

    def key(self, name: str) -> str:
        """The name that a node gets. Inside a block, a few words are taken."""
        is_taken = self.arguments and name.rstrip("_") in ("return", "state", "outer")
        return f"{name}_" if is_taken else name

    def spell(self, port: Port) -> str:
        node = self.nodes[port.node]
        if node.op == ARGUMENT and port.node in self.arguments:
            return self.arguments[port.node]
        if node.op in LOOPS:  # In tfl, it gives only what it changes.
            unchanged = node.attrs["body"].unchanged
            if port.item in unchanged:
                return self.spell(node.inputs[port.item])
            port = Port(port.node, port.item - sum(i < port.item for i in unchanged))
        self.used.add(port)
        if node.op in LISTS:
            return f"{reference(self.key(port.node))}[{port.item}]"
        return reference(self.key(port.node) + (f":{port.item}" if port.item else ""))

    def value(self, port: Port) -> Any:
        """A small constant of integers, as a number or nested lists, or else None."""
        node = self.nodes[origin(self.nodes, port).node]
        if node.op != "Const":
            return self.known.get(node.name)
        constant = node.attrs["value"]
        if constant.dtype not in ("int32", "int64") or (size := math.prod(constant.shape)) > MOST_WRITTEN_OUT:
            return None
        elements = constant.elements()
        return (elements if len(elements) == size else elements.repeat(size)).reshape(constant.shape).tolist()

    def effects(self, names: Iterable[str]) -> list[str]:
        """The control inputs that matter. Nothing else could tell whether a pure node ran."""
        kept = [name for name in dict.fromkeys(names) if name in self.effective]
        self.used.update(map(Port, kept))
        return [reference(self.key(name)) for name in kept]

    def definitions(self, roots: Sequence[Port]) -> dict[str, Any]:
        """Every node but those that nobody would ask for, and that no other uses any more."""
        translated: dict[str, list[Any]] = {}
        uses: dict[str, set[Port]] = {}
        for name, node in self.nodes.items():
            self.used = uses[name] = set()
            translated[name] = [] if node.op == ARGUMENT else self._translated(node)
        consumed = {source for node in self.nodes.values() for source in node.sources}
        wanted = [name for name, node in self.nodes.items() if not is_scaffolding(node, name in consumed)]
        kept = set(reached([*wanted, *(port.node for port in roots)], lambda name: [port.node for port in uses[name]]))
        used, entries = set(roots).union(*(uses[name] for name in kept)), {}
        for name in filter(kept.__contains__, translated):
            for item, result in enumerate(translated[name]):
                if item == 0 or Port(name, item) in used or self.nodes[name].op == "IdentityN":
                    entries[self.key(name) + (f":{item}" if item else "")] = result
        for name, item in sorted(used):
            node = self.nodes[name]
            if node.op not in LISTS and 0 < len(translated.get(name, ())) <= item:
                what = "" if name in self.gaps else f"{node.op} with its result {item} in use"
                entries[f"{self.key(name)}:{item}"] = f"unsupported({what!r}, [{reference(self.key(name))}])"
        return entries

    def _translated(self, node: Node) -> list[Any]:
        op = Op(self, node)
        try:
            result = op.translated()
            results = result if isinstance(result, list) else [result]
            after = self.effects(op.after)
            return [_ordered(text, after) if after and isinstance(text, str) else text for text in results]
        except Unsupported as reason:
            self.gaps.add(node.name)
            # The edge that closes a loop of the old kind would be a cycle.
            inputs = [] if node.op == "NextIteration" else [*op.inputs(), *self.effects(node.controls)]
            return [f"unsupported({f'{node.op} {reason}'.strip()!r}, {listing(inputs)})"]
        except MISTAKES as error:
            missing = "an input" if isinstance(error, IndexError) else error
            cause = f"it lacks {missing}" if isinstance(error, LookupError) else error
            raise damaged(f"its {node.op} node {node.name} is malformed: {cause}") from None


def _ordered(text: str, after: list[str]) -> str:
    tree = ast.parse(text, mode="eval").body
    is_call = isinstance(tree, ast.Call) and not text.startswith("node(")
    start = text[:-1] if is_call else f"identity({text}"
    return f"{start}{'' if start.endswith('(') else ', '}after={listing(after)})"


class Op(string.Formatter):
    """One node, as a rule sees it. In a template:

    {0} is an input, {0:static} the same or its value, and {0:variable} the variable behind it;
    {axis} is an attribute, and {axis:-1} one with a default.
    """

    def __init__(self, scope: Scope, node: Node) -> None:
        self.scope, self.node, self.attrs = scope, node, node.attrs
        self.after = list(node.controls)

    def translated(self) -> Translation:
        rule = self.scope.model.rules.get(self.node.op)
        if rule is None:
            raise Unsupported
        passed_on = ("resource", "variant") if self.node.op == "Identity" else ()
        for dtype in map(self.attrs.get, _TYPE_ATTRIBUTES):
            if isinstance(dtype, str) and dtype not in (*ELEMENT_FIELDS, *passed_on):
                raise Unsupported(f"of type {dtype}")
        if isinstance(rule, list):
            return list(map(self.format, rule))
        return self.format(rule) if isinstance(rule, str) else rule(self)

    def input(self, index: int) -> str:
        port = self.node.inputs[index]
        source = self.scope.nodes[port.node]
        # In TensorFlow 1, `v/read` shares the variable's memory, and so shows what its user waited for.
        if source.op == "Identity" and port.node == f"{source.inputs[0].node}/read" and not source.controls:
            port = source.inputs[0] if self.node.name in self.scope.effective else port
        return self.scope.spell(port)

    def inputs(self, start: int = 0, stop: int | None = None) -> list[str]:
        return [self.input(i) for i in range(len(self.node.inputs))[start:stop]]

    def value(self, index: int) -> Any:
        return self.scope.value(self.node.inputs[index])

    def static(self, index: int) -> str:
        value = self.value(index)
        if value is None or self.node.inputs[index].node in self.scope.effective:
            return self.input(index)
        return spelled(value)

    def variable(self, index: int) -> str:
        port = self.node.inputs[index]
        self.after.append(port.node)
        return self.scope.spell(variable_behind(self.scope.nodes, port))

    def get_value(self, key: int | str, args: Any, kwargs: Any) -> int | str:
        return key

    def format_field(self, key: int | str, spec: str) -> str:
        if isinstance(key, int):
            return {"": self.input, "static": self.static, "variable": self.variable}[spec](key)
        if key not in self.attrs and spec:
            return spec
        value = self.attrs[key]
        is_word = key in (*_TYPE_ATTRIBUTES, "padding", "data_format", "mode") and str(value).isalnum()
        return str(value) if is_word else spelled(value)
