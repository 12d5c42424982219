"""How a model's inputs are read. Training settles that once, and all that comes later only applies it."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, needed_by
from tfl.engine.program.dims import differ, is_symbolic, shapes_differ
from tfl.engine.program.dtypes import STRING
from tfl.engine.runtime.feeds import declared_dtype, declared_shape, feed_target, fitted_shape
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.examples import Examples, Need, Values, in_memory
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.sources import Reader, companions
from tfl.graphio.data.tensors.readers import BINARY_SUFFIXES, format_suffix
from tfl.graphio.data.windows import with_one_stride
from tfl.graphio.diagnostics import Location, SourceFile, TflError, announce
from tfl.graphio.syntax.classes import COLUMN_NAMES, Classes
from tfl.graphio.syntax.data_source import Source, read_inputs
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.tree import tree_of

_RECORDED = Location(SourceFile("the restored run", "its inputs"), 1, 1, len("its inputs"))
_MOVES = ("identity", "cast", "reshape", "expand_dims", "squeeze", "transpose", "concat", "list", "gather", "index")


def adopt(document: Document, checkpoint: Checkpoint) -> None:
    """Gives the document the recipe of the checkpoint's run, in place of its own."""
    state = checkpoint.state
    document.classes = document.classes | state.get("classes", {})
    if "position" in state or "run" in state:  # A run that recorded no inputs read what the file says.
        document.inputs = (document.train.data if document.train else {}) | document.inputs
    document.inputs = document.inputs | read_inputs(tree_of(state.get("inputs", {}), _RECORDED))


class Recipe:
    """For each placeholder: its source's settings, what training learnt from that, and its class lists.

    They are kept in the graph's document, since ops use the class lists and exports carry them. Readers get copies.
    """

    def __init__(self, graph: Graph, may_learn: bool = False) -> None:
        """If the graph `may_learn`, it has no weights that depend on how a feed's classes are numbered."""
        self.graph, self.document, self.may_learn = graph, graph.document, may_learn
        train = self.document.train
        self._sources = with_one_stride(train.data if train else {}) | self.document.inputs

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    @property
    def classes(self) -> dict[str, Classes]:
        return copy.deepcopy(self.document.classes)

    def recorded(self) -> dict[str, Any]:
        """For a checkpoint. Columns that were chosen by number go by their names, if they had any."""
        inputs = {}
        for name, source in self.document.inputs.items():
            learnt = dict(source.learnt)
            columns = tuple(learnt.pop(f"column {i}", column) for i, column in enumerate(source.columns))
            inputs[name] = replace(source, columns=columns, learnt=learnt).settings()
        return {"classes": self.classes, "inputs": inputs}

    def settings(self, name: str) -> Source | None:
        """An untrained model's are in its `train` section."""
        found = self._sources.get(name)
        return found and replace(found, learnt=dict(found.learnt))

    def column_names(self, name: str) -> list[str]:
        """What lies along the last axis of a placeholder that takes a table's numbers. A date gives `COLUMN.PART`."""
        source, names = self._sources.get(name, Source()), list[str]()
        for i, column in enumerate(() if source.is_tokenized else source.columns):
            column = source.learnt.get(f"column {i}", str(column))
            names += [f"{column}.{part}" for part in source.date_parts(i)] or [column]
        return names

    def read_files(self) -> None:
        """Reads the model's tokenizers and preprocessors once and for all, for a caller that will apply it often."""
        for name, source in self._sources.items():
            self._sources[name] = self._with_tokenizer(Source(), replace(source, learnt=dict(source.learnt)))

    def followed(self, name: str, source: Source, reader: Reader) -> Source:
        """`source`, which is for that placeholder alone, with the model's settings."""
        trained = self.settings(name)
        self._require_same_dates(source, trained)
        return source if trained is None else self._with_tokenizer(source, reader.as_trained(source, trained))

    def _require_same_dates(self, source: Source, trained: Source | None) -> None:
        """Other parts may be as many, and would then be taken for those that the weights know."""
        if not self.may_learn and trained and trained.dates and source.dates not in ((), trained.dates):
            message = f"the model takes the dates [{', '.join(trained.dates)}], and no others"
            raise TflError(message, source.location, "leave dates out", "data")

    def moved(self, names: Sequence[str], place: Source, reader: Reader) -> dict[str, Source]:
        """Each placeholder's part of `place`, which holds all the model's inputs. Its own settings come first."""
        needs_columns = sum(bool(self._sources.get(name, Source()).names) for name in names) > 1
        return {name: self._part(name, place, reader, needs_columns) for name in names}

    def _part(self, name: str, place: Source, reader: Reader, needs_columns: bool) -> Source:
        """A .txt file has a text on each line, unless the model `needs_columns`."""
        trained, suffix = self.settings(name) or Source(), format_suffix(place.file)
        self._require_same_dates(place, trained)
        takes_lines = trained.is_tokenized and not needs_columns
        if suffix in (*BINARY_SUFFIXES, ".json") and not reader.is_table(place.following(trained)):
            place = replace(place, key=place.key or (None if suffix == ".npy" else trained.key))
            trained = replace(trained, columns=() if trained.names else trained.columns)
        elif not place.file or kind_of(place.file) in ("picture", "sound", "text" if takes_lines else ""):
            trained = replace(trained, columns=())
        return self._with_tokenizer(place, reader.written_as(self._with_folder(name, place), trained))

    def _with_folder(self, name: str, place: Source) -> Source:
        """A new table's paths are relative to the folder that those of training were, while that is there."""
        own = self.document.train.data.get(name) if self.document.train else None
        is_table = place.file and place.folder is None and not kind_of(place.file)
        if (
            own
            and own.file
            and own.folder
            and is_table
            and os.path.isdir(folder := self.document.data_folder / own.folder)
        ):
            return replace(place, folder=str(folder))
        return place

    def _with_tokenizer(self, given: Source, followed: Source) -> Source:
        beside_model = Reader(self.document.folder, self.document.roots)  # The model's own are relative to its file.
        if not given.tokenizer:
            beside_model.read_tokenizer(followed)
        if not given.preprocessor:
            beside_model.read_preprocessor(followed)
        return followed

    def need(self, ref: Ref, learns: bool = False) -> Need:
        shape, classes = declared_shape(ref), dict(self.document.classes.get(ref.name, {}))
        sizes = None if shape is None else tuple(None if is_symbolic(size) else size for size in shape)
        return Need(declared_dtype(ref) == STRING, classes, sizes, learns, gaps_are_nan=self._tests_for_nan(ref))

    def _tests_for_nan(self, ref: Ref) -> bool:
        """Whether the graph fills this input's gaps itself, as an imputer or a boosted tree does."""
        tested = [node.inputs[0] for node in self.graph.nodes if node.op.name == "is_nan"]
        changed = (
            {Ref(node) for node in self.graph.nodes if node.op.name not in (*_MOVES, "placeholder")} if tested else ()
        )
        return ref.node in needed_by(tested, changed)

    def read(self, name: str, source: Source, roots: Sequence[Path] | None = None) -> dict[str, Values]:
        """A feed for that placeholder, and for any that the source names. Large ones stay on disk."""
        ref, reader = feed_target(self.graph, name), Reader(Path(), roots)
        source = self.followed(ref.name, source, reader)
        need = self.need(ref, learns=self.may_learn)
        known = {*need.classes, COLUMN_NAMES}
        values = reader.open(source, need)
        if need.classes.keys() - known:
            message = f"the graph has no class list for the text in {source}, so it is numbered in its own sorted order"
            announce(message, f"to choose the numbers, list it under classes: {ref.name}:")
        found: Mapping[str, Values] = {name: values} | companions(source, values)
        return {key: _fitted(feed_target(self.graph, key), value) for key, value in found.items()}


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
