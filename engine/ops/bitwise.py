"""Ops on bits."""

from __future__ import annotations

from tfl.engine.ops.arithmetic import binary_op
from tfl.engine.ops.registry import op
from tfl.engine.program import elementwise as e
from tfl.engine.program.dtypes import INTEGERS, DType, highest
from tfl.engine.program.errors import require
from tfl.engine.program.ir import Tensor, emit

FAMILY = "Arithmetic"

binary_op("bitwise_and", "The bits that are set in both.")
binary_op("bitwise_or", "The bits that are set in either.")
binary_op("bitwise_xor", "The bits that are set in exactly one.")


@op(adapts=True)
def invert(x: Tensor) -> Tensor:
    """Flips every bit."""
    return e.elementwise("bitwise_xor", x, highest(x.dtype) if x.dtype.kind == "u" else -1)


def _shift(name: str, x: Tensor, y: Tensor) -> Tensor:
    x, y = e.settle_together(e.same_type(x, y, family=INTEGERS))
    return e.elementwise(name, x, e.minimum(e.maximum(y, 0), 8 * x.dtype.itemsize - 1))


@op
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    """Moves the bits up by `y`, which is held between 0 and one less than the type's width."""
    return _shift("left_shift", x, y)


@op
def right_shift(x: Tensor, y: Tensor) -> Tensor:
    """Moves the bits down likewise, keeping the sign."""
    return _shift("right_shift", x, y)


@op
def bitcast(input: Tensor, type: DType) -> Tensor:
    """The same bits, read as another type of the same width. It runs on numpy."""
    x = e.settle(input)
    is_possible = x.dtype.kind != "T" and type.kind not in "Tb" and type.itemsize == x.dtype.itemsize
    require(is_possible, "needs a type of numbers that is as wide as its input's", x)
    return x if type == x.dtype else emit("bitcast", [x], type, x.shape)
