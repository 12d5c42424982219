"""The C source of a compiled model: its header, its kernels, the runtime, and a session around them."""

from __future__ import annotations

from typing import NamedTuple

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.emit.dialects import PlainC
from tfl.devices.compiler.emit.library import prelude
from tfl.devices.compiler.pipeline import compile_step
from tfl.devices.compiler.step_cache import lift_constants
from tfl.devices.compiler.support import require_support
from tfl.devices.compiler.target import Target
from tfl.devices.cpu.command_table import entry_point
from tfl.devices.cpu.threads import runtime_source
from tfl.devices.standalone.c_text import filled
from tfl.devices.standalone.header import Classes, Interface
from tfl.devices.standalone.tables import Tables
from tfl.devices.standalone.weights import Weights
from tfl.engine.program.open_sizes import assuming
from tfl.engine.runtime.device import Lifetimes
from tfl.engine.tools.lone_step import STEP_NUMBER, LoneStep
from tfl.graphio.data.tensors.floats import is_bfloat16
from tfl.graphio.diagnostics import TflError, listed

_PREAMBLE = """\
/* Written by `tfl compile`. The header's text comes first, so that this file stands alone. */
#if !defined(_POSIX_C_SOURCE) && defined(__STRICT_ANSI__)
#define _POSIX_C_SOURCE 200809L
#endif
#include <math.h>
#define TFL_VISIBLE static
"""
# program.c converts what it reads with these of the library's functions.
_USED_BY_PROGRAM = "from_half_f32( half_bits_f32( as_half_f64( bits_f32( bits_f64( from_bits_f32( from_bits_f64("


class CModel(NamedTuple):
    source: str
    header: str
    interface: Interface
    weights: Weights


def c_model(step: LoneStep, stem: str, target: Target, classes: Classes, with_main: bool) -> CModel:
    require_support(step.program)
    steady = [place for place in step.values if place not in step.carried and place != STEP_NUMBER]
    program, lifetimes, lifted = lift_constants(step.program, Lifetimes((), steady))
    with assuming(step.assumptions):
        compiled = compile_step(program, lifetimes, target, None)
    interface = Interface(stem, step)
    ends = interface.inputs | interface.outputs
    if with_main and (halves := [name for name, tensor in ends.items() if is_bfloat16(tensor.dtype)]):
        message = f"--main reads and writes .npy files, which cannot hold the bfloat16 of {listed(halves)}"
        raise TflError(message, help="cast to and from float32 in the graph, or leave --main out", code="unsupported")
    tables = Tables(compiled, step, interface, step.values | dict(enumerate(lifted, len(step.program.inputs))))
    header, code = interface.header(classes), _kernels(compiled)
    session = filled("session.c", tables=tables.text(), **interface.fields)
    parts = [
        _PREAMBLE,
        header,
        prelude([code, _USED_BY_PROGRAM if with_main else "", "floordiv_i64("], PlainC()),
        code,
        runtime_source(),
        session,
        filled("program.c", **interface.fields) if with_main else "",
    ]
    return CModel("\n".join(parts), header, interface, tables.weights)


def _kernels(compiled: Compiled) -> str:
    texts = []
    for kernel in compiled.distinct_kernels:
        name = compiled.names[kernel.source]
        texts += [kernel.source.replace("KERNEL", name, 1), "static " + entry_point(kernel, f"enter_{name}", name)]
    return "\n".join(texts)
