"""Runs one step over feeds that are too large for it, a batch at a time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Ref, error_at
from tfl.engine.inference.batch_roles import mixes_examples
from tfl.engine.inference.batches import map_batches
from tfl.engine.inference.dataset import Batch
from tfl.engine.program.dims import format_shape, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import bind_dimensions, conform, declared_shape, feed_target
from tfl.engine.runtime.lowering.signature import Share
from tfl.engine.runtime.lowering.step_program import Mode, sketch
from tfl.engine.runtime.session import Session
from tfl.graphio.data.examples import Examples, Values
from tfl.graphio.diagnostics import TflError


def run_in_batches(
    session: Session, fetches: Sequence[str], feeds: Mapping[str, Any], mode: Mode, size: int
) -> dict[str, Array]:
    graph = session.graph
    refs = [graph.require(name, "--fetch") for name in fetches]
    fed = {
        (ref := feed_target(graph, name)): v if isinstance(v, np.ndarray | Examples) else conform(ref, v)
        for name, v in feeds.items()
    }
    bind_dimensions({ref: value.shape for ref, value in fed.items()}, {})
    shapes = {ref: declared_shape(ref) or () for ref in fed}
    leading = {ref: shape[0] for ref, shape in shapes.items() if shape and is_symbolic(shape[0])}
    if not leading:
        raise TflError(
            "--batch-size needs a feed whose first dimension is not fixed",
            help="name it, as in [batch, 784]",
            code="feed",
        )
    batch = next((size for ref in refs for size in declared_shape(ref) or () if size in leading.values()), None)
    axes = [_batch_axis(ref, batch) for ref in refs]
    count = next(len(fed[ref]) for ref, dimension in leading.items() if dimension == batch)
    # Dimensions declared null are told apart only by their sizes.
    split = {ref: 0 for ref, dimension in leading.items() if str(dimension).startswith("?") and len(fed[ref]) == count}
    split |= {ref: shape.index(batch) for ref, shape in shapes.items() if batch in shape}
    size = max(size, count) if mixes_examples(graph, refs, split) else size
    mode, starts = mode._replace(split_dimensions=(str(batch),)), range(0, max(count, 1), size)

    def batch_from(start: int) -> Batch:
        pieces = {ref: (*[slice(None)] * axis, slice(start, start + size)) for ref, axis in split.items()}
        values = {ref: conform(ref, _piece(value, pieces.get(ref, ()))) for ref, value in fed.items()}
        return Batch(values, Share(start, count), np.arange(start, min(start + size, count)))

    steps = session.expected_steps and session.expected_steps * len(starts)
    with session.expecting(steps, None):
        if written := _written(session, refs, (first := batch_from(0)).feeds, mode):
            raise TflError(f"--batch-size cannot split a step that writes {written[0]}", code="feed")
        batches = itertools.chain([first], map(batch_from, starts[1:]))
        parts = [results for _, results in map_batches(session, refs, batches, mode)]
        session.state.step += 1
    return {
        name: _joined(name, results, axis)
        for name, axis, results in zip(fetches, axes, zip(*parts, strict=True), strict=True)
    }


def _joined(name: str, results: Sequence[Array], axis: int) -> Array:
    if len({result.shape[:axis] + result.shape[axis + 1 :] for result in results}) > 1:
        message = f"{name} has other sizes in each batch, so its batches cannot be joined"
        raise TflError(message, help="give the placeholder a fixed length, or leave out --batch-size", code="feed")
    return np.concatenate(results, axis)


def _piece(values: Values, place: tuple[slice, ...]) -> Array:
    if isinstance(values, Examples):
        return values[np.arange(len(values))[place[:1]]]
    return values[place] if place else values


def _written(session: Session, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode) -> list[str]:
    signature = session.prepare(fetches, feeds, mode).signature
    if signature.interlude:  # Only its last stage would tell.
        return [variable.name for variable in sketch(session.graph, fetches, feeds, mode).tracer.step.latest]
    return [*(slot.name for slot in signature.written), *signature.patched]


def _batch_axis(ref: Ref, batch: Any) -> int:
    shape = declared_shape(ref)
    if shape is None or shape.count(batch) != 1:
        found = f"has shape {format_shape(shape)}" if shape is not None else "has no known shape"
        message = f"--batch-size needs each result to have the batch axis, and {ref.name} {found}"
        raise error_at(ref.node, message, "fetch the values of each example instead, or use tfl eval", "shape")
    return shape.index(batch)
