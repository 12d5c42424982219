"""`optimize --verify`: the graph as it was written against the file that is about to be."""

from __future__ import annotations

from collections.abc import Mapping

from tfl.engine.graph.objective import build_objective
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.session import Session
from tfl.engine.runtime.step_program import Mode
from tfl.engine.tools.comparison import Difference, Tolerance, describe_difference, first_difference
from tfl.engine.tools.made_up_inputs import dimension_sizes, generate_inputs

_STEPS = 2  # The second shows what the first wrote.
_TOLERANCE = Tolerance(of_largest=True)


def verify(
    before: Session, after: Session, feeds: Mapping[str, Array], dims: Mapping[str, int], frozen: bool
) -> Difference | None:
    graph = before.graph
    objectives = (
        [build_objective(s.graph, check_loss=False) for s in (before, after)] if after.graph.document.train else []
    )
    fetches = [graph.require(name, "outputs") for name in graph.outputs] + (
        objectives[0].all_fetches if objectives else []
    )
    sizes = tuple(dimension_sizes(graph, dims).items())
    made = generate_inputs(
        graph, fetches[: len(graph.outputs)], before.conformed(feeds), dims, Mode(sizes=sizes), before.seed
    )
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
