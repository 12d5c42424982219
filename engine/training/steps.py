"""One training step."""

from __future__ import annotations

from collections.abc import Mapping

from tfl.engine.graph.nodes import Ref
from tfl.engine.graph.objective import Objective
from tfl.engine.inference.evaluation import with_total
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.lowering.signature import WHOLE, Share
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session


def training_mode(objective: Objective) -> Mode:
    return Mode(training=True, frozen=objective.frozen)


class TrainingStep:
    def __init__(self, session: Session, objective: Objective, mode: Mode | None = None) -> None:
        self.session, self.objective = session, objective
        self.mode = (mode or training_mode(objective))._replace(keeps_old=len(objective.phases) > 1)
        self.fetches = [objective.fetches(index) for index in range(len(objective.phases))]
        self.learning_rate = 0.0  # The first phase's, in the last step.

    def __call__(self, feeds: Mapping[Ref, Array], share: Share = WHOLE) -> dict[str, float]:
        """Runs every phase, and gives the loss and metrics. If one fails, no variable changes."""
        session, objective = self.session, self.objective
        before = session.state.fork() if self.mode.keeps_old else session.state
        results = []
        try:
            for fetches in self.fetches:
                values = session.evaluate(fetches, feeds, self.mode, share, counts=fetches is self.fetches[-1])
                results.append(dict(zip(fetches, values, strict=True)))
        except BaseException:
            session.state = before
            raise
        rate = objective.phases[0].learning_rate
        self.learning_rate = float(results[0][rate]) if isinstance(rate, Ref) else rate
        losses = {
            phase.loss.name: float(result[phase.update])
            for phase, result in zip(objective.phases, results, strict=True)
        }
        return with_total(losses, {name: float(results[0][ref]) for name, ref in objective.metrics.items()})
