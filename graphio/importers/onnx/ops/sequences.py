"""Sequences and optionals. Their structure is worked out while importing, so only their tensors become nodes.

What a loop appends is one stacked tensor, since only running can tell how many items there are.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    call,
    moved_axis,
)

UNREADABLE = Value("")  # Inside a loop, stands for what the iterations before have appended.


def _sequence(items: Sequence[Value], earlier: Value | None = None) -> Value:
    return Value("", items=tuple(items), earlier=earlier)


def stacked(sequence: Value) -> Value:
    """All its items along a new first axis."""
    if sequence.earlier is UNREADABLE:
        raise Unsupported("on a sequence that a loop around it is filling")
    parts = [*([sequence.earlier] if sequence.earlier else []), *(_with_first_axis(x) for x in sequence.items or ())]
    shape = None if parts[0].shape is None else (None,) * parts[0].rank
    return Value(call("concat", parts, 0), parts[0].dtype, shape, varies=any(x.varies for x in parts))


def _with_first_axis(x: Value) -> Value:
    return Value(f"{x}[None]", x.dtype, None if x.shape is None else (1, *x.shape), varies=x.varies)


def _items(sequence: Value) -> list[Value]:
    if sequence.items is None:
        raise ValueError("it needs a sequence")
    if sequence.earlier:
        raise Unsupported("on a sequence that a loop has filled")
    return list(sequence.items)


def _position(position: Value | None, usual: int) -> int:
    if position and position.constant is None:
        raise Unsupported("at a position that is not a constant")
    return int(position.numbers[0]) if position else usual


rule("SequenceEmpty", typed=True)(lambda n, *, dtype=1: _sequence(()))
rule("SequenceConstruct", typed=True)(lambda n, *items: _sequence(items))
# What would be an empty optional is refused where it is made, so only a missing input is one.
rule("OptionalGetElement", typed=True)(lambda n, x: x)


@rule("OptionalHasElement", typed=True)
def _has_element(n: Node, x: Value | None = None) -> Value:
    if x and x.is_guess:
        raise Unsupported("on a value that may be absent")
    return n.writer.literal(n.name, np.array(x is not None))


@rule("SequenceAt", typed=True)
def _sequence_at(n: Node, sequence: Value, position: Value) -> Value:
    if not sequence.earlier and position.constant is not None:
        return _items(sequence)[_position(position, 0)]
    rows = stacked(sequence)
    return Value(f"{rows}[reshape({position}, [])]", rows.dtype, rows.shape and rows.shape[1:], varies=True)


@rule("SequenceLength", typed=True)
def _sequence_length(n: Node, sequence: Value) -> Value:
    if sequence.earlier:
        return Value(f"shape({stacked(sequence)}, int64)[0]", "int64", ())
    return n.writer.literal(n.name, np.array(len(_items(sequence))))


@rule("SequenceInsert", typed=True)
def _sequence_insert(n: Node, sequence: Value, item: Value, position: Value | None = None) -> Value:
    if sequence.earlier and position is None:
        return _sequence([*(sequence.items or ()), item], sequence.earlier)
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
    if sequence.earlier:
        return _joined(n, stacked(sequence), int(axis), bool(new_axis))
    first, *_ = items = _items(sequence)
    shape = None if first.shape is None else (None,) * (first.rank + bool(new_axis))
    return Value(call("stack" if new_axis else "concat", items, int(axis)), first.dtype, shape)


def _joined(n: Node, rows: Value, axis: int, is_new: bool) -> Value:
    rank = rows.rank if is_new else rows.rank - 1
    axis %= rank
    text = moved_axis(rows, rows.rank, 0, axis)
    if not is_new:
        moved = n.let("moved", text)
        sizes = [f"shape({moved})[{i}]" for i in range(rows.rank)]
        text = call("reshape", moved, [*sizes[:axis], " * ".join(sizes[axis : axis + 2]), *sizes[axis + 2 :]])
    return Value(text, rows.dtype, (None,) * rank)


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
