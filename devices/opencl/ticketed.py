"""Runs a whole step in one launch, on a CPU driver whose kernels share this process's memory.

Between two launches such a driver puts its threads to sleep, which costs more than many a kernel. So here the kernels
are functions, and one work-group a core takes numbered tickets, each for one work-item of one of them. A ticket waits
until those that it depends on are done. They all have lower numbers, so running work-groups hold them, and the scheme
cannot deadlock however few of the work-groups the driver runs at once.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.devices.opencl.compiled import Compiled
from tfl.devices.opencl.driver import Driver, cl
from tfl.devices.opencl.executable import CompiledStep
from tfl.devices.opencl.expr import Region
from tfl.devices.opencl.functions import storage_type
from tfl.devices.opencl.host_memory import Blocks, HostArray, address_of, aligned_bytes
from tfl.devices.opencl.index import Var
from tfl.devices.opencl.memory import Slot, spaced
from tfl.devices.opencl.nests import Control
from tfl.devices.opencl.target import Kernel, Task
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.device import Stored, to_host

_MOST_TICKETS = 2**16  # In one launch of a loop, so that Ctrl-C is noticed.
_MOST_COMPARED = 256  # Spans that kernels without a wait between them may read.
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
#define COUNTER(i) (int)(entry[5 + i] < 0 ? state[3] + repeat : WORD(i))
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


class Span(NamedTuple):
    """Bytes that a kernel touches: in the arena, or in a memory of their own."""

    memory: object
    start: int
    end: int


def _overlap(some: Sequence[Span], others: Sequence[Span]) -> bool:
    return any(a.memory is b.memory and a.start < b.end and b.start < a.end for a in some for b in others)


class TicketedStep(CompiledStep):
    def __init__(self, compiled: Compiled, driver: Driver, device: str, cores: int) -> None:
        super().__init__(compiled, device)
        self.queue, self.cores = driver.queue, cores
        self.functions = {source: i for i, source in enumerate(compiled.names)}
        self.kept = [output for output in compiled.outputs if output.stays]
        self.fetched = [output for output in compiled.outputs if not output.stays]
        arena = compiled.arena
        in_block = {region: offset for region, offset in arena.offsets.items() if offset < arena.block_bytes}
        self.block_offsets = np.array(list(in_block.values()), np.int64)
        # The words that change from run to run come first.
        named: dict[Region | Var, None] = dict.fromkeys([
            *in_block,
            *(region for _, region in compiled.inputs),
            *(output.region for output in self.fetched),
            *compiled.constants,
            *compiled.slots,
            *arena.offsets,
            *(counter for kernel in compiled.kernels for counter in kernel.counters),
        ])  # fmt: skip
        self.word_of = {thing: i for i, thing in enumerate(named)}
        self.words = np.zeros(len(named) + 1, np.int64)
        self.blocks = Blocks(arena.block_bytes)
        self.in_use: list[object] = []  # What the kernels of this run point into.
        self._lay_out()
        self.plans: dict[int, list[Batch | Control[Kernel]]] = {}
        self.batches: dict[object, Batch] = {}

        scratch_bytes = ceil_div(max([kernel.scratch_bytes for kernel in compiled.kernels], default=0), 4096) * 4096
        self.scratch, self.state = aligned_bytes(cores * scratch_bytes), aligned_bytes(8 * _STATE_WORDS).view(np.int64)
        self.state[4:7] = address_of(self.words), address_of(self.scratch), scratch_bytes
        if compiled.kernels:
            self.buffer = cl.Buffer(
                driver.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=self.state
            )
            self.dispatcher = cl._cl.Kernel(driver.build(compiled.source + self._dispatcher_source()), "run")
            self.dispatcher.set_arg(0, self.buffer)

    def _dispatcher_source(self) -> str:
        cases = []
        for source, kernel in {kernel.source: kernel for kernel in self.compiled.kernels}.items():
            arguments = [f"(global {storage_type(region.dtype)} *)WORD({i})" for i, region in enumerate(kernel.regions)]
            arguments += [f"COUNTER({len(kernel.regions) + i})" for i in range(len(kernel.counters))]
            call = f"{self.compiled.names[source]}({', '.join(arguments)}, place - entry[1], scratch)"
            cases.append(f"      case {self.functions[source]}: {call}; break;")
        return _DISPATCHER.replace("CASES", "\n".join(cases))

    def _lay_out(self) -> None:
        """One allocation holds all that stays put, so that it gets huge pages."""
        compiled, arena = self.compiled, self.compiled.arena
        homes: dict[Region, Slot | Region] = {**compiled.slots, **{region: region for region in compiled.constants}}
        distinct = dict.fromkeys(homes.values())
        *starts, end = itertools.accumulate((spaced(home.nbytes) for home in distinct), initial=0)
        start_of = dict(zip(distinct, starts, strict=True))
        offsets = {region: start_of[home] for region, home in homes.items()}
        offsets |= {r: end + at - arena.block_bytes for r, at in arena.offsets.items() if at >= arena.block_bytes}
        self.memory = aligned_bytes(end + arena.nbytes - arena.block_bytes)
        for region, offset in offsets.items():
            self.words[self.word_of[region]] = address_of(self.memory) + offset
            if region.frame or region.data is not None:
                values = self.memory[offset:][: region.nbytes].view(region.dtype)
                values[:] = region.fill if region.data is None else region.data.reshape(-1)

    def bind(self, inputs: Sequence[Stored], results: list[Any]) -> None:
        addresses, count = [], len(self.block_offsets)
        self.in_use = in_use = []
        for position, _ in self.compiled.inputs:
            value = inputs[position]
            if type(value) is HostArray:
                addresses.append(value.address)
            else:
                array = to_host(value)
                in_use.append(array := array if array.flags.c_contiguous and array.flags.aligned else array.copy())
                addresses.append(address_of(array))
        for position, shape, region, _ in self.fetched:
            results[position] = array = (
                aligned_bytes(region.nbytes).view(region.dtype).reshape(shape)
                if region.size > 4096
                else np.empty(shape, region.dtype)
            )
            addresses.append(address_of(array))
        self.words[count : count + len(addresses)] = addresses
        if count:
            block, offsets = self.blocks.take(), self.compiled.arena.offsets
            self.words[:count] = self.block_offsets + block.address
            for position, shape, region, _ in self.kept:
                results[position] = HostArray(region.dtype, shape, block, offsets[region])

    def finish(self, results: list[Any]) -> None:
        self.in_use = []

    def read_flag(self, region: Region, offset: int) -> bool:
        return bool(ctypes.c_uint8.from_address(int(self.words[self.word_of[region]]) + offset).value)

    def perform(self, tasks: Sequence[Task]) -> None:
        if self.timings is not None:
            for task in tasks:
                if isinstance(task, Control):
                    self.drive(task)
                else:
                    batch = self.batches[task] = self.batches.get(task) or self._batch([task], None)
                    self.timed(task, lambda batch=batch: self._launch(batch))  # type: ignore[misc]
            return
        if id(tasks) not in self.plans:
            self.plans[id(tasks)] = self._plan(tasks)
        for part in self.plans[id(tasks)]:
            if isinstance(part, Batch):
                self._launch(part)
            elif part in self.batches and part.limit is not None:
                batch = self.batches[part]
                most = max(1, _MOST_TICKETS // batch.tickets)
                for first in range(0, part.limit, most):
                    self._launch(batch, min(most, part.limit - first), first)
            else:
                self.drive(part)

    def _plan(self, tasks: Sequence[Task]) -> list[Batch | Control[Kernel]]:
        parts: list[Batch | Control[Kernel]] = []
        for is_kernel, run in itertools.groupby(tasks, lambda task: isinstance(task, Kernel)):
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

    def _span(self, region: Region) -> Span:
        region = region.buffer
        offset = self.compiled.arena.offsets.get(region)
        if offset is None:
            return Span(self.compiled.slots.get(region, region), 0, 1)
        return Span(None, offset, offset + region.nbytes)

    def _batch(self, kernels: Sequence[Kernel], own_counter: Var | None) -> Batch:
        table: list[int] = []
        tickets = wait = 0
        read: list[Span] = []
        written: list[Span] = []
        for kernel in kernels:
            reads, writes = list(map(self._span, kernel.reads)), list(map(self._span, kernel.writes))
            if _overlap(written, reads + writes) or _overlap(read, writes) or len(read) > _MOST_COMPARED:
                wait, read, written = tickets, [], []
            read, written = read + reads, written + writes
            words = [self.word_of[region.buffer] for region in kernel.regions]
            words += [_OWN_COUNTER if counter is own_counter else self.word_of[counter] for counter in kernel.counters]
            table += [self.functions[kernel.source], tickets, tickets + kernel.groups, wait, 5 + len(words), *words]
            tickets += kernel.groups
        array = np.array(table, np.int64)
        return Batch(array, address_of(array), tickets, min(self.cores, max(kernel.groups for kernel in kernels)))

    def _launch(self, batch: Batch, repeats: int = 1, first: int = 0) -> None:
        state = self.state
        for counter, value in self.counters.items():
            self.words[self.word_of.get(counter, -1)] = value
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
