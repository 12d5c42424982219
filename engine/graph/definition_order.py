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


Evaluation = Generator["Task | Lull", None, _T]


class Task:
    __slots__ = ("done", "location", "name", "value", "waiters", "waiting_for", "work")

    def __init__(self, name: str, location: Location, work: Evaluation[Any]) -> None:
        self.name = name
        self.location = location
        self.work = work
        self.done = False
        self.value: Any = None
        self.waiters: list[Task] = []
        self.waiting_for: Task | None = None

    def result(self) -> Evaluation[Any]:
        if not self.done:
            yield self
        return self.value


class Scheduler:
    def __init__(self) -> None:
        self._ready: list[Task] = []
        self._lulls: list[tuple[Lull, Task]] = []
        self._waiting: dict[Task, None] = {}

    def start(self, tasks: list[Task]) -> None:
        self._ready += reversed(tasks)

    def run(self) -> None:
        while self._ready or self._lulls:
            while self._ready:
                task = self._ready.pop()
                if not task.done and task not in self._waiting:
                    self._advance(task)
            if self._lulls:
                self._end_lull()

    def _advance(self, task: Task) -> None:
        try:
            awaited = next(task.work)
        except StopIteration as finished:
            task.done, task.value = True, finished.value
            self._wake(task.waiters)
            return
        self._waiting[task] = None
        if isinstance(awaited, Lull):
            self._lulls.append((awaited, task))
        else:
            task.waiting_for = awaited
            awaited.waiters.append(task)
            self._ready.append(awaited)

    def _wake(self, tasks: list[Task]) -> None:
        for task in tasks:
            del self._waiting[task]
        self.start(tasks)

    def _end_lull(self) -> None:
        urgencies = [lull.urgency() for lull, _ in self._lulls]
        least = min(urgencies)
        # The late ones go one at a time, since each may add to what the next is waiting for.
        chosen = {urgencies.index(least)} if least in (1, 2) else {i for i, u in enumerate(urgencies) if u == least}
        self._wake([task for i, (_, task) in enumerate(self._lulls) if i in chosen])
        self._lulls = [entry for i, entry in enumerate(self._lulls) if i not in chosen]

    def cycles(self) -> list[list[Task]]:
        """The rings of tasks that were left waiting for one another."""
        rings, visited = [], set()
        for first in self._waiting:
            path: list[Task] = []
            task: Task | None = first
            while task is not None and task not in visited:
                visited.add(task)
                path.append(task)
                task = task.waiting_for
            if task in path:
                rings.append(path[path.index(task) :])
        return rings
