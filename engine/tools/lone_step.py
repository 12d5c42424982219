"""One step as a Program with all that it needs, for tools that take it out of its session."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Ref, error_at
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program
from tfl.engine.program.open_sizes import TYPICAL, Assumptions, assuming, dimension
from tfl.engine.program.sizes import value_of
from tfl.engine.runtime.device import to_host
from tfl.engine.runtime.feeds import bind_dimensions, declared_dtype
from tfl.engine.runtime.lowering.dynamic_shapes import Opening, Openings, axis_names
from tfl.engine.runtime.lowering.signature import WHOLE, Failure
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.engine.runtime.session import Session, by_name
from tfl.engine.runtime.simplified_step import Simplified, simplified
from tfl.engine.runtime.state.encoded_weights import words_of
from tfl.engine.runtime.state.narrow_weights import narrow_formats
from tfl.engine.tools.synthetic_inputs import concrete_shape, dimension_sizes
from tfl.graphio.diagnostics import TflError, announce, listed

STEP_NUMBER = 0  # Its position among the program's inputs.
# The sizes that an open dimension is traced at, until one suits the graph. Where the graph asks whether a size is
# above some number, the step holds for the side that this one is on, and `LoneStep.retraced` gives the other.
_TRIAL_SIZES = (TYPICAL, 8, 2)


class LoneStep(NamedTuple):
    """Numbers are positions among the program's inputs or outputs. The last output is the status."""

    program: Program
    inputs: dict[str, int]  # What the caller gives to each run.
    outputs: dict[str, int]
    values: dict[int, Array]  # All the other inputs.
    carried: dict[int, int]  # Inputs that take an output's value after each run: the variables that are written.
    variables: dict[int, str]  # The names of the inputs that are variables.
    failures: Sequence[Failure]
    assumptions: Assumptions
    retraced: Callable[[Mapping[str, int]], LoneStep]  # For other sizes of its open dimensions. Raises `Misfit`.


class Misfit(Exception):
    """The graph takes no sizes for which these assumptions hold."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions


def lone_step(
    session: Session,
    fetches: Sequence[str],
    fixed: Mapping[Ref, Array],
    further_inputs: Sequence[Ref],
    dims: Mapping[str, int],
    training: bool,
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

    tracer, openings, trials = _Tracer(session, fetches, given, mode), Openings(), list(_TRIAL_SIZES)
    openings.keep_fixed(dims, fixed)
    chosen = set(openings.fixed)
    while True:
        kept = set(openings.fixed)  # A dimension whose number the graph needs gets its usual one.
        feeds = {ref: blank(ref, trials[0] if trials else None) for ref in given} | dict(fixed)
        try:
            step, assumptions = openings.traced(functools.partial(tracer.trace, feeds), feeds, Opening.ALL)
        except TflError:
            if not trials:
                raise
            trials = trials if openings.fixed != kept else trials[1:]
        else:
            if openings.fixed == kept:
                break
    axes = [
        f"{name if name.isidentifier() else f'axis {axis} of {ref.name}'} at {size}"
        for ref in given
        for axis, (name, size) in enumerate(zip(axis_names(ref, feeds[ref].ndim), feeds[ref].shape, strict=True))
        if name in openings.fixed - chosen
    ]
    if axes:
        announce(f"the graph needs the number, so this fixes {listed(dict.fromkeys(axes))}", "choose it with --dim")
    return tracer.packed(step, assumptions or Assumptions({}), feeds, None)


class _Tracer(NamedTuple):
    session: Session
    fetches: Sequence[str]
    given: Sequence[Ref]
    mode: Mode
    unquantized: Sequence[str] = ()

    @property
    def refs(self) -> list[Ref]:
        return [self.session.graph.require(name, "--fetch") for name in self.fetches]

    def trace(self, feeds: Mapping[Ref, Array], shapes: Mapping[Ref, Shape]) -> Simplified:
        lowered = lower(self.session.graph, self.refs, feeds, self.mode, shapes, asks_from=None)
        session, narrow = self.session, narrow_formats(self.session.state.variables)
        return simplified(*lowered, session.optimize, session.quantize, kept=self.unquantized, narrow=narrow)

    def retraced(self, feeds: Mapping[Ref, Array], formulas: Mapping[Ref, Shape], sizes: Mapping[str, int]) -> LoneStep:
        """A dimension that is 0, or whose number is needed at these sizes, is fixed."""

        def shapes(values: Mapping[str, int]) -> dict[Ref, Shape]:
            own = {ref: tuple(value_of(size, values) for size in shape) for ref, shape in formulas.items()}
            return {ref: own.get(ref, value.shape) for ref, value in feeds.items()}

        numbers, fixed = shapes(sizes), {name for name, size in sizes.items() if not size}
        if any(size < 0 for shape in numbers.values() for size in shape):
            raise Misfit(Assumptions(sizes, fixed=set(sizes)))
        blanks = {ref: np.broadcast_to(np.ones((), feeds[ref].dtype), numbers[ref]) for ref in formulas}
        feeds = {**feeds, **blanks}
        while True:
            assumptions = Assumptions(sizes, fixed=set(fixed))
            try:
                with assuming(assumptions):
                    step = self.trace(feeds, shapes({n: sizes[n] if n in fixed else dimension(n) for n in sizes}))
            except Exception:  # Something needed a number, or the graph refuses these sizes. Numbers tell which.
                try:
                    step = self.trace(feeds, numbers)
                except TflError:
                    raise Misfit(assumptions) from None
                if assumptions.fixed == fixed:
                    return self.packed(step, Assumptions(sizes, fixed=set(sizes)), feeds, formulas)
            if assumptions.fixed == fixed:
                return self.packed(step, assumptions, feeds, formulas)
            fixed = assumptions.fixed

    def packed(
        self,
        step: Simplified,
        assumptions: Assumptions,
        feeds: Mapping[Ref, Array],
        formulas: Mapping[Ref, Shape] | None,
    ) -> LoneStep:
        """`formulas` are the inputs' shapes in the first step that was traced."""
        session, lowered, names = self.session, step.lowered, [slot.name for slot in step.signature.read]
        for ref in self.given:
            if ref.name in lowered.fixed:
                message = f"the value of {ref.name} decides a shape, so it cannot be left open"
                raise error_at(ref.node, message, f"fix it with --feed {ref.name}=VALUE", "feed")
        session.initialize(lower(session.graph, self.refs, feeds, self.mode, asks_from=None)[0], names, feeds)
        state = session.state
        words = {name: words_of(state.variables[name], how) for name, how in step.signature.encodings.items()}
        if spoiled := [name for name, stored in words.items() if stored is None]:
            other = self._replace(unquantized=[*self.unquantized, *spoiled])
            with assuming(assumptions):
                step = other.trace(feeds, {ref: lowered.feeds.get(ref, value).shape for ref, value in feeds.items()})
            return other.packed(step, assumptions, feeds, formulas)
        values = {name: state.variables[name] for name in names}
        values |= {name: stored for name, stored in words.items() if stored is not None}
        everything = step.signature.arguments(state.step, session.seed, WHOLE, by_name(feeds), list(values.values()))
        first_variable = len(everything) - len(step.read)
        inputs = {ref.name: first_variable - len(feeds) + i for i, ref in enumerate(self.given)}
        written = {variable: len(lowered.fetched) + i for i, variable in enumerate(lowered.written)}
        formulas = formulas or {ref: step.program.inputs[inputs[ref.name]].shape for ref in self.given}
        return LoneStep(
            step.program,
            inputs,
            {
                name: place
                for fetch, layout in zip(self.fetches, lowered.layout, strict=True)
                for name, place in _named(fetch, layout)
            },
            {i: to_host(value) for i, value in enumerate(everything) if i not in inputs.values()},
            {first_variable + i: written[variable] for i, variable in enumerate(step.read) if variable in written},
            dict(enumerate(names, first_variable)),
            step.signature.failures,
            assumptions,
            functools.partial(self.retraced, feeds, formulas),
        )


def _named(name: str, layout: Any) -> list[tuple[str, int]]:
    if isinstance(layout, list):
        return [pair for i, item in enumerate(layout) for pair in _named(f"{name}:{i}", item)]
    return [] if layout is None else [(name, layout)]
