"""Ops on the bits of integers."""

from __future__ import annotations

from tfl.engine.ops.registry import op
from tfl.engine.program import elementwise as e
from tfl.engine.program.dtypes import INTEGERS, highest
from tfl.engine.program.ir import Tensor

FAMILY = "Arithmetic"


@op(adapts=True)
def bitwise_and(x: Tensor, y: Tensor) -> Tensor:
    """The bits that are set in both."""
    return e.elementwise("bitwise_and", x, y)


@op(adapts=True)
def bitwise_or(x: Tensor, y: Tensor) -> Tensor:
    """The bits that are set in either."""
    return e.elementwise("bitwise_or", x, y)


@op(adapts=True)
def bitwise_xor(x: Tensor, y: Tensor) -> Tensor:
    """The bits that are set in exactly one."""
    return e.elementwise("bitwise_xor", x, y)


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
