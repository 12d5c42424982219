"""The attributes that primitives take. `instr.typed(Slice)` gives an instruction's, in a form that mypy can check."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

Labels = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
Combining = Literal["add", "multiply", "maximum", "minimum"]


class Sliding(NamedTuple):
    """How a filter moves over images laid out as [batch, *spatial, channels]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding
    groups: int = 1


class Bare(TypedDict):
    """The types and shapes of the operands and results say it all."""


class Size(TypedDict):
    size: int  # An open one, which every element holds.


class Along(TypedDict):
    axis: int


class Transpose(TypedDict):
    order: tuple[int, ...]


class Slice(Along):
    start: int
    step: int


class Pad(TypedDict):
    before: tuple[int, ...]
    value: Any


class Windows(Along):
    stride: int
    dilation: int


class Decode(TypedDict):
    format: str  # A row of the table in `storage_formats.py`.


class Scatter(TypedDict):
    kind: Combining


class Reduce(Scatter):
    axes: tuple[int, ...]


class Sort(TypedDict):
    descending: bool


class Dot(TypedDict):
    labels: tuple[Labels, ...]  # Of the two operands' axes, and of the result's.


class Convolution(TypedDict):
    sliding: Sliding


class Composite(TypedDict):
    name: str
    settings: Mapping[str, Any]
    rule: Callable[..., Any] | None


class Branch(TypedDict):
    bodies: list[Any]  # Programs.


class Loop(Branch):
    carried: int


class While(Loop):
    limit: int | None


class Scan(Loop):
    sliced: int
    length: int
    reverse: bool


class Call(TypedDict):
    callee: Any
