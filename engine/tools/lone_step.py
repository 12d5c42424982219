"""One step as a Program with all that it needs, for tools that take it out of its session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Ref, error_at
from tfl.engine.program.checks import Checks
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program
from tfl.engine.runtime.device import to_host
from tfl.engine.runtime.feeds import declared_dtype
from tfl.engine.runtime.session import Session, by_name
from tfl.engine.runtime.signature import WHOLE
from tfl.engine.runtime.simplified_step import simplified
from tfl.engine.runtime.step_program import Mode, lower
from tfl.engine.tools.made_up_inputs import blank_inputs, concrete_shape, dimension_sizes

STEP_NUMBER = 0  # Its position among the program's inputs.


class LoneStep(NamedTuple):
    """Numbers are positions among the program's inputs or outputs. The last output is the status."""

    program: Program
    inputs: dict[str, int]  # What the caller gives to each run.
    outputs: dict[str, int]
    values: dict[int, Array]  # All the other inputs.
    carried: dict[int, int]  # Inputs that take an output's value after each run: the variables that are written.
    checks: Checks


def lone_step(
    session: Session,
    fetches: Sequence[str],
    fixed: Mapping[Ref, Array],
    further_inputs: Sequence[Ref],
    dims: Mapping[str, int],
    training: bool,
) -> LoneStep:
    """Its inputs are the placeholders that have no default and are not `fixed`, then the `further_inputs`."""
    graph, sizes = session.graph, dimension_sizes(session.graph, dims)
    refs = [graph.require(name, "--fetch") for name in fetches]
    further = {ref: np.ones(concrete_shape(graph, ref, sizes), declared_dtype(ref)) for ref in further_inputs}
    given = blank_inputs(graph, refs, {**fixed, **further}, dims) | further
    feeds = {**given, **fixed}
    lowered, program = lower(graph, refs, feeds, Mode(training, sizes=tuple(dims.items())))
    for ref in given:
        if ref.name in lowered.fixed:
            message = f"the value of {ref.name} decides a shape, so it cannot be left open"
            raise error_at(ref.node, message, f"fix it with --feed {ref.name}=VALUE", "feed")
    step = simplified(lowered, program, session.optimize)
    session.initialize(lowered, [slot.name for slot in step.signature.read], feeds)
    everything = step.signature.arguments(session.step, session.seed, WHOLE, by_name(feeds), session.variables)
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
        lowered.checks,
    )


def _named(name: str, layout: Any) -> list[tuple[str, int]]:
    if isinstance(layout, list):
        return [pair for i, item in enumerate(layout) for pair in _named(f"{name}:{i}", item)]
    return [] if layout is None else [(name, layout)]
