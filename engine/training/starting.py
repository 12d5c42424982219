"""Starts what `tfl train` and `api.train` are asked for: a graph's own training, or a published model's fine-tuning."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tfl.engine.model.model import ModelFiles
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document

_FOLDED_INTO_WEIGHTS = ("lora_scale", "label_mean", "label_deviation")


class WithoutExamples(TflError):
    """Options of fine-tuning were given, and nothing to fine-tune on."""


def start_training(
    run: TrainingRun, reporting: Reporting, examples: Source | None, target: str | None, lora: int | None, raw: bool
) -> dict[str, Any]:
    """Gives the summary. `examples` are what a published model is to be fine-tuned on."""
    if examples is None:
        if target or lora or raw:
            message = "--target, --lora and --raw need DATA, the examples to fine-tune a published model on"
            raise WithoutExamples(message, code="argument")
        return run.run(reporting)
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
            raise TflError(f"--raw is for language models, and {files.given_path} is none", code="argument")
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
