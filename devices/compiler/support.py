"""What generated kernels can do. It needs no driver, so that a cluster file can describe devices that are not here."""

from __future__ import annotations

from tfl.devices.compiler.loops.storage import VIEWS
from tfl.engine.program.calls import callee_of
from tfl.engine.program.convolution import CONVOLUTIONS
from tfl.engine.program.dtypes import FLOAT16, FLOAT64
from tfl.engine.program.elementwise import ELEMENTWISE
from tfl.engine.program.ir import Instr

_PRIMITIVES = frozenset({
    *ELEMENTWISE, *VIEWS, *CONVOLUTIONS, "constant", "iota", "pad", "concat", "take", "scatter", "overlap_add",
    "reduce", "cumsum", "dot", "scan", "while", "cond",
})  # fmt: skip


def supports(instr: Instr, has_double: bool = True, runs_plugins: bool = True) -> bool:
    types = {tensor.dtype for tensor in (*instr.inputs, *instr.outputs)}
    if any(dtype.kind == "T" or (dtype == FLOAT64 and not has_double) for dtype in types):
        return False
    if callee := callee_of(instr):
        return runs_plugins and callee.opencl is not None and FLOAT16 not in types
    return instr.prim in _PRIMITIVES
