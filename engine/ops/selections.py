"""Ops whose results' sizes the data decides. The host finds the indices, and the device gathers by them, so gradients
need no rules of their own."""

from __future__ import annotations

import functools
import math

import numpy as np

from tfl.engine.ops.arguments import Size, to_size
from tfl.engine.ops.data_dependent_sizes import DECIDED, decided, each
from tfl.engine.ops.host_queries import Answer
from tfl.engine.ops.indexing import as_indices, take_along
from tfl.engine.ops.reductions import as_index_type
from tfl.engine.ops.registry import op
from tfl.engine.ops.suppression import kept_boxes
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import DETAIL, check_range, fail_if
from tfl.engine.program.dims import differ, shapes_differ
from tfl.engine.program.dtypes import BOOL, BOOLEANS, FLOATS, INT32, INT64, NUMBERS_OR_BOOLEANS, Array, DType
from tfl.engine.program.elementwise import cast, equal, maximum, not_equal, settle, typed
from tfl.engine.program.errors import normalize_axis, require, require_rank
from tfl.engine.program.ir import Operand, Tensor, constant
from tfl.engine.program.open_sizes import same

FAMILY = "Sizes that the data decides"


def _found(*arrays: Array) -> Answer:
    return Answer([len(arrays[0])], [np.ascontiguousarray(array, INT64) for array in arrays])


def _coordinates(mask: Array) -> Answer:
    return _found(np.argwhere(mask))


@op
def nonzero(x: Tensor) -> Tensor:
    """The coordinates of the elements that are not 0, a row for each. TensorFlow calls it `where(x)`."""
    return decided(_coordinates, [not_equal(typed(x, NUMBERS_OR_BOOLEANS), 0)], (DECIDED, x.rank))[0]


def _positions(mask: Array) -> Answer:
    return _found(np.flatnonzero(mask))


@op
def boolean_mask(tensor: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The slices of `tensor` where `mask` is true. The mask's axes, which start at `axis`, become one."""
    require(typed(mask, BOOLEANS).rank > 0, "needs a mask with at least one axis", mask)
    first = normalize_axis(axis or 0, tensor)
    masked, after = tensor.shape[first : first + mask.rank], tensor.shape[first + mask.rank :]
    require(not shapes_differ(masked, mask.shape), f"needs a mask that fits from axis {first} on", tensor, mask)
    rows = p.reshape(settle(tensor), (*tensor.shape[:first], math.prod(masked), *after))
    return take_along(rows, decided(_positions, [mask], (DECIDED,))[0], first)


def _distinct(is_sorted: bool, rows: Array) -> Answer:
    """Where each distinct row first stands, which of them each row is, and how often each occurs."""
    if rows.shape[1] != 1:  # Numbering the elements first lets numpy compare rows of any type.
        ranks = np.unique(rows.ravel(), return_inverse=True, equal_nan=False)[1].reshape(rows.shape)
        rows = np.unique(ranks, return_inverse=True, axis=0)[1] if rows.size else np.zeros(len(rows))
    _, first, which, counts = np.unique(rows.ravel(), True, True, True, equal_nan=False)
    order = np.arange(len(first)) if is_sorted else np.argsort(first)
    return _found(first[order], np.argsort(order)[which], counts[order])


@op
def unique_with_counts(
    x: Tensor, out_idx: DType = INT32, *, axis: int | None = None, sorted: bool = False
) -> list[Tensor]:
    """As `unique`, and also how often each occurs."""
    require(axis is not None or x.rank == 1, "needs a vector, or an axis", x)
    require(out_idx.kind in "iu", "needs an integer out_idx")
    x, axis = settle(x), normalize_axis(axis or 0, x)
    length = x.shape[axis]
    rows = p.reshape(p.move_axis(x, axis, 0), (length, math.prod(p.with_size(x.shape, axis))))
    first, which, counts = decided(functools.partial(_distinct, sorted), [rows], (DECIDED,), (length,), (DECIDED,))
    return [
        take_along(x, first, axis),
        as_index_type(which, length, out_idx),
        as_index_type(counts, length + 1, out_idx),
    ]


@op
def unique(x: Tensor, out_idx: DType = INT32, *, axis: int | None = None, sorted: bool = False) -> list[Tensor]:
    """The distinct elements, or slices along `axis`, as they first occur or `sorted`, and which of them each one is."""
    return unique_with_counts(x, out_idx, axis=axis, sorted=sorted)[:2]


@op
def repeat_elements(input: Tensor, repeats: Tensor, axis: int | None = None) -> Tensor:
    """Repeats each slice along `axis`, or each element, by its count in `repeats`. TensorFlow calls it `repeat`."""
    x, counts = settle(p.reshape(input, (input.size,)) if axis is None else input), cast(as_indices(repeats), INT64)
    axis = normalize_axis(axis or 0, x)
    length = x.shape[axis]
    if counts.rank == 0 or same(counts.shape, (1,)):
        times = to_size(p.reshape(counts, ()), "repeats")
        repeated = p.broadcast(
            p.reshape(x, p.with_size(x.shape, axis, length, 1)), p.with_size(x.shape, axis, length, times)
        )
        return p.reshape(repeated, p.with_size(x.shape, axis, length * times))
    fits = counts.rank == 1 and not differ(counts.size, length)
    require(fits, f"needs one count, or one for each slice along axis {axis}", x, repeats)
    fail_if(counts < 0, f"cannot repeat {DETAIL} times", counts)
    # Only the total goes to the host, so that one past the memory's limit is refused as any other size is.
    total = to_size(p.total(counts), "the sum of repeats")
    ends = p.scatter_add(p.full((length,), 1, INT64), p.cumsum(counts, 0), total + 1)
    return take_along(x, p.cumsum(p.slice_axis(ends, 0, 0, total), 0), axis)


@op
def dynamic_partition(data: Tensor, partitions: Tensor, num_partitions: int) -> list[Tensor]:
    """For each number below `num_partitions`, the slices of `data` that `partitions` gives that number."""
    partitions = as_indices(partitions)
    require(0 < num_partitions <= 1000, "needs from 1 to 1,000 partitions")
    check_range(partitions, num_partitions, "partition")
    if partitions.rank == 0:
        data, partitions = p.reshape(data, (1, *data.shape)), p.reshape(partitions, (1,))
    return each(lambda number: boolean_mask(data, equal(partitions, number)), range(num_partitions))


@op
def sequence_mask(lengths: Tensor, maxlen: Size | None = None, dtype: DType = BOOL) -> Tensor:
    """Along a new last axis of `maxlen`, which defaults to the largest length, true before each length."""
    lengths = cast(as_indices(lengths), INT64)
    if maxlen is None:
        maxlen = to_size(maximum(p.reduce(lengths, "maximum", range(lengths.rank)), 0), "maxlen")
    return cast(p.iota(maxlen, INT64) < p.reshape(lengths, (*lengths.shape, 1)), dtype)


def _suppressed(boxes: Array, scores: Array, most: Array, overlap: Array, least: Array) -> Answer:
    rows = [
        (image, kind, box)
        for image, kind in np.ndindex(scores.shape[:2])
        for box in kept_boxes(boxes[image], scores[image, kind], int(most), overlap, least)
    ]
    return _found(np.reshape(rows, (-1, 3)))


@op
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Operand = 0.5,
    score_threshold: Operand = -math.inf,
) -> Tensor:
    """The indices of the best boxes that score above `score_threshold`, leaving out each that overlaps a better one by
    more than `iou_threshold`. A box is two opposite corners. With boxes of [batch, n, 4] and scores of [batch, classes,
    n], it chooses for each class, and gives `int64` rows of [image, class, box]."""
    boxes, scores, most = settle(typed(boxes, FLOATS)), settle(typed(scores, FLOATS)), as_indices(max_output_size)
    is_single, given = boxes.rank == 2 and scores.rank == 1, (boxes, scores)
    if is_single:
        boxes, scores = p.reshape(boxes, (1, *boxes.shape)), p.reshape(scores, (1, 1, *scores.shape))
    fits = scores.rank == 3 and not shapes_differ(boxes.shape, (scores.shape[0], scores.shape[2], 4))
    require(fits, "needs 4 numbers and a score for each box", *given)
    overlap, least = (
        cast(typed(x, FLOATS), dtype) if isinstance(x, Tensor) else constant(x, dtype)
        for x, dtype in ((iou_threshold, boxes.dtype), (score_threshold, scores.dtype))
    )
    for name, x in {"max_output_size": most, "iou_threshold": overlap, "score_threshold": least}.items():
        require_rank(x, 0, name)
    fail_if(most < 0, f"non_max_suppression cannot choose {DETAIL} boxes", most)
    fail_if(~((overlap >= 0) & (overlap <= 1)), "non_max_suppression needs an iou_threshold in [0, 1]")
    (rows,) = decided(_suppressed, [boxes, scores, most, overlap, least], (DECIDED, 3))
    return cast(p.reshape(p.slice_axis(rows, 1, 2, 1), rows.shape[:1]), INT32) if is_single else rows
