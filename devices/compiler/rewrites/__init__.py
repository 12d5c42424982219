"""Rewrites a Program into the forms that the schedules run well."""

from __future__ import annotations

from tfl.devices.compiler.rewrites.attention import fuse_attention
from tfl.devices.compiler.rewrites.bfloat16_products import repays_rounding, with_bfloat16_operands
from tfl.devices.compiler.rewrites.integer_products import with_byte_products
from tfl.devices.compiler.rewrites.parts import cut_into_parts
from tfl.devices.compiler.rewrites.rematerialization import with_rematerialization
from tfl.devices.compiler.rewrites.rounded_products import with_rounded_activations
from tfl.devices.compiler.rewrites.thin_products import with_thin_products
from tfl.devices.compiler.rewrites.winograd import with_winograd
from tfl.devices.compiler.target import Target
from tfl.engine.program.convolution import expand_convolution
from tfl.engine.program.dtypes import INT32
from tfl.engine.program.ir import Instr, Program, rewritten_throughout
from tfl.engine.program.simplify import simplify
from tfl.engine.runtime.device import Lifetimes


def rewrite_for_schedules(program: Program, lifetimes: Lifetimes, target: Target) -> Program:
    if not lifetimes.as_written:
        program = fuse_attention(program, target)
    if target.precision == "int8":
        program = rewritten_throughout(program, with_rounded_activations)
    if not lifetimes.as_written and not target.is_gpu:
        steady = {program.inputs[i] for i in lifetimes.steady}
        program = rewritten_throughout(
            program, lambda instr, inputs: with_winograd(instr, inputs, steady, target), _is_convolution
        )
    program = rewritten_throughout(program, expand_convolution, _is_convolution)
    if target.language == "c":
        program = rewritten_throughout(program, with_byte_products, _is_integer_product)
    program = simplify(rewritten_throughout(program, lambda instr, inputs: cut_into_parts(instr, inputs, target)))
    if not lifetimes.as_written:  # After simplifying, which would merge the copies.
        program = with_rematerialization(program)
    if not lifetimes.as_written and not target.is_gpu:
        program = with_thin_products(program, target)
    if target.precision == "bfloat16":
        program = rewritten_throughout(program, with_bfloat16_operands, repays_rounding)
    return program


def _is_convolution(instr: Instr) -> bool:
    return instr.prim.is_convolution


def _is_integer_product(instr: Instr) -> bool:
    return instr.prim == "dot" and instr.output.dtype == INT32
