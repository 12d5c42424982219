"""Reductions over the rows that share a number."""

from __future__ import annotations

from tfl.engine.ops.arguments import Size, to_size
from tfl.engine.ops.indexing import as_indices
from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import DETAIL, fail_if
from tfl.engine.program.dims import shapes_differ
from tfl.engine.program.dtypes import INT64, NUMBERS
from tfl.engine.program.elementwise import absolute, cast, elementwise, equal, maximum, select, settle, typed
from tfl.engine.program.errors import require, require_rank
from tfl.engine.program.ir import Tensor
from tfl.graphio.data.tensors.floats import float_limits, is_float

FAMILY = "Sizes that the data decides"
_KINDS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_WORDS = {"prod": "product", "max": "maximum", "min": "minimum"}


def _checked(data: Tensor, segment_ids: Tensor) -> tuple[Tensor, Tensor]:
    data, ids = settle(typed(data, NUMBERS)), cast(as_indices(segment_ids), INT64)
    require(not shapes_differ(data.shape[: ids.rank], ids.shape), "needs an id for each row of data", data, segment_ids)
    return data, ids


def _scattered(data: Tensor, ids: Tensor, count: int, kind: str) -> Tensor:
    """Rows with a negative id go to one more segment, which is dropped."""
    return p.slice_axis(p.scatter(data, select(ids < 0, count, ids), count + 1, kind), 0, 0, count)


def _rows_in(ids: Tensor, count: int, like: Tensor) -> Tensor:
    """How many rows each segment has, ready to broadcast with the result."""
    counts = _scattered(p.full(ids.shape, 1, INT64), ids, count, "add")
    return p.reshape(counts, (count, *[1] * (like.rank - 1)))


@p.in_float32
def _reduced(data: Tensor, ids: Tensor, count: int, name: str) -> Tensor:
    result = _scattered(data, ids, count, _KINDS[name])
    if name != "mean":
        return result
    rows = maximum(_rows_in(ids, count, result), 1)
    if is_float(data.dtype):
        return result / cast(rows, data.dtype)
    return elementwise("sign", result) * cast(absolute(cast(result, INT64)) // rows, data.dtype)


def _register(name: str) -> None:
    def unsorted(data: Tensor, segment_ids: Tensor, num_segments: Size) -> Tensor:
        data, ids = _checked(data, segment_ids)
        fail_if(ids >= num_segments, f"the segment {DETAIL} is out of range [0, {num_segments})", ids)
        result = _reduced(data, ids, num_segments, name)
        if name not in ("max", "min") or not is_float(data.dtype):
            return result
        largest = float(float_limits(data.dtype).max)
        return select(equal(_rows_in(ids, num_segments, result), 0), largest if name == "min" else -largest, result)

    def in_order(data: Tensor, segment_ids: Tensor) -> Tensor:
        require_rank(segment_ids, 1, "segment_ids")
        data, ids = _checked(data, segment_ids)
        before = p.slice_axis(p.pad_axis(ids, 0, 1, 0), 0, 0, ids.size)
        fail_if(ids < before, f"segment_ids must be sorted and not negative, and {DETAIL} is out of place", ids)
        count = to_size(maximum(p.reduce(ids, "maximum", [0]), -1) + 1, "the number of segments")
        result = _reduced(data, ids, count, name)
        return select(equal(_rows_in(ids, count, result), 0), 0, result) if name in ("max", "min") else result

    word = _WORDS.get(name, name)
    in_order.__doc__ = f"For each id up to the largest, the {word} of the rows that have it. The ids must be sorted."
    unsorted.__doc__ = (
        f"For each id below `num_segments`, the {word} of the rows that have it. Negative ids are dropped."
    )
    op(name=f"segment_{name}")(in_order)
    op(name=f"unsorted_segment_{name}")(unsorted)


for _name in _KINDS:
    _register(_name)
