"""Several ranks, through mpi4py. No wait blocks inside MPI, so a rank that waits still hears of failures."""

from __future__ import annotations

import array
import contextlib
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import mpi4py

from tfl.devices.cores import allowed_cores, take_share_of_cores
from tfl.engine.program.world import World

if TYPE_CHECKING:  # numpy must not load before the cores are divided.
    from tfl.engine.program.dims import Shape
    from tfl.engine.program.dtypes import Array, DType

os.environ.setdefault("UCX_LOG_FILE", "stderr")  # Its warnings would land among the results.
mpi4py.rc.initialize = mpi4py.rc.finalize = False

from mpi4py import MPI  # noqa: E402

_T = TypeVar("_T")
_SPIN_SECONDS = 0.05  # After this a waiting rank sleeps between looks.
_NAP_SECONDS = 0.0005
_PATIENCE_SECONDS = 5  # For the other ranks, after a failure.


class Failure(NamedTuple):
    rank: int
    code: int
    message: str


class OtherRankFailed(BaseException):
    """Not an Exception, so that nothing takes it for a fault of the step and carries on."""


class MpiWorld(World):
    def __init__(self) -> None:
        MPI.Init_thread(MPI.THREAD_SERIALIZED)
        self.comm: Any = MPI.COMM_WORLD
        self.alarms = self.comm.Dup()
        self.rank, self.size = self.comm.rank, self.comm.size
        self.failures: list[Failure] = []
        self._in_flight: dict[int, object] = {}  # Buffers, which must outlive a wait that is given up.
        places = self.gather((socket.gethostname(), allowed_cores()))
        self.local_rank = [host for host, _ in places[: self.rank]].count(places[self.rank][0])
        if (sharers := places.count(places[self.rank])) > 1:
            take_share_of_cores(places[: self.rank].count(places[self.rank]), sharers)

    def wait_until(self, condition: Callable[[], Any]) -> None:
        start = time.monotonic()
        while not condition():
            if self._hear_of_failures():
                raise OtherRankFailed
            if time.monotonic() - start < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)

    def _tested(self, request: Any, *buffers: object) -> Callable[[], bool]:
        self._in_flight[id(request)] = (request, buffers)
        return lambda: bool(request.Test()) and self._in_flight.pop(id(request), None) is not False

    def _wait(self, request: Any, *buffers: object) -> None:
        self.wait_until(self._tested(request, *buffers))

    def _sizes(self, size: int) -> list[int]:
        own, sizes = size.to_bytes(8), bytearray(8 * self.size)
        self._wait(self.comm.Iallgather(own, sizes), own, sizes)
        return [int.from_bytes(sizes[8 * rank :][:8]) for rank in range(self.size)]

    def gather(self, value: _T) -> list[_T]:
        own = pickle.dumps(value)
        sizes = self._sizes(len(own))
        data = bytearray(sum(sizes))
        self._wait(self.comm.Iallgatherv(own, [data, sizes]), own, data)
        return [pickle.loads(memoryview(data)[sum(sizes[:rank]) :][:size]) for rank, size in enumerate(sizes)]

    def broadcast(self, value: _T, root: int = 0) -> _T:
        own = pickle.dumps(value) if self.rank == root else b""
        size = self._sizes(len(own))[root]
        data = own or bytearray(size)
        self._wait(self.comm.Ibcast(data, root), data)
        return value if self.rank == root else pickle.loads(data)

    def add_up(self, values: Array) -> None:
        self._wait(self.comm.Iallreduce(MPI.IN_PLACE, values, MPI.SUM), values)

    def largest(self, *numbers: int) -> Sequence[int]:
        values = array.array("q", numbers)
        self._wait(self.comm.Iallreduce(MPI.IN_PLACE, values, MPI.MAX), values)
        return values

    def send(self, value: Array, rank: int, tag: int) -> Callable[[], bool]:
        data = pickle.dumps(value) if value.dtype.kind == "T" else value.ravel().view("u1")
        return self._tested(self.comm.Isend([data, MPI.BYTE], rank, tag), data)

    def receive(self, dtype: DType, shape: Shape, rank: int, tag: int) -> Callable[[], Array | None]:
        import numpy as np

        if dtype.kind == "T":  # Its size is known only once it is on its way.
            return lambda: message.recv() if (message := self.comm.improbe(rank, tag)) else None
        value = np.empty(shape, dtype)
        is_here = self._tested(self.comm.Irecv([value.reshape(-1).view("u1"), MPI.BYTE], rank, tag), value)
        return lambda: value if is_here() else None

    def _hear_of_failures(self) -> bool:
        while message := self.alarms.improbe():
            self.failures.append(Failure(*message.recv()))
        return bool(self.failures)

    def finish(self, code: int, message: str | None, tell: Callable[[str], None], leave: Callable[[int], None]) -> int:
        """Ends the run together with the other ranks, so that one of them says why, and gives the exit code.

        A `message` means that this rank broke off. `leave` gets the code before anything may end the process.
        """
        own = [] if message is None else [Failure(self.rank, code, message)]
        others = [rank for rank in range(self.size) if rank != self.rank]
        self._in_flight[0] = [self.alarms.isend(tuple(failure), rank) for failure in own for rank in others]
        everyone_is_here, deadline = self.alarms.Ibarrier().Test, float("inf")
        while not (is_orderly := everyone_is_here()) and time.monotonic() < deadline:
            if self._hear_of_failures() or own:
                deadline = min(deadline, time.monotonic() + _PATIENCE_SECONDS)
            time.sleep(_NAP_SECONDS)
        failures = sorted([*self.failures, *own])
        if is_orderly:
            codes, everyone = zip(*self.alarms.allgather((code, own)), strict=True)
            failures, code = [failure for part in everyone for failure in part], codes[0]
        if failures:
            rank, code, text = failures[0]
            text = f"{text or 'error: stopped by a signal'}\nnote: on worker {rank}" if rank else text
            if text and self.rank == (0 if is_orderly else rank):
                tell(text)
            elif not is_orderly:
                time.sleep(1)  # For the rank that tells.
        leave(code)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # All has been said, and MPI would add remarks of its own.
        if not is_orderly:
            self.comm.Abort(code)
        if failures:  # Messages that no one will take can keep MPI from ending.
            timer = threading.Timer(1, os._exit, [code])
            timer.daemon = True
            timer.start()
        with contextlib.suppress(MPI.Exception):
            MPI.Finalize()
        return code
