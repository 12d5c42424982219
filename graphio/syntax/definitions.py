"""The three ways to write a node (constant, expression, long form), and blocks of nodes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tfl.graphio.diagnostics import Diagnostic, Location, TflError
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.expressions import Call, Expression, ListOf, Literal, Name, Slice, parse_expression
from tfl.graphio.syntax.quote_hints import quoting_help
from tfl.graphio.syntax.tree import Mapping, Scalar, Sequence, Tree

RETURN = "return"
NON_FINITE = ("nan", "inf", "-inf")
_QUOTED_KEY = re.compile(r"""node\(['"].*['"]\)""")


@dataclass(slots=True)
class Definition:
    """One entry under `nodes` or in a block."""

    names: tuple[str, ...]  # Several for `q, r: qr(m)`.
    expression: Expression | None  # None if it could not be read, which is reported once.
    location: Location


@dataclass(slots=True)
class Block:
    name: str
    parameters: dict[str, Expression | None]  # With their defaults.
    definitions: list[Definition]  # One of them is called `return`.
    location: Location


def definition_key(name: str) -> str:
    """The key that defines `name`. One with a comma, say, is written as `node('a,b')`."""
    is_plain = "," not in name and name == name.strip() and name.isprintable() and not _QUOTED_KEY.fullmatch(name)
    return name if is_plain else f"node({name!r})"


def read_definitions(nodes: Mapping, errors: list[Diagnostic]) -> list[Definition]:
    definitions = []
    seen: dict[str, Location] = {}
    for key, tree in nodes.entries.items():
        location = nodes.keys[key]
        names = tuple(name.strip() for name in key.split(","))
        expression = None
        try:
            if _QUOTED_KEY.fullmatch(key) and isinstance(quoted := parse_expression(Scalar(key, key, location)), Name):
                names = (quoted.text,)
            for name in names:
                if not name:
                    raise TflError("a node needs a name", location, code="format")
                if name in seen:
                    help = f"the first is at {seen[name]}; rename one"
                    raise TflError(f"{name} is defined twice", location, help, "repeated-key")
                seen[name] = location
            if isinstance(tree, Scalar) and not tree.text and not tree.quoted:
                raise TflError(f"{key} has no definition", location, "give it a value or an expression", "format")
            expression = _long_form(tree) if isinstance(tree, Mapping) else read_expression(tree)
        except TflError as error:
            error.first.node = names[0]
            errors += error.diagnostics
        definitions.append(Definition(names, expression, location))
    return definitions


def read_expression(tree: Tree) -> Expression:
    """A value in which every string is an expression."""
    if isinstance(tree, Mapping):
        help = quoting_help(tree.location.source.line(tree.location.line))
        raise TflError("a mapping cannot stand here", tree.location, help, "format")
    if isinstance(tree, Sequence):
        return _list([read_expression(item) for item in tree.items], tree.location)
    return parse_expression(tree) if isinstance(tree.value, str) else Literal(tree.value, tree.location)


def _list(items: list[Expression], location: Location) -> Expression:
    values = [item.value for item in items if isinstance(item, Literal)]
    return Literal(values, location) if len(values) == len(items) else ListOf(items, location)


def _long_form(tree: Mapping) -> Call:
    if "op" not in tree.entries:
        help = "write {op: add, inputs: [a, b]}, or an expression such as a + b"
        raise TflError("a node in the long form needs the key op", tree.location, help, "format")
    op = tree.entries["op"]
    args = [_argument(item) for item in fields.items(tree.entries.get("inputs"))]
    keywords = {key: _argument(value) for key, value in tree.entries.items() if key not in ("op", "inputs")}
    call = Call(fields.text(op, "op"), args, keywords, op.location)
    call.operator = call.function in ("index", "literal", "list")  # What expressions write without a name.
    if call.function == "constant" and "value" in keywords:
        dtype = keywords.get("dtype")
        keywords["value"] = _data(keywords["value"], isinstance(dtype, Name) and dtype.text.lower() != "string")
    return call


def _data(value: Expression, numeric: bool) -> Expression:
    """A constant's strings are text, except that JSON has no other way to spell `nan` and `inf`."""
    if isinstance(value, ListOf):
        return _list([_data(item, numeric) for item in value.items], value.location)
    if isinstance(value, Literal) and value.value is ...:
        return Literal("...", value.location)
    if isinstance(value, Name):
        return Literal(float(value.text) if numeric and value.text in NON_FINITE else value.text, value.location)
    return value


def _argument(tree: Tree) -> Expression:
    """An argument in the long form, where a string is a name or a word and is never parsed."""
    if isinstance(tree, Scalar) and tree.value == "...":
        return Literal(..., tree.location)
    if isinstance(tree, Mapping):
        match list(tree.entries.items()):
            case [("text", Scalar() as text)]:
                return Literal(text.text, tree.location)
            case [("slice", Sequence([_, _, _] as bounds))]:
                return Slice([_argument(bound) for bound in bounds], tree.location)
        raise TflError("the long form holds one op", tree.location, "give this one a node of its own", "format")
    if isinstance(tree, Sequence):
        return _list([_argument(item) for item in tree.items], tree.location)
    return Name(tree.value, tree.location) if isinstance(tree.value, str) else Literal(tree.value, tree.location)


def read_block(signature: str, location: Location, body: Tree, errors: list[Diagnostic]) -> Block:
    name, parameters = _read_signature(signature, location)
    if isinstance(body, Mapping):
        definitions = read_definitions(body, errors)
    else:
        raise fields.wrong_value(body, f"the block {name}", "a mapping of nodes with a `return`")
    if RETURN not in body.entries:
        errors.append(Diagnostic(f"the block {name} returns nothing", location, "add a `return:` line", "format"))
        definitions.append(Definition((RETURN,), None, location))
    for definition in definitions:
        for clash in set(definition.names) & set(parameters):
            message = f"{clash} is both a parameter and a node of the block {name}"
            errors.append(Diagnostic(message, definition.location, "rename the node", "repeated-key", clash))
    return Block(name, parameters, definitions, location)


def _read_signature(signature: str, location: Location) -> tuple[str, dict[str, Expression | None]]:
    call = parse_expression(Scalar(signature, signature, location))
    if isinstance(call, Name):
        return call.text, {}
    if isinstance(call, Call) and not call.operator:
        parameters: dict[str, Expression | None] = {arg.text: None for arg in call.args if isinstance(arg, Name)}
        parameters |= call.keywords
        if len(parameters) == len(call.args) + len(call.keywords):
            return call.function, parameters
    help = "write it as name(x, units, scale=1.0), with each parameter once"
    raise TflError(f"{signature} is not a block's signature", location, help, "format")
