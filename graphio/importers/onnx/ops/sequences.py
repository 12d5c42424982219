"""Sequences and optionals. Their structure is worked out while importing, so only their tensors become nodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    call,
)


def _sequence(items: Sequence[Value]) -> Value:
    return Value("", items=tuple(items))


def _items(sequence: Value) -> list[Value]:
    if sequence.items is None:
        raise ValueError("it needs a sequence")
    return list(sequence.items)


def _position(position: Value | None, usual: int) -> int:
    if position and position.constant is None:
        raise Unsupported("at a position that is not a constant")
    return int(position.numbers[0]) if position else usual


rule("SequenceEmpty", typed=True)(lambda n, *, dtype=1: _sequence(()))
rule("SequenceConstruct", typed=True)(lambda n, *items: _sequence(items))
rule("SequenceAt", typed=True)(lambda n, sequence, position: _items(sequence)[_position(position, 0)])
rule("SequenceLength", typed=True)(lambda n, sequence: n.writer.literal(n.name, np.array(len(_items(sequence)))))
# What would be an empty optional is refused where it is made, so only a missing input is one.
rule("OptionalHasElement", typed=True)(lambda n, x=None: n.writer.literal(n.name, np.array(x is not None)))
rule("OptionalGetElement", typed=True)(lambda n, x: x)


@rule("SequenceInsert", typed=True)
def _sequence_insert(n: Node, sequence: Value, item: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    items.insert(_position(position, len(items)), item)
    return _sequence(items)


@rule("SequenceErase", typed=True)
def _sequence_erase(n: Node, sequence: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    del items[_position(position, -1)]
    return _sequence(items)


@rule("ConcatFromSequence", typed=True)
def _concat_from_sequence(n: Node, sequence: Value, *, axis: int, new_axis: int) -> Value:
    first, *_ = items = _items(sequence)
    shape = None if first.shape is None else (None,) * (first.rank + bool(new_axis))
    return Value(call("stack" if new_axis else "concat", items, int(axis)), first.dtype, shape)


@rule("SplitToSequence", sizing=[1], typed=True)
def _split_to_sequence(n: Node, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Value:
    axis, length, each = axis % x.rank, x.fixed_size(axis), split.constant if split else 1
    if split and split.rank:
        sizes = split.numbers
    elif length is None or each is None or length > 100_000 * each:
        raise Unsupported("into a number of parts that is not known before the model runs")
    else:
        sizes = [min(each, length - start) for start in range(0, length, each)]
    drops = split is None and not keepdims
    parts = n.let("parts", call("unstack", x, axis=axis) if drops else call("split", x, sizes, axis))
    before, after = (x.shape or ())[:axis], (x.shape or ())[axis + 1 :]
    shapes = [(*before, *([] if drops else [size if isinstance(size, int) else None]), *after) for size in sizes]
    return _sequence([Value(f"{parts}[{i}]", x.dtype, shape, varies=x.varies) for i, shape in enumerate(shapes)])
