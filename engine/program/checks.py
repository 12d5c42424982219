"""Faults that only running can find, such as an index out of range.

A program stays a pure function: each check is a number that is 0 while all is well, and otherwise names the
check and the offending value. A step's `status` output is the first such number, and a device need know
nothing of it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import INT64
from tfl.engine.program.elementwise import cast, is_finite, maximum, minimum, not_equal, select, settle
from tfl.engine.program.ir import Origin, Tensor, constant, current_origin
from tfl.engine.program.primitives import counting_to, reduce

DETAIL_BITS = 40
_DETAIL_OFFSET = 2 ** (DETAIL_BITS - 1)
DETAIL = "<value>"  # In a message, stands for the offending value.


class Check(NamedTuple):
    message: str
    origin: Origin | None
    code: str
    has_detail: bool


@dataclass
class Checks:
    described: list[Check] = field(default_factory=list)  # Shared by a program and its bodies.
    # Indices and their bounds. Shared likewise.
    ranges: list[tuple[Tensor, int, Origin | None]] = field(default_factory=list)
    statuses: list[Tensor] = field(default_factory=list)
    codes: Container[str] | None = None  # Makes only the checks that have one of these error codes.
    of_gradients: bool = False  # Fails on a gradient that is not finite, and blames the node that made it so.

    def status(self) -> Tensor | None:
        return first_failure(self.statuses) if self.statuses else None


def decoded(status: int) -> tuple[int, int]:
    """Which of the described checks failed, and the offending value."""
    return (status >> DETAIL_BITS) - 1, (status & (2**DETAIL_BITS - 1)) - _DETAIL_OFFSET


# None while ops are only being checked, or traced for their shapes.
current_checks: ContextVar[Checks | None] = ContextVar("current_checks", default=None)


def fail_if(bad: Tensor, message: str, detail: Tensor | None = None, code: str = "run") -> None:
    """Fails the step if any element of `bad` is true."""
    checks = current_checks.get()
    if checks is None or bad.size == 0 or (checks.codes is not None and code not in checks.codes):
        return
    checks.described.append(Check(message, current_origin.get(), code, detail is not None))
    failure = constant((len(checks.described) << DETAIL_BITS) + _DETAIL_OFFSET, INT64)
    if detail is not None:
        failure = failure + maximum(minimum(cast(detail, INT64), _DETAIL_OFFSET - 1), -_DETAIL_OFFSET)
    status = reduce(select(bad, failure, 0), "maximum", range(bad.rank))
    checks.statuses.append(maximum(status, 0) if is_symbolic(bad.size) else status)  # An export may be fed no rows.


def fail_unless_finite(x: Tensor, subject: str, sources: Sequence[Tensor] = ()) -> None:
    """An infinity is let through if one of `sources` has one too, as a mask of -inf does."""
    fail_if(not_equal(x, x), f"{subject} NaN", code="not-finite")
    infinite = ~is_finite(x)
    for source in sources:
        infinite = infinite & reduce(is_finite(settle(source)), "minimum", range(source.rank))
    fail_if(infinite, f"{subject} an infinity", code="not-finite")


def check_range(indices: Tensor, count: int, what: str = "index") -> None:
    if checks := current_checks.get():
        checks.ranges.append((indices, count, current_origin.get()))
    wide = counting_to(indices, count)
    fail_if((wide < 0) | (wide >= count), f"{what} {DETAIL} is out of range [0, {count})", wide)


def report(status: Tensor) -> None:
    """Passes on the status of a loop's or branch's body."""
    if checks := current_checks.get():
        checks.statuses.append(status)


def first_failure(statuses: Sequence[Tensor]) -> Tensor:
    result = statuses[0]
    for status in statuses[1:]:
        result = select(not_equal(result, 0), result, status)
    return result


@contextlib.contextmanager
def collecting_checks(checks: Checks | None) -> Iterator[None]:
    token = current_checks.set(checks)
    try:
        yield
    finally:
        current_checks.reset(token)


@contextlib.contextmanager
def separate_checks() -> Iterator[Checks]:
    """Keeps apart the checks of a body, which count only if it runs."""
    outer = current_checks.get()
    inner = replace(outer, statuses=[]) if outer else Checks()
    with collecting_checks(inner if outer else None):
        yield inner
