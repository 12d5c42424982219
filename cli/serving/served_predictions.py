"""Serves any model but a language model. Requests that come together share their steps."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfl.cli.serving.rounds import Answer, Job, Served, failing_alone
from tfl.engine.inference.predictions import Prediction, Reading
from tfl.engine.inference.serving.instances import InstanceReader
from tfl.engine.inference.serving.joining import answered_alone, answered_together, kind_of_reading
from tfl.engine.inference.serving.warm_up import warm_up
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.uploads import UploadReader
from tfl.graphio.diagnostics import recording_notices
from tfl.graphio.input_watch import InputWatch


class _Request(NamedTuple):
    instances: Sequence[Any]
    options: Mapping[str, Any]  # In place of the server's own.


@dataclass
class _Read:
    job: Job
    prediction: Prediction
    reading: Reading
    warnings: list[str]
    uploads: UploadReader

    def finish(self, rows: list[Rows], warnings: Sequence[str] = ()) -> None:
        lengths, texts = self.reading.data.lengths, dict.fromkeys([*self.warnings, *warnings])
        tokens = 0 if lengths is None else int(lengths.sum())
        self.job.outcome = Answer(rows, list(map(self.uploads.without_paths, texts)), tokens)


class ServedPredictions(Served):
    """Any model but a language model."""

    def __init__(self, prediction: Prediction, watch: InputWatch, compiled: Callable[[], int]) -> None:
        super().__init__(prediction, watch)
        self.reader = InstanceReader(prediction)
        warm_up(self.reader, compiled)

    async def predict(self, instances: Sequence[Any], **options: Any) -> Answer:
        answer: Answer = await self._submit(_Request(instances, options))
        return answer

    def _round(self, jobs: Sequence[Job]) -> None:
        with contextlib.ExitStack() as stack:
            groups = collections.defaultdict[Hashable, list[_Read]](list)
            for job in jobs:
                uploads = stack.enter_context(contextlib.closing(UploadReader()))
                with failing_alone(job, uploads), recording_notices() as notices:
                    prediction = self.prediction.with_options(job.given.options)
                    reading = self.reader.read(job.given.instances, uploads)
                    kind = None if job.given.options else kind_of_reading(prediction, reading)
                    groups[kind or job].append(_Read(job, prediction, reading, [n.message for n in notices], uploads))
            for group in groups.values():
                if len(group) == 1 or not self._answer_together(group):
                    for read in group:
                        self._answer_alone(read)

    def _answer_together(self, group: Sequence[_Read]) -> bool:
        """False if that met a fault or a warning, since only running each alone tells whose it is."""
        with contextlib.suppress(Exception), recording_notices() as notices:
            found = answered_together(self.prediction, [read.reading for read in group])
            for read, rows in zip(group, found, strict=True) if not notices else ():
                read.finish(rows)
            return not notices
        return False

    def _answer_alone(self, read: _Read) -> None:
        with failing_alone(read.job, read.uploads), recording_notices() as notices:
            found = []
            for rows in answered_alone(read.prediction, read.reading):
                if read.job.result.cancelled():
                    return
                found.append(rows)
            read.finish(found, [notice.message for notice in notices])
