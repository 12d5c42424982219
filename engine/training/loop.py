"""The training loop."""

from __future__ import annotations

import contextlib
import gc
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tfl.engine.graph.objective import LOSS_CHECK
from tfl.engine.program.dims import ceil_div
from tfl.engine.runtime.describing import drawn_nodes, drawn_roots
from tfl.engine.runtime.lowering import Mode
from tfl.engine.runtime.restoring import MODEL, snapshot
from tfl.engine.runtime.session import Session
from tfl.engine.training.data import Batch, Position
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.job import Job
from tfl.engine.training.reports import RECORD_KEYS, curves_svg
from tfl.engine.training.steps import Averages, TrainingStep, evaluate
from tfl.graphio.checkpoint import write_checkpoint
from tfl.graphio.diagnostics import TflError
from tfl.graphio.events import EventFile
from tfl.graphio.files import write_text
from tfl.graphio.results import flattened, write_npz

_CHECKPOINT_SECONDS = 60
_SCALAR_POINTS = 1000  # About how often in a run TensorBoard gets scalars, and summaries.
_SUMMARY_POINTS = 20
_FLUSH_SECONDS = 5


class Progress(NamedTuple):
    step: int
    steps: int
    epoch: int
    values: dict[str, float]  # Means over the epoch so far.
    validation: dict[str, float] | None  # If this step ended with one.
    examples_per_s: float


@dataclass
class Stopped(Exception):
    """A signal ended training, after a checkpoint was saved."""

    signal: int
    step: int
    checkpoint: Path


@dataclass
class Diverged(Exception):
    """The loss was not finite. The state before that step, and its batch, were saved."""

    error: TflError
    loss: str
    checkpoint: Path
    batch: Path | None


class Trainer:
    def __init__(
        self, job: Job, session: Session, folder: RunFolder, checkpoint_every: int | None, state: dict[str, Any]
    ) -> None:
        """`state` is that of the checkpoint to go on from, or empty."""
        self.job, self.session, self.folder, self.checkpoint_every = job, session, folder, checkpoint_every
        self.position = Position(*state.get("position", ()))
        self.averages = Averages(**state.get("averages", {}))
        self.validation: dict[str, float] = {}
        self.step = TrainingStep(session, job.objective)
        self.signal = 0
        self.examples, self.seconds = 0, 0.0  # Apart from the first step, which compiles.
        session.step = state.get("step", 0)
        if self.position.offset + (job.data.fixed_batch_size or 1) > len(job.data):
            self.position = Position(self.position.epoch + 1)
        self.total = session.expected_steps = self._last_step()

    def _last_step(self) -> int:
        job, (epoch, offset) = self.job, self.position
        if job.epochs is None or epoch >= job.epochs:
            return job.steps or 0 if job.epochs is None else self.session.step
        left = len(job.data) - offset
        in_this_epoch = left // job.batch_size if job.data.fixed_batch_size else ceil_div(left, job.batch_size)
        return self.session.step + in_this_epoch + (job.epochs - epoch - 1) * job.steps_per_epoch

    def run(self, report: Callable[[Progress], None]) -> dict[str, Any]:
        session, folder = self.session, self.folder
        folder.open_metrics(session.step)
        with self._catching_signals(), contextlib.closing(EventFile(folder.path, session.step + 1)) as events:
            events.graph(drawn_nodes(self.job.graph, drawn_roots(self.job.graph)))
            self._train(events, report)
            checkpoint = self._save()
            if self.signal:
                raise Stopped(self.signal, session.step, checkpoint)
            self.validation = self.validation or self._validate() or {}
            values = {name: value for name, value in session.values().items() if name in self.job.graph.variables}
            write_checkpoint(
                folder.path / MODEL, snapshot(self.job.graph, values, step=session.step, classes=self.job.classes)
            )
            write_text(folder.path / "curves.svg", curves_svg(record for record, _ in folder.records()))
        metrics = self.averages.means
        return {
            "steps": session.step,
            "loss": metrics.pop("loss", None),
            "metrics": metrics,
            "validation": self.validation,
            "examples_per_s": self._rate(),
            "device": (session.device or session.devices.host).name,
            "checkpoint": str(checkpoint),
            "model": str(folder.path / MODEL),
        }

    def _rate(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    def _train(self, events: EventFile, report: Callable[[Progress], None]) -> None:
        session = self.session
        first = session.step + 1
        saved = flushed = clock = time.perf_counter()
        for batch in self._batches():
            if self.signal:
                break
            if session.step % ceil_div(self.total, _SUMMARY_POINTS) == 0 or session.step + 1 == self.total:
                self._summarize(events, batch)
            values, epoch = self._learn(batch), self.position.epoch
            if session.step == first:
                gc.freeze()  # The graph and its plans stay for good. What steps leave behind should go promptly.
                gc.set_threshold(2000)
            if self.position.offset == 0:
                self.averages = Averages()
            self.averages.add(values, batch.size)
            self.position, now = batch.after, time.perf_counter()
            if session.step <= first + 1:
                self.examples, self.seconds = 0, 0.0
            self.examples, self.seconds = self.examples + batch.size, self.seconds + now - clock
            validation = self._validate() if self.position.offset == 0 or session.step == self.total else None
            self.validation = validation or {}
            self._log(events, epoch, values, validation)
            report(Progress(session.step, self.total, epoch + 1, self.averages.means, validation, self._rate()))
            clock = now if validation is None else time.perf_counter()
            due = (
                session.step % self.checkpoint_every == 0
                if self.checkpoint_every
                else now - saved > _CHECKPOINT_SECONDS
            )
            if due or now - flushed > _FLUSH_SECONDS:
                events.flush()
                flushed = now
            if due and session.step < self.total:
                self._save()
                saved = now

    def _batches(self) -> Iterator[Batch]:
        """The batches up to the last step. Each is made ready while the one before it is being used."""

        def in_order(position: Position) -> Iterator[Batch]:
            while True:
                yield from job.data.epoch(
                    job.batch_size, position, self.session.seed if job.objective.section.shuffle else None
                )
                position = Position(position.epoch + 1)

        job, batches = self.job, in_order(self.position)
        with ThreadPoolExecutor(1) as worker:
            coming = worker.submit(next, batches)
            for _ in range(self.session.step, self.total):
                batch, coming = coming.result(), worker.submit(next, batches)
                yield batch

    def _learn(self, batch: Batch) -> dict[str, float]:
        try:
            return self.step(batch.feeds)
        except TflError as error:
            checks = {phase.update.node.args["loss"].name: phase.loss.name for phase in self.job.objective.phases}
            if not (error.first.node or "").startswith(LOSS_CHECK):
                error.first.notes += (f"in training step {self.session.step + 1}",)
                if self.session.step:
                    self._save()
                raise
            loss, path = checks[error.first.node or ""], self.folder.path / "failed-batch.npz"
            error.first.message = (
                f"the loss is not finite in step {self.session.step + 1}: {error.first.message.partition(': ')[2]}"
            )
            checkpoint = self._save()
            if batch.feeds:
                write_npz(path, {ref.name: value for ref, value in batch.feeds.items()})
            raise Diverged(error, loss, checkpoint, path if batch.feeds else None) from None

    def _validate(self) -> dict[str, float] | None:
        if self.job.validation is None:
            return None
        averages = evaluate(self.session, self.job.validation, self.job.batch_size, Mode(), lambda: self.signal)
        return None if self.signal else averages.means

    def _summarize(self, events: EventFile, batch: Batch) -> None:
        refs = {name: self.job.graph.require(name, "summaries") for name, _ in self.job.objective.section.summaries}
        results = self.session.evaluate(list(refs.values()), batch.feeds, commit=False) if refs else []
        for name, values in flattened(dict(zip(refs, results, strict=True))).items():
            if values.dtype.kind != "T":
                events.tensor(self.session.step + 1, name, values, may_be_images=name not in self.job.graph.variables)

    def _log(
        self, events: EventFile, epoch: int, values: dict[str, float], validation: dict[str, float] | None
    ) -> None:
        step = self.session.step
        scalars = {f"metrics/{name}" if name in RECORD_KEYS else name: value for name, value in values.items()}
        scalars["learning_rate"] = self.step.learning_rate
        self.folder.log(
            {"step": step, "epoch": epoch + 1, **scalars, **({"validation": validation} if validation else {})}
        )
        if validation or step == self.total or step % ceil_div(self.total, _SCALAR_POINTS) == 0:
            events.scalars(step, scalars | {f"validation/{name}": value for name, value in (validation or {}).items()})

    def _save(self) -> Path:
        session = self.session
        state = {
            "step": session.step,
            "seed": session.seed,
            "position": list(self.position),
            "classes": self.job.classes,
        }
        return self.folder.save(snapshot(self.job.graph, session.values(), averages=vars(self.averages), **state))

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM lets the step end, so that it can be saved. A second Ctrl-C does not wait."""

        def note(number: int, frame: object) -> None:
            if self.signal == number == signal.SIGINT and time.monotonic() - noted[0] > 1:
                raise KeyboardInterrupt
            self.signal, noted[0] = self.signal or number, noted[0] or time.monotonic()

        noted = [0.0]
        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
