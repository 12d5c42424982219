"""Makes an exported model fail where `assert_that` or `check_numerics` would.

ONNX has no assertion, but a Gather out of range is an error. So each check becomes a Gather whose index is 1 when it
fails, named after its message, and every output waits for those.
"""

from __future__ import annotations

from collections.abc import Sequence

from tfl.engine.export.onnx_primitives import onnx, sizes
from tfl.engine.graph.nodes import error_at
from tfl.engine.program.checks import Check, decoded
from tfl.engine.program.dtypes import BOOL, INT64, STRING
from tfl.engine.program.elementwise import cast
from tfl.engine.program.ir import Origin, Tensor, on_behalf_of

# The error codes of those two ops. tfl's own checks guard inputs on which the graph has no meaning to keep.
EXPORTED_CHECKS = ("assertion", "not-finite")


def all_passed(statuses: Sequence[tuple[Tensor, str]], described: Sequence[Check]) -> Tensor | None:
    """A 0 that cannot be computed unless every status is 0. Each comes with its message. None if none can fail."""
    zeros = []
    for status, message in statuses:
        if status.prim != "constant":
            with on_behalf_of(Origin(message, message, None)):
                zeros.append(onnx("Gather", [sizes([0]), cast(status > 0, INT64)], INT64, ()))
        elif status.value:
            check = described[decoded(int(status.value))[0]]
            raise error_at(check.origin, f"every run of the model would fail: {check.message}", code=check.code)
    return sum(zeros[1:], zeros[0]) if zeros else None


def after(zero: Tensor, x: Tensor) -> Tensor:
    """`x`, computed from `zero` so that no runtime can drop the checks as unused."""
    if x.dtype == STRING:  # onnxruntime gathers only single strings.
        return onnx("Where", [cast(zero, BOOL), x, x], x.dtype, x.shape)
    return onnx("Gather", [onnx("Unsqueeze", [x, sizes([0])], x.dtype, (1, *x.shape)), zero], x.dtype, x.shape)
