"""Turns a checked Graph, and the steps that are traced from it, into bytes and back. Only the cache uses them.

Pickle follows references by recursion, and graphs are deep. So nodes are made first and referred to by number, and a
Program is written as a table. Large arrays stay out of the bytes, so that they can be mapped.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import starmap
from operator import attrgetter
from typing import Any, cast

import numpy as np

from tfl.engine.graph.nodes import Graph, Node
from tfl.engine.ops.registry import OPS, Op
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.program.ir import Instr, Known, Origin, Program, Tensor
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import kind_of
from tfl.graphio.diagnostics import SourceFile
from tfl.graphio.syntax.document import Document

# What pickle raises for a value that holds a local function, say, or is nested too deeply.
NOT_PLAIN_DATA = (pickle.PicklingError, AttributeError, TypeError, RecursionError)
Parts = Sequence[object]  # Of a graph, which a step refers to and does not own.
_LARGE_BYTES = 1024  # Devices take smaller constants into their kernels' own memory anyway.
_KNOWN = list(Known)
_NODE_SLOTS = (*Origin.__slots__, *Node.__slots__)


def graph_to_bytes(graph: Graph) -> tuple[bytes, list[Array]]:
    """Keeps what running needs: of a node's result its type, and its value if that is one fixed number, and of the
    document no definitions."""
    columns = [list(map(attrgetter(slot), graph.nodes)) for slot in _NODE_SLOTS]
    data, arrays = _to_bytes((columns, graph), graph.nodes)
    return len(graph.nodes).to_bytes(8) + data, arrays


def graph_from_bytes(data: bytes, arrays: Sequence[Array]) -> Graph:
    nodes = [Node.__new__(Node) for _ in range(int.from_bytes(data[:8]))]
    columns, graph = _Unpickler(data[8:], nodes, arrays).load()
    for slot, column in zip(_NODE_SLOTS, columns, strict=True):
        for node, value in zip(nodes, column, strict=True):
            setattr(node, slot, value)
    return cast(Graph, graph)


def parts_of(graph: Graph) -> Parts:
    return [*graph.nodes, *dict.fromkeys(node.location.source for node in graph.nodes if node.location)]


def step_to_bytes(step: object, parts: Parts) -> tuple[bytes, list[Array]]:
    return _to_bytes(step, parts)


def step_from_bytes(data: bytes, arrays: Sequence[Array], parts: Parts) -> Any:
    return _Unpickler(data, parts, arrays).load()


def _to_bytes(value: object, shared: Sequence[object]) -> tuple[bytes, list[Array]]:
    pickler = _Pickler(file := io.BytesIO(), shared)
    pickler.dump(value)
    return file.getvalue(), pickler.arrays


def _shared(number: int) -> object:
    raise NotImplementedError  # `_Unpickler` stands in for it.


def _large_array(number: int) -> Array:
    raise NotImplementedError  # Likewise.


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.numbers = {id(part): number for number, part in enumerate(shared)}
        self.arrays: list[Array] = []

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.numbers:
            return _shared, (self.numbers[id(value)],)
        if type(value) is np.ndarray and kind_of(value.dtype) in "fiub" and value.nbytes >= _LARGE_BYTES:
            if not any(value.strides):  # One number, such as an optimizer's first state.
                return np.broadcast_to, (value.flat[:1].reshape(()), value.shape)
            self.arrays.append(value)
            return _large_array, (len(self.arrays) - 1,)
        if type(value) is Tensor:
            return _checked_tensor, (*_type_of(value), int(value.known), None if value.shape else constant_value(value))
        if type(value) is Program:
            return _program_from_table, _table_of(value)
        if type(value) is Op:
            return _op_called, (value.name,)
        if type(value) is SourceFile:
            return SourceFile, (value.path, value.text, value.shipped, value.imported)
        if type(value) is Document and (value.definitions or value.blocks or value.includes):
            return replace(value, definitions=[], blocks={}, includes=[]).__reduce__()
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: Sequence[object], arrays: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(data))
        self.stand_ins = {_shared: shared.__getitem__, _large_array: arrays.__getitem__}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.stand_ins.get(found, found)


def _op_called(name: str) -> Op:
    return OPS[name]


def _checked_tensor(dtype: DType, shape: Shape, weak: bool, known: int, value: Array | None) -> Tensor:
    tensor = Tensor(dtype, shape, weak, _KNOWN[known])
    tensor.value = value
    return tensor


def _type_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.weak


def _table_of(program: Program) -> tuple[Any, ...]:
    """A model's layers repeat, so the rows share what their operations have in common."""
    numbers = {tensor: number for number, tensor in enumerate(program.inputs)}
    count, operations, rows = len(program.inputs), dict[Hashable, Any](), []
    for instr in program.instrs:
        types = tuple(map(_type_of, instr.outputs))
        operation = instr.prim, types, instr.attrs
        if not instr.attrs:
            operation = operations.setdefault((instr.prim, types), operation)
        value = instr.outputs[0].value if instr.prim == "constant" else None
        rows.append((operation, tuple(map(numbers.__getitem__, instr.inputs)), instr.origin, value))
        for tensor in instr.outputs:
            numbers.setdefault(tensor, count)
            count += 1
    return list(map(_type_of, program.inputs)), rows, [numbers[tensor] for tensor in program.outputs]


def _program_from_table(input_types: list[Any], rows: list[Any], outputs: list[int]) -> Program:
    tensors, instrs = list(starmap(Tensor, input_types)), []
    for (prim, types, attrs), inputs, origin, value in rows:
        instr = Instr(prim, tuple(map(tensors.__getitem__, inputs)), tuple(starmap(Tensor, types)), attrs)
        instr.origin, instr.outputs[0].value = origin, value
        tensors += instr.outputs
        instrs.append(instr)
    return Program(tensors[: len(input_types)], [tensors[i] for i in outputs], instrs)
