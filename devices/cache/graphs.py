"""Keeps checked graphs on disk, with their weights, so that a later process neither parses nor imports the model."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tfl.devices.cache.arrays import Place, fits_in_cache, mapped_arrays, store_arrays
from tfl.devices.cache.fingerprints import code_version, start_file_digest
from tfl.devices.cache.store import outlasts_process, recall, remember
from tfl.graphio.diagnostics import Diagnostic, TflError, notify, recording_notices
from tfl.graphio.files import Lookup, confined_path, is_gguf, watching_lookups
from tfl.graphio.input_watch import note_input
from tfl.graphio.limits import allow_deep_expressions

if TYPE_CHECKING:
    from tfl.engine.graph.nodes import Graph

_READERS = ("yaml", "onnx", "tensorboard")  # The packages that have a say in what a file means.
_UNREADABLE = (OSError, ValueError, TflError)  # Reading the graph afresh will explain these.

_QUICK_BYTES = 16 * 2**20  # Files of this size take about 10 ms to digest and to check.
_BYTES_A_NODE = 2**20  # These take about as long to digest as a node takes to parse, check and trace.

_Source = Path | Lookup  # The model's own file, or how the graph names another.
_State = tuple[str, bytes]  # A file's real path and digest.


class Opened(NamedTuple):
    graph: Graph
    token: str | None = None  # Names this entry of the cache, to which traced steps belong.
    lookups: Sequence[Lookup] = ()  # How it names the files that it read.


class _Entry(NamedTuple):
    files: dict[_Source, _State]
    notices: list[Diagnostic]
    data: bytes
    places: list[Place]
    token: str


def open_graph(file: str, options: object, read: Callable[[], Graph]) -> Opened:
    """What `read` gives. `options` is whatever decides that apart from the files, and has a `repr` that says it all."""
    if file == "-" or not os.path.isfile(file) or not outlasts_process():
        with watching_lookups((lookups := list[Lookup]()).append):
            return Opened(read(), None, lookups)
    key = repr((code_version(), list(map(_installed, _READERS)), file, os.path.abspath(file), options))
    if stored := recall("graph", key):
        # Only tfl writes this folder, and it holds machine code anyway. Users' files are never unpickled.
        entry: _Entry = pickle.loads(stored)
        if opened := _unless_stale(entry):
            for notice in entry.notices:
                notify(notice)
            return opened
    return _read_and_remember(file, key, read)


def _installed(package: str) -> object:
    spec = importlib.util.find_spec(package)
    return spec and spec.origin and (spec.origin, os.stat(spec.origin).st_ctime_ns)


def _read_and_remember(file: str, key: str, read: Callable[[], Graph]) -> Opened:
    from tfl.engine.runtime.lowering.pickles import NOT_PLAIN_DATA, graph_to_bytes

    witness = _Witness(Path(file))
    with watching_lookups(witness.look_at), recording_notices() as notices:
        graph = read()
    # `load` maps a large file without reading it, so a small graph around a large table starts sooner as it is.
    pays = graph.document.unsaved or witness.large_bytes <= _BYTES_A_NODE * len(graph.nodes)
    if pays and (files := witness.states()):
        with contextlib.suppress(*NOT_PLAIN_DATA):
            data, arrays = graph_to_bytes(graph)
            places = store_arrays(arrays)
            entry = _Entry(files, notices, data, places or [], os.urandom(16).hex())
            # Going on with the cache's copy frees the weights that were read.
            if places is not None and (opened := _unless_stale(entry, None if places else graph)):
                remember("graph", key, pickle.dumps(entry))
                return opened
    return Opened(graph, None, _lookups(witness.digested))


def _lookups(sources: Iterable[_Source]) -> list[Lookup]:
    return [source for source in sources if isinstance(source, Lookup)]


class _Witness:
    """Notes what each file is before the graph reads it, so that an edit meanwhile is noticed too."""

    def __init__(self, file: Path) -> None:
        self.digested: dict[_Source, _State | None] = {file: _start_state(file)()}
        self.large: dict[Lookup, tuple[Path, os.stat_result]] = {}  # Digested only once it is clear that it pays.

    def look_at(self, lookup: Lookup) -> None:
        if lookup not in self.digested:
            self.digested[lookup] = None
            with watching_lookups(None), contextlib.suppress(*_UNREADABLE):
                path = confined_path(*lookup)
                if path.exists() and (status := path.stat()).st_size > _QUICK_BYTES:
                    self.large[lookup] = path, status
                else:
                    self.digested[lookup] = _start_state(lookup)()

    @property
    def large_bytes(self) -> int:
        return sum(status.st_size for _, status in self.large.values())

    def states(self) -> dict[_Source, _State] | None:
        """None unless every file's is known."""
        for lookup, (path, before) in self.large.items():
            state = _start_state(lookup)()
            with contextlib.suppress(OSError):
                self.digested[lookup] = state if _stamp(path.stat()) == _stamp(before) else None
        known = {source: state for source, state in self.digested.items() if state}
        return known if known == self.digested else None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _unless_stale(entry: _Entry, graph: Graph | None = None) -> Opened | None:
    """`graph` is the entry's, if the caller has that already."""
    states = {source: _start_state(source) for source in entry.files}
    from tfl.engine.runtime.lowering.pickles import (
        graph_from_bytes,  # Slow, so it is done while the files are digested.
    )

    if (arrays := mapped_arrays(entry.places)) is None:
        return None
    allow_deep_expressions()
    graph = graph or graph_from_bytes(entry.data, arrays)
    is_current = {source: wait() for source, wait in states.items()} == entry.files
    return Opened(graph, entry.token, _lookups(entry.files)) if is_current else None


def _gguf_state(file: Path) -> Callable[[], _State]:
    """A graph reads only its settings. Its weights are restored afresh each time."""
    from tfl.graphio.data.gguf.members import settings_digest

    state = os.path.realpath(file), settings_digest(file)
    return lambda: state


def _start_state(source: _Source) -> Callable[[], _State | None]:
    """A name is looked up afresh, since it may now lead to another file, or to one that is out of bounds."""
    try:
        path = source if isinstance(source, Path) else confined_path(*source)
        if gguf := next(filter(is_gguf, (path, path.parent)), None):
            return _gguf_state(gguf)
        if not path.exists():  # A file of optional settings, which may yet appear.
            return lambda: ("", b"")
        note_input(path)
        if not fits_in_cache(path.stat().st_size):
            return lambda: None
        digest = start_file_digest(path)
    except _UNREADABLE:
        return lambda: None

    def wait() -> _State | None:
        try:
            return os.path.realpath(path), digest()
        except _UNREADABLE:
            return None

    return wait
