"""runtime.c, loaded into this process, and its one pool of threads."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from pathlib import Path

from tfl.devices.compiler.emit.dialects import PlainC
from tfl.devices.compiler.emit.library import prelude
from tfl.devices.cpu.toolchain import Toolchain, candidates, toolchain_of
from tfl.graphio.diagnostics import TflError
from tfl.graphio.extras import how_to_install

_PATIENCE_MICROSECONDS = 50_000  # How long Ctrl-C may wait, unless one kernel takes longer.


def runtime_source() -> str:
    return Path(__file__).with_name("runtime.c").read_text("utf-8")


@functools.cache
def load_runtime(toolchain: Toolchain) -> ctypes.CDLL:
    """The kernels' prelude refuses a compiler that would get them wrong, before anything that it builds is loaded."""
    return toolchain.library([prelude([], PlainC()) + runtime_source()])


@functools.cache
def working_toolchain() -> Toolchain:
    """The first compiler that can build and load the runtime."""
    if os.name != "posix":
        raise TflError("it needs POSIX threads, which this system lacks", help="use opencl or numpy", code="device")
    failures = []
    for command in candidates():
        try:
            load_runtime(toolchain := toolchain_of(*command))
            return toolchain
        except TflError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    raise TflError("no C compiler was found", help=f"install gcc or clang, or {how_to_install('cc')}", code="device")


class Threads:
    """They start when they are first needed, and again in a forked child, which inherits none."""

    def __init__(self, toolchain: Toolchain, count: int) -> None:
        self.count = count
        library = load_runtime(toolchain)
        self._open, self._follow = library.tfl_pool_open, library.tfl_follow
        self._open.argtypes, self._open.restype = [ctypes.c_int], ctypes.c_void_p
        self._follow.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
        self._follow.restype = ctypes.c_int64
        self._forget_pool()
        os.register_at_fork(after_in_child=self._forget_pool)

    def _forget_pool(self) -> None:
        self._pool: int | None = None
        self._turn = threading.Lock()

    def follow(self, step: int, place: int, may_pause: bool = True) -> None:
        """Follows the orders of the `tfl_step` at the address `step`, from `place` to their end. Python's signal
        handlers run in the pauses."""
        while place >= 0:
            with self._turn:
                self._pool = self._pool or self._open(self.count)
                place = self._follow(self._pool, step, place, _PATIENCE_MICROSECONDS * may_pause)


@functools.cache
def threads_of(toolchain: Toolchain, count: int) -> Threads:
    return Threads(toolchain, count)
