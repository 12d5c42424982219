"""The table of ONNX ops. A rule is a function that writes the tfl expression for each of a node's outputs.

Its positional parameters are the node's inputs, and its keyword-only ones the attributes. A node that sets any other
attribute is refused, so that what a later opset adds is never silently ignored.
"""

from __future__ import annotations

import inspect
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx

from tfl.graphio.importers.onnx.collector import Writer
from tfl.graphio.importers.onnx.values import Unsupported, Value

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
Result = str | Value  # A Value brings its own type. That of a string is inferred.


@dataclass
class Node:
    """What a rule can see of its node, besides inputs and attributes."""

    name: str
    version: int  # The opset in which the op took the meaning that it has here.
    outputs: Sequence[str]  # Empty names are not wanted.
    writer: Writer
    translate: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]  # A subgraph, on these inputs.
    accepts: Callable[[onnx.GraphProto, Sequence[Value]], bool]  # Whether `translate` would refuse nothing.

    def let(self, hint: str, text: str) -> str:
        """Names a result that is used more than once."""
        return self.writer.define(f"{self.name}/{hint}", text)

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])


class Rule(NamedTuple):
    function: Callable[..., Result | Sequence[Result]]
    attributes: Collection[str]
    sizing: Collection[int] = ()  # The inputs that decide a shape, and so are never trained.
    typed: bool = False  # It gives Values, so ONNX's inference is not asked.


RULES: dict[str, Rule] = {}


def rule(
    *names: str, sizing: Collection[int] = (), typed: bool = False, attributes: Collection[str] = ()
) -> Callable[[_F], _F]:
    """`attributes` are those that the function takes as `**keywords`."""

    def register(function: _F) -> _F:
        parameters = inspect.signature(function).parameters.values()
        named = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
        RULES.update(dict.fromkeys(names, Rule(function, [*named, *attributes], sizing, typed)))
        return function

    return register


def templates(table: Mapping[str, str]) -> None:
    """Registers ops that are one expression, in which `{0}` is an input and `{alpha}` an attribute."""

    def as_rule(template: str) -> Rule:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field and not field.isdigit()]
        return Rule(lambda n, *inputs, **attributes: template.format(*inputs, **attributes), fields)

    RULES.update({name: as_rule(template) for name, template in table.items()})


def chosen(attribute: str, word: str, choices: Mapping[str, _T]) -> _T:
    if word not in choices:
        raise Unsupported(f"with {attribute} {word}")
    return choices[word]
