"""Measures a trained model on data that it was not trained on."""

from __future__ import annotations

from pathlib import Path

from tfl.engine.graph.objective import require_train_section
from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.evaluation import measures
from tfl.engine.model.model import Model
from tfl.engine.model.run_record import Record, compare_training
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.training.job import batch_size_for, check_data
from tfl.engine.training.job_sources import located_sources, open_dataset
from tfl.engine.training.overrides import Overrides
from tfl.engine.training.splits import Split
from tfl.graphio.data.sources import Reader
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source

_HELP = "name a table or a folder as SOURCE, pass --data NAME=SOURCE, or add validation under train"


def held_out_data(model: Model, overrides: Overrides, whole: Source | None, training: bool) -> tuple[Dataset, int]:
    """With its batch size. It is `--data`, or one source for all placeholders, or else the validation data."""
    graph = model.graph
    section, measured = require_train_section(graph), list(measures(graph).values())
    document, given = graph.document, {**overrides.validation, **overrides.data}
    if whole:
        names = [name for name in model.recipe.names if name not in given]
        given |= model.recipe.moved(names, whole, Reader(Path()))
    is_split = not given and not section.validation
    if document.moved_from and not given:
        overrides = overrides.as_in_run(model.record, document.data_folder, "validation")
        if is_split := is_split and not overrides.validation:
            overrides = overrides.as_in_run(model.record, document.data_folder, "data")
        given = {**overrides.validation, **overrides.data}
    if is_split and (section.data or given or document.inputs) and not section.held_out_share:
        raise TflError("there is no validation data to evaluate on", section.location, _HELP, "missing-feed")
    key = "validation" if section.validation else "data"
    split = Split(section.held_out_share * is_split, section.shuffle)
    sources = located_sources(graph, getattr(section, key), given, overrides, document.inputs)
    # The data that training read teaches the same again. Other data must teach nothing.
    data = open_dataset(graph, sources, measured, "data" if given else key, split, learns=bool(split.share))
    if split.share:
        _require_unseen(model.record, data, split)
        data = split.of(data)[1]
    batch_size = batch_size_for(graph, data, overrides.batch_size)
    check_data(graph, data, measured, batch_size, Mode(training))
    return data, batch_size


def _require_unseen(record: Record, data: Dataset, split: Split) -> None:
    """The share must be the one that the run held out. One source that is unchanged shows that no row has moved."""
    before, now = record.get("data", {}), data.fingerprints()
    split = split.over([column.source for column in data.columns.values()])
    compare_training(record, {"data": now})
    is_in_order = any(before.get(name, fingerprint) == fingerprint for name, fingerprint in now.items())
    if "fold" in record:
        cause = "it is one of several folds"
    elif is_in_order and record.get("held_out", 1) < split.share:
        cause = "it had other validation data"
    elif not is_in_order and split.shuffled and not split.in_time:
        cause = "the examples have changed since then"
    else:
        return
    raise TflError(f"the run may have been trained on this share, since {cause}", help=_HELP, code="missing-feed")
