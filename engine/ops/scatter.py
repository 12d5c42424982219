"""Ops that address single elements or slices of a tensor, to read them or to change them."""

from __future__ import annotations

import math

from tfl.engine.ops.arguments import Combiner
from tfl.engine.ops.indexing import as_indices, flat_rows, joined, rows_to_update
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import is_negative, shapes_differ
from tfl.engine.program.dtypes import ANYTHING, NUMBERS
from tfl.engine.program.elementwise import elementwise, same_type, settle_together
from tfl.engine.program.errors import normalize_axis, require
from tfl.engine.program.ir import Tensor
from tfl.engine.program.row_updates import as_update, combined, listed_rows, replaced, updates_behind

FAMILY = "Shapes"


def _updated(tensor: Tensor, depth: int, rows: Tensor, updates: Tensor, kind: str) -> Tensor:
    """`rows` count along the first `depth` axes, joined."""
    x, updates = settle_together(same_type(tensor, updates, family=ANYTHING if kind == "replace" else NUMBERS))
    x = joined(x, depth)
    changes = listed_rows(rows, updates)
    if kind == "replace":
        result = replaced(x, changes)
    else:
        result = elementwise(kind, x, p.scatter(updates, rows, x.shape[0], kind))
    if current_step().is_start(updates_behind(x)[0]) and not current_step().types_only:
        if kind != "replace":
            totals = p.take(*combined(changes, x.shape[0], kind))
            changes = changes._replace(values=elementwise(kind, p.take(x, changes.indices), totals))
        result = as_update(result, x, changes)
    return p.reshape(result, tensor.shape)


def _tensor_scatter(name: str, kind: str, doc: str) -> None:
    @op(name=f"tensor_scatter_nd_{name}", doc=doc)
    def function(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        rows = rows_to_update(tensor, indices, updates)
        return _updated(tensor, indices.shape[-1], rows, updates, kind)


_tensor_scatter("update", "replace", "`tensor` with `updates` at `indices`. Of two for one place, the later wins.")
_tensor_scatter("add", "add", "`tensor` with `updates` added at `indices`.")
_tensor_scatter("mul", "multiply", "`tensor`, multiplied by `updates` at `indices`.")
_tensor_scatter("max", "maximum", "`tensor`, raised to `updates` at `indices`.")
_tensor_scatter("min", "minimum", "`tensor`, lowered to `updates` at `indices`.")


def _element_rows(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    indices, axis = as_indices(indices), normalize_axis(axis, x)
    spare = [have - used for i, (have, used) in enumerate(zip(x.shape, indices.shape, strict=False)) if i != axis]
    fits = indices.rank == x.rank and not any(map(is_negative, spare))
    require(fits, f"needs indices of the same rank, and no larger except along axis {axis}", x, indices)
    coordinates = [indices if i == axis else p.positions(indices.shape, i) for i in range(x.rank)]
    return flat_rows(x, indices, coordinates, 0)


@op
def gather_elements(params: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """For each index, the element at the same place in `params`, except that the index says where along `axis`."""
    return p.take(p.reshape(params, (math.prod(params.shape),)), _element_rows(params, indices, axis))


@op
def scatter_elements(
    tensor: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, combine: Combiner = "replace"
) -> Tensor:
    """`tensor` with `updates` at the places that `gather_elements` reads. `combine` is `replace`, `add`, `multiply`,
    `maximum` or `minimum`."""
    require(not shapes_differ(indices.shape, updates.shape), "needs an update for each index", indices, updates)
    return _updated(tensor, tensor.rank, _element_rows(tensor, indices, axis), updates, combine)
