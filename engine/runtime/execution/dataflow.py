"""Runs segments side by side, each as soon as its inputs are there and its device is free.

No send blocks and no segment starts before its inputs, so ranks that share one set of segments cannot deadlock.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program, Tensor
from tfl.engine.program.world import World
from tfl.engine.runtime.device import Device, Executable, Stored, Timing, to_host

_MOST_DEVICES = 64


class Segment(NamedTuple):
    device: Device
    program: Program
    executable: Executable


class Transfer(NamedTuple):
    """A tensor's way to another rank. Its place in the list of transfers tags its message."""

    tensor: Tensor
    source: int
    destination: int


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_DEVICES)


if hasattr(os, "register_at_fork"):  # A forked child inherits the pool, but none of its threads.
    os.register_at_fork(after_in_child=_threads.cache_clear)


class Dataflow:
    def __init__(
        self, segments: Sequence[Segment], transfers: Sequence[Transfer], results: Sequence[Tensor], world: World
    ) -> None:
        self.segments, self.world = segments, world
        self.users: dict[Tensor, list[int]] = defaultdict(list)
        for index, segment in enumerate(segments):
            for tensor in segment.program.inputs:
                self.users[tensor].append(index)
        self.uses = Counter({tensor: len(users) for tensor, users in self.users.items()}) + Counter(results)
        self.is_in_turn = not transfers and all(
            earlier.device is later.device or not set(earlier.program.outputs).isdisjoint(later.program.inputs)
            for earlier, later in itertools.pairwise(segment for segment in segments if segment.executable.kernels)
        )
        kept = set(results)
        last_user = {tensor: users[-1] for tensor, users in self.users.items() if tensor not in kept}
        self.dead = [[t for t in s.program.inputs if last_user.get(t) == index] for index, s in enumerate(segments)]
        self.incoming = {tag: way for tag, way in enumerate(transfers) if way.destination == world.rank}
        self.outgoing: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for tag, way in enumerate(transfers):
            if way.source == world.rank:
                self.outgoing[way.tensor].append((way.destination, tag))

    def run(self, given: dict[Tensor, Stored], timings: list[Timing] | None) -> dict[Tensor, Stored]:
        """The results that end up on this rank."""
        if self.is_in_turn:  # Nothing could overlap, so the bookkeeping would only cost time.
            for (_, program, executable), dead in zip(self.segments, self.dead, strict=True):
                results = executable.run([given[tensor] for tensor in program.inputs], timings)
                given.update(zip(program.outputs, results, strict=True))
                for tensor in dead:
                    del given[tensor]
            return given
        run = _Run(self, timings)
        try:
            for tensor, value in given.items():
                run.arrive(tensor, value)
            run.finish()
        finally:
            wait(run.running)  # Their kernels use memory that the caller may free.
        return run.values


class _Run:
    def __init__(self, flow: Dataflow, timings: list[Timing] | None) -> None:
        self.flow, self.timings = flow, timings
        self.values: dict[Tensor, Stored] = {}
        self.uses = flow.uses.copy()
        self.lacking = [len(segment.program.inputs) for segment in flow.segments]
        self.ready = [index for index, count in enumerate(self.lacking) if count == 0]
        self.running: dict[Future[list[Stored]], Segment] = {}
        self.sending: list[Callable[[], bool]] = []
        self.receiving: dict[Tensor, Callable[[], Array | None]] = {
            way.tensor: flow.world.receive(way.tensor.dtype, way.tensor.shape, way.source, tag)
            for tag, way in flow.incoming.items()
        }

    def arrive(self, tensor: Tensor, value: Stored) -> None:
        if self.uses[tensor]:
            self.values[tensor] = value
        for rank, tag in self.flow.outgoing.get(tensor, ()):
            self.sending.append(self.flow.world.send(to_host(value), rank, tag))
        for index in self.flow.users.get(tensor, ()):
            self.lacking[index] -= 1
            if self.lacking[index] == 0:
                self.ready.append(index)

    def finish(self) -> None:
        while self.ready or self.running or self.sending or self.receiving:
            if self._start_one():
                continue
            if self.sending or self.receiving:
                self.flow.world.wait_until(self._collect)
            else:
                wait(self.running, return_when=FIRST_COMPLETED)
                self._collect()

    def _start_one(self) -> bool:
        busy = [segment.device for segment in self.running.values()]
        startable = [index for index in self.ready if self.flow.segments[index].device not in busy]
        if not startable:
            return False
        self.ready.remove(index := min(startable))
        segment = self.flow.segments[index]
        inputs = [self._take(tensor) for tensor in segment.program.inputs]
        if self.running or self.sending or any(self.flow.segments[i].device is not segment.device for i in self.ready):
            self.running[_threads().submit(segment.executable.run, inputs, self.timings)] = segment
        else:  # Nothing could go on beside it, and handing it to a thread takes time.
            self._deliver(segment, segment.executable.run(inputs, self.timings))
        return True

    def _take(self, tensor: Tensor) -> Stored:
        self.uses[tensor] -= 1
        return self.values[tensor] if self.uses[tensor] else self.values.pop(tensor)

    def _deliver(self, segment: Segment, results: Sequence[Stored]) -> None:
        for tensor, value in zip(segment.program.outputs, results, strict=True):
            self.arrive(tensor, value)

    def _collect(self) -> bool:
        """Takes in what has ended, and says whether anything has."""
        unsent = [has_gone for has_gone in self.sending if not has_gone()]
        changed, self.sending = len(unsent) < len(self.sending), unsent
        received = {tensor: value for tensor, poll in self.receiving.items() if (value := poll()) is not None}
        for tensor, value in received.items():
            del self.receiving[tensor]
            self.arrive(tensor, value)
        done = [future for future in self.running if future.done()]
        for future in done:
            self._deliver(self.running.pop(future), future.result())
        return bool(changed or received or done)
