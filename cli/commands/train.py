"""`tfl train`."""

from __future__ import annotations

import functools
import math
import shlex
from pathlib import Path
from typing import Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, GRAPH, PATH, POSITIVE, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.terminal import format_measures, note, print_json
from tfl.graphio.diagnostics import counted


@click.command("train")
@click.argument("file")
@click.argument("examples", metavar="[DATA]", required=False)
@click.option("--target", "column", metavar="COLUMN", help="The column of DATA that a published model is to learn.")
@click.option(
    "--lora", metavar="RANK", type=click.IntRange(1, 1024), help="Fine-tune changes of this rank, not all weights."
)
@click.option("--raw", is_flag=True, help="Take prompts and completions as plain text, without the chat template.")
@click.option("--out", metavar="DIR", type=PATH, help="The run's folder. Default: runs/NAME.")
@click.option(
    "--steps", metavar="N", type=click.IntRange(min=0), help="Train up to step N, counted from the very start."
)
@click.option("--epochs", metavar="N", type=POSITIVE, help="Train for N passes over the data.")
@click.option("--batch-size", metavar="N", type=POSITIVE, help="Examples in a step.")
@click.option(
    "--learning-rate", metavar="X", type=click.FloatRange(0, math.inf, max_open=True), help="A constant learning rate."
)
@click.option("--checkpoint-every", metavar="N", type=POSITIVE, help="Save every N steps. Default: every minute.")
@click.option("--keep", metavar="N", type=POSITIVE, default=3, show_default=True, help="How many checkpoints to keep.")
@click.option("--resume", is_flag=True, help="Go on from the newest sound checkpoint, if there is one.")
@click.option(
    "--check-numerics", is_flag=True, help="Stop at the first node or gradient that makes a NaN or an infinity."
)
@shared_options(*DATA, "device", "devices", *GRAPH, *RESTORING, "quantize", *SESSION)
@on_workers
def train_command(
    file: str,
    examples: str | None,
    column: str | None,
    lora: int | None,
    raw: bool,
    out: Path | None,
    steps: int | None,
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    checkpoint_every: int | None,
    keep: int,
    resume: bool,
    check_numerics: bool,
    **options: Any,
) -> int:
    """Train a graph as its train section says, or fine-tune a published model on DATA.

    \b
    Example:
      tfl train model.yaml --epochs 5 --out runs/first --resume
      tfl train hf:distilbert/distilbert-base-uncased tickets.csv --target team --out tuned
      tfl train hf:HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --lora 8 --out tuned
    """
    from tfl.cli.output.progress import showing_progress
    from tfl.engine.training.loop import Spoilt, Stopped
    from tfl.engine.training.starting import WithoutExamples, start_training
    from tfl.engine.training.training_run import TrainingRun

    shared, context = Shared(**options), click.get_current_context()
    if steps is not None and epochs:
        raise click.UsageError("give --steps or --epochs, not both")
    run = TrainingRun(
        shared.files(file),
        functools.partial(shared.start, shares_batches=True),
        shared.runtime().build,
        shared.overrides(batch_size=batch_size, epochs=epochs, steps=steps),
        out=out,
        learning_rate=learning_rate,
        precision=shared.precision,
        quantize=shared.quantize,
        checkpoint_every=checkpoint_every,
        keep=keep,
        resume=resume,
        check_numerics=check_numerics,
        world=current_world(),
        plugins=context.meta["plugins"],
        note=note,
    )
    source = None if examples is None else shared.source(examples, "DATA")
    try:
        summary = start_training(run, showing_progress(), source, column, lora, raw)
    except WithoutExamples as error:
        raise click.UsageError(str(error)) from None
    except Stopped as stop:
        note(f"stopped after step {stop.step} and saved {stop.checkpoint}; go on with --resume")
        return 128 + stop.signal
    except Spoilt as error:
        again = shlex.join(["tfl", *context.obj, *["--resume"] * (not resume), "--check-numerics"])
        error.first.help = None if check_numerics else f"find the node that makes it with\n  {again}"
        raise
    if shared.as_json:
        print_json(summary)
    else:
        _print_summary(summary)
    return 0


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
    if "best_step" in summary:
        print(f"best:       step {summary['best_step']:,}{', so training stopped early' * summary['stopped_early']}")
    print(f"model:      {summary['model']}")
