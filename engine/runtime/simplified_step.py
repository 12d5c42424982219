"""A lowered step, simplified and cut down to the variables that it still reads."""

from __future__ import annotations

from typing import NamedTuple

from tfl.engine.ops.step import Variable
from tfl.engine.program.chains import order_products
from tfl.engine.program.ir import Program
from tfl.engine.program.simplify import simplify
from tfl.engine.program.verifier import verified
from tfl.engine.runtime.partition import Variables
from tfl.engine.runtime.signature import Signature
from tfl.engine.runtime.step_program import Lowered


class Simplified(NamedTuple):
    lowered: Lowered
    program: Program
    read: list[Variable]
    variables: Variables
    signature: Signature


def simplified(lowered: Lowered, program: Program, optimize: bool) -> Simplified:
    program = verified(program)
    program = order_products(simplify(program)) if optimize else simplify(program, optimize=False)
    # Simplifying drops the marks of differentiation, and with them some reads.
    first = len(program.inputs) - len(lowered.read)
    pairs = zip(lowered.read, program.inputs[first:], program.used_inputs()[first:], strict=True)
    read = {variable: tensor for variable, tensor, is_used in pairs if is_used}
    program.inputs[first:] = read.values()
    variables = Variables(
        {first + i: variable.start.origin for i, variable in enumerate(read)},
        {len(lowered.fetched) + i: variable.start.origin for i, variable in enumerate(lowered.written)},
        [first + i for i, variable in enumerate(read) if variable not in lowered.tracer.step.latest],
    )
    signature = lowered.signature(list(read), lowered.written, lowered.layout)
    return Simplified(lowered, program, list(read), variables, signature)
