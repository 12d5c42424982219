"""Finds the examples and their labels in the table or folder on which a published model is to be fine-tuned."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfl.engine.program.dtypes import Array
from tfl.graphio.data.examples import Need, in_memory
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tables.table import read_table
from tfl.graphio.data.text.columns import text_table
from tfl.graphio.diagnostics import TflError, counted, listed
from tfl.graphio.syntax.data_source import Source

_MOST_NUMBERED_CLASSES = 20  # More whole numbers than this are a quantity, unless they count from 0 or 1 without a gap.


class TuningData(NamedTuple):
    examples: Source
    labels: Source
    values: Array  # Each example's class number, or its target.
    classes: list[str]  # Empty if the target is a quantity.


def tuning_data(place: Source, target: str | None, kind: str) -> TuningData:
    """`kind` is what the model takes: `text` or `picture`."""
    reader = Reader(Path())
    if place.file:
        examples, labels = _of_table(reader, place, target, kind)
    elif target:
        raise TflError(
            f"{place} is a folder, whose sub-folders are the classes", help="leave --target out", code="data"
        )
    elif (found := reader.files(place.folder or "").kind) != kind:
        raise TflError(f"the model takes {kind}s, and {place} holds {found}s", code="data")
    else:
        examples, labels = place, replace(place, labels=True, max_length=None)
    need = Need(shape=(None,), learns=True)
    values = in_memory(reader.open(replace(labels, learnt={}), need)).reshape(-1)
    if not need.classes.get("0") and _are_classes(values):
        labels, need = replace(labels, classes=True), Need(shape=(None,), learns=True)
        values = in_memory(reader.open(replace(labels, learnt={}), need)).reshape(-1)
    values = values[~np.isnan(values)]  # Training leaves out the rows that have no label.
    if len(np.unique(values)) < 2:
        raise TflError(f"every example of {place} has the same label, so there is nothing to learn", code="data")
    classes = need.classes.get("0", [])
    if len(classes) > max(_MOST_NUMBERED_CLASSES, len(values) // 2):
        message = f"{target or place} has {len(classes):,} classes for {counted(len(values), 'example')}"
        raise TflError(message, help="name the column of the labels with --target", code="data")
    return TuningData(examples, labels, values, classes)


def _are_classes(values: Array) -> bool:
    if not len(distinct := np.unique(values[~np.isnan(values)])):
        return False
    is_numbering = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    return np.array_equal(distinct, np.rint(distinct)) and (len(distinct) <= _MOST_NUMBERED_CLASSES or is_numbering)


def _of_table(reader: Reader, place: Source, target: str | None, kind: str) -> tuple[Source, Source]:
    if place.records is None and place.file != "-" and not os.path.exists(reader.path(place.file)):
        raise TflError(f"{place.file} does not exist", code="file")
    if place.file == "-" or not reader.is_table(place):
        help = "save it as .csv, .jsonl, .xlsx or .parquet, or name a folder that has a sub-folder for each class"
        raise TflError(f"fine-tuning reads a table from a file, and {place} is none", help=help, code="data")
    grid, whole = next(reader.table_parts(place, False)), replace(place, columns=(), header=True)
    if target is None:
        table = read_table(grid, whole)
        columns = listed(map(table.column_name, range(table.width)))
        raise TflError(
            f"nothing says which column to learn; {place} has {columns}", help="pass --target COLUMN", code="data"
        )
    labels = replace(place, columns=(target,), folder=None, max_length=None, skip_gaps=place.fill is None)
    table = read_table(grid, labels)
    (column,) = table.select([target])
    if place.columns and column in table.select(place.columns):
        raise TflError(f"{target} is the target, so it cannot be an input too", code="data")
    if place.columns:
        return place, labels
    if kind == "text":
        return text_table(grid, replace(place, header=bool(table.header)), target), labels
    paths = [i for i in range(table.width) if i != column and any(kind_of(row[i]) == kind for row in table.sample)]
    if len(paths) != 1:
        help = f"choose it with '{{file: {place.file}, columns: [NAME]}}'"
        raise TflError(f"nothing says which column of {place} has the pictures' paths", help=help, code="data")
    return replace(place, columns=(table.header[paths[0]] if table.header else paths[0],)), labels
