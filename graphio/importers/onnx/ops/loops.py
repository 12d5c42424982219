"""Loop. It becomes a `while_loop`, or a `scan` if it stacks results and its state keeps its shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto

from tfl.graphio.importers.onnx.collector import Block
from tfl.graphio.importers.onnx.ops.control import common_shape, only_tensors, parameters_like, scanned, shapes_differ
from tfl.graphio.importers.onnx.ops.sequences import UNREADABLE, stacked
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import Unsupported, Value, call

_TRUE = Value("constant(true)", "bool", (), np.array(True))
_ENDLESS = 2**31 - 1  # Exporters write "no limit" as one at least this large.
_RESIZING = ("Concat", "Slice", "Pad", "Tile", "Resize", "NonZero", "Compress", "Unique", "NonMaxSuppression", "TopK")
_RESHAPING = ("MatMul", "Gemm", "Conv", "Reshape", "Squeeze", "Shape")  # What they give is sized anew.


class _Iteration(NamedTuple):
    continues: Value
    state: list[Value]  # Its tensors.
    appended: list[tuple[Value, ...]]  # To each of its sequences.
    scan_outputs: Sequence[Value]

    @property
    def results(self) -> list[Value]:
        """All that is stacked."""
        return [*(item for items in self.appended for item in items), *self.scan_outputs]


class _Loop:
    def __init__(self, n: Node, body: GraphProto, limit: Value | None, going: Value | None, given: Sequence[Value]):
        self.n, self.body, self.limit, self.going, self.given = n, body, limit, going, given
        self.initial = [x for x in given if x.items is None]
        self.state = self.initial  # With the sizes that every iteration has.
        self.keeps_shapes = False

    def _arguments(self, count: str, state: Sequence[Value]) -> list[Value]:
        tensors, filling = iter(state), Value("", items=(), earlier=UNREADABLE)
        carried = [next(tensors) if x.items is None else filling for x in self.given]
        return [Value(count, "int64", (), varies=True), _TRUE, *carried]

    def iteration(self, count: str, name: str, first: int) -> _Iteration:
        """Writes the body into the open block. The state is in `name`, from the index `first` on."""
        parameters = parameters_like(name, self.state, first)
        continues, *results = self.n.translate(self.body, self._arguments(count, parameters))
        if not all(x.dtype or x.items is not None for x in (continues, *results)):
            raise Unsupported  # Something in the body is, and is listed already.
        carried, stacks = results[: len(self.given)], only_tensors(results[len(self.given) :])
        sequences = [y for x, y in zip(self.given, carried, strict=True) if x.items is not None]
        if any(y.earlier is not UNREADABLE for y in sequences):
            raise Unsupported("that does more to a sequence than append to it")
        state = list(only_tensors([y for x, y in zip(self.given, carried, strict=True) if x.items is None]))
        if self.keeps_shapes:
            state = [replace(y, text=f"reshape({y}, shape({x}))") for x, y in zip(parameters, state, strict=True)]
        return _Iteration(continues, state, [y.items or () for y in sequences], stacks)

    def survey(self) -> _Iteration:
        """Finds the sizes that may change, since rules write those that they know into their expressions."""
        while True:
            with self.n.writer.block("survey", "state") as block:
                found = self.iteration("0", block.parameters[0], 0)
            loose = [
                replace(x, shape=x.shape and (common_shape(x.shape, y.shape) or (None,) * x.rank))
                for x, y in zip(self.state, found.state, strict=True)
            ]
            if all(x.shape == y.shape for x, y in zip(self.state, loose, strict=True)):
                return found
            if not self.n.accepts(self.body, self._arguments("0", parameters_like("state", loose))):
                self.keeps_shapes = True  # Or the step fails.
                return found
            self.state = loose

    def run(self, stacks: Sequence[Value] = ()) -> str:
        """The last [count, condition, *state, *stacks] of a `while_loop`. `stacks` are empty ones for the results."""
        n, limit, most = self.n, self.limit, None
        with n.writer.block("body", "state") as step:
            (state,) = step.parameters
            found = self.iteration(f"{state}[0]", state, 2)
            results = enumerate(found.results if stacks else (), 2 + len(self.state))
            grown = [f"concat([{state}[{i}], {x}[None]], 0)" for i, x in results]
            step.returns([f"{state}[0] + 1", f"reshape({found.continues}, [])", *found.state, *grown])
        with n.writer.block("condition", "state") as test:
            (state,) = test.parameters
            test.returns(f"{state}[1] & ({state}[0] < reshape({limit}, []))" if limit else f"{state}[1]")
        if limit and limit.constant is not None and 0 <= limit.numbers[0] < _ENDLESS:
            most = limit.numbers[0]
        first = ["constant(0, int64)", f"reshape({self.going}, [])" if self.going else _TRUE, *self.initial, *stacks]
        passed = step.passed | test.passed
        return n.let("last", call("while_loop", test.name, step.name, first, maximum_iterations=most, **passed))

    def _scan_block(self) -> tuple[Block, list[Value]]:
        with self.n.writer.block("body", "state", "step") as block:
            state, step = block.parameters
            found = self.iteration(f"{step}[0]", state, 0)
            block.returns(results := [*found.state, *found.results])
        return block, results

    def as_scan(self, continues: Value) -> list[Value]:
        if self.limit and continues.constant in (True, [True]):
            length = f"maximum(reshape({self.limit}, []), 0)"
            length = f"where(reshape({self.going}, []), {length}, 0)" if self.going else length
        else:  # A first pass counts. It computes only what the condition needs, which is mostly a counter.
            length = f"{self.run()}[0]"
        counts = Value(self.n.let("counts", call("range", length)), "int64", (None,))
        block, results = self._scan_block()
        return scanned(self.n, block, [counts], self.initial, results)

    def as_while_loop(self, results: Sequence[Value]) -> list[Value]:
        stacks = []
        if results:
            block, _ = self._scan_block()  # Only its shapes are used.
            trial = self.n.let("trial", call(block.name, self.initial, ["constant(0, int64)"], **block.passed))
            for i, x in enumerate(results, len(self.state)):
                shape = None if x.shape is None else (None, *x.shape)
                stacks.append(Value(f"zeros_like({trial}[{i}])[None][:0]", x.dtype, shape))
        last = self.run(stacks)
        return [Value(f"{last}[{i}]", x.dtype, x.shape) for i, x in enumerate([*self.state, *stacks], 2)]


def _may_resize(following: Value) -> bool:
    """A guess, where shapes do not tell. If it is wrong, the loop is slower or fails, and gives no wrong result."""
    if following.shape is not None and None not in following.shape:
        return False
    pending, seen = [following], {following}
    while pending:
        source = pending.pop().source
        if source and source.op in _RESIZING:
            return True
        if source and source.op not in _RESHAPING:
            pending += (new := {x for x in source.inputs if x and x.varies} - seen)
            seen |= new
    return False


def _filled(n: Node, sequence: Value, stacks: Sequence[Value]) -> Value:
    """`sequence` with, for each iteration, a row of each of `stacks`."""
    if not stacks:
        return sequence
    first = stacks[0]
    sizes = f"concat([[shape({first})[0] * {len(stacks)}], shape({first})[1:]], 0)"
    rows = f"reshape({call('stack', stacks, 1)}, {sizes})" if len(stacks) > 1 else first.text
    rows = call("concat", [stacked(sequence), rows], 0) if sequence.items or sequence.earlier else rows
    return Value("", items=(), earlier=replace(first, text=n.let("rows", rows), varies=True))


@rule("Loop", typed=True)
def _loop(
    n: Node, limit: Value | None = None, going: Value | None = None, *given: Value, body: GraphProto
) -> list[Value]:
    loop = _Loop(n, body, limit, going, given)
    found = loop.survey()
    grows = any(shapes_differ(x, y) or _may_resize(y) for x, y in zip(loop.initial, found.state, strict=True))
    outputs = loop.as_scan(found.continues) if found.results and not grows else loop.as_while_loop(found.results)
    state, stacks, appended = iter(outputs), iter(outputs[len(loop.initial) :]), iter(found.appended)
    carried = [next(state) if x.items is None else _filled(n, x, [next(stacks) for _ in next(appended)]) for x in given]
    return [*carried, *stacks]
