"""Fine-tunes a published model: an ordinary run of its graph with a new head, which ends as a published model."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import needed_by
from tfl.engine.model.model import ModelFiles
from tfl.engine.model.training_folder import MODEL, TUNING_RUN, list_checkpoints
from tfl.engine.program.dims import ceil_div
from tfl.engine.training.overrides import Overrides
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.engine.training.tuning_data import TuningData, tuning_data
from tfl.graphio.data.tensors.settings import optional_settings, setting_in
from tfl.graphio.data.text.published import folder_tokenizer
from tfl.graphio.diagnostics import TflError, counted, listed
from tfl.graphio.files import read_bytes
from tfl.graphio.importers.published.families import Data, architecture_of, document_in, graph_data, with_parts
from tfl.graphio.importers.published.folders import CONFIG
from tfl.graphio.importers.published.tuned import KEPT_FILES, Head, write_tuned
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document
from tfl.graphio.writer import write_text, writing

_BASE = "base.json"  # In the run's folder: what a resumed run must share with it.
_HEADS = {"text": "ForSequenceClassification", "picture": "ForImageClassification"}
# The peak learning rate for all the weights, and for LoRA's.
_RATES = {"text": (5e-5, 5e-4), "picture": (1e-4, 1e-3)}
_BATCH_SIZE = 16
_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 3, 20, 100  # Few examples get more passes.
_LORA_SCALE = 2
_FOLDED_INTO_WEIGHTS = ("lora_scale", "label_mean", "label_deviation")
_FEW_EXAMPLES, _LEAST_EXAMPLES = 500, 20  # Below these, a fifth and none are held out. Otherwise it is a tenth.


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


@dataclass
class Tuning:
    run: TrainingRun  # With the published model as its files.
    place: Source
    target: str | None = None
    lora: int | None = None

    def train(self, reporting: Reporting) -> dict[str, Any]:
        run, folder = self.run, self.run.files.published
        if folder is None:
            help = "name a Hugging Face folder or hf:ORG/NAME; a graph file takes its data with --data NAME=SOURCE"
            raise TflError(f"{run.files.given_path} is no published model to fine-tune", help=help, code="argument")
        if fixed := [name for name in _FOLDED_INTO_WEIGHTS if name in run.files.options.replacements]:
            raise TflError(f"fine-tuning chooses {fixed[0]} itself, so it cannot be set", code="argument")
        out = run.out or Path("runs", "tuned")
        _require_room(out, folder, run.resume)
        kind, architecture, plain = _classifier(folder)
        found = _in_the_order_of(folder, tuning_data(self.place, self.target, kind))
        what = f"{len(found.classes)} classes, {listed(found.classes, most=6)}," if found.classes else "a number"
        if not self._goes_on(out / TUNING_RUN, folder):
            run.note(f"learning {what} from {counted(len(found.values), 'example')}")
        reading = {"columns": found.examples.names, "target": self.target, "max_length": self.place.max_length}
        spread = float(found.values.mean()), float(found.values.std())
        head = Head(architecture, found.classes, *spread, _LORA_SCALE, reading if kind == "text" else {})
        data = self._graph_data(plain, kind, found, head)
        files = _TuningFiles(run.files, data, found.classes, [])
        own, fresh = _head_variables(
            files, keeps_labels=architecture == architecture_of(folder) and _has_labels(folder, head)
        )
        if self.lora:
            data["train"]["variables"] = ["*.lora_a", "*.lora_b", *own]
        sources = {next(iter(data["inputs"])): found.examples, "labels": found.labels}
        run = replace(
            run,
            files=_TuningFiles(run.files, data, found.classes, fresh),
            overrides=replace(run.overrides, data=sources | dict(run.overrides.data)),
            out=out / TUNING_RUN,
        )
        summary = run.run(reporting)
        if not run.world.rank:
            write_tuned(folder, out / TUNING_RUN / MODEL, head, out)
        return summary | {"model": str(out)}

    def _goes_on(self, path: Path, base: Path) -> bool:
        """Whether the run has begun. The tuned model takes the base's settings, so they must still be the same."""
        files = [read_bytes(base / name) for name in KEPT_FILES if (base / name).is_file()]
        own = {"settings": hashlib.sha256(b"".join(files)).hexdigest(), "lora": self.lora}
        if not list_checkpoints(path) and not (path / MODEL).exists():
            if not self.run.world.rank:
                with writing(path):
                    path.mkdir(parents=True, exist_ok=True)
                write_text(path / _BASE, json.dumps(own) + "\n", is_update=True)
            return False
        before = own | optional_settings(path / _BASE) if self.run.resume else own
        if before["settings"] != own["settings"]:
            message = f"the run in {path.parent} began from a model with other settings or another tokenizer"
            raise TflError(message, help="name that model, or choose another --out", code="used-folder")
        if (rank := before["lora"]) != self.lora:
            message = f"the run in {path.parent} has {f'--lora {rank}' if rank else 'no --lora'}"
            raise TflError(message, help="resume it the same way, or choose another --out", code="used-folder")
        return True

    def _graph_data(self, plain: Data, kind: str, found: TuningData, head: Head) -> Data:
        parts = ["classes" if found.classes else "number", *["lora"] * bool(self.lora)]
        data, count = with_parts(plain, "tuning.yaml", parts), len(found.values)
        share = 0 if count < _LEAST_EXAMPLES else 0.2 if count < _FEW_EXAMPLES else 0.1
        overrides = self.run.overrides
        epochs, steps = _length(round(count * (1 if overrides.validation else 1 - share)), overrides)
        data["train"] |= {"batch_size": _BATCH_SIZE, "epochs": epochs, "validation": share}
        data["nodes"] |= {"tuning_steps": max(steps, 1), "tuning_rate": _RATES[kind][bool(self.lora)]}
        data["nodes"] |= {"lora_rank": self.lora, "lora_scale": _LORA_SCALE} if self.lora else {}
        data["nodes"] |= {} if found.classes else {"label_mean": head.mean, "label_deviation": head.deviation}
        return data


def _require_room(out: Path, base: Path, resumes: bool) -> None:
    if out.exists() and out.samefile(base):
        raise TflError(f"{out} is the model that is being fine-tuned", help="choose another --out", code="used-folder")
    taken = [name for name in (*KEPT_FILES, MODEL, "metrics.jsonl", "modules.json") if (out / name).exists()]
    if taken and not (out / TUNING_RUN).is_dir():
        raise TflError(f"{out} already holds {taken[0]}", help="choose another --out", code="used-folder")
    if taken and not resumes:
        raise TflError(
            f"{out} already holds a run", help="go on with --resume, or choose another --out", code="used-folder"
        )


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
    message = f"fine-tuning takes text encoders and image models, and this is a {config['model_type']}"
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
    return own, [*fresh, *["*.lora_a", "*.lora_b"] * bool(lora)]


def _length(examples: int, overrides: Overrides) -> tuple[int, int]:
    """The epochs and the steps."""
    each = ceil_div(examples, overrides.batch_size or _BATCH_SIZE)
    epochs = overrides.epochs or min(_MOST_EPOCHS, max(_EPOCHS, ceil_div(_LEAST_STEPS, each)))
    return epochs, epochs * each if overrides.steps is None else overrides.steps
