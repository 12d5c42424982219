"""Runs a model over new data, which is read as training read its own."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, error_at, needed_by
from tfl.engine.inference.batch_roles import mixes_examples
from tfl.engine.inference.batches import map_batches
from tfl.engine.inference.dataset import Batch, Column, Dataset, columns_of, dataset_of
from tfl.engine.model.model import Model
from tfl.engine.model.recipe import Recipe
from tfl.engine.program.dims import ceil_div, format_shape
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.signature import WHOLE
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.graphio.data.examples import Examples, Need
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.table import read_table
from tfl.graphio.data.windows import with_one_stride
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.syntax.train_section import DEFAULT_BATCH_SIZE

ALL_COLUMNS = "*"
_FAILED_CHECKS = ("run", "assertion", "not-finite")  # The codes of a step that the values make fail.
_ROWS_A_BATCH = 2048  # Of a table. With fewer, the time goes to Python.
_TOKENS_A_BATCH = 512  # Enough for products to run at full speed. More would only take memory.
_LEAST_TOKENS, _LEAST_FILLED = 192, 0.9  # Past so many tokens, a text that needs more padding begins a new batch.
_SORTED_TOGETHER = 2048  # Examples, whose results wait in memory for their turn.
_FEED_BYTES = 2**19  # Of a batch of numbers, since a model's activations may be a thousand times its input.


def outputs_by_example(graph: Graph) -> list[str]:
    """The graph's outputs, apart from the likes of a loss, which one example does not have."""
    names = [
        name for name in graph.outputs if declared_shape(ref := graph.require(name, "outputs")) != () and ref.checked
    ]
    if not names:
        help = "list its predictions under outputs, or name them with --fetch"
        raise TflError(
            f"{graph.document.source.path} has no output with a value for each example", help=help, code="format"
        )
    return names


def records_source(records: object) -> Source:
    """A list of mappings of raw cells, or a DataFrame."""
    return Source("the records", records=records)


def _as_record(item: object) -> object:
    """A text, a pair of texts, or a list of messages stands for a record."""
    if isinstance(item, list | tuple) and item and all(isinstance(message, Mapping) for message in item):
        return {"messages": item}
    if isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item):
        return dict(zip(("text", "text_pair"), item, strict=True))
    return {"text": item} if isinstance(item, str) else item


def _takes_gaps(source: Source, need: Need) -> bool:
    return bool(source.fill or source.unseen or need.gaps_are_nan or source.has_model_tokenizer)


class Reading(NamedTuple):
    """Examples that are ready to run, with the cells that go beside their results."""

    data: Dataset
    kept: Mapping[str, Array]
    names: Mapping[str, Array]

    def rows(self, chosen: Array, results: Mapping[str, Array]) -> Rows:
        made = {f"predicted_{name}" if name in self.kept else name: x for name, x in results.items()}
        if clash := [name for name in (*self.kept, *self.names) if name in made]:
            raise TflError(f"two columns would be called {clash[0]}", help="rename one of them", code="output")
        own = {name: cells[chosen].tolist() for name, cells in self.kept.items()}
        return Rows(own, {name: cells[chosen] for name, cells in self.names.items()} | made)


class Prediction:
    OPTIONS: tuple[str, ...] = ()  # Those that the task takes, such as max_tokens.
    needs: tuple[str, ...] = ()  # The nodes that a task makes its answers from, if not the graph's outputs.
    generates = False  # Whether a decoder writes its answers, in steps of its own.

    def __init__(
        self,
        model: Model,
        session: Session,
        fetches: Sequence[str] = (),
        feeds: Mapping[str, Any] | None = None,
        keep: Sequence[str] = (),
        batch_size: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`feeds` are the same for every batch. An option that is None is not given."""
        self.options = {name: value for name, value in (options or {}).items() if value is not None}
        for name in (name for name in self.options if name not in self.OPTIONS):
            message = f"--{name.replace('_', '-')} does nothing for {'--fetch' if fetches else 'this model'}"
            raise TflError(message, help="leave it out", code="argument")
        self.model, self.session, self.keep, self.batch_size = model, session, keep, batch_size
        self.fetches = list(dict.fromkeys(fetches or self.needs)) or outputs_by_example(model.graph)
        self.refs = [model.graph.require(name, "--fetch") for name in self.fetches]
        self.feeds = session.conformed(feeds or {})
        model.require_trained(self.refs, [*session.state.written, *(ref.name for ref in self.feeds)])

    def with_options(self, options: Mapping[str, Any]) -> Prediction:
        """The same task, with some of its options replaced."""
        feeds = {ref.name: value for ref, value in self.feeds.items()}
        changed = (self.model, self.session, (), feeds, self.keep, self.batch_size, self.options | dict(options))
        return type(self)(*changed) if options else self

    def rows(self, place: Source, roots: Sequence[Path] | None = None) -> Iterator[Rows]:
        """`roots` confines the files that are read, as it does for a `Reader`."""
        done = 0
        for reading in self.read(place, Reader(Path(), roots)):
            yield from itertools.starmap(reading.rows, self.results(reading.data, place, done))
            done += len(reading.data)

    def read(self, place: Source, reader: Reader) -> Iterator[Reading]:
        """A long table comes in several parts."""
        graph, recipe = self.model.graph, self.model.recipe
        place = self.as_records(place)
        sources = {ref: reader.with_text_columns(one) for ref, one in self._sources(recipe, place, reader).items()}
        needs = {ref: recipe.need(ref) for ref in sources}
        if all(_takes_gaps(source, needs[ref]) for ref, source in sources.items()):
            sources = {ref: replace(source, keeps_gaps=True) for ref, source in sources.items()}
        first = next(iter(sources.values()))
        is_table = reader.is_table(first)
        looks_back = any(source.window or source.fill == "previous" for source in sources.values())
        is_whole = looks_back or (place.records is None and self.mixes_examples)
        for grid in reader.table_parts(first, is_whole) if is_table else [None]:
            columns: dict[Ref, Column] = {}
            for ref, source in sources.items():
                columns |= columns_of(graph, ref, source, reader.open(source, needs[ref], grid))
            if self.keep and not is_table:  # Only now, since reading a damaged table tells what is wrong with it.
                raise TflError(f"--keep names a table's columns, and {place} is no table", code="data")
            data = dataset_of(columns)
            kept = self._kept(grid, list(sources.values()), len(data)) if grid and self.keep else {}
            yield Reading(data, kept, {} if kept else _names_of_examples(data, reader, is_table))

    def records(self, place: Source, roots: Sequence[Path] | None = None) -> list[dict[str, Any]]:
        if place.records is not None and not len(place.records):
            return []
        return [record for rows in self.rows(place, roots) for record in rows.records()]

    def only_texts(self, place: Source) -> tuple[Ref, Source, Need] | None:
        """How a list of texts is read, if the model takes a text and nothing else."""
        recipe = self.model.recipe
        if not any(source.is_tokenized for ref in self.inputs if (source := recipe.settings(ref.name))):
            return None
        (ref, source), *others = self._sources(recipe, place, Reader(Path())).items()
        return None if others or source.window else (ref, source, recipe.need(ref))

    def as_records(self, place: Source) -> Source:
        takes_texts = any(source.has_model_tokenizer for source in self.model.graph.document.inputs.values())
        if takes_texts and isinstance(place.records, list | tuple):
            return replace(place, records=list(map(_as_record, place.records)))
        return place

    @functools.cached_property
    def mixes_examples(self) -> bool:
        fed = [Ref(node) for node in self.model.graph.placeholders(self.refs, self.feeds)]
        return mixes_examples(self.model.graph, self.refs, fed)

    @functools.cached_property
    def inputs(self) -> list[Ref]:
        """The placeholders that have no default, or that the model has a source for."""
        required, known = self.model.graph.placeholders(self.refs, self.feeds), self.model.recipe.names
        others = [n for n in needed_by(self.refs, self.feeds) if n.op.name == "placeholder" and n.name in known]
        return [Ref(node) for node in sorted({*required, *others}, key=lambda node: node.order)]

    def _sources(self, recipe: Recipe, place: Source, reader: Reader) -> dict[Ref, Source]:
        graph, names = self.model.graph, [ref.name for ref in self.inputs if ref.name not in place.companions]
        sources = with_one_stride(recipe.moved(names, place, reader))
        fed_beside = {other for source in sources.values() for other in source.companions}
        sources = {name: source for name, source in sources.items() if name not in fed_beside}
        if not sources:
            raise TflError(f"{listed(self.fetches)} would use nothing of {place}", help="use tfl run", code="feed")
        if len(sources) > 1 and (place.columns or place.key):
            message = f"the model reads {listed(sources)}, so one choice of columns cannot serve it"
            raise TflError(message, place.location, "give the columns the names that they had in training", "data")
        for name in (name for name in sources if len(sources) > 1 and recipe.settings(name) is None):
            sources[name] = replace(place, columns=(name,)) if reader.is_table(place) else replace(place, key=name)
            if not place.file or kind_of(place.file):
                message, help = (
                    f"nothing says what {name} takes from {place}",
                    f"give it a value with --feed {name}=...",
                )
                raise error_at(graph.require(name, "predict").node, message, help, "missing-feed")
        return {graph.require(name, "predict"): source for name, source in sources.items()}

    def _kept(self, grid: Grid, sources: Sequence[Source], count: int) -> dict[str, Array]:
        """A window has the cells of its last row."""
        table = read_table(grid, sources[0])
        chosen = list(range(table.width)) if ALL_COLUMNS in self.keep else table.select(self.keep)
        last = max(source.offset + (source.window or 1) for source in sources) - 1
        rows = last + np.arange(count) * (sources[0].stride or sources[0].window or 1)
        names = [table.column_name(column) for column in chosen]
        if len(set(names)) < len(set(chosen)):
            raise TflError(f"{grid.name} has two columns of one name", help="rename one, or keep others", code="data")
        cells = table.data_rows(grid.cells(chosen))[rows]
        return {name: cells[:, i] for i, name in enumerate(names)}

    def _batch_size(self, data: Dataset) -> int:
        if fixed := data.fixed_batch_size:
            if self.batch_size not in (None, fixed):
                raise TflError(f"the placeholders take exactly {fixed} examples at a time", code="data")
            return fixed
        lazy = [column for column in data.columns.values() if isinstance(column.values, Examples)]
        if any(column.example is None and column.values.ndim > 2 for column in lazy):
            return self.batch_size or 1  # Pictures of their own sizes cannot share a batch.
        usual = ((train := self.session.graph.document.train) and train.batch_size) or DEFAULT_BATCH_SIZE
        return self.batch_size or (
            usual if lazy else max(usual, min(_ROWS_A_BATCH, _FEED_BYTES // max(data.example_bytes, 1)))
        )

    def _batch(self, data: Dataset, rows: Array) -> Batch:
        return Batch(self.with_feeds(data.take(np.resize(rows, data.fixed_batch_size or len(rows)))), WHOLE, rows)

    def with_feeds(self, inputs: Mapping[Ref, Array]) -> dict[Ref, Array]:
        """Always in the same order, since a session takes another order for another kind of step."""
        return self.feeds | dict(sorted(inputs.items(), key=lambda item: item[0].node.order))

    def results(self, data: Dataset, place: Source, earlier: int) -> Iterator[tuple[Array, dict[str, Array]]]:
        size = self._batch_size(data)
        if size < len(data) and self.mixes_examples:
            yield from self._results_of(data, [data.rows], place, earlier)
        elif size > 1 and data.padding_matters:
            for start in range(0, len(data), _SORTED_TOGETHER):
                parts = replace(data, rows=data.rows[start : start + _SORTED_TOGETHER]).evenly_padded(size)
                yield from _in_order(list(self._results_of(data, parts, place, earlier)))
        elif size > 1 and data.lengths is not None and not data.fixed_batch_size:
            for start in range(0, len(data), _SORTED_TOGETHER):
                parts = self._by_length(replace(data, rows=data.rows[start : start + _SORTED_TOGETHER]))
                yield from _in_order(list(self._results_of(data, parts, place, earlier)))
        else:
            yield from self._results_of(data, np.split(data.rows, range(size, len(data), size)), place, earlier)

    def _by_length(self, data: Dataset) -> list[Array]:
        """Batches of texts that are about equally long, so that little of the work is on padding."""
        assert data.lengths is not None
        rows, parts = data.rows[np.argsort(-data.lengths[data.rows], kind="stable")], []
        while len(rows):
            lengths = data.lengths[rows]
            longest = max(int(lengths[0]), 1)
            alike = max(int(np.count_nonzero(lengths >= _LEAST_FILLED * longest)), _LEAST_TOKENS // longest)
            # A batch of one would get kernels, and packed weights, of its own.
            count = self.batch_size or max(2, min(alike, _TOKENS_A_BATCH // longest))
            parts.append(rows[:count])
            rows = rows[count:]
        return parts

    def _results_of(
        self, data: Dataset, parts: Sequence[Array], place: Source, earlier: int
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        done, steps = 0, ceil_div(len(data) * len(parts), sum(map(len, parts)))
        try:
            for batch, results in self._mapped((self._batch(data, rows) for rows in parts), steps):
                for ref, result in zip(self.refs, results, strict=True):
                    _check_by_example(ref, result, data.fixed_batch_size or len(batch.rows))
                done += 1
                yield batch.rows, {name: x[: len(batch.rows)] for name, x in zip(self.fetches, results, strict=True)}
        except TflError as error:
            if error.first.code in _FAILED_CHECKS:
                row = self._first_failing(data, parts[done])
                error.first.notes += (f"for example {earlier + row + 1:,} of {place}",)
            raise

    def _mapped(self, batches: Iterator[Batch], steps: int) -> Iterator[tuple[Batch, list[Any]]]:
        return map_batches(self.session, self.refs, batches, Mode(), steps, Opening.ALL)

    def _first_failing(self, data: Dataset, rows: Array) -> int:
        while len(rows) > 1:
            first, second = np.array_split(rows, 2)
            try:
                list(self._mapped(iter([self._batch(data, first)]), 1))
                rows = second
            except TflError:
                rows = first
        return int(rows[0])


def _in_order(batches: Sequence[tuple[Array, dict[str, Array]]]) -> Iterator[tuple[Array, dict[str, Array]]]:
    """Neighbouring rows whose results have the same shapes come together."""
    places = sorted((row, i, at) for i, (rows, _) in enumerate(batches) for at, row in enumerate(rows.tolist()))
    results = [results for _, results in batches]
    for _, alike in itertools.groupby(places, lambda place: [x.shape[1:] for x in results[place[1]].values()]):
        run = list(alike)
        joined = {name: np.concatenate([results[i][name][at : at + 1] for _, i, at in run]) for name in results[0]}
        yield np.array([row for row, _, _ in run]), joined


def _check_by_example(ref: Ref, result: object, count: int) -> None:
    if not isinstance(result, np.ndarray) or result.shape[:1] != (count,) or not result.size:
        found = f"has shape {format_shape(result.shape)}" if isinstance(result, np.ndarray) else "is not one tensor"
        message = f"predict needs a value for each of the batch's {count} examples, and {ref.name} {found}"
        raise error_at(ref.node, message, "choose other results with --fetch, or use tfl run", "shape")


def _names_of_examples(data: Dataset, reader: Reader, is_table: bool) -> dict[str, Array]:
    """What tells the rows apart where no column is kept: each file's path, or the line of text."""
    column = next(iter(data.columns.values()))
    source = column.source
    if is_table:
        files = getattr(column.values, "files", None)
        return {"path": np.array(files.names, object)} if files else {}
    if source.window:
        return {}
    if source.folder is not None:
        files = reader.files(source.folder)
        return {"path": np.array([os.path.join(files.folder, name) for name in files.names], object)}
    if kind_of(source.file) in ("picture", "sound"):
        return {"path": np.array([source.file] * len(data), object)}
    texts = getattr(column.values, "texts", None)
    return {"text": np.array(texts, object)} if texts else {}
