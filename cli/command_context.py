"""The shared options' values, and the feeds and data that they name."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.options import TASKS
from tfl.cli.output.terminal import note, warn
from tfl.devices.loading import Runtime
from tfl.engine.model.model import Model, ModelFiles, ModelOptions
from tfl.graphio.diagnostics import TflError, listed, warning
from tfl.graphio.input_watch import note_input

if TYPE_CHECKING:
    from tfl.engine.graph.nodes import Graph
    from tfl.engine.inference.predictions import Prediction
    from tfl.engine.runtime.execution.partition import Plan
    from tfl.engine.runtime.session import Session
    from tfl.engine.training.overrides import Overrides
    from tfl.engine.training.training_run import TrainingRun
    from tfl.graphio.syntax.data_source import Source


@dataclass
class Shared:
    """The shared options' values. Those that a command lacks keep these defaults."""

    as_json: bool = False
    replacements: dict[str, str] = field(default_factory=dict)
    roots: Sequence[Path] = ()
    restore: Path | None = None
    restore_skip: Sequence[str] = ()
    seed: int | None = None
    device: str = "auto"
    device_list: Sequence[str] = ()
    no_optimize: bool = False
    quantize: str | None = None
    precision: str | None = None
    verbose: bool = False
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    dims: dict[str, int] = field(default_factory=dict)
    training: bool = False
    data: dict[str, str] = field(default_factory=dict)
    validation: dict[str, str] = field(default_factory=dict)
    data_dir: Path | None = None

    def __post_init__(self) -> None:
        context = click.get_current_context(silent=True)
        sources = [context.get_parameter_source(name) for name in ("device", "devices")] if context else []
        if self.device_list and click.core.ParameterSource.COMMANDLINE in sources:
            raise click.UsageError("give --device or --devices, not both")

    def files(self, path: str) -> ModelFiles:
        files = ModelFiles(
            path, ModelOptions(self.replacements, self.roots, self.restore, self.restore_skip, self.seed)
        )
        if self.restore_skip and files.weights_path is None:
            raise click.UsageError("--restore-skip needs --restore")
        return files

    def runtime(self, device: str | None = None) -> Runtime:
        describe = _describe if self.verbose else lambda plan: None
        return Runtime(
            device or self.device,
            self.device_list,
            not self.no_optimize,
            self.quantize,
            current_world(),
            describe,
            self.precision,
        )

    def start(self, model: Model, device: str | None = None, **options: Any) -> Session:
        return self.runtime(device).start(model, **options)

    def prediction(self, file: str, keep: Sequence[str], batch_size: int | None, of_task: dict[str, Any]) -> Prediction:
        from tfl.engine.inference.tasks import prediction_for
        from tfl.engine.runtime.lowering.dynamic_shapes import Opening

        model = self.runtime().open(files := self.files(file))
        if model.graph.document.train and files.weights_path is None:
            raise click.UsageError(f"{file} is not trained, so predict needs --restore RUN, or RUN in its place")
        document = model.graph.document
        for source in (document.train.data | document.train.validation).values() if document.train else ():
            note_input(document.data_folder / source.file)  # So that no answers replace what the model learnt from.
        session = self.start(model, opening=Opening.ALL)
        return prediction_for(model, session, self.fetches, self.feed_values(model), keep, batch_size, of_task)

    def fetched(self, graph: Graph) -> list[str]:
        if names := list(dict.fromkeys(self.fetches)) or graph.outputs:
            return names
        raise TflError(
            f"{graph.document.source.path} has nothing to compute",
            help="add nodes, or pass --fetch NAME",
            code="format",
        )

    def feed_values(self, model: Model, in_batches: bool = False) -> dict[str, Any]:
        """The files come first, so that NAME=VALUE can replace one of their entries.

        With `in_batches`, pictures and texts are left to be read a batch at a time.
        """
        if not self.feeds:
            return {}
        from tfl.engine.runtime.feeds import parse_feed
        from tfl.graphio.data.tensors.readers import read_archive

        files = [text for text in self.feeds if "=" not in text or os.path.isfile(text)]
        for text in files:
            if text != "-" and "." not in text and not os.path.exists(text):
                raise click.BadParameter(f"write it as NAME=VALUE or name a file, not {text}", param_hint="--feed")
        values: dict[str, Any] = {name: a.get(name) for a in map(read_archive, files) for name in a.entries}
        for name, text in (text.split("=", 1) for text in self.feeds if text not in files):
            if text.startswith("@"):
                values |= _read_feed(model, name.strip(), text[1:], in_batches)
            else:
                values[name.strip()] = parse_feed(model.graph, name.strip(), text)
        return values

    def training_run(
        self, file: str, batch_size: int | None, epochs: int | None, steps: int | None, **settings: Any
    ) -> TrainingRun:
        from tfl.engine.training.training_run import TrainingRun

        if steps is not None and epochs:
            raise click.UsageError("give --steps or --epochs, not both")
        if settings["resume"] and settings["overwrite"]:
            raise click.UsageError("give --resume or --overwrite, not both")
        return TrainingRun(
            self.files(file),
            functools.partial(self.start, shares_batches=True),
            self.runtime().build,
            self.overrides(batch_size=batch_size, epochs=epochs, steps=steps),
            precision=self.precision,
            quantize=self.quantize,
            world=current_world(),
            plugins=click.get_current_context().meta["plugins"],
            note=note,
            **settings,
        )

    def overrides(self, **given: Any) -> Overrides:
        from tfl.engine.training.overrides import Overrides

        return Overrides(self._sources("data"), self._sources("validation"), self.data_dir, **given)

    def _sources(self, key: str) -> dict[str, Source]:
        return {name: self.source(text, f"--{key} {name}") for name, text in getattr(self, key).items()}

    def source(self, text: str, origin: str = "SOURCE") -> Source:
        from tfl.graphio.data.sources import parse_source

        return parse_source(text.removeprefix("@"), origin)


def task_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes those out of a command's options that are for the model's task. One that was not given is left out."""
    names = (name.replace("-", "_") for name in TASKS)
    given = {name: x for name in names if (x := options.pop(name, None)) is not None and x is not False and x != ()}
    if "stop" in given:  # A shell makes it hard to type a line break.
        given["stop"] = [text.replace("\\n", "\n") for text in given["stop"]]
    if "schema" in given:
        from tfl.graphio.data.tensors.settings import read_settings

        given["schema"] = read_settings(given["schema"])
    return given


def warn_of_random_weights(model: Model, fetches: Sequence[str], flag: str = "--restore") -> None:
    if names := model.random_weights(model.graph.require(name, "--fetch") for name in fetches):
        message = f"the variables have their initial values, and those of {listed(names, most=3)} are random"
        warn(warning(message, help=f"for trained ones, name a training folder, or pass {flag} PATH", code="untrained"))


def _read_feed(model: Model, name: str, text: str, in_batches: bool) -> dict[str, Any]:
    from tfl.graphio.data.examples import in_memory
    from tfl.graphio.data.sources import parse_source

    found = model.recipe.read(name, parse_source(text, f"--feed {name}"))
    return {name: values if in_batches else in_memory(values) for name, values in found.items()}


def _describe(plan: Plan) -> None:
    kernels = sum(segment.executable.kernels for segment in plan.segments)
    names = listed(dict.fromkeys(segment.device.name for segment in plan.segments if segment.executable.kernels))
    narrow = "" if plan.device.precision == "float32" else f" in {plan.device.precision}"
    note(
        f"running on {names or plan.device.name}{narrow}: {len(plan.program.instrs)} instructions in {kernels} kernels"
    )
    for origin, instr in {instr.origin: instr for instr in reversed(plan.fallbacks)}.items():
        op, device = getattr(getattr(origin, "op", None), "name", instr.prim), plan.placement[origin][1] or plan.device
        what, lacked = f"{origin.name} ({op})" if origin else op, op if instr.prim == "call" else instr.prim
        note(f"  {what} runs on numpy, since {device.name} lacks {lacked} in its types")
