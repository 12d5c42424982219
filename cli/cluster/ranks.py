"""A process's life as one of several MPI ranks: finding the others, sharing standard input, and ending together."""

from __future__ import annotations

import functools
import io
import itertools
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tfl.cli.exit_codes import FAILED, Ending
from tfl.engine.program.world import ALONE, World

# What MPICH's and Intel's mpiexec, and Open MPI's, say how many ranks there are with.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"  # srun sets it whether or not its tasks are meant to work together.
_world = ALONE


def current_world() -> World:
    return _world


def announced_size() -> int:
    texts = (os.environ.get(name, "") for name in (*_MPI_SIZES, _SLURM_SIZE))
    return next((int(text) for text in texts if text.isdecimal()), 1)


def is_rank(arguments: Sequence[str]) -> bool:
    """`--workers 1` works alone however it was started, and so does a command typed into `srun --pty bash`."""
    if arguments[:1] not in (["run"], ["train"], ["eval"], ["bench"]) or announced_size() == 1:
        return False
    is_alone = "--workers=1" in arguments or ("--workers", "1") in itertools.pairwise(arguments)
    is_under_mpiexec = "MPI_LOCALNRANKS" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    return not is_alone and (is_under_mpiexec or "SLURM_PTY_PORT" not in os.environ)


def _without_others(work: Callable[[], Ending], problem: str, help: str) -> Ending:
    """Tasks of srun may be separate jobs. Those of mpiexec were surely meant to be ranks."""
    if any(name in os.environ for name in _MPI_SIZES):
        return Ending(FAILED, f"error: {problem}\nhelp: {help}; to work alone, pass --workers 1")
    print(f"warning: this task works alone: {problem}\nhelp: {help}; or pass --workers 1", file=sys.stderr)
    return work()


def _warn_of_idle_cores(used: Collection[int]) -> None:
    """Open MPI binds each of up to two ranks to a single core, unless it is told otherwise."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and hasattr(os, "sched_getaffinity"):
        offered = os.sched_getaffinity(os.getppid())
        if len(used) <= len(offered) // 2:
            message = f"mpiexec has bound the ranks on this machine to {len(used)} of its {len(offered)} cores"
            print(f"warning: {message}\nhelp: to use them all, give it --bind-to none", file=sys.stderr)


def as_rank(work: Callable[[], Ending]) -> Ending:
    """Only rank 0 prints. Whichever ranks fail, one message is shown, and all end with one code."""
    global _world
    from tfl.cli.cluster.launcher import Lifeline
    from tfl.graphio.extras import how_to_install

    lifeline = Lifeline()
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())  # type: ignore[union-attr]
    try:
        from tfl.devices.cluster.mpi import MpiWorld, OtherRankFailed
    except (ImportError, RuntimeError) as error:
        lifeline.say("exit", FAILED)
        cause = str(error).splitlines()[0]
        return _without_others(
            work, f"running on {announced_size()} ranks needs mpi4py: {cause}", how_to_install("mpi")
        )
    _world = world = MpiWorld()
    lifeline.say("rank", world.rank)
    errors = sys.stderr
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_SharedInput(world), 2**20))
    if world.rank:
        sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    _warn_of_idle_cores(world.local_cores)
    try:
        ending = work() if world.size > 1 else _without_others(work, *_MISMATCH)
    except OtherRankFailed:
        ending = Ending(FAILED)

    code = world.finish(
        *ending, lambda text: print(text, file=errors, flush=True), functools.partial(lifeline.say, "exit")
    )
    return Ending(code)


_MISMATCH = (
    "this process was started as one of several, but MPI finds no others",
    "the launcher and mpi4py must belong to the same MPI; with srun, pass --mpi=pmi2",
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
