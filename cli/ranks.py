"""A process's life as one of several MPI ranks: finding the others, sharing standard input, and ending together."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tfl.cli.endings import FAILED, Ending
from tfl.engine.program.world import ALONE, World

# What MPICH's and Intel's mpiexec, Open MPI's, and srun say how many ranks there are with.
_SIZE_SETTINGS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_world = ALONE


def current_world() -> World:
    return _world


def announced_size() -> int:
    return next((int(text) for name in _SIZE_SETTINGS if (text := os.environ.get(name, "")).isdecimal()), 1)


def is_rank(arguments: Sequence[str]) -> bool:
    return announced_size() > 1 and arguments[:1] in (["run"], ["train"], ["eval"], ["bench"])


def as_rank(work: Callable[[], Ending]) -> Ending:
    """Only rank 0 prints. Whichever ranks fail, one message is shown, and all end with one code."""
    global _world
    from tfl.cli.launcher import MPI_HELP, Lifeline

    lifeline = Lifeline()
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())  # type: ignore[union-attr]
    try:
        from tfl.devices.mpi import MpiWorld, OtherRankFailed
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        lifeline.say("exit", FAILED)
        return Ending(FAILED, f"error: running on {announced_size()} ranks needs mpi4py: {cause}\nhelp: {MPI_HELP}")
    _world = world = MpiWorld()
    lifeline.say("rank", world.rank)
    errors = sys.stderr
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_SharedInput(world), 2**20))
    if world.rank:
        sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    try:
        ending = work() if world.size > 1 else Ending(FAILED, _MISMATCH)
    except OtherRankFailed:
        ending = Ending(FAILED)

    code = world.finish(
        *ending, lambda text: print(text, file=errors, flush=True), functools.partial(lifeline.say, "exit")
    )
    return Ending(code)


_MISMATCH = (
    "error: this process was started as one of several, but MPI finds no others\n"
    "help: the launcher and mpi4py must belong to the same MPI; with srun, pass --mpi=pmi2"
)


class _SharedInput(io.RawIOBase):
    """Rank 0's standard input, on every rank."""

    def __init__(self, world: World) -> None:
        self.world = world

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.world.broadcast(b"" if self.world.rank else os.read(0, len(buffer)))
        buffer[: len(data)] = data
        return len(data)
