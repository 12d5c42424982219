"""The two ends of an edge between devices."""

from __future__ import annotations

from tfl.engine.ops.registry import op
from tfl.engine.program.ir import Tensor

FAMILY = "Transfers"


@op(adapts=True)
def send(tensor: Tensor) -> Tensor:
    """Offers `tensor`, from the device that made it, to a `recv`. `tfl place` writes one for each destination."""
    return tensor


@op(adapts=True)
def recv(sent: Tensor) -> Tensor:
    """What a `send` offers, on this node's device. Gradients flow back through the pair."""
    return sent
