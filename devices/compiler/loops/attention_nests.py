"""The nests of the primitives that `rewrites/attention.py` makes. It also defines the words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import Index, Var
from tfl.devices.compiler.loops.nests import Attention, Home, Nest, Store
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.ir import Instr, Tensor
from tfl.engine.program.open_sizes import typical

ATTENTION = ("scores", "attend", "attend_back")
DEPTH = -1  # A label, which also finds its index at the end of the grid's.
SHORTEST_DEPTH = 4  # A depth is a multiple of this, so that it is walked in whole vectors.
FEW_QUERIES = 12  # Fewer would leave most of a vector's lanes idle.

_Value = Callable[[Tensor, tuple[Index, ...]], Expr]


def has_few_queries(instr: Instr) -> bool:
    if instr.prim == "scores":
        grid, keys = instr.output.shape, instr.attrs["labels"][1]
    else:
        grid, keys = instr.inputs[0].shape, instr.attrs["labels"][0]
    return typical(math.prod(size for axis, size in enumerate(grid) if axis not in keys)) < FEW_QUERIES


def _place(labels: Sequence[int], at: Sequence[Index], depth: Var) -> tuple[Index, ...]:
    return tuple([*at, depth.index][label] for label in labels)


def _depth_of(tensor: Tensor, labels: Sequence[int]) -> Var:
    return Var(tensor.shape[labels.index(DEPTH)])


def score(instr: Instr, at: Sequence[Index], value: _Value) -> Expr:
    """Its factors are the query's element and then the key's."""
    depth = _depth_of(instr.inputs[0], instr.attrs["labels"][0])
    factors = [
        value(t, _place(labels, at, depth)) for t, labels in zip(instr.inputs, instr.attrs["labels"], strict=True)
    ]
    return x.reduction("add", x.make("multiply", FLOAT32, factors), [depth])


def attention_nest(instr: Instr, homes: Sequence[Home], value: _Value) -> Nest:
    *axes, key = grid = [Var(size) for size in instr.inputs[0].shape]
    at, labels = tuple(axis.index for axis in grid), instr.attrs["labels"]
    attention = Attention(key, [axes[row] for row in instr.attrs["rows"]], value(instr.inputs[0], at))

    def summed(number: int, operand: Tensor, weight: Tensor | None) -> Store:
        depth = _depth_of(operand, labels[2 * number])
        term = value(operand, _place(labels[2 * number], at, depth))
        term = x.make("multiply", FLOAT32, (value(weight, at), term)) if weight else term
        return Store(homes[number].region, homes[number].at(_place(labels[2 * number + 1], at, depth)), term)

    if instr.prim == "attend":
        named = zip(("largest", "total"), homes[1:], strict=True)
        statistics = [Store(home.region, home.at(at[:-1]), x.make(name, FLOAT32)) for name, home in named]
        return Nest(axes, [summed(0, instr.inputs[1], None), *statistics], attention=attention)
    pairs = enumerate(zip(instr.inputs[2::2], instr.inputs[3::2], strict=True))
    stores = [summed(number, operand, weight) for number, (weight, operand) in pairs]
    return Nest(axes, stores, attention=attention._replace(largest=value(instr.inputs[1], at[:-1])))
