"""Comparisons and boolean logic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from tfl.engine.ops.registry import op
from tfl.engine.program import elementwise as e
from tfl.engine.program import primitives as p
from tfl.engine.program.dtypes import BOOLEANS, FLOATS
from tfl.engine.program.errors import require_family
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value

FAMILY = "Logic"


def _predicate(name: str, apply: Callable[[Tensor, Tensor], Tensor], doc: str) -> None:
    @op(name=name, doc=doc)
    def function(x: Tensor, y: Tensor) -> Tensor:
        return apply(x, y)


_predicate("equal", e.equal, "`x == y`, on strings too.")
_predicate("not_equal", e.not_equal, "`x != y`.")
_predicate("less", operator.lt, "`x < y`.")
_predicate("less_equal", operator.le, "`x <= y`.")
_predicate("greater", operator.gt, "`x > y`.")
_predicate("greater_equal", operator.ge, "`x >= y`.")
_predicate("logical_and", operator.and_, "`x & y`.")
_predicate("logical_or", operator.or_, "`x | y`.")


@op
def logical_xor(x: Tensor, y: Tensor) -> Tensor:
    """True where exactly one of `x` and `y` is."""
    return e.not_equal(*e.same_type(x, y, family=BOOLEANS))


@op
def logical_not(x: Tensor) -> Tensor:
    """`~x`."""
    return ~x


@op
def is_nan(x: Tensor) -> Tensor:
    """True where `x` is NaN."""
    x = e.typed(x, FLOATS)
    return e.not_equal(x, x)


@op
def is_inf(x: Tensor) -> Tensor:
    """True where `x` is infinite."""
    return e.equal(e.absolute(e.settle(e.typed(x, FLOATS))), math.inf)


@op
def is_finite(x: Tensor) -> Tensor:
    """True where `x` is neither NaN nor infinite."""
    return e.is_finite(e.settle(e.typed(x, FLOATS)))


@op(adapts=True)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere. Both are computed; `cond` computes only one."""
    require_family(condition, BOOLEANS)
    result = e.select(condition, x, y)
    known = constant_value(condition) if condition.rank == 0 else None
    if known is None:
        return result
    # Choosing now, as for `training()`, keeps the other side out of the gradient too.
    return p.broadcast(e.same_type(x, y)[not known], result.shape)
