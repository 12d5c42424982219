"""Writes a rewritten graph as the data of a graph file: as expressions for people, or in the long form."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Body, Dimension, Node, Ref, Value, error_at, is_automatic, refs_in
from tfl.engine.model.portable_inputs import portable_inputs
from tfl.engine.ops.arguments import WORDS
from tfl.engine.ops.registry import OPS
from tfl.engine.optimizer.passes import Optimized
from tfl.engine.optimizer.rewriter import depends_on_name
from tfl.engine.program.dtypes import Array, dtype_name
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import with_short_digits
from tfl.graphio.diagnostics import Location, SourceFile
from tfl.graphio.syntax import expressions as e
from tfl.graphio.syntax.definitions import definition_key
from tfl.graphio.syntax.document import FORMAT_VERSION
from tfl.graphio.syntax.printer import expression_data, inputs_data, long_form_data, train_data

_NOWHERE = Location(SourceFile("", ""), 1, 1)
_LARGE = 64  # A constant of more elements goes to the file of tensors.
_LONGEST_LINE = 8  # Ops in one expression.
_TEXT_KINDS = (*WORDS, "Dimensions")


class Listing:
    def __init__(self, optimized: Optimized, long_form: bool, folder: Path, tensor_file: str | None) -> None:
        """The file will lie in `folder`. Without a `tensor_file`, large constants are written out."""
        self.r, self.outputs = optimized.rewriter, optimized.outputs
        self.long_form, self.folder, self.tensor_file = long_form, folder, tensor_file
        self.tensors: dict[str, Array] = {}
        self.blocks: dict[str, Any] = {}
        self.members: dict[Body | None, list[Node]] = defaultdict(list)
        self.users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.r.nodes:
            self.members[node.body].append(node)
            for ref in (*node.inputs, *node.after, *node.after):  # What `after` names needs a name.
                self.users[ref.node].append(node)
        for ref in self.r.kept.values():
            self.users[ref.node] += [None, None]
        self.inlined: set[Node] = set()
        self.names: dict[Ref, e.Expression] = {}  # How the current scope refers to what is not at the top level.
        self.top_names = {*(node.name for node in self.members[None]), *self.r.kept, *self.r.graph.dimensions}

    def data(self) -> dict[str, Any]:
        document, nodes = self.r.graph.document, self._lines(None, {}, None)
        for name, ref in self.r.kept.items():
            if name != ref.name and name != f"{ref.name}:0" and not is_automatic(ref.name) | bool(ref.node.collections):
                nodes[definition_key(name)] = self._data(self._reference(ref, None))
        header = {
            "version": FORMAT_VERSION,
            "name": document.name,
            "description": document.description,
            "seed": document.seed,
            "task": document.task and document.task.name,
        }
        data = header | {"blocks": self.blocks, "nodes": nodes, "outputs": self.outputs, "classes": document.classes}
        data["inputs"] = inputs_data(portable_inputs(document), document.folder, self.folder)
        if document.train:
            settings = [
                {key: self._value(v, "Tensor", None) for key, v in values.items()} for values in self.r.graph.settings
            ]
            data["train"] = train_data(document.train, settings, document.data_folder, self.folder)
        return {key: value for key, value in data.items() if value or key == "outputs"}

    def _data(self, expression: e.Expression) -> Any:
        return long_form_data(expression) if self.long_form else expression_data(expression)

    def _lines(self, body: Body | None, local_names: dict[Node, str], control: Node | None) -> dict[str, Any]:
        nodes = [node for node in self.members[body] if node.op.name != "body_input"]
        self._choose_inlined(nodes, control)
        unpacked = {} if self.long_form else self._unpacked(nodes)
        taken_apart = {item for items in unpacked.values() for item in items}
        lines = {}
        for node in sorted(nodes, key=lambda node: unpacked[node][0].order if node in unpacked else node.order):
            if node not in self.inlined and node not in taken_apart:
                names = [local_names.get(item, item.name) for item in unpacked.get(node, [node])]
                lines[", ".join(map(definition_key, names))] = self._data(self._call(node, control))
        return lines

    def _choose_inlined(self, nodes: list[Node], control: Node | None) -> None:
        """A node with an automatic name and one user stands in that user's expression, if it means the same there."""
        lines: dict[Node, Node] = {}
        ops: dict[Node, list[str]] = defaultdict(list)
        for node in reversed(nodes):
            (user, *others), line = self.users[node] or [control], node
            if not self.long_form and is_automatic(node.name) and not others and self._fits_in(node, user, control):
                line = lines.get(user, user) if user else node
                keeps_name = node.name == f"{line.name}/{node.op.name}_1" and node.op.name not in ops[line]
                is_seeded = control is not None and node.op.family == "Random"
                if len(ops[line]) >= _LONGEST_LINE or (depends_on_name(node) and not keeps_name and not is_seeded):
                    line = node
                else:
                    self.inlined.add(node)
            lines[node] = line
            ops[line].append(node.op.name)

    def _fits_in(self, node: Node, user: Node | None, control: Node | None) -> bool:
        if node.is_variable or node.collections or node.op.family == "Control" or self._is_large(node):
            return False
        if node.op.name == "literal" and user and user.op.name == "list":  # A list of literals would be one tensor.
            return False
        if user is None or user is control:  # It is a setting of the optimizer, or what a body returns.
            return True
        # `after` and `device` cover a call's arguments too.
        return (
            user.body is node.body
            and set(user.after) <= set(node.after)
            and (user.device is None or node.device is not None)
        )

    def _unpacked(self, nodes: list[Node]) -> dict[Node, list[Node]]:
        """The nodes that can be written as `q, r: qr(m)`."""
        unpacked = {}
        for node in nodes:
            if (
                isinstance(node.result, list)
                and len(node.result) > 1
                and is_automatic(node.name)
                and node.op.family != "Control"
            ):
                users = [
                    user
                    for user in self.users[node]
                    if user and user.op.name == "identity" and not is_automatic(user.name)
                    if definition_key(user.name) == user.name
                ]
                plain = all((u.after, u.device, u.collections, u.body) == ((), None, (), node.body) for u in users)
                by_item = {user.inputs[0].item: user for user in users if plain}
                if len(by_item) == len(node.result) == len(self.users[node]):
                    unpacked[node] = [by_item[i] for i in range(len(by_item))]
        return unpacked

    def _is_large(self, node: Node) -> bool:
        is_data = node.op.name == "load" or (node.op.name == "constant" and isinstance(node.args["value"], np.ndarray))
        return is_data and self.tensor_file is not None and node.result.size > _LARGE and node.result.dtype.kind != "T"

    def _reference(self, ref: Ref, user: Node | None) -> e.Expression:
        if ref in self.names and ref.node not in self.inlined:
            return self.names[ref]
        whole = (
            self._call(ref.node, user)
            if ref.node in self.inlined
            else self.names.get(Ref(ref.node)) or e.Name(ref.node.name, _NOWHERE)
        )
        return whole if ref.item is None else self._item(whole, ref.item)

    def _item(self, whole: e.Expression, item: int) -> e.Expression:
        if self.long_form and isinstance(whole, e.Name):
            return e.Name(f"{whole.text}:{item}", _NOWHERE)
        return e.Call("index", [whole, e.Literal(item, _NOWHERE)], {}, _NOWHERE, operator=True)

    def _value(self, value: Value, kind: str, user: Node | None) -> e.Expression:
        if isinstance(value, Ref):
            return self._reference(value, user)
        if isinstance(value, Dimension) or (isinstance(value, str) and kind in _TEXT_KINDS):
            return e.Name(value.name if isinstance(value, Dimension) else value, _NOWHERE)
        if isinstance(value, slice):
            return e.Slice(
                [self._value(bound, kind, user) for bound in (value.start, value.stop, value.step)], _NOWHERE
            )
        if isinstance(value, list):
            return e.ListOf([self._value(item, kind, user) for item in value], _NOWHERE)
        if isinstance(value, float) and not math.isfinite(value) and (word := repr(abs(value))) in self.top_names:
            message = f"the rewritten graph needs the number {word}, and the name {word} stands for something else here"
            raise error_at(user, message, f"rename {word}")
        return e.Text(value, _NOWHERE) if isinstance(value, str) and kind == "str" else e.Literal(value, _NOWHERE)

    def _call(self, node: Node, around: Node | None) -> e.Expression:
        """`around` is the call that it stands in, whose `after` and `device` it need not repeat."""
        op, args = node.op, self._constant_args(node) if node.op.name in ("constant", "load") else node.args
        name = "load" if "file" in args else "constant" if op.name == "load" else op.name
        keywords: dict[str, e.Expression] = {}
        if op.family == "Control":
            keywords, args = self._bodies(node), {key: value for key, value in args.items() if key != "x"}
        elif op.family == "Random" and node.body and args.get("seed") is None:  # Names in a body may not survive.
            args = {**args, "seed": node.name}
        kinds = {
            key: op.parameter(key).kind
            if name == op.name
            else "DType"
            if key == "dtype"
            else "str"
            if name == "load"
            else "Tensor"
            for key in args
        }
        keywords = {
            key: keywords.get(key) or self._value(value, kinds[key], node) for key, value in args.items()
        } | keywords
        if after := [ref for ref in node.after if not around or ref not in around.after]:
            keywords["after"] = e.ListOf([self._reference(ref, node) for ref in after], _NOWHERE)
        if node.device and node.device != (around and around.device):
            keywords["device"] = e.Text(node.device, _NOWHERE)
        if node.collections:
            keywords["collections"] = e.ListOf([e.Name(tag, _NOWHERE) for tag in node.collections], _NOWHERE)
        positional = []
        is_data = name == "constant" and not _has_names(keywords["value"])  # Under `value` they would be read as text.
        for parameter in OPS[name].positional:
            if parameter.name not in keywords or (
                self.long_form and (parameter.kind not in _OPERANDS or is_data) and not op.rest
            ):
                break
            if parameter.kind in ("bool", "Word") or (
                parameter.default is None and parameter.kind == "Tensor" and name == "placeholder"
            ):
                break
            positional.append(keywords.pop(parameter.name))
        if op.rest and isinstance(rest := keywords.pop(op.rest.name), e.ListOf):
            positional += rest.items
        if (
            name == "identity"
            and not keywords
            and not self.long_form
            and node.inputs
            and node.inputs[0].item is not None
        ):
            return positional[0]
        return e.Call(name, positional, keywords, _NOWHERE, operator=op.internal)

    def _constant_args(self, node: Node) -> dict[str, Value]:
        on_disk = node.op.name == "load" and str(node.args["file"]) not in self.r.graph.document.unsaved
        if on_disk and node.location and not node.inputs:
            path = Path(os.path.realpath(Path(node.location.source.path).parent / node.args["file"]))
            if path.is_relative_to(folder := os.path.realpath(self.folder)) and path != Path(
                folder, self.tensor_file or ""
            ):
                return {**node.args, "file": path.relative_to(folder).as_posix()}
        elif not isinstance(node.args.get("value"), np.ndarray) and node.op.name != "load":
            return node.args
        value: Value = node.args["value"] if node.op.name == "constant" else constant_value(node.result)
        if self._is_large(node):
            key = node.args.get("key") if node.args.get("file") == self.tensor_file else node.name
            self.tensors[key or node.name] = value
            return {"file": self.tensor_file, "key": key or node.name}
        return {"value": json_ready(value), "dtype": dtype_name(value.dtype)} | (
            {} if value.size else {"shape": list(value.shape)}
        )

    def _bodies(self, control: Node) -> dict[str, e.Expression]:
        """Writes a control node's bodies as blocks. Gives their names, and keywords for what they capture."""
        bodies = {key: value for key, value in control.args.items() if isinstance(value, Body)}
        outer_names = self.names
        keywords: dict[str, e.Expression] = {}
        stem = _identifier(self.names[Ref(control)].text if Ref(control) in self.names else control.name)  # type: ignore[union-attr]
        for key, body in bodies.items():
            inside = [
                node for other, nodes in self.members.items() if other and other.is_within(body) for node in nodes
            ]
            used = [
                *(ref for node in inside if node.op.name != "body_input" for ref in (*node.inputs, *node.after)),
                *refs_in(body.result),
            ]
            captured = list(dict.fromkeys(ref for ref in used if ref.node.body and not ref.node.body.is_within(body)))
            taken = {*self.top_names, *e.NAMED_NUMBERS}
            parameters = [_unique(name, taken) for name in ("state", "item")[: len(body.parameters)]]
            self.names = {}
            for name, parameter in zip(parameters, body.parameters, strict=True):
                whole = e.Name(name, _NOWHERE)
                self.names |= (
                    {ref: self._item(whole, i) for i, ref in enumerate(parameter)}
                    if isinstance(parameter, list)
                    else {parameter: whole}
                )
            passed = {ref: _unique(f"{key}_uses", taken) for ref in captured}
            prefix = re.compile(
                rf"^({re.escape(control.name)}|{re.escape(control.name.partition('/')[0])})\.({key}\.)?"
            )
            local = {
                node: _unique(_identifier(prefix.sub("", node.name), keep_automatic=True), taken)
                for node in self.members[body]
                if node.op.name != "body_input"
            }
            self.names |= {
                ref: e.Name(name, _NOWHERE)
                for ref, name in (*passed.items(), *((Ref(n), name) for n, name in local.items()))
            }
            lines = self._lines(body, local, control)
            lines["return"] = expression_data(self._value(body.result, "Tensor", control), refer_by_name=self.long_form)
            self.names = outer_names
            block = _unique(f"{stem}_{key}", {*OPS, *(signature.partition("(")[0] for signature in self.blocks)})
            self.blocks[f"{block}({', '.join([*parameters, *passed.values()])})"] = lines
            keywords |= {
                key: e.Name(block, _NOWHERE),
                **{name: self._reference(ref, control) for ref, name in passed.items()},
            }
        return keywords


_OPERANDS = ("Tensor", "Tensors", "list[Tensor]", "Variable", "Raw")


def _has_names(expression: e.Expression) -> bool:
    return (
        any(map(_has_names, expression.items)) if isinstance(expression, e.ListOf) else isinstance(expression, e.Name)
    )


def _identifier(name: str, keep_automatic: bool = False) -> str:
    """With `keep_automatic`, a name that was automatic still looks it, so that it is treated alike when read again."""
    if keep_automatic and is_automatic("." + name):
        return name if "/" in name else f"{name}/result_1"
    return re.sub(r"\W|^(?=\d)", "_", name)


def _unique(name: str, taken: set[str]) -> str:
    count, unique = 1, name
    while unique in taken:
        count += 1
        unique = f"{name}_{count}"
    taken.add(unique)
    return unique


def json_ready(value: Array) -> Any:
    """Nested lists whose floats have only the digits that their type needs."""
    return with_short_digits(value).tolist()
