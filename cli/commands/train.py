"""`tfl train`."""

from __future__ import annotations

import contextlib
import math
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, GRAPH, PATH, POSITIVE, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.terminal import format_measures, note, print_diagnostics, print_json, warn
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.objective import OPTIMIZER_SCOPE, build_objective, require_train_section
from tfl.engine.graph.warnings import training_warnings
from tfl.engine.model.model_record import adopt
from tfl.engine.model.restoring import restored_variables
from tfl.engine.model.run_record import Record, compare_training, record_of
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.job import (
    Overrides,
    plan_fine_tuning,
    plan_job,
)
from tfl.graphio.diagnostics import TflError, announce, counted, notify
from tfl.graphio.models import read_document

if TYPE_CHECKING:
    from tfl.engine.training.loop import Diverged


def overrides_of(shared: Shared, **given: int | None) -> Overrides:
    return Overrides(shared.sources("data"), shared.sources("validation"), shared.data_dir, **given)


@click.command("train")
@click.argument("file")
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
@shared_options(*DATA, "device", "devices", *GRAPH, *RESTORING, *SESSION)
@on_workers
def train_command(
    file: str,
    out: Path | None,
    steps: int | None,
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    checkpoint_every: int | None,
    keep: int,
    resume: bool,
    **options: Any,
) -> int:
    """Train a graph as its train section says.

    \b
    Example:
      tfl train model.yaml --epochs 5 --out runs/first --resume
    """
    from tfl.cli.output.progress import showing_progress
    from tfl.engine.training.loop import Diverged, Stopped, Trainer

    shared = Shared(**options)
    if steps is not None and epochs:
        raise click.UsageError("give --steps or --epochs, not both")
    document, world = read_document(file, shared.roots), current_world()
    folder = RunFolder(out or Path("runs", re.sub(r"[^\w.\- ]|^\.+", "_", document.name)), keep)
    if document.train is None:  # Say why, before a folder is made for it.
        require_train_section(build_graph(shared.configured(document, None)))
    with contextlib.nullcontext() if world.rank else folder.locked():
        if not resume and not world.rank:
            folder.refuse_if_used()
        resumed = world.broadcast(folder.resume(warn) if resume and not world.rank else None)
        restored, state = (None, resumed.state) if resumed else (shared.checkpoint(), {})
        if resumed:
            adopt(document, resumed)
        graph = build_graph(shared.configured(document, resumed or restored, bool(resumed)))
        before = record_of(resumed or restored)
        if resumed and learning_rate is None and (learning_rate := before.get("learning_rate")) is not None:
            announce(f"using --learning-rate {learning_rate}, as the run did")
        objective, replicas = build_objective(graph, learning_rate), shared.replicas(graph)
        print_diagnostics([] if world.rank else training_warnings(graph, objective))
        session = shared.session(graph, restored, replicas=replicas)
        if resumed:
            session.variables |= {
                name: value for name, value in resumed.tensors.items() if name.startswith(OPTIMIZER_SCOPE)
            }
            session.variables |= restored_variables(graph, resumed, folder.path)
            session.seed = state.get("seed", session.seed) if shared.seed is None else shared.seed
            note(f"resuming from step {state['step']}")
        overrides = overrides_of(shared, batch_size=batch_size, epochs=epochs, steps=steps)
        job = (
            plan_fine_tuning(graph, objective, overrides, restored, not shared.restore_skip, notify)
            if restored
            else plan_job(graph, objective, overrides, warn)
        )
        record = job.record(session.seed, learning_rate)
        compare_training(before, record)
        print_diagnostics(job.unreached("warning"))
        try:
            with showing_progress() as report:
                summary = Trainer(job, session, replicas, checkpoint_every, resumed).run(
                    None if world.rank else folder, record, report
                )
        except Stopped as stop:
            note(f"stopped after step {stop.step} and saved {stop.checkpoint}; go on with --resume")
            return 128 + stop.signal
        except Diverged as failure:
            raise _explained(failure, file, shared, record) from None
    if shared.as_json:
        print_json(summary)
    else:
        _print_summary(summary)
    return 0


def _explained(failure: Diverged, file: str, shared: Shared, record: Record) -> TflError:
    command = [
        "tfl",
        "run",
        file,
        "--restore",
        str(failure.checkpoint),
        *(["--feed", str(failure.batch)] if failure.batch else []),
    ]
    command += [word for name, text in record["set"].items() for word in ("--set", f"{name}={text}")]
    command += [word for root in shared.roots for word in ("--root", str(root))]
    command += [word for name in click.get_current_context().meta["plugins"] for word in ("--plugin", name)]
    command += ["--fetch", failure.loss, "--seed", str(record["seed"]), "--training", "--check-numerics"]
    failure.error.first.notes += (
        "the state before that step was saved, with its batch; a lower learning rate often helps",
    )
    failure.error.first.help = f"find the node that makes it with\n  {shlex.join(command)}"
    return failure.error


def _print_summary(summary: dict[str, Any]) -> None:
    workers = summary["workers"]
    print(
        f"trained {counted(summary['steps'], 'step')} on {summary['device']} "
        f"{f'with {workers} workers ' * (workers > 1)}"
        f"at {summary['examples_per_s']:,.0f} examples/s"
    )
    if summary["loss"] is not None:
        print(f"training:   {format_measures({'loss': summary['loss'], **summary['metrics']})}")
    if summary["validation"]:
        print(f"validation: {format_measures(summary['validation'])}")
    if "best_step" in summary:
        print(f"best:       step {summary['best_step']:,}{', so training stopped early' * summary['stopped_early']}")
    print(f"model:      {summary['model']}")
