"""Cuts long concatenations, reductions, products and running sums into parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfl.devices.compiler.loops.index import is_long
from tfl.devices.compiler.loops.storage import behind_views, is_padded_input
from tfl.devices.compiler.target import Target
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import INT64, reduction_identity
from tfl.engine.program.elementwise import cast, elementwise, select
from tfl.engine.program.ir import Instr, Tensor, copy_instr
from tfl.engine.program.open_sizes import (
    is_open,
    same,
    typical,
)

_MOST_PARTS = 8  # Of one concatenation, which bounds a kernel's arguments.
_LONGEST_SUM = 4096  # Terms that one float32 total takes before its rounding errors show.
# The order of additions must not depend on the number of cores, so these stand for a large machine.
_ENOUGH_RESULTS = {False: 256, True: 8192}  # To share out without cutting a reduction, on a CPU and on a GPU.
_GPU_RESULTS = 64 * 64 * 128  # A tile for each of 128 compute units.
_MOST_SHARERS = 64
_SHORTEST_PART = 256  # Terms. Fewer would not repay storing their sum.
_SPAN = 1024  # Of a running sum, which a GPU's work-group does in one round.
_FEW_BINS = 64


def cut_into_parts(instr: Instr, inputs: list[Tensor], target: Target) -> Sequence[Tensor]:
    if instr.prim == "concat":
        return [_concat_in_levels(inputs, instr.attrs["axis"])]
    if instr.prim == "reduce" and instr.output.size:
        return [_reduce_in_parts(inputs[0], instr.attrs["kind"], instr.attrs["axes"], target)]
    if instr.prim == "dot" and instr.output.size:
        return [_dot_in_parts(inputs[0], inputs[1], instr, target)]
    if instr.prim == "cumsum" and instr.output.size and target.is_gpu:
        return [_cumsum_in_parts(inputs[0], instr.attrs["axis"])]
    if instr.prim == "scatter" and target.is_gpu and _is_histogram(instr):
        return [_scatter_as_reduction(inputs[0], inputs[1], instr, target)]
    return copy_instr(instr, inputs)


def _concat_in_levels(parts: list[Tensor], axis: int) -> Tensor:
    while len(parts) > _MOST_PARTS:
        parts = [p.concat(parts[i : i + _MOST_PARTS], axis) for i in range(0, len(parts), _MOST_PARTS)]
    return p.concat(parts, axis)


def _divisor_near(length: int, wanted: int) -> int | None:
    candidates = [count for count in range(max(2, wanted // 2), min(length, 2 * wanted) + 1) if length % count == 0]
    return min(candidates, key=lambda count: abs(math.log(count / wanted)), default=None)


def _reduce_in_parts(x: Tensor, kind: str, axes: Sequence[int], target: Target) -> Tensor:
    """Cuts a long reduction into parts, which keeps it accurate and in cache, and gives every core work."""
    terms = math.prod(x.shape[axis] for axis in axes)
    if is_open(terms):  # Its kernel adds in blocks instead.
        return p.reduce(x, kind, axes)
    results, along_memory = typical(x.size) // max(terms, 1), all(same(size, 1) for size in x.shape[axes[-1] + 1 :])
    if along_memory or target.is_gpu:
        is_cut = kind == "add" or results < _ENOUGH_RESULTS[target.is_gpu]
        longest = _LONGEST_SUM * (4 if along_memory else 1) if is_cut else terms
    else:  # Each vector of columns passes over all the rows, so a part's rows should stay in the nearest cache.
        longest = (
            max(16, min(_LONGEST_SUM, 8192 // max(results, 1))) if typical(x.nbytes) > 128 * 1024 else _LONGEST_SUM
        )
    if terms < 2 * longest:
        return p.reduce(x, kind, axes)
    if target.is_gpu and not along_memory:  # Once it takes two launches, the first should fill the device.
        longest = max(_SHORTEST_PART, min(longest, terms * results // _ENOUGH_RESULTS[True]))
    # The parts are the first few axes, and some of the next.
    cut = next(i for i in range(len(axes)) if math.prod(x.shape[axis] for axis in axes[i + 1 :]) <= longest)
    axis, later = axes[cut], [other + 1 for other in axes[cut + 1 :]]
    length = x.shape[axis]
    wanted = math.ceil(length / max(1, longest // math.prod(x.shape[other - 1] for other in later)))
    count = wanted if wanted in (1, length) else _divisor_near(length, wanted)
    if count is None:
        whole = length // wanted * wanted
        halves = p.slice_axis(x, axis, 0, whole), p.slice_axis(x, axis, whole, length - whole)
        combine = {"maximum": "or", "minimum": "and"}[kind] if x.dtype.kind == "b" else kind
        return elementwise(combine, *(_reduce_in_parts(half, kind, axes, target) for half in halves))
    parts = p.reduce(p.reshape(x, p.with_size(x.shape, axis, count, length // count)), kind, [axis + 1, *later])
    if same(parts.size, x.size):
        return p.reduce(x, kind, axes)
    return (
        _reduce_in_parts(parts, kind, axes[: cut + 1], target)
        if along_memory
        else p.reduce(parts, kind, axes[: cut + 1])
    )


def _dot_in_parts(a: Tensor, b: Tensor, instr: Instr, target: Target) -> Tensor:
    """Cuts the inner axis of a product whose result is too small to share out, as a filter's gradient is."""
    left, right, result = instr.attrs["labels"]
    inner = [(label, size) for label, size in zip(left, a.shape, strict=True) if label not in result and is_long(size)]
    terms, results = math.prod(size for _, size in inner), instr.output.size
    if (
        same(results, 1) or not result or (result[-1] in left and result[-1] in right)
    ):  # No matrix product: a plain sum.
        return (
            _dot_as_reduction(a, b, instr, target)
            if is_open(terms) or terms > _LONGEST_SUM
            else p.dot(a, b, left, right, result)
        )
    last = [label for label, size in zip(result, instr.output.shape, strict=True) if is_long(size)][-1]
    if last in left and last in right and is_padded_input(behind_views(a)):  # A depthwise convolution.
        return _dot_as_reduction(a, b, instr, target)
    if "decode" in (behind_views(a).prim, behind_views(b).prim):  # Its inner axis has an order of its own.
        return p.dot(a, b, left, right, result)
    terms, results = typical(terms), typical(results)
    inner = [(label, size) for label, size in inner if not is_open(size)]
    # On a CPU, four parts cost little, and more only if each is long. A GPU wants enough results to fill it.
    enough = _GPU_RESULTS // results if target.is_gpu else min(max(4, terms // _LONGEST_SUM // 4), _MOST_SHARERS)
    wanted = min(terms // _SHORTEST_PART, enough)
    worthwhile = wanted > 1 and (target.is_gpu or (terms >= 1024 and results <= min(32 * terms, 40 * 1024)))
    count = _divisor_near(inner[0][1], min(wanted, inner[0][1])) if worthwhile and inner else None
    if count is None:
        return p.dot(a, b, left, right, result)
    (label, length), part = inner[0], -1
    operands = []
    for operand, labels in ((a, left), (b, right)):
        axis = labels.index(label)
        operands.append(
            (
                p.reshape(operand, p.with_size(operand.shape, axis, count, length // count)),
                p.with_size(labels, axis, part, label),
            )
        )
    (a, left), (b, right) = operands
    return p.total(p.dot(a, b, left, right, (part, *result)), [0])


def _dot_as_reduction(a: Tensor, b: Tensor, instr: Instr, target: Target) -> Tensor:
    left, right, result = instr.attrs["labels"]
    inner = [label for label in left if label not in result]
    order = [*inner, *result] if is_long(instr.output.size) else [*result, *inner]

    def aligned(x: Tensor, labels: Sequence[int]) -> Tensor:
        moved = p.transpose(x, [labels.index(label) for label in order if label in labels])
        return p.reshape(moved, [x.shape[labels.index(label)] if label in labels else 1 for label in order])

    return _reduce_in_parts(
        aligned(a, left) * aligned(b, right), "add", [order.index(label) for label in inner], target
    )


def _cumsum_in_parts(x: Tensor, axis: int) -> Tensor:
    """Each span is summed by itself, and then gets the total of the spans before it."""
    length = x.shape[axis]
    if is_open(length) or length < 8 * _SPAN or typical(x.size) // length >= _ENOUGH_RESULTS[False]:
        return p.cumsum(x, axis)
    count = ceil_div(length, _SPAN)
    spans = p.reshape(p.pad_axis(x, axis, 0, count * _SPAN - length), p.with_size(x.shape, axis, count, _SPAN))
    own = p.cumsum(spans, axis + 1)
    totals = p.slice_axis(p.slice_axis(own, axis + 1, _SPAN - 1, 1), axis, 0, count - 1)
    whole = own + p.pad_axis(_cumsum_in_parts(totals, axis), axis, 1, 0)
    return p.slice_axis(p.reshape(whole, p.with_size(x.shape, axis, count * _SPAN)), axis, 0, length)


def _is_histogram(scatter: Instr) -> bool:
    """Many updates of few rows would wait for one another."""
    rows, updates = scatter.output.shape[0], scatter.inputs[1].size
    return not is_open(rows) and 0 < rows <= _FEW_BINS and typical(updates) >= _LONGEST_SUM and scatter.output.size != 0


def _scatter_as_reduction(updates: Tensor, indices: Tensor, instr: Instr, target: Target) -> Tensor:
    """Each row goes through all the updates, and passes over those of other rows."""
    rows, kind, width = instr.output.shape[0], instr.attrs["kind"], math.prod(instr.output.shape[1:])
    wanted = p.reshape(cast(indices, INT64), (1, indices.size, 1))
    wanted = elementwise("minimum", elementwise("maximum", wanted, p.full((), 0, INT64)), p.full((), rows - 1, INT64))
    is_own = elementwise("equal", wanted, p.positions((rows, 1, 1), 0, INT64))
    neutral = p.full((), reduction_identity(kind, updates.dtype), updates.dtype)
    terms = select(is_own, p.reshape(updates, (1, indices.size, width)), neutral)
    return p.reshape(_reduce_in_parts(terms, kind, [1], target), instr.output.shape)
