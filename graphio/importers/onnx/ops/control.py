"""If and Scan. Their subgraphs become blocks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto

from tfl.graphio.importers.onnx.collector import Block
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Shape,
    Unsupported,
    Value,
    call,
    moved_axis,
)


def only_tensors(values: Sequence[Value]) -> Sequence[Value]:
    if any(value.items is not None for value in values):
        raise Unsupported("that passes on a sequence")
    return values


def common_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def shapes_differ(x: Value, y: Value) -> bool:
    if x.shape is None or y.shape is None:
        return False
    return x.rank != y.rank or any(a != b and None not in (a, b) for a, b in zip(x.shape, y.shape, strict=True))


@rule("If", typed=True)
def _if(n: Node, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto) -> list[Value]:
    if condition.constant is not None:
        return n.translate(then_branch if condition.numbers[0] else else_branch, [])
    blocks, results = [], []
    for hint, graph in (("then", then_branch), ("else", else_branch)):
        with n.writer.block(hint) as block:
            results.append(only_tensors(n.translate(graph, [])))
            block.returns(results[-1])
        blocks.append(block)
    ranks = [{x.rank for x in pair if x.shape is not None} for pair in zip(*results, strict=True)]
    if condition.known is None and any(len(found) > 1 for found in ranks):  # Otherwise sizes decide, as `cond` allows.
        raise Unsupported("whose branches give different ranks")
    both = n.let("chosen", call("cond", condition, *(b.name for b in blocks), **blocks[0].passed | blocks[1].passed))
    return [
        Value(f"{both}[{i}]", a.dtype, common_shape(a.shape, b.shape))
        for i, (a, b) in enumerate(zip(*results, strict=True))
    ]


def parameters_like(name: str, like: Sequence[Value], first: int = 0) -> list[Value]:
    return [Value(f"{name}[{i}]", x.dtype, x.shape, varies=True) for i, x in enumerate(only_tensors(like), first)]


def scanned(
    n: Node, block: Block, xs: Sequence[Value], initial: Sequence[Value], results: Sequence[Value]
) -> list[Value]:
    """The last state, and the block's further results stacked. `scan` stacks only its state, so they join that."""
    if any(map(shapes_differ, initial, results)):
        raise Unsupported("whose state changes its shape")
    count = len(initial)
    blanks = [f"zeros(shape({x})[1:], {x.dtype})" for x in xs]
    trial = n.let("trial", call(block.name, initial, blanks, **block.passed))  # Only its shapes are used.
    spare = [
        f"zeros_like({trial}[{i}])" if x.shape is None or None in x.shape else call("zeros", x.shape, x.dtype)
        for i, x in enumerate(results[count:], count)
    ]
    states = n.let("states", call("scan", block.name, xs, [*initial, *spare], **block.passed))
    # The initial state is put first, for a loop that never runs.
    last = [Value(f"concat([{x}[None], {states}[{i}]], 0)[-1]", x.dtype, x.shape) for i, x in enumerate(initial)]
    return last + [
        Value(f"{states}[{i}]", x.dtype, None if x.shape is None else (xs[0].fixed_size(0), *x.shape))
        for i, x in enumerate(results[count:], count)
    ]


@rule("Scan", typed=True)
def _scan(
    n: Node, *inputs: Value, body: GraphProto, num_scan_inputs: int, scan_input_axes: Any = (),
    scan_input_directions: Any = (), scan_output_axes: Any = (), scan_output_directions: Any = (),
) -> list[Value]:  # fmt: skip
    if n.version < 9:
        raise Unsupported("in opset 8")
    count = len(inputs) - num_scan_inputs
    initial, xs = inputs[:count], []
    for x, axis, backwards in itertools.zip_longest(inputs[count:], scan_input_axes, scan_input_directions):
        x = _moved(x, axis or 0, 0)
        xs.append(replace(x, text=n.let("steps", f"{x}[::-1]" if backwards else x.text)))
    with n.writer.block("body", "state", "step") as block:
        state, step = block.parameters
        slices = [replace(x, shape=x.shape and x.shape[1:]) for x in xs]
        results = only_tensors(n.translate(body, parameters_like(state, initial) + parameters_like(step, slices)))
        block.returns(results)
    outputs = scanned(n, block, xs, initial, results)
    ways = itertools.zip_longest(outputs[count:], scan_output_axes, scan_output_directions)
    return outputs[:count] + [
        _moved(replace(y, text=f"{y}[::-1]") if backwards else y, 0, axis or 0) for y, axis, backwards in ways
    ]


def _moved(x: Value, source: int, target: int) -> Value:
    if source == target:
        return x
    sizes = list(x.shape or ())
    text = moved_axis(x, x.rank, int(source), int(target))
    sizes.insert(target % x.rank, sizes.pop(source))
    return Value(text, x.dtype, tuple(sizes))
