"""Reads files and text for a model's placeholders, in the way that training read its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.program.dims import differ, is_symbolic
from tfl.engine.program.dtypes import STRING
from tfl.engine.runtime.feeds import declared_dtype, declared_shape, feed_target, fitted_shape
from tfl.engine.runtime.snapshots import class_lists
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.examples import Examples, Need, Values, in_memory
from tfl.graphio.data.sources import Reader, companions
from tfl.graphio.diagnostics import Location, SourceFile, announce
from tfl.graphio.syntax.classes import COLUMN_NAMES, Classes
from tfl.graphio.syntax.data_source import Source, read_inputs
from tfl.graphio.syntax.tree import tree_of


def trained_inputs(graph: Graph, checkpoint: Checkpoint | None) -> dict[str, Source]:
    """How each placeholder's data is read: as the checkpoint says, and else as the graph's `inputs` do."""
    inputs = {name: replace(source, learnt=dict(source.learnt)) for name, source in graph.document.inputs.items()}
    if checkpoint and (recorded := checkpoint.state.get("inputs")):
        inputs |= read_inputs(tree_of(recorded, Location(SourceFile("the checkpoint", "inputs"), 1, 1, len("inputs"))))
    return inputs


def recorded_inputs(sources: dict[str, Source]) -> dict[str, dict[str, Any]]:
    """For a checkpoint. Columns that were chosen by number go by their names, if they had any."""
    recorded = {}
    for name, source in sources.items():
        learnt = dict(source.learnt)
        columns = tuple(learnt.pop(f"column {i}", column) for i, column in enumerate(source.columns))
        recorded[name] = replace(source, columns=columns, learnt=learnt).settings()
    return recorded


def need_of(graph: Graph, ref: Ref, classes: Classes) -> Need:
    shape = declared_shape(ref)
    sizes = None if shape is None else tuple(None if is_symbolic(size) else size for size in shape)
    return Need(declared_dtype(ref) == STRING, classes, sizes)


class ModelInputs:
    """What a model knows about its placeholders' data."""

    def __init__(self, graph: Graph, checkpoint: Checkpoint | None) -> None:
        self.graph, self.classes = graph, class_lists(graph, checkpoint)
        self.trained = trained_inputs(graph, checkpoint)

    def settings(self, name: str) -> Source | None:
        """Those of an untrained model, or of a run that recorded none, are in its `train` section."""
        document = self.graph.document
        found = self.trained.get(name) or (document.train.data.get(name) if document.train else None)
        if found is None:
            return None
        return found if name in self.trained else replace(found, learnt=dict(found.learnt))

    def followed(self, name: str, source: Source, reader: Reader) -> Source:
        """`source`, with the model's settings for that placeholder."""
        if (trained := self.settings(name)) is None:
            return source
        followed = reader.as_trained(source, trained)
        if not source.tokenizer:  # The model's own is relative to its file.
            Reader(self.graph.document.folder, self.graph.document.roots).read_tokenizer(followed)
        return followed

    def need(self, ref: Ref, source: Source) -> Need:
        need = need_of(self.graph, ref, dict(self.classes.get(ref.name, {})))
        need.is_settled = ref.name in self.trained and source.learnt is self.trained[ref.name].learnt
        need.is_settled &= bool(source.learnt or need.classes or self.graph.document.train)
        return need

    def read(self, name: str, source: Source, roots: Sequence[Path] | None = None) -> dict[str, Values]:
        """A feed for that placeholder, and for any that the source names. Large ones stay on disk."""
        ref, reader = feed_target(self.graph, name), Reader(Path(), roots)
        source = self.followed(ref.name, source, reader)
        need, learnt = self.need(ref, source), set(source.learnt)
        known = {*need.classes, COLUMN_NAMES}
        values = reader.open(source, need)
        if need.classes.keys() - known:
            message = f"the model has no class list for the text in {source}, so it is numbered in its own sorted order"
            announce(message, f"--restore the run that was trained on it, or list it under classes: {ref.name}:")
        if any(key.startswith("fill") for key in source.learnt.keys() - learnt):
            announce(f"the model has learnt no fill for {source}, so it is filled from itself", "--restore its run")
        found = {name: values} | companions(source, values)
        return {key: _fitted(feed_target(self.graph, key), value) for key, value in found.items()}


def _fitted(ref: Ref, values: Values) -> Values:
    """In the shape that `ref` takes, if only flattening or axes of size 1 differ."""
    declared = declared_shape(ref)
    if declared is None or (isinstance(values, Examples) and values.ndim == len(declared)):
        return values
    values = in_memory(values)
    example = fitted_shape(values.shape[1:], declared[1:]) if declared and values.ndim else None
    if example is not None and not differ(len(values), declared[0]):
        return values.reshape(len(values), *example)
    if values.shape[:1] == (1,) and values.ndim == len(declared) + 1 > 2:  # One picture, for a model without a batch.
        return values.reshape(values.shape[1:])
    is_one_line = sum(size != 1 for size in values.shape) <= 1
    shape = fitted_shape(values.shape, declared) if is_one_line or not is_symbolic(sum(declared)) else None
    return values if shape is None else values.reshape(shape)
