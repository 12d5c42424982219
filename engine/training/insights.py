"""What a model gets right and wrong on held-out data, beyond its metrics: by class, by column, and by example."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, needed_by
from tfl.engine.inference.batches import map_batches
from tfl.engine.inference.dataset import Column, Dataset
from tfl.engine.inference.evaluation import Evaluation, evaluate, measures
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype, declared_shape
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.training.folds import label_of, predicting_outputs
from tfl.engine.training.stopping import deciding_figure
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.data.tensors.literals import json_value
from tfl.graphio.syntax.classes import COLUMN_NAMES

_MOST_ROWS = 10_000  # Importance and residuals are of a sample of so many.
_SHUFFLED_ROWS, _MOST_SHUFFLES = 5000, 5  # A small set is shuffled several times.

Confusions = dict[str, tuple[Array, list[str]]]


class Part(NamedTuple):
    """The feeds, or some positions along their last axis, that one column of a table becomes."""

    refs: Sequence[Ref]
    positions: slice = slice(None)


@dataclass
class _Shuffled(Dataset):
    """In which a part of each example is that of another."""

    part: Part = Part(())  # noqa: RUF009
    others: Array | None = None  # By row.

    def take(self, rows: Array) -> dict[Ref, Array]:
        assert self.others is not None
        feeds = super().take(rows)
        for ref, other in Dataset.take(self.only(self.part.refs), self.others[rows]).items():
            feeds[ref] = other if self.part.positions == slice(None) else feeds[ref].copy()
            feeds[ref][..., self.part.positions] = other[..., self.part.positions]
        return feeds


def figures_of(graph: Graph, found: Evaluation) -> dict[str, Any]:
    """As `tfl eval --json` and `tfl.api` give them. A metric of the user's may have taken the name `classes`."""
    figures = {"examples": found.examples, **found.figures, **{name: json_value(x) for name, x in found.tables.items()}}
    classes = class_scores(confusions(graph, found.tables))
    return figures | {"classes": classes} if classes and "classes" not in figures else figures


def confusions(graph: Graph, tables: Mapping[str, Array]) -> Confusions:
    """The metrics that are confusion matrices, with their classes' names."""
    return {
        name: (counts, _class_names(graph, name, len(counts)))
        for name, counts in tables.items()
        if counts.shape == (len(counts),) * 2 and counts.dtype.kind in "iu"
    }


def _class_names(graph: Graph, metric: str, count: int) -> list[str]:
    """Those of the first placeholder that the metric needs, which is its labels, if it has so many."""
    labels = next((node for node in needed_by([measures(graph)[metric]]) if node.op.name == "placeholder"), None)
    names = graph.document.classes.get(labels.name if labels else "", {}).get("0", [])
    return names if len(names) == count else list(map(str, range(count)))


def class_scores(matrices: Confusions) -> dict[str, dict[str, float | None]]:
    """From the first. A class that was never chosen has no precision, and one that never occurs no recall."""
    if not matrices:
        return {}
    counts, names = next(iter(matrices.values()))
    hits, members, choices = np.diag(counts).tolist(), counts.sum(1).tolist(), counts.sum(0).tolist()
    return {
        name: {"precision": hit / chosen if chosen else None, "recall": hit / own if own else None, "examples": own}
        for name, hit, own, chosen in zip(names, hits, members, choices, strict=True)
    }


def columns_in(graph: Graph, data: Dataset) -> dict[str, Part]:
    """The columns from which the model predicts. A source that has none, such as pictures, stands as one."""
    inputs = needed_by(predicting_outputs(graph))
    found: dict[str, Part] = {}
    for ref, column in data.columns.items():
        if ref.node in inputs and ref.name not in column.source.companions:
            refs = [other for other, one in data.columns.items() if one.source is column.source]
            for name, positions in _named_positions(graph, ref, column):
                found[f"{name} ({ref.name})" if name in found else name] = Part(refs, positions)
    return found


def _named_positions(graph: Graph, ref: Ref, column: Column) -> Iterator[tuple[str, slice]]:
    source, example = column.source, column.example or ()
    names = list(map(str, source.columns)) or graph.document.classes.get(ref.name, {}).get(COLUMN_NAMES, [])
    widths = [len(source.date_parts(i)) or 1 for i in range(len(names))]
    if len(names) < 2 or source.is_tokenized or example[-1:] != (sum(widths),):
        yield " and ".join(names) or ref.name, slice(None)
        return
    for position, (name, end, width) in enumerate(zip(names, np.cumsum(widths).tolist(), widths, strict=True)):
        yield source.learnt.get(f"column {position}", name), slice(end - width, end)


def _sample(data: Dataset) -> Dataset:
    return replace(data, rows=np.sort(np.random.default_rng(0).permutation(data.rows)[:_MOST_ROWS]))


def importance(session: Session, data: Dataset, batch_size: int) -> tuple[str, dict[str, float]]:
    """A figure's name, and how much worse it gets when each column is shuffled. The costliest comes first."""
    (figure, sign), data = deciding_figure(session.graph), _sample(data)
    usual, costs = evaluate(session, data, batch_size).figures[figure], {}
    shuffles = np.zeros((min(_MOST_SHUFFLES, max(1, _SHUFFLED_ROWS // len(data))), data.source_length), np.int64)
    for seed, others in enumerate(shuffles):
        others[data.rows] = np.random.default_rng(seed).permutation(data.rows)
    for name, part in columns_in(session.graph, data).items():
        shuffled = (_Shuffled(data.columns, data.rows, part=part, others=others) for others in shuffles)
        costs[name] = sign * (
            float(np.mean([evaluate(session, one, batch_size).figures[figure] for one in shuffled])) - usual
        )
    return figure, dict(sorted(costs.items(), key=lambda item: -item[1]))


def true_and_predicted(session: Session, data: Dataset, batch_size: int) -> tuple[Array, Array] | None:
    """Of a model that learns one number, and whose first output is that."""
    graph, data = session.graph, _sample(data)
    label, outputs = label_of(graph, data), predicting_outputs(graph)
    if label is None or not outputs or (declared_shape(outputs[0]) or ())[1:] not in ((), (1,)):
        return None
    if not all((dtype := declared_dtype(ref)) and is_float(dtype) for ref in (label, outputs[0])):
        return None
    batches = (batch for batch in data.each_once(batch_size) if not batch.taken_back)
    found = [
        (batch.feeds[label], x) for batch, (x,) in map_batches(session, outputs[:1], batches, Mode(), None, Opening.ALL)
    ]
    true, predicted = (np.concatenate([x.reshape(-1) for x in side])[: len(data)] for side in zip(*found, strict=True))
    return true, predicted
