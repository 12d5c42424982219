"""Trains a graph with several settings, one after another, and finds the best."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import shutil
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tfl.engine.graph.objective import LOSS_CHECK, require_train_section
from tfl.engine.model.model import built_afresh
from tfl.engine.model.training_folder import CHECKPOINTS, GRAPH, SWEEP_INDEX
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.loop import Progress, Spoilt
from tfl.engine.training.records import logged_curves
from tfl.engine.training.search_spaces import BATCH_SIZE, LEARNING_RATE, Settings, Space, suggester
from tfl.engine.training.stopping import deciding_figure
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.settings import optional_settings
from tfl.graphio.diagnostics import TflError
from tfl.graphio.writer import write_text

FINISHED, DROPPED, DIVERGED, RUNNING = "finished", "dropped", "diverged", "unfinished"
_LEAST_EPOCHS = 4  # Before a trial may be dropped.


@dataclass
class Trial:
    settings: Settings
    state: str = RUNNING
    value: float | None = None  # The best figure that it has reached.


class Outcome(NamedTuple):
    figure: str
    trials: dict[Path, Trial]
    best: Path


class _Hopeless(Exception):
    def __init__(self, value: float) -> None:
        self.value = value


class Sweep:
    """The folder has a run for each trial, and an index of their settings, from which a killed sweep goes on."""

    def __init__(self, run: TrainingRun, spaces: Mapping[str, Space], count: int | None, drops: bool) -> None:
        """Without a `count` of trials, it tries the whole grid."""
        run.require_untrained("a sweep")
        self.run, self.spaces, self.count, self.drops = run, spaces, count, drops
        document = run.files.configure(run.files.as_written(), run.files.checkpoint)
        for name in spaces.keys() - {LEARNING_RATE, BATCH_SIZE}:
            for text in spaces[name].values:  # So that a mistyped value is found before any training.
                document.replace_node(name, text)
        section = require_train_section(graph := built_afresh(document).graph)
        if not (section.validation or section.held_out_share or run.overrides.validation):
            help = "add validation under train, such as validation: 0.2"
            raise TflError("a sweep compares trials on the validation data, and there is none", section.location, help)
        self.figure, self.sign = deciding_figure(graph)
        self.out = run.out or run.usual_folder(f"{document.name}-sweep")
        self.trials: list[Trial] = []

    def folder(self, trial: Trial) -> Path:
        return self.out / f"trial-{next(i for i, other in enumerate(self.trials, 1) if other is trial):03d}"

    def search(self, reporting: Callable[[], Reporting]) -> Outcome:
        with RunFolder(self.out, 0).locked(has_checkpoints=False):
            self._open_index()
            for trial in self._coming():
                self._save()
                described = " ".join(f"{name}={text}" for name, text in trial.settings.items())
                self.run.note(f"{self.folder(trial).name}: {described}")
                self._try(trial, reporting)
                self._save()
        finished = [trial for trial in self.trials if trial.state == FINISHED and trial.value is not None]
        if not finished:
            raise TflError("every trial diverged", help="try lower learning rates", code="not-finite")
        best = min(finished, key=lambda trial: self.sign * (trial.value or 0))
        return Outcome(self.figure, {self.folder(trial): trial for trial in self.trials}, self.folder(best))

    @property
    def _shared(self) -> dict[str, Any]:
        """What all the trials have in common, and so must be the same when the sweep is resumed."""
        run, files = self.run, self.run.files
        text = hashlib.sha256(files.as_written().source.text.encode()).hexdigest()[:16]
        return {
            "graph": text,
            "--set": dict(files.options.replacements),
            "--seed": files.options.seed,
            "--epochs": run.overrides.epochs,
            "--steps": run.overrides.steps,
            "varied settings": sorted(self.spaces),
        }

    def _open_index(self) -> None:
        index = optional_settings(self.out / SWEEP_INDEX)
        if self.run.overwrite:
            for number in range(1, len(index.get("trials", ())) + 1):
                RunFolder(path := self.out / f"trial-{number:03d}", 0).clear()
                shutil.rmtree(path / GRAPH, ignore_errors=True)
                for folder in (path / CHECKPOINTS, path):
                    with contextlib.suppress(OSError):  # It holds a file of the user's.
                        folder.rmdir()
        elif index and not self.run.resume:
            help = "go on with --resume, replace it with --overwrite, or choose another --out"
            raise TflError(f"{self.out} already holds a sweep", help=help, code="used-folder")
        elif index:
            if changed := [key for key, value in self._shared.items() if index.get(key) != value]:
                message = f"the sweep in {self.out} differs from this one in its {changed[0]}"
                raise TflError(message, help="start it as before, or choose another --out", code="used-folder")
            with parsing(str(self.out / SWEEP_INDEX)):
                self.trials = [Trial(**entry) for entry in index["trials"]]

    def _save(self) -> None:
        index = self._shared | {"trials": list(map(vars, self.trials))}
        write_text(self.out / SWEEP_INDEX, json.dumps(index, indent=1) + "\n", is_update=True)

    def _coming(self) -> Iterator[Trial]:
        yield from [trial for trial in self.trials if trial.state == RUNNING]
        for settings in self._grid() if self.count is None else self._suggested(self.count):
            self.trials.append(Trial(settings))
            yield self.trials[-1]

    def _grid(self) -> list[Settings]:
        values = itertools.product(*(space.listed() for space in self.spaces.values()))
        grid, tried = (dict(zip(self.spaces, one, strict=True)) for one in values), [t.settings for t in self.trials]
        return [settings for settings in grid if settings not in tried]

    def _suggested(self, count: int) -> Iterator[Settings]:
        suggest = suggester(self.spaces, self.run.files.options.seed or 0)
        while len(self.trials) < count:
            history = [(t.settings, None if t.value is None else self.sign * t.value) for t in self.trials]
            if (settings := suggest(history)) is None:
                return
            yield settings

    def _try(self, trial: Trial, reporting: Callable[[], Reporting]) -> None:
        settings = dict(trial.settings)
        rate, size = settings.pop(LEARNING_RATE, None), settings.pop(BATCH_SIZE, None)
        run = replace(self.run.again(settings), out=self.folder(trial), resume=True, overwrite=False)
        run.learning_rate = float(rate) if rate else run.learning_rate
        run.overrides = replace(run.overrides, batch_size=int(size)) if size else run.overrides
        try:
            value = run.run(self._judging(trial, reporting))["validation"][self.figure]
            trial.state, trial.value = (FINISHED, value) if math.isfinite(value) else (DIVERGED, None)
        except _Hopeless as stop:
            trial.state, trial.value = DROPPED, stop.value if math.isfinite(stop.value) else None
        except TflError as error:
            if not isinstance(error, Spoilt) and not (error.first.node or "").startswith(LOSS_CHECK):
                raise
            trial.state = DIVERGED

    @contextlib.contextmanager
    def _judging(self, trial: Trial, reporting: Callable[[], Reporting]) -> Iterator[Callable[[Progress], None]]:
        """A trial is hopeless if it is worse than the finished ones' median was after half as many epochs."""
        others = [self._curve(other) for other in self.trials if other.state == FINISHED and self.drops]
        own = self._curve(trial)  # Of a trial that was killed.

        def judge(progress: Progress) -> None:
            report(progress)
            if progress.validation and progress.step < progress.steps:
                own[progress.epoch - 1 :] = [self.sign * progress.validation[self.figure]]
                half = progress.epoch // 2
                if (
                    others
                    and progress.epoch >= _LEAST_EPOCHS
                    and _best(own) > statistics.median(_best(c[:half]) for c in others)
                ):
                    raise _Hopeless(self.sign * _best(own))

        with reporting() as report:
            yield judge

    def _curve(self, trial: Trial) -> list[float]:
        """Its figure after each epoch, such that less is better."""
        lines = logged_curves(RunFolder(self.folder(trial), 0)).get(self.figure, {})
        return [self.sign * value for _, value in lines.get("validation", ())]


def _best(values: Sequence[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.inf)
