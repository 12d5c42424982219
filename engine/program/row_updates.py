"""Changes to a few rows of a large tensor, written so that they can cost only those rows."""

from __future__ import annotations

from typing import NamedTuple

from tfl.engine.program import primitives as p
from tfl.engine.program.elementwise import cast, select
from tfl.engine.program.ir import Tensor, behind
from tfl.engine.program.open_sizes import same

_UNCHANGING = ("identity", "stop_gradient", "reshape")


class Rows(NamedTuple):
    indices: Tensor  # [count]
    values: Tensor  # [count, ...]


def listed_rows(indices: Tensor, values: Tensor) -> Rows:
    return Rows(p.reshape(indices, [indices.size]), p.reshape(values, [indices.size, *values.shape[indices.rank :]]))


def replaced(x: Tensor, rows: Rows) -> Tensor:
    """Of two rows for one place, the later wins."""
    last = p.scatter(p.iota(rows.indices.size), rows.indices, x.shape[0], "maximum")
    is_hit = p.reshape(last >= 0, (x.shape[0], *[1] * (x.rank - 1)))
    return select(is_hit, p.take(rows.values, last), x)


def as_update(result: Tensor, x: Tensor, rows: Rows) -> Tensor:
    """`result`, marked as `x` with these rows replaced. A session can then write only those."""
    return p.composite("update", result, [x, *rows])


def updates_behind(x: Tensor) -> tuple[Tensor, list[Rows]]:
    """The tensor from which a chain of updates leads to `x`, and their rows, first to last."""
    chain: list[Rows] = []
    while (made := (x := behind(x, *_UNCHANGING)).producer) and made.attrs.get("name") == "update":
        x = made.inputs[1]
        chain.insert(0, Rows(*made.inputs[2:]))
    return x, chain


def combined(rows: Rows, count: int, kind: str) -> tuple[Tensor, Tensor]:
    """Combines the rows that go to the same one of `count` places.

    Gives a tensor like `rows.values` in which one of them holds their result, and the others the identity of `kind`.
    Also gives, for each row, which one that is.
    """
    holder = p.take(p.scatter(p.iota(rows.indices.size), rows.indices, count, "maximum"), rows.indices)
    return p.scatter(rows.values, holder, rows.indices.size, kind), holder


def rows_of_gradient(gradient: Tensor) -> Rows | None:
    """Those that it is the sum of, if it comes only from looking rows up."""
    found: list[Rows] = []
    pending = [gradient]
    while pending:
        made = pending.pop().producer
        if made is None or not same(made.output.shape, gradient.shape):
            return None
        if made.prim == "scatter" and made.attrs["kind"] == "add":
            found.append(listed_rows(p.counting_to(made.inputs[1], gradient.shape[0]), made.inputs[0]))
        elif made.prim in ("add", "cast"):
            pending += reversed(made.inputs)
        else:
            return None
    indices = [cast(rows.indices, max(other.indices.dtype for other in found)) for rows in found]
    return Rows(p.concat(indices, 0), p.concat([cast(rows.values, gradient.dtype) for rows in found], 0))
