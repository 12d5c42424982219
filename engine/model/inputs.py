"""Reads files and text for a model's placeholders, in the way that training read its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.program.dims import differ, is_symbolic, shapes_differ
from tfl.engine.program.dtypes import STRING
from tfl.engine.runtime.feeds import declared_dtype, declared_shape, feed_target, fitted_shape
from tfl.graphio.data.examples import Examples, Need, Values, in_memory
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.sources import Reader, companions
from tfl.graphio.data.tensors.readers import BINARY_SUFFIXES, format_suffix
from tfl.graphio.diagnostics import announce
from tfl.graphio.syntax.classes import COLUMN_NAMES, Classes
from tfl.graphio.syntax.data_source import Source


class ModelInputs:
    """What a model knows about its placeholders' data."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.document = graph, graph.document

    def settings(self, name: str) -> Source | None:
        """A copy, to which a reader may add what it learns. An untrained model's are in its `train` section."""
        found = self.document.inputs.get(name) or (self.document.train.data.get(name) if self.document.train else None)
        return found and replace(found, learnt=dict(found.learnt))

    def followed(self, name: str, source: Source, reader: Reader) -> Source:
        """`source`, with the model's settings for that placeholder."""
        trained = self.settings(name)
        return source if trained is None else self.with_tokenizer(source, reader.as_trained(source, trained))

    def moved(self, name: str, place: Source) -> Source:
        """The placeholder's own source, at another place. Any settings that `place` has come first."""
        trained, suffix = self.settings(name) or Source(), format_suffix(place.file)
        if suffix in (*BINARY_SUFFIXES, ".json"):
            place = replace(place, key=place.key or (None if suffix == ".npy" else trained.key))
            trained = replace(trained, columns=() if trained.names else trained.columns)
        elif not place.file or kind_of(place.file) in ("picture", "sound", "text" if trained.is_tokenized else ""):
            trained = replace(trained, columns=())
        return self.with_tokenizer(place, self._with_folder(name, place).following(trained))

    def _with_folder(self, name: str, place: Source) -> Source:
        """A new table's paths are relative to the folder that those of training were."""
        own = self.document.train.data.get(name) if self.document.train else None
        if own and own.file and own.folder and place.file and place.folder is None and not kind_of(place.file):
            return replace(place, folder=str(self.document.folder / own.folder))
        return place

    def with_tokenizer(self, given: Source, followed: Source) -> Source:
        if not given.tokenizer:  # The model's own is relative to the model's file.
            Reader(self.document.folder, self.document.roots).read_tokenizer(followed)
        return followed

    def need(self, ref: Ref) -> Need:
        return need_of(ref, dict(self.document.classes.get(ref.name, {})))

    def read(self, name: str, source: Source, roots: Sequence[Path] | None = None) -> dict[str, Values]:
        """A feed for that placeholder, and for any that the source names. Large ones stay on disk."""
        ref, reader = feed_target(self.graph, name), Reader(Path(), roots)
        source, need = self.followed(ref.name, source, reader), self.need(ref)
        with noting_lessons(ref, source, need):
            values = reader.open(source, need)
        found = {name: values} | companions(source, values)
        return {key: _fitted(feed_target(self.graph, key), value) for key, value in found.items()}


def need_of(ref: Ref, classes: Classes) -> Need:
    shape = declared_shape(ref)
    sizes = None if shape is None else tuple(None if is_symbolic(size) else size for size in shape)
    return Need(declared_dtype(ref) == STRING, classes, sizes)


@contextlib.contextmanager
def noting_lessons(ref: Ref, source: Source, need: Need) -> Iterator[None]:
    """Warns if the reading had to learn from this data what it should have known from training."""
    known, learnt = {*need.classes, COLUMN_NAMES}, set(source.learnt)
    yield
    if need.classes.keys() - known:
        message = f"the model has no class list for the text in {source}, so it is numbered in its own sorted order"
        announce(message, f"--restore the run that was trained on it, or list it under classes: {ref.name}:")
    if any(key.startswith("fill") for key in source.learnt.keys() - learnt):
        announce(f"the model has learnt no fill for {source}, so it is filled from itself", "--restore its run")


def _fitted(ref: Ref, values: Values) -> Values:
    """In the shape that `ref` takes, if only flattening or axes of size 1 differ."""
    declared = declared_shape(ref)
    if declared is None or (isinstance(values, Examples) and values.ndim == len(declared)):
        return values
    if isinstance(values, Examples) and len(values) == 1 and not shapes_differ(values.shape[1:], declared):
        return np.asarray(in_memory(values)[0])  # For a model that has no batch.
    values = in_memory(values)
    example = fitted_shape(values.shape[1:], declared[1:]) if declared and values.ndim else None
    if example is not None and not differ(len(values), declared[0]):
        return values.reshape(len(values), *example)
    is_one_line = sum(size != 1 for size in values.shape) <= 1
    shape = fitted_shape(values.shape, declared) if is_one_line or not is_symbolic(sum(declared)) else None
    return values if shape is None else values.reshape(shape)
