"""Measures a trained model on data that it was not trained on."""

from __future__ import annotations

from pathlib import Path

from tfl.engine.graph.objective import require_train_section
from tfl.engine.inference.evaluation import Evaluation, evaluate, measures
from tfl.engine.model.model import Model
from tfl.engine.model.run_record import compare_training
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.training.job import Overrides, batch_size_for, check_data
from tfl.engine.training.job_sources import located_sources, open_dataset
from tfl.engine.training.splits import Split
from tfl.graphio.data.sources import Reader
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source


def evaluate_model(
    model: Model, session: Session, overrides: Overrides, whole: Source | None = None, training: bool = False
) -> Evaluation:
    """On `--data`, or on one source for all the placeholders, if that is given. Otherwise as training validates."""
    graph = model.graph
    section, measured = require_train_section(graph), list(measures(graph).values())
    given, key = {**overrides.validation, **overrides.data}, "validation" if section.validation else "data"
    if whole:
        given = {name: model.recipe.moved(name, whole, Reader(Path())) for name in section.data} | given
    if section.data and not (given or section.validation or section.held_out_share):
        help = "add validation under train, or pass --data NAME=SOURCE"
        raise TflError("there is no validation data to evaluate on", section.location, help, "missing-feed")
    split = Split(0 if given or section.validation else section.held_out_share, section.shuffle)
    sources = located_sources(graph, getattr(section, key), given, overrides.data_folder, graph.document.inputs)
    # The data that training read teaches the same again. Other data must teach nothing.
    data = open_dataset(graph, sources, measured, "data" if given else key, split, learns=bool(split.share))
    if split.share:
        compare_training(model.record, {"data": data.fingerprints()})  # Other examples would be held out.
        data = split.of(data)[1]
    batch_size = batch_size_for(graph, data, overrides.batch_size)
    check_data(graph, data, measured, batch_size, Mode(training))
    return evaluate(session, data, batch_size, training)
