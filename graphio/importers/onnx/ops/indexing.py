"""Ops that pick elements out of a tensor, or put them into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfl.graphio.importers.onnx.ops.shapes import per_axis
from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import (
    Value,
    along,
    as_type,
    call,
    per_channel,
)

_FAR = 2**31 - 1  # Exporters write "to the end" as a bound at least this far away.
_COMBINERS = {"none": "replace", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}
_SCATTERS = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


def _from_start(indices: Value, length: int | str) -> str:
    """ONNX counts a negative index from the end."""
    if indices.constant is not None and np.min(indices.known, initial=0) >= 0:  # type: ignore[arg-type]
        return indices.text
    return f"where({indices} < 0, {indices} + {length}, {indices})"


def _bound(bound: int | str, open_side: int) -> str:
    """`open_side` is the sign of a bound that is as good as none."""
    if isinstance(bound, str):
        return bound
    return "" if bound * open_side >= _FAR else str(max(bound, -(2**62)))


def _span(x: Value, axis: int, start: int | str, end: int | str, step: int | str) -> str:
    if isinstance(step, int) and step > 0:
        return f"{_bound(start, -1) if start else ''}:{_bound(end, 1)}" + (f":{step}" if step > 1 else "")
    # Going backwards from before the first element, ONNX still takes that one.
    start = start if isinstance(start, int) and start >= -1 else f"maximum({start}, -{x.size(axis)})"
    end = f"maximum({end}, {-(2**62)})" if isinstance(end, str) else _bound(end, -1 if isinstance(step, int) else 0)
    return f"{start}:{end}:{step}"


def _equally_long(lists: Sequence[Value | None]) -> tuple[Value | None, ...]:
    """One whose length is not known is as long as the others, or else has one number. If not, the step fails."""
    lengths = [None if x is None or x.shape is None or None in x.shape else x.length for x in lists]
    length = next((found for found in lengths if found is not None), 1)
    return tuple(
        Value(f"reshape({x}, [{length}])", x.dtype, (length,)) if x and found is None else x
        for x, found in zip(lists, lengths, strict=True)
    )


@rule("Slice", sizing=[1, 2, 3, 4])
def _slice(n: Node, x: Value, *given: Value | None, starts: Any = None, ends: Any = None, axes: Any = None) -> str:
    steps = None
    if given:
        given = _equally_long(given)
        starts, ends, axes, steps = [*(part.numbers if part else None for part in given), None, None][:4]
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if len(axes) == 1 and isinstance(axes[0], int):
        return along(x, axes[0], _span(x, axes[0], starts[0], ends[0], steps[0]))
    usual = ((starts, 0), (ends, 2**62), (steps, 1))
    columns = [per_axis(x, axes, numbers, [other] * x.rank) for numbers, other in usual]
    return f"{x}[{', '.join(_span(x, axis, *bounds) for axis, bounds in enumerate(zip(*columns, strict=True)))}]"


@rule("Gather")
def _gather(n: Node, x: Value, indices: Value, *, axis: int) -> str:
    if indices.shape == () and indices.constant is not None:
        return along(x, axis, str(indices.constant))
    return call("gather", x, _from_start(indices, x.size(axis)), axis=axis or None)


@rule("GatherElements")
def _gather_elements(n: Node, x: Value, indices: Value, *, axis: int) -> str:
    return call("gather_elements", x, _from_start(indices, x.size(axis)), axis)


def _coordinates(x: Value, indices: Value, skipped: int = 0) -> str:
    return _from_start(indices, f"shape({x})[{skipped}:][:shape({indices})[-1]]")


@rule("GatherND")
def _gather_nd(n: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> str:
    return call("gather_nd", x, _coordinates(x, indices, batch_dims), batch_dims=batch_dims or None)


def _scattered(scatter: Callable[[Any, Any], str], x: Value, updates: Value, reduction: str) -> str:
    if reduction != "mean":
        return scatter(x, updates)
    return call(
        "divide" if x.is_float else "floordiv",
        scatter(x, updates),
        scatter(f"ones_like({x})", f"ones_like({updates})"),
    )


@rule("ScatterElements", "Scatter")
def _scatter_elements(n: Node, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> str:
    at, combine = _from_start(indices, x.size(axis)), chosen("the reduction", reduction, _COMBINERS)
    return _scattered(lambda x, updates: call("scatter_elements", x, at, updates, axis, combine), x, updates, reduction)


@rule("ScatterND")
def _scatter_nd(n: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> str:
    at, function = _coordinates(x, indices), f"tensor_scatter_nd_{chosen('the reduction', reduction, _SCATTERS)}"
    return _scattered(lambda x, updates: call(function, x, at, updates), x, updates, reduction)


@rule("TensorScatter")
def _tensor_scatter(n: Node, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> str:
    rows = per_channel(f"range({update.size(axis)}, dtype=int64)", cache.rank - 1 - axis % cache.rank)
    rows = f"({rows} + {per_channel(starts, cache.rank - 1)})" if starts else rows
    rows += chosen("the mode", mode, {"linear": "", "circular": f" % {cache.size(axis)}"})
    return call("scatter_elements", cache, f"broadcast_to({rows}, shape({update}))", update, axis)


@rule("OneHot", sizing=[1])
def _one_hot(n: Node, indices: Value, depth: Value, values: Value, *, axis: int) -> str:
    count = n.let("depth", f"reshape({as_type(depth, 'int64')}, [])")
    whole = replace(indices, text=as_type(indices, "int64"))
    at = _from_start(whole, count) if n.version >= 11 else whole
    return call("one_hot", at, count, f"{values}[1]", f"{values}[0]", axis)


@rule("NonZero", sizing=[0])
def _non_zero(n: Node, x: Value) -> str:
    return f"transpose(nonzero({x}))"


@rule("Compress", sizing=[1])
def _compress(n: Node, x: Value, condition: Value, *, axis: int | None = None) -> str:
    return call("gather", f"reshape({x}, [-1])" if axis is None else x, f"nonzero({condition})[:, 0]", axis=axis)


@rule("Unique")
def _unique(n: Node, x: Value, *, sorted: int, axis: int | None = None) -> list[str]:
    rows = x if axis is not None else call("reshape", x, [-1])
    found = n.let("found", call("unique_with_counts", rows, "int64", axis=axis, sorted=bool(sorted)))
    places = f"range(size({found}[1]), dtype=int64)"
    return [
        f"{found}[0]",
        f"unsorted_segment_min({places}, {found}[1], size({found}[2]))",
        f"{found}[1]",
        f"{found}[2]",
    ]


@rule("NonMaxSuppression", sizing=[2, 3, 4])
def _non_max_suppression(n: Node, boxes: Value, scores: Value, *given: Value | None, center_point_box: int) -> str:
    most, overlap, least = [*(x and f"reshape({x}, [])" for x in given), None, None, None][:3]
    centres, halves = f"{boxes}[..., :2]", f"{boxes}[..., 2:] / 2"
    corners = f"concat([{centres} - {halves}, {centres} + {halves}], -1)" if center_point_box else boxes
    return call("non_max_suppression", corners, scores, f"maximum({most or 0}, 0)", overlap or 0, score_threshold=least)


@rule("Trilu")
def _trilu(n: Node, x: Value, k: Value | None = None, *, upper: int) -> str:
    rows, columns = (f"range({x.size(axis)}, dtype=int64)" for axis in (-2, -1))
    inside = f"{columns} - {rows}[:, None] {'>=' if upper else '<='} {k or 0}"
    return f"where({inside}, {x}, zeros([], {x.dtype}))"


@rule("ReverseSequence")
def _reverse_sequence(n: Node, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> str:
    time = per_channel(f"range({x.size(time_axis)}, dtype=int64)", x.rank - 1 - time_axis)
    length = per_channel(lengths, x.rank - 1 - batch_axis)
    sources = f"broadcast_to(where({time} < {length}, {length} - 1 - {time}, {time}), shape({x}))"
    return call("gather_elements", x, sources, time_axis)
