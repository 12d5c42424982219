"""The model that is being served: loading it, and moving to a new one when its files have changed."""

from __future__ import annotations

import asyncio
import contextvars
import gc
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from aiohttp import web

from tfl.cli.output.terminal import note, print_diagnostics
from tfl.cli.serving.guards import Refusal
from tfl.cli.serving.rounds import Served
from tfl.cli.serving.served_generator import ServedGenerator
from tfl.cli.serving.served_predictions import ServedPredictions
from tfl.cli.serving.watched_files import Stamps, WatchedFiles
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.text_generation import TextGeneration
from tfl.engine.runtime.execution.partition import Plan
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.input_watch import InputWatch

_POLL_SECONDS = 0.5


def ready_to_serve(prediction: Prediction, watch: InputWatch, on_compile: Callable[[], None]) -> Served:
    """With all its steps compiled."""
    session, plans = prediction.session, 0
    describe = session.on_compile

    def count(plan: Plan) -> None:
        nonlocal plans
        plans += 1
        describe(plan)
        on_compile()

    session.is_serving, session.on_compile = True, count
    if isinstance(prediction, TextGeneration):
        return ServedGenerator(prediction, watch)
    return ServedPredictions(prediction, watch, lambda: plans)


class Deployment:
    def __init__(self, name: str, typed: str, load: Callable[[InputWatch], Served], watched: Sequence[Path]) -> None:
        """`typed` is the model as the command line named it."""
        self.name, self._names, self._load, self._files = name, {name, typed}, load, WatchedFiles(watched)
        self.served: Served | None = None
        self.created = 0
        self._last_tried: Stamps = {}

    def model(self, name: object = None) -> Served:
        """A request keeps the one that it got, even if the server moves on meanwhile."""
        self.require_name(name)
        if self.served is None:
            raise Refusal(503, "the model is still loading")
        return self.served

    def require_name(self, name: object) -> None:
        if name is not None and not (isinstance(name, str) and name in self._names):
            raise Refusal(404, f"this server has only the model {self.name}", "model_not_found", "model")

    async def load(self) -> bool:
        """In a thread that does not keep the process from ending. False if it gave the model that is being served."""
        loading, watch, before = Future[Served](), InputWatch(), self._files.stamps()
        loading.set_running_or_notify_cancel()

        def run() -> None:
            try:
                with watch:
                    served = self._load(watch)
                loading.set_result(served)
            except Exception as error:
                loading.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        try:
            served = await asyncio.wrap_future(loading)
        finally:
            self._last_tried = self._files.note_attempt(watch.paths.copy(), before)
        if not self._files.adopt_attempt(before):
            return False
        served.version = self.served.version + 1 if self.served else 1
        self.served, self.created = served, int(time.time())
        return True

    async def follow(self) -> None:
        """Files that are still being copied differ from one look to the next, and are left until they do not."""
        last, looks_missed = self._last_tried, 0
        while self._files.named:
            await asyncio.sleep(_POLL_SECONDS)
            before, last = last, self._files.stamps()
            missing = [str(path) for path in self._files.named if not path.exists()]
            looks_missed = looks_missed + 1 if missing else 0
            if looks_missed == 2:  # A link that is being replaced may be missing for a moment.
                note(f"keeping version {self.model().version} of {self.name}, since {missing[0]} does not exist")
            if last == before and not last.items() <= self._last_tried.items():
                await self._move_on()

    async def _move_on(self) -> None:
        keeping = f"keeping version {self.model().version} of {self.name}"
        try:
            if await self.load():
                note(f"moved to version {self.model().version} of {self.name}")
            else:
                weights = f"; its weights are in {listed(self._files.weights, most=3)}" * bool(self._files.weights)
                note(f"{keeping}, since it is not loaded from the file that changed{weights}")
        except Exception as error:
            note(f"{keeping}, since the new one does not load")
            print_diagnostics(error.diagnostics) if isinstance(error, TflError) else note(repr(error))
        await asyncio.sleep(_POLL_SECONDS)
        gc.collect()  # The model that was dropped is large, and old objects are seldom collected.


DEPLOYMENT = web.AppKey("deployment", Deployment)
