"""Writes a program of `onnx`, `sizes`, constant and control primitives as an ONNX graph."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tfl.engine.export.symbolic_program import Traced
from tfl.engine.graph.nodes import Node
from tfl.engine.program.dims import Sym, is_symbolic
from tfl.engine.program.dtypes import BOOL, INT64, Array
from tfl.engine.program.ir import Instr, Program, Tensor, bodies
from tfl.engine.program.sizes import Formula
from tfl.graphio.diagnostics import TflError

Nodes = list[NodeProto]
_SMALL = 64  # Equal constants up to this size are written once.


def onnx_type(x: Tensor) -> int:
    return TensorProto.STRING if x.dtype.kind == "T" else helper.np_dtype_to_tensor_dtype(x.dtype)


def _declared(name: str, x: Tensor) -> ValueInfoProto:
    """A size that is a dimension of the inputs has its name. Any other formula is left open."""

    def size(size: Any) -> int | str | None:
        if not isinstance(size, Sym):
            return int(size)
        return (
            None
            if not size.name or isinstance(size.name, Formula)
            else re.sub(r"^\?<(.*):(\d+)>$", r"\1_\2", size.name)
        )

    return helper.make_tensor_value_info(name, onnx_type(x), list(map(size, x.shape)))


def _graph(nodes: Nodes, name: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> GraphProto:
    given, made = ([_declared(*item) for item in tensors.items()] for tensors in (inputs, outputs))
    return helper.make_graph(nodes, name, given, made)


class GraphWriter:
    """Weights and sizes all go to the outermost graph, where loops and branches see them too."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.inputs = dict(zip(traced.inputs, traced.program.inputs, strict=True))
        self.top: Nodes = []
        self.initializers: dict[str, Array] = {}
        self.taken = {*traced.inputs, *traced.outputs}
        self.counts: Counter[str] = Counter()
        self.read: set[str] = set()
        self.shared: dict[object, str] = {}

    def graph(self, name: str) -> GraphProto:
        program, outputs = self.traced.program, self.traced.outputs
        wanted = dict(zip(program.outputs, outputs, strict=True))
        results = self._program(self.top, program, list(self.inputs), wanted)
        for result, output in zip(results, outputs, strict=True):
            if result != output:
                self._node(self.top, "Identity", [result], [output])
        inputs = {name: x for name, x in self.inputs.items() if name in self.read or name in results}
        self.initializers |= {name: value for name, value in self.traced.defaults.items() if name in inputs}
        return _graph(self.top, name, inputs, dict(zip(outputs, program.outputs, strict=True)))

    def tensors(self) -> Iterable[TensorProto]:
        return (numpy_helper.from_array(value, name) for name, value in self.initializers.items())

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name

    def _node(
        self, nodes: Nodes, op: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        outputs = outputs or [self._fresh(op)]
        self.read.update(inputs)
        nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return outputs[0]

    def _constant(self, value: Any, stem: str = "constant") -> str:
        value = np.asarray(value)
        value = value.astype(object) if value.dtype.kind == "T" else value  # As onnx takes text.
        key = (value.dtype, value.shape, value.tobytes()) if value.size <= _SMALL else id(value)
        if key not in self.shared:
            self.shared[key] = self._fresh(stem)
            self.initializers[self.shared[key]] = value
        return self.shared[key]

    def _program(self, nodes: Nodes, program: Program, inputs: Sequence[str], wanted: dict[Tensor, str]) -> list[str]:
        names = dict(zip(program.inputs, inputs, strict=True))
        for instr in program.instrs:
            stem, operands = instr.origin.name if instr.origin else "", [names[x] for x in instr.inputs]
            if instr.prim == "constant":
                # Any other node's name would promise that node's value, to `compare` and to `--fetch`.
                is_weight = isinstance(instr.origin, Node) and instr.origin.op.name in ("variable", "constant", "load")
                names[instr.output] = self._constant(instr.output.value, stem if is_weight else f"{stem}/Constant")
            elif instr.prim == "sizes":
                names[instr.output] = self._sizes(instr.attrs["values"])
            else:
                op = instr.attrs.get("op") or ("If" if instr.prim == "cond" else "Loop")
                outputs = [wanted.get(x) or self._fresh(f"{stem}/{op}") for x in instr.outputs]
                names.update(zip(instr.outputs, outputs, strict=True))
                if instr.prim == "onnx":
                    self._node(nodes, op, operands, outputs, **instr.attrs["attributes"])
                else:
                    write = {"cond": self._cond, "while": self._while, "scan": self._scan}[instr.prim]
                    write(nodes, instr, operands, outputs)
        return [names[x] for x in program.outputs]

    def _sizes(self, values: Sequence[int]) -> str:
        if (key := ("sizes", *values)) not in self.shared:
            parts = list(map(self._size, values))
            self.shared[key] = parts[0] if len(parts) == 1 else self._node(self.top, "Concat", parts, axis=0)
        return self.shared[key]

    def _arithmetic(self, op: str, a: str, b: str) -> str:
        return self._node(self.top, op, [a, b])

    def _size(self, size: int | Sym) -> str:
        """A vector of one element."""
        if not isinstance(size, Sym):
            return self._constant(np.array([size], INT64))
        if size not in self.shared:
            terms = []
            for factors, coefficient in size.terms.items():
                names = [*map(self._factor, factors), *([self._size(coefficient)] * (coefficient != 1 or not factors))]
                terms.append(functools.reduce(functools.partial(self._arithmetic, "Mul"), names))
            self.shared[size] = functools.reduce(functools.partial(self._arithmetic, "Add"), terms)
        return self.shared[size]

    def _factor(self, factor: str) -> str:
        if factor not in self.shared:
            self.shared[factor] = self._formula(factor) if isinstance(factor, Formula) else self._dimension(factor)
        return self.shared[factor]

    def _formula(self, formula: Formula) -> str:
        a, b = map(self._size, formula.operands)
        if formula.function == "//":  # Div rounds towards zero, and Mod takes the divisor's sign.
            return self._arithmetic("Div", self._arithmetic("Sub", a, self._arithmetic("Mod", a, b)), b)
        if formula.function == "broadcast":  # The larger, except that 0 and 1 give 0.
            is_filled = self._node(self.top, "Min", [a, b, self._size(1)])
            return self._arithmetic("Mul", self._arithmetic("Max", a, b), is_filled)
        return self._arithmetic({"%": "Mod", "max": "Max", "min": "Min"}[formula.function], a, b)

    def _dimension(self, dimension: str) -> str:
        """Reads it off an input, if possible one whose values are needed anyway."""
        is_used = dict(zip(self.inputs, self.traced.program.used_inputs(), strict=True))
        for name in sorted(self.inputs, key=lambda name: not is_used[name]):
            for axis, size in enumerate(self.inputs[name].shape):
                if isinstance(size, Sym) and size.name == dimension:
                    return self._node(self.top, "Shape", [name], start=axis, end=axis + 1)
        raise TflError(f"no input gives the dimension {dimension}", help=f"fix it with --dim {dimension}=N")

    def _count(self, size: int) -> str:
        if is_symbolic(size):
            return self._node(self.top, "Squeeze", [self._size(size)])
        return self._constant(np.array(size, INT64))

    def _subgraph(self, nodes: Nodes, inputs: dict[str, Tensor], results: list[str], likes: list[Tensor]) -> GraphProto:
        """Its outputs must be its own nodes', and distinct."""
        outputs = {self._node(nodes, "Identity", [name]): like for name, like in zip(results, likes, strict=True)}
        return _graph(nodes, self._fresh("body"), inputs, outputs)

    def _cond(self, nodes: Nodes, instr: Instr, operands: list[str], outputs: list[str]) -> None:
        branches = {}
        for key, body in zip(("then_branch", "else_branch"), bodies(instr), strict=True):
            inner: Nodes = []
            branches[key] = self._subgraph(inner, {}, self._program(inner, body, operands[1:], {}), body.outputs)
        self._node(nodes, "If", operands[:1], outputs, **branches)

    def _loop_inputs(self, instr: Instr) -> dict[str, Tensor]:
        """The counter, whether to go on, and the state."""
        state = {self._fresh("state"): x for x in bodies(instr)[0].inputs[: instr.carried]}
        return {self._fresh("iteration"): Tensor(INT64, ()), self._fresh("going"): Tensor(BOOL, ()), **state}

    def _while(self, nodes: Nodes, instr: Instr, operands: list[str], outputs: list[str]) -> None:
        (body,), carried, inputs = bodies(instr), instr.carried, self._loop_inputs(instr)
        inner: Nodes = []
        results = self._program(inner, body, [*list(inputs)[2:], *operands[carried:]], {})
        graph = self._subgraph(inner, inputs, [results[0], *results], [body.outputs[0], *body.outputs])
        limit = "" if instr.attrs["limit"] is None else self._count(instr.attrs["limit"])
        self._node(nodes, "Loop", [limit, operands[0], *operands[:carried]], outputs, body=graph)

    def _scan(self, nodes: Nodes, instr: Instr, operands: list[str], outputs: list[str]) -> None:
        """As a Loop, since Scan needs at least one sequence and one iteration."""
        (body,), carried, inputs = bodies(instr), instr.carried, self._loop_inputs(instr)
        (position, going, *state), inner = inputs, Nodes()
        if instr.attrs["reverse"]:
            position = self._node(inner, "Sub", [self._count(instr.attrs["length"] - 1), position])
        end = carried + instr.sliced
        slices = [self._node(inner, "Gather", [whole, position]) for whole in operands[carried:end]]
        results = self._program(inner, body, [*state, *slices, *operands[end:]], {})
        graph = self._subgraph(inner, inputs, [going, *results], [inputs[going], *body.outputs])
        stacks = [self._fresh("stacked") for _ in outputs[carried:]]
        bounds = [self._count(instr.attrs["length"]), self._constant(True)]
        self._node(nodes, "Loop", [*bounds, *operands[:carried]], [*outputs[:carried], *stacks], body=graph)
        for stack, output, like in zip(stacks, outputs[carried:], instr.outputs[carried:], strict=True):
            if instr.attrs["reverse"]:
                stack = self._node(nodes, "Slice", [stack, *map(self._size, (-1, -(2**63), 0, -1))])
            # After no iteration, a runtime cannot know the other sizes.
            self._node(nodes, "Reshape", [stack, self._sizes(like.shape)], [output], allowzero=1)
