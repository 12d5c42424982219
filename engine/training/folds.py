"""Cross-validation: a run for each fold, which learns nothing from the examples that it is measured on."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, needed_by
from tfl.engine.graph.objective import require_train_section
from tfl.engine.inference.dataset import Dataset
from tfl.engine.inference.evaluation import measures
from tfl.engine.model.model import built_afresh
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import declared_dtype
from tfl.engine.training.job_sources import Located, located_sources, open_dataset
from tfl.engine.training.splits import Fold, Split
from tfl.engine.training.training_run import Reporting, TrainingRun
from tfl.graphio.data.examples import Need, in_memory
from tfl.graphio.data.tables.cells import clean
from tfl.graphio.diagnostics import TflError, counted
from tfl.graphio.writer import writing


class Folding(NamedTuple):
    folds: int
    group: str | None = None  # A column. Rows that share its value stay in one fold.
    time: str | None = None  # A column. Each fold is measured on later rows than it learns from.


def cross_validate(run: TrainingRun, folding: Folding, reporting: Callable[[], Reporting]) -> dict[str, Any]:
    """Gives the summary. The folds' runs lie in `fold-1` and so on, below the run's folder."""
    run.require_untrained("--folds")
    if folding.group and folding.time:
        raise TflError("give --group or --time, not both", code="argument")
    run = run.again()
    if run.out:  # The graph of a table names its data from there.
        with writing(run.out):
            run.out.mkdir(parents=True, exist_ok=True)
    graph = built_afresh(run.files.configure(run.files.as_written(), run.files.checkpoint)).graph
    out = run.out or run.usual_folder(f"{graph.document.name}-folds")
    folds, method = _folds(graph, run, folding)
    run.note(f"{folding.folds} folds, {method}")
    found = []
    for number, fold in enumerate(folds, 1):
        own = replace(run.again(), overrides=replace(run.overrides, fold=fold), out=out / f"fold-{number}")
        summary = own.run(reporting())
        found.append({"folder": summary["folder"], "examples": summary["tested"], "figures": summary["test"]})
        run.note(f"fold {number}: " + "  ".join(f"{name} {value:.4g}" for name, value in summary["test"].items()))
    figures = {name: np.array([one["figures"][name] for one in found]) for name in found[0]["figures"]}
    means, spreads = ({name: float(of(values)) for name, values in figures.items()} for of in (np.mean, _deviation))
    return {"folds": found, "method": method, "mean": means, "deviation": spreads, "folder": str(out)}


def _deviation(values: Array) -> float:
    return statistics.stdev(values.tolist()) if np.isfinite(values).all() else np.nan


def _folds(graph: Graph, run: TrainingRun, folding: Folding) -> tuple[list[Fold], str]:
    """The data is read here only to be counted and divided. What this graph learns from it is dropped."""
    section = require_train_section(graph)
    sources = located_sources(graph, section.data, run.overrides.data, run.overrides, graph.document.inputs)
    data = open_dataset(graph, sources, list(measures(graph).values()), "data", Split(), True)
    series = Split().over([source for source, _ in sources.values()])
    if series.in_time and (folding.group or folding.time):
        raise TflError("the folds of a series go forward by its rows, and take no column", code="argument")
    if series.in_time:
        return _forward(data.rows, data.rows, folding.folds, series.overlap), "forward in time"
    if folding.time:
        return _forward(
            data.rows, _times(sources, folding.time)[data.rows], folding.folds, 0
        ), f"forward in {folding.time}"
    if folding.group:
        places, method = _by_group(_groups(sources, folding.group)[data.rows], folding), f"by {folding.group}"
    else:
        labels, order = _labels(graph, data), np.random.default_rng(0).permutation(len(data))
        order = order if labels is None else order[np.argsort(labels[order], kind="stable")]
        places, method = np.argsort(order) % folding.folds, "at random" if labels is None else "stratified"
    if len(data) < folding.folds:
        raise TflError(f"{counted(len(data), 'example')} cannot fill {folding.folds} folds", code="data")
    return [Fold(data.rows[places != i], data.rows[places == i]) for i in range(folding.folds)], method


def predicting_outputs(graph: Graph) -> list[Ref]:
    """The outputs, apart from the losses and metrics among them."""
    measured = measures(graph).values()
    return [ref for name in graph.outputs if (ref := graph.require(name, "outputs")) not in measured]


def label_of(graph: Graph, data: Dataset) -> Ref | None:
    """The one placeholder that the loss needs and the outputs do not, if it has one number for each example."""
    inputs = needed_by(predicting_outputs(graph))
    needed = {node for node in needed_by(measures(graph).values()) if node not in inputs}
    found = [ref for ref, column in data.columns.items() if ref.node in needed and column.example in ((), (1,))]
    return found[0] if len(found) == 1 else None


def _labels(graph: Graph, data: Dataset) -> Array | None:
    """Each example's class, if the graph learns classes."""
    if (ref := label_of(graph, data)) is None:
        return None
    values, dtype = in_memory(data.columns[ref].values).reshape(-1)[data.rows], declared_dtype(ref)
    return values if (dtype is not None and dtype.kind in "iub") or len(np.unique(values)) == 2 else None


def _column(sources: Located, name: str, need: Need, **settings: Any) -> Array:
    for source, reader in sources.values():
        if reader.is_table(source):
            plain = replace(source.without_meanings(), columns=(name,), **settings)
            return in_memory(reader.open(plain, need)).reshape(-1)
    raise TflError(f"the data is no table, so it has no column {name}", code="data")


def _groups(sources: Located, name: str) -> Array:
    cells = _column(sources, name, Need(as_text=True))
    return np.array([clean(cell).casefold().removesuffix(".0") for cell in cells.tolist()])


def _times(sources: Located, name: str) -> Array:
    times = _column(sources, name, need := Need(), dates=("days",))
    if need.classes.get("0") or np.isnan(times).any():
        raise TflError(f"--time needs a date or a number in every row, and {name} is not that", code="data")
    return times


def _by_group(groups: Array, folding: Folding) -> Array:
    """Each example's fold. The largest group that is left goes to the smallest fold."""
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < folding.folds:
        raise TflError(f"{folding.group} has {counted(len(sizes), 'group')}, for {folding.folds} folds", code="data")
    places, totals = np.zeros(len(sizes), np.int64), [0] * folding.folds
    for group in np.argsort(-sizes, kind="stable").tolist():
        places[group] = least = totals.index(min(totals))
        totals[least] += sizes[group]
    return np.asarray(places[codes])


def _forward(rows: Array, times: Array, count: int, gap: int) -> list[Fold]:
    """Time is cut into one stretch more than there are folds. Rows of one moment stay together."""
    order = np.argsort(times, kind="stable")
    rows, times = rows[order], times[order]
    starts = [*np.searchsorted(times, times[np.arange(1, count + 1) * len(rows) // (count + 1)]).tolist(), len(rows)]
    if starts[0] <= gap or len(set(starts)) <= count:
        raise TflError(f"the data has too few moments for {count} folds", help="ask for fewer", code="data")
    return [Fold(rows[: start - gap], rows[start:end], in_time=True) for start, end in itertools.pairwise(starts)]
