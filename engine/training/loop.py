"""The training loop."""

from __future__ import annotations

import contextlib
import gc
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tfl.engine.graph.objective import LOSS_CHECK
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.world import World
from tfl.engine.runtime.run_record import Record
from tfl.engine.runtime.session import Session
from tfl.engine.runtime.snapshots import snapshot
from tfl.engine.runtime.step_program import Mode
from tfl.engine.training.data import Batch, Position
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.job import Job, training_mode
from tfl.engine.training.records import FolderRecorder, Recorder
from tfl.engine.training.steps import Averages, TrainingStep, evaluate, shared_out
from tfl.graphio.diagnostics import TflError

_CHECKPOINT_SECONDS = 60
_SUMMARY_POINTS = 20  # About how often in a run TensorBoard gets summaries.
_FLUSH_SECONDS = 5
_MOST_AHEAD, _AHEAD_BYTES = 15, 2**21  # Batches made together, since each hand-over between threads takes time.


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
        self, job: Job, session: Session, replicas: World, checkpoint_every: int | None, state: dict[str, Any]
    ) -> None:
        """`state` is that of the checkpoint to go on from, or empty. Each of `replicas` takes a share of each batch."""
        self.job, self.session, self.replicas, self.checkpoint_every = job, session, replicas, checkpoint_every
        self.ranks = max(replicas, session.devices.world, key=lambda world: world.size)
        self.recorder = Recorder()
        self.record: Record = {}
        self.position = Position(*state.get("position", ()))
        self.averages = Averages(**state.get("averages", {}))
        self.validation: dict[str, float] = {}
        self.step = TrainingStep(
            session, job.objective, shared_out(training_mode(job.objective), job.data.columns, replicas)
        )
        self.signal = 0  # Once all ranks know of it.
        self._caught = 0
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

    def run(self, folder: RunFolder | None, record: Record, report: Callable[[Progress], None]) -> dict[str, Any]:
        """Only the first rank has a `folder`."""
        session, graph, self.record = self.session, self.job.graph, record
        with self._catching_signals(), contextlib.ExitStack() as stack:
            if folder:
                folder.spare_model(max(self.total, session.step))
                self.recorder = stack.enter_context(
                    contextlib.closing(FolderRecorder(folder, graph, session.step, self.total))
                )
            self._train(report)
            checkpoint = self._save()
            if self._is_stopped():
                raise Stopped(self.signal, session.step, checkpoint)
            self.validation = self.validation or self._validate() or {}
            values = {name: value for name, value in session.values().items() if name in graph.variables}
            model = self.recorder.finish(
                snapshot(graph, values, step=session.step, classes=self.job.classes, run=record)
            )
        metrics = self.averages.means
        return {
            "steps": session.step,
            "loss": metrics.pop("loss", None),
            "metrics": metrics,
            "validation": self.validation,
            "examples_per_s": self._rate(),
            "device": session.device_name,
            "checkpoint": str(checkpoint),
            "model": str(model),
            "workers": self.ranks.size,
        }

    def _rate(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    def _is_stopped(self) -> bool:
        (self.signal,) = self.ranks.largest(self._caught)
        return bool(self.signal)

    def _train(self, report: Callable[[Progress], None]) -> None:
        session, every = self.session, self.checkpoint_every
        first = session.step + 1
        saved = flushed = clock = time.perf_counter()
        for batch in () if self._is_stopped() else self._batches():
            if session.step % ceil_div(self.total, _SUMMARY_POINTS) == 0 or session.step + 1 == self.total:
                self._summarize(batch)
            values, epoch = self._learn(batch), self.position.epoch + 1
            if session.step == first:
                gc.freeze()  # The graph and its plans stay for good. What steps leave behind should go promptly.
                gc.set_threshold(2000)
            if self.position.offset == 0:
                self.averages = Averages()
            self.averages.add(values, len(batch.rows))
            self.position, now = batch.after, time.perf_counter()
            if session.step <= first + 1:
                self.examples, self.seconds = 0, 0.0
            self.examples, self.seconds = self.examples + len(batch.rows), self.seconds + now - clock
            validation = self._validate() if self.position.offset == 0 or session.step == self.total else None
            self.validation = validation or {}
            self.recorder.log(session.step, epoch, values | {"learning_rate": self.step.learning_rate}, validation)
            report(Progress(session.step, self.total, epoch, self.averages.means, validation, self._rate()))
            clock = now if validation is None else time.perf_counter()
            # Ranks have their own clocks and signals, and must stop or save in the same step.
            is_due = session.step % every == 0 if every else now - saved > _CHECKPOINT_SECONDS
            self.signal, due = self.ranks.largest(self._caught, is_due)
            if self.signal:
                break
            if due or now - flushed > _FLUSH_SECONDS:
                self.recorder.flush()
                flushed = now
            if due and session.step < self.total:
                self._save()
                saved = now

    def _batches(self) -> Iterator[Batch]:
        """The batches up to the last step. The next few are made ready while these are being used."""

        def in_order(position: Position) -> Iterator[Batch]:
            while True:
                yield from job.data.epoch(job.batch_size, position, seed, self.replicas)
                position = Position(position.epoch + 1)

        def some() -> list[Batch]:
            first = list(itertools.islice(batches, 1))
            nbytes = sum(value.nbytes for batch in first for value in batch.feeds.values())
            return [*first, *itertools.islice(batches, min(_MOST_AHEAD, _AHEAD_BYTES // max(nbytes, 1)))]

        job, seed = self.job, self.session.seed if self.job.objective.section.shuffle else None
        batches = itertools.islice(in_order(self.position), max(0, self.total - self.session.step))
        with ThreadPoolExecutor(1) as worker:
            coming = worker.submit(some)
            while ready := coming.result():
                coming = worker.submit(some)
                yield from ready

    def _learn(self, batch: Batch) -> dict[str, float]:
        try:
            return self.step(batch.feeds, batch.share)
        except TflError as error:
            step, node = self.session.step + 1, error.first.node or ""
            if not node.startswith(LOSS_CHECK):
                error.first.notes += (f"in training step {step}",)
                # Saving a split step's variables takes all ranks, and the others may not have met this error.
                if step > 1 and self.session.devices.world.size == 1:
                    self._save()
                raise
            losses = {phase.update.node.args["loss"].name: phase.loss.name for phase in self.job.objective.phases}
            error.first.message = f"the loss is not finite in step {step}: {error.first.message.partition(': ')[2]}"
            checkpoint, feeds = self._save(), {ref.name: x for ref, x in self.job.data.take(batch.rows).items()}
            raise Diverged(
                error, losses[node], checkpoint, self.recorder.save_batch(feeds) if feeds else None
            ) from None

    def _validate(self) -> dict[str, float] | None:
        if (data := self.job.validation) is None:
            return None
        mode = shared_out(Mode(), data.columns, self.replicas)
        averages = evaluate(self.session, data, self.job.batch_size, mode, self._is_stopped)
        return None if self.signal else averages.means

    def _summarize(self, batch: Batch) -> None:
        refs = {name: self.job.graph.require(name, "summaries") for name, _ in self.job.objective.section.summaries}
        for fetches in self.step.fetches if refs else ():  # The training step, not this one, should choose the devices.
            self.session.prepare(fetches, batch.feeds, self.step.mode)
        results = self.session.evaluate(list(refs.values()), batch.feeds, commit=False) if refs else []
        self.recorder.summaries(self.session.step + 1, dict(zip(refs, results, strict=True)))

    def _save(self) -> Path:
        session = self.session
        state = {
            "step": session.step,
            "seed": session.seed,
            "position": list(self.position),
            "classes": self.job.classes,
            "run": self.record,
        }
        return self.recorder.save(snapshot(self.job.graph, session.values(), averages=vars(self.averages), **state))

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM lets the step end, so that it can be saved. A second Ctrl-C does not wait."""

        def note(number: int, frame: object) -> None:
            if self._caught == number == signal.SIGINT and time.monotonic() - noted[0] > 1:
                raise KeyboardInterrupt
            self._caught, noted[0] = self._caught or number, noted[0] or time.monotonic()

        noted = [0.0]
        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
