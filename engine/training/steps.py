"""One training step, and one pass of evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tfl.engine.graph.nodes import Ref, error_at
from tfl.engine.graph.objective import Objective, require_train_section
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.session import Session
from tfl.engine.runtime.signature import WHOLE, Share
from tfl.engine.runtime.step_program import Mode
from tfl.engine.training.data import Dataset, Position
from tfl.engine.training.job import measures, training_mode


@dataclass
class Averages:
    """Means over examples."""

    examples: int = 0
    sums: dict[str, float] = field(default_factory=dict)

    def add(self, values: Mapping[str, float], examples: int) -> None:
        self.examples += examples
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0.0) + value * examples

    @property
    def means(self) -> dict[str, float]:
        return {name: total / self.examples for name, total in self.sums.items()}


def _with_total(losses: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
    """`loss` is the sum over phases. Where there are several, each is a metric as well."""
    named = {**(losses if len(losses) > 1 else {}), **metrics}
    return {"loss": sum(losses.values()), **{name: value for name, value in named.items() if name != "loss"}}


def shared_out(mode: Mode, fed: Iterable[Ref], replicas: World) -> Mode:
    """`mode`, for a step in which each of `replicas` takes a share of the batch."""
    if replicas.size == 1:
        return mode
    shapes = {ref: shape for ref in fed if (shape := declared_shape(ref))}
    for ref in (ref for ref, shape in shapes.items() if not is_symbolic(shape[0])):
        message = f"{ref.name} takes exactly {shapes[ref][0]} examples, so workers cannot share its batch"
        raise error_at(ref.node, message, "name its first dimension, as in [batch, ...]", "workers")
    names = tuple({str(shape[0]): None for shape in shapes.values()})
    return mode._replace(replicas=replicas, split_dimensions=names or ("?",))


class TrainingStep:
    def __init__(self, session: Session, objective: Objective, mode: Mode | None = None) -> None:
        self.session, self.objective, self.mode = session, objective, mode or training_mode(objective)
        self.fetches = [objective.fetches(index) for index in range(len(objective.phases))]
        self.learning_rate = 0.0  # The first phase's, in the last step.

    def __call__(self, feeds: Mapping[Ref, Array], share: Share = WHOLE) -> dict[str, float]:
        """Runs every phase, and gives the loss and metrics. If one fails, no variable changes."""
        session, objective = self.session, self.objective
        before = dict(session.variables) if len(self.fetches) > 1 else session.variables
        try:
            results = [
                dict(zip(fetches, session.evaluate(fetches, feeds, self.mode, share), strict=True))
                for fetches in self.fetches
            ]
        except BaseException:
            session.variables = before
            raise
        session.step += 1
        rate = objective.phases[0].learning_rate
        self.learning_rate = float(results[0][rate]) if isinstance(rate, Ref) else rate
        losses = {
            phase.loss.name: float(result[phase.update])
            for phase, result in zip(objective.phases, results, strict=True)
        }
        return _with_total(losses, {name: float(results[0][ref]) for name, ref in objective.metrics.items()})


def evaluate(
    session: Session, data: Dataset, batch_size: int, mode: Mode, stop: Callable[[], object] = bool
) -> Averages:
    """The loss and metrics over a data set. No variable changes. It ends early once `stop()` is true."""
    section, refs, averages = require_train_section(session.graph), measures(session.graph), Averages()
    for batch in data.epoch(batch_size, Position(), None, mode.replicas or ALONE):
        results = session.evaluate(list(refs.values()), batch.feeds, mode, batch.share, commit=False)
        values = dict(zip(refs, map(float, results), strict=True))
        losses = {phase.loss.name: values[phase.loss.name] for phase in section.phases}
        averages.add(_with_total(losses, {name: values[name] for name, _ in section.metrics}), len(batch.rows))
        if stop():
            break
    return averages
