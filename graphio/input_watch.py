"""Knows which files a job has read, so that no output replaces one, and notices if one changes while it is in use."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from tfl.graphio.diagnostics import TflError

_MAP_FIXED = 0x10  # On Linux and macOS alike. Python's mmap does not name it.


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    """It changes when a file is written, and not when it is renamed or replaced."""
    return status.st_size, status.st_mtime_ns


def changed_error(name: str) -> TflError:
    help = "start again; to update a file that is in use, write a new one and rename it"
    return TflError(f"{name} was changed while it was in use", help=help, code="changed")


class _OpenFile:
    """A file whose bytes are still being used."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self.descriptor = name, os.dup(file.fileno())
        self.stamp, self._changed = stamp_of(os.fstat(self.descriptor)), False

    def has_changed(self) -> bool:
        self._changed = self._changed or (self.descriptor >= 0 and stamp_of(os.fstat(self.descriptor)) != self.stamp)
        return self._changed

    def close(self) -> None:
        self.has_changed()
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)


class InputWatch:
    """It is the current one inside a `with` block."""

    def __init__(self, paths: Iterable[str] = (), open_files: Iterable[_OpenFile] = ()) -> None:
        self.paths, self.open_files = set(paths), list(open_files)

    def __enter__(self) -> InputWatch:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


_current: ContextVar[InputWatch | None] = ContextVar("input_watch", default=None)
_mappings: weakref.WeakKeyDictionary[mmap.mmap, _OpenFile] = weakref.WeakKeyDictionary()


def watching_inputs(outer: InputWatch | None = None) -> InputWatch:
    """It also looks after the files of `outer`, such as the weights of the model that a request uses."""
    return InputWatch(outer.paths, outer.open_files) if outer else InputWatch()


def current_watch() -> InputWatch | None:
    return _current.get()


def note_input(path: str | Path) -> None:
    if watch := _current.get():
        watch.paths.add("/dev/stdin" if str(path) == "-" else os.path.abspath(path))


def is_input(path: str | Path) -> bool:
    """Under any of its names."""

    def is_same(other: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return os.path.samefile(path, other)
        return False

    return (watch := _current.get()) is not None and os.path.isfile(path) and any(map(is_same, list(watch.paths)))


def require_unchanged(only: Iterable[object] | None = None) -> None:
    """Whatever was computed from a file that has changed must not be used. `only` names some mappings."""
    if only is not None:
        files = [_mappings[one] for one in only if isinstance(one, mmap.mmap) and one in _mappings]
    else:
        files = watch.open_files if (watch := _current.get()) else []
    for file in files:
        if file.has_changed():
            raise changed_error(file.name)


def _watched(file: IO[bytes], name: str) -> _OpenFile:
    opened = _OpenFile(file, name)
    if watch := _current.get():
        watch.open_files.append(opened)
    return opened


@contextlib.contextmanager
def reading_slowly(file: IO[bytes], name: str) -> Iterator[None]:
    """For a file that is read a piece at a time, while other work goes on."""
    with contextlib.closing(_watched(file, name)):
        yield


def map_file(file: IO[bytes], name: str) -> mmap.mmap:
    opened, mapping = _watched(file, name), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    weakref.finalize(mapping, opened.close).atexit = False
    _mappings[mapping] = opened
    if os.name == "posix":  # Windows lets no one shorten a mapped file.
        _survive_truncation()
    return mapping


@functools.cache
def _survive_truncation() -> Any:
    """Reading a mapping past the end of a file that has been cut short raises SIGBUS, which would end the process.

    The handler puts zeros there, so that the step ends and `require_unchanged` can refuse it. It cannot be one of
    Python's own, which run only after the faulting instruction has been tried again. Gives what must stay alive.
    """
    import ctypes
    import signal

    import numpy as np

    libc = ctypes.CDLL(None)
    libc.signal.argtypes, libc.signal.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]

    def on_bus_error(number: int) -> None:
        changed = [mapping for mapping, file in list(_mappings.items()) if file.has_changed()]
        for mapping in changed:
            address, flags = np.frombuffer(mapping, np.uint8).ctypes.data, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
            libc.mmap(address, len(mapping), mmap.PROT_READ, flags, -1, 0)
        if not changed:  # It has another cause.
            libc.signal(number, previous)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(on_bus_error)
    previous = libc.signal(signal.SIGBUS, ctypes.cast(handler, ctypes.c_void_p))
    return handler
