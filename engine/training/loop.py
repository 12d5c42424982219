"""The training loop."""

from __future__ import annotations

import contextlib
import gc
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tfl.engine.graph.objective import LOSS_CHECK
from tfl.engine.model.restoring import as_model, average_slots, snapshot
from tfl.engine.model.run_record import Record
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import Array
from tfl.engine.program.world import World
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.runtime.state.sharded_optimizer import has_parts, with_parts_joined
from tfl.engine.training.data import Batch, Position, made_ahead
from tfl.engine.training.dataset_statistics import learn_variables
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.job import Job, training_mode
from tfl.engine.training.records import FolderRecorder, Recorder
from tfl.engine.training.steps import Averages, TrainingStep, evaluate, shared_out
from tfl.engine.training.stopping import Watch
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.diagnostics import TflError

_CHECKPOINT_SECONDS = 60
_SUMMARY_POINTS = 20  # About how often in a run TensorBoard gets summaries.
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
        self, job: Job, session: Session, replicas: World, checkpoint_every: int | None, resumed: Checkpoint | None
    ) -> None:
        """Each of `replicas` takes a share of each batch."""
        state, rule = resumed.state if resumed else {}, job.objective.section.early_stopping
        self.watch = Watch(rule, job.stopping_mode, resumed) if rule and job.stopping_mode else None
        if job.data.is_ragged:  # One compiled step for all sizes, whose bits do not depend on which came first.
            session.opening = Opening.ALL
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
                folder.unwritten = self.job.unwritten
                self.recorder = stack.enter_context(
                    contextlib.closing(FolderRecorder(folder, graph, session.step, self.total))
                )
            learn_variables(session, self.job.data)
            self._train(report)
            if not self._is_stopped() and not self.validation:
                self._validate_and_judge()
            last = self._snapshot()
            checkpoint = self.recorder.save(last)
            if self._is_stopped():
                raise Stopped(self.signal, session.step, checkpoint)
            values = {name: value for name, value in as_model(last).tensors.items() if name in graph.variables}
            best = self._best()
            model = self.recorder.finish(
                snapshot(graph, values, step=session.step, run=record, **self.job.lessons(), **best)
            )
        metrics = self.averages.means | self._whole_set_metrics()
        return {
            "steps": session.step,
            "loss": metrics.pop("loss", None),
            "metrics": metrics,
            "validation": (self.watch and (self.watch.last or self.watch.figures)) or self.validation,
            "examples_per_s": self._rate(),
            "device": session.device_name,
            "checkpoint": str(checkpoint),
            "model": str(model),
            "workers": self.ranks.size,
            **best,
        }

    def _best(self) -> dict[str, Any]:
        if self.watch is None:
            return {}
        step = self.watch.step if self.watch.figures and not self.watch.last else self.session.step
        return {"best_step": step, "stopped_early": self.session.step < self.total}

    def _whole_set_metrics(self) -> dict[str, float]:
        """Steps cannot measure these. Without validation data, the training data gives them at the end."""
        job = self.job
        if job.validation or len(job.objective.metrics) == len(dict(job.objective.section.metrics)):
            return {}
        with self._using_averages():
            figures = evaluate(self.session, job.data, job.batch_size, Mode()).figures
        return {name: value for name, value in figures.items() if name not in self.averages.means}

    @property
    def _is_over(self) -> bool:
        return self.watch is not None and self.watch.is_over

    def _rate(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    def _is_stopped(self) -> bool:
        (self.signal,) = self.ranks.largest(self._caught)
        return bool(self.signal)

    def _train(self, report: Callable[[Progress], None]) -> None:
        session, every = self.session, self.checkpoint_every
        first = session.step + 1
        saved = flushed = clock = time.perf_counter()
        if self.watch and self.position.offset == 0 and self.watch.judged < session.step:
            self._validate_and_judge()  # A signal cut this one short.
        for batch in () if self._is_stopped() or self._is_over else self._batches():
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
            self.validation = {}
            if self.position.offset == 0 or session.step == self.total:
                self._validate_and_judge()
            validation = self.validation or None
            self.recorder.log(session.step, epoch, values | {"learning_rate": self.step.learning_rate}, validation)
            report(Progress(session.step, self.total, epoch, self.averages.means, validation, self._rate()))
            clock = now if validation is None else time.perf_counter()
            # Ranks have their own clocks and signals, and must stop or save in the same step.
            is_due = session.step % every == 0 if every else now - saved > _CHECKPOINT_SECONDS
            self.signal, due = self.ranks.largest(self._caught, is_due)
            if self.signal or self._is_over:
                break
            if due or now - flushed > _FLUSH_SECONDS:
                self.recorder.flush()
                flushed = now
            if due and session.step < self.total:
                self._save()
                saved = now

    def _batches(self) -> Iterator[Batch]:
        """The batches up to the last step."""

        def in_order(position: Position) -> Iterator[Batch]:
            while True:
                yield from job.data.epoch(job.batch_size, position, seed, self.replicas)
                position = Position(position.epoch + 1)

        def sent_ahead(batch: Batch) -> Batch:
            if device := self.session.device:  # The first step chooses it.
                for value in batch.feeds.values():
                    device.send_ahead(value)
            return batch

        job, seed = self.job, self.session.seed if self.job.objective.section.shuffle else None
        try:
            left = max(0, self.total - self.session.step)
            yield from made_ahead(map(sent_ahead, itertools.islice(in_order(self.position), left)))
        except TflError:  # A damaged picture, say.
            self._save_after_failure()
            raise

    def _save_after_failure(self) -> None:
        """Saving variables that are spread over ranks takes them all, and the others may not have met this error."""
        if self.session.step and self.session.devices.world.size == 1 and not has_parts(self.session.variables):
            self._save()

    def _learn(self, batch: Batch) -> dict[str, float]:
        try:
            return self.step(batch.feeds, batch.share)
        except TflError as error:
            step, node = self.session.step + 1, error.first.node or ""
            if not node.startswith(LOSS_CHECK):
                error.first.notes += (f"in training step {step}",)
                self._save_after_failure()
                raise
            losses = {phase.update.node.args["loss"].name: phase.loss.name for phase in self.job.objective.phases}
            error.first.message = f"the loss is not finite in step {step}: {error.first.message.partition(': ')[2]}"
            checkpoint, feeds = self._save(), {ref.name: x for ref, x in self.job.data.take(batch.rows).items()}
            raise Diverged(
                error, losses[node], checkpoint, self.recorder.save_batch(feeds) if feeds else None
            ) from None

    def _validate_and_judge(self) -> None:
        """Sets `validation`, unless there is no such data or a signal comes."""
        job, session, watch = self.job, self.session, self.watch
        if job.validation is None:
            return
        mode = shared_out(Mode(), job.validation.columns, self.replicas)

        def changing() -> dict[str, Array]:
            names = job.graph.variables.keys() - job.unwritten
            return {name: value for name, value in session.values().items() if name in names}

        try:
            with self._using_averages():
                figures = evaluate(session, job.validation, job.batch_size, mode, self._is_stopped).figures
                self.validation = {} if self.signal else figures
                if watch and self.validation and self.position.offset:
                    watch.judge_last(figures)
                elif watch and self.validation and watch.judged < session.step:
                    watch.judge(session.step, figures, changing)
        except TflError:
            self._save_after_failure()
            raise

    @contextlib.contextmanager
    def _using_averages(self) -> Iterator[None]:
        """Under `use_ema` the model is the moving averages, so those are what is measured."""
        session, trained = self.session, self.session.variables
        if slots := average_slots(trained):
            values = session.values()
            session.variables = trained | {
                name: values[slot].astype(values[name].dtype) for name, slot in slots.items()
            }
        try:
            yield
        finally:
            session.variables = trained

    def _summarize(self, batch: Batch) -> None:
        refs = {name: self.job.graph.require(name, "summaries") for name, _ in self.job.objective.section.summaries}
        for fetches in self.step.fetches if refs else ():  # The training step, not this one, should choose the devices.
            self.session.prepare(fetches, batch.feeds, self.step.mode)
        results = self.session.evaluate(list(refs.values()), batch.feeds, commit=False) if refs else []
        self.recorder.summaries(self.session.step + 1, dict(zip(refs, results, strict=True)))

    def _snapshot(self) -> Checkpoint:
        session, values = self.session, with_parts_joined(self.session.values(), self.replicas)
        state = {"step": session.step, "seed": session.seed, "position": list(self.position), "run": self.record}
        if self.watch:
            state["stopping"], values = self.watch.state(), values | self.watch.tensors()
        return snapshot(self.job.graph, values, averages=vars(self.averages), **state, **self.job.lessons())

    def _save(self) -> Path:
        return self.recorder.save(self._snapshot())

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
