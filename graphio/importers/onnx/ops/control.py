"""If, Loop and Scan. Their subgraphs become blocks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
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

_TRUE = Value("constant(true)", "bool", (), np.array(True))


def _tensors(values: Sequence[Value]) -> Sequence[Value]:
    if any(value.items is not None for value in values):
        raise Unsupported("that passes on a sequence")
    return values


def _common(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def _differ(x: Value, y: Value) -> bool:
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
            results.append(_tensors(n.translate(graph, [])))
            block.returns(results[-1])
        blocks.append(block)
    if condition.known is None and any(map(_differ, *results)):  # Otherwise sizes decide it, as `cond` allows.
        raise Unsupported("whose branches give different shapes")
    both = n.let("chosen", call("cond", condition, *(b.name for b in blocks), **blocks[0].passed | blocks[1].passed))
    return [
        Value(f"{both}[{i}]", a.dtype, _common(a.shape, b.shape)) for i, (a, b) in enumerate(zip(*results, strict=True))
    ]


def _parameters(name: str, like: Sequence[Value], first: int = 0) -> list[Value]:
    return [Value(f"{name}[{i}]", x.dtype, x.shape, varies=True) for i, x in enumerate(_tensors(like), first)]


def _check_state(initial: Sequence[Value], following: Sequence[Value]) -> None:
    if any(map(_differ, initial, following)):
        raise Unsupported("whose state changes its shape")


def _scanned(
    n: Node, block: Block, xs: Sequence[Value], initial: Sequence[Value], results: Sequence[Value]
) -> list[Value]:
    """The last state, and the block's further results stacked. `scan` stacks only its state, so they join that."""
    _check_state(initial, results)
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


@rule("Loop", typed=True)
def _loop(
    n: Node, limit: Value | None = None, going: Value | None = None, *initial: Value, body: GraphProto
) -> list[Value]:
    starts = f"reshape({going}, [])" if going else _TRUE.text
    if len(body.output) > 1 + len(initial):
        return _counted_loop(n, limit, going, initial, body)
    with n.writer.block("body", "state") as step:
        (state,) = step.parameters
        count = Value(f"{state}[0]", "int64", (), varies=True)
        continues, *following = _tensors(n.translate(body, [count, _TRUE, *_parameters(state, initial, 2)]))
        step.returns([f"{count} + 1", f"reshape({continues}, [])", *following])
    _check_state(initial, following)
    with n.writer.block("condition", "state") as test:
        (state,) = test.parameters
        test.returns(f"{state}[1] & ({state}[0] < reshape({limit}, []))" if limit else f"{state}[1]")
    most = limit.numbers[0] if limit and limit.constant is not None and 0 <= limit.numbers[0] < 2**31 - 1 else None
    first = ["constant(0, int64)", starts, *initial]
    last = n.let(
        "last", call("while_loop", test.name, step.name, first, maximum_iterations=most, **step.passed | test.passed)
    )
    return [Value(f"{last}[{i}]", x.dtype, x.shape) for i, x in enumerate(initial, 2)]


def _counted_loop(
    n: Node, limit: Value | None, going: Value | None, initial: Sequence[Value], body: GraphProto
) -> list[Value]:
    with n.writer.block("body", "state", "step") as block:
        state, step = block.parameters
        count = Value(f"{step}[0]", "int64", (), varies=True)
        continues, *results = _tensors(n.translate(body, [count, _TRUE, *_parameters(state, initial)]))
        block.returns(results)
    if limit is None or limit.varies or (going and going.varies) or continues.constant not in (True, [True]):
        raise Unsupported("that stacks results over a number of iterations which only running can tell")
    length = f"maximum(reshape({limit}, []), 0)"
    length = f"where(reshape({going}, []), {length}, 0)" if going else length
    return _scanned(n, block, [Value(n.let("counts", call("range", length)), "int64", (None,))], initial, results)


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
        results = _tensors(n.translate(body, _parameters(state, initial) + _parameters(step, slices)))
        block.returns(results)
    outputs = _scanned(n, block, xs, initial, results)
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
