"""Turns a step's commands into the table that runtime.c follows, so that loops and branches need no Python."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.emit.operations import storage_type
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.target import Command, Kernel


class Kind(IntEnum):
    """With what an order's numbers mean. `c` is where to go on, in those that jump."""

    END = 0
    KERNEL = 1  # Function a, over b work-items, whose arguments are listed from place c on.
    KERNEL_BESIDE = 2  # The same, but it need not wait for the kernel before it.
    START = 3  # The loop whose counter is word a begins.
    LEAVE_AT = 4  # Jumps if loop a has run b times.
    LEAVE_UNLESS = 5  # Jumps unless the flag at the address in word a, plus word b, is true.
    REPEAT = 6  # Counts an iteration of loop a, whose counter keeps the bits b of the count, and jumps.
    JUMP = 7


class Order(NamedTuple):
    kind: Kind
    a: int = 0
    b: int = 0
    c: int = 0


class Orders:
    """Functions are numbered in the order of `compiled.names`."""

    def __init__(self, compiled: Compiled) -> None:
        assert compiled.layout
        self.word_of = compiled.layout.word_of
        self.functions = {source: i for i, source in enumerate(compiled.names)}
        self.table: list[Order] = []
        self.arguments: list[int] = []

    def add_routine(self, commands: Sequence[Command]) -> int:
        """Gives the place to start from."""
        start = len(self.table)
        self._add_all(commands)
        self.table.append(Order(Kind.END))
        return start

    def _add_all(self, commands: Sequence[Command]) -> None:
        for position, command in enumerate(commands):
            if isinstance(command, Kernel):
                kind = Kind.KERNEL if command.waits or position == 0 else Kind.KERNEL_BESIDE
                self.table.append(Order(kind, self.functions[command.source], command.groups, len(self.arguments)))
                self.arguments += [self.word_of[region.buffer] for region in command.regions]
                self.arguments += [self.word_of[counter] for counter in command.counters]
            elif command.kind == "cond":
                self._add_branch(command)
            else:
                self._add_loop(command)

    def _add_branch(self, control: Control[Kernel]) -> None:
        self.table.append(Order(Kind.START, self.word_of[control.counter]))
        to_false = self._add(self._test_of(control))
        self._add_all(control.bodies[0])
        to_end = self._add(Order(Kind.JUMP))
        self._land(to_false)
        self._add_all(control.bodies[1])
        self._land(to_end)

    def _add_loop(self, control: Control[Kernel]) -> None:
        counter = self.word_of[control.counter]
        top = self._add(Order(Kind.START, counter)) + 1
        exits = [] if control.limit is None else [self._add(Order(Kind.LEAVE_AT, counter, control.limit))]
        exits += [] if control.flag is None else [self._add(self._test_of(control))]
        self._add_all(control.bodies[0])
        self.table.append(Order(Kind.REPEAT, counter, control.counter_bits, top))
        for place in exits:
            self._land(place)

    def _test_of(self, control: Control[Kernel]) -> Order:
        assert control.flag
        return Order(Kind.LEAVE_UNLESS, self.word_of[control.flag.buffer], self.word_of[control.counter])

    def _add(self, order: Order) -> int:
        self.table.append(order)
        return len(self.table) - 1

    def _land(self, jump: int) -> None:
        """Aims an earlier order at the next one to be added."""
        self.table[jump] = self.table[jump]._replace(c=len(self.table))


def entry_point(kernel: Kernel, name: str, callee: str) -> str:
    """A function of the one type that runtime.c calls, which hands a kernel its own arguments."""
    arguments = [
        f"({storage_type(region.dtype)} *)(__UINTPTR_TYPE__)words[which[{i}]]"
        for i, region in enumerate(kernel.regions)
    ]
    arguments += [f"words[which[{len(kernel.regions) + i}]]" for i in range(len(kernel.counters))]
    return (
        f"void {name}(const i64 *words, const i64 *which, i64 item, char *scratch) {{\n"
        f"  {callee}({', '.join(arguments)}, item, scratch);\n}}\n"
    )
