"""One thread computes for a served model, and each of its rounds takes all the requests that have come."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfl.engine.inference.predictions import Prediction
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.uploads import UploadReader
from tfl.graphio.diagnostics import TflError
from tfl.graphio.input_watch import InputWatch, watching_inputs

_MOST_TOGETHER = 32  # Requests in a round. Each is answered only when its round is over.


class Answer(NamedTuple):
    rows: list[Rows]
    warnings: list[str]  # What the command line would print.
    tokens: int  # Of its texts.


@dataclass(eq=False)
class Job:
    given: Any
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)  # The loop sets it from `outcome`.
    outcome: Any = None  # The result, or an exception.


class Served:
    """The base of the two kinds of model. Its methods are for the event loop, except for `_round`."""

    def __init__(self, prediction: Prediction, watch: InputWatch) -> None:
        self.prediction, self._watch, self.version = prediction, watch, 1
        self._jobs, self._thread = collections.deque[Job](), ThreadPoolExecutor(1)
        self._task: asyncio.Task[None] | None = None

    def _submit(self, given: Any) -> asyncio.Future[Any]:
        self._jobs.append(job := Job(given))
        if self._task is None:
            self._task = asyncio.create_task(self._work())
        return job.result

    async def _work(self) -> None:
        while self._jobs or self._is_busy():
            taken = (self._jobs.popleft() for _ in range(min(len(self._jobs), _MOST_TOGETHER)))
            jobs = [job for job in taken if not job.result.cancelled()]
            await asyncio.get_running_loop().run_in_executor(self._thread, self._watched_round, jobs)
            for job in jobs:
                if not job.result.cancelled():
                    (job.result.set_exception if isinstance(job.outcome, Exception) else job.result.set_result)(
                        job.outcome
                    )
            self._after_round()
        self._task = None

    def _watched_round(self, jobs: Sequence[Job]) -> None:
        try:
            with watching_inputs(self._watch):
                self._round(jobs)
        except Exception as error:  # A fault in tfl must not leave requests waiting for ever.
            self._fail(jobs, error)

    def _round(self, jobs: Sequence[Job]) -> None:
        raise NotImplementedError

    def _fail(self, jobs: Sequence[Job], error: Exception) -> None:
        for job in (job for job in jobs if job.outcome is None):
            job.outcome = error

    def _is_busy(self) -> bool:
        return False

    def _after_round(self) -> None:
        """Called on the event loop."""


@contextlib.contextmanager
def failing_alone(job: Job, uploads: UploadReader | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if uploads and isinstance(error, TflError):
            error.first.message = uploads.without_paths(error.first.message)
        job.outcome = error
