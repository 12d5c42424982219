"""A step on made-up inputs, for timing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfl.engine.graph.objective import build_objective
from tfl.engine.inference.dataset import share_of
from tfl.engine.inference.evaluation import shared_out
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.synthetic_inputs import dimension_sizes, generate_inputs
from tfl.engine.training.steps import TrainingStep, training_mode


def generated_step(
    session: Session, fetches: Sequence[str] | None, feeds: Mapping[str, Any], dims: Mapping[str, int], training: bool
) -> Callable[[], object]:
    """With made-up values for the placeholders that are not fed. Without `fetches` it is the training step."""
    graph, given, replicas = session.graph, session.conformed(feeds), session.devices.replicas
    if fetches is not None:
        refs = [graph.require(name, "--fetch") for name in fetches]
        mode = Mode(training, sizes=tuple(dimension_sizes(graph, dims).items()))
        return functools.partial(
            session.evaluate, refs, generate_inputs(graph, refs, given, dims, mode, session.seed), mode
        )
    mode = training_mode(objective := build_objective(graph, check_loss=False))
    batch = generate_inputs(graph, objective.all_fetches, given, dims, mode, session.seed)
    step = TrainingStep(session, objective, shared_out(mode, batch, replicas))
    if replicas.size == 1:
        return functools.partial(step, batch)
    rows, share = share_of(np.arange(next((len(x) for x in batch.values() if x.ndim), 1)), replicas)
    return functools.partial(step, {ref: x[rows] if x.ndim else x for ref, x in batch.items()}, share)
