"""Ops that stop a step."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import DETAIL, fail_if, fail_unless_finite
from tfl.engine.program.dtypes import BOOLEANS, FLOATS
from tfl.engine.program.elementwise import cast, not_equal, settle, typed
from tfl.engine.program.ir import Known, Tensor, ancestors

FAMILY = "Checks"


def fail_if_narrowed(results: Sequence[Tensor], since: int) -> None:
    """Checks each integer literal that took a narrower type after serial `since`, and whose value was not yet known."""
    for instr in ancestors(results, since=since):
        if instr.prim == "cast" and _may_wrap(source := instr.inputs[0], instr.output):
            message = f"{DETAIL} does not fit in {instr.output.dtype}; cast it to int64 first"
            fail_if(not_equal(cast(instr.output, source.dtype, weak=True), source), message, source)


def _may_wrap(source: Tensor, result: Tensor) -> bool:
    return is_open_literal(source) and result.dtype.kind in "iu" and result.dtype.itemsize < source.dtype.itemsize


def is_open_literal(value: object) -> bool:
    """An integer that takes the type of what it meets, and that feeds or the step decide, as `global_step() * 9`."""
    return isinstance(value, Tensor) and value.weak and value.dtype.kind in "iu" and value.known != Known.ALWAYS


@op
def check_numerics(tensor: Tensor, message: str = "") -> Tensor:
    """The same value. The step fails if it holds NaN or an infinity."""
    tensor = settle(typed(tensor, FLOATS))
    fail_unless_finite(
        tensor, f"{message + ': ' if message else ''}{tensor.origin.label if tensor.origin else 'it'} holds"
    )
    return tensor


@op
def assert_that(condition: Tensor, message: str = "the assertion does not hold") -> Tensor:
    """Fails the step unless all of `condition` is true. It acts when it is fetched or named in `after`."""
    fail_if(~typed(condition, BOOLEANS), message, code="assertion")
    return p.reduce(condition, "minimum", range(condition.rank))
