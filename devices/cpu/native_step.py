"""A compiled step whose kernels a C compiler has built."""

from __future__ import annotations

import _ctypes
import ctypes
import hashlib
import time
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.emit.dialects import PlainC
from tfl.devices.compiler.emit.library import prelude
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.target import Command, Kernel
from tfl.devices.cpu.command_table import Orders, entry_point
from tfl.devices.cpu.host_memory import address_of
from tfl.devices.cpu.host_step import HostStep
from tfl.devices.cpu.threads import Threads
from tfl.devices.cpu.toolchain import Toolchain
from tfl.engine.program.open_sizes import is_open


def _symbol(kernel: Kernel) -> str:
    """It depends on nothing else in the step, so that other steps find the kernel in the cache."""
    return f"{kernel.kind}_{hashlib.sha256(kernel.source.encode()).hexdigest()[:16]}"


def _unit(kernel: Kernel) -> str:
    text = f"{kernel.source}\n{entry_point(kernel, _symbol(kernel), 'KERNEL')}"
    return prelude([text], PlainC()) + text


class NativeStep(HostStep):
    def __init__(self, compiled: Compiled, device: str, toolchain: Toolchain, threads: Threads) -> None:
        super().__init__(compiled, device)
        self.threads, distinct = threads, compiled.distinct_kernels
        functions = []
        if distinct:
            library = toolchain.library([_unit(kernel) for kernel in distinct])
            functions = [ctypes.cast(library[_symbol(kernel)], ctypes.c_void_p).value for kernel in distinct]
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False  # ctypes never unloads one.
        self.functions = np.array(functions, np.uintp)
        self.orders = Orders(compiled)
        parts = (*self.setup_parts, compiled.commands, compiled.commit)
        self.starts = {id(part): self.orders.add_routine(part) for part in parts}
        self.alone: dict[Kernel, int] = {}  # Where the orders that run just one kernel start.
        self._publish()

    def _publish(self) -> None:
        """Fills in runtime.c's `tfl_step`."""
        table = [order._replace(b=0) if is_open(order.b) else order for order in self.orders.table]
        self.tables = np.array(table, np.int64), np.array(self.orders.arguments, np.int64)
        self.open_counts: dict[int, list[int]] = {}  # The orders that have each.
        for place, order in enumerate(self.orders.table):
            if is_open(order.b):
                self.open_counts.setdefault(order.b, []).append(place)
        addresses = map(address_of, (*self.tables, self.functions, self.words, self.scratch))
        self.record = np.array([*addresses, self.layout.scratch_bytes], np.uintp)
        self.address = address_of(self.record)

    def resize(self, sizes: Mapping[str, int]) -> None:
        super().resize(sizes)
        for count, places in self.open_counts.items():
            self.tables[0][places, 2] = self.sized(count)

    def perform(self, commands: Sequence[Command]) -> None:
        if self.timings is None:
            self.threads.follow(self.address, self.starts[id(commands)], may_pause=commands is not self.compiled.commit)
            return
        if not self.alone:
            self.alone = {kernel: self.orders.add_routine([kernel]) for kernel in self.compiled.kernels}
            self._publish()
            self.resize(self.sizes)
        for command in commands:
            if isinstance(command, Control):
                self.drive(command)
            else:
                start = time.perf_counter()
                self.threads.follow(self.address, self.alone[command])
                self.note_time(command, start, time.perf_counter())
