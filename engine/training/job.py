"""A training job, with everything checked that can be before its first step."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.graph.objective import Objective, require_train_section
from tfl.engine.program.dims import ceil_div
from tfl.engine.runtime.run_record import Record, run_record
from tfl.engine.runtime.snapshots import Warn, class_lists
from tfl.engine.runtime.step_program import Lowered, Mode, lower
from tfl.engine.tools.made_up_inputs import index_bounds
from tfl.engine.training.data import Dataset, open_dataset
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.diagnostics import Diagnostic, TflError, counted, listed, warning
from tfl.graphio.syntax.classes import Classes
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.train_section import DEFAULT_BATCH_SIZE, Phase


@dataclass
class Overrides:
    """What the command line says in place of the file."""

    data: Mapping[str, Source] = field(default_factory=dict)
    validation: Mapping[str, Source] = field(default_factory=dict)
    data_folder: Path | None = None
    batch_size: int | None = None
    epochs: int | None = None
    steps: int | None = None


@dataclass
class Job:
    graph: Graph
    objective: Objective
    data: Dataset
    validation: Dataset | None
    classes: dict[str, Classes]
    batch_size: int
    steps: int | None  # One of these two is set.
    epochs: int | None
    without_gradient: list[str]

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.data.usable(self.batch_size), self.batch_size)

    def record(self, seed: int, learning_rate: float | None) -> Record:
        """`learning_rate` is the command line's."""
        given = {} if learning_rate is None else {"learning_rate": str(learning_rate)}
        optimizers = [_described(phase, given) for phase in self.objective.section.phases]
        return run_record(self.graph.document, seed) | {
            "optimizer": ", then ".join(optimizers),
            "learning_rate": learning_rate,
            "batch_size": self.batch_size,
            "data": self.data.fingerprints(),
        }

    def unreached(self, severity: str) -> list[Diagnostic]:
        """A diagnostic for each trained variable that no gradient reaches."""
        help = "look for stop_gradient, argmax, rounding or an integer on the way, or freeze it"
        found = [
            error_at(self.graph.variables[name], f"no gradient of the loss reaches {name}", help, "no-gradient").first
            for name in self.without_gradient
        ]
        return [replace(diagnostic, severity=severity) for diagnostic in found]


def _described(phase: Phase, given: Mapping[str, str]) -> str:
    settings = ", ".join(f"{key}={text}" for key, text in sorted({**phase.written, **given}.items()))
    return f"{phase.optimizer.name.lower()}({settings})"


def training_mode(objective: Objective) -> Mode:
    return Mode(training=True, frozen=objective.frozen)


def measures(graph: Graph) -> dict[str, Ref]:
    """The losses and metrics by name."""
    section = require_train_section(graph)
    return {
        name: graph.require(name, "train", at)
        for name, at in (*(phase.loss for phase in section.phases), *section.metrics)
    }


def _located(
    graph: Graph, in_file: Mapping[str, Source], given: Mapping[str, Source], folder: Path | None
) -> dict[str, tuple[Source, Path]]:
    """A file's sources are relative to it, and the command line's to the working directory."""
    return {name: (source, folder or graph.document.folder) for name, source in in_file.items()} | {
        name: (source, folder if folder and (folder / source.file).exists() else Path())
        for name, source in given.items()
    }


def _open(
    graph: Graph,
    sources: Mapping[str, tuple[Source, Path]],
    fetches: Sequence[Ref],
    classes: dict[str, Classes],
    key: str,
) -> Dataset:
    fed = {graph.require(name, key, source.location) for name, (source, _) in sources.items()}
    errors = [
        error_at(
            node,
            f"{key} has no source for {node.name}",
            f"add it under train: {key}:, or pass --{key} {node.name}=FILE",
            "missing-feed",
        ).first
        for node in graph.placeholders(fetches, fed)
    ]
    if errors:
        raise TflError.of(errors)
    return open_dataset(graph, sources, classes)


def batch_size_for(graph: Graph, data: Dataset, given: int | None, warn: Warn, what: str = "data") -> int:
    fixed, asked = data.fixed_batch_size, given or require_train_section(graph).batch_size
    if fixed is None:
        return asked or DEFAULT_BATCH_SIZE
    help = "name the placeholders' first dimension, as in [batch, ...]"
    if asked not in (None, fixed) or not 0 < fixed <= len(data):
        cause = (
            f"the batch size is {asked}"
            if asked not in (None, fixed)
            else f"the {what} has {counted(len(data), 'example')}"
        )
        raise TflError(
            f"the placeholders take exactly {fixed} examples, and {cause}",
            require_train_section(graph).location,
            help,
            "data",
        )
    if dropped := len(data) % fixed:
        warn(
            warning(
                f"the placeholders take exactly {fixed} examples, so the last {dropped} of the {what} are dropped",
                help=help,
                code="dropped",
            )
        )
    return fixed


def check_data(graph: Graph, data: Dataset, fetches: Sequence[Ref], batch_size: int, mode: Mode) -> Lowered:
    """Lowers the step for a real batch, and checks every index and label in the data against it."""
    lowered, _ = lower(graph, fetches, data.take(data.rows[:batch_size]), mode)
    data.check_bounds(index_bounds(lowered))
    return lowered


def plan_job(graph: Graph, objective: Objective, overrides: Overrides, classes: dict[str, Classes], warn: Warn) -> Job:
    section, folder, measured = objective.section, overrides.data_folder, list(measures(graph).values())
    data = _open(graph, _located(graph, section.data, overrides.data, folder), objective.all_fetches, classes, "data")
    validation = None
    if held_out := _located(graph, section.validation, overrides.validation, folder):
        validation = _open(graph, held_out, measured, classes, "validation")
    elif section.held_out_share:
        data, validation = data.split(section.held_out_share, section.shuffle)
    batch_size = batch_size_for(graph, data, overrides.batch_size, warn)
    lowered = [
        check_data(graph, data, objective.fetches(i), batch_size, training_mode(objective))
        for i in range(len(objective.phases))
    ]
    if validation:
        check_data(
            graph, validation, measured, batch_size_for(graph, validation, batch_size, warn, "validation data"), Mode()
        )
    steps, epochs = (
        (overrides.steps, overrides.epochs)
        if overrides.epochs or overrides.steps is not None
        else (section.steps, section.epochs)
    )
    idle = [variable.name for step in lowered for variable in step.tracer.step.without_gradient]
    return Job(
        graph, objective, data, validation, classes, batch_size, steps, None if steps is not None else epochs or 1, idle
    )


def plan_fine_tuning(
    graph: Graph, objective: Objective, overrides: Overrides, restored: Checkpoint, is_whole: bool, warn: Warn
) -> Job:
    """A model that is restored whole keeps its class lists if the data fits them. A new head may have new classes."""
    inherited = class_lists(graph, restored)
    if is_whole and inherited:
        with contextlib.suppress(TflError):
            return plan_job(graph, objective, overrides, class_lists(graph, restored), warn)
    job = plan_job(graph, objective, overrides, class_lists(graph, None), warn)
    if changed := [name for name, classes in job.classes.items() if inherited.get(name, classes) != classes]:
        message = f"the classes or columns of {listed(changed)} are numbered afresh, and not as in the restored run"
        warn(warning(message, help="to choose their numbers, list them under classes: in the graph", code="classes"))
    return job


def evaluation_data(graph: Graph, overrides: Overrides, classes: dict[str, Classes]) -> Dataset:
    """`--data` if it is given, and else what training validates on."""
    section, folder, measured = require_train_section(graph), overrides.data_folder, list(measures(graph).values())
    if given := {**overrides.validation, **overrides.data}:
        return _open(
            graph, _located(graph, section.validation or section.data, given, folder), measured, classes, "data"
        )
    if section.validation:
        return _open(graph, _located(graph, section.validation, {}, folder), measured, classes, "validation")
    if section.data and not section.held_out_share:
        help = "add validation under train, or pass --data NAME=SOURCE"
        raise TflError("there is no validation data to evaluate on", section.location, help, "missing-feed")
    data = _open(graph, _located(graph, section.data, {}, folder), measured, classes, "data")
    return data.split(section.held_out_share, section.shuffle)[1] if section.held_out_share else data
