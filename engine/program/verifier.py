"""Checks that a Program is well formed, so that a faulty rewrite is caught where it happens and not by a wrong value.

The tests switch it on, with TFL_VERIFY=1.
"""

from __future__ import annotations

import functools
import os
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfl.engine.program import attributes as a
from tfl.engine.program.dims import Shape, is_symbolic
from tfl.engine.program.dtypes import BOOL
from tfl.engine.program.ir import Instr, Program, Tensor, bodies
from tfl.engine.program.open_programs import at_sizes
from tfl.engine.program.open_sizes import current_assumptions
from tfl.engine.program.primitives import with_size
from tfl.engine.program.traits import Kind
from tfl.graphio.data.tensors.floats import kind_of


class MalformedProgram(Exception):
    """A fault in tfl, and never in a user's graph."""


def verified(program: Program) -> Program:
    if os.environ.get("TFL_VERIFY", "0") not in ("", "0"):
        assumptions = current_assumptions()
        verify_program(at_sizes(program, assumptions.values) if assumptions else program)
    return program


def verify_program(program: Program) -> None:
    defined = set(program.inputs)
    for instr in program.instrs:
        if fault := _fault(instr, defined):
            where = f" of {instr.origin.name}" if instr.origin else ""
            raise MalformedProgram(f"{instr.prim}{where}, from {instr.inputs} to {instr.outputs}, {fault}")
        defined.update(instr.outputs)
        for body in bodies(instr):
            verify_program(body)
    if not defined.issuperset(program.outputs):
        raise MalformedProgram("an output is neither an input nor a result")


def _fault(instr: Instr, defined: set[Tensor]) -> str | None:
    if not defined.issuperset(instr.inputs):
        return "uses a tensor that is neither an input nor an earlier result"
    if any(is_symbolic(size) or size < 0 for tensor in instr.outputs for size in tensor.shape):
        return "has a size that is unknown or negative"
    if instr.prim.kind is Kind.OTHER:
        return None
    expected = _attribute_types(instr.prim.attributes)
    if instr.attrs.keys() != expected.keys() or not all(_is_a(instr.attrs[key], expected[key]) for key in expected):
        return f"has the attributes {instr.attrs}, which are no {instr.prim.attributes.__name__}"
    if not _has_right_types(instr):
        return "has the wrong types"
    rule = _SHAPE_RULES.get(instr.prim) or _SHAPE_RULES.get(instr.prim.kind)
    return "has the wrong shapes" if rule and not rule(instr, *instr.inputs) else None


@functools.cache
def _attribute_types(attributes: type) -> dict[str, Any]:
    return typing.get_type_hints(attributes)


def _is_a(value: object, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_is_a(value, choice) for choice in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(_is_a(item, arguments[0]) for item in value)
    return annotation is Any or isinstance(value, origin or annotation)


def _has_right_types(instr: Instr) -> bool:
    prim, dtypes, result = instr.prim, [tensor.dtype for tensor in instr.inputs], instr.output.dtype
    if prim.accepts:
        fits = len(set(dtypes)) == 1 and kind_of(dtypes[0]) in prim.accepts.kinds
        return fits and result == (BOOL if prim.compares else dtypes[0])
    if prim == "select":
        return dtypes == [BOOL, result, result]
    if prim in ("take", "scatter"):
        return dtypes[0] == result and dtypes[1].kind in "iu"
    if prim.is_marker:
        return dtypes[0] == result
    changes_type = prim in ("cast", "argsort", "decode") or prim.kind in (Kind.CONTROL, Kind.CALL)
    return changes_type or set(dtypes) <= {result}


def _broadcasts_to(shape: Shape, operands: Sequence[Shape]) -> bool:
    rank = max(map(len, operands))
    axes = zip(*((1,) * (rank - len(operand)) + operand for operand in operands), strict=True)
    return [set(sizes) - {1} for sizes in axes] == [{size} - {1} for size in shape]


def _slice(instr: Instr, x: Tensor) -> bool:
    at = instr.typed(a.Slice)
    count = instr.output.shape[at["axis"]]
    ends = [at["start"], at["start"] + (count - 1) * at["step"]] if count else []
    is_inside = all(0 <= end < x.shape[at["axis"]] for end in ends)
    return is_inside and instr.output.shape == with_size(x.shape, at["axis"], count)


def _are_parts(parts: Sequence[Tensor], whole: Tensor, axis: int) -> bool:
    rest = {with_size(tensor.shape, axis) for tensor in (*parts, whole)}
    return len(rest) == 1 and sum(part.shape[axis] for part in parts) == whole.shape[axis]


def _are_windows(windows: Tensor, whole: Tensor, at: a.Windows) -> bool:
    count, size = windows.shape[at["axis"] :][:2]
    is_inside = 0 in (count, size) or (count - 1) * at["stride"] + (size - 1) * at["dilation"] < whole.shape[at["axis"]]
    return is_inside and windows.shape == with_size(whole.shape, at["axis"], count, size)


def _pad(instr: Instr, x: Tensor) -> bool:
    axes = zip(instr.typed(a.Pad)["before"], x.shape, instr.output.shape, strict=True)
    return all(0 <= before <= padded - size for before, size, padded in axes)


def _dot(instr: Instr, left: Tensor, right: Tensor) -> bool:
    labels = [label for group in instr.typed(a.Dot)["labels"] for label in group]
    sizes = left.shape + right.shape + instr.output.shape
    is_paired = len(labels) == len(sizes) and all(labels.count(label) > 1 for label in labels)
    return is_paired and len(set(zip(labels, sizes, strict=True))) == len(set(labels))


def _control(instr: Instr, *_: Tensor) -> bool:
    def types_of(tensors: Sequence[Tensor], stacked: range = range(0)) -> list[object]:
        length = [instr.attrs.get("length")]
        return [(x.dtype, length * (i in stacked) + list(x.shape)) for i, x in enumerate(tensors)]

    carried, sliced = instr.carried, range(instr.carried, instr.carried + instr.sliced)
    stacked = range(carried, len(instr.outputs)) if instr.prim == "scan" else range(0)
    return types_of(instr.inputs[:carried]) == types_of(instr.outputs[:carried]) and all(
        types_of(body.inputs, sliced) == types_of(instr.body_operands)
        and types_of(body.outputs, stacked) == types_of(instr.outputs)
        for body in bodies(instr)
    )


def _keeps_shape(instr: Instr, x: Tensor, *_: Tensor) -> bool:
    return instr.output.shape == x.shape


# By a primitive's name, or else by its kind.
_SHAPE_RULES: dict[str | Kind, Callable[..., bool]] = {
    Kind.ELEMENTWISE: lambda instr, *operands: _broadcasts_to(instr.output.shape, [x.shape for x in operands]),
    Kind.MARKER: _keeps_shape,
    Kind.CONTROL: _control,
    "constant": lambda instr: np.shape(instr.output.value) == instr.output.shape,
    "reshape": lambda instr, x: x.size == instr.output.size,
    "broadcast": lambda instr, x: _broadcasts_to(instr.output.shape, [x.shape, instr.output.shape]),
    "transpose": lambda instr, x: instr.output.shape == tuple(x.shape[axis] for axis in instr.attrs["order"]),
    "slice": _slice,
    "split": lambda instr, x: _are_parts(instr.outputs, x, instr.attrs["axis"]),
    "concat": lambda instr, *parts: _are_parts(parts, instr.output, instr.attrs["axis"]),
    "windows": lambda instr, x: _are_windows(instr.output, x, instr.attrs),
    "overlap_add": lambda instr, x: _are_windows(x, instr.output, instr.attrs),
    "pad": _pad,
    "take": lambda instr, x, indices: instr.output.shape == indices.shape + x.shape[1:],
    "scatter": lambda instr, updates, indices: updates.shape == indices.shape + instr.output.shape[1:],
    "reduce": lambda instr, x: (
        instr.output.shape == tuple(size for axis, size in enumerate(x.shape) if axis not in instr.attrs["axes"])
    ),
    "cumsum": _keeps_shape,
    "argsort": _keeps_shape,
    "dot": _dot,
}
