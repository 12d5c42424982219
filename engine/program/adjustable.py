"""Constants, such as a learning rate, whose value should decide nothing about the code that is compiled.

The simplifier computes with them, and draws no conclusion from their values. A device that compiles takes them as
inputs, so a step with another learning rate finds its kernels in the cache. To all else they are plain constants.
"""

from __future__ import annotations

from typing import Any

from tfl.engine.program.ir import Tensor, ancestors, constant
from tfl.engine.program.open_sizes import typical

_MOST_ELEMENTS = 256  # Of a table of rates. Anything larger belongs to the model.


class _Large:
    def __contains__(self, tensor: Any) -> bool:
        return not isinstance(size := typical(tensor.size), int) or size > _MOST_ELEMENTS


def make_adjustable(number: Tensor) -> None:
    """Marks the constants that it is computed from."""
    for instr in ancestors([number], _Large()):
        if instr.prim == "constant" and (value := instr.output.value) is not None and value.dtype.kind in "fiu":
            instr.attrs = {"adjustable": True}


def adjustable_constant(value: Any) -> Tensor:
    make_adjustable(tensor := constant(value))
    return tensor


def is_adjustable(tensor: Tensor) -> bool:
    return tensor.producer is not None and "adjustable" in tensor.producer.attrs
