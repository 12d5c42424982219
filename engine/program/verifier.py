"""Checks that a Program is well formed, so that a faulty rewrite is caught where it happens and not by a wrong value.

The tests switch it on, with TFL_VERIFY=1.
"""

from __future__ import annotations

import os
import types
import typing
from typing import Any

from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.ir import Instr, Program, Tensor, bodies
from tfl.engine.program.open_programs import at_sizes
from tfl.engine.program.open_sizes import current_assumptions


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
    prim, attrs, dtypes = instr.prim, instr.attrs, [tensor.dtype for tensor in (instr.output, *instr.inputs)]
    if (expected := prim.attributes) is not None and (
        attrs.keys() != expected.keys() or not all(_is_a(attrs[key], expected[key]) for key in expected)
    ):
        return f"has the attributes {attrs}, and takes {expected}"
    if not (prim.types_fit(*dtypes) if prim.types_fit else len(set(dtypes)) == 1):
        return "has the wrong types"
    return "has the wrong shapes" if prim.shapes_fit and not instr.apply(prim.shapes_fit) else None


def _is_a(value: object, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_is_a(value, choice) for choice in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(_is_a(item, arguments[0]) for item in value)
    return annotation is Any or isinstance(value, origin or annotation)
