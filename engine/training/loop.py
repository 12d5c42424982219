"""The training loop."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tfl.engine.graph.nodes import Ref
from tfl.engine.graph.objective import LOSS_CHECK
from tfl.engine.inference.batches import made_ahead
from tfl.engine.inference.dataset import Batch, Position
from tfl.engine.inference.evaluation import Averages, evaluate, shared_out
from tfl.engine.model.run_record import Record
from tfl.engine.model.saving import first_not_finite, snapshot
from tfl.engine.model.training_folder import as_model, average_slots
from tfl.engine.program.dims import ceil_div, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.session import Session
from tfl.engine.runtime.state.sharded_optimizer import has_parts, with_parts_joined
from tfl.engine.training.dataset_statistics import learn_variables
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.job import Job, naming_all_faults
from tfl.engine.training.records import FolderRecorder, Recorder
from tfl.engine.training.steps import TrainingStep, training_mode
from tfl.engine.training.stopping import Watch
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.tensors.file_bytes import mapping_of
from tfl.graphio.diagnostics import TflError
from tfl.graphio.input_watch import require_unchanged, watching_inputs
from tfl.graphio.signals import Postponed, handling_endings

_CHECKPOINT_SECONDS = 60
_SUMMARY_POINTS = 20  # About how often in a run TensorBoard gets summaries.
_FLUSH_SECONDS = 5
_MANY_WEIGHTS = 2**22


class Progress(NamedTuple):
    step: int
    steps: int
    epoch: int
    values: dict[str, float]  # Means over the epoch so far.
    validation: dict[str, float] | None  # If this step ended with one.
    examples_per_s: float
    tokens_per_s: float | None = None  # Of a language model.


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


class Spoilt(TflError):
    """A step has left a variable that is not finite, so nothing more was saved."""


def _changing(job: Job, quantizes: bool) -> tuple[str, ...]:
    """The variables that training writes, if validation would quantize them, or keep a large packed copy."""
    refs = {name: Ref(node) for name, node in job.graph.variables.items() if name not in job.unwritten}
    sizes = (math.prod(declared_shape(ref) or ()) for ref in refs.values())
    return tuple(refs) if quantizes or sum(size for size in sizes if not is_symbolic(size)) >= _MANY_WEIGHTS else ()


class Trainer:
    def __init__(
        self, job: Job, session: Session, resumed: Checkpoint | None, checkpoint_every: int | None, check_numerics: bool
    ) -> None:
        state, rule = resumed.state if resumed else {}, job.objective.section.early_stopping
        self.watch = Watch(rule, job.stopping_mode, resumed) if rule and job.stopping_mode else None
        self.job, self.session, self.checkpoint_every = job, session, checkpoint_every
        session.changing = _changing(job, bool(session.quantize))
        self.replicas = session.devices.replicas  # Each takes a share of each batch.
        self.ranks = max(self.replicas, session.devices.world, key=lambda world: world.size)
        self.recorder = Recorder()
        self.record: Record = {}
        self.position = Position(*state.get("position", ()))
        self.averages = Averages(**state.get("averages", {}))
        self.validation: dict[str, float] = {}
        mode = training_mode(job.objective)._replace(check_numerics=check_numerics)
        self.step = TrainingStep(session, job.objective, shared_out(mode, job.data.columns, self.replicas))
        self.signal = 0  # Once all ranks know of it.
        self._caught = Postponed()
        self.examples, self.tokens, self.seconds = 0, 0, 0.0  # Apart from the first step, which compiles.
        if self.position.offset + (job.batch_size if job.has_whole_batches else 1) > len(job.data):
            self.position = Position(self.position.epoch + 1)
        self.total = self._last_step()
        job.require_an_update(self.total)

    @property
    def done(self) -> int:
        return self.session.state.step

    def _last_step(self) -> int:
        job, (epoch, offset) = self.job, self.position
        if job.epochs is None or epoch >= job.epochs:
            return job.steps or 0 if job.epochs is None else self.done
        left = len(job.data) - offset
        in_this_epoch = left // job.batch_size if job.has_whole_batches else ceil_div(left, job.batch_size)
        return self.done + in_this_epoch + (job.epochs - epoch - 1) * job.steps_per_epoch

    def run(self, folder: RunFolder | None, record: Record, report: Callable[[Progress], None]) -> dict[str, Any]:
        """Only the first rank has a `folder`."""
        session, graph, self.record = self.session, self.job.graph, record
        # Ragged batches get one compiled step for all sizes, whose bits do not depend on which came first.
        expecting = session.expecting(self.total, Opening.ALL if self.job.data.is_ragged else None)
        with handling_endings(self._caught), expecting, contextlib.ExitStack() as stack:
            if folder:
                folder.spare_model(max(self.total, self.done))
                folder.unwritten = self.job.unwritten
                self.recorder = stack.enter_context(
                    contextlib.closing(FolderRecorder(folder, graph, session.traces, self.done, self.total))
                )
            with naming_all_faults(self.job.data, self.job.validation):
                learn_variables(session, self.job.data)
            self._measure_best_again()
            self._train(report)
            if not self._is_stopped() and not self.validation:
                self._validate_and_judge()
            last = self._snapshot()
            checkpoint = self.recorder.save(last)
            values = {name: value for name, value in as_model(last).tensors.items() if name in graph.variables}
            metrics, best, tested = self._training_figures(values), self._best(), self._test(values)
            if self._is_stopped():
                raise Stopped(self.signal, self.done, checkpoint)
            validation = (self.watch and (self.watch.last or self.watch.figures)) or self.validation
            figures = {"figures": validation or dict(metrics), "validated": bool(validation)}
            model = self.recorder.finish(
                snapshot(graph, values, self._borrowed, step=self.done, run=record, **figures, **best)
            )
        return {
            "steps": self.done,
            "loss": metrics.pop("loss", None),
            "metrics": metrics,
            "validation": validation,
            **self._rates(),
            "device": session.device_name,
            "checkpoint": str(checkpoint),
            "model": str(model),
            "workers": self.ranks.size,
            **best,
            **tested,
        }

    def _test(self, model: Mapping[str, Array]) -> dict[str, Any]:
        if self.job.test is None:
            return {}
        with self._using(model):
            found = evaluate(self.session, self.job.test, self.job.batch_size, stop=self._is_stopped)
        return {"tested": found.examples, "test": found.figures}

    def _best(self) -> dict[str, Any]:
        if self.watch is None:
            return {}
        step = self.watch.step if self.watch.figures and not self.watch.last else self.done
        return {"best_step": step, "stopped_early": self.done < self.total}

    def _training_figures(self, model: Mapping[str, Array]) -> dict[str, float]:
        """Means over the last epoch's steps. Metrics that are no means are the model's, on that epoch's examples."""
        job, (epoch, offset) = self.job, self.position
        names = {name for name in dict(job.objective.section.metrics) if name in job.pooled and name != "loss"}
        names -= names - job.objective.metrics.keys() if job.validation else set()  # Those are for validation alone.
        if not names or self._is_stopped():
            return self.averages.means
        seen = replace(job.data, rows=job.data.order(epoch, self._shuffling_seed)[:offset]) if offset else job.data
        with self._using(model):
            figures = evaluate(self.session, seen, job.batch_size, stop=self._is_stopped).figures
        return self.averages.means | {name: value for name, value in figures.items() if name in names}

    @property
    def _shuffling_seed(self) -> int | None:
        return self.session.seed if self.job.objective.section.shuffle else None

    @property
    def _is_over(self) -> bool:
        return self.watch is not None and self.watch.is_over

    def _rates(self) -> dict[str, float]:
        counts = {"examples_per_s": self.examples} | (
            {"tokens_per_s": self.tokens} if self.job.data.next_tokens else {}
        )
        return {name: count / self.seconds if self.seconds else 0.0 for name, count in counts.items()}

    @property
    def _borrowed(self) -> set[str]:
        """The variables that a base model has, so that they are not saved."""
        return self.job.unwritten if "base" in self.record else set()

    def _is_stopped(self) -> bool:
        (self.signal,) = self.ranks.largest(self._caught.number)
        return bool(self.signal)

    def _train(self, report: Callable[[Progress], None]) -> None:
        every, first = self.checkpoint_every, self.done + 1
        saved = flushed = clock = time.perf_counter()
        if self.watch and self.position.offset == 0 and self.watch.judged < self.done:
            self._validate_and_judge()  # A signal cut this one short.
        for batch in () if self._is_stopped() or self._is_over else self._batches():
            if self.done % ceil_div(self.total, _SUMMARY_POINTS) == 0 or self.done + 1 == self.total:
                self._summarize(batch)
            values, epoch = self._learn(batch), self.position.epoch + 1
            if self.position.offset == 0:
                self.averages = Averages()
            self.averages.add(values, self.job.data.weight_of(batch.rows))
            self.position, now = batch.after, time.perf_counter()
            if self.done <= first + 1:
                self.examples, self.tokens, self.seconds = 0, 0, 0.0
            self.examples, self.seconds = self.examples + len(batch.rows), self.seconds + now - clock
            self.tokens += int(texts.lengths[batch.rows].sum()) if (texts := self.job.data.next_tokens) else 0
            self.validation = {}
            if self.position.offset == 0 or self.done == self.total:
                self._validate_and_judge()
            validation = self.validation or None
            self.recorder.log(self.done, epoch, values | {"learning_rate": self.step.learning_rate}, validation)
            try:
                report(Progress(self.done, self.total, epoch, self.averages.means, validation, **self._rates()))
            except Exception:  # A program's callback.
                self._save_after_failure()
                raise
            clock = now if validation is None else time.perf_counter()
            # Ranks have their own clocks and signals, and must stop or save in the same step.
            is_due = self.done % every == 0 if every else now - saved > _CHECKPOINT_SECONDS
            self.signal, due = self.ranks.largest(self._caught.number, is_due)
            if self.signal or self._is_over:
                break
            if due or now - flushed > _FLUSH_SECONDS:
                self.recorder.flush()
                flushed = now
            if due and self.done < self.total:
                self._save()
                saved = now

    def _batches(self) -> Iterator[Batch]:
        """The batches up to the last step."""

        def in_order(position: Position) -> Iterator[Batch]:
            while True:
                yield from job.data.epoch(job.batch_size, position, seed, self.replicas, job.has_whole_batches)
                position = Position(position.epoch + 1)

        def sent_ahead(batch: Batch) -> Batch:
            if device := self.session.device:  # The first step chooses it.
                for value in batch.feeds.values():
                    device.send_ahead(value)
            return batch

        job, seed = self.job, self._shuffling_seed
        with self._reading():
            left = max(0, self.total - self.done)
            yield from made_ahead(map(sent_ahead, itertools.islice(in_order(self.position), left)))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with naming_all_faults(self.job.data, self.job.validation):
            try:
                yield
            except TflError:  # A damaged picture, say.
                self._save_after_failure()
                raise

    def _save_after_failure(self) -> None:
        """Saving variables that are spread over ranks takes them all, and the others may not have met this error."""
        if self.done and self.session.devices.world.size == 1 and not has_parts(self.session.state.variables):
            self._save()

    def _learn(self, batch: Batch) -> dict[str, float]:
        # Folds differ in the size of their last batches, and one compiled step serves them all.
        is_open = self.job.test is not None and len(batch.rows) < self.job.batch_size
        try:
            with self.session.expecting(None, Opening.ALL) if is_open else contextlib.nullcontext():
                return self.step(batch.feeds, batch.share)
        except TflError as error:
            step, node = self.done + 1, error.first.node or ""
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

        def changing() -> dict[str, Array]:
            values = session.values(without=job.unwritten)
            return {name: value for name, value in values.items() if name in job.graph.variables}

        with self._reading(), self._using(self._moving_averages()):
            self.validation = figures = evaluate(session, job.validation, job.batch_size, stop=self._is_stopped).figures
            if watch and figures and self.position.offset:
                watch.judge_last(figures)
            elif watch and figures and watch.judged < self.done:
                watch.judge(self.done, figures, changing)

    def _measure_best_again(self) -> None:
        """A resumed run may have other validation data, or other metrics."""
        if self.watch and self.watch.figures and self.job.validation:
            with self._using(self.watch.variables):
                found = evaluate(self.session, self.job.validation, self.job.batch_size, stop=self._is_stopped)
            if found.figures:
                self.watch.measure_again(found.figures, self.done)

    def _moving_averages(self) -> dict[str, Array]:
        """Under `use_ema` they are the model, so they are what is measured."""
        slots = average_slots(self.session.state.variables)
        values = self.session.values() if slots else {}
        return {name: values[slot].astype(values[name].dtype, copy=False) for name, slot in slots.items()}

    @contextlib.contextmanager
    def _using(self, values: Mapping[str, Array]) -> Iterator[None]:
        trained = self.session.state
        if values:
            self.session.state = trained.fork()
            self.session.state.variables |= values
        try:
            yield
        finally:
            self.session.state = trained

    def _summarize(self, batch: Batch) -> None:
        refs = {name: self.job.graph.require(name, "summaries") for name, _ in self.job.objective.section.summaries}
        for fetches in self.step.fetches if refs else ():  # The training step, not this one, should choose the devices.
            self.session.prepare(fetches, batch.feeds, self.step.mode)
        chosen = self.session.device
        results = self.session.evaluate(list(refs.values()), batch.feeds, commit=False) if refs else []
        self.session.device = chosen
        self.recorder.summaries(self.done + 1, dict(zip(refs, results, strict=True)))

    def _snapshot(self) -> Checkpoint:
        session, graph = self.session, self.job.graph
        with watching_inputs():  # The variables are worth saving even if the data has changed, since no step used that.
            values = with_parts_joined(session.values(without=self._borrowed), self.replicas)
        require_unchanged(map(mapping_of, values.values()))
        if name := first_not_finite(graph, values, values.keys() - self.job.unwritten):
            message = f"by step {self.done}, training has put NaN or an infinity into {name}, so that was not saved"
            raise Spoilt(message, help="resume with check_numerics, to find the node that makes it", code="not-finite")
        state = {"step": self.done, "seed": session.seed, "position": list(self.position), "run": self.record}
        if self.watch:
            state["stopping"], values = self.watch.state(), values | self.watch.tensors()
        return snapshot(graph, values, self._borrowed, averages=vars(self.averages), **state)

    def _save(self) -> Path:
        return self.recorder.save(self._snapshot())
