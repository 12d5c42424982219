"""One step as a Program with all that it needs, for tools that take it out of its session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Ref, error_at
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program
from tfl.engine.program.open_sizes import TYPICAL, Assumptions
from tfl.engine.runtime.device import to_host
from tfl.engine.runtime.feeds import bind_dimensions, declared_dtype
from tfl.engine.runtime.lowering.dynamic_shapes import Opening, Openings, axis_names
from tfl.engine.runtime.lowering.signature import WHOLE, Failure
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.engine.runtime.session import Session, by_name
from tfl.engine.runtime.simplified_step import Simplified, simplified
from tfl.engine.runtime.state.encoded_weights import encoded
from tfl.engine.tools.synthetic_inputs import concrete_shape, dimension_sizes
from tfl.graphio.diagnostics import TflError

STEP_NUMBER = 0  # Its position among the program's inputs.
# The sizes that an open dimension is traced at, until one suits the graph. Where the graph asks whether a size is
# above some number, the step holds for the side that this one is on.
_TRIAL_SIZES = (TYPICAL, 8, 2)


class LoneStep(NamedTuple):
    """Numbers are positions among the program's inputs or outputs. The last output is the status."""

    program: Program
    inputs: dict[str, int]  # What the caller gives to each run.
    outputs: dict[str, int]
    values: dict[int, Array]  # All the other inputs.
    carried: dict[int, int]  # Inputs that take an output's value after each run: the variables that are written.
    failures: Sequence[Failure]
    assumptions: Assumptions


def lone_step(
    session: Session,
    fetches: Sequence[str],
    fixed: Mapping[Ref, Array],
    further_inputs: Sequence[Ref],
    dims: Mapping[str, int],
    training: bool,
    unquantized: Sequence[str] = (),
) -> LoneStep:
    """Its inputs are the placeholders that have no default and are not `fixed`, then the `further_inputs`."""
    graph, mode = session.graph, Mode(training, sizes=tuple(dims.items()))
    refs = [graph.require(name, "--fetch") for name in fetches]
    usual = bind_dimensions({ref: value.shape for ref, value in fixed.items()}, dimension_sizes(graph, dims))
    given = [*(Ref(node) for node in graph.placeholders(refs, {*fixed, *further_inputs})), *further_inputs]

    def blank(ref: Ref, trial: int | None) -> Array:
        shape = concrete_shape(graph, ref, usual)
        is_open = [name and name not in openings.fixed for name in axis_names(ref, len(shape))]
        shape = tuple(trial if trial and opens else size for size, opens in zip(shape, is_open, strict=True))
        return np.broadcast_to(np.ones((), declared_dtype(ref)), shape)

    def trace(shapes: Mapping[Ref, Shape]) -> Simplified:
        traced = lower(graph, refs, feeds, mode, shapes, asks_from=None)
        return simplified(*traced, session.optimize, session.quantize, kept=unquantized)

    openings, trials = Openings(), list(_TRIAL_SIZES)
    openings.keep_fixed(dims, fixed)
    while True:
        kept = set(openings.fixed)  # A dimension whose number the graph needs gets its usual one.
        feeds = {ref: blank(ref, trials[0] if trials else None) for ref in given} | dict(fixed)
        try:
            step, assumptions = openings.traced(trace, feeds, Opening.ALL)
        except TflError:
            if not trials:
                raise
            trials = trials if openings.fixed != kept else trials[1:]
        else:
            if openings.fixed == kept:
                break
    lowered = step.lowered
    for ref in given:
        if ref.name in lowered.fixed:
            message = f"the value of {ref.name} decides a shape, so it cannot be left open"
            raise error_at(ref.node, message, f"fix it with --feed {ref.name}=VALUE", "feed")
    session.initialize(
        lower(graph, refs, feeds, mode, asks_from=None)[0], [slot.name for slot in step.signature.read], feeds
    )
    words = {
        name: encoded(to_host(session.state.variables[name]), how) for name, how in step.signature.encodings.items()
    }
    if spoiled := [name for name, stored in words.items() if stored is None]:
        return lone_step(session, fetches, fixed, further_inputs, dims, training, spoiled)
    values = {slot.name: session.state.variables[slot.name] for slot in step.signature.read}
    values |= {name: stored for name, stored in words.items() if stored is not None}
    everything = step.signature.arguments(
        session.state.step, session.seed, WHOLE, by_name(feeds), list(values.values())
    )
    first_variable = len(everything) - len(step.read)
    inputs = {ref.name: first_variable - len(feeds) + i for i, ref in enumerate(given)}
    written = {variable: len(lowered.fetched) + i for i, variable in enumerate(lowered.written)}
    return LoneStep(
        step.program,
        inputs,
        {
            name: place
            for fetch, layout in zip(fetches, lowered.layout, strict=True)
            for name, place in _named(fetch, layout)
        },
        {i: to_host(value) for i, value in enumerate(everything) if i not in inputs.values()},
        {first_variable + i: written[variable] for i, variable in enumerate(step.read) if variable in written},
        step.signature.failures,
        assumptions or Assumptions({}),
    )


def _named(name: str, layout: Any) -> list[tuple[str, int]]:
    if isinstance(layout, list):
        return [pair for i, item in enumerate(layout) for pair in _named(f"{name}:{i}", item)]
    return [] if layout is None else [(name, layout)]
