"""`tfl train`."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, GRAPH, PATH, POSITIVE, RESTORING, SESSION, on_workers, pairs_option, shared_options
from tfl.cli.output.terminal import format_measures, note, print_json, print_table, printable
from tfl.graphio.diagnostics import counted


@click.command("train")
@click.argument("file")
@click.argument("examples", metavar="[DATA]", required=False)
@click.option("--target", "column", metavar="COLUMN", help="The column to learn, of a table or of DATA.")
@pairs_option("--column", "kinds", "NAME=KIND", "What a column is: number, category, date, text or ignore.")
@click.option(
    "--lora", metavar="RANK", type=click.IntRange(1, 1024), help="Fine-tune changes of this rank, not all weights."
)
@click.option("-o", "--out", metavar="DIR", type=PATH, help="The run's folder. Default: runs/NAME.")
@click.option(
    "--learning-rate", metavar="X", type=click.FloatRange(0, math.inf, max_open=True), help="A constant learning rate."
)
@click.option("--checkpoint-every", metavar="N", type=POSITIVE, help="Save every N steps. Default: every minute.")
@click.option("--keep", metavar="N", type=POSITIVE, default=3, show_default=True, help="How many checkpoints to keep.")
@click.option(
    "--folds", metavar="K", type=click.IntRange(2, 1000), help="Cross-validate: measure K runs on a fold each."
)
@click.option("--group", metavar="COLUMN", help="Keep the rows that share this column's value in one fold.")
@click.option("--time", metavar="COLUMN", help="Measure each fold on later rows than it learns from.")
@shared_options(
    "raw",
    "check-numerics",
    "steps",
    "epochs",
    "batch-size",
    "resume",
    "overwrite",
    *DATA,
    "device",
    "devices",
    *GRAPH,
    *RESTORING,
    "quantize",
    *SESSION,
)
@on_workers
def train_command(
    file: str,
    examples: str | None,
    column: str | None,
    kinds: dict[str, str],
    lora: int | None,
    raw: bool,
    out: Path | None,
    steps: int | None,
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    checkpoint_every: int | None,
    keep: int,
    folds: int | None,
    group: str | None,
    time: str | None,
    resume: bool,
    overwrite: bool,
    check_numerics: bool,
    **options: Any,
) -> int:
    """Train on a table, tune a published model, or train a graph.

    FILE is a table with --target, a published model with DATA, or a graph file that has a train section.

    \b
    Example:
      tfl train customers.xlsx --target churn --out churn
      tfl train model.yaml --epochs 5 --out runs/first --resume
      tfl train hf:distilbert/distilbert-base-uncased tickets.csv --target team --out tuned
      tfl train hf:distilbert/distilbert-base-uncased '{file: tickets.csv, columns: [body]}' --target team
      tfl train hf:HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --lora 8 --out tuned
    """
    from tfl.cli.output.progress import showing_progress
    from tfl.engine.training.folds import Folding
    from tfl.engine.training.loop import Spoilt, Stopped
    from tfl.engine.training.starting import Misplaced, Request, start_training

    shared, context = Shared(**options), click.get_current_context()
    if (group or time) and not folds:
        raise click.UsageError("--group and --time say how to make --folds")
    settings = {"learning_rate": learning_rate, "checkpoint_every": checkpoint_every, "check_numerics": check_numerics}
    run = shared.training_run(
        file, batch_size, epochs, steps, out=out, keep=keep, resume=resume, overwrite=overwrite, **settings
    )
    source = None if examples is None else shared.source(examples, "DATA")
    asked = Request(source, column, lora, raw, kinds, Folding(folds, group, time) if folds else None)
    try:
        summary = start_training(run, showing_progress, asked)
    except Misplaced as error:
        raise click.UsageError(str(error)) from None
    except Stopped as stop:
        note(f"stopped after step {stop.step} and saved {stop.checkpoint}; go on with --resume")
        return 128 + stop.signal
    except Spoilt as error:
        again = shlex.join(
            [
                "tfl",
                *(word for word in context.obj if word != "--overwrite"),
                *["--resume"] * (not resume),
                "--check-numerics",
            ]
        )
        error.first.help = None if check_numerics else f"find the node that makes it with\n  {again}"
        raise
    if shared.as_json:
        print_json(summary)
    elif folds:
        _print_folds(summary)
    else:
        _print_summary(summary)
    return 0


def _print_folds(summary: dict[str, Any]) -> None:
    names = list(summary["mean"])
    rows = [(str(number), f"{fold['examples']:,}", fold["figures"]) for number, fold in enumerate(summary["folds"], 1)]
    rows += [("mean", "", summary["mean"]), ("deviation", "", summary["deviation"])]
    cells = [[first, count, *(f"{figures[name]:.4g}" for name in names)] for first, count, figures in rows]
    print_table(["fold", "examples", *map(printable, names)], cells, range(1, len(names) + 2))


def _print_summary(summary: dict[str, Any]) -> None:
    from tfl.cli.output.progress import speed

    workers = summary["workers"]
    print(
        f"trained {counted(summary['steps'], 'step')} on {summary['device']} "
        f"{f'with {workers} workers ' * (workers > 1)}"
        f"at {speed(summary['examples_per_s'], summary.get('tokens_per_s'))}"
    )
    if summary["loss"] is not None:
        print(f"training:   {format_measures({'loss': summary['loss'], **summary['metrics']})}")
    if summary["validation"]:
        print(f"validation: {format_measures(summary['validation'])}")
    if "baseline" in summary:
        print(f"guessing:   {format_measures(summary['baseline'])}, by always giving the usual answer")
    if "best_step" in summary:
        print(f"best:       step {summary['best_step']:,}{', so training stopped early' * summary['stopped_early']}")
    print(f"model:      {summary['model']}")
    if "graph" in summary:
        print(f"graph:      {summary['graph']}")
