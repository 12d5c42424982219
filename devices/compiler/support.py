"""What generated kernels can do. It needs no driver, so that a cluster file can describe devices that are not here."""

from __future__ import annotations

from collections import defaultdict

from tfl.engine.program.calls import callee_of
from tfl.engine.program.dtypes import FLOAT64
from tfl.engine.program.ir import Instr, Program, all_instrs
from tfl.graphio.data.tensors.floats import is_half
from tfl.graphio.diagnostics import TflError, listed


def supports(instr: Instr, has_double: bool = True, runs_plugins: bool = True) -> bool:
    types = {tensor.dtype for tensor in (*instr.inputs, *instr.outputs)}
    if any(dtype.kind == "T" or (dtype == FLOAT64 and not has_double) for dtype in types):
        return False
    if callee := callee_of(instr):
        return runs_plugins and callee.opencl is not None and not any(map(is_half, types))
    return instr.prim.compiles


def require_support(program: Program, has_double: bool = True) -> None:
    """For a step that cannot fall back to numpy. One error lists all that is lacking."""
    lacking: dict[str, dict[str, None]] = defaultdict(dict)
    ends = [Instr("reshape", [x], [x.like()], {}) for x in program.outputs if x.producer is None]
    for instr in (*all_instrs(program), *ends):
        if not supports(instr, has_double, runs_plugins=False):
            origin = instr.origin or next((x.origin for x in instr.inputs), None)
            has_text = any(tensor.dtype.kind == "T" for tensor in (*instr.inputs, *instr.outputs))
            op = getattr(getattr(origin, "op", None), "name", instr.prim)
            lacking["strings" if has_text else op][origin.name if origin else op] = None
    if lacking:
        causes = "; ".join(f"{what} ({listed(nodes, most=5)})" for what, nodes in lacking.items())
        help = "with --fetch, choose outputs that do not need them"
        raise TflError(f"this step cannot be compiled, since only numpy has: {causes}", help=help, code="unsupported")
