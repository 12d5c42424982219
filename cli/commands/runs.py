"""`tfl runs`."""

from __future__ import annotations

from pathlib import Path

import click

from tfl.cli.options import PATH, shared_options
from tfl.cli.output.terminal import print_json, print_table, printable
from tfl.engine.training.run_summaries import RunSummary, differing_settings, find_runs, summarize_run
from tfl.graphio.reports.curves import Points, draw_curves
from tfl.graphio.writer import require_writable, write_text


@click.command("runs")
@click.argument("folders", metavar="FOLDER...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", metavar="FILE", help="Draw the runs' curves together as .svg.")
@shared_options()
def runs_command(folders: tuple[Path, ...], output: str | None, as_json: bool) -> None:
    """Compare training runs: the settings in which they differ, and their best figures.

    \b
    Example:
      tfl runs runs -o curves.svg
    """
    if output and Path(output).suffix.lower() != ".svg":
        raise click.BadParameter("it must end in .svg", param_hint="-o")
    require_writable(output)
    runs = [summarize_run(folder) for folder in find_runs(folders)]
    keys = differing_settings(runs)
    if output:
        charts: dict[str, dict[str, Points]] = {}
        for run in runs:
            for name, points in run.curves.items():
                charts.setdefault(_label(run, name), {})[str(run.folder)] = points
        write_text(output, draw_curves(charts))
    if as_json:
        print_json({"runs": [_as_data(run, keys) for run in runs]})
        return
    best = [{_label(run, name): f"{value:.4g}" for name, value in run.best.items()} for run in runs]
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
    if run.measured_at:
        return f"unfinished, measured at {run.measured_at:,}"
    return "finished" if run.is_finished else "unfinished"


def _label(run: RunSummary, figure: str) -> str:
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
        **({"measured_at": run.measured_at} if run.measured_at else {}),
    }
