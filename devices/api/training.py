"""What `tfl train` does, for Python programs."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfl.api.arguments import Names, PathName, model_files, names_of, source_of, whole
from tfl.devices.loading import Runtime
from tfl.graphio.diagnostics import TflError
from tfl.graphio.input_watch import watching_inputs


def train(
    path: PathName,
    examples: Any = None,
    *,
    target: str | None = None,
    columns: Mapping[str, str] | None = None,
    folds: int | None = None,
    group: str | None = None,
    time: str | None = None,
    lora: int | None = None,
    raw: bool = False,
    out: PathName | None = None,
    data: Mapping[str, Any] | None = None,
    validation: Mapping[str, Any] | None = None,
    data_dir: PathName | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    checkpoint_every: int | None = None,
    keep: int = 3,
    resume: bool = False,
    overwrite: bool = False,
    check_numerics: bool = False,
    device: str = "auto",
    devices: Sequence[str] = (),
    restore: PathName | None = None,
    restore_skip: Names = (),
    seed: int | None = None,
    set: Mapping[str, object] | None = None,
    roots: Sequence[PathName] = (),
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Trains a graph, or learns a table's `target`, into the folder `out`. Gives the summary of `tfl train --json`.

    With `examples`, a file, a folder or records, it fine-tunes a published model.
    """
    from tfl.engine.training.folds import Folding
    from tfl.engine.training.loop import Progress, Stopped
    from tfl.engine.training.overrides import Overrides
    from tfl.engine.training.starting import Request, start_training
    from tfl.engine.training.training_run import TrainingRun

    batch_size, epochs, steps = whole("batch_size", batch_size, 1), whole("epochs", epochs, 1), whole("steps", steps, 0)
    if not all(part is None or isinstance(part, Mapping) for part in (data, validation)):
        raise TflError("data and validation must map each placeholder's name to its data", code="argument")
    if not isinstance(path, str | os.PathLike):
        help = "save a table first, as with to_csv, since the run's graph names it"
        raise TflError(f"path must name a file or a folder, and is a {type(path).__name__}", help=help, code="argument")
    if (group or time) and not folds:
        raise TflError("group and time say how to make folds", code="argument")
    if steps is not None and epochs:
        raise TflError("give steps or epochs, not both", code="argument")
    if learning_rate is not None and not 0 <= learning_rate < math.inf:
        raise TflError(f"learning_rate must be a number from 0, and is {learning_rate}", code="argument")

    def report(progress: Progress) -> None:
        if on_step:
            on_step({key: x for key, x in progress._asdict().items() if key != "tokens_per_s" or x is not None})

    with watching_inputs():
        given = [
            {name: source_of(x, f"the data of {name}") for name, x in (part or {}).items()}
            for part in (data, validation)
        ]
        runtime = Runtime(device, names_of(devices), quantize=quantize)
        run = TrainingRun(
            model_files(path, restore, restore_skip, seed, set, roots),
            runtime.start,
            runtime.build,
            Overrides(given[0], given[1], None if data_dir is None else Path(data_dir), batch_size, epochs, steps),
            out=None if out is None else Path(out),
            learning_rate=None if learning_rate is None else float(learning_rate),
            precision=precision,
            quantize=quantize,
            checkpoint_every=whole("checkpoint_every", checkpoint_every, 1),
            keep=whole("keep", keep, 1) or TrainingRun.keep,
            resume=resume,
            overwrite=overwrite,
            check_numerics=check_numerics,
        )
        source = None if examples is None else source_of(examples, "the examples")
        folding = Folding(count, group, time) if (count := whole("folds", folds, 2)) else None
        asked = Request(source, target, whole("lora", lora, 1), raw, dict(columns or {}), folding)
        try:
            return start_training(run, lambda: contextlib.nullcontext(report), asked)
        except Stopped as stop:
            stopped = stop
    signal.raise_signal(stopped.signal)  # Now that the run is saved, the program's own handler decides.
    raise TflError(
        f"a signal stopped training after step {stopped.step}", help="go on with resume=True", code="stopped"
    )
