"""Runs a whole step in one launch, on a CPU driver whose kernels share this process's memory.

Between two launches such a driver puts its threads to sleep, which costs more than many a kernel. So here the kernels
are functions, and one work-group a core takes numbered tickets, each for one work-item of one of them. A ticket waits
until those that it depends on are done. They all have lower numbers, so running work-groups hold them, and the scheme
cannot deadlock however few of the work-groups the driver runs at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.emit.operations import storage_type
from tfl.devices.compiler.loops.index import Var
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.target import Command, Kernel
from tfl.devices.cpu.host_memory import address_of, aligned_bytes
from tfl.devices.cpu.host_step import HostStep
from tfl.devices.opencl.driver import Driver, DriverError, cl, require_own_process
from tfl.engine.program.dtypes import Array

_MOST_TICKETS = 2**16  # In one launch of a loop, so that Ctrl-C is noticed.
_OWN_COUNTER = -1
_STATE_WORDS = 48

# `state` has a table's address, its tickets, how often to repeat them and from which iteration, and the addresses of
# `words` and of the scratch memory. The two counts of tickets follow, each in cache lines of its own.
# An entry of the table is: function, first ticket, end ticket, tickets to wait for, length, and indices into `words`.
_DISPATCHER = """
#ifdef __x86_64__
#define PAUSE __builtin_ia32_pause()
#else
#define PAUSE
#endif
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void run(global long *state) {
  global const long *table = (global const long *)state[0], *entry = table, *words = (global const long *)state[4];
  const int tickets = state[1], total = tickets * state[2];
  global char *scratch = (global char *)(state[5] + get_group_id(0) * state[6]);
  volatile global int *taken = (volatile global int *)(state + 16), *done = (volatile global int *)(state + 32);
  for (int ticket = atomic_inc(taken); ticket < total; ticket = atomic_inc(taken)) {
    const int repeat = ticket / tickets, place = ticket - repeat * tickets;
    if (place < entry[1]) entry = table;
    while (place >= entry[2]) entry += entry[4];
    const int needed = repeat * tickets + entry[3];
    while (*done < needed) PAUSE;
    atomic_add(done, 0);  // Orders the loads that follow, on processors that would not.
#define WORD(i) words[entry[5 + i]]
#define COUNTER(i) (entry[5 + i] < 0 ? state[3] + repeat : WORD(i))
    switch (entry[0]) {
CASES
    }
    atomic_inc(done);
  }
}
"""


class Batch(NamedTuple):
    """Kernels that one launch runs."""

    table: Array
    address: int
    tickets: int
    groups: int


class TicketedStep(HostStep):
    faults = (DriverError,)

    def __init__(self, compiled: Compiled, driver: Driver, device: str) -> None:
        super().__init__(compiled, device)
        self.queue = driver.queue
        self.functions = {source: i for i, source in enumerate(compiled.names)}
        self.plans: dict[int, list[Batch | Control[Kernel]]] = {}
        self.batches: dict[object, Batch] = {}
        self.state = aligned_bytes(8 * _STATE_WORDS).view(np.int64)
        self.state[4:7] = address_of(self.words), address_of(self.scratch), self.layout.scratch_bytes
        if compiled.kernels:
            self.buffer = cl.Buffer(
                driver.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=self.state
            )
            self.dispatcher = cl._cl.Kernel(driver.build(compiled.source() + self._dispatcher_source()), "run")
            self.dispatcher.set_arg(0, self.buffer)

    def _dispatcher_source(self) -> str:
        cases = []
        for number, kernel in enumerate(self.compiled.distinct_kernels):
            arguments = [f"(global {storage_type(region.dtype)} *)WORD({i})" for i, region in enumerate(kernel.regions)]
            arguments += [f"COUNTER({len(kernel.regions) + i})" for i in range(len(kernel.counters))]
            call = f"{self.compiled.names[kernel.source]}({', '.join(arguments)}, place - entry[1], scratch)"
            cases.append(f"      case {number}: {call}; break;")
        return _DISPATCHER.replace("CASES", "\n".join(cases))

    def resize(self, sizes: Mapping[str, int]) -> None:
        super().resize(sizes)
        self.plans, self.batches = {}, {}

    def perform(self, commands: Sequence[Command]) -> None:
        if self.timings is not None:
            for command in commands:
                if isinstance(command, Control):
                    self.drive(command)
                else:
                    batch = self.batches[command] = self.batches.get(command) or self._batch([command], None)
                    self.timed(command, lambda batch=batch: self._launch(batch))  # type: ignore[misc]
            return
        if id(commands) not in self.plans:
            self.plans[id(commands)] = self._plan(commands)
        for part in self.plans[id(commands)]:
            if isinstance(part, Batch):
                self._launch(part)
            elif part in self.batches and part.limit is not None:
                batch = self.batches[part]
                most = max(1, _MOST_TICKETS // max(batch.tickets, 1))
                limit = self.sized(part.limit)
                for first in range(0, limit, most):
                    self._launch(batch, min(most, limit - first), first)
            else:
                self.drive(part)

    def _plan(self, commands: Sequence[Command]) -> list[Batch | Control[Kernel]]:
        parts: list[Batch | Control[Kernel]] = []
        for is_kernel, run in itertools.groupby(commands, lambda command: isinstance(command, Kernel)):
            group: list[Any] = list(run)
            parts += [self._batch(group, None)] if is_kernel else group
            for control in () if is_kernel else group:  # A scan over plain kernels needs no help from the host.
                if (
                    control.kind == "scan"
                    and control.bodies[0]
                    and all(isinstance(t, Kernel) for t in control.bodies[0])
                ):
                    self.batches[control] = self._batch(control.bodies[0], control.counter)
        return parts

    def _batch(self, kernels: Sequence[Kernel], own_counter: Var | None) -> Batch:
        table: list[int] = []
        word_of, tickets, wait = self.layout.word_of, 0, 0
        for kernel in kernels:
            wait = tickets if kernel.waits else wait
            words = [word_of[region.buffer] for region in kernel.regions]
            words += [_OWN_COUNTER if counter is own_counter else word_of[counter] for counter in kernel.counters]
            table += [
                self.functions[kernel.source],
                tickets,
                tickets + self.sized(kernel.groups),
                wait,
                5 + len(words),
                *words,
            ]
            tickets += self.sized(kernel.groups)
        array, groups = (
            np.array(table, np.int64),
            min(self.compiled.target.units, max(self.sized(k.groups) for k in kernels)),
        )
        return Batch(array, address_of(array), tickets, groups)

    def _launch(self, batch: Batch, repeats: int = 1, first: int = 0) -> None:
        state = self.state
        require_own_process()
        self.show_counters()
        state[0], state[1], state[2], state[3], state[16], state[32] = (
            batch.address,
            batch.tickets,
            repeats,
            first,
            0,
            0,
        )
        try:
            cl.enqueue_nd_range_kernel(self.queue, self.dispatcher, (batch.groups,), (1,))
        finally:  # Even on Ctrl-C, since the kernel is using memory that the caller will free.
            self.queue.finish()
