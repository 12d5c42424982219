"""Collects the nodes, blocks and weights of an imported graph, and leaves out those that nothing needs."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.importers.formats import WEIGHTS, Imported
from tfl.graphio.importers.onnx.values import Value, call, constant_text, quoted, reference, spelled
from tfl.graphio.syntax.definitions import RETURN, definition_key
from tfl.graphio.syntax.expressions import NAMED_NUMBERS

_MENTION = re.compile(r"node\('[^']*'\)|'[^']*'|[A-Za-z_][\w.]*")
_LONGEST_NAME = 200
_MOST_WRITTEN_OUT = 16


@dataclass
class Block:
    name: str
    parameters: list[str]
    lines: dict[str, str] = field(default_factory=dict)
    result: str = ""
    captured: list[str] = field(default_factory=list)  # What it uses of the blocks around it.

    def returns(self, results: Any) -> None:
        self.result = spelled(results)

    @property
    def passed(self) -> dict[str, str]:
        """The keywords that a call of it needs."""
        return {name: name for name in self.captured}


class Writer:
    """No two nodes, blocks or parameters get one name, so none hides another."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *NAMED_NUMBERS, RETURN}
        self._numbers = itertools.count(1)
        self._names: dict[str, str] = {}  # Of the top-level nodes, by how expressions refer to them.
        self._nodes: dict[str, str] = {}
        self._tensors: dict[str, Array] = {}
        self._blocks: dict[str, Block] = {}
        self._open: list[Block] = []
        self._draws: Counter[str] = Counter()

    def _identifier(self, hint: str) -> str:
        stem = re.sub(r"\W+", "_", hint[-40:], flags=re.ASCII).lstrip("_0123456789") or "value"
        return self._unique(f"{stem}_{next(self._numbers)}")

    def _unique(self, hint: str) -> str:
        name = hint = hint[-_LONGEST_NAME:]
        while name in self._taken:
            name = f"{hint}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def define(self, name: str, text: str, reserved: bool = False) -> str:
        """Adds a node to the open block, or else to the graph, and gives the expression that refers to it."""
        if not self._open:
            return self._define_at_top(name if reserved else self._unique(name), text)
        name = self._identifier(name)
        self._open[-1].lines[name] = text
        return name

    def draw_key(self, name: str) -> str | None:
        """What keys the draws of a node in a block, whose own name changes with every node before it."""
        self._draws[name] += 1
        count = self._draws[name] + (name in self._taken)
        return None if not self._open else name if count == 1 else f"{name} {count}"

    def _define_at_top(self, name: str, text: str) -> str:
        self._names[reference(name)], self._nodes[reference(name)] = name, text
        return reference(name)

    def constant(self, name: str, array: Array, reserved: bool = False, trainable: bool = False) -> Value:
        name = name if reserved else self._unique(name)
        if array.dtype.kind == "T" or (array.size <= _MOST_WRITTEN_OUT and not trainable):
            text = constant_text(array)
        else:
            text, self._tensors[reference(name)] = call("load", quoted(WEIGHTS), quoted(name)), array
        text = self._define_at_top(name, call("variable", text) if trainable else text)
        return Value(text, _dtype_name(array), array.shape, None if trainable else array)

    def literal(self, name: str, array: Array) -> Value:
        """A constant that is yet to be named. Only one with many elements needs a node at the top level."""
        if array.size > _MOST_WRITTEN_OUT:
            return self.constant(name, array)
        return Value(constant_text(array), _dtype_name(array), array.shape, array)

    @contextlib.contextmanager
    def block(self, hint: str, *parameters: str) -> Iterator[Block]:
        """Nodes that are defined meanwhile belong to it."""
        block = Block(self._identifier(hint), [self._identifier(name) for name in parameters])
        self._open.append(block)
        try:
            yield block
        finally:
            self._open.pop()
        needed = _mentioned([block.result], block.lines)
        block.lines = {name: text for name, text in block.lines.items() if name in needed}
        around = (name for outer in self._open for name in (*outer.parameters, *outer.lines))
        block.captured = [name for name in around if name in needed]
        self._blocks[block.name] = block

    def finish(self, inputs: Iterable[str], outputs: list[str]) -> Imported:
        bodies = {name: " ".join([*block.lines.values(), block.result]) for name, block in self._blocks.items()}
        needed = _mentioned(map(reference, [*inputs, *outputs]), self._nodes | bodies)
        blocks = {
            call(name, *block.parameters, *block.captured): block.lines | {RETURN: block.result}
            for name, block in self._blocks.items()
            if name in needed
        }
        nodes = {definition_key(self._names[key]): text for key, text in self._nodes.items() if key in needed}
        return Imported(  # The nodes come last, so that more can be appended to the file.
            {"outputs": outputs, **({"blocks": blocks} if blocks else {}), "nodes": nodes},
            {self._names[key]: array for key, array in self._tensors.items() if key in needed},
        )


def _dtype_name(array: Array) -> str:
    return "string" if array.dtype.kind == "T" else array.dtype.name


def _mentioned(texts: Iterable[str], definitions: Mapping[str, str]) -> set[str]:
    """The words in `texts`, in those words' definitions, and so on."""
    found: set[str] = set()
    pending = list(texts)
    while pending:
        words = set(_MENTION.findall(pending.pop())) - found
        found |= words
        pending += [definitions[word] for word in words if word in definitions]
    return found
