"""The loss and metrics of a data set, which do not depend on the batch size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.graph.objective import is_pooled, require_train_section
from tfl.engine.inference.batch_roles import BatchRoles, Role
from tfl.engine.inference.batches import map_batches
from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.pools import Pools
from tfl.engine.program.dims import ceil_div, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session

_AVERAGED = (Role.FIXED, Role.WEIGHT, Role.MEAN)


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


class Evaluation(NamedTuple):
    examples: int
    figures: dict[str, float]
    tables: dict[str, Array]  # The metrics that are more than one number.


def measures(graph: Graph) -> dict[str, Ref]:
    """The losses and metrics by name."""
    section = require_train_section(graph)
    return {
        name: graph.require(name, "train", at)
        for name, at in (*(phase.loss for phase in section.phases), *section.metrics)
    }


def with_total(losses: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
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


def not_means(graph: Graph, data: Dataset, roles: BatchRoles | None = None) -> dict[str, Ref]:
    """The losses and metrics whose values in the batches cannot be averaged."""
    named, losses = measures(graph), {phase.loss.name for phase in require_train_section(graph).phases}
    roles = roles or BatchRoles(graph, list(named.values()), data.sample)

    def is_whole(name: str, ref: Ref) -> bool:
        if roles.of(ref) in _AVERAGED or not (data.columns or is_pooled(ref)):
            return is_pooled(ref) and name not in losses
        pools = Pools([ref], roles)
        if name in losses:
            return not _is_defined_by_batch(pools, data)
        pools.require_joinable()
        return True

    return {name: ref for name, ref in named.items() if is_whole(name, ref)}


def _is_defined_by_batch(loss: Pools, data: Dataset) -> bool:
    """Whether it compares each example with each other one, as a contrastive loss does, or depends on the padding."""
    roles = loss.roles
    if any(node.op.name == "gradients" for node in loss.late):
        return True
    if roles.fixed_size:
        return bool(loss.concatenated)
    is_padded = data.is_ragged and any(node.op.name == "shape" for node in loss.late)
    return is_padded or any(len(roles.axes(Ref(node))) > 1 for node in loss.late) or not loss.fits(len(data))


def evaluate(
    session: Session, data: Dataset, batch_size: int, training: bool = False, stop: Callable[[], object] = bool
) -> Evaluation:
    """No variable changes. It ends early, and gives no figures, once `stop()` is true."""
    graph, section, averages = session.graph, require_train_section(session.graph), Averages()
    roles = BatchRoles(graph, list(measures(graph).values()), data.sample)
    whole = not_means(graph, data, roles)
    averaged = {name: ref for name, ref in measures(graph).items() if name not in whole}
    pools = Pools(list(whole.values()), roles)
    replicas = ALONE if whole else session.devices.replicas  # Ranks can only average their results.
    mode = shared_out(Mode(training), data.columns, replicas)
    if training or any(roles.of(ref) not in _AVERAGED for ref in averaged.values()):
        data = replace(data, rows=data.rows[: data.usable(batch_size)])  # Filling a batch up would change its figure.
    batches = data.each_once(batch_size, replicas)
    # With open sizes a last, shorter batch is not compiled for itself.
    opening = Opening.ALL if data.is_ragged or len(data) % batch_size not in (0, len(data)) else None
    steps = max(session.expected_steps or 0, ceil_div(len(data), batch_size))
    for batch, results in map_batches(session, [*averaged.values(), *pools.refs], batches, mode, steps, opening):
        averages.add(dict(zip(averaged, map(float, results), strict=False)), batch.examples)
        pools.add(batch, results[len(averaged) :])
        if stop():
            return Evaluation(averages.examples, {}, {})
    found = dict(zip(whole, pools.finish(session), strict=True)) if whole else {}
    values = averages.means | {name: float(value) for name, value in found.items() if not value.ndim}
    losses = {phase.loss.name: values[phase.loss.name] for phase in section.phases}
    figures = with_total(losses, {name: values[name] for name, _ in section.metrics if name in values})
    return Evaluation(averages.examples, figures, {name: value for name, value in found.items() if value.ndim})
