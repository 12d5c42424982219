"""A training run from its files to its folder, for `tfl train` and `api.train` alike."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfl.engine.graph.nodes import Graph
from tfl.engine.graph.objective import OPTIMIZER_SCOPE, build_objective, require_train_section
from tfl.engine.graph.warnings import training_warnings
from tfl.engine.model.model import Built, Model, ModelFiles, built_afresh
from tfl.engine.model.recipe import adopt
from tfl.engine.model.restoring import restored_variables
from tfl.engine.model.run_record import Record, compare_training, record_of
from tfl.engine.model.training_folder import TABLE_GRAPH, GraphCopy, folder_of_run, saved_graph
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.runtime.session import Session
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.job import plan_fine_tuning, plan_job
from tfl.engine.training.loop import Diverged, Progress, Trainer
from tfl.engine.training.overrides import Overrides
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.diagnostics import TflError, announce, notify
from tfl.graphio.files import Lookup, watching_lookups
from tfl.graphio.importers.published.adapters import Base
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.train_section import require_training_precision

Reporting = contextlib.AbstractContextManager[Callable[[Progress], None]]


@dataclass
class TrainingRun:
    files: ModelFiles
    start: Callable[..., Session]  # Takes a Model, and a `precision`.
    build: Callable[[Document], Built]
    overrides: Overrides = field(default_factory=Overrides)
    out: Path | None = None
    learning_rate: float | None = None
    precision: str | None = None
    quantize: str | None = None  # As `start` applies it.
    base: Base | None = None  # It has the variables that are not trained, so that no checkpoint needs them.
    checkpoint_every: int | None = None
    keep: int = 3
    resume: bool = False
    overwrite: bool = False
    check_numerics: bool = False
    world: World = ALONE
    plugins: Sequence[str] = ()  # For the command that an error suggests.
    note: Callable[[str], None] = lambda text: None
    on_overwritten: Callable[[], None] = lambda: None  # Removes what the old run left outside its folder.

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise TflError("a run is either resumed or overwritten, and not both", code="argument")

    @staticmethod
    def usual_folder(name: str) -> Path:
        return Path("runs", re.sub(r"[^\w.\- ]|^\.+", "_", name))

    def again(self, replacements: Mapping[str, str] | None = None) -> TrainingRun:
        """One of several runs of the same files, which read their data once."""
        self.overrides.opened = {} if self.overrides.opened is None else self.overrides.opened
        return replace(self, files=self.files.again(replacements or {}))

    def require_untrained(self, purpose: str) -> None:
        if folder := self.files.folder:
            help = f"name its graph, {folder / TABLE_GRAPH if (folder / TABLE_GRAPH).exists() else 'as a file'}"
            raise TflError(f"{purpose} trains afresh, and {folder} is trained already", help=help, code="argument")
        if self.world.size > 1:
            raise TflError(f"{purpose} runs in one process", help="leave --workers out", code="argument")

    def run(self, reporting: Reporting) -> dict[str, Any]:
        """Gives the summary. `reporting` is entered once the steps begin."""
        require_training_precision(self.precision)
        files, is_first, lookups = self.files, not self.world.rank, list[Lookup]()
        with watching_lookups(lookups.append):
            document = files.as_written()
        folder = RunFolder(self.out or self._own_folder() or self.usual_folder(document.name), self.keep)
        if document.train is None and files.published:
            help = "name a file of chats, a table with --target COLUMN, or a folder with a sub-folder for each class"
            raise TflError("fine-tuning a published model needs data", help=help, code="argument")
        if document.train is None:  # Say why, before a folder is made for it.
            require_train_section(built_afresh(files.configure(document, None)).graph)
        with folder.locked() if is_first else contextlib.nullcontext():
            resumed = self.world.broadcast(self._claim(folder) if is_first else None)
            restored = None if resumed else files.checkpoint
            if resumed:
                adopt(document, resumed)
            files.configure(document, resumed or restored, bool(resumed))
            if resumed and files.options.seed is None:
                document.given_seed = resumed.state.get("seed", document.given_seed)
            graph, traces, loaded = self.build(document)
            if is_first and not (files.folder and files.folder.samefile(folder.path)):
                folder.graph_copy = GraphCopy(document, [*lookups, *loaded])
            trainer, record = self._trainer(graph, traces, resumed, restored, folder.path)
            if is_first and self.overwrite:  # Only now, so that a mistake in the graph or the data loses nothing.
                folder.clear()
                self.on_overwritten()
            if is_first:
                files.on_begun()
            if start := resumed or restored:  # The session can update in place only what it alone holds.
                start.tensors = {}
            try:
                with reporting as report:
                    return {**trainer.run(folder if is_first else None, record, report), "folder": str(folder.path)}
            except Diverged as failure:
                raise self._explained(failure, record) from None

    def _own_folder(self) -> Path | None:
        """The run that the model lies in, if that is to be resumed or replaced. `runs/NAME` may hold another one."""
        if not (self.resume or self.overwrite):
            return None
        graph = Path(self.files.given_path)
        return self.files.folder or (graph.parent if graph.name == TABLE_GRAPH and saved_graph(graph.parent) else None)

    def _claim(self, folder: RunFolder) -> Checkpoint | None:
        if self.overwrite:
            if (weights := self.files.weights_path) and folder_of_run(weights).samefile(folder.path):
                help = "name the graph file to train it afresh, or choose another --out"
                raise TflError(
                    f"--overwrite would remove the weights that the run starts from, in {folder.path}",
                    help=help,
                    code="used-folder",
                )
            folder.require_replaceable()
        elif not self.resume:
            folder.refuse_if_used()
        GraphCopy.require_room(folder.path)
        return folder.resume() if self.resume else None

    def _trainer(
        self, graph: Graph, traces: Traces, resumed: Checkpoint | None, restored: Checkpoint | None, folder: Path
    ) -> tuple[Trainer, Record]:
        before, rate = record_of(resumed or restored), self.learning_rate
        if resumed and rate is None and (rate := before.get("learning_rate")) is not None:
            announce(f"using --learning-rate {rate}, as the run did")
        precision = self.precision
        if resumed and precision is None and (precision := before.get("precision")):
            announce(f"using --precision {precision}, as the run did")
        objective, overrides = build_objective(graph, rate), self.overrides
        if self.files.folder:
            overrides = overrides.as_in_run(before, graph.document.data_folder, "data", "validation")
        for warning in training_warnings(graph, objective):
            notify(warning)
        model = self._resumed_model(graph, resumed, folder) if resumed else self._fresh_model(graph)
        session = self.start(
            replace(model, traces=traces.given(rate)), precision=precision or objective.section.precision
        )
        if restored:
            job = plan_fine_tuning(session, objective, overrides, restored, not self.files.options.restore_skip, notify)
        else:
            job = plan_job(graph, objective, overrides, notify, session)
        if resumed and before.get("fold") != job.origins.get("fold"):
            message = f"the run in {folder} held out other examples than this one would"
            raise TflError(message, help="give the same --folds and data, or choose another --out", code="used-folder")
        base = self.base._asdict() if self.base else before.get("base") if resumed else None
        extras = {key: value for key, value in {"quantize": session.quantize, "base": base}.items() if value}
        compare_training(before, record := job.record(session.seed, rate) | {"precision": precision} | extras)
        for warning in job.unreached("warning"):
            notify(warning)
        return Trainer(job, session, resumed, self.checkpoint_every, self.check_numerics), record

    def _resumed_model(self, graph: Graph, resumed: Checkpoint, folder: Path) -> Model:
        state = {name: value for name, value in resumed.tensors.items() if name.startswith(OPTIMIZER_SCOPE)}
        variables = restored_variables(graph, self.files.completed(resumed, graph, folder), folder)
        model = Model(graph, state | variables, resumed.state["step"], record_of(resumed))
        self.note(f"resuming from step {model.step}")
        return model

    def _fresh_model(self, graph: Graph) -> Model:
        if self.files.folder:
            self.note(f"starting a new run from the weights of {self.files.weights_path}")
        opened = self.files.open(graph)
        return Model(graph, opened.weights, record=opened.record)

    def _explained(self, failure: Diverged, record: Record) -> TflError:
        command = ["tfl", "run", self.files.given_path, "--restore", str(failure.checkpoint)]
        command += ["--feed", str(failure.batch)] if failure.batch else []
        command += [word for name, text in record["set"].items() for word in ("--set", f"{name}={text}")]
        command += [word for root in self.files.roots for word in ("--root", str(root))]
        command += [word for name in self.plugins for word in ("--plugin", name)]
        command += ["--fetch", failure.loss, "--seed", str(record["seed"]), "--training", "--check-numerics"]
        failure.error.first.notes += (
            "the state before that step was saved, with its batch; a lower learning rate often helps",
        )
        failure.error.first.help = f"find the node that makes it with\n  {shlex.join(command)}"
        return failure.error
