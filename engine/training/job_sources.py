"""Settles the sources of a job: the file's or the command line's, with what an earlier run learnt about them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tfl.engine.graph.nodes import Graph
from tfl.engine.runtime.feeds import declared_dtype
from tfl.graphio.data.sources import Opened, Reader
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source

Located = dict[str, tuple[Source, Reader]]
_CLASS_OPS = ("class_name", "class_count")


def located_sources(
    graph: Graph,
    in_file: Mapping[str, Source],
    given: Mapping[str, Source],
    folder: Path | None,
    trained: Mapping[str, Source],
) -> Located:
    """A file's sources are relative to it, and the command line's to the working directory.

    Each is a copy, to which reading adds what it learns. `trained` says how training read each placeholder.
    """
    document, opened, located = graph.document, Opened(), {}
    own = Reader(folder or document.folder, document.roots, opened)
    beside_graph = Reader(document.folder, document.roots)
    for name, source in {**in_file, **given}.items():
        source, reader = replace(source, learnt=dict(source.learnt)), own
        if name in given:  # What the user types may lie anywhere.
            is_there = folder and (folder / (source.file or source.folder or "")).exists()
            reader = Reader(folder if folder and is_there else Path(), None, opened)
        if model := trained.get(name) or (in_file.get(name) if name in given else None):
            source = reader.as_trained(source, replace(model, learnt=dict(model.learnt)))
        names_tokenizer = given[name].tokenizer if name in given else (own.folder / (source.tokenizer or "")).exists()
        try:
            (reader if names_tokenizer else beside_graph).read_tokenizer(source)
        except TflError as error:
            raise error.at(source.location) from None
        located[name] = replace(source, classes=True) if _must_have_classes(graph, name, source) else source, reader
    return _with_one_stride(located)


def _must_have_classes(graph: Graph, name: str, source: Source) -> bool:
    """A column of numbers is classes if the graph asks for their names or their count."""
    ref = graph.find(name)
    is_asked = any(node.op.name in _CLASS_OPS and node.args["label"] == ref for node in graph.nodes)
    dtype = declared_dtype(ref) if ref else None
    is_all_classes = len(source.columns) == 1 or (dtype is not None and dtype.kind in "iu")
    return is_asked and is_all_classes and bool(source.file) and not source.is_tokenized and not source.dates


def _with_one_stride(located: Located) -> Located:
    """Windows from one file belong together, so a stride that one of them gives holds for all."""
    strides: dict[str, int] = {}
    for source in (source for source, _ in located.values() if source.stride):
        if strides.setdefault(str(source), source.stride or 0) != source.stride:
            message = f"the windows of {source} have different strides, so they would not belong together"
            raise TflError(message, source.location, "give them one stride", "data")
    return {
        name: (replace(source, stride=strides.get(str(source))) if source.window else source, reader)
        for name, (source, reader) in located.items()
    }
