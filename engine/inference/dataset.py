"""Data sets: sources fitted to their placeholders, and cut into batches in a reproducible order."""

from __future__ import annotations

import math
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.program.dims import Shape, ceil_div, format_shape, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Origin
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.feeds import conform, convert, declared_dtype, declared_shape, feed_target, fitted_shape
from tfl.engine.runtime.lowering.signature import Share
from tfl.graphio.data.examples import Examples, Values
from tfl.graphio.data.sources import companions
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.data.text.tokens import NextTokens, Tokens
from tfl.graphio.data.windows import is_same_series
from tfl.graphio.diagnostics import Diagnostic, TflError, listed
from tfl.graphio.syntax.data_source import Source

_SCAN_BYTES = 32 * 2**20
_FINGERPRINT_CHUNKS = 16
_USUAL_ITEM_BYTES = 4
_BATCHES_SORTED_TOGETHER = 20  # More would save little more padding, and give each epoch nearly the same batches.


class Column(NamedTuple):
    source: Source
    values: Values  # As the file holds them, and mapped if they are large. Batches are converted.
    example: Shape | None  # None if it depends on the batch.
    classes: Sequence[str] = ()  # The texts that its numbers stand for.

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """None of pictures or tokens, which are checked as they are used."""
        if isinstance(values := self.values, Examples):
            return iter(())
        step = max(1, _SCAN_BYTES // max(values[:1].nbytes, 1))
        return ((start, values[start : start + step]) for start in range(0, len(values), step))

    def fingerprint(self) -> str:
        """A checksum of the values. That of a large source covers chunks spread over it, so that it is quick."""
        chunks, checksum = list(self.chunks()), self.values.checksum() if isinstance(self.values, Examples) else 0
        for _, chunk in chunks[: -1 : ceil_div(len(chunks), _FINGERPRINT_CHUNKS) or 1] + chunks[-1:]:
            is_text = chunk.dtype.kind == "T"
            checksum = zlib.crc32(ascii(chunk.tolist()).encode() if is_text else np.ascontiguousarray(chunk), checksum)  # type: ignore[arg-type]
        return f"{format_shape(self.values.shape)} {checksum:08x}"

    def take(self, rows: Array) -> Array:
        return self.values[rows] if self.example is None else self.values[rows].reshape(len(rows), *self.example)


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0  # Examples done in this epoch.


class Batch(NamedTuple):
    feeds: dict[Ref, Array]  # This rank's share.
    share: Share
    rows: Array
    after: Position = Position()
    taken_back: int = 0  # If it only cancels the rows that filled up the batch before it, how many those were.

    @property
    def examples(self) -> int:
        """How many examples it adds to a figure."""
        return -self.taken_back or len(self.rows)


def share_of(rows: Array, replicas: World) -> tuple[Array, Share]:
    """A rank's rows. One that is left without any repeats the first, and counts for nothing."""
    if replicas.size == 1:
        return rows, Share()
    each, rest = divmod(len(rows), replicas.size)
    first, count = replicas.rank * each + min(replicas.rank, rest), each + (replicas.rank < rest)
    return rows[first : first + count] if count else rows[:1], Share(first, len(rows), count / len(rows))


@dataclass
class Dataset:
    columns: dict[Ref, Column]
    rows: Array  # The examples that belong to it. A graph without placeholders has one, which is empty.
    grouped_by: int | None = None  # Shuffling keeps so many texts of similar length together, which saves padding.

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def source_length(self) -> int:
        """How many examples its sources have, whichever of them belong to it."""
        return len(next(iter(self.columns.values())).values) if self.columns else 1

    @property
    def fixed_batch_size(self) -> int | None:
        return next(
            (shape[0] for ref in self.columns if (shape := declared_shape(ref)) and not is_symbolic(shape[0])), None
        )

    def fingerprints(self) -> dict[str, str]:
        """By placeholder. Both parts of a split have those of the whole."""
        return {ref.name: column.fingerprint() for ref, column in self.columns.items()}

    def usable(self, batch_size: int, whole: bool = False) -> int:
        """How many examples an epoch has. The last, shorter batch is dropped if batches must be `whole`, as they must
        for a fixed leading dimension."""
        return len(self) - (len(self) % batch_size if whole or self.fixed_batch_size else 0)

    @property
    def is_ragged(self) -> bool:
        return any(column.example is None for column in self.columns.values())

    @property
    def lengths(self) -> Array | None:
        """Each example's count of tokens, if a batch is as long as its longest."""
        texts = (c.values for c in self.columns.values() if c.example is None and isinstance(c.values, Tokens))
        return next((tokens.lengths for tokens in texts), None)

    @property
    def next_tokens(self) -> NextTokens | None:
        """Its texts, if a language model learns from it."""
        return next((column.values for column in self.columns.values() if isinstance(column.values, NextTokens)), None)

    def weight_of(self, rows: Array) -> int:
        """How many terms a mean over these examples has: one each, or for a language model one for each target."""
        return int(texts.target_counts[rows].sum()) if (texts := self.next_tokens) else len(rows)

    @property
    def example_bytes(self) -> int:
        """About how much one takes as a feed."""
        return sum(_USUAL_ITEM_BYTES * math.prod(column.values.shape[1:]) for column in self.columns.values())

    def only(self, refs: Container[Ref]) -> Dataset:
        return replace(self, columns={ref: column for ref, column in self.columns.items() if ref in refs})

    def faults(self) -> list[Diagnostic]:
        """Every picture or sound that cannot be read."""
        lazy = [column.values for column in self.columns.values() if isinstance(column.values, Examples)]
        return [fault for values in lazy for fault in values.faults()]

    def take(self, rows: Array) -> dict[Ref, Array]:
        return {ref: conform(ref, column.take(rows)) for ref, column in self.columns.items()}

    def order(self, epoch: int, seed: int | None) -> Array:
        """With a seed the rows are shuffled, in an order that only the seed, the epoch and `grouped_by` decide."""
        if seed is None:
            return self.rows
        rows = (random := np.random.default_rng([seed, epoch])).permutation(self.rows)
        if not (size := self.grouped_by) or (lengths := self.lengths) is None:
            return rows
        whole, rest = np.split(rows, [len(rows) - len(rows) % size])
        in_order = whole[np.lexsort((lengths[whole], np.arange(len(whole)) // (size * _BATCHES_SORTED_TOGETHER)))]
        return np.concatenate([random.permutation(in_order.reshape(-1, size)).ravel(), rest])

    def epoch(
        self, batch_size: int, start: Position, seed: int | None, replicas: World = ALONE, whole: bool = False
    ) -> Iterator[Batch]:
        """The rest of one epoch."""
        rows = self.order(start.epoch, seed)
        end = start.offset + replace(self, rows=rows[start.offset :]).usable(batch_size, whole)
        for offset in range(start.offset, end, batch_size):
            chosen = rows[offset : offset + batch_size]
            done = offset + len(chosen)
            (own, share), after = share_of(chosen, replicas), Position(start.epoch, done)
            if replicas.size > 1 and share.weight:
                share = share._replace(weight=self.weight_of(own) / self.weight_of(chosen))
            yield Batch(self.take(own), share, chosen, after if done < end else Position(start.epoch + 1))

    def _kinds(self) -> list[Array]:
        lazy = [column.values for column in self.columns.values() if isinstance(column.values, Examples)]
        return [kinds for values in lazy if (kinds := values.kinds()) is not None]

    @property
    def padding_matters(self) -> bool:
        """Whether a longer example in the batch could change another's result."""
        return not self.fixed_batch_size and bool(self._kinds())

    def evenly_padded(self, batch_size: int) -> list[Array]:
        """The rows in batches within which no example pads another."""
        kinds = np.unique([own[self.rows] for own in self._kinds()], axis=1, return_inverse=True)[1].ravel()
        alike = np.split(self.rows[np.argsort(kinds, kind="stable")], np.cumsum(np.bincount(kinds))[:-1])
        return [rows[start : start + batch_size] for rows in alike for start in range(0, len(rows), batch_size)]

    def each_once(self, batch_size: int, replicas: World = ALONE) -> Iterator[Batch]:
        """Batches for measuring, in which every example counts once.

        Where their size is fixed, the last is filled up with copies of one example. A further batch holds nothing but
        copies, so that their part in a sum can be subtracted.
        """
        for rows in self.evenly_padded(batch_size) if self.padding_matters else [self.rows]:
            yield from replace(self, rows=rows).epoch(batch_size, Position(), None, replicas)
        if len(rest := self.rows[self.usable(batch_size) :]):
            copies = rest[:1].repeat(batch_size)
            rows = np.concatenate([rest, copies[len(rest) :]])
            yield Batch(self.take(rows), Share(), rows)
            yield Batch(self.take(copies), Share(), copies, taken_back=batch_size - len(rest))

    @property
    def sample(self) -> dict[Ref, Array]:
        """A batch, for its types and shapes."""
        return self.take(self.rows[:1].repeat(self.fixed_batch_size or 1))

    def check_bounds(self, bounds: Mapping[Ref, tuple[int, Origin | None]]) -> None:
        for ref, (count, user) in bounds.items():
            for start, chunk in self.columns[ref].chunks() if ref in self.columns else ():
                if (wrong := np.argwhere((chunk < 0) | (chunk >= count))).size:
                    source, user_name = self.columns[ref].source, getattr(user, "owner", "the graph")
                    message = (
                        f"example {start + wrong[0][0] + 1} of {source} gives "
                        f"{ref.name} the value {chunk[tuple(wrong[0])]}, "
                        f"which is out of range [0, {count}) for {user_name}"
                    )
                    help = "labels and indices count from 0"
                    if names := self.columns[ref].classes:
                        help = f"it holds {len(names)} classes: {listed(map(repr, names))}"
                    raise TflError(message, source.location, help, "data", ref.name)


def columns_of(graph: Graph, ref: Ref, source: Source, values: Values) -> dict[Ref, Column]:
    """That of `ref`, and those of the further placeholders that its source feeds."""
    others = {feed_target(graph, name, source.companions[name]): x for name, x in companions(source, values).items()}
    return {one: _column(one, source, x) for one, x in {ref: values, **others}.items()}


def dataset_of(columns: dict[Ref, Column]) -> Dataset:
    for ref, column in columns.items():
        if column.source.window and isinstance(column.values, np.ndarray):  # Windows from one file are equally many.
            count = min(
                len(other.values)
                for other in columns.values()
                if other.source.window and is_same_series(other.source, column.source)
            )
            columns[ref] = column._replace(values=column.values[:count])
    lengths = {len(column.values) for column in columns.values()}
    if len(lengths) > 1 or 0 in lengths:
        counts = listed(
            f"{ref.name} has {len(column.values):,} from {column.source}" for ref, column in columns.items()
        )
        problem = "have unequal lengths" if len(lengths) > 1 else "are empty"
        raise TflError(
            f"the data sources {problem}: {counts}",
            [*columns.values()][-1].source.location,
            "give each one example a row",
            "data",
        )
    return Dataset(columns, np.arange(lengths.pop() if lengths else 1))


def _column(ref: Ref, source: Source, values: Values) -> Column:
    declared, dtype = declared_shape(ref), declared_dtype(ref)
    example = values.shape[1:] if declared is None else fitted_shape(values.shape[1:], declared[1:])
    if example is None or declared == () or values.ndim == 0:
        found = (
            f"the examples of {source} have shape {format_shape(values.shape[1:])}"
            if values.ndim
            else f"{source} is a scalar"
        )
        message = f"{ref.name} has shape {format_shape(declared or ())}, and {found}"
        raise TflError(
            message,
            source.location,
            "a placeholder's first axis is the batch, and the rest is one example",
            "data",
            ref.name,
        )
    is_ragged = isinstance(values, Examples) and values.is_ragged and example == values.shape[1:]
    column = Column(source, values, None if is_ragged else example)
    if dtype is not None and not is_float(dtype) and not np.can_cast(values.dtype, dtype):
        for _, chunk in column.chunks():
            try:
                convert(chunk, dtype, f"{source}, which feeds {ref.name},")
            except TflError as error:
                raise error.at(source.location) from None
    return column
