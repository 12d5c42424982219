"""Opens the sources of a job: the file's or the command line's, with what an earlier run learnt about them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.inference.dataset import Column, Dataset, columns_of, dataset_of
from tfl.engine.model.recipe import Recipe
from tfl.engine.model.training_folder import saved_graph
from tfl.engine.program.dims import Sym, value_at
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype, declared_shape, feed_target
from tfl.engine.training.overrides import Overrides
from tfl.engine.training.splits import Split
from tfl.graphio.data.examples import Examples, Values
from tfl.graphio.data.next_tokens import read_next_tokens
from tfl.graphio.data.sources import Opened, Reader
from tfl.graphio.data.windows import with_one_stride
from tfl.graphio.diagnostics import TflError, announce, counted, listed
from tfl.graphio.syntax.classes import class_names
from tfl.graphio.syntax.data_source import WIDTH, Source

Located = dict[str, tuple[Source, Reader]]
_CLASS_OPS = ("class_name", "class_number", "class_count")


def located_sources(
    graph: Graph,
    in_file: Mapping[str, Source],
    given: Mapping[str, Source],
    overrides: Overrides,
    trained: Mapping[str, Source],
) -> Located:
    """A file's sources are relative to it, and the command line's to the working directory.

    Each is a copy, to which reading adds what it learns. `trained` says how training read each placeholder.
    """
    document, opened, located = graph.document, Opened() if overrides.opened is None else overrides.opened, {}
    own = Reader(overrides.data_folder or document.data_folder, document.roots, opened)
    beside_graph = Reader(document.folder, document.roots)
    for name, source in {**in_file, **given}.items():
        source, reader = replace(source, learnt=dict(source.learnt)), own
        if name in given:  # What the user types may lie anywhere.
            reader = Reader(overrides.folder_of(source), None, opened)
        elif overrides.data_folder:
            source = _found_in(overrides.data_folder, source)
        if (document.moved_from or saved_graph(document.folder)) and source.records is None:
            _require_at_hand(source, reader)
        if model := trained.get(name) or (in_file.get(name) if name in given else None):
            source = reader.as_trained(source, replace(model, learnt=dict(model.learnt)), by_name=name in trained)
        names_tokenizer = given[name].tokenizer if name in given else (own.folder / (source.tokenizer or "")).exists()
        try:
            (reader if names_tokenizer else beside_graph).read_tokenizer(source)
            (reader if name in given and given[name].preprocessor else beside_graph).read_preprocessor(source)
        except TflError as error:
            raise error.at(source.location) from None
        located[name] = replace(source, classes=True) if _must_have_classes(graph, name, source) else source, reader
    aligned = with_one_stride({name: source for name, (source, _) in located.items()})
    return {name: (aligned[name], reader) for name, (_, reader) in located.items()}


def _found_in(folder: Path, source: Source) -> Source:
    """A table's graph lies in its run's folder, and names it as `../t.csv`. `--data-dir` names the folder of t.csv."""
    name = os.path.basename(source.file)
    is_meant = source.file.startswith("../") and not (folder / source.file).exists() and (folder / name).exists()
    return replace(source, file=name) if is_meant else source


def _require_at_hand(source: Source, reader: Reader) -> None:
    path = reader.path(source.file) if source.file else reader.folder / (source.folder or "").replace("\\", "/")
    if path != "-" and not os.path.exists(path):
        help = "a training folder holds no data; check the path, or say where the data lies with --data-dir DIR"
        raise TflError(f"{path} does not exist", source.location, help, "file")


def _must_have_classes(graph: Graph, name: str, source: Source) -> bool:
    """A column of numbers is classes if the graph asks for their names or their count."""
    ref = graph.find(name)
    is_asked = any(node.op.name in _CLASS_OPS and node.args["label"] == ref for node in graph.nodes)
    dtype = declared_dtype(ref) if ref else None
    is_all_classes = len(source.columns) == 1 or (dtype is not None and dtype.kind in "iu")
    return is_asked and is_all_classes and bool(source.file) and not source.is_tokenized and not source.dates


def open_dataset(
    graph: Graph, sources: Located, fetches: Sequence[Ref], key: str, split: Split, learns: bool
) -> Dataset:
    """If it `learns`, new class lists go into the graph's document. Nothing is learnt from what `split` holds out."""
    _require_sources(graph, sources, fetches, key)
    columns, gaps = dict[Ref, Column](), dict[str, Array]()
    recipe, split = Recipe(graph), split.over([source for source, _ in sources.values()])
    for name, (source, reader) in sources.items():
        need = recipe.need(ref := feed_target(graph, name, "data"), learns)
        need.training_rows = split.training_rows_of_series if source.window else split.training_examples
        values = read_next_tokens(reader, source) if source.targets else reader.open(source, need)
        if source.skip_gaps and isinstance(values, np.ndarray) and not source.window:
            values, gaps[name] = _without_gaps(values)
        columns |= columns_of(graph, ref, source, values)
        if learns and _takes_its_width(graph, ref, source, values):
            source.learnt[WIDTH] = str(values.shape[1])
        columns[ref] = columns[ref]._replace(classes=class_names(need.classes))
        if learns and need.classes:
            graph.document.classes = graph.document.classes | {name: need.classes}
    data = dataset_of(columns)
    for name, is_gap in gaps.items():
        if count := int(is_gap.sum()):
            announce(f"left out {counted(count, 'row')} with no {listed(sources[name][0].columns, 'or') or name}")
            data.rows = data.rows[~is_gap[data.rows]]
    if not len(data):
        raise TflError(f"no row of the {key} is left", code="data")
    return data


def _without_gaps(values: Array) -> tuple[Array, Array]:
    """With 0 for each, and which rows had one."""
    is_gap = np.isnan(values)
    return np.where(is_gap, 0, values) if is_gap.any() else values, np.asarray(is_gap.reshape(len(values), -1).any(1))


def _takes_its_width(graph: Graph, ref: Ref, source: Source, values: Values) -> bool:
    """Whether the placeholder leaves its width to the data, and a variable's shape depends on that."""
    declared = declared_shape(ref) or ()
    if len(declared) != 2 or values.ndim != 2 or isinstance(values, Examples) or not isinstance(declared[1], Sym):
        return False
    sizes = [size for node in graph.variables.values() for size in declared_shape(Ref(node)) or ()]
    return any(value_at(size, {declared[1].name or "": 2}) != value_at(size, {}) for size in sizes)


def _require_sources(graph: Graph, sources: Located, fetches: Sequence[Ref], key: str) -> None:
    fed = {
        graph.require(other, key, source.location)
        for name, (source, _) in sources.items()
        for other in (name, *source.companions)
    }
    errors = [
        error_at(
            node,
            f"{key} has no source for {node.name}",
            f"add it under train: {key}:, or pass --{key} {node.name}=FILE",
            "missing-feed",
        ).first
        for node in graph.placeholders(fetches, fed)
    ]
    if errors:
        raise TflError.of(errors)
