"""Serves a language model. A request's answers join those that the generator is writing."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from tfl.cli.serving.rounds import Job, Served, failing_alone
from tfl.engine.inference.decoding.completion import Completion
from tfl.engine.inference.tasks.text_generation import TextGeneration
from tfl.graphio.diagnostics import recording_notices
from tfl.graphio.input_watch import InputWatch


@dataclass(eq=False)
class Writing:
    """The answers to one request, while they are being written."""

    begin: Callable[[Callable[[Completion], None]], None]  # Hands each of them to the generator, and to its argument.
    streams: bool
    completions: list[Completion] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    is_left: bool = False

    @property
    def has_ended(self) -> bool:
        return all(one.ending for one in self.completions) or any(one.error for one in self.completions)

    def add(self, completion: Completion) -> None:
        self.completions.append(completion)
        if self.is_left:
            completion.cancel()

    async def more(self) -> None:
        await self.changed.wait()
        self.changed.clear()

    async def texts(self) -> list[str]:
        while not self.has_ended:
            await self.more()
        return [one.taken() for one in self.completions]


class ServedGenerator(Served):
    """A language model. A round takes in the new requests, and then takes one step of the generator."""

    prediction: TextGeneration

    def __init__(self, prediction: TextGeneration, watch: InputWatch) -> None:
        super().__init__(prediction, watch)
        self.model, self._writings = prediction.language_model, set[Writing]()
        self.model.compile(prediction.chosen)

    @contextlib.asynccontextmanager
    async def writing(self, writing: Writing) -> AsyncIterator[Writing]:
        """Leaving it frees the answers' places."""
        try:
            await self._submit(writing)
            self._writings.add(writing)
            writing.changed.set()
            yield writing
        finally:
            self._writings.discard(writing)
            writing.is_left = True
            for completion in writing.completions:
                completion.cancel()

    def _round(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            with failing_alone(job), recording_notices() as notices:
                job.given.begin(job.given.add)
                job.given.warnings, job.outcome = list(dict.fromkeys(notice.message for notice in notices)), True
        self.model.generator.step()

    def _fail(self, jobs: Sequence[Job], error: Exception) -> None:
        super()._fail(jobs, error)
        self.model.generator.fail(error)

    def _is_busy(self) -> bool:
        return self.model.generator.in_hand > 0

    def _after_round(self) -> None:
        for one in self._writings:
            if one.has_ended or (one.streams and any(answer.pieces or answer.ending for answer in one.completions)):
                one.changed.set()
