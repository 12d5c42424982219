"""Fine-tunes an encoder or image model: an ordinary run of its graph with a new head, which ends as a
published model."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import needed_by
from tfl.engine.model.adapting import LORA_VARIABLES
from tfl.engine.model.model import ModelFiles
from tfl.engine.model.training_folder import MODEL, TUNING_RUN
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.engine.training.tuning_data import TuningData, tuning_data
from tfl.engine.training.tuning_folder import Length, has_begun, tuned_folder
from tfl.graphio.data.tensors.settings import optional_settings, setting_in
from tfl.graphio.data.text.published import folder_tokenizer
from tfl.graphio.diagnostics import TflError, counted, listed
from tfl.graphio.importers.published.families import (
    Data,
    architecture_of,
    document_in,
    graph_data,
    with_lora,
    with_parts,
)
from tfl.graphio.importers.published.folders import CONFIG
from tfl.graphio.importers.published.tuned import KEPT_FILES, Head, write_tuned
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document

_HEADS = {"text": "ForSequenceClassification", "picture": "ForImageClassification"}
# The peak learning rate for all the weights, and for LoRA's.
_RATES = {"text": (5e-5, 5e-4), "picture": (1e-4, 1e-3)}
_BATCH_SIZE, _LEAST_STEPS = 16, 100


class _TuningFiles(ModelFiles):
    """The published folder, with the graph for fine-tuning in place of its own."""

    def __init__(self, base: ModelFiles, data: Data, classes: list[str], fresh: list[str]) -> None:
        super().__init__(base.given_path, replace(base.options, restore_skip=[*base.options.restore_skip, *fresh]))
        self.data, self.classes = data, classes

    def as_written(self, trainable: bool = False) -> Document:
        assert self.published
        document = document_in(folder := self.published, self.data, self.roots)
        document.moved_from = Path()
        document.classes = {"labels": {"0": self.classes}} if self.classes else {}
        for source in (source for source in document.inputs.values() if source.has_model_tokenizer):
            # As the tuned model will read its texts, without the settings of sentence-transformers.
            found = folder_tokenizer(
                lambda name: folder / (name if name in KEPT_FILES else ".absent"), source.first_position
            )
            source.learnt["tokenizer"], source.learnt["adjustments"] = found
        return document


def tune_classifier(
    run: TrainingRun, place: Source, target: str | None, lora: int | None, reporting: Reporting
) -> dict[str, Any]:
    folder, out = Path(run.files.given_path), tuned_folder(run)
    kind, architecture, plain = _classifier(folder)
    found = _in_the_order_of(folder, tuning_data(place, target, kind))
    what = f"{len(found.classes)} classes, {listed(found.classes, most=6)}," if found.classes else "a number"
    if not has_begun(run, out, lora):
        run.note(f"learning {what} from {counted(len(found.values), 'example')}")
    reading = {"columns": found.examples.names, "target": target, "max_length": place.max_length}
    spread = float(found.values.mean()), float(found.values.std())
    head = Head(architecture, found.classes, *spread, reading if kind == "text" else {})
    sections = Length.of(len(found.values), _BATCH_SIZE, _LEAST_STEPS, run.overrides).sections(_RATES[kind][bool(lora)])
    sections["nodes"] |= {} if found.classes else {"label_mean": head.mean, "label_deviation": head.deviation}
    data = with_parts(plain, "tuning.yaml", ["classes" if found.classes else "number"], sections)
    data = with_lora(data, lora) if lora else data
    keeps_labels = architecture == architecture_of(folder) and _has_labels(folder, head)
    own, fresh = _head_variables(_TuningFiles(run.files, data, found.classes, []), keeps_labels)
    if lora:
        data["train"]["variables"] = [*LORA_VARIABLES, *own]
    sources = {next(iter(data["inputs"])): found.examples, "labels": found.labels}
    summary = replace(
        run,
        files=_TuningFiles(run.files, data, found.classes, fresh),
        overrides=replace(run.overrides, data=sources | dict(run.overrides.data)),
        out=out / TUNING_RUN,
    ).run(reporting)
    if not run.world.rank:
        write_tuned(folder, out / TUNING_RUN / MODEL, head, out)
    return summary | {"model": str(out)}


def _classifier(folder: Path) -> tuple[str, str, Data]:
    """What the model takes, the name of its class with a head for classifying, and that one's graph."""
    config = optional_settings(folder / CONFIG)
    names = config.get("architectures")
    named = isinstance(names, list) and names and re.fullmatch(r"(\w+?)(For[A-Z]\w+|(LMHead)?Model)", str(names[0]))
    stem = named[1] if named else str(config["model_type"]).title().replace("-", "")
    for kind, suffix in _HEADS.items():
        try:
            data = graph_data(folder, stem + suffix)
        except TflError as error:
            if error.first.code != "unsupported":
                raise
            continue
        if {"hidden", "label_count", "logits"} <= data["nodes"].keys():
            return kind, stem + suffix, data
    message = f"fine-tuning takes language models, text encoders and image models, and this is a {config['model_type']}"
    raise TflError(message, help="write its graph with tfl convert, and give that a train section", code="unsupported")


def _labels_of(folder: Path) -> list[str]:
    names = setting_in(optional_settings(folder / CONFIG), ["id2label"], CONFIG)
    return [] if names is None else [str(name) for name in names.ravel().tolist()]


def _in_the_order_of(folder: Path, found: TuningData) -> TuningData:
    """Data that has just the model's own classes keeps their numbers, so that the model can keep its head."""
    return found._replace(classes=own) if sorted(own := _labels_of(folder)) == sorted(found.classes) else found


def _has_labels(folder: Path, head: Head) -> bool:
    return bool(head.classes) and head.classes == _labels_of(folder)


def _head_variables(files: _TuningFiles, keeps_labels: bool) -> tuple[list[str], list[str]]:
    """The head's variables, and all those that start afresh: LoRA's, and the head's that the model lacks."""
    graph, checkpoint = build_graph(files.as_written()), files.checkpoint
    assert checkpoint and graph.document.weights
    body = {node.name for node in needed_by([graph.require("hidden", "fine-tuning")])}
    lora = [name for name in graph.variables if name.endswith((".lora_a", ".lora_b"))]
    own = [name for name in graph.variables if name not in body and name not in lora]
    stored = graph.document.weights.stored_names(checkpoint.tensors, graph.variables)
    fresh = [name for name in own if name not in stored or (name.startswith("classifier") and not keeps_labels)]
    return own, [*fresh, *LORA_VARIABLES * bool(lora)]
