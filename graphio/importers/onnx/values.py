"""What the importer knows of a tensor, and how an expression spells names and literals."""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tfl.graphio.data.tensors.floats import with_short_digits
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.syntax.expressions import KEYWORD_VALUES

Shape = tuple[int | None, ...]
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)


class Unsupported(Exception):
    """A node that tfl cannot compute faithfully. The message, if any, continues the op's name."""


class Source(NamedTuple):
    op: str
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, or a sequence of them. In an f-string it is the expression that gives it."""

    text: str
    dtype: str = ""  # Empty if it is not known, as after a node that was refused.
    shape: Shape | None = None
    known: Array | None = None  # Its elements. An array of objects has None for those that depend on the feeds.
    varies: bool = False  # It differs between the iterations of a loop around it.
    items: tuple[Value, ...] | None = None
    earlier: Value | None = None  # What a loop put in a sequence before `items`, stacked along a new first axis.
    is_guess: bool = False  # Its type follows from a guess about a node that tfl does not support.
    source: Source | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.text

    def operand_of(self, op: str) -> Value | None:
        """The first input of the node that made it, if that is an `op`."""
        return self.source.inputs[0] if self.source and self.source.op == op else None

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise Unsupported("on a tensor whose rank is not known before the model runs")
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def constant(self) -> Any:
        """Its elements as nested lists, if all are known."""
        return None if self.known is None or self.known.dtype == object else self.known.tolist()

    @property
    def length(self) -> int:
        """How many numbers a scalar or a list holds."""
        if self.shape is None or None in self.shape:
            raise Unsupported("with a list whose length is not known before the model runs")
        return int(np.prod(self.shape))  # type: ignore[arg-type]

    @property
    def numbers(self) -> list[Any]:
        """Each element of a list: a number if it is known, and otherwise an expression."""
        known = [None] * self.length if self.known is None else self.known.ravel().tolist()
        return [(f"{self}[{i}]" if self.shape else self.text) if x is None else x for i, x in enumerate(known)]

    @property
    def static(self) -> str:
        """For an argument that takes plain numbers."""
        return self.text if self.constant is None else spelled(self.constant)

    def fixed_size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape is not None else None

    def size(self, axis: int) -> int | str:
        """The leading axis is always looked up, so that a converted graph can be given another batch size."""
        fixed = self.fixed_size(axis)
        return f"shape({self})[{axis}]" if fixed is None or axis == 0 else fixed


def quoted(text: str) -> str:
    """A string literal with no quote inside it."""
    escaped = (c if c.isprintable() and c not in "'\"\\" else f"\\U{ord(c):08x}" for c in text)
    return f"'{''.join(escaped)}'"


def reference(name: str) -> str:
    is_plain = _PLAIN_NAME.fullmatch(name) and not any(map(keyword.iskeyword, name.split(".")))
    return name if is_plain and name not in KEYWORD_VALUES else f"node({quoted(name)})"


def spelled(value: Any) -> str:
    """Numbers, words, expressions and lists of them."""
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(spelled, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def call(function: str, *arguments: Any, **keywords: Any) -> str:
    """Keywords that are None or False are left out."""
    given = [f"{key}={spelled(value)}" for key, value in keywords.items() if value is not None and value is not False]
    return f"{function}({', '.join([*map(spelled, arguments), *given])})"


def constant_text(array: Array) -> str:
    if array.dtype.kind == "T":
        return call("constant", [quoted(text) for text in array.ravel().tolist()], "string", array.shape)
    if array.size == 0:
        return call("zeros", array.shape, array.dtype.name)
    return call("constant", with_short_digits(array).tolist(), array.dtype.name)


def as_type(x: Value, dtype: str) -> str:
    return x.text if x.dtype == dtype else f"cast({x}, {dtype})"


def along(x: Value | str, axis: int, key: str) -> str:
    """Indexes one axis."""
    keys = [*[":"] * axis, key] if axis >= 0 else ["...", key, *[":"] * (-1 - axis)]
    return f"{x}[{', '.join(keys)}]"


def per_channel(x: Value | str, trailing: int) -> str:
    """A vector, ready to broadcast along the axis that has `trailing` axes after it."""
    return call("reshape", x, [-1, *[1] * trailing]) if trailing else str(x)


def moved_axis(x: Value | str, rank: int, source: int, target: int) -> str:
    order = [axis for axis in range(rank) if axis != source % rank]
    order.insert(target % rank, source % rank)
    return str(x) if order == sorted(order) else call("transpose", x, order)
