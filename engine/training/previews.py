"""What a job must know of its steps before it runs them. Tracing finds it out, unless the cache has it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Origin
from tfl.engine.runtime.lowering.step_program import Lowered, Mode, lower
from tfl.engine.runtime.session import Session, step_with_shapes
from tfl.engine.tools.synthetic_inputs import index_bounds


class Preview(NamedTuple):
    bounds: dict[Ref, tuple[int, Origin | None]]  # Of the feeds that are indices or labels, with the node that says so.
    without_gradient: list[str]
    written: list[str] | None  # Only the last stage of a step would tell, so None if it has several.
    is_general: bool  # It holds for all feeds of these shapes.


def preview(
    graph: Graph, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode, session: Session | None
) -> Preview:
    """`session` is the one that will run the step. A training step runs at once, so the session keeps its trace."""
    if session is None:
        return _preview(lower(graph, fetches, feeds, mode)[0])

    def afresh() -> Preview:
        ahead = session.lower_ahead(fetches, feeds, mode) if mode.training else lower(graph, fetches, feeds, mode)[0]
        return _preview(ahead)

    key = "preview", step_with_shapes(fetches, feeds, mode)
    return session.traces.facts_or(key, afresh, lambda found: found.is_general)


def _preview(lowered: Lowered) -> Preview:
    step = lowered.tracer.step
    written = None if lowered.interlude else [variable.name for variable in step.latest]
    idle = [variable.name for variable in step.without_gradient]
    return Preview(index_bounds(lowered), idle, written, not lowered.fixed)
