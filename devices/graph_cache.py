"""Keeps checked graphs on disk, with their weights, so that a later process neither parses nor imports the model."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tfl.devices.array_files import Place, fits_in_cache, mapped_arrays, store_arrays
from tfl.devices.cache import recall, remember
from tfl.devices.fingerprints import code_version, start_file_digest
from tfl.graphio.diagnostics import Diagnostic, TflError, notify, recording_notices
from tfl.graphio.files import Lookup, confined_path, watching_lookups
from tfl.graphio.limits import allow_deep_expressions

if TYPE_CHECKING:
    from tfl.engine.graph.nodes import Graph

_READERS = ("yaml", "onnx", "tensorboard")  # The packages that have a say in what a file means.
_UNREADABLE = (OSError, ValueError, TflError)  # Reading the graph afresh will explain these.

_Source = Path | Lookup  # The model's own file, or how the graph names another.
_State = tuple[str, bytes]  # A file's real path and digest.


class Opened(NamedTuple):
    graph: Graph
    seed: int | None  # To use in place of the file's.
    token: str | None = None  # Names this entry of the cache, to which traced steps belong.


class _Entry(NamedTuple):
    files: dict[_Source, _State]
    notices: list[Diagnostic]
    data: bytes
    places: list[Place]
    token: str


def open_graph(file: str, options: object, read: Callable[[], tuple[Graph, int | None]]) -> Opened:
    """What `read` gives. `options` is whatever decides that apart from the files, and has a `repr` that says it all."""
    if file == "-" or not os.path.isfile(file):
        return Opened(*read())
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


def _read_and_remember(file: str, key: str, read: Callable[[], tuple[Graph, int | None]]) -> Opened:
    from tfl.engine.runtime.pickles import graph_to_bytes

    files: dict[_Source, _State | None] = {}

    def watch(source: _Source) -> None:
        """Before the file is read, so that an edit at any later time is noticed."""
        if source not in files:
            with watching_lookups(None):
                files[source] = _start_state(source)()

    watch(Path(file))
    with watching_lookups(watch), recording_notices() as notices:
        graph, seed = read()
    known = {source: state for source, state in files.items() if state}
    if known == files:
        with contextlib.suppress(RecursionError):
            data, arrays = graph_to_bytes(graph, seed)
            places = store_arrays(arrays)
            entry = _Entry(known, notices, data, places or [], os.urandom(16).hex())
            # Going on with the cache's copy frees the weights that were read, and makes the first run like later ones.
            if places is not None and (opened := _unless_stale(entry)):
                remember("graph", key, pickle.dumps(entry))
                return opened
    return Opened(graph, seed)


def _unless_stale(entry: _Entry) -> Opened | None:
    states = {source: _start_state(source) for source in entry.files}
    from tfl.engine.runtime.pickles import graph_from_bytes  # Slow, so it is done while the files are digested.

    if (arrays := mapped_arrays(entry.places)) is None:
        return None
    allow_deep_expressions()
    graph, seed = graph_from_bytes(entry.data, arrays)
    return Opened(graph, seed, entry.token) if {s: wait() for s, wait in states.items()} == entry.files else None


def _start_state(source: _Source) -> Callable[[], _State | None]:
    """A name is looked up afresh, since it may now lead to another file, or to one that is out of bounds."""
    try:
        path = source if isinstance(source, Path) else confined_path(*source)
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
