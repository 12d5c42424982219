"""What training folders say about their runs, for comparing them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfl.engine.model.training_folder import METRICS, MODEL, SWEEP_INDEX, TUNING_RUN, list_checkpoints
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.records import logged_curves
from tfl.graphio.data.checkpoints import read_state
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.input_watch import note_input
from tfl.graphio.reports.curves import Points


@dataclass
class RunSummary:
    folder: Path
    steps: int
    is_finished: bool
    settings: dict[str, str]
    curves: dict[str, Points]  # By figure: on the validation data if the run has any.
    is_validated: bool
    best: dict[str, float]  # The figures of the model that the folder stands for.
    measured_at: int | None  # The step of those figures, if training has gone on since then.
    ended_as: str | None  # Why a sweep has given it up, if one has.


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each path is a run's folder, or holds such folders or fine-tuned models."""
    found = []
    for path in paths:
        logs = (log for pattern in ("*", f"*/{TUNING_RUN}") for log in path.glob(f"{pattern}/{METRICS}"))
        runs = [path] if (path / METRICS).is_file() else sorted(log.parent for log in logs)
        if not runs and not (path.is_file() and len(paths) > 1):  # As in `tfl runs runs/*`.
            groups = sorted({str(log.parents[1]) for log in path.glob(f"*/*/{METRICS}")})  # Sweeps and folds.
            help = f"name {listed(groups, 'or')}" if groups else "name a folder that tfl train wrote"
            raise TflError(f"{path} holds no run", help=help, code="file")
        found += runs
    return list(dict.fromkeys(found))


def summarize_run(folder: Path) -> RunSummary:
    note_input(folder / METRICS)
    state, charts = _newest_state(folder), logged_curves(RunFolder(folder, 0), by_epoch=True)
    charts.pop("learning_rate", None)
    steps = max((int(points[-1][0]) for lines in charts.values() for points in lines.values()), default=0)
    model: dict[str, Any] = {}
    with contextlib.suppress(TflError):
        model = read_state(folder / MODEL)
    is_finished, stopping = model.get("step") == steps, state.get("stopping", {})
    was_validated = any("validation" in lines for lines in charts.values())
    is_validated = bool(model.get("validated", was_validated)) if is_finished else was_validated
    line = "validation" if is_validated else "training"
    curves = {name: lines[line] for name, lines in charts.items() if line in lines}
    last = {name: points[-1][1] for name, points in curves.items()}
    figures = (is_finished and model.get("figures")) or (not stopping.get("last_is_best") and stopping.get("figures"))
    best = {name: float(figures[name]) for name in (*last, *figures) if name in figures} if figures else last
    measured = max((int(points[-1][0]) for points in curves.values()), default=steps)
    earlier, settings = None if figures or measured == steps else measured, _settings(state.get("run", {}))
    return RunSummary(folder, steps, is_finished, settings, curves, is_validated, best, earlier, _given_up(folder))


def _given_up(folder: Path) -> str | None:
    number = folder.name.removeprefix("trial-")
    with contextlib.suppress(TflError, LookupError, ValueError, TypeError):
        state = optional_settings(folder.parent / SWEEP_INDEX)["trials"][int(number) - 1]["state"]
        return str(state) if state in ("dropped", "diverged") and not (folder / MODEL).exists() else None
    return None


def _newest_state(folder: Path) -> dict[str, Any]:
    for path in (*list_checkpoints(folder), folder / MODEL):
        with contextlib.suppress(TflError):  # It may be damaged, or its run may just have removed it.
            return read_state(path)
    return {}


def _settings(record: dict[str, Any]) -> dict[str, str]:
    settings: dict[str, str] = {key: str(record[key]) for key in ("graph", "batch_size", "seed") if key in record}
    if match := re.fullmatch(r"(\w+)\((.*)\)", optimizer := str(record.get("optimizer", ""))):
        pairs = re.findall(r"(\w+)=((?:\([^()]*\)|[^(),])*)", match[2])
        settings |= {"optimizer": optimizer} if ", then " in optimizer else {"optimizer": match[1], **dict(pairs)}
    settings |= record.get("values", {}) | record.get("set", {})
    return settings | {f"data.{name}": fingerprint[-8:] for name, fingerprint in record.get("data", {}).items()}


def differing_settings(runs: Sequence[RunSummary]) -> list[str]:
    """A run that has no checkpoint yet has no say."""
    known = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in known for key in settings)
    return [key for key in keys if len({_as_value(settings.get(key)) for settings in known}) > 1]


def _as_value(text: str | None) -> object:
    """1e-3 is 0.001."""
    with contextlib.suppress(ValueError):
        return repr(float(text or ""))
    return text
