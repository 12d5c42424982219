"""`tfl runs`."""

from __future__ import annotations

from pathlib import Path

import click

from tfl.cli.options import PATH, shared_options
from tfl.cli.output.runs import label_of, print_runs, runs_data
from tfl.cli.output.terminal import print_json
from tfl.engine.training.run_summaries import find_runs, summarize_run
from tfl.graphio.reports.curves import Points, draw_curves
from tfl.graphio.writer import require_writable, write_text


@click.command("runs")
@click.argument("folders", metavar="FOLDER...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", metavar="FILE", help="Draw the runs' curves together as .svg.")
@shared_options()
def runs_command(folders: tuple[Path, ...], output: str | None, as_json: bool) -> None:
    """Compare training runs by their settings and figures.

    \b
    Example:
      tfl runs runs -o curves.svg
    """
    if output and Path(output).suffix.lower() != ".svg":
        raise click.BadParameter("it must end in .svg", param_hint="-o")
    require_writable(output)
    runs = [summarize_run(folder) for folder in find_runs(folders)]
    if output:
        charts: dict[str, dict[str, Points]] = {}
        for run in runs:
            for name, points in run.curves.items():
                charts.setdefault(label_of(run, name), {})[str(run.folder)] = points
        write_text(output, draw_curves(charts))
    if as_json:
        print_json({"runs": runs_data(runs)})
    else:
        print_runs(runs)
