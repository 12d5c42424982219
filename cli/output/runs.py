"""The table of training runs, for `tfl runs` and `tfl sweep`."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.cli.output.terminal import print_table, printable
from tfl.engine.training.run_summaries import RunSummary, differing_settings


def runs_data(runs: Sequence[RunSummary]) -> list[dict[str, object]]:
    keys = differing_settings(runs)
    return [_as_data(run, keys) for run in runs]


def print_runs(runs: Sequence[RunSummary]) -> None:
    keys = differing_settings(runs)
    best = [{label_of(run, name): f"{value:.4g}" for name, value in run.best.items()} for run in runs]
    figures = list(dict.fromkeys(label for values in best for label in values))
    rows = [
        [
            *(str(run.folder), f"{run.steps:,}", _state(run)),
            *(run.settings.get(key, "-") for key in keys),
            *(values.get(label, "-") for label in figures),
        ]
        for run, values in zip(runs, best, strict=True)
    ]
    header = ["run", "steps", "state", *map(printable, (*keys, *figures))]
    print_table(header, rows, [1, *range(3 + len(keys), len(header))])


def _state(run: RunSummary) -> str:
    if run.ended_as:
        return run.ended_as
    if run.measured_at:
        return f"unfinished, measured at {run.measured_at:,}"
    return "finished" if run.is_finished else "unfinished"


def label_of(run: RunSummary, figure: str) -> str:
    """A figure on the training data must not pass for one on held-out data."""
    return figure if run.is_validated else f"training.{figure}"


def _as_data(run: RunSummary, keys: list[str]) -> dict[str, object]:
    return {
        "folder": str(run.folder),
        "steps": run.steps,
        "finished": run.is_finished,
        "settings": {key: run.settings.get(key) for key in keys},
        "best": run.best,
        "validated": run.is_validated,
        **({"ended_as": run.ended_as} if run.ended_as else {}),
        **({"measured_at": run.measured_at} if run.measured_at else {}),
    }
