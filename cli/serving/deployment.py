"""The model that is being served: loading it, and moving to a new one when its files have changed."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import os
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
from tfl.engine.inference.predictions import Prediction
from tfl.engine.inference.tasks.text_generation import TextGeneration
from tfl.engine.runtime.execution.partition import Plan
from tfl.graphio.diagnostics import TflError
from tfl.graphio.input_watch import InputWatch, watching_inputs

_POLL_SECONDS = 0.5
_MODEL_FILES = ("*.safetensors", "*config.json")  # Of a folder. A run writes its model there only when it has ended.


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
    with watching_inputs(watch):
        if isinstance(prediction, TextGeneration):
            return ServedGenerator(prediction, watch)
        return ServedPredictions(prediction, watch, lambda: plans)


class Deployment:
    def __init__(self, name: str, typed: str, load: Callable[[], Served], watched: Sequence[Path]) -> None:
        """`typed` is the model as the command line named it."""
        self.name, self._names, self._load, self._watched = name, {name, typed}, load, watched
        self.served: Served | None = None
        self.created, self._loaded_from = 0, list[object]()

    def model(self, name: object = None) -> Served:
        """A request keeps the one that it got, even if the server moves on meanwhile."""
        self.require_name(name)
        if self.served is None:
            raise Refusal(503, "the model is still loading")
        return self.served

    def require_name(self, name: object) -> None:
        if name is not None and not (isinstance(name, str) and name in self._names):
            raise Refusal(404, f"this server has only the model {self.name}", "model_not_found", "model")

    async def load(self) -> None:
        """In a thread that does not keep the process from ending."""
        loading, self._loaded_from = Future[Served](), self._stamp()
        loading.set_running_or_notify_cancel()

        def run() -> None:
            try:
                loading.set_result(self._load())
            except Exception as error:
                loading.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        served = await asyncio.wrap_future(loading)
        served.version = self.served.version + 1 if self.served else 1
        self.served, self.created = served, int(time.time())

    async def follow(self) -> None:
        """Files that are still being copied differ from one look to the next, and are left until they do not."""
        last = self._loaded_from
        while self._watched:
            await asyncio.sleep(_POLL_SECONDS)
            before, last = last, self._stamp()
            if last and last == before and last != self._loaded_from:
                await self._move_on()

    async def _move_on(self) -> None:
        try:
            await self.load()
            note(f"moved to version {self.model().version} of {self.name}")
        except Exception as error:
            note(f"keeping version {self.model().version} of {self.name}, since the new one does not load")
            print_diagnostics(error.diagnostics) if isinstance(error, TflError) else note(repr(error))
        await asyncio.sleep(_POLL_SECONDS)
        gc.collect()  # The model that was dropped is large, and old objects are seldom collected.

    def _stamp(self) -> list[object]:
        stamps: list[object] = []
        for path in self._watched:
            with contextlib.suppress(OSError):
                files = sorted(file for name in _MODEL_FILES for file in path.glob(name)) if path.is_dir() else [path]
                stamps += [(one.st_ino, one.st_size, one.st_mtime_ns) for one in map(os.stat, files)]
        return stamps


DEPLOYMENT = web.AppKey("deployment", Deployment)
