"""Evaluates definitions that may use one another in any order, without recursion.

Each definition is a generator that yields what it is waiting for: another definition, or a Lull.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from tfl.graphio.diagnostics import Location

_T = TypeVar("_T")


class Lull(NamedTuple):
    """A wait until nothing else can go on. Of several, those with the lowest `urgency()` go first.

    0: what it waits for has come. 1 and 2: it wants to be as late as it can. 3: it is about to give up.
    """

    urgency: Callable[[], int]


Evaluation = Generator["Fiber | Lull", None, _T]


class Fiber:
    """The evaluation of one definition, which pauses while it waits."""

    __slots__ = ("done", "location", "name", "value", "waiters", "waiting_for", "work")

    def __init__(self, name: str, location: Location, work: Evaluation[Any]) -> None:
        self.name = name
        self.location = location
        self.work = work
        self.done = False
        self.value: Any = None
        self.waiters: list[Fiber] = []
        self.waiting_for: Fiber | None = None

    def result(self) -> Evaluation[Any]:
        if not self.done:
            yield self
        return self.value


class Scheduler:
    def __init__(self) -> None:
        self._ready: list[Fiber] = []
        self._lulls: list[tuple[Lull, Fiber]] = []
        self._waiting: dict[Fiber, None] = {}

    def start(self, fibers: list[Fiber]) -> None:
        self._ready += reversed(fibers)

    def run(self) -> None:
        while self._ready or self._lulls:
            while self._ready:
                fiber = self._ready.pop()
                if not fiber.done and fiber not in self._waiting:
                    self._advance(fiber)
            if self._lulls:
                self._end_lull()

    def _advance(self, fiber: Fiber) -> None:
        try:
            awaited = next(fiber.work)
        except StopIteration as finished:
            fiber.done, fiber.value = True, finished.value
            self._wake(fiber.waiters)
            return
        self._waiting[fiber] = None
        if isinstance(awaited, Lull):
            self._lulls.append((awaited, fiber))
        else:
            fiber.waiting_for = awaited
            awaited.waiters.append(fiber)
            self._ready.append(awaited)

    def _wake(self, fibers: list[Fiber]) -> None:
        for fiber in fibers:
            del self._waiting[fiber]
        self.start(fibers)

    def _end_lull(self) -> None:
        urgencies = [lull.urgency() for lull, _ in self._lulls]
        least = min(urgencies)
        # The late ones go one at a time, since each may add to what the next is waiting for.
        chosen = {urgencies.index(least)} if least in (1, 2) else {i for i, u in enumerate(urgencies) if u == least}
        self._wake([fiber for i, (_, fiber) in enumerate(self._lulls) if i in chosen])
        self._lulls = [entry for i, entry in enumerate(self._lulls) if i not in chosen]

    def cycles(self) -> list[list[Fiber]]:
        """The rings of fibers that were left waiting for one another."""
        rings, visited = [], set()
        for first in self._waiting:
            path: list[Fiber] = []
            fiber: Fiber | None = first
            while fiber is not None and fiber not in visited:
                visited.add(fiber)
                path.append(fiber)
                fiber = fiber.waiting_for
            if fiber in path:
                rings.append(path[path.index(fiber) :])
        return rings
