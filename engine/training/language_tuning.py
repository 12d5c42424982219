"""Fine-tunes and measures a language model, by its own graph with a loss on each next token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfl.engine.model.adapting import LORA_VARIABLES
from tfl.engine.model.model import Built, Model, ModelFiles
from tfl.engine.model.training_folder import MODEL, TUNING_RUN
from tfl.engine.training.loop import Stopped
from tfl.engine.training.overrides import Overrides
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.engine.training.tuning_folder import Length, has_begun, tuned_folder
from tfl.graphio.data.next_tokens import read_next_tokens
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.text.tokens import NextTokens
from tfl.graphio.diagnostics import TflError, counted
from tfl.graphio.importers.published.adapters import Base
from tfl.graphio.importers.published.families import Data, changed, generates_text, with_lora, with_parts
from tfl.graphio.importers.published.tuned import write_adapter, write_language_model
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.document import Document

_INPUT = "input_ids"
_RATE, _LORA_RATE = 5e-5, 1e-3  # At their peak.
_TOKENS_A_STEP, _MOST_EXAMPLES_A_STEP = 512, 8  # Enough for products to run at full speed, in little memory.
_LEAST_STEPS = 40  # With more, a few examples are learnt by heart.
_MEASURED_AT_ONCE = 4


def _with_loss(document: Document, lora: int | None = None, sections: Data | None = None) -> Document:
    def change(data: Data) -> Data:
        data = with_parts(data, "tuning.yaml", ["next_tokens"], sections)
        del data["task"]  # It has no cache to generate with.
        return with_lora(data, lora) if lora else data

    other = changed(document, change)
    Reader(other.folder, other.roots).read_tokenizer(other.inputs[_INPUT])
    return other


def measurable(model: Model, build: Callable[[Document], Built]) -> Model:
    """A language model gets its loss and perplexity. Any other stays as it is."""
    if not generates_text(document := model.graph.document) or document.train:
        return model
    graph, traces, _ = build(_with_loss(document, sections={"train": {"batch_size": _MEASURED_AT_ONCE}}))
    return replace(model, graph=graph, traces=traces)


class _TuningFiles(ModelFiles):
    """The base model's files, with the graph for fine-tuning in place of its own."""

    def __init__(self, base: ModelFiles, document: Document, starts_lora: bool) -> None:
        vars(self).update(vars(base))
        self.options = replace(base.options, restore_skip=[*base.options.restore_skip, *LORA_VARIABLES * starts_lora])
        self.tuning = document

    def as_written(self, trainable: bool = False) -> Document:
        return changed(self.tuning, lambda data: data)


def tune_language_model(
    run: TrainingRun, document: Document, place: Source, lora: int | None, reporting: Reporting
) -> dict[str, Any]:
    """`document` is the base model's."""
    _require_tunable(run.files, lora)
    out, origin = tuned_folder(run), Path(run.files.given_path)
    source, overrides = _examples(_with_loss(document), place, run.overrides)
    examples = read_next_tokens(Reader(overrides.folder_of(place), None, overrides.opened), source)
    base = Base.of(origin, out / TUNING_RUN) if lora else None
    if not has_begun(run, out, lora, base and base.fingerprint):
        run.note(
            f"learning {counted(int(examples.target_counts.sum()), 'token')} from {counted(len(examples), 'example')}"
        )
    sections: Data = Length.of(len(examples), _batch_size(examples), _LEAST_STEPS, overrides).sections(
        _LORA_RATE if lora else _RATE
    )
    sections["train"] |= {"variables": list(LORA_VARIABLES)} if lora else {}
    tuning = _with_loss(document, lora, sections)
    tuning.moved_from = Path()
    files = _TuningFiles(run.files, tuning, starts_lora=bool(lora) and not run.files.adapter)

    def write(trained: Path) -> None:
        if not run.world.rank:
            settings = run.files.adapter.folder if run.files.adapter else origin
            write_adapter(origin, settings, trained, out) if lora else write_language_model(origin, trained, out)

    try:
        summary = replace(run, files=files, overrides=overrides, out=out / TUNING_RUN, base=base).run(reporting)
    except Stopped as stop:  # What it has learnt so far can be tried at once.
        write(stop.checkpoint)
        raise
    write(out / TUNING_RUN / MODEL)
    return summary | {"model": str(out)}


def _examples(document: Document, place: Source, overrides: Overrides) -> tuple[Source, Overrides]:
    if _INPUT in overrides.data:
        raise TflError(f"DATA and --data both give {_INPUT}", help="leave --data out", code="argument")
    return place.following(document.inputs[_INPUT]), replace(
        overrides, data={_INPUT: place, **overrides.data}, opened={}
    )


def _batch_size(examples: NextTokens) -> int:
    return min(max(round(_TOKENS_A_STEP / float(examples.lengths.mean())), 1), _MOST_EXAMPLES_A_STEP)


def _require_tunable(files: ModelFiles, lora: int | None) -> None:
    if (adapter := files.adapter) and (lora or 0) < adapter.rank:
        help = f"go on from it with --lora {adapter.rank} or more, or first merge it into its base with tfl convert"
        raise TflError(f"{adapter.folder} is an adapter of rank {adapter.rank}", help=help, code="argument")
    if lora and (files.options.restore or files.options.restore_skip):
        message = "an adapter names its base model, so that cannot have other weights"
        raise TflError(message, help="leave out --restore and --restore-skip", code="argument")
    if "lora_rank" in files.options.replacements:
        raise TflError("--lora chooses lora_rank, so it cannot be set", code="argument")
    if not lora and not Path(files.given_path).is_dir():
        raise TflError(f"{files.given_path} can be tuned only with LoRA", help="add --lora 8", code="argument")
