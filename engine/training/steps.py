"""One training step, and one pass of evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tfl.engine.graph.nodes import Ref, error_at
from tfl.engine.graph.objective import Objective, is_pooled, require_train_section
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.signature import WHOLE, Share
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.training.data import Dataset, Position, made_ahead
from tfl.engine.training.dataset_statistics import Pools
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


class Evaluation(NamedTuple):
    examples: int
    figures: dict[str, float]
    tables: dict[str, Array]  # The metrics that are more than one number.


@contextlib.contextmanager
def _opened(session: Session, sizes_vary: bool) -> Iterator[None]:
    """Leaves sizes open, so that a last, shorter batch is not compiled for itself."""
    before, session.opening = session.opening, Opening.ALL if sizes_vary else session.opening
    try:
        yield
    finally:
        session.opening = before


def evaluate(
    session: Session, data: Dataset, batch_size: int, mode: Mode, stop: Callable[[], object] = bool
) -> Evaluation:
    """The loss and metrics over a data set. No variable changes. It ends early once `stop()` is true."""
    section, named, averages = require_train_section(session.graph), measures(session.graph), Averages()
    losses = [phase.loss.name for phase in section.phases]
    whole = {name: ref for name, ref in named.items() if name not in losses and is_pooled(ref)}
    averaged, pools = {name: ref for name, ref in named.items() if name not in whole}, Pools(list(whole.values()))
    if whole:  # Ranks can only average their results, so each goes through all the examples.
        mode = mode._replace(replicas=None, split_dimensions=())
    for batch in made_ahead(data.epoch(batch_size, Position(), None, mode.replicas or ALONE)):
        with _opened(session, data.is_ragged or len(data) % batch_size not in (0, len(data))):
            results = session.evaluate([*averaged.values(), *pools.refs], batch.feeds, mode, batch.share, commit=False)
        values = dict(zip(averaged, map(float, results), strict=False))
        metrics = {name: values[name] for name, _ in section.metrics if name in values}
        averages.add(_with_total({name: values[name] for name in losses}, metrics), len(batch.rows))
        pools.add(results[len(averaged) :])
        if stop():
            return Evaluation(averages.examples, averages.means, {})
    found = dict(zip(whole, pools.finish(session), strict=True)) if whole else {}
    figures = averages.means | {name: float(value) for name, value in found.items() if not value.ndim}
    return Evaluation(averages.examples, figures, {name: value for name, value in found.items() if value.ndim})
