"""The precision bfloat16: marks the products whose operands a schedule may round."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.devices.compiler.loops.storage import behind_views
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.ir import Instr, Tensor, emit
from tfl.engine.program.open_sizes import typical

_LEAST_FLOPS = 2**17  # A smaller product has no time to save, and is more often bookkeeping than a layer.


def repays_rounding(instr: Instr) -> bool:
    """Winograd's convolution would magnify the errors of its transformed operands many times."""
    if instr.prim != "dot" or instr.output.dtype != FLOAT32 or not instr.prim.flops:
        return False
    is_transformed = any(behind_views(operand).prim == "transform" for operand in instr.inputs)
    return not is_transformed and typical(instr.apply(instr.prim.flops)) >= _LEAST_FLOPS


def with_bfloat16_operands(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
    return [emit("dot", inputs, FLOAT32, instr.output.shape, **instr.attrs, may_round=True)]
