"""What every fine-tuning has: a folder that ends as a published model with the run inside, and a usual length."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tfl.engine.model.training_folder import MODEL, TUNING_RUN, list_checkpoints
from tfl.engine.program.dims import ceil_div
from tfl.engine.training.overrides import Overrides
from tfl.engine.training.training_run import TrainingRun
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import read_bytes
from tfl.graphio.importers.published.folders import ADAPTER_CONFIG, ADAPTER_ORIGIN, ADAPTER_WEIGHTS
from tfl.graphio.importers.published.tuned import KEPT_FILES
from tfl.graphio.writer import write_text, writing

_BASE = "base.json"  # In the run's folder: what a resumed run must share with it.
_EPOCHS, _MOST_EPOCHS = 3, 20
_FEW_EXAMPLES, _LEAST_EXAMPLES = 500, 20  # Below these, a fifth and none are held out. Otherwise it is a tenth.


class Length(NamedTuple):
    batch_size: int
    epochs: int
    steps: int
    held_out: float

    @staticmethod
    def of(examples: int, batch_size: int, least_steps: int, overrides: Overrides) -> Length:
        """Few examples get more passes, so as to reach `least_steps`."""
        share = 0 if examples < _LEAST_EXAMPLES else 0.2 if examples < _FEW_EXAMPLES else 0.1
        trained = round(examples * (1 if overrides.validation else 1 - share))
        each = ceil_div(trained, overrides.batch_size or batch_size)
        epochs = overrides.epochs or min(_MOST_EPOCHS, max(_EPOCHS, ceil_div(least_steps, each)))
        return Length(batch_size, epochs, epochs * each if overrides.steps is None else overrides.steps, share)

    def sections(self, rate: float) -> dict[str, dict[str, object]]:
        """Those of tuning.yaml that it changes."""
        return {
            "train": {"batch_size": self.batch_size, "epochs": self.epochs, "validation": self.held_out},
            "nodes": {"tuning_steps": max(self.steps, 1), "tuning_rate": rate},
        }


def tuned_folder(run: TrainingRun) -> Path:
    """Where the tuned model goes, if there is room for it."""
    out, files, help = run.out or Path("runs", "tuned"), run.files, "choose another --out"
    sources = [Path(files.given_path), *([files.adapter.folder] if files.adapter else [])]
    if out.exists() and any(map(out.samefile, sources)):
        raise TflError(f"{out} is the model that is being fine-tuned", help=help, code="used-folder")
    taken = [
        name for name in (*KEPT_FILES, ADAPTER_CONFIG, MODEL, "metrics.jsonl", "modules.json") if (out / name).exists()
    ]
    if taken and not (out / TUNING_RUN).is_dir():
        raise TflError(f"{out} already holds {taken[0]}", help=help, code="used-folder")
    if taken and not (run.resume or run.overwrite):
        help = f"go on with --resume, replace it with --overwrite, or {help}"
        raise TflError(f"{out} already holds a run", help=help, code="used-folder")
    return out


def refuse_resuming_from_folder(run: TrainingRun) -> None:
    """A fine-tuning's schedule, and the model that it ends as, follow from its MODEL and DATA."""
    files = run.files
    named = files.adapter.folder if files.adapter else files.folder or files.published
    if not run.resume or named is None:
        return
    out = named.parent if (named / _BASE).is_file() else named
    is_own = run.out is None or run.out.resolve() in (out.resolve(), (out / TUNING_RUN).resolve())
    if is_own and (out / TUNING_RUN / _BASE).is_file():
        help = f"repeat the command that began it, with --resume: tfl train MODEL DATA ... --out {out} --resume"
        raise TflError(f"{out} is a fine-tuning, which cannot go on from its folder alone", help=help, code="argument")


def has_begun(run: TrainingRun, out: Path, lora: int | None, weights: str | None = None) -> bool:
    """The tuned model takes the base's settings, so they must still be the same. So must the fingerprint of its
    `weights`, where the run does not copy those."""
    base, path = Path(run.files.given_path), out / TUNING_RUN
    files = [read_bytes(base / name) for name in KEPT_FILES if (base / name).is_file()]
    own = {"settings": hashlib.sha256(b"".join(files)).hexdigest(), "lora": lora, "weights": weights}
    if not list_checkpoints(path) and not (path / MODEL).exists():
        if not run.world.rank:
            _begin(out, own)
        return False
    if run.overwrite:
        run.on_overwritten = lambda: _begin(out, own, replaces=True)
        return False
    before = own | optional_settings(path / _BASE) if run.resume else own
    if (rank := before["lora"]) != lora:
        message = f"the run in {out} has {f'--lora {rank}' if rank else 'no --lora'}"
        raise TflError(message, help="resume it the same way, or choose another --out", code="used-folder")
    if before != own:
        other = "weights" if before["weights"] != weights else "settings or another tokenizer"
        message = f"the run in {out} began from a model with other {other}"
        raise TflError(message, help="name that model, or choose another --out", code="used-folder")
    return True


def _begin(out: Path, base: Mapping[str, object], replaces: bool = False) -> None:
    with writing(path := out / TUNING_RUN):
        path.mkdir(parents=True, exist_ok=True)
        for name in (*KEPT_FILES, MODEL, ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_ORIGIN) if replaces else ():
            (out / name).unlink(missing_ok=True)
    write_text(path / _BASE, json.dumps(base) + "\n", is_update=True)
