"""Starts what `tfl train` and `api.train` are asked for: a graph's training, a table's, or a fine-tuning."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfl.engine.model.model import ModelFiles
from tfl.engine.training.folds import Folding, cross_validate
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.engine.training.tuning_folder import refuse_resuming_from_folder
from tfl.graphio.data.sources import Reader, parse_source
from tfl.graphio.data.tensors.readers import format_suffix
from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import is_gguf
from tfl.graphio.importers.formats import is_model_file
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document

_FOLDED_INTO_WEIGHTS = ("lora_scale", "label_mean", "label_deviation")


class Misplaced(TflError):
    """An option was given that this kind of training does not take."""


@dataclass
class Request:
    """What the user asks for beyond a graph's own training."""

    examples: Source | None = None  # What a published model is to be fine-tuned on.
    target: str | None = None
    lora: int | None = None
    raw: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)  # The kinds of a table's columns.
    folding: Folding | None = None


def start_training(run: TrainingRun, reporting: Callable[[], Reporting], asked: Request) -> dict[str, Any]:
    """Gives the summary."""
    if asked.examples is not None:
        if asked.folding or asked.columns:
            message = "--folds and --column are for a graph or a table, and not for fine-tuning"
            choice = f"; choose its columns with '{{file: {asked.examples}, columns: [NAME]}}'" * bool(asked.columns)
            raise Misplaced(message + choice, code="argument")
        return _fine_tune(run, reporting(), asked.examples, asked.target, asked.lora, asked.raw)
    refuse_resuming_from_folder(run)
    place = _table_named(run.files, asked.target)
    if place is None and asked.target and not _may_be_model(run.files.given_path):
        help = "save it as .xlsx, .csv, .parquet or .jsonl"
        raise TflError(f"{run.files.given_path} is no table that tfl reads", help=help, code="format")
    if asked.lora or asked.raw or (place is None and asked.target):
        raise Misplaced(
            "--target, --lora and --no-template need DATA, the examples to fine-tune a published model on",
            code="argument",
        )
    if place is None and asked.columns:
        raise Misplaced("--column is for a table, and a graph says itself what its columns are", code="argument")
    about: dict[str, Any] = {}
    if place is not None:
        run, about = _of_table(run, place, asked)
    if asked.folding:
        return cross_validate(run, asked.folding, reporting) | {key: x for key, x in about.items() if key != "baseline"}
    return run.run(reporting()) | about


def _table_named(files: ModelFiles, target: str | None) -> Source | None:
    """The table that stands in the model's place, if one does."""
    if files.published or os.path.isdir(path := files.given_path):
        return None
    if path == "-" and not target:  # As for every other command, standard input holds a graph.
        return None
    place = parse_source(path, "TABLE")
    is_table = path.startswith("{") or Reader(Path()).is_table(place)
    return place if is_table or (target and format_suffix(place.file) in (".txt", ".dat", ".data")) else None


def _may_be_model(path: str) -> bool:
    return (
        os.path.isdir(path) or is_model_file(path) or is_gguf(path) or format_suffix(path) in (".yaml", ".yml", ".json")
    )


def _of_table(run: TrainingRun, place: Source, asked: Request) -> tuple[TrainingRun, dict[str, Any]]:
    from tfl.engine.training.tables.training import plan_table, table_name

    run = replace(run.again(), out=run.out or run.usual_folder(table_name(place) + "-folds" * bool(asked.folding)))
    assert run.out
    grouped = {asked.folding.group: "ignore"} if asked.folding and asked.folding.group else {}
    plan = plan_table(run, place, asked.target, {**grouped, **asked.columns}, run.out)
    width = max(len(column.name) for column in plan.columns)
    for column in plan.columns:
        run.note(f"{column.name:{width}}  {column.kind.replace('ignore', 'left out'):8}  {column.reason}".rstrip())
    return replace(run, files=plan.files), plan.summary()


def _fine_tune(
    run: TrainingRun, reporting: Reporting, examples: Source, target: str | None, lora: int | None, raw: bool
) -> dict[str, Any]:
    from tfl.engine.training.language_tuning import tune_language_model
    from tfl.engine.training.tuning import tune_classifier

    files = run.files
    if files.published is None:
        help = "name a Hugging Face folder or hf:ORG/NAME; a graph file takes its data with --data NAME=SOURCE"
        raise TflError(f"{files.given_path} is no published model to fine-tune", help=help, code="argument")
    if fixed := [name for name in _FOLDED_INTO_WEIGHTS if name in files.options.replacements]:
        raise TflError(f"fine-tuning chooses {fixed[0]} itself, so it cannot be set", code="argument")
    if run.quantize and not lora:
        message = "--quantize is for weights that are not trained, and all of them would be"
        raise TflError(message, help="add --lora 8", code="argument")
    if (document := _language_model(files)) is None:
        if raw:
            raise TflError(f"--no-template is for language models, and {files.given_path} is none", code="argument")
        return tune_classifier(run, examples, target, lora, reporting)
    if target:
        help = f"choose its columns with '{{file: {examples}, columns: [PROMPT, {target}]}}'"
        raise TflError("a language model learns to write, and takes no --target", help=help, code="argument")
    return tune_language_model(run, document, replace(examples, raw=raw or examples.raw), lora, reporting)


def _language_model(files: ModelFiles) -> Document | None:
    from tfl.graphio.importers.published.families import generates_text

    try:
        document = files.as_written()
    except TflError as error:  # An encoder's own head need not be one that tfl computes, since it gets a new one.
        if error.first.code != "unsupported":
            raise
        return None
    return document if generates_text(document) else None
