"""Several ranks, through mpi4py. No wait blocks inside MPI, so a rank that waits still hears of failures."""

from __future__ import annotations

import array
import contextlib
import functools
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import mpi4py

from tfl.devices.host.cores import allowed_cores, take_share_of_cores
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
PART_BYTES = 2**30  # Of one message. Libraries before MPI 4 count in 32 bits.
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))  # Windows has only the second.


class Failure(NamedTuple):
    rank: int
    code: int
    message: str


class OtherRankFailed(BaseException):
    """Not an Exception, so that nothing takes it for a fault of the step and carries on."""


def _parts(data: Any) -> list[memoryview]:
    """The bytes of a buffer. The last part is short, or even empty, so that a receiver can tell that it is the last."""
    view = memoryview(data)
    return [view[start : start + PART_BYTES] for start in range(0, len(view) + 1, PART_BYTES)]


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
        self.local_cores = {core for host, cores in places if host == places[self.rank][0] for core in cores}
        if (sharers := places.count(places[self.rank])) > 1:
            take_share_of_cores(places[: self.rank].count(places[self.rank]), sharers)

    def wait_until(self, condition: Callable[[], Any]) -> None:
        start = time.monotonic()
        while not condition():
            if self._hear_of_failures():
                raise OtherRankFailed
            if time.monotonic() - start < _SPIN_SECONDS:
                _yield_core()
            else:
                time.sleep(_NAP_SECONDS)

    def _tested(self, requests: list[Any], *buffers: object) -> Callable[[], bool]:
        self._in_flight[id(requests)] = (requests, buffers)
        return lambda: MPI.Request.Testall(requests) and self._in_flight.pop(id(requests), None) is not False

    def _wait(self, request: Any, *buffers: object) -> None:
        self.wait_until(self._tested([request], *buffers))

    def _sizes(self, size: int) -> list[int]:
        own, sizes = size.to_bytes(8), bytearray(8 * self.size)
        self._wait(self.comm.Iallgather(own, sizes), own, sizes)
        return [int.from_bytes(sizes[8 * rank :][:8]) for rank in range(self.size)]

    def gather(self, value: _T) -> list[_T]:
        own = pickle.dumps(value)
        sizes = self._sizes(len(own))
        if sum(sizes) > PART_BYTES:
            return [pickle.loads(self._from_root(own, size, rank)) for rank, size in enumerate(sizes)]
        data = bytearray(sum(sizes))
        self._wait(self.comm.Iallgatherv(own, [data, sizes]), own, data)
        return [pickle.loads(memoryview(data)[sum(sizes[:rank]) :][:size]) for rank, size in enumerate(sizes)]

    def broadcast(self, value: _T, root: int = 0) -> _T:
        """Arrays travel beside the pickle, so that no rank holds a checkpoint twice."""
        arrays: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(value if self.rank == root else None, 5, buffer_callback=arrays.append)
        outline, sizes = self.gather((outline, [array.raw().nbytes for array in arrays]))[root]
        own = [array.raw() for array in arrays] or [memoryview(b"")] * len(sizes)
        buffers = [self._from_root(data, size, root) for data, size in zip(own, sizes, strict=True)]
        return value if self.rank == root else pickle.loads(outline, buffers=buffers)

    def _from_root(self, own: Any, size: int, root: int) -> Any:
        data = own if self.rank == root else bytearray(size)
        for part in _parts(data):
            self._wait(self.comm.Ibcast(part, root), part)
        return data

    def add_up(self, values: Array) -> None:
        count = PART_BYTES // values.itemsize
        for start in range(0, len(values), count):
            self._wait(self.comm.Iallreduce(MPI.IN_PLACE, values[start : start + count], MPI.SUM), values)

    def add_up_part(self, values: Array) -> Array:
        import numpy as np

        part = np.empty(len(values) // self.size, values.dtype)
        self._wait(self.comm.Ireduce_scatter_block(values, part, MPI.SUM), values, part)
        return part

    def join_parts(self, part: Array) -> Array:
        import numpy as np

        whole = np.empty(self.size * len(part), part.dtype)
        self._wait(self.comm.Iallgather(part, whole), part, whole)
        return whole

    def largest(self, *numbers: int) -> Sequence[int]:
        values = array.array("q", numbers)
        self._wait(self.comm.Iallreduce(MPI.IN_PLACE, values, MPI.MAX), values)
        return values

    def send(self, value: Array, rank: int, tag: int) -> Callable[[], bool]:
        """Messages with one tag arrive in order, so the parts need no numbers."""
        data = pickle.dumps(value) if value.dtype.kind == "T" else value.ravel().view("u1")
        return self._tested([self.comm.Isend([part, MPI.BYTE], rank, tag) for part in _parts(data)], data)

    def receive(self, dtype: DType, shape: Shape, rank: int, tag: int) -> Callable[[], Array | None]:
        import numpy as np

        if dtype.kind == "T":
            return functools.partial(self._received_strings, bytearray(), rank, tag)
        value = np.empty(shape, dtype)
        parts = _parts(value.reshape(-1).view("u1"))
        is_here = self._tested([self.comm.Irecv([part, MPI.BYTE], rank, tag) for part in parts], value)
        return lambda: value if is_here() else None

    def _received_strings(self, so_far: bytearray, rank: int, tag: int) -> Array | None:
        """Their size is known only once they are on their way."""
        status = MPI.Status()
        while message := self.comm.Improbe(rank, tag, status):
            message.Recv(part := bytearray(status.Get_count()))
            so_far += part
            if len(part) < PART_BYTES:
                strings: Array = pickle.loads(so_far)
                return strings
        return None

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
