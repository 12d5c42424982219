"""`tfl sweep`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, PATH, POSITIVE, RESTORING, SESSION, pairs_option, shared_options
from tfl.cli.output.terminal import note, print_json, printable

_MOST_TRIALS = 10_000


@click.command("sweep")
@click.argument("file", metavar="MODEL")
@pairs_option(
    "--set", "replacements", "NODE=A,B,C", "Values to try for a top-level node, or with --trials a range A..B."
)
@click.option("--learning-rate", metavar="X,Y", help="Constant learning rates to try.")
@click.option("--batch-size", metavar="M,N", help="Batch sizes to try.")
@click.option("--trials", metavar="N", type=POSITIVE, help="Let Optuna choose N trials. Default: the whole grid.")
@click.option("--finish-all", is_flag=True, help="Drop no trial, however hopeless.")
@click.option(
    "-o", "--out", metavar="DIR", type=PATH, help="The folder for the trials' runs. Default: runs/NAME-sweep."
)
@shared_options("steps", "epochs", "resume", "overwrite", *DATA, "device", "root", *RESTORING, *SESSION)
def sweep_command(
    file: str,
    replacements: dict[str, str],
    learning_rate: str | None,
    batch_size: str | None,
    trials: int | None,
    finish_all: bool,
    out: Path | None,
    steps: int | None,
    epochs: int | None,
    resume: bool,
    overwrite: bool,
    **options: Any,
) -> int:
    """Train a graph with several settings, and name the best.

    \b
    Example:
      tfl sweep model.yaml --set units=64,256 --learning-rate 1e-3,1e-2
      tfl sweep model.yaml --set units=32..512 --learning-rate 1e-4..1e-1 --trials 20
    """
    from tfl.cli.output.progress import showing_progress
    from tfl.cli.output.runs import print_runs, runs_data
    from tfl.engine.training.loop import Stopped
    from tfl.engine.training.run_summaries import summarize_run
    from tfl.engine.training.search_spaces import BATCH_SIZE, LEARNING_RATE, Space
    from tfl.engine.training.sweeps import Sweep

    given = replacements | {
        flag: text for flag, text in ((LEARNING_RATE, learning_rate), (BATCH_SIZE, batch_size)) if text
    }
    spaces = {name: Space.of(name, text) for name, text in given.items()}
    for flag, kind in ((LEARNING_RATE, click.FloatRange(0, math.inf, True, True)), (BATCH_SIZE, POSITIVE)):
        for text in spaces[flag].values if flag in spaces else ():
            try:
                kind(text)
            except click.BadParameter as error:
                raise click.BadParameter(error.message, param_hint=flag) from None
    if all(len(space.values) == 1 for space in spaces.values()):
        raise click.UsageError("give several values to --set, --learning-rate or --batch-size, with commas between")
    if trials is None and (count := math.prod(len(space.listed()) for space in spaces.values())) > _MOST_TRIALS:
        raise click.UsageError(f"the grid has {count:,} trials, past the limit of {_MOST_TRIALS:,}; pass --trials N")
    shared = Shared(**options)
    run = shared.training_run(file, None, epochs, steps, out=out, resume=resume, overwrite=overwrite, keep=1)
    try:
        figure, tried, best = Sweep(run, spaces, trials, not finish_all).search(showing_progress)
    except Stopped as stop:
        note(f"stopped in {stop.checkpoint.parents[1]}; go on with --resume")
        return 128 + stop.signal
    runs = list(map(summarize_run, tried))
    if shared.as_json:
        print_json({"runs": runs_data(runs), "figure": figure, "best": str(best)})
    else:
        print_runs(runs)
        print(printable(f"best: {best}, with {figure} {tried[best].value:.4g}"))
    return 0
