"""`optimize --verify`: the graph as it was written against the file that is about to be."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, in_order, needed_by, unfed
from tfl.engine.graph.objective import build_objective
from tfl.engine.graph.tracer import dependencies
from tfl.engine.program.dims import dimension_name, format_shape, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.comparison import (
    Difference,
    Tolerance,
    describe_difference,
    first_difference,
    named_results,
    telling_inputs,
)
from tfl.engine.tools.synthetic_inputs import dimension_sizes, generate_inputs, open_sizes
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import TflError, listed

_STEPS = 2  # The second shows what the first wrote.
_MOST_VARIED = 6  # Open sizes that are tried one by one. Each try compiles both graphs.
_TOLERANCE = Tolerance(of_largest=True)


def verify(
    before: Session, after: Session, feeds: Mapping[str, Array], dims: Mapping[str, int], frozen: bool
) -> Difference | None:
    """Compares whole steps at the usual sizes, and then the outputs on inputs where a wrong rewrite may show."""
    if found := _compare_steps(before.fork(), after.fork(), feeds, dims, frozen):
        return found
    for sizes in _other_sizes(before.graph, dims):
        if found := _compare_outputs(before, after, feeds, sizes):
            return found
    for others in _other_defaults(before, feeds):
        if found := _compare_outputs(before, after, {**feeds, **others}, dimension_sizes(before.graph, dims)):
            return found
    return None


class OutputError(NamedTuple):
    """How far an output lies from the original's. Only one of floats has distances."""

    largest: float | None
    relative: float | None  # The root mean square of the differences, as a share of that of the values.
    differing: float  # The share of its elements.

    def __str__(self) -> str:
        if self.largest is None:
            return f"{self.differing:.1%} of its elements differ"
        return f"at most {self.largest:.3g}, and {self.relative:.3%} of its root mean square"


def measure_errors(
    before: Session, after: Session, feeds: Mapping[str, Array], dims: Mapping[str, int]
) -> dict[str, OutputError]:
    names, mode = before.graph.outputs, Mode(sizes=tuple(dimension_sizes(before.graph, dims).items()))
    inputs = {ref.name: value for ref, value in _inputs_for_outputs(before, feeds, dims, mode).items()}
    expected, found = (named_results(session, names, inputs, mode) for session in (before, after))
    return {name: _error(x, found[name]) for name, x in expected.items() if isinstance(x, np.ndarray)}


def _error(expected: Array, found: Array) -> OutputError:
    if expected.shape != found.shape or not expected.size:
        return OutputError(None, None, float(expected.shape != found.shape))
    is_same = (expected == found) | ((expected != expected) & (found != found))
    if not is_float(expected.dtype):
        return OutputError(None, None, float(np.mean(~is_same)))
    with np.errstate(all="ignore"):
        values = expected.astype(np.float64)
        gaps = np.where(is_same, 0, np.abs(values - found.astype(np.float64)))
        relative = np.linalg.norm(gaps) / np.linalg.norm(values[np.isfinite(values)]) if gaps.any() else 0
    return OutputError(float(gaps.max()), float(relative), float(np.mean(~is_same)))


def _other_sizes(graph: Graph, dims: Mapping[str, int]) -> list[dict[str, int]]:
    """The open sizes all different, each of them 1 and 0 in turn, and each of them alone not 1. Those given stay."""
    usual = open_sizes(graph, dimension_sizes(graph, dims))
    free = [name for name in usual if name not in dims]
    ones = dict.fromkeys(free, 1)
    changes = [{name: usual[name] + i for i, name in enumerate(free)}, ones]
    for name in free[:_MOST_VARIED]:
        changes += [{name: 1}, {name: 0}, ones | {name: usual[name]}]
    distinct = {tuple((usual | change).values()): usual | change for change in changes}
    return [sizes for sizes in distinct.values() if sizes != usual]


def _other_defaults(session: Session, feeds: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Other values for the inputs that have a default. Each kind goes by itself, since the graph may refuse one."""
    graph, by_kind = session.graph, defaultdict[str, dict[str, Array]](dict)
    for node in needed_by([graph.require(name, "outputs") for name in graph.outputs]):
        if node.op.name == "placeholder" and node.args.get("default") is not None and node.name not in feeds:
            with contextlib.suppress(TflError):  # Its default needs a feed.
                (value,) = session.fork().evaluate([Ref(node)], {})
                if (kind := value.dtype.kind) != "T":
                    other = ~value if kind == "b" else value + 1 if kind in "iu" else value * 0.75 + 0.01
                    by_kind[kind][node.name] = np.asarray(other, value.dtype)
    return list(by_kind.values())


def _inputs_for_outputs(
    session: Session, feeds: Mapping[str, Array], sizes: Mapping[str, int], mode: Mode
) -> dict[Ref, Array]:
    """A placeholder with a `null` size gets one even if only its shape is used, since nothing else gives that size."""
    graph, fed = session.graph, session.conformed(feeds)
    outputs = [graph.require(name, "outputs") for name in graph.outputs]
    unsized = [
        Ref(node)
        for node in in_order(unfed(outputs, fed), lambda node: dependencies(node, fed))
        if node.op.name == "placeholder"
        and any(is_symbolic(size) and not dimension_name(size) for size in declared_shape(Ref(node)) or ())
    ]
    return telling_inputs(session, outputs + unsized, fed, sizes, mode)


def _compare_outputs(
    before: Session, after: Session, feeds: Mapping[str, Array], sizes: Mapping[str, int]
) -> Difference | None:
    graph, mode = before.graph, Mode(sizes=tuple(sizes.items()))
    outputs = [graph.require(name, "outputs") for name in graph.outputs]
    try:
        made = _inputs_for_outputs(before, feeds, sizes, mode)
        before.fork().evaluate(outputs, made, mode)
    except TflError:  # The graph as written does not take these sizes.
        return None
    inputs = {ref.name: value for ref, value in made.items()}
    try:
        found = first_difference([before.fork(), after.fork()], graph.outputs, inputs, mode, _TOLERANCE, True)
    except TflError as error:
        found = Difference(graph.outputs[0], outputs[0].node, f"the new graph fails: {error.first.message}")
    shapes = listed(f"{name} of {format_shape(value.shape)}" for name, value in inputs.items())
    return found and found._replace(description=f"{found.description}, with {shapes}")


def _compare_steps(
    before: Session, after: Session, feeds: Mapping[str, Array], dims: Mapping[str, int], frozen: bool
) -> Difference | None:
    graph = before.graph
    objectives = (
        [build_objective(s.graph, check_loss=False) for s in (before, after)] if after.graph.document.train else []
    )
    sizes = tuple(dimension_sizes(graph, dims).items())
    made = _inputs_for_outputs(before, feeds, dims, Mode(sizes=sizes))
    made = (
        generate_inputs(graph, objectives[0].all_fetches, made, dims, Mode(True, sizes=sizes), before.seed)
        if objectives
        else made
    )
    inputs = {ref.name: value for ref, value in made.items()}
    for training in [False] * _STEPS + [True] * (not frozen):
        if found := first_difference(
            [before, after], graph.outputs, inputs, Mode(training, sizes=sizes), _TOLERANCE, True
        ):
            return found
    for index, phase in [*enumerate(objectives[0].phases)] * _STEPS if objectives else ():
        losses = [
            session.evaluate(
                o.fetches(index),
                session.conformed({k: v for k, v in inputs.items() if session.graph.find(k)}),
                Mode(True, o.frozen, sizes=sizes),
            )[0]
            for session, o in zip((before, after), objectives, strict=True)
        ]
        if text := describe_difference(losses[0], losses[1], Tolerance(1e-3, 1e-5)):
            return Difference(phase.loss.name, phase.loss.node, f"in training, {text}")
    return None
